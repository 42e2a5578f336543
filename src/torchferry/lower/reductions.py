"""Rules for operators that work along an axis: reductions, softmax, ArgMax, TopK and CumSum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.slicing import flip

REDUCTIONS = [
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
]
#: Their axes became an input with opset 18. Those of ReduceSum did with opset 13.
REDUCTIONS_BESIDES_SUM = [name for name in REDUCTIONS if name != "ReduceSum"]
#: The operators whose `axis` changed its meaning with opset 13.
SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]

#: The longest axis whose product is unrolled. That takes two nodes for each element.
_MAX_UNROLLED_LENGTH = 64


def on_last_axis(op: LoweringBuilder, x: Value, axis: int, apply: Callable[[Value], Value]) -> Value:
    """Applies a function that works on the last axis to another, by swapping the two before and after."""
    identity = list(range(op.rank(x)))
    if identity[axis] == identity[-1]:
        return apply(x)
    swap = list(identity)
    swap[axis] = identity[-1]
    swap[-1] = identity[axis]
    return op.Transpose(apply(op.Transpose(x, perm=swap)), perm=swap)


# Reductions


@lowers("ReduceSum", before=13)
@lowers(*REDUCTIONS_BESIDES_SUM, before=18)
def reduce_with_axes_attribute(
    op: LoweringBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    axis_list = _constant_axes(op, axes)
    if axis_list:
        return op.native(op.op_type, x, axes=axis_list, keepdims=keepdims)
    if noop_with_empty_axes:
        return _reduce_no_axis(op, x)
    return op.native(op.op_type, x, keepdims=keepdims)


def _constant_axes(op: LoweringBuilder, axes: Value | None) -> list[int]:
    if axes is None or axes.shape == (0,):
        return []
    return np.ravel(op.require_constant(axes, "axes")).tolist()


def _reduce_no_axis(op: LoweringBuilder, x: Value) -> Value:
    """Writes what a reduction over no axis still does to each element."""
    match op.op_type:
        case "ReduceL1" | "ReduceL2":
            return op.Abs(x)
        case "ReduceLogSum":
            return op.Log(x)
        case "ReduceSumSquare":
            return op.Mul(x, x)
    return op.Identity(x)


@decomposes("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def reduce_with_explicit_axes(
    op: LoweringBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value | None:
    """Lists all the axes where none are given. Also unrolls a ReduceProd that the engine has no kernel for."""
    axis_list = _constant_axes(op, axes)
    if not axis_list and not noop_with_empty_axes:
        axis_list = list(range(op.rank(x)))
    if op.op_type == "ReduceProd":
        has_kernel = op.target.has("ReduceProd") and x.dtype in op.target.allowed_dtypes("ReduceProd", 0)
        if not has_kernel:
            return _unrolled_product(op, x, axis_list, keepdims)
    if not axis_list:
        return op.Identity(x)
    return op.call(op.op_type, x, axis_list, keepdims=keepdims)


def _unrolled_product(op: LoweringBuilder, x: Value, axes: list[int], keepdims: int) -> Value | None:
    """Multiplies the slices along each axis one by one. Returns None unless the axes are short and of fixed length."""
    if x.shape is None:
        return None
    lengths = [x.shape[axis] for axis in axes]
    if not all(isinstance(length, int) and 0 < length <= _MAX_UNROLLED_LENGTH for length in lengths):
        return None
    for axis in axes:
        [length] = op.require_constant(op.size(x, axis), "size")
        x = op.product([op.Gather(x, [index], axis=axis) for index in range(length)])
    return x if keepdims else op.Squeeze(x, axes)


@decomposes("ReduceLogSumExp")
def log_sum_exp(op: LoweringBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, **attrs: int) -> Value:
    """Subtracts the maximum so that Exp cannot overflow, unless it is infinite, which would give NaN."""
    maximum = op.ReduceMax(x, axes, **attrs)
    shift = op.Where(op.IsInf(maximum), 0.0, maximum)
    result = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(x, shift)), axes, **attrs)), shift)
    if keepdims:
        return result
    return op.ReduceSum(result, axes, keepdims=0, **attrs)  # These axes have size 1, so this only removes them.


@decomposes("GlobalAveragePool", "GlobalMaxPool")
def global_pool(op: LoweringBuilder, x: Value) -> Value:
    reduction = "ReduceMax" if op.op_type == "GlobalMaxPool" else "ReduceMean"
    return op.call(reduction, x, list(range(2, op.rank(x))))


# Softmax


@decomposes("Hardmax")
def hardmax(op: LoweringBuilder, x: Value, *, axis: int = -1) -> Value:
    positions = op.arange_along_axis(op.size(x, axis), axis, op.rank(x))
    return op.cast(op.Equal(positions, op.ArgMax(x, axis=axis)), x.dtype)


@lowers(*SOFTMAXES, before=13)
def softmax(op: LoweringBuilder, x: Value, *, axis: int = -1) -> Value:
    """Before opset 13, the operator runs over all the axes from `axis` on, which is right only for the last one."""
    if axis == -1 and op.target.opset >= 11:  # This works without knowing the rank.
        last_axis = -1 if x.shape is None else len(x.shape) - 1
        return op.native(op.op_type, x, axis=last_axis)
    return on_last_axis(op, x, axis, lambda y: op.native(op.op_type, y, axis=op.rank(x) - 1))


def softmax_on_last_axis(op: LoweringBuilder, x: Value, *, axis: int = -1) -> Value:
    """For an engine whose softmax is right only on the last axis."""
    return on_last_axis(op, x, axis, lambda y: op.call(op.op_type, y, axis=-1))


# Searching and sorting


@decomposes("ArgMax", "ArgMin", before=12)
def last_index_by_flipping(
    op: LoweringBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value | None:
    """Removes `select_last_index`: the last of equal elements is the first on the reversed axis."""
    if not select_last_index:
        return None
    from_end = op.call(op.op_type, flip(op, x, axis), axis=axis, keepdims=keepdims)
    last = op.Squeeze(op.Sub(op.size(x, axis), 1), [0])
    return op.Sub(last, from_end)


@decomposes("ArgMax", "ArgMin")
def first_index_by_reducing(op: LoweringBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Value:
    """Finds the extreme value, and then the lowest position that holds it."""
    reduction = "ReduceMax" if op.op_type == "ArgMax" else "ReduceMin"
    extreme = op.call(reduction, x, [axis])
    size = op.size(x, axis)
    positions = op.Where(op.Equal(x, extreme), op.arange_along_axis(size, axis, op.rank(x)), size)
    return op.ReduceMin(positions, [axis], keepdims=keepdims)


@decomposes("TopK")
def smallest_as_largest(
    op: LoweringBuilder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, **_: Any
) -> list[Value] | None:
    if largest:
        return None
    values, indices = op.TopK(_reverse_order(op, x), k, axis=axis, outputs=2)
    return [_reverse_order(op, values), indices]


def _reverse_order(op: LoweringBuilder, x: Value) -> Value:
    """A decreasing function that is its own inverse. Neg would be wrong for unsigned integers and the lowest signed."""
    return op.Neg(x) if is_float(x) else op.BitwiseNot(x)


@lowers("TopK", before=11)
def top_k(op: LoweringBuilder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, **_: Any) -> list[Value]:
    """Before opset 11, TopK finds only the largest, and only of floats. Before opset 10, k is an attribute."""
    axis %= op.rank(x)
    scores = x if is_float(x) else op.cast(x, DataType.DOUBLE)
    if not largest:
        scores = op.Neg(scores)
    if op.target.opset == 10:
        values, indices = op.native("TopK", scores, k, axis=axis, outputs=2)
    elif constant_value(k) is not None:
        values, indices = op.native(
            "TopK", scores, k=np.ravel(op.require_constant(k, "K")).item(), axis=axis, outputs=2
        )
    else:
        # An axis of fixed length can be sorted entirely, and the first k taken from that.
        [length] = op.require_constant(op.size(x, axis), "K")
        values, indices = op.native("TopK", scores, k=length, axis=axis, outputs=2)
        values = op.Slice(values, [0], k, [axis])
        indices = op.Slice(indices, [0], k, [axis])
    if not largest:
        values = op.Neg(values)
    return [op.cast(values, x.dtype), indices]


@decomposes("CumSum", before=11)
def cumsum(op: LoweringBuilder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """Multiplies by a triangular matrix, whose entry [i, j] is 1 if input i counts toward output j."""
    summed_axis = np.ravel(op.require_constant(axis, "axis")).item()
    positions = op.arange(op.size(x, summed_axis))
    inputs = op.Unsqueeze(positions, [1])
    outputs = op.Unsqueeze(positions, [0])
    precedes = op.Less if exclusive else op.LessOrEqual
    counts = precedes(outputs, inputs) if reverse else precedes(inputs, outputs)
    triangle = op.cast(counts, x.dtype)
    has_matmul = is_float(x) or x.dtype in op.target.allowed_dtypes("MatMul", 0)

    def times_triangle(y: Value) -> Value:
        if has_matmul:
            return op.MatMul(y, triangle)
        return op.ReduceSum(op.Mul(op.Unsqueeze(y, [-1]), triangle), [-2], keepdims=0)

    return on_last_axis(op, x, summed_axis, times_triangle)
