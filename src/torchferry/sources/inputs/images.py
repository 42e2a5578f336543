"""From an image file to an input, as the model's own pre-processing would do it, and from an output back."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from torchferry.core.errors import UsageError, describe_exception, suggest
from torchferry.core.interface import Port
from torchferry.core.request import Arguments

LARGEST = 2**27  # pixels
_GEOMETRY = ("resize", "letterbox", "crop")
_CHOICES = {
    "interpolation": ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"),
    "layout": ("nchw", "nhwc", "chw", "hwc"),
    "dtype": ("float32", "float16", "float64", "uint8"),
}
#: How many numbers each may hold.
_COUNTS = {"resize": (1, 2), "letterbox": (1, 2), "crop": (1, 2), "mean": (1, 3), "std": (1, 3), "value_range": (2,)}


@dataclass(frozen=True)
class ImagePreprocessing:
    """In the order of the steps. Sizes are height and width; one alone is the shorter side for `resize`."""

    grey: bool = False
    resize: tuple[int, ...] = ()
    letterbox: tuple[int, ...] = ()
    interpolation: str = "bilinear"
    fill: int = 114
    crop: tuple[int, ...] = ()
    bgr: bool = False
    value_range: tuple[float, ...] = (0, 1)
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    pad_to: int = 1
    layout: str = "nchw"
    dtype: str = "float32"

    @classmethod
    def of(cls, *layers: Mapping[str, Any] | None) -> ImagePreprocessing:
        """Later settings go before earlier ones. One that sizes the image replaces all earlier sizing."""
        settings: dict[str, Any] = {}
        for layer in filter(None, layers):
            if layer.keys() & {"resize", "letterbox"}:
                settings = {name: value for name, value in settings.items() if name not in _GEOMETRY}
            settings |= {name: _checked(name, value) for name, value in layer.items()}
        if settings.get("resize") and settings.get("letterbox"):
            raise UsageError("An image is either resized or letterboxed.")
        return cls(**settings)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(ImagePreprocessing, name)}

    def for_port(self, port: Port) -> ImagePreprocessing:
        """With the layout, the channels and the type that a file declares."""
        layout = layout_of(port["shape"], self.layout) or self.layout
        channels = dict(zip(layout, port["shape"])).get("c", 1 if layout == "hw" else None)
        return dataclasses.replace(
            self, layout=layout, dtype=port["dtype"], grey=channels == 1 or (self.grey and channels != 3)
        )

    def read(self, path: Path) -> np.ndarray:
        """Not yet padded."""
        pixels = np.atleast_3d(np.asarray(self._sized(_opened(path, self.grey)), np.float32))
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 1 if self.grey else 3))[..., :: -1 if self.bgr else 1]
        if max(len(self.mean), len(self.std)) > pixels.shape[2]:
            raise UsageError("A grey image takes one mean and one deviation.")
        if np.dtype(self.dtype).kind == "f":
            (low, high), mean, std = self.value_range, np.array(self.mean, np.float32), np.array(self.std, np.float32)
            if mean.max() > max(high, 1) + (high - low):
                hint = "For a mean in grey levels, add --value-range 0:255."
                raise UsageError(f"The mean {mean.max():g} is far outside the range {low:g} to {high:g}.", hint=hint)
            pixels = (pixels / np.float32(255 / (high - low)) + low - mean) / std
        else:
            pixels = pixels.round()
        batch = np.einsum(f"nhwc->{self.layout}", pixels[None])
        return np.ascontiguousarray(batch, self.dtype)

    def _sized(self, image: Image.Image) -> Image.Image:
        method = Image.Resampling[self.interpolation.upper()]
        if self.resize:
            scaled = [self.resize[0] * side // min(image.size) for side in image.size]
            width, height = scaled if len(self.resize) == 1 else self.resize[::-1]
            _check_size(width, height, "The resized image")
            image = image.resize((width, height), method)
        if self.letterbox:
            fill = (self.fill,) * 3 if image.mode == "RGB" else self.fill
            image = ImageOps.pad(image, (self.letterbox[-1], self.letterbox[0]), method, fill)
        if self.crop:
            left, top = (round((side - kept) / 2) for side, kept in zip(image.size, (self.crop[-1], self.crop[0])))
            image = image.crop((left, top, left + self.crop[-1], top + self.crop[0]))
        return image

    def sides(self, array: np.ndarray) -> tuple[int, int]:
        return array.shape[self.layout.index("h")], array.shape[self.layout.index("w")]

    def padded(self, array: np.ndarray, height: int, width: int) -> np.ndarray:
        """At the bottom and the right, with the last pixel repeated."""
        wanted = {"h": height, "w": width}
        return np.pad(array, [(0, wanted.get(axis, n) - n) for axis, n in zip(self.layout, array.shape)], "edge")

    def picture(self, array: np.ndarray) -> Image.Image | None:
        """The first image in an output, with this preparation undone. None if it is not like an image."""
        if (layout := layout_of(array.shape, self.layout)) is None or not array.size:
            return None
        first = array[0] if "n" in layout else array
        pixels = np.atleast_3d(first.transpose(1, 2, 0) if layout.endswith("chw") else first)
        if pixels.dtype.kind == "f":
            low, high = self.value_range
            if pixels.shape[2] == 3 or self.grey:
                pixels = pixels * self.std + self.mean
            pixels = np.nan_to_num((pixels - low) / (high - low) * 255)
        pixels = np.clip(np.round(pixels * (255 if pixels.dtype == bool else 1)), 0, 255).astype(np.uint8)
        if pixels.shape[2] == 1:
            return Image.fromarray(pixels[..., 0])
        return Image.fromarray(pixels[..., ([2, 1, 0, 3] if self.bgr else [0, 1, 2, 3])[: pixels.shape[2]]])


def layout_of(shape: Any, preferred: str) -> str | None:
    """Under which a tensor of this shape is an image: it has one, three or four channels, and sides of 8 or more."""
    layouts = {4: ["nchw", "nhwc"], 3: ["chw", "hwc"], 2: ["hw"]}.get(len(shape), [])
    for layout in sorted(layouts, key=lambda each: each[-1] != preferred[-1]):
        sizes = dict(zip(layout, shape))
        if sizes.get("c", 1) in (1, 3, 4) and all(
            not isinstance(sizes[side], int) or sizes[side] >= 8 for side in "hw"
        ):
            return layout
    return None


def _checked(name: str, value: Any) -> Any:
    names = [field.name for field in dataclasses.fields(ImagePreprocessing)]
    if name not in names:
        raise UsageError(f"There is no image setting '{name}'.", hint=suggest(str(name), names))
    if name in _CHOICES and value not in _CHOICES[name]:
        raise UsageError(f"An image's {name} cannot be {value!r}.", hint=f"Choose from: {', '.join(_CHOICES[name])}.")
    if name in _CHOICES or name in ("grey", "bgr"):
        return value
    numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
    is_whole = name in (*_GEOMETRY, "pad_to", "fill")
    lowest, highest = {"fill": (0, 255), "std": (1e-30, 1e30)}.get(name, (1, 2**13) if is_whole else (-1e30, 1e30))
    is_valid = all(isinstance(n, int if is_whole else int | float) and lowest <= n <= highest for n in numbers)
    if (
        not is_valid
        or len(numbers) not in _COUNTS.get(name, (1,))
        or (name == "value_range" and numbers[0] >= numbers[1])
    ):
        raise UsageError(f"An image's {name} cannot be {value!r}.")
    return numbers if name in _COUNTS else numbers[0]


def _check_size(width: int, height: int, bound_model: str) -> None:
    if width * height > LARGEST:
        raise UsageError(f"{bound_model} is {width} by {height} pixels, and at most {LARGEST} pixels are read.")


def _opened(path: Path, grey: bool) -> Image.Image:
    """Upright, with values from 0 to 255. Transparency is dropped, as `convert("RGB")` in a data loader does."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            _check_size(*image.size, str(path))
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith(("I", "F")):  # 16 bits of grey, or floats up to 1, which `convert` would clip
                return Image.fromarray(np.asarray(upright, np.float32) / (257 if "I" in upright.mode else 1 / 255))
            return upright.convert("L" if grey else "RGB")
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}. {describe_exception(error)}") from error


def is_image(value: Any) -> bool:
    return isinstance(value, Path) and value.suffix.lower() != ".npy"


def read_files(inputs: Any, read: Callable[[Any, Path], Any]) -> Any:
    """Inputs of any form, with the paths among them read. `read` gets an image's name or position, and its path."""

    def one(key: Any, value: Any) -> Any:
        return read(key, value) if is_image(value) else read_array(value) if isinstance(value, Path) else value

    if isinstance(inputs, Arguments):
        return Arguments(read_files(inputs.args, read), read_files(inputs.kwargs, read))
    if type(inputs) is dict:
        return {name: one(name, value) for name, value in inputs.items()}
    return tuple(map(one, range(len(inputs)), inputs)) if type(inputs) is tuple else one(0, inputs)


def read_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read {path}. {describe_exception(error)}") from error
