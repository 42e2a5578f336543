"""Rules for Slice and Split.

Before opset 10, a Slice has constant bounds and no step, and some engines allow no more than that. Any other slice of
an axis becomes a Gather, whose indices the graph computes as Python's `range(*slice(start, end, step).indices(size))`:

    x[1:n:2]    becomes    Gather(x, Range(min(1, size), clamp(n), 2))
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value, elements
from torchferry.lower.builder import IntOrValue, LoweringBuilder
from torchferry.lower.registry import decomposes, lowers

#: The bound of a Slice that means "to the end of the axis".
END = np.iinfo(np.int64).max
#: The same, in a form that runtimes with 32-bit indices read too.
END_INT32 = 2**31 - 1


class _AxisSlice(NamedTuple):
    """What a Slice does to one axis."""

    axis: int
    start: IntOrValue
    end: IntOrValue
    step: IntOrValue

    @property
    def is_plain(self) -> bool:
        """Whether it has constant bounds and no step."""
        return self.step == 1 and not isinstance(self.start, Value) and not isinstance(self.end, Value)


def flip(op: LoweringBuilder, x: Value, axis: int) -> Value:
    """Reverses x along an axis."""
    return op.Slice(x, [-1], [-END], [axis], [-1])


@decomposes("Slice", before=11)
def slice_(
    op: LoweringBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    """Opset 10 lacks only negative axes. Otherwise, one Slice takes the plain axes, and a Gather each of the others."""
    start_list = _bounds(op, starts)
    end_list = _bounds(op, ends)
    if axes is None:
        axis_list = list(range(len(start_list)))
    else:
        axis_list = [axis if axis >= 0 else axis + op.rank(x) for axis in op.require_constant(axes, "axes")]
    if op.target.opset == 10:
        return op.native("Slice", x, starts, ends, axis_list, steps)

    step_list = None if steps is None else elements(op, op.cast(steps, DataType.INT64))
    slices = _axis_slices(axis_list, start_list, end_list, step_list)
    for piece in slices:
        if not piece.is_plain:
            x = op.take(x, _slice_indices(op, op.size(x, piece.axis), piece), piece.axis)
    return _plain_slice(op, x, [piece for piece in slices if piece.is_plain])


def _plain_slice(op: LoweringBuilder, x: Value, slices: Sequence[_AxisSlice]) -> Value:
    if not slices:
        return x
    axes = [piece.axis for piece in slices]
    starts = [piece.start for piece in slices]
    ends = [piece.end for piece in slices]
    if op.target.opset > 10:
        return op.native("Slice", x, starts, ends, axes)
    return op.native("Slice", x, axes=axes, starts=starts, ends=ends)


def slice_axis_by_axis(
    op: LoweringBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    """For an engine whose Slice takes one axis and no step, and fails on a bound that lies outside the axis."""
    start_list = _bounds(op, starts)
    end_list = _bounds(op, ends)
    step_list = None if steps is None else _bounds(op, steps)
    axis_list = range(op.rank(x)) if axes is None else op.require_constant(axes, "axes")
    for piece in _axis_slices(axis_list, start_list, end_list, step_list):
        size = op.size(x, piece.axis)
        known_size = constant_value(size)
        takes_everything = piece.is_plain and piece.start == 0 and piece.end == END_INT32
        if piece.is_plain and known_size is not None:
            start, end, _ = slice(piece.start, piece.end).indices(known_size.item())
            x = op.native("Slice", x, [start], [max(start, end)], [piece.axis % op.rank(x)])
        elif not takes_everything:
            x = op.take(x, _slice_indices(op, size, piece), piece.axis % op.rank(x))
    return x


def _bounds(op: LoweringBuilder, vector: Value) -> list[IntOrValue]:
    """Splits the starts, ends or steps of a Slice into their elements."""
    bounds = elements(op, op.cast(vector, DataType.INT64))
    if not bounds:
        op.refuse("the length of its bounds is not known")
    return bounds


def _axis_slices(
    axes: Sequence[int], starts: Sequence[IntOrValue], ends: Sequence[IntOrValue], steps: Sequence[IntOrValue] | None
) -> list[_AxisSlice]:
    if not steps:
        steps = [1] * len(axes)
    return [
        _AxisSlice(axis, _within_int32(start), _within_int32(end), step)
        for axis, start, end, step in zip(axes, starts, ends, steps)
    ]


def _within_int32(bound: IntOrValue) -> IntOrValue:
    if isinstance(bound, Value):
        return bound
    return max(-END_INT32, min(bound, END_INT32))


def _slice_indices(op: LoweringBuilder, size: Value, piece: _AxisSlice) -> Value:
    """Returns the indices that a slice selects from an axis of this size."""
    # Going forwards, both bounds are clamped to [0, size]. Going backwards, the start is clamped to [0, size - 1], and
    # the end to [-1, size - 1].
    one_if_backwards = op.cast(op.Less(op.shape(piece.step), 0), DataType.INT64)
    is_forwards = isinstance(piece.step, int) and piece.step > 0
    highest = size if is_forwards else op.Sub(size, one_if_backwards)

    def clamp(bound: IntOrValue, lowest: IntOrValue) -> Value:
        if isinstance(bound, Value):
            from_front = op.Where(op.Less(bound, 0), op.Add(bound, size), bound)
            return op.Min(op.Max(from_front, lowest), highest)
        if bound == -1 and isinstance(piece.step, int) and piece.step < 0:  # On an empty axis, this is -1 and not 0.
            return highest
        if bound < 0:
            return op.Max(op.Add(size, bound), lowest)
        if bound == END_INT32:
            return highest
        if bound == 0 and is_forwards:
            return op.shape(0)
        return op.Min(highest, bound)

    start = clamp(piece.start, lowest=0)
    end = clamp(piece.end, lowest=op.Neg(one_if_backwards))
    step = op.shape(piece.step)
    return op.Range(op.Squeeze(start, [0]), op.Squeeze(end, [0]), op.Squeeze(step, [0]))


@lowers("Split", before=18)
def split(
    op: LoweringBuilder, x: Value, sizes: Value | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> Any:
    """Before opset 18, there is no `num_outputs` to allow a shorter last piece. Before 13, sizes are an attribute."""
    if sizes is None:
        sizes = _equal_sizes(op, x, axis)
    if op.target.opset >= 13:
        return op.native("Split", x, sizes, axis=axis, outputs=op.output_count)
    if constant_value(sizes) is not None:
        return op.native("Split", x, split=op.require_constant(sizes, "split"), axis=axis, outputs=op.output_count)
    return split_as_slices(op, x, sizes, axis=axis)


@decomposes("Split")
def split_as_slices(
    op: LoweringBuilder, x: Value, sizes: Value | None = None, *, axis: int = 0, **_: Any
) -> list[Value]:
    if sizes is None:
        sizes = _equal_sizes(op, x, axis)
    lengths = (op.take(sizes, [index]) for index in range(op.output_count))
    ends = list(itertools.accumulate(lengths, op.Add))
    starts = [[0], *ends[:-1]]
    return [op.Slice(x, start, end, [axis]) for start, end in zip(starts, ends)]


def _equal_sizes(op: LoweringBuilder, x: Value, axis: int) -> Value:
    """Returns the sizes of an even split into `op.output_count` pieces. They are rounded up, and the last gets the
    rest.
    """
    total = op.size(x, axis)
    full_pieces = op.output_count - 1
    full_size = op.Div(op.Add(total, full_pieces), op.output_count)
    last_size = op.Sub(total, op.Mul(full_size, full_pieces))
    return op.shape(*[full_size] * full_pieces, last_size)
