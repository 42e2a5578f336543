"""Runs an operator on a tensor with more axes than an engine takes, by merging axes.

TFLite, for one, slices at most five axes. But neighboring axes that an operator leaves alone can be reshaped into one,
which moves no data. So an operator that treats each axis separately is applied one axis at a time, on three axes:

    slicing axis 2 of [a, b, c, d, e, f]:    reshape to [a*b, c, d*e*f], slice axis 1, reshape to [a, b, c', d, e, f]

Transposes and broadcasting operators need four axes. Reshape, Squeeze and Unsqueeze are taken to have no limit. These
functions are the remedies of `restrictions.highest_ranks`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph.builder import Value, elements
from torchferry.lower import padding
from torchferry.lower.builder import IntOrValue, LoweringBuilder

#: How many trailing axes `broadcasting` leaves as they are. They include the two of a matrix product.
_KEPT_AXES = 3


def _reshape(op: LoweringBuilder, x: Value, *sizes: IntOrValue) -> Value:
    return op.Reshape(x, op.shape(*sizes), allowzero=1)


class _ThreeAxisView:
    """A tensor reshaped to three axes: all those before one axis, that axis, and all those after it."""

    def __init__(self, op: LoweringBuilder, x: Value, axis: int) -> None:
        sizes = op.sizes(x)
        axis %= len(sizes)
        self._op = op
        self._leading = sizes[:axis]
        self._trailing = sizes[axis + 1 :]
        self.tensor = _reshape(op, x, op.product(self._leading), sizes[axis], op.product(self._trailing))

    def restore(self, result: Value) -> Value:
        """Splits the merged axes again, in a result whose middle axis may have a new size."""
        return _reshape(self._op, result, *self._leading, self._op.size(result, 1), *self._trailing)


def slice_(
    op: LoweringBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    bounds = [_split_vector(op, vector) for vector in (starts, ends, steps) if vector is not None]
    sliced_axes = range(op.rank(x)) if axes is None else op.require_constant(axes, "axes")
    for axis, start, end, *optional_step in zip(sliced_axes, *bounds):
        view = _ThreeAxisView(op, x, axis)
        x = view.restore(op.Slice(view.tensor, start, end, [1], *optional_step))
    return x


def _split_vector(op: LoweringBuilder, vector: Value) -> list[Value]:
    """Splits a vector into vectors of one element."""
    return [op.shape(part) for part in _elements(op, vector)]


def _elements(op: LoweringBuilder, vector: Value) -> list[IntOrValue]:
    parts = elements(op, vector)
    if parts is None:
        op.refuse("the length of an input is not known")
    return parts


def pad(
    op: LoweringBuilder, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, **attrs: Any
) -> Value:
    for axis, amounts in enumerate(padding.axis_paddings(op, x, pads, axes)):
        if amounts != padding.NO_PADDING:
            view = _ThreeAxisView(op, x, axis)
            x = view.restore(op.Pad(view.tensor, op.shape(*amounts), value, [1], **attrs))
    return x


def softmax(op: LoweringBuilder, x: Value, *, axis: int = -1) -> Value:
    view = _ThreeAxisView(op, x, axis)
    return view.restore(op.call(op.op_type, view.tensor, axis=1))


def reduce(
    op: LoweringBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    """Reduces one axis after another, which gives the same for a sum, a mean, a product or an extreme."""
    listed = [] if axes is None else op.require_constant(axes, "axes")
    if not listed and noop_with_empty_axes:
        return x
    rank = op.rank(x)
    reduced = [axis % rank for axis in listed or range(rank)]
    kept_sizes = [size for axis, size in enumerate(op.sizes(x)) if axis not in reduced]
    for axis in reduced:
        view = _ThreeAxisView(op, x, axis)
        x = view.restore(op.call(op.op_type, view.tensor, [1]))
    return x if keepdims else _reshape(op, x, *kept_sizes)


def concat(op: LoweringBuilder, *inputs: Value, axis: int) -> Value:
    views = [_ThreeAxisView(op, x, axis) for x in inputs]
    return views[0].restore(op.Concat(*(view.tensor for view in views), axis=1))


def tile(op: LoweringBuilder, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(_elements(op, repeats)):
        if count != 1:
            view = _ThreeAxisView(op, x, axis)
            x = view.restore(op.Tile(view.tensor, op.shape(1, count, 1)))
    return x


def expand(op: LoweringBuilder, x: Value, shape: Value) -> Value:
    sizes = _elements(op, shape)
    x = _unsqueeze_to_rank(op, x, len(sizes))
    for axis, size in enumerate(sizes, start=op.rank(x) - len(sizes)):
        if size != 1 and _may_have_size_one(x, axis):
            view = _ThreeAxisView(op, x, axis)
            x = view.restore(op.Expand(view.tensor, op.shape(1, size, 1)))
    return x


def _may_have_size_one(x: Value, axis: int) -> bool:
    return x.shape is not None and (x.shape[axis] == 1 or not isinstance(x.shape[axis], int))


def _unsqueeze_to_rank(op: LoweringBuilder, x: Value, rank: int) -> Value:
    missing = rank - op.rank(x)
    if missing <= 0:
        return x
    return op.Unsqueeze(x, list(range(missing)))


def transpose(op: LoweringBuilder, x: Value, *, perm: list[int] | None = None) -> Value:
    """Moves one axis after another forward to its place, each time by swapping the middle two of four merged axes."""
    order = list(range(op.rank(x)))  # This says which of the original axes lies at each position.
    if not perm:
        perm = order[::-1]
    for destination, axis in enumerate(perm):
        source = order.index(axis)
        if source == destination:
            continue
        sizes = op.sizes(x)
        settled = sizes[:destination]
        passed = sizes[destination:source]
        moved = sizes[source]
        rest = sizes[source + 1 :]
        x = _reshape(op, x, op.product(settled), op.product(passed), moved, op.product(rest))
        x = op.Transpose(x, perm=[0, 2, 1, 3])
        x = _reshape(op, x, *settled, moved, *passed, *rest)
        order.insert(destination, order.pop(source))
    return x


def broadcasting(op: LoweringBuilder, *inputs: Value, **attrs: Any) -> Value:
    """Runs an element-wise operator or a MatMul with all but the last three axes merged into one.

    Merged axes cannot broadcast separately, so each input is first expanded to the common leading sizes. An input whose
    leading sizes are all 1 just loses those axes.
    """
    rank = max(op.rank(x) for x in inputs)
    aligned = [_unsqueeze_to_rank(op, x, rank) if op.rank(x) > _KEPT_AXES else x for x in inputs]
    with_leading = [x for x in aligned if x.shape is not None and any(dim != 1 for dim in x.shape[:-_KEPT_AXES])]
    leading_sizes = [_broadcast_size(op, with_leading, axis) for axis in range(rank - _KEPT_AXES)]

    merged = []
    for x in aligned:
        if x in with_leading:
            expanded = op.Expand(x, op.shape(*leading_sizes, *[1] * _KEPT_AXES))
            merged.append(_reshape(op, expanded, op.product(leading_sizes), *op.sizes(x)[-_KEPT_AXES:]))
        else:
            merged.append(_reshape(op, x, *op.sizes(x)[-_KEPT_AXES:]))
    result = op.call(op.op_type, *merged, **attrs)
    trailing_sizes = op.sizes(result)
    if with_leading:
        del trailing_sizes[0]  # This is the merged axis.
    return _reshape(op, result, *leading_sizes, *trailing_sizes)


def _broadcast_size(op: LoweringBuilder, inputs: Sequence[Value], axis: int) -> Value:
    """Returns the size to which the inputs broadcast on one axis: the first of theirs that is not 1."""
    sizes = [op.size(x, axis) for x in inputs if x.shape is not None and x.shape[axis] != 1]
    if not sizes:
        return op.shape(1)
    common, *others = sizes
    for size in others:
        common = op.Where(op.Equal(common, 1), size, common)
    return common
