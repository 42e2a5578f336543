"""Operators that read an image between its pixels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value
from torchferry.lower.legaliser import Lowering, lowers

INT64 = ir.DataType.INT64


def positions(op: Lowering, count: Value, dtype: ir.DataType | None) -> Value:
    """0, 1, ... up to a size given as a vector of one element."""
    return op.cast(op.Range(0, op.Squeeze(count, [0]), 1), dtype)


def bilinear(op: Lowering, images: Value, y: Value, x: Value, weight: Value | None = None) -> Value:
    """Reads images [n, c, h, w] at pixel positions [n, points], as zero outside. Gives [n, points, c]."""
    count, channels, height, width = (op.size(images, axis) for axis in range(4))
    # With a border of zeros, a position outside only has to be clamped onto that border.
    framed = op.Transpose(op.Pad(images, [0, 0, 1, 1, 0, 0, 1, 1]), perm=[0, 2, 3, 1])
    pixels = op.Reshape(framed, op.shape(-1, channels))
    row_length = op.Add(width, 2)
    first = op.Unsqueeze(op.Mul(positions(op, count, INT64), op.Mul(op.Add(height, 2), row_length)), [1])

    def neighbours(position: Value, size: Value) -> list[tuple[Value, Value]]:
        below, last = op.Floor(position), op.cast(op.Add(size, 1), position.dtype)
        share = op.Sub(position, below)
        index = [op.cast(op.Min(op.Max(op.Add(below, step), 0.0), last), INT64) for step in (1.0, 2.0)]
        return [(index[0], op.Sub(1.0, share)), (index[1], share)]

    rows = [
        (op.Add(op.Mul(index, row_length), first), share if weight is None else op.Mul(share, weight))
        for index, share in neighbours(y, height)
    ]
    result = None
    for (row, row_share), (column, column_share) in itertools.product(rows, neighbours(x, width)):
        corner = op.Mul(op.Gather(pixels, op.Add(row, column)), op.Unsqueeze(op.Mul(row_share, column_share), [2]))
        result = corner if result is None else op.Add(result, corner)
    assert result is not None
    return result


@lowers("DeformConv")
def deform_conv(
    op: Lowering,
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
    assert weight.shape is not None
    filters, per_group, kernel_height, kernel_width = weight.shape.numpy()
    taps, channels = kernel_height * kernel_width, per_group * group // offset_group
    height, width = op.size(offset, 2), op.size(offset, 3)
    shifts = op.Reshape(offset, op.shape(-1, taps, 2, height, width))
    points = op.shape(-1, op.Mul(op.Mul(height, width), taps))

    def position(axis: int, size: Value, layout: list[int]) -> Value:
        tap = np.indices((kernel_height, kernel_width))[axis].reshape(taps, 1, 1) * dilations[axis] - pads[axis]
        grid = op.Add(op.Reshape(op.Mul(positions(op, size, x.dtype), strides[axis]), layout), tap)
        return op.Reshape(op.Add(op.Gather(shifts, axis, axis=2), grid), points)

    images = x if offset_group == 1 else op.Reshape(x, op.shape(-1, channels, op.size(x, 2), op.size(x, 3)))
    factor = None if mask is None else op.Reshape(mask, points)
    read = bilinear(op, images, position(0, height, [1, -1, 1]), position(1, width, [1, 1, -1]), factor)
    columns = op.Reshape(op.Transpose(read, perm=[0, 2, 1]), op.shape(-1, per_group * group * taps, height, width))
    return op.Conv(
        columns, op.Reshape(weight, [filters, per_group * taps, 1, 1]), bias, group=group, kernel_shape=[1, 1]
    )
