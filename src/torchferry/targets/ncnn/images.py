"""Rules for pooling, resizing and sampling images, and what they share with `convolution.py`.

A blob holds one image, as [channels, height, width]. But one element of the batch may be several images, such as the
frames of a clip. Pooling and resizing take those as further channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.lower.builder import NoEquivalent
from torchferry.lower.convolution import Window
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym
from torchferry.targets.ncnn import batch, movement, reductions, slicing, tensors
from torchferry.targets.ncnn.known_values import sizes_array
from torchferry.targets.ncnn.layer_types import NEAREST
from torchferry.targets.ncnn.movement import as_tensor, known
from torchferry.targets.ncnn.network import Blob, Network, is_fixed, rules
from torchferry.targets.ncnn.tensors import Operand, Tensor

_RESIZE_TYPES = {"nearest": NEAREST, "linear": 2, "cubic": 3}
_SAMPLE_PADDINGS = {"zeros": 1, "border": 2}
_BILINEAR_SAMPLES = 1
#: Pooling's mode in which it adds no padding of its own.
_EXPLICIT_PADDING = 1


def per_axis(**arrays: Any) -> dict[str, int]:
    """Gives `kernel=[3, 5]` as `kernel_h=3, kernel_w=5`."""
    return {f"{name}_{axis}": int(each) for name, array in arrays.items() for axis, each in zip("whd", array[::-1])}


def window_parameters(window: Window) -> dict[str, int]:
    return per_axis(kernel=window.kernel, stride=window.strides, pad_before=window.before, pad_after=window.after)


def window_counts(sizes: Sequence[Sym], window: Window) -> list[Sym]:
    """Returns the number of windows along each axis."""
    margins = (window.before + window.after - window.span).tolist()
    strides = window.strides.tolist()
    return [sym.add(sym.floordiv(sym.add(*pair), stride), 1) for *pair, stride in zip(sizes, margins, strides)]


def as_images(net: Network, x: Operand) -> Tensor:
    x = as_tensor(net, x)
    batch.require_leading(x)
    if x.ndim > 5:
        raise NoEquivalent("it takes at most three spatial axes")
    return x


def _planes(net: Network, x: Tensor) -> Blob:
    """Returns the channels of all images as those of one."""
    return tensors.view(net, x.blob, (sym.product(x.shape[:2]), *x.shape[2:]))


def one_image(net: Network, x: Tensor) -> Blob:
    if x.shape[0] != 1:
        raise NoEquivalent("it takes one image for each element of the batch")
    return tensors.view(net, x.blob, x.shape[1:])


# Pooling


@rules("MaxPool", "AveragePool")
def pool(net: Network, x: Operand, *, ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any) -> Tensor:
    """ncnn's own ceil mode lets a window start in the padding, and PyTorch's does not. So that is padding here."""
    x = as_images(net, x)
    window = Window.from_attributes(attrs)
    if ceil_mode:
        overhang = _overhang(x.shape[2:], window)
        if count_include_pad and overhang.any():  # The padding counts in a mean, but what hangs over it does not.
            pads = sizes_array([0, 0, *window.before.tolist(), 0, 0, *window.after.tolist()])
            x = slicing.pad(net, x, pads)
            window.before = window.zeros
            window.after = window.zeros
            count_include_pad = 0
        window.after = window.after + overhang
    planes = _planes(net, x)
    sizes = window_counts(x.shape[2:], window)
    parameters = window_parameters(window) | {"pad_mode": _EXPLICIT_PADDING}
    if net.op_type == "AveragePool":
        parameters["pooling_type"] = reductions.POOLING_TYPES["ReduceMean"]
        parameters["count_include_pad"] = int(count_include_pad or not window.is_padded)
    layer_type = "Pooling" if len(sizes) == 2 else "Pooling3D"
    return x.holding(net.add(layer_type, [planes], (planes.shape[0], *sizes), **parameters), (*x.shape[:2], *sizes))


def _overhang(sizes: Sequence[Sym], window: Window) -> np.ndarray:
    """Returns the further padding at the end of each axis with which rounding down gives the windows of ceil mode."""
    most = np.clip(window.kernel - 1 - window.after, 0, window.strides - 1)
    if not is_fixed(sizes):
        return most
    needed = (window.kernel - sizes - window.before - window.after) % window.strides
    return np.where(needed <= most, needed, 0)


# Resizing and sampling


@rules("Resize")
def resize(
    net: Network,
    x: Operand,
    roi: Operand | None = None,
    scales: Operand | None = None,
    sizes: Operand | None = None,
    **attrs: Any,
) -> Tensor:
    """`supported_ops.py` lets only those forms through in which Interp samples at the same positions."""
    x = as_images(net, x)
    if sizes is not None and sizes.shape != (0,):
        new_sizes = known(sizes, "sizes")
        if tuple(new_sizes) == batch.full_shape(net, x):
            return x
        if x.ndim != 4 or tuple(new_sizes[:2]) != batch.full_shape(net, x)[:2]:
            raise NoEquivalent("it resizes only height and width")
    else:
        assert scales is not None
        new_sizes = [sym.floor(sym.mul(*pair)) for pair in zip(x.shape, known(scales, "scales"))]
    height, width = new_sizes[2:]
    mode = attrs.get("mode", "nearest")
    aligns_corners = attrs.get("coordinate_transformation_mode") == "align_corners"
    planes = _planes(net, x)
    if mode == "nearest" or planes.shape[1:] == (1, 1):
        blob = movement.resized(net, planes, height, width, resize_type=NEAREST)
    else:
        blob = _interpolated(net, planes, height, width, mode, aligns_corners)
    return x.holding(blob, (*x.shape[:2], height, width))


def _interpolated(net: Network, planes: Blob, height: Sym, width: Sym, mode: str, aligns_corners: bool) -> Blob:
    """Interp reads two pixels even of an axis that has one, and with aligned corners it divides by the size less 1."""
    source_sizes = [sym.maximum(size, 2) for size in planes.shape[1:]]
    planes = movement.resized(net, planes, *source_sizes, resize_type=NEAREST)
    sizes = [sym.maximum(size, 2) if aligns_corners else size for size in (height, width)]
    blob = movement.resized(net, planes, *sizes, resize_type=_RESIZE_TYPES[mode], align_corner=int(aligns_corners))
    rows = slicing.crop(net, Tensor(blob, blob.shape), 1, 0, height)
    return slicing.crop(net, rows, 2, 0, width).blob


@rules("DepthToSpace")
def depth_to_space(net: Network, x: Operand, *, blocksize: int, mode: str) -> Tensor:
    x = as_images(net, x)
    count, channels, height, width = x.shape
    shape = (count, sym.floordiv(channels, blocksize**2), sym.mul(height, blocksize), sym.mul(width, blocksize))
    planes = (sym.product(shape[:2]), *shape[2:])
    return x.holding(net.add("PixelShuffle", [_planes(net, x)], planes, upscale_factor=blocksize), shape)


@rules("GridSample")
def grid_sample(
    net: Network, x: Operand, grid: Operand, *, align_corners: int = 0, padding_mode: str = "zeros", **_: str
) -> Tensor:
    position = batch.common_position([x, grid])
    image, points = (one_image(net, as_images(net, batch.for_one_element(net, each, position))) for each in (x, grid))
    shape = (image.shape[0], *points.shape[:2])
    parameters = {"sample_type": _BILINEAR_SAMPLES, "padding_mode": _SAMPLE_PADDINGS[padding_mode]}
    blob = net.add("GridSample", [image, points], shape, align_corner=align_corners, **parameters)
    return Tensor(blob, (1, *shape), position)
