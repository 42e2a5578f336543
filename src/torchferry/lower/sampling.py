"""Rules for the operators that read an image between its pixels: DeformConv, GridSample and RoiAlign.

Each rule works out, for every spatial axis, the *taps* of its sample points: the whole pixels next to each point, with
their weights. `_sample` then reads every combination of taps with one Gather. For a bilinear sample at (1.25, 3.5):

    taps of y    row 1 with weight 0.75, row 2 with weight 0.25
    taps of x    column 3 with weight 0.5, column 4 with weight 0.5
    sample       0.375 * image[1, 3] + 0.375 * image[1, 4] + 0.125 * image[2, 3] + 0.125 * image[2, 4]

A tap outside the image reads zero, and no index is ever out of range. Batch and image sizes may be dynamic.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.resize import cubic_weight

#: The coefficient of the cubic kernel in GridSample, as in PyTorch.
_BICUBIC_COEFFICIENT = -0.75


class _Tap(NamedTuple):
    """One neighboring pixel of each sample point. Both tensors have an element for each point, or broadcast to that."""

    #: The index of the pixel.
    pixel: Value
    #: None stands for a weight of 1.
    weight: Value | None


def _linear_taps(op: LoweringBuilder, positions: Value) -> list[_Tap]:
    floor = op.Floor(positions)
    fraction = op.Sub(positions, floor)
    return [_Tap(floor, op.Sub(1.0, fraction)), _Tap(op.Add(floor, 1.0), fraction)]


def _clamp(op: LoweringBuilder, positions: Value, last: Value) -> Value:
    """A NaN becomes 0, as in PyTorch. It would pass through a Max, and then be cast to an index out of range."""
    return op.Where(op.Greater(positions, 0.0), op.Min(positions, last), 0.0)


def _sample(op: LoweringBuilder, x: Value, batch_indices: Value, taps_by_axis: Sequence[Sequence[_Tap]]) -> Value:
    """Sums the weighted pixels of x [batch, channels, ...] at every combination of taps, as [*points, channels].

    `batch_indices` says which image each point is in. The indices of the taps are whole numbers in the type of x.
    """
    rank = len(taps_by_axis)
    # The image gets a border of zeros, so that a tap outside only has to be clamped onto that border.
    border = [0, 0] + [1] * rank
    channels_last = op.Transpose(op.Pad(x, border + border), perm=[0, *range(2, rank + 2), 1])
    pixels = op.Reshape(channels_last, op.shape(-1, op.size(x, 1)))

    corners = [_Tap(batch_indices, None)]
    for axis, taps in enumerate(taps_by_axis, start=2):
        corners = _combine_taps(op, x, axis, corners, taps)
    terms = []
    for corner in corners:
        term = op.take(pixels, corner.pixel)
        if corner.weight is not None:
            term = op.Mul(term, op.Unsqueeze(corner.weight, [-1]))
        terms.append(term)
    return functools.reduce(op.Add, terms)


def _combine_taps(op: LoweringBuilder, x: Value, axis: int, corners: list[_Tap], taps: Sequence[_Tap]) -> list[_Tap]:
    """Pairs each corner so far with each tap of one more axis. A corner has a flat index into the bordered images."""
    bordered_size = op.Add(op.size(x, axis), 2)
    last = op.cast(op.Sub(bordered_size, 1), x.dtype)
    offsets = []
    for tap in taps:
        offset = _clamp(op, op.Add(tap.pixel, 1.0), last)
        offsets.append(_Tap(op.cast(offset, DataType.INT64), tap.weight))
    bases = [_Tap(op.Mul(corner.pixel, bordered_size), corner.weight) for corner in corners]
    return [
        _Tap(op.Add(base.pixel, offset.pixel), _multiply_weights(op, base.weight, offset.weight))
        for base, offset in itertools.product(bases, offsets)
    ]


def _multiply_weights(op: LoweringBuilder, a: Value | None, b: Value | None) -> Value | None:
    if a is None:
        return b
    if b is None:
        return a
    return op.Mul(a, b)


def _sample_each_image(op: LoweringBuilder, x: Value, taps_by_axis: Sequence[Sequence[_Tap]]) -> Value:
    """Samples each image at its own points. The taps are [batch, points], and the result [batch, channels, points]."""
    batch_indices = op.Unsqueeze(op.arange(op.size(x, 0)), [1])
    return op.Transpose(_sample(op, x, batch_indices, taps_by_axis), perm=[0, 2, 1])


# DeformConv


@lowers("DeformConv")
def deform_conv(
    op: LoweringBuilder,
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
) -> Value:
    """Samples the input at each shifted position of the kernel, and applies the weights as a 1x1 convolution.

    This is done at every opset, because few runtimes implement the DeformConv of opset 19. Each offset group is treated
    as a batch item of its own.
    """
    if weight.shape is None or not weight.shape.is_static() or len(weight.shape) != 4:
        op.refuse("its weights must have a fixed shape, for two spatial axes")
    filters, channels_per_group, kernel_height, kernel_width = weight.shape.numpy()
    channels = channels_per_group * group
    kernel_size = kernel_height * kernel_width
    height = op.size(offset, 2)
    width = op.size(offset, 3)
    shifts = op.Reshape(offset, op.shape(-1, kernel_size, 2, height, width))
    points_shape = op.shape(-1, op.Mul(op.Mul(height, width), kernel_size))

    def taps(axis: int, output_size: Value, broadcast_shape: list[int]) -> list[_Tap]:
        """Returns the taps along the height (axis 0) or the width (axis 1)."""
        kernel_indices = np.indices((kernel_height, kernel_width))[axis].reshape(kernel_size, 1, 1)
        window_starts = op.Reshape(op.Mul(op.arange(output_size, x.dtype), strides[axis]), broadcast_shape)
        unshifted = op.Add(window_starts, kernel_indices * dilations[axis] - pads[axis])
        positions = op.Add(op.take(shifts, axis, 2), unshifted)
        return _linear_taps(op, op.Reshape(positions, points_shape))

    images = x
    if offset_group != 1:
        images = op.Reshape(x, op.shape(-1, channels // offset_group, op.size(x, 2), op.size(x, 3)))
    row_taps = taps(0, height, [1, -1, 1])
    column_taps = taps(1, width, [1, 1, -1])
    if mask is not None:  # Weights multiply across the axes, so it is enough to scale those of one.
        mask = op.Reshape(mask, points_shape)
        row_taps = [_Tap(tap.pixel, op.Mul(tap.weight, mask)) for tap in row_taps]
    samples = _sample_each_image(op, images, [row_taps, column_taps])
    patches = op.Reshape(samples, op.shape(-1, channels * kernel_size, height, width))
    pointwise_weight = op.Reshape(weight, [filters, channels_per_group * kernel_size, 1, 1])
    return op.Conv(patches, pointwise_weight, bias, group=group, kernel_shape=[1, 1])


# GridSample


@lowers("GridSample", since=20)
def native_grid_sample(op: LoweringBuilder, x: Value, grid: Value, *, mode: str = "bilinear", **attrs: Any) -> Value:
    """Opset 20 says "linear" and "cubic" for "bilinear" and "bicubic"."""
    return op.native("GridSample", x, grid, mode=mode.removeprefix("bi"), **attrs)


@decomposes("GridSample", before=20)
def grid_sample(
    op: LoweringBuilder,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value | None:
    """The operator came with opset 16, and takes only two spatial axes before opset 20."""
    spatial_rank = op.rank(x) - 2
    if op.target.has("GridSample") and spatial_rank == 2:
        return None
    points = op.Reshape(grid, [0, -1, spatial_rank])
    taps_by_axis = []
    for axis in range(spatial_rank):
        grid_axis = _GridAxis(op, op.cast(op.size(x, axis + 2), x.dtype), padding_mode, bool(align_corners))
        coordinates = op.take(points, spatial_rank - 1 - axis, 2)  # A grid lists the last axis first: (x, y).
        taps_by_axis.append(grid_axis.taps(coordinates, mode))
    samples = _sample_each_image(op, x, taps_by_axis)
    grid_sizes = [op.size(grid, axis + 1) for axis in range(spatial_rank)]
    return op.Reshape(samples, op.shape(0, 0, *grid_sizes))


class _GridAxis:
    """Turns the coordinates of a GridSample along one axis, which run from -1 to 1, into taps."""

    def __init__(self, op: LoweringBuilder, size: Value, padding_mode: str, align_corners: bool) -> None:
        self._op = op
        self._size = size
        self._last = op.Sub(size, 1.0)
        self._padding_mode = padding_mode
        self._align_corners = align_corners

    def taps(self, coordinates: Value, mode: str) -> list[_Tap]:
        op = self._op
        positions = self._to_pixels(coordinates)
        if mode == "bilinear":
            return _linear_taps(op, self._apply_padding(positions))
        if mode != "bicubic":
            return [_Tap(op.Round(self._apply_padding(positions)), None)]
        # In this mode the padding applies to each neighbor, and not to the position.
        floor = op.Floor(positions)
        fraction = op.Sub(positions, floor)
        taps = []
        for offset in (-1.0, 0.0, 1.0, 2.0):
            index = self._apply_padding(op.Add(floor, offset))
            distance = op.Abs(op.Sub(fraction, offset))  # Far outside, the neighbors round to one position.
            taps.append(_Tap(index, cubic_weight(op, distance, _BICUBIC_COEFFICIENT)))
        return taps

    def _to_pixels(self, coordinates: Value) -> Value:
        op = self._op
        from_zero = op.Add(coordinates, 1.0)
        if self._align_corners:
            return op.Mul(op.Div(from_zero, 2.0), self._last)
        return op.Div(op.Sub(op.Mul(from_zero, self._size), 1.0), 2.0)

    def _apply_padding(self, positions: Value) -> Value:
        """Moves positions outside the image to the pixel that the padding mode puts there."""
        if self._padding_mode == "zeros":  # `_sample` reads zeros there anyway.
            return positions
        if self._padding_mode == "reflection":
            positions = self._reflect(positions)
        return _clamp(self._op, positions, self._last)

    def _reflect(self, positions: Value) -> Value:
        """Reflects about the centers of the outermost pixels with `align_corners`, and else about their outer edges."""
        op = self._op
        if self._align_corners:
            edge = 0.0
            span = op.Max(self._last, 1e-6)  # An axis of one pixel would divide by zero.
        else:
            edge = -0.5
            span = self._size
        within_period = op.Mod(op.Abs(op.Sub(positions, edge)), op.Mul(span, 2.0), fmod=1)
        return op.Add(op.Sub(span, op.Abs(op.Sub(span, within_period))), edge)


# RoiAlign


@decomposes("RoiAlign", before=16)
def roi_align(
    op: LoweringBuilder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    **attrs: Any,
) -> Value:
    """Samples a regular grid of points in each bin of each box, and averages them.

    Before opset 16, the operator has only the unaligned form: it does not shift boxes by half a pixel, and it widens
    those that are smaller than a pixel.
    """
    aligned = coordinate_transformation_mode == "half_pixel"
    if not aligned and op.target.has("RoiAlign"):
        return op.native("RoiAlign", x, rois, batch_indices, **attrs)
    if attrs.get("mode", "avg") != "avg":
        op.refuse("it takes the maximum")
    boxes = op.Sub(op.Mul(rois, attrs.get("spatial_scale", 1.0)), 0.5 if aligned else 0.0)
    bin_counts = [attrs.get("output_height", 1), attrs.get("output_width", 1)]

    # The points are laid out as [boxes, bins in y, samples in y, bins in x, samples in x].
    taps_by_axis = []
    for axis, bins in enumerate(bin_counts):
        start = op.Reshape(op.take(boxes, 1 - axis, 1), [-1, 1, 1])  # A box is (x1, y1, x2, y2).
        end = op.Reshape(op.take(boxes, 3 - axis, 1), [-1, 1, 1])
        extent = op.Sub(end, start)
        if not aligned:
            extent = op.Max(extent, 1.0)
        bin_size = op.Div(extent, float(bins))
        taps_by_axis.append(_roi_taps(op, x, axis, start, bin_size, bins, attrs.get("sampling_ratio", 0)))
    samples = _sample(op, x, op.Reshape(batch_indices, [-1, 1, 1, 1, 1]), taps_by_axis)
    return op.Transpose(op.ReduceSum(samples, [2, 4], keepdims=0), perm=[0, 3, 1, 2])


def _roi_taps(
    op: LoweringBuilder, x: Value, axis: int, start: Value, bin_size: Value, bins: int, sampling_ratio: int
) -> list[_Tap]:
    """Returns the taps along the height (axis 0) or the width (axis 1). The weights within a bin make an average."""
    # Each box may want its own number of samples per bin. All get the largest number, and the surplus gets no weight.
    if sampling_ratio > 0:
        samples = op.Add(op.Mul(bin_size, 0.0), float(sampling_ratio))
        most_samples = op.shape(sampling_ratio)
    else:
        samples = op.Ceil(bin_size)
        most_samples = op.cast(op.ReduceMax(op.Concat(op.Reshape(samples, [-1]), [1.0], axis=0)), DataType.INT64)
    sample_indices = op.arange(most_samples, x.dtype)
    divisor = op.Max(samples, 1.0)
    size = op.cast(op.size(x, axis + 2), x.dtype)

    bin_indices = op.Unsqueeze(op.arange(bins, x.dtype), [1])
    within_bin = op.Div(op.Add(sample_indices, 0.5), divisor)
    positions = op.Add(start, op.Mul(op.Add(bin_indices, within_bin), bin_size))
    # A sample counts as zero if it is more than a pixel outside the image. One that is closer reads the edge.
    is_wanted = op.Less(sample_indices, samples)
    is_near = op.Not(op.Or(op.Less(positions, -1.0), op.Greater(positions, size)))
    share = op.Div(op.cast(op.And(is_wanted, is_near), x.dtype), divisor)
    clamped = op.Min(op.Max(positions, 0.0), op.Sub(size, 1.0))

    other_axes = [3, 4] if axis == 0 else [1, 2]
    return [
        _Tap(op.Unsqueeze(tap.pixel, other_axes), op.Unsqueeze(op.Mul(tap.weight, share), other_axes))
        for tap in _linear_taps(op, clamped)
    ]
