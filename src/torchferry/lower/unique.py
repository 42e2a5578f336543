"""Unique, by a stable sort, after which equal rows lie side by side in runs.

    x          [7, 2, 7, 5]
    order      [1, 3, 0, 2]     sorts x to [2, 5, 7, 7]
    starts     [0, 1, 2]        where a run begins
    indices    [1, 3, 0]        order[starts]: the first occurrences, since the sort is stable

A *row* is a slice along the operator's axis, flattened. Without an axis, it is one element.
"""

from __future__ import annotations

from typing import NamedTuple

from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes

#: Each element of a row costs a sort.
_MAX_ROW_LENGTH = 256


class _Distinct(NamedTuple):
    """The operator's results besides the values."""

    indices: Value
    inverse: Value
    counts: Value


@decomposes("Unique", before=11)
def unique(op: LoweringBuilder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if x.dtype == DataType.STRING:
        op.refuse("strings cannot be sorted")
    if axis is None:
        x = op.Reshape(x, [-1])
        axis = 0
    axis %= op.rank(x)
    count = op.size(x, axis)
    distinct = _in_sorted_order(op, _columns(op, x, axis), count)
    if not sorted:
        distinct = _in_order_of_occurrence(op, distinct, count)
    return [op.take(x, distinct.indices, axis), *distinct][: op.output_count]


def _columns(op: LoweringBuilder, x: Value, axis: int) -> list[Value]:
    """Returns a vector for each position in a row."""
    if x.dtype == DataType.BOOL:
        x = op.cast(x, DataType.INT32)
    others = [other for other in range(op.rank(x)) if other != axis]
    if not others:
        return [x]
    [length] = op.require_constant(op.product([op.size(x, other) for other in others]), "size on the other axes")
    if not 0 < length <= _MAX_ROW_LENGTH:
        op.refuse(f"its slices must have 1 to {_MAX_ROW_LENGTH} elements")
    table = op.Reshape(op.Transpose(x, perm=[*others, axis]), [length, -1])
    return [op.take(table, position) for position in range(length)]


def _sort_keys(op: LoweringBuilder, column: Value) -> list[Value]:
    """Before opset 11, TopK takes only floats. A float64 holds each half of an int64 exactly, but not the whole."""
    if column.dtype != DataType.INT64 or op.target.opset >= 11:
        return [column]
    high = op.Div(column, 2**32)
    return [high, op.Sub(column, op.Mul(high, 2**32))]


def _argsort_by_counting(op: LoweringBuilder, vector: Value, count: Value) -> Value:
    """An element's place is the number of those that precede it. This compares all pairs. NaN comes last."""
    positions = op.arange(count)
    precedes = op.Less(op.Unsqueeze(vector, [1]), vector)
    if is_float(vector):
        is_nan = op.IsNaN(vector)
        precedes = op.Or(precedes, op.And(op.Unsqueeze(op.Not(is_nan), [1]), is_nan))
    follows = op.Transpose(precedes, perm=[1, 0])
    is_earlier = op.Less(op.Unsqueeze(positions, [1]), positions)
    precedes = op.Or(precedes, op.And(is_earlier, op.Not(follows)))
    places = op.ReduceSum(op.cast(precedes, DataType.INT64), [0], keepdims=0)
    return op.ScatterElements(positions, op.Reshape(places, [-1]), positions)


def _argsort(op: LoweringBuilder, vector: Value, count: Value) -> Value:
    """TopK puts the earlier of two equal elements first. Before opset 10, it needs a fixed length."""
    if op.target.opset < 10 and constant_value(count) is None:
        return _argsort_by_counting(op, vector, count)
    _, order = op.TopK(vector, count, axis=0, largest=0, outputs=2)
    return op.Reshape(order, count, allowzero=1)


def _run_numbers(op: LoweringBuilder, is_start: Value) -> Value:
    return op.Sub(op.CumSum(op.cast(is_start, DataType.INT64), 0), 1)


def _in_sorted_order(op: LoweringBuilder, columns: list[Value], count: Value) -> _Distinct:
    positions = op.arange(count)
    order = positions
    keys = [key for column in columns for key in _sort_keys(op, column)]
    for key in reversed(keys):  # The last sort decides most, and keeps the earlier order among its ties.
        order = op.take(order, _argsort(op, op.take(key, order), count))

    previous = op.take(order, op.Max(op.Sub(positions, 1), 0))
    is_start = op.Equal(positions, 0)
    for key in keys:
        is_same = op.Equal(op.take(key, order), op.take(key, previous))
        is_start = op.Or(is_start, op.Not(is_same))
    starts = op.Reshape(op.NonZero(is_start), [-1])
    ends = op.Slice(op.Concat(starts, count, axis=0), [1], op.Add(count, 1), [0])
    inverse = op.take(_run_numbers(op, is_start), _argsort(op, order, count))
    return _Distinct(op.take(order, starts), inverse, op.Sub(ends, starts))


def _in_order_of_occurrence(op: LoweringBuilder, distinct: _Distinct, count: Value) -> _Distinct:
    first_occurrence = op.take(distinct.indices, distinct.inverse)
    is_first = op.Equal(first_occurrence, op.arange(count))
    indices = op.Reshape(op.NonZero(is_first), [-1])
    inverse = op.take(_run_numbers(op, is_first), first_occurrence)
    counts = op.take(distinct.counts, op.take(distinct.inverse, indices))
    return _Distinct(indices, inverse, counts)
