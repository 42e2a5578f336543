"""Fits what a user gives to the inputs that a file declares.

A file may be valid only for some sizes, such as heights that are multiples of 32. An image of 100 rows is then padded
to 128 by `fit_image`, and `unpadded` cuts an output of 256 rows back to 200.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from torchferry.core.errors import UsageError
from torchferry.core.interface import Limit, Port, Sizes, describe_shape
from torchferry.shapes.axes import broken_limit, contradicts_port
from torchferry.sources.inputs.images import ImagePreprocessing, layout_of

#: About how many pixels a side may grow, in the search for a size that the file takes.
_MAX_PADDING = 256


class Padding(NamedTuple):
    """An image's height and width, before and after padding."""

    original: tuple[int, int]
    padded: tuple[int, int]


def fit_array(port: Port, value: Any, sizes: Sizes) -> np.ndarray:
    """Checks an array or a tensor against a declared input, and casts it to the declared dtype.

    `sizes` holds the sizes of the dynamic axes in the other inputs so far. They must agree, and this one's are added.
    """
    if hasattr(value, "detach"):  # a tensor, recognized without importing torch
        value = value.detach().cpu()
    given = np.asarray(value)
    name = port["name"]
    shape = port["shape"]
    if not np.can_cast(given.dtype, port["dtype"], "same_kind"):
        raise UsageError(f"The input '{name}' must be {port['dtype']}, not {given.dtype}.")
    if contradicts_port(port, given.shape):
        raise UsageError(
            f"The input '{name}' must have the shape {describe_shape(shape)}, not {describe_shape(given.shape)}."
        )
    for label, size in zip(shape, given.shape):
        if not isinstance(label, str) or label == "?":
            continue
        known_size = sizes.setdefault(label, size)
        if known_size != size:
            raise UsageError(f"The axis '{label}' has the size {size} in '{name}', but {known_size} elsewhere.")
    return given.astype(port["dtype"], copy=False)


def fit_image(
    path: Path, preparation: ImagePreprocessing, port: Port, limits: Sequence[Limit]
) -> tuple[np.ndarray, Padding]:
    """Reads an image for a declared input, and pads its dynamic sides to sizes for which the file is valid."""
    if preparation.approximate:
        raise UsageError(
            f"{path} cannot be prepared as the model's own preprocessing does it.",
            hint="Pass an array that the model's own processor made, or choose a sizing with --resize or --letterbox.",
        )
    pixels = preparation.read(path)
    declared = dict(zip(preparation.layout, port["shape"]))
    declared_height = declared.get("h")
    declared_width = declared.get("w")

    height, width = preparation.sides(pixels)
    padded_height = _padded_side(height, declared_height, preparation.pad_to, limits)
    padded_width = _padded_side(width, declared_width, preparation.pad_to, limits)
    if isinstance(declared_height, str) and declared_height == declared_width:  # the file takes squares only
        padded_height = padded_width = max(padded_height, padded_width)
    pixels = preparation.padded(pixels, padded_height, padded_width)

    if contradicts_port(port, pixels.shape):
        hint = None
        if layout_of(port["shape"], "nchw") and f"{declared_height}{declared_width}".isdigit():
            sides = f"{declared_height}x{declared_width}"
            hint = f"Pass --resize {sides} or --letterbox {sides}."
        raise UsageError(
            f"{path} gives a tensor of {describe_shape(pixels.shape)}, "
            f"and '{port['name']}' must be {describe_shape(port['shape'])}.",
            hint=hint,
        )
    return pixels, Padding(original=(height, width), padded=(padded_height, padded_width))


def _padded_side(side: int, declared: Any, multiple: int, limits: Sequence[Limit]) -> int:
    """Rounds a side up to a multiple. A dynamic side grows on to the first one within the limits, if that is nearby."""
    smallest = side + -side % multiple
    if isinstance(declared, str):
        for size in range(smallest, side + _MAX_PADDING + multiple, multiple):
            if not broken_limit(limits, {declared: size}):
                return size
    return smallest


def unpadded(output: np.ndarray, padding: Padding, layout: str) -> np.ndarray:
    """Cuts the padding off an output that has the padded image's sides, or one multiple or fraction of both.

    Any other output is returned as it is. `layout` is that of the input, and says where to look for the sides first.
    It goes by the shape alone, so an output that is no picture is cut too if it happens to have such sides.
    """
    if padding.original == padding.padded:
        return output
    height, width = padding.original
    padded_height, padded_width = padding.padded
    # The sides are two neighboring axes among the last three.
    row_axes = list(range(max(output.ndim - 3, 0), output.ndim - 1))
    if not layout.endswith("c"):
        row_axes.reverse()
    for axis in row_axes:
        rows, columns = output.shape[axis : axis + 2]
        if _is_scaled(rows, columns, padded_height, padded_width):
            index = [slice(None)] * axis
            index.append(slice(_divide_up(height * rows, padded_height)))
            index.append(slice(_divide_up(width * columns, padded_width)))
            return output[tuple(index)]
    return output


def _is_scaled(rows: int, columns: int, height: int, width: int) -> bool:
    """Whether `rows` by `columns` is `height` by `width`, enlarged or reduced by a whole factor."""
    if not rows or rows * width != columns * height:
        return False
    return max(rows, height) % min(rows, height) == 0


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def image_suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}


def files_in(folder: Path) -> list[Path]:
    """The folder's images and .npy files, sorted by name. Hidden files are left out."""
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    suffixes = image_suffixes() | {".npy"}
    files = [file for file in folder.iterdir() if file.suffix.lower() in suffixes and not file.name.startswith(".")]
    if not files:
        raise UsageError(f"{folder} holds no image and no .npy file.")
    return sorted(files)
