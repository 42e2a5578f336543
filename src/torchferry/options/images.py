"""The group of options that say how an image becomes an input."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from torchferry.options import parsers
from torchferry.options.declaration import option, switch

_READING_IMAGES = ("convert", "verify", "run")


def _image_option(flag: str, metavar: str, help: str, type: type = str) -> Any:
    return option(flag, metavar, help, type=type, commands=_READING_IMAGES)


def _image_numbers(flag: str, metavar: str, help: str) -> Any:
    return option(flag, metavar, help, parse=functools.partial(parsers.numbers, option=flag), commands=_READING_IMAGES)


@dataclass
class ImageOptions:
    """The flags that fill `InputOptions.image`. `ImagePreprocessing` has their defaults, and checks them."""

    TITLE: ClassVar = "An image as an input, in the order of these steps"

    white: float | None = _image_option("--white", "LEVEL", "The value of white in a grey TIFF of over 8 bits.", float)
    grey: bool | None = switch("--grey/--colour", "One channel, or three.", default=None, commands=_READING_IMAGES)
    resize: Any = _image_numbers("--resize", "HxW|N", "Stretch it to this size, or its shorter side to N.")
    letterbox: Any = _image_numbers("--letterbox", "HxW", "Fit it into this size, and fill the rest.")
    fill: int | None = _image_option("--fill", "0..255", "The grey level of that filling.  [default: 114]", int)
    interpolation: str | None = _image_option(
        "--interpolation", "NAME", "nearest, bilinear, bicubic, lanczos, box or hamming.  [default: bilinear]"
    )
    crop: Any = _image_numbers("--crop", "HxW", "Keep this much of its centre.")
    bgr: bool | None = switch("--bgr/--rgb", "The order of its channels.", default=None, commands=_READING_IMAGES)
    value_range: Any = _image_numbers("--value-range", "LOW:HIGH", "What black and white become.  [default: 0:1]")
    mean: Any = _image_numbers("--mean", "A,B,C", "Subtract this from each channel.")
    std: Any = _image_numbers("--std", "A,B,C", "Divide each channel by this.")
    pad_to: int | None = _image_option("--pad-to", "N", "Pad its sides to a multiple of N.  [default: as needed]", int)
    layout: str | None = _image_option("--image-layout", "LAYOUT", "nchw, nhwc, chw or hwc.")
    dtype: str | None = _image_option("--image-dtype", "DTYPE", "float32, or uint8 from 0 to 255.")
