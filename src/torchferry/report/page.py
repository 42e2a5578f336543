"""Renders the page of `--report` from `page.html`. Its plot and pictures are inline, so it needs no other file."""

from __future__ import annotations

import base64
import contextlib
import io
import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.evidence import Evidence, LayerComparison
from torchferry.core.interface import describe_sizes
from torchferry.core.result import Result
from torchferry.report import templates
from torchferry.report.wording import describe_port, describe_precision, describe_valid_sizes
from torchferry.sources.inputs.images import ImagePreprocessing

#: The packages whose versions the page lists, if they are installed.
_PACKAGES = ("torchferry", "torch", "onnx", "onnxruntime", "numpy", "tensorflow", "ai-edge-litert")

# These keep the page small: the pixels on a picture's longer side, and the outputs that get pictures.
_MAX_PICTURE_SIDE = 640
_MAX_PICTURED_OUTPUTS = 4
#: If a larger share of a picture is pure black or white, the output is not in the value range of the input images.
_MAX_CLIPPED_SHARE = 0.3

# The plot's vertical axis is logarithmic, between these powers of ten.
_LOWEST_POWER = -8
_HIGHEST_POWER = 1
#: The horizontal axis names at most this many modules.
_MAX_LABELS = 5
#: Stands in for zero, in a logarithm and as the width of a range.
_TINY = 1e-30


class _Verdict(NamedTuple):
    """The page's heading, and the class that gives it its color."""

    title: str
    css_class: str


def render(outcome: Result | ConversionError, diagnostics: Diagnostics, command: str) -> str:
    """Returns the page's HTML. `command` is shown as the way to repeat the job."""
    evidence = diagnostics.evidence
    valid_for = None
    if evidence.interface is not None:
        valid_for = describe_valid_sizes(evidence.interface.inputs, evidence.interface.valid_for)
    quantization = {}
    if isinstance(outcome, Result):
        quantization = describe_precision(outcome.precision)
    return _load_template().render(
        verdict=_verdict(outcome),
        result=outcome if isinstance(outcome, Result) else None,
        error=outcome if isinstance(outcome, ConversionError) else None,
        divergence=outcome.first_wrong if isinstance(outcome, MismatchError) else None,
        diagnostics=diagnostics,
        evidence=evidence,
        valid_for=valid_for,
        quantization=quantization,
        plot=_plot(evidence.layers),
        pictures=_output_pictures(evidence),
        versions=_versions(),
        command=command,
    )


def _load_template() -> jinja2.Template:
    environment = templates.environment()
    environment.filters["port"] = describe_port
    environment.filters["sizes"] = describe_sizes
    environment.filters["short"] = lambda number: f"{number:.2g}"
    return environment.get_template("page.html")


def _verdict(outcome: Result | ConversionError) -> _Verdict:
    if isinstance(outcome, MismatchError):
        return _Verdict("Does not match", "bad")
    if isinstance(outcome, ConversionError):
        return _Verdict("Refused", "bad")
    if outcome.verified:
        return _Verdict("Verified", "good")
    return _Verdict("Not verified", "open")


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


# The plot of the error by layer


@dataclass
class _Point:
    """One layer's dot. Positions go from 0 to 1, with the origin at the top left."""

    x: float
    y: float
    layer: LayerComparison


class _GridLine(NamedTuple):
    """A horizontal line of the plot, at a power of ten."""

    y: float
    label: str


@dataclass
class _Plot:
    """What the template needs to draw the error of each layer, on a logarithmic scale."""

    points: list[_Point]
    grid_lines: list[_GridLine]
    #: The points whose modules are named under the plot.
    labeled_points: list[_Point]
    first_wrong: _Point | None


def _plot(layers: Sequence[LayerComparison]) -> _Plot:
    points = []
    for index, layer in enumerate(layers):
        x = (index + 0.5) / len(layers)
        points.append(_Point(x, _y_of_power(math.log10(layer.error or _TINY)), layer))

    grid_lines = []
    for power in range(_LOWEST_POWER, _HIGHEST_POWER, 2):
        label = "1" if power == 0 else f"1e{power}"
        grid_lines.append(_GridLine(_y_of_power(power), label))

    # The labels are evenly spaced, and start half a step in.
    named = [point for point in points if point.layer.module]
    start = len(named) // (2 * _MAX_LABELS)
    step = max(math.ceil(len(named) / _MAX_LABELS), 1)
    first_wrong = next((point for point in points if not point.layer.is_right), None)
    return _Plot(points, grid_lines, named[start::step], first_wrong)


def _y_of_power(power: float) -> float:
    clamped = min(max(power, _LOWEST_POWER), _HIGHEST_POWER)
    return (_HIGHEST_POWER - clamped) / (_HIGHEST_POWER - _LOWEST_POWER)


# Pictures of the outputs


@dataclass
class _OutputPictures:
    """An output that is shaped like an image, for the page to show beside the reference's."""

    name: str
    #: The reference's output, the file's, and their difference, as data URLs.
    images: list[str]
    largest_difference: float


def _output_pictures(evidence: Evidence) -> list[_OutputPictures]:
    """Returns pictures of the first outputs that are shaped like images."""
    settings = None if evidence.interface is None else evidence.interface.image
    preprocessing = ImagePreprocessing.of(settings)
    pictures = []
    for name, (expected, got) in evidence.outputs.items():
        if expected.shape != got.shape or expected.ndim < 3:
            continue
        scale = _display_scale(expected, preprocessing)
        if scale is not None:
            pictures.append(_compare_pictures(name, _first_image(expected), _first_image(got), scale))
    return pictures[:_MAX_PICTURED_OUTPUTS]


def _first_image(array: np.ndarray) -> np.ndarray:
    """Cuts a batch down to one image, of finite float64 values."""
    if array.ndim == 4:
        array = array[:1]
    return np.nan_to_num(array).astype(np.float64)


def _display_scale(expected: np.ndarray, preprocessing: ImagePreprocessing) -> ImagePreprocessing | None:
    """Returns how an output's values become pixels, or None if it is not shaped like an image.

    An output that fits the preprocessing of the inputs is shown by undoing that. Any other is shown over its own range.
    """
    picture = preprocessing.to_picture(expected)
    if picture is None:
        return None
    clipped_share = np.isin(np.asarray(picture), (0, 255)).mean()
    if expected.dtype.kind == "f" and clipped_share <= _MAX_CLIPPED_SHARE:
        return preprocessing

    if expected.dtype == np.uint8:
        value_range = (0, 255)
    else:
        image = _first_image(expected)
        low = image.min()
        value_range = (low, max(image.max(), low + _TINY))
    return ImagePreprocessing(value_range=value_range, layout=preprocessing.layout, bgr=preprocessing.bgr)


def _compare_pictures(name: str, expected: np.ndarray, got: np.ndarray, scale: ImagePreprocessing) -> _OutputPictures:
    """Shows both outputs on one scale, and their difference on a scale of its own."""
    difference = np.abs(got - expected)
    largest = difference.max()
    difference_scale = ImagePreprocessing(value_range=(0, largest or 1), layout=scale.layout)
    pictures = [scale.to_picture(expected), scale.to_picture(got), difference_scale.to_picture(difference)]
    return _OutputPictures(name, [_data_url(picture) for picture in pictures if picture is not None], largest)


def _data_url(picture: Image.Image) -> str:
    picture.thumbnail((_MAX_PICTURE_SIDE, _MAX_PICTURE_SIDE))
    png = io.BytesIO()
    picture.convert("RGB").save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
