"""Operators that read an image between its pixels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value
from torchferry.lower.resize import cubic
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers

#: For one axis: whole positions as floats, each with its weight.
Taps = Sequence[tuple[Value, Value | None]]


def _linear_taps(op: LoweringBuilder, position: Value) -> Taps:
    below = op.Floor(position)
    share = op.Sub(position, below)
    return [(below, op.Sub(1.0, share)), (op.Add(below, 1.0), share)]


def weighted(op: LoweringBuilder, x: Value, image: Value, taps: Sequence[Taps]) -> Value:
    """Sums the pixels of x [n, c, ...] at every combination of the taps, as zero outside. The channels come last."""
    rank = len(taps)
    # With a border of zeros, a position outside only has to be clamped onto that border.
    framed = op.Transpose(op.Pad(x, ([0, 0] + [1] * rank) * 2), perm=[0, *range(2, rank + 2), 1])
    pixels = op.Reshape(framed, op.shape(-1, op.size(x, 1)))
    corners: list[tuple[Value, Value | None]] = [(image, None)]
    for axis, along in enumerate(taps, 2):
        length = op.Add(op.size(x, axis), 2)
        last = op.cast(op.Sub(length, 1), x.dtype)
        steps = [(op.cast(op.Min(op.Max(op.Add(place, 1.0), 0.0), last), T.INT64), weight) for place, weight in along]
        rows = [(op.Mul(index, length), weight) for index, weight in corners]
        corners = [
            (op.Add(row, step), op.Mul(a, b) if a and b else a or b)
            for (row, a), (step, b) in itertools.product(rows, steps)
        ]
    terms = [
        op.take(pixels, index) if weight is None else op.Mul(op.take(pixels, index), op.Unsqueeze(weight, [-1]))
        for index, weight in corners
    ]
    return functools.reduce(op.Add, terms)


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
    """Four gathers and a 1x1 convolution, at every opset: few runtimes have the operator of opset 19."""
    if weight.shape is None or not weight.shape.is_static() or len(weight.shape) != 4:
        op.refuse("its weights must have a fixed shape, for two spatial axes")
    filters, per_group, kernel_height, kernel_width = weight.shape.numpy()
    taps, channels = kernel_height * kernel_width, per_group * group // offset_group
    height, width = op.size(offset, 2), op.size(offset, 3)
    shifts = op.Reshape(offset, op.shape(-1, taps, 2, height, width))
    points = op.shape(-1, op.Mul(op.Mul(height, width), taps))

    def position(axis: int, size: Value, layout: list[int]) -> Value:
        tap = np.indices((kernel_height, kernel_width))[axis].reshape(taps, 1, 1) * dilations[axis] - pads[axis]
        grid = op.Add(op.Reshape(op.Mul(op.arange(size, x.dtype), strides[axis]), layout), tap)
        return op.Reshape(op.Add(op.take(shifts, axis, 2), grid), points)

    images = x if offset_group == 1 else op.Reshape(x, op.shape(-1, channels, op.size(x, 2), op.size(x, 3)))
    rows, columns = _linear_taps(op, position(0, height, [1, -1, 1])), _linear_taps(op, position(1, width, [1, 1, -1]))
    if mask is not None:
        rows = [(place, op.Mul(share, op.Reshape(mask, points))) for place, share in rows]
    read = weighted(op, images, op.Unsqueeze(op.arange(op.size(images, 0)), [1]), [rows, columns])
    patches = op.Reshape(op.Transpose(read, perm=[0, 2, 1]), op.shape(-1, per_group * group * taps, height, width))
    return op.Conv(
        patches, op.Reshape(weight, [filters, per_group * taps, 1, 1]), bias, group=group, kernel_shape=[1, 1]
    )


@lowers("GridSample", since=20)
def later_grid_sample(op: LoweringBuilder, x: Value, grid: Value, *, mode: str = "bilinear", **attrs: Any) -> Value:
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
    rank = op.rank(x) - 2
    if op.target.has("GridSample") and rank == 2:
        return None
    points = op.Reshape(grid, [0, -1, rank])
    taps: list[Taps] = []
    for axis in range(rank):
        size = op.cast(op.size(x, axis + 2), x.dtype)
        last, unit = op.Sub(size, 1.0), op.Add(op.take(points, rank - 1 - axis, 2), 1.0)
        position = op.Mul(op.Div(unit, 2.0), last) if align_corners else op.Div(op.Sub(op.Mul(unit, size), 1.0), 2.0)

        def folded(place: Value, size: Value = size, last: Value = last) -> Value:
            if padding_mode == "reflection":
                edge, span = (0.0, op.Max(last, 1e-6)) if align_corners else (-0.5, size)
                place = op.Add(
                    op.Sub(span, op.Abs(op.Sub(span, op.Mod(op.Abs(op.Sub(place, edge)), op.Mul(span, 2.0), fmod=1)))),
                    edge,
                )
            return place if padding_mode == "zeros" else op.Min(op.Max(place, 0.0), last)

        if mode == "bicubic":
            places = [op.Add(op.Floor(position), step) for step in (-1.0, 0.0, 1.0, 2.0)]
            taps.append([(folded(place), cubic(op, op.Abs(op.Sub(position, place)), -0.75)) for place in places])
        else:
            taps.append(
                _linear_taps(op, folded(position)) if mode == "bilinear" else [(op.Round(folded(position)), None)]
            )
    read = weighted(op, x, op.Unsqueeze(op.arange(op.size(x, 0)), [1]), taps)
    return op.Reshape(
        op.Transpose(read, perm=[0, 2, 1]), op.shape(0, 0, *(op.size(grid, axis + 1) for axis in range(rank)))
    )


@decomposes("RoiAlign", before=16)
def roi_align(
    op: LoweringBuilder,
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    **attrs: Any,
) -> Value:
    """The old operator has no half-pixel shift, and widens boxes that are smaller than a pixel."""
    aligned = coordinate_transformation_mode == "half_pixel"
    if not aligned and op.target.has("RoiAlign"):
        return op.native("RoiAlign", x, rois, images, **attrs)
    if attrs.get("mode", "avg") != "avg":
        op.refuse("it takes the maximum")
    corners, taps = op.Sub(op.Mul(rois, attrs.get("spatial_scale", 1.0)), 0.5 * aligned), []
    for axis, bins in enumerate((attrs.get("output_height", 1), attrs.get("output_width", 1))):
        start, end = (op.Reshape(op.take(corners, first - axis, 1), [-1, 1, 1]) for first in (1, 3))
        step = op.Div(op.Sub(end, start) if aligned else op.Max(op.Sub(end, start), 1.0), float(bins))
        # Each box may want its own number of samples. All get as many as the largest, and the surplus no weight.
        samples = (
            op.Add(op.Mul(step, 0.0), float(ratio)) if (ratio := attrs.get("sampling_ratio", 0)) > 0 else op.Ceil(step)
        )
        most = (
            op.shape(ratio)
            if ratio > 0
            else op.cast(op.ReduceMax(op.Concat(op.Reshape(samples, [-1]), [1.0], axis=0)), T.INT64)
        )
        turn, count, size = op.arange(most, x.dtype), op.Max(samples, 1.0), op.cast(op.size(x, axis + 2), x.dtype)
        position = op.Add(
            start, op.Mul(op.Add(op.Unsqueeze(op.arange(bins, x.dtype), [1]), op.Div(op.Add(turn, 0.5), count)), step)
        )
        counts = op.And(op.Less(turn, samples), op.Not(op.Or(op.Less(position, -1.0), op.Greater(position, size))))
        share, spread = op.Div(op.cast(counts, x.dtype), count), [3, 4] if axis == 0 else [1, 2]
        pairs = _linear_taps(op, op.Min(op.Max(position, 0.0), op.Sub(size, 1.0)))
        taps.append(
            [(op.Unsqueeze(place, spread), op.Unsqueeze(op.Mul(weight, share), spread)) for place, weight in pairs]
        )
    read = weighted(op, x, op.Reshape(images, [-1, 1, 1, 1, 1]), taps)
    return op.Transpose(op.ReduceSum(read, [2, 4], keepdims=0), perm=[0, 3, 1, 2])
