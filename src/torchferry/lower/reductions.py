"""Operators that work along an axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers

REDUCTIONS = [
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
]
SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]
END = np.iinfo(np.int64).max

#: What a reduction over no axis still does to each element.
_ELEMENTWISE: dict[str, Callable[[LoweringBuilder, Value], Value]] = {
    "ReduceL1": lambda op, x: op.Abs(x),
    "ReduceL2": lambda op, x: op.Abs(x),
    "ReduceLogSum": lambda op, x: op.Log(x),
    "ReduceSumSquare": lambda op, x: op.Mul(x, x),
}


def on_last_axis(op: LoweringBuilder, x: Value, axis: int, apply: Callable[[Value], Value]) -> Value:
    order = list(range(op.rank(x)))
    order[axis], order[-1] = order[-1], order[axis]
    return apply(x) if order == sorted(order) else op.Transpose(apply(op.Transpose(x, perm=order)), perm=order)


def flipped(op: LoweringBuilder, x: Value, axis: int) -> Value:
    return op.Slice(x, [-1], [-END], [axis], [-1])


@lowers("ReduceSum", before=13)
@lowers(*(name for name in REDUCTIONS if name != "ReduceSum"), before=18)
def reduce(
    op: LoweringBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    listed = _listed(op, axes)
    if not listed and noop_with_empty_axes:
        return _ELEMENTWISE.get(op.op_type, lambda op, x: op.Identity(x))(op, x)
    return op.native(op.op_type, x, axes=listed or None, keepdims=keepdims)


def _listed(op: LoweringBuilder, axes: Value | None) -> list[int]:
    return [] if axes is None or axes.shape == (0,) else np.ravel(op.fixed(axes, "axes")).tolist()


@decomposes("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def with_listed_axes(
    op: LoweringBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value | None:
    listed = _listed(op, axes) or list(range(0 if noop_with_empty_axes else op.rank(x)))
    if op.op_type == "ReduceProd" and not (op.target.has("ReduceProd") and x.dtype in op.target.types("ReduceProd", 0)):
        return _product(op, x, listed, keepdims)
    return op.call(op.op_type, x, listed, keepdims=keepdims) if listed else op.Identity(x)


def _product(op: LoweringBuilder, x: Value, axes: list[int], keepdims: int) -> Value | None:
    if x.shape is None or not all(isinstance(size := x.shape[axis], int) and 0 < size <= 64 for axis in axes):
        return None
    for axis in axes:
        x = op.product([op.Gather(x, [index], axis=axis) for index in range(op.fixed(op.size(x, axis), "size")[0])])
    return x if keepdims else op.Squeeze(x, axes)


@decomposes("ReduceLogSumExp")
def log_sum_exp(op: LoweringBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, **attrs: int) -> Value:
    top = op.ReduceMax(x, axes, **attrs)
    top = op.Where(op.IsInf(top), 0.0, top)
    total = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(x, top)), axes, **attrs)), top)
    return total if keepdims else op.ReduceSum(total, axes, keepdims=0, **attrs)


@decomposes("GlobalAveragePool", "GlobalMaxPool")
def global_pool(op: LoweringBuilder, x: Value) -> Value:
    return op.call("ReduceMax" if "Max" in op.op_type else "ReduceMean", x, list(range(2, op.rank(x))))


@decomposes("Hardmax")
def hardmax(op: LoweringBuilder, x: Value, *, axis: int = -1) -> Value:
    places = op.along(op.arange(op.size(x, axis)), axis, op.rank(x))
    return op.cast(op.Equal(places, op.ArgMax(x, axis=axis)), x.dtype)


@lowers(*SOFTMAXES, before=13)
def softmax(op: LoweringBuilder, x: Value, *, axis: int = -1) -> Value:
    """The old operator works on all the axes from its own on, which is right only for the last."""
    op_type = op.op_type
    if axis == -1 and op.target.opset >= 11:
        return op.native(op_type, x, axis=-1 if x.shape is None else len(x.shape) - 1)
    return on_last_axis(op, x, axis, lambda y: op.native(op_type, y, axis=op.rank(x) - 1))


@decomposes("ArgMax", "ArgMin", before=12)
def last_extreme(
    op: LoweringBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value | None:
    if not select_last_index:
        return None
    from_the_end = op.call(op.op_type, flipped(op, x, axis), axis=axis, keepdims=keepdims)
    return op.Sub(op.Squeeze(op.Sub(op.size(x, axis), 1), [0]), from_the_end)


@decomposes("ArgMax", "ArgMin")
def first_extreme(op: LoweringBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Value:
    best, size = op.call(op.op_type.replace("Arg", "Reduce"), x, [axis]), op.size(x, axis)
    places = op.Where(op.Equal(x, best), op.along(op.arange(size), axis, op.rank(x)), size)
    return op.ReduceMin(places, [axis], keepdims=keepdims)


@decomposes("TopK")
def smallest(
    op: LoweringBuilder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, **_: Any
) -> list[Value] | None:
    def reversed_order(y: Value) -> Value:
        return op.Neg(y) if is_float(y) else op.BitwiseNot(y)

    if largest:
        return None
    values, places = op.TopK(reversed_order(x), k, axis=axis, outputs=2)
    return [reversed_order(values), places]


@lowers("TopK", before=11)
def top_k(op: LoweringBuilder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, **_: Any) -> list[Value]:
    axis %= op.rank(x)
    scores = x if is_float(x) else op.cast(x, T.DOUBLE)
    scores = scores if largest else op.Neg(scores)
    if op.target.opset == 10:
        values, places = op.native("TopK", scores, k, axis=axis, outputs=2)
    elif constant_value(k) is not None:
        values, places = op.native("TopK", scores, k=np.ravel(op.fixed(k, "K")).item(), axis=axis, outputs=2)
    else:
        # All of a fixed axis can be sorted, and the first k taken from that.
        whole = op.native("TopK", scores, k=op.fixed(op.size(x, axis), "K")[0], axis=axis, outputs=2)
        values, places = (op.Slice(each, [0], k, [axis]) for each in whole)
    return [op.cast(values if largest else op.Neg(values), x.dtype), places]


@decomposes("CumSum", before=11)
def cumsum(op: LoweringBuilder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """A product with a triangle of ones."""
    along = np.ravel(op.fixed(axis, "axis")).item()
    place = op.arange(op.size(x, along))
    source, result = op.Unsqueeze(place, [1]), op.Unsqueeze(place, [0])
    earlier, later = (result, source) if reverse else (source, result)
    triangle = op.cast(op.Less(earlier, later) if exclusive else op.LessOrEqual(earlier, later), x.dtype)
    if not is_float(x) and x.dtype not in op.target.types("MatMul", 0):
        return on_last_axis(
            op, x, along, lambda y: op.ReduceSum(op.Mul(op.Unsqueeze(y, [-1]), triangle), [-2], keepdims=0)
        )
    return on_last_axis(op, x, along, lambda y: op.MatMul(y, triangle))


def softmax_last(op: LoweringBuilder, x: Value, *, axis: int = -1) -> Value:
    op_type = op.op_type
    return on_last_axis(op, x, axis, lambda y: op.call(op_type, y, axis=-1))
