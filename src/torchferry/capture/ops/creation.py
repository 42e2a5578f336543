"""Factories of new tensors, for when their sizes or values depend on the inputs. Otherwise they are constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir import shape_arithmetic
from torchferry.capture.ir.builder import DOUBLE, FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym, kind_of

# The `empty` factories give zeros, so that every run gives the same result.
translates("zeros", "empty")(lambda op, size, **_: op.full(size, 0))
translates("ones")(lambda op, size, **_: op.full(size, 1))
translates("full")(lambda op, size, value, **_: op.full(size, value))
translates("new_zeros", "new_empty")(lambda op, x, size, **_: op.full(size, 0))
translates("new_ones")(lambda op, x, size, **_: op.full(size, 1))
translates("new_full")(lambda op, x, size, value, **_: op.full(size, value))
translates("zeros_like", "empty_like", "zero")(lambda op, x, **_: op.full(x.dims, 0))
translates("ones_like")(lambda op, x, **_: op.full(x.dims, 1))
translates("full_like", "fill")(lambda op, x, value, **_: op.full(x.dims, value))
translates("scalar_tensor")(lambda op, value, **_: op.cast(value))
translates("_shape_as_tensor")(lambda op, x: op.literal(list(x.dims), INT64))


@translates("arange")
def arange(op: GraphBuilder, start: Sym, end: Sym = None, step: Sym = 1, **_: Any) -> Value:
    if end is None:  # This is the overload `arange(end)`.
        end = start
        start = 0
    is_integral = all(kind_of(bound) is not float for bound in (start, end, step))
    # ONNX Runtime turns a Range in front of a Gather into a Slice, which is wrong for negative bounds.
    if is_integral and min(sym.bounds(start)[0], sym.bounds(step)[0]) >= 0:
        bounds = [op.literal(bound, INT64) for bound in (start, end, step)]
        return op.cast(op.Range(*bounds))
    count = shape_arithmetic.range_length(sym.sub(end, start), step)
    indices = op.arange(count, INT64 if is_integral else DOUBLE)
    return op.cast(op.Add(op.Mul(indices, step), start))


@translates("linspace")
def linspace(op: GraphBuilder, start: Any, end: Any, steps: Sym, **_: Any) -> Value:
    """Counts the first half up from `start` and the second half down from `end`, so as to round as PyTorch does."""
    dtype = FLOAT if op.dtype == FLOAT else DOUBLE
    start = op.cast(start, dtype)
    end = op.cast(end, dtype)
    indices = op.arange(steps, dtype)
    intervals = sym.maximum(sym.sub(steps, 1), 1)
    step = op.Div(op.Sub(end, start), intervals)
    in_first_half = op.Less(indices, sym.maximum(sym.floordiv(steps, 2), 1))
    from_start = op.Add(start, op.Mul(indices, step))
    from_end = op.Sub(end, op.Mul(op.Sub(intervals, indices), step))
    return op.cast(op.Where(in_first_half, from_start, from_end))


def _cosine_window(
    default_alpha: float, op: GraphBuilder, length: Sym, periodic: bool = True, *coefficients: float, **_: Any
) -> Value:
    """Computes `alpha - beta * cos(2 pi n / period)`. `coefficients` holds nothing, or alpha, or alpha and beta."""
    alpha = coefficients[0] if coefficients else default_alpha
    beta = coefficients[1] if len(coefficients) > 1 else 1 - default_alpha
    indices = op.arange(length, FLOAT)
    period = sym.maximum(sym.sub(length, int(not periodic)), 1)
    angles = op.Mul(indices, sym.div(2 * math.pi, period))
    return op.cast(op.Where(sym.eq(length, 1), 1, op.Sub(alpha, op.Mul(op.Cos(angles), beta))))


translates("hann_window")(functools.partial(_cosine_window, 0.5))
translates("hamming_window")(functools.partial(_cosine_window, 0.54))


@translates("eye")
def eye(op: GraphBuilder, rows: Sym, columns: Sym = None, **_: Any) -> Value:
    if columns is None:
        columns = rows
    return op.cast(op.Equal(op.Unsqueeze(op.arange(rows), [1]), op.arange(columns)))


@translates("one_hot")
def one_hot(op: GraphBuilder, x: Value, classes: Any) -> Value:
    if classes == -1:
        classes = op.Add(op.ReduceMax(x, keepdims=0), 1)
    return op.cast(op.Equal(op.Unsqueeze(x, [-1]), op.Range(op.literal(0), classes, 1)))


@decomposition("meshgrid")
def meshgrid(vectors: Sequence[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    axes = list(range(len(vectors)))
    if indexing == "xy" and len(vectors) > 1:
        axes[:2] = [1, 0]
    size = [vectors[axis].numel() for axis in axes]
    grids = []
    for vector, axis in zip(vectors, axes):
        shape = [1] * len(size)
        shape[axis] = -1
        grids.append(vector.reshape(shape).expand(size))
    return grids


@decomposition("affine_grid_generator")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Multiplies `theta` with the homogeneous coordinates (x, y, [z,] 1) of every output pixel."""

    def pixel_centers(count: int) -> Tensor:
        line = torch.linspace(-1, 1, count, dtype=theta.dtype, device=theta.device)
        if align_corners:
            return line * torch.sym_min(count - 1, 1)  # A single pixel is at 0, not at -1.
        return line * ((count - 1) / count)

    coordinates = torch.meshgrid([pixel_centers(count) for count in size[2:]], indexing="ij")
    points = torch.stack([*reversed(coordinates), torch.ones_like(coordinates[0])], -1).flatten(0, -2)
    return (points @ theta.transpose(1, 2)).view(size[0], *size[2:], len(coordinates))
