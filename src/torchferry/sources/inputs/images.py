"""Turns an image file into an input, as the model's own preprocessing would, and an output back into an image.

A layout names the axes of an array by letters: `nchw` is batch, channels, height and width. Sizes are given as height
and width, as in torchvision. PIL has them the other way round.
"""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from torchferry.core.errors import UsageError, describe_exception, suggest
from torchferry.core.interface import Port
from torchferry.options.inputs import Arguments

#: A larger image is refused, as a small file can hold one that fills the memory.
_MAX_PIXELS = 2**27
#: The largest size that a setting may ask for. Settings can come from a file's metadata, so they are not trusted.
_MAX_SIDE = 2**13
#: The bound on any other number in the settings, which keeps it finite in float32.
_MAX_VALUE = 1e30
#: An axis that is shorter than this is not taken for the side of an image.
_MIN_SIDE = 8
_LAYOUTS_BY_RANK = {4: ["nchw", "nhwc"], 3: ["chw", "hwc"], 2: ["hw"]}


@dataclass(frozen=True)
class _Numbers:
    """What a numeric setting may hold."""

    #: The allowed numbers of values. None for a setting that is one plain number, and no tuple.
    lengths: tuple[int, ...] | None
    are_whole: bool
    lowest: float
    highest: float

    def allows(self, numbers: Sequence[Any]) -> bool:
        if len(numbers) not in (self.lengths or (1,)):
            return False
        kind = int if self.are_whole else int | float
        return all(isinstance(number, kind) and self.lowest <= number <= self.highest for number in numbers)


_SIZE = _Numbers(lengths=(1, 2), are_whole=True, lowest=1, highest=_MAX_SIDE)
_NUMERIC_SETTINGS = {
    "resize": _SIZE,
    "letterbox": _SIZE,
    "crop": _SIZE,
    "canvas": _SIZE,
    "longest_side": _Numbers(lengths=None, are_whole=True, lowest=1, highest=_MAX_SIDE),
    "white": _Numbers(lengths=None, are_whole=False, lowest=1e-30, highest=_MAX_VALUE),
    "pad_to": _Numbers(lengths=None, are_whole=True, lowest=1, highest=_MAX_SIDE),
    "fill": _Numbers(lengths=None, are_whole=True, lowest=0, highest=255),
    "mean": _Numbers(lengths=(1, 3), are_whole=False, lowest=-_MAX_VALUE, highest=_MAX_VALUE),
    "std": _Numbers(lengths=(1, 3), are_whole=False, lowest=1e-30, highest=_MAX_VALUE),
    "value_range": _Numbers(lengths=(2,), are_whole=False, lowest=-_MAX_VALUE, highest=_MAX_VALUE),
}
_CHOICE_SETTINGS = {
    "interpolation": ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"),
    "crop_rounding": ("even", "down"),
    "layout": ("nchw", "nhwc", "chw", "hwc"),
    "dtype": ("float32", "float16", "float64", "uint8"),
}
_SIZING_SETTINGS = ("resize", "longest_side", "letterbox", "crop", "canvas", "approximate")


@dataclass(frozen=True)
class ImagePreprocessing:
    """How an image becomes an input. The fields are in the order of the steps, and are stored in a file's metadata."""

    #: The value of white in a grey image of more than 8 bits. None takes it from the file, if that says.
    white: float | None = None
    grey: bool = False
    #: Height and width, or one number for the shorter side.
    resize: tuple[int, ...] = ()
    #: What the longer side is resized to. With one number in `resize`, it is the most that this side may become.
    longest_side: int | None = None
    #: The size to fit the image into, keeping its aspect ratio. One number means a square, here and in `crop`.
    letterbox: tuple[int, ...] = ()
    interpolation: str = "bilinear"
    #: The grey level of the letterbox's borders. The default is YOLO's.
    fill: int = 114
    #: The size of a crop from the center.
    crop: tuple[int, ...] = ()
    #: Where a crop starts if the margin is odd. torchvision rounds to even, and transformers rounds down.
    crop_rounding: str = "even"
    bgr: bool = False
    #: What the levels 0 and 255 become, before `mean` and `std` apply. None of the three applies to an integer dtype.
    value_range: tuple[float, ...] = (0, 1)
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    #: The size that the result is extended to with zeros, at the bottom and the right.
    canvas: tuple[int, ...] = ()
    #: Each side is to be padded to a multiple of this.
    pad_to: int = 1
    layout: str = "nchw"
    dtype: str = "float32"
    #: Whether the model's own preprocessing is known to do something else. That will do for an example, and no more.
    approximate: bool = False

    @classmethod
    def of(cls, *layers: Mapping[str, Any] | None) -> ImagePreprocessing:
        """Checks and merges dicts of settings, of which the later ones win.

        One that resizes or letterboxes the image replaces all earlier sizing, the crop included.
        """
        settings: dict[str, Any] = {}
        for layer in layers:
            if not layer:
                continue
            if layer.keys() & {"resize", "letterbox"}:
                settings = {name: value for name, value in settings.items() if name not in _SIZING_SETTINGS}
            for name, value in layer.items():
                settings[name] = _checked_setting(name, value)
        if settings.get("resize") and settings.get("letterbox"):
            raise UsageError("An image is either resized or letterboxed.")
        return cls(**settings)

    def settings(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(ImagePreprocessing, name)}

    def for_port(self, port: Port) -> ImagePreprocessing:
        """The same preprocessing, with the layout, the channels and the dtype that a file declares for an input."""
        layout = layout_of(port["shape"], self.layout) or self.layout
        channels = 1 if layout == "hw" else dict(zip(layout, port["shape"])).get("c")
        grey = channels == 1 or (self.grey and channels != 3)
        return dataclasses.replace(self, layout=layout, dtype=port["dtype"], grey=grey)

    def read(self, path: Path) -> np.ndarray:
        """Reads an image and takes it through every step but the padding, for which there is `padded`."""
        return self.apply(_open_image(path, self.grey, self.white))

    def apply(self, image: Image.Image) -> np.ndarray:
        """Does what `read` does, to an open image with levels from 0 to 255."""
        pixels = np.atleast_3d(np.asarray(self._sized(image), np.float32))
        height, width, _ = pixels.shape
        channels = 1 if self.grey else 3
        pixels = np.broadcast_to(pixels, (height, width, channels))
        if self.bgr:
            pixels = pixels[..., ::-1]
        if max(len(self.mean), len(self.std)) > channels:
            raise UsageError("A grey image takes one mean and one deviation.")
        is_float = np.dtype(self.dtype).kind == "f"
        pixels = self._normalized(pixels) if is_float else pixels.round()
        if self.canvas:
            canvas_height, canvas_width = _height_and_width(self.canvas)
            pixels = np.pad(pixels, [(0, max(canvas_height - height, 0)), (0, max(canvas_width - width, 0)), (0, 0)])
        arranged = np.einsum(f"nhwc->{self.layout}", pixels[None])
        return np.ascontiguousarray(arranged, self.dtype)

    def _sized(self, image: Image.Image) -> Image.Image:
        method = Image.Resampling[self.interpolation.upper()]
        if self.resize or self.longest_side:
            width, height = self._resized_size(image.size)
            _check_size(width, height, "The resized image")
            image = image.resize((width, height), method)
        if self.letterbox:
            height, width = _height_and_width(self.letterbox)
            color = (self.fill,) * 3 if image.mode == "RGB" else self.fill
            image = ImageOps.pad(image, (width, height), method, color)
        if self.crop:
            height, width = _height_and_width(self.crop)
            rounded = round if self.crop_rounding == "even" else math.floor
            left = rounded((image.width - width) / 2)
            top = rounded((image.height - height) / 2)
            image = image.crop((left, top, left + width, top + height))
        return image

    def _resized_size(self, size: tuple[int, int]) -> list[int]:
        """Takes and gives a width and a height. Each case rounds as the libraries that use it do."""
        if len(self.resize) == 2:
            return [self.resize[1], self.resize[0]]
        shorter = min(size)
        longer = max(size)
        if self.longest_side and not self.resize:  # as for SAM
            return [max(int(side * (self.longest_side / longer) + 0.5), 1) for side in size]
        if self.longest_side and longer / shorter * self.resize[0] > self.longest_side:  # as for DETR
            exact = self.longest_side * shorter / longer
            if round(exact) == shorter:
                return list(size)
            return [max(round(exact), 1) if side == shorter else int(exact * longer / shorter) for side in size]
        return [self.resize[0] * side // shorter for side in size]

    def _normalized(self, pixels: np.ndarray) -> np.ndarray:
        low, high = self.value_range
        mean = np.array(self.mean, np.float32)
        std = np.array(self.std, np.float32)
        if mean.max() > max(high, 1) + (high - low):
            hint = "For a mean in grey levels, add --value-range 0:255."
            raise UsageError(f"The mean {mean.max():g} is far outside the range {low:g} to {high:g}.", hint=hint)
        return (pixels / np.float32(255 / (high - low)) + low - mean) / std

    def sides(self, array: np.ndarray) -> tuple[int, int]:
        """The height and width of an array in this layout."""
        return array.shape[self.layout.index("h")], array.shape[self.layout.index("w")]

    def padded(self, array: np.ndarray, height: int, width: int) -> np.ndarray:
        """Pads an array to these sides, at the bottom and the right, by repeating the last pixel."""
        wanted = {"h": height, "w": width}
        pads = [(0, wanted.get(axis, size) - size) for axis, size in zip(self.layout, array.shape)]
        return np.pad(array, pads, "edge")

    def to_picture(self, array: np.ndarray) -> Image.Image | None:
        """The first image in an output, with the normalization undone. None if it is not shaped like an image."""
        layout = layout_of(array.shape, self.layout)
        if layout is None or not array.size:
            return None
        pixels = array[0] if "n" in layout else array
        if layout.endswith("chw"):
            pixels = pixels.transpose(1, 2, 0)
        pixels = self._as_levels(np.atleast_3d(pixels))
        channels = pixels.shape[2]
        if channels == 1:
            return Image.fromarray(pixels[..., 0])
        rgba_order = [2, 1, 0, 3] if self.bgr else [0, 1, 2, 3]
        return Image.fromarray(pixels[..., rgba_order[:channels]])

    def _as_levels(self, pixels: np.ndarray) -> np.ndarray:
        """Turns an array in the layout `hwc` into levels from 0 to 255."""
        if pixels.dtype.kind == "f":
            low, high = self.value_range
            if pixels.shape[2] == 3 or self.grey:  # otherwise it is not of the input's kind, but a mask or the like
                pixels = pixels * self.std + self.mean
            pixels = np.nan_to_num((pixels - low) / (high - low) * 255)
        elif pixels.dtype == bool:
            pixels = pixels * 255
        return np.clip(np.round(pixels), 0, 255).astype(np.uint8)


def layout_of(shape: Sequence[Any], preferred: str) -> str | None:
    """The layout under which a shape is that of an image, or None. It may have dynamic sides.

    An image has one, three or four channels, and sides that are not too short. If the channels could be either first
    or last, they are where `preferred` has them.
    """
    layouts = _LAYOUTS_BY_RANK.get(len(shape), [])
    for layout in sorted(layouts, key=lambda layout: layout[-1] != preferred[-1]):
        sizes = dict(zip(layout, shape))
        has_short_side = any(isinstance(sizes[side], int) and sizes[side] < _MIN_SIDE for side in "hw")
        if sizes.get("c", 1) in (1, 3, 4) and not has_short_side:
            return layout
    return None


def _height_and_width(size: tuple[int, ...]) -> tuple[int, int]:
    """A single number is the side of a square."""
    return size[0], size[-1]


def _checked_setting(name: str, value: Any) -> Any:
    """Returns the value in the form that its field has, or raises if the setting cannot have it."""
    known = [field.name for field in dataclasses.fields(ImagePreprocessing)]
    if name not in known:
        raise UsageError(f"There is no image setting '{name}'.", hint=suggest(str(name), known))
    if name in _NUMERIC_SETTINGS:
        return _checked_numbers(name, value)
    if name in _CHOICE_SETTINGS and value not in _CHOICE_SETTINGS[name]:
        hint = f"Choose from: {', '.join(_CHOICE_SETTINGS[name])}."
        raise UsageError(f"An image's {name} cannot be {value!r}.", hint=hint)
    return value


def _checked_numbers(name: str, value: Any) -> Any:
    allowed = _NUMERIC_SETTINGS[name]
    numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not allowed.allows(numbers) or (name == "value_range" and numbers[0] >= numbers[1]):
        raise UsageError(f"An image's {name} cannot be {value!r}.")
    if allowed.lengths is None:
        return numbers[0]
    return numbers


def _check_size(width: int, height: int, description: str) -> None:
    if width * height > _MAX_PIXELS:
        raise UsageError(f"{description} is {width} by {height} pixels, and at most {_MAX_PIXELS} pixels are read.")


def _open_image(path: Path, grey: bool, white: float | None) -> Image.Image:
    """Opens an image upright, with levels from 0 to 255. It drops transparency, as a loader's `convert("RGB")` does."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            _check_size(image.width, image.height, str(path))
            _check_byte_order(image, path)
            tags = dict(getattr(image, "tag_v2", {}))
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith(("I", "F")):  # `convert` would clip these
                return _scaled_to_levels(np.asarray(upright), tags, white, path)
            return upright.convert("L" if grey else "RGB")
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}. {describe_exception(error)}") from error


def _check_byte_order(image: Image.Image, path: Path) -> None:
    """libtiff unpacks a compressed TIFF in this machine's byte order, and in two modes PIL then swaps it again."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or image.mode not in ("I", "F"):
        return
    if image.tag_v2.prefix == TiffImagePlugin.MM and image.info.get("compression") != "raw":
        message = f"The image {path} is a compressed big-endian TIFF of signed or float values, which PIL misreads."
        raise UsageError(message, hint="Save it uncompressed, or pass its values as a .npy file.")


def _scaled_to_levels(values: np.ndarray, tags: Mapping[int, Any], white: float | None, path: Path) -> Image.Image:
    """Scales a grey image of more than 8 bits. `tags` are those of a TIFF, and empty for any other format."""
    is_unsigned = values.dtype.kind != "f" and tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
    if is_unsigned and values.dtype == np.int32:  # PIL reads them as signed
        values = values.view(np.uint32)
    if not np.isfinite(values).all():
        raise UsageError(f"The image {path} holds NaN or infinity.", hint="Pass its values as a .npy file.")
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    if white is None and is_unsigned and bits <= 16:
        white = 2**bits - 1
    if white is None:
        white = _customary_white(values, path)
    levels = values / (white / 255)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white, which PIL undoes for 8 bits only
        levels = 255 - levels
    return Image.fromarray(levels.astype(np.float32))


def _customary_white(values: np.ndarray, path: Path) -> int:
    """Floats and 32-bit integers have no white of their own. Two customs are safe to follow, and the rest are not."""
    lowest = values.min()
    highest = values.max()
    if values.dtype.kind == "f" and lowest >= 0 and highest <= 1:
        return 1
    if lowest >= 0 and highest <= 255 and (values % 1 == 0).all():  # plain levels, which is how PIL converts them
        return 255
    raise UsageError(
        f"The image {path} has values from {lowest:g} to {highest:g}, and does not say which value is white.",
        hint="Say it with --white, as in --white 255 or --white 65535, or pass the input as a .npy file.",
    )


def is_image(value: Any) -> bool:
    """Whether an input is to be read as an image, as any path is that does not end in .npy."""
    return isinstance(value, Path) and value.suffix.lower() != ".npy"


def read_files(inputs: Any, read: Callable[[Any, Path], Any]) -> Any:
    """Replaces the paths among the inputs with arrays. The inputs are one value, a tuple, a dict or `Arguments`.

    `read` reads an image. It gets the input's name or position, and the path.
    """

    def read_one(key: Any, value: Any) -> Any:
        if is_image(value):
            return read(key, value)
        if isinstance(value, Path):
            return read_array(value)
        return value

    if isinstance(inputs, Arguments):
        return Arguments(args=read_files(inputs.args, read), kwargs=read_files(inputs.kwargs, read))
    if type(inputs) is dict:
        return {name: read_one(name, value) for name, value in inputs.items()}
    if type(inputs) is tuple:
        return tuple(read_one(position, value) for position, value in enumerate(inputs))
    return read_one(0, inputs)


def read_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read {path}. {describe_exception(error)}") from error
