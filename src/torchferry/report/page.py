"""The report: one page that needs nothing beside it."""

from __future__ import annotations

import base64
import io
import math
import platform
from collections.abc import Iterator, Sequence
from importlib import metadata, resources
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.evidence import Evidence, LayerComparison
from torchferry.core.interface import describe_sizes
from torchferry.core.result import Result
from torchferry.report.wording import port_text, validity
from torchferry.sources.inputs.images import ImagePreprocessing

_PACKAGES = ("torchferry", "torch", "onnx", "onnxruntime", "numpy", "tensorflow", "ai-edge-litert")
_LARGEST_PICTURE, _MOST_PICTURES = 640, 4
_LOWEST, _HIGHEST = -8, 1  # powers of ten on the plot


def render(outcome: Result | ConversionError, diagnostics: Diagnostics, command: str) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"port": port_text, "sizes": describe_sizes, "short": lambda number: f"{number:.2g}"}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    evidence, error = diagnostics.evidence, outcome if isinstance(outcome, ConversionError) else None
    if isinstance(outcome, Result):
        verdict = ("Verified", "good") if outcome.verified else ("Not verified", "open")
    else:
        verdict = ("Does not match" if isinstance(outcome, MismatchError) else "Refused", "bad")
    installed = {str(each.name).replace("_", "-"): each for each in metadata.distributions()}
    return template.render(
        verdict=verdict,
        result=None if error else outcome,
        error=error,
        parting=getattr(error, "first_wrong", None),
        diagnostics=diagnostics,
        evidence=evidence,
        valid_for=evidence.interface and validity(evidence.interface.inputs, evidence.interface.valid_for),
        plot=_plot(evidence.layers),
        pictures=list(_pictures(evidence))[:_MOST_PICTURES],
        versions={"Python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
        | {name: installed[name].version for name in _PACKAGES if name in installed},
        command=command,
    )


def _plot(layers: Sequence[LayerComparison]) -> dict[str, Any]:
    """Places from 0 to 1, with the origin at the top left."""

    def height(power: float) -> float:
        return (_HIGHEST - min(max(power, _LOWEST), _HIGHEST)) / (_HIGHEST - _LOWEST)

    points = [
        {"x": (index + 0.5) / len(layers), "y": height(math.log10(layer.error or 1e-30)), "layer": layer}
        for index, layer in enumerate(layers)
    ]
    named = [point for point, layer in zip(points, layers) if layer.module]
    return {
        "points": points,
        "lines": [(height(power), f"1e{power}" if power else "1") for power in range(_LOWEST, _HIGHEST, 2)],
        "ticks": named[len(named) // 10 :: math.ceil(len(named) / 5) or 1],
        "first": next((point for point, layer in zip(points, layers) if not layer.is_right), None),
    }


def _pictures(evidence: Evidence) -> Iterator[dict[str, Any]]:
    """Both are shown on one scale: as the preparation says where they fit it, and else over the model's own range."""
    preparation = ImagePreprocessing.of(evidence.interface.image if evidence.interface else None)
    for name, (expected, got) in evidence.outputs.items():
        if expected.shape != got.shape or expected.ndim < 3 or (plain := preparation.to_picture(expected)) is None:
            continue
        expected, got = (
            np.nan_to_num(each[:1] if each.ndim == 4 else each).astype(np.float64) for each in (expected, got)
        )
        shown, extremes = preparation, np.isin(np.asarray(plain), (0, 255)).mean()
        if extremes > 0.3 or evidence.outputs[name][0].dtype.kind != "f":
            low, high = (0, 255) if evidence.outputs[name][0].dtype == np.uint8 else (expected.min(), expected.max())
            shown = ImagePreprocessing(
                value_range=(low, max(high, low + 1e-30)), layout=preparation.layout, bgr=preparation.bgr
            )
        difference = np.abs(got - expected)
        heat = ImagePreprocessing(value_range=(0, difference.max() or 1), layout=preparation.layout).to_picture(
            difference
        )
        images = [shown.to_picture(expected), shown.to_picture(got), heat]
        yield {"name": name, "images": [_inline(each) for each in images if each], "largest": difference.max()}


def _inline(image: Image.Image) -> str:
    image.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
    image.convert("RGB").save(content := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
