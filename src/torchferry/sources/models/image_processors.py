"""Finds the image settings that do what an image processor of Hugging Face does, by running it.

A processor's configuration does not say what it does. With `size={"shortest_edge": 224}`, CLIP's resizes to 224, and
LeViT's to 256. MobileViT's has a mean that it never subtracts, and EfficientNet's divides by the deviation twice. So
the colours are measured on flat pictures, and the configuration only suggests candidates for the sizing. A candidate
is taken if it gives the processor's tensor for pictures of several shapes. If none does, the settings are marked as
`approximate`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from torchferry.core.errors import UsageError
from torchferry.sources.inputs.images import ImagePreprocessing

Settings = dict[str, Any]

#: Heights and widths: small and large, upright and lying, and one wide enough to meet a limit on the longer side.
_PICTURE_SIZES = ((75, 113), (131, 97), (53, 167), (481, 643), (90, 71))
#: ImageNet's custom is to resize to 256 for a crop of 224.
_USUAL_ENLARGEMENT = 256 / 224
#: PIL and torchvision round differently as they resize. This is the mean difference, in grey levels, that allows for.
_ROUNDING_LEVELS = 0.5
#: A measured mean or deviation is rounded to what float32 can show.
_DIGITS = 6


def settings_of(processor: Any) -> Settings:
    """Settings for `ImagePreprocessing`."""
    config = processor.to_dict()
    pictures = [_noise(height, width) for height, width in _PICTURE_SIZES]
    try:
        colours = _measure_colours(processor)
        expected = [_process(processor, picture) for picture in pictures]
    except Exception:  # it needs more than a picture, or makes something else of it, such as a row of patches
        return {"approximate": True}

    candidates = _sizing_candidates(config | config.get("data_config", {}))
    for sizing in candidates:
        with contextlib.suppress(UsageError):  # a size that the settings cannot hold
            preprocessing = ImagePreprocessing.of(colours | sizing)
            if all(_reproduces(preprocessing, picture, tensor) for picture, tensor in zip(pictures, expected)):
                return colours | sizing
    return colours | {"resize": expected[0].shape[2:], "approximate": True}


def _noise(height: int, width: int) -> Image.Image:
    """In noise, a shift by one pixel shows, and so does another kind of interpolation."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def _process(processor: Any, picture: Image.Image) -> np.ndarray:
    pixels = np.asarray(processor(images=picture, return_tensors="pt")["pixel_values"].float())
    if pixels.ndim != 4 or pixels.shape[:2] not in ((1, 1), (1, 3)):
        raise ValueError("The processor does not give one image.")
    return pixels


def _measure_colours(processor: Any) -> Settings:
    def centre(colour: str) -> np.ndarray:
        [pixels] = _process(processor, Image.new("RGB", (64, 64), colour))
        _, height, width = pixels.shape
        return pixels[:, height // 2, width // 2].astype(np.float64)

    black = centre("black")
    span = centre("white") - black
    if not (span > 0).all():
        raise ValueError("The processor does not keep white above black.")
    redness = (centre("red") - black) / span
    return {
        "grey": len(black) == 1,
        "bgr": bool(redness[-1] > redness[0]),
        "mean": [float(f"{value:.{_DIGITS}g}") + 0.0 for value in -black / span],
        "std": [float(f"{value:.{_DIGITS}g}") for value in 1 / span],
    }


def _sizing_candidates(config: Mapping[str, Any]) -> Iterator[Settings]:
    """Yields the ways in which the configuration's numbers might be used, the plainest first."""
    size = _as_size(config.get("size") or config.get("input_size"))
    crops = dict.fromkeys([_sides(_as_size(config.get("crop_size"))), (), _sides(size)])
    canvases = dict.fromkeys([(), _sides(_as_size(config.get("pad_size")))])
    for resizing, crop, canvas in itertools.product(_resizings(size, config.get("crop_pct")), crops, canvases):
        sizing = resizing | {"interpolation": _interpolation(config)}
        if canvas:
            sizing["canvas"] = canvas
        if not crop:
            yield sizing
            continue
        for rounding in ("down", "even"):
            yield sizing | {"crop": crop, "crop_rounding": rounding}


def _resizings(size: Mapping[str, int], crop_fraction: float | None) -> Iterator[Settings]:
    sides = _sides(size)
    if "longest_edge" in size:
        if sides:
            yield {"resize": sides[0], "longest_side": size["longest_edge"]}
        yield {"longest_side": size["longest_edge"]}
    if sides:
        enlarged = [sides, tuple(int(_USUAL_ENLARGEMENT * side) for side in sides)]
        if crop_fraction:
            enlarged.insert(1, tuple(int(side / crop_fraction) for side in sides))
        for height, width in enlarged:
            yield {"resize": (height, width)}
            yield {"resize": height}
    yield {}


def _as_size(size: Any) -> dict[str, int]:
    """A size in any of its spellings, as a dict with `height` and `width`, `shortest_edge` or `longest_edge`."""
    if isinstance(size, int):
        return {"shortest_edge": size}
    if isinstance(size, list | tuple):
        return dict(zip(("width", "height"), reversed(size)))
    return {name: side for name, side in dict(size or {}).items() if side}


def _sides(size: Mapping[str, int]) -> tuple[int, ...]:
    if "shortest_edge" in size:
        return size["shortest_edge"], size["shortest_edge"]
    if "height" in size and "width" in size:
        return size["height"], size["width"]
    return ()


def _interpolation(config: Mapping[str, Any]) -> str:
    resample = config.get("resample")
    if isinstance(resample, int):
        return Image.Resampling(resample).name.lower()
    return str(config.get("interpolation", "bilinear"))


def _reproduces(preprocessing: ImagePreprocessing, picture: Image.Image, expected: np.ndarray) -> bool:
    actual = preprocessing.apply(picture.convert("L") if preprocessing.grey else picture)
    if actual.shape != expected.shape:
        return False
    levels = np.abs(actual - expected) * np.reshape(preprocessing.std, (-1, 1, 1)) * 255
    return bool(levels.mean() <= _ROUNDING_LEVELS)
