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

from torchferry.graph.builder import Value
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


def _argsort(op: LoweringBuilder, vector: Value, count: Value) -> Value:
    """TopK puts the earlier of two equal elements first."""
    _, order = op.TopK(vector, count, axis=0, largest=0, outputs=2)
    return op.Reshape(order, count, allowzero=1)


def _run_numbers(op: LoweringBuilder, is_start: Value) -> Value:
    return op.Sub(op.CumSum(op.cast(is_start, DataType.INT64), 0), 1)


def _in_sorted_order(op: LoweringBuilder, columns: list[Value], count: Value) -> _Distinct:
    positions = op.arange(count)
    order = positions
    for column in reversed(columns):  # The last sort decides most, and keeps the earlier order among its ties.
        order = op.take(order, _argsort(op, op.take(column, order), count))

    previous = op.take(order, op.Max(op.Sub(positions, 1), 0))
    is_start = op.Equal(positions, 0)
    for column in columns:
        is_same = op.Equal(op.take(column, order), op.take(column, previous))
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
