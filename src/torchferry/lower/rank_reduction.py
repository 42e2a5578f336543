"""Operators on tensors with more axes than an engine takes, as the same operators on fewer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchferry.graph.builder import Value, elements
from torchferry.lower import padding
from torchferry.lower.rules import LoweringBuilder


def _reshaped(op: LoweringBuilder, x: Value, *sizes: Any) -> Value:
    return op.Reshape(x, op.shape(*sizes), allowzero=1)


def _on_axis(op: LoweringBuilder, x: Value, axis: int, apply: Callable[[Value], Value]) -> Value:
    """`apply` gets three axes: all before this one, itself, and all after it."""
    sizes, axis = op.sizes(x), axis % op.rank(x)
    result = apply(_reshaped(op, x, op.product(sizes[:axis]), sizes[axis], op.product(sizes[axis + 1 :])))
    return _reshaped(op, result, *sizes[:axis], op.size(result, 1), *sizes[axis + 1 :])


def _elements(op: LoweringBuilder, vector: Value) -> list[Value]:
    return [op.shape(each) for each in elements(op, vector) or op.refuse("the length of an input is not known")]


def slice_(
    op: LoweringBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    bounds = [_elements(op, each) for each in (starts, ends, steps) if each]
    for axis, start, end, *step in zip(op.fixed(axes, "axes") if axes else range(op.rank(x)), *bounds):
        x = _on_axis(op, x, axis, lambda y: op.Slice(y, start, end, [1], *step))  # noqa: B023  Called at once.
    return x


def pad(
    op: LoweringBuilder, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, **attrs: Any
) -> Value:
    for axis, pair in enumerate(padding.sides_of(op, x, pads, axes)):
        if pair != (0, 0):
            x = _on_axis(op, x, axis, lambda y: op.Pad(y, op.shape(*pair), value, [1], **attrs))  # noqa: B023
    return x


def tile(op: LoweringBuilder, x: Value, repeats: Value) -> Value:
    for axis, times in enumerate(elements(op, repeats) or []):
        if times != 1:
            x = _on_axis(op, x, axis, lambda y: op.Tile(y, op.shape(1, times, 1)))  # noqa: B023
    return x


def expand(op: LoweringBuilder, x: Value, shape: Value) -> Value:
    sizes = elements(op, shape) or []
    x = _with_rank(op, x, len(sizes))
    for axis, size in enumerate(sizes, op.rank(x) - len(sizes)):
        if size != 1 and x.shape is not None and (x.shape[axis] == 1 or not isinstance(x.shape[axis], int)):
            x = _on_axis(op, x, axis, lambda y: op.Expand(y, op.shape(1, size, 1)))  # noqa: B023
    return x


def transpose(op: LoweringBuilder, x: Value, *, perm: list[int] | None = None) -> Value:
    """Moves one axis after another to its place."""
    order = list(range(op.rank(x)))
    for place, axis in enumerate(perm or order[::-1]):
        if (now := order.index(axis)) != place:
            sizes = op.sizes(x)
            parts = sizes[:place], sizes[place:now], sizes[now : now + 1], sizes[now + 1 :]
            x = op.Transpose(_reshaped(op, x, *map(op.product, parts)), perm=[0, 2, 1, 3])
            x = _reshaped(op, x, *parts[0], *parts[2], *parts[1], *parts[3])
            order.insert(place, order.pop(now))
    return x


def _with_rank(op: LoweringBuilder, x: Value, rank: int) -> Value:
    return op.Unsqueeze(x, list(range(rank - op.rank(x)))) if op.rank(x) < rank else x


def broadcasting(op: LoweringBuilder, *inputs: Value, **attrs: Any) -> Value:
    """All but the last three axes become one. That serves matrix products too."""
    rank, op_type = max(map(op.rank, inputs)), op.op_type
    full = [_with_rank(op, x, rank) if op.rank(x) > 3 else x for x in inputs]
    varying = [x for x in full if x.shape is not None and any(size != 1 for size in x.shape[:-3])]

    def common(axis: int) -> Value:
        sizes = [op.size(x, axis) for x in varying if x.shape is not None and x.shape[axis] != 1] or [op.shape(1)]
        return functools.reduce(lambda a, b: op.Where(op.Equal(a, 1), b, a), sizes)

    leading = [common(axis) for axis in range(rank - 3)]
    merged = [
        _reshaped(op, op.Expand(x, op.shape(*leading, 1, 1, 1)), op.product(leading), *op.sizes(x)[-3:])
        if x in varying
        else _reshaped(op, x, *op.sizes(x)[-3:])
        for x in full
    ]
    result = op.call(op_type, *merged, **attrs)
    return _reshaped(op, result, *leading, *op.sizes(result)[int(bool(varying)) :])
