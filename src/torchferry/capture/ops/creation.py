"""New tensors whose sizes or values follow the inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir import shape_inference
from torchferry.capture.ir.builder import DOUBLE, FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym, kind_of

# Memory that is left unset is zero, so that every run gives the same.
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
def arange(op: GraphBuilder, *bounds: Sym, **_: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_whole = float not in map(kind_of, bounds)
    # ONNX Runtime turns a Range in front of a Gather into a Slice, which is wrong for negative bounds.
    if is_whole and min(sym.bounds(start)[0], sym.bounds(step)[0]) >= 0:
        return op.cast(op.Range(*(op.literal(bound, INT64) for bound in (start, end, step))))
    count = shape_inference.range_length(sym.sub(end, start), step)
    return op.cast(op.Add(op.Mul(op.arange(count, INT64 if is_whole else DOUBLE), step), start))


@translates("linspace")
def linspace(op: GraphBuilder, start: Any, end: Any, steps: Sym, **_: Any) -> Value:
    """Each half is counted from its own end, as PyTorch does."""
    dtype = op.dtype if op.dtype == FLOAT else DOUBLE
    start, end, turn = op.cast(start, dtype), op.cast(end, dtype), op.arange(steps, dtype)
    gaps = sym.maximum(sym.sub(steps, 1), 1)
    step, is_early = op.Div(op.Sub(end, start), gaps), op.Less(turn, sym.maximum(sym.floordiv(steps, 2), 1))
    return op.cast(op.Where(is_early, op.Add(start, op.Mul(turn, step)), op.Sub(end, op.Mul(op.Sub(gaps, turn), step))))


def _window(level: float, op: GraphBuilder, length: Sym, periodic: bool = True, *weights: float, **_: Any) -> Value:
    alpha, beta = (*weights, *(level, 1 - level)[len(weights) :])
    angle = op.Mul(op.arange(length, FLOAT), sym.div(2 * math.pi, sym.maximum(sym.sub(length, int(not periodic)), 1)))
    return op.cast(op.Where(sym.eq(length, 1), 1, op.Sub(alpha, op.Mul(op.Cos(angle), beta))))


translates("hann_window")(functools.partial(_window, 0.5))
translates("hamming_window")(functools.partial(_window, 0.54))


@translates("eye")
def eye(op: GraphBuilder, rows: Sym, columns: Sym = None, **_: Any) -> Value:
    return op.cast(op.Equal(op.Unsqueeze(op.arange(rows), [1]), op.arange(rows if columns is None else columns)))


@translates("one_hot")
def one_hot(op: GraphBuilder, x: Value, classes: Sym) -> Value:
    count = op.Add(op.ReduceMax(x, keepdims=0), 1) if classes == -1 else classes
    return op.cast(op.Equal(op.Unsqueeze(x, [-1]), op.Range(op.literal(0), count, 1)))


@decomposition("meshgrid")
def meshgrid(vectors: Sequence[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    order = list(range(len(vectors)))
    if indexing == "xy" and len(vectors) > 1:
        order[:2] = 1, 0
    size = [vectors[index].numel() for index in order]
    return [
        x.reshape([-1 if axis == order[i] else 1 for axis in range(len(size))]).expand(size)
        for i, x in enumerate(vectors)
    ]


@decomposition("affine_grid_generator")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    def centres(count: int) -> Tensor:
        line = torch.linspace(-1, 1, count, dtype=theta.dtype, device=theta.device)
        return line * (torch.sym_min(count - 1, 1) if align_corners else (count - 1) / count)

    planes = torch.meshgrid([centres(count) for count in size[2:]], indexing="ij")
    points = torch.stack([*reversed(planes), torch.ones_like(planes[0])], -1).flatten(0, -2)
    return (points @ theta.transpose(1, 2)).view(size[0], *size[2:], len(planes))
