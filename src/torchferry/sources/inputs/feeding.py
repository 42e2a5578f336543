"""Fits what a user gives to the inputs that a file declares."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from torchferry.core.errors import UsageError
from torchferry.core.interface import Limit, Port, Sizes, describe_shape
from torchferry.shapes.axes import broken_limit, contradicts_port
from torchferry.sources.inputs.images import ImagePreprocessing, layout_of

_MOST_PADDING = 256

#: An image's height and width, and those after padding.
Padding = tuple[tuple[int, int], tuple[int, int]]


def array(port: Port, value: Any, sizes: Sizes) -> np.ndarray:
    """Adds the sizes of its dynamic axes to those known."""
    given = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    name, shape = port["name"], port["shape"]
    if not np.can_cast(given.dtype, port["dtype"], "same_kind"):
        raise UsageError(f"The input '{name}' must be {port['dtype']}, not {given.dtype}.")
    if contradicts_port(port, given.shape):
        raise UsageError(
            f"The input '{name}' must have the shape {describe_shape(shape)}, not {describe_shape(given.shape)}."
        )
    for label, real in zip(shape, given.shape):
        if isinstance(label, str) and label != "?" and sizes.setdefault(label, real) != real:
            raise UsageError(f"The axis '{label}' has the size {real} in '{name}', but {sizes[label]} elsewhere.")
    return given.astype(port["dtype"], copy=False)


def image(
    path: Path, preparation: ImagePreprocessing, port: Port, limits: Sequence[Limit]
) -> tuple[np.ndarray, Padding]:
    """Each dynamic side is padded to the first size for which the file is valid, if there is one nearby."""
    pixels, declared = preparation.read(path), dict(zip(preparation.layout, port["shape"]))

    def padded(side: int, label: Any) -> int:
        sizes = range(side + -side % preparation.pad_to, side + _MOST_PADDING + preparation.pad_to, preparation.pad_to)
        return next((n for n in sizes if not isinstance(label, str) or not broken_limit(limits, {label: n})), sizes[0])

    height, width = preparation.sides(pixels)
    wanted = padded(height, declared.get("h")), padded(width, declared.get("w"))
    if isinstance(declared.get("h"), str) and declared["h"] == declared.get("w"):
        wanted = (max(wanted), max(wanted))
    if contradicts_port(port, (pixels := preparation.padded(pixels, *wanted)).shape):
        sides = "x".join(str(declared.get(side)) for side in "hw")
        raise UsageError(
            f"{path} gives a tensor of {describe_shape(pixels.shape)}, "
            f"and '{port['name']}' must be {describe_shape(port['shape'])}.",
            hint=f"Pass --resize {sides} or --letterbox {sides}."
            if layout_of(port["shape"], "nchw") and sides.replace("x", "").isdigit()
            else None,
        )
    return pixels, ((height, width), wanted)


def unpadded(output: np.ndarray, padding: Padding, layout: str) -> np.ndarray:
    """Cuts the padding off an output that has the padded image's sides, or one multiple or fraction of both."""
    (height, width), (tall, wide) = padding
    for first in sorted(range(max(output.ndim - 3, 0), output.ndim - 1), reverse=not layout.endswith("c")):
        rows, columns = output.shape[first : first + 2]
        if (
            rows * wide == columns * tall
            and rows
            and not max(rows, tall) % min(rows, tall)
            and (height, width) != (tall, wide)
        ):
            return output[
                (*[slice(None)] * first, slice(-(-height * rows // tall)), slice(-(-width * columns // wide)))
            ]
    return output


def files_in(folder: Path, arrays: Sequence[str] = (".npy",)) -> list[Path]:
    """Its images, and its files with the suffixes of `arrays`."""
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    suffixes = {*arrays, *(suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN)}
    files = [file for file in sorted(folder.iterdir()) if file.suffix.lower() in suffixes and file.name[0] != "."]
    if not files:
        raise UsageError(f"{folder} holds no image and no {' or '.join(arrays)} file.")
    return files
