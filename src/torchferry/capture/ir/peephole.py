"""Identities that keep a recording small. Each gives a simpler term for a new one, or None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchferry.capture.ir.values import RESHAPES, Value

GraphBuilder = Any  # the tape imports this module


def _reshape(op: GraphBuilder, y: Value) -> Value | None:
    x = y.first_input
    if x.dims == y.dims:
        return x
    wanted = y.node.inputs[1] if y.node.op == "Reshape" else None
    if wanted is not None and wanted.content is None:
        return None
    if (direct := _over_rows(op, y)) is not None:
        return direct
    if x.node.op in RESHAPES:
        return op.reshape(x.first_input, y.dims)
    # One spelling for each reshape, so that equal ones are shared.
    return op.reshape(x, y.dims) if wanted and (wanted.as_list() != list(y.dims) or not y.node.attrs) else None


def _transpose(op: GraphBuilder, y: Value) -> Value | None:
    x, perm = y.first_input, y.node.attrs.get("perm")
    if perm == list(range(x.rank)):
        return x
    if perm and x.node.op == "Transpose" and (inner := x.node.attrs.get("perm")):
        return op.Transpose(x.first_input, perm=[inner[axis] for axis in perm])
    return None


def _slice(op: GraphBuilder, y: Value) -> Value | None:
    x, bounds = y.first_input, [each and each.as_list() for each in y.node.inputs[1:]]
    if len(bounds) != 3 or None in bounds or len(bounds[0] or ()) != 1:
        return None
    if x.dims == y.dims:
        return x
    [start], _, [axis] = bounds  # type: ignore[misc]
    if x.node.op != "Concat" or x.node.attrs["axis"] % x.rank != axis % x.rank or type(start) is not int:
        return None
    lengths = [part.dims[axis] for part in x.node.inputs if part]
    if any(type(length) is not int for length in (*lengths, y.dims[axis])):
        return None
    # Slice assignment is written as Concat, so this is what drops a buffer that is filled piece by piece.
    first = start if start >= 0 else max(start + x.dims[axis], 0)
    last, pieces = first + y.dims[axis], []
    for part, length in zip(x.node.inputs, lengths):
        if first < length and last > 0:
            pieces.append(op.slice(part, axis, max(first, 0), min(last, length)))
        first, last = first - length, last - length
    return op.Concat(*pieces, axis=axis) if len(pieces) == 1 else None


def _concat(op: GraphBuilder, y: Value) -> Value | None:
    axis = y.node.attrs["axis"]
    parts = [part for part in y.node.inputs if part and part.dims[axis] != 0]
    if len(parts) == 1:
        return parts[0]
    return op.Concat(*parts, axis=axis) if 0 < len(parts) < len(y.node.inputs) else None


def _gather(op: GraphBuilder, y: Value) -> Value | None:
    """A size that was put at the head of a vector is still known when it is taken out."""
    x, index = y.first_input, y.node.inputs[1]
    if x.node.op != "Concat" or x.rank != 1 or index is None or index.rank or index.const_value is None:
        return None
    return op.Gather(x.first_input, index) if 0 <= index.const_value < len(x.first_input.as_list() or ()) else None


def as_arange(x: Value) -> tuple[int, Any] | None:
    """The axis and the length, if it is 0, 1, 2, ... along one axis and has no other."""
    source = x.first_input if x.node.op in RESHAPES else x
    if source.node.op != "Range" or [each and each.as_list() for each in source.node.inputs[::2]] != [[0], [1]]:
        return None
    long = [axis for axis, size in enumerate(x.dims) if size != 1]
    return (long[0], x.dims[long[0]]) if len(long) == 1 else None


def _at_least(op: GraphBuilder, y: Value) -> Value | None:
    bound = y.node.inputs[1]
    return op.full(y.dims, True, y.dtype) if as_arange(y.first_input) and bound and bound.as_list() == [0] else None


def _and(op: GraphBuilder, y: Value) -> Value | None:
    for x, other in (y.node.inputs, y.node.inputs[::-1]):
        truths = (other.first_input if other.node.op == "Expand" else other).const_value if other else None
        if truths is not None and truths.all():
            return op.expand(x, y.dims)
    return None


def _over_rows(op: GraphBuilder, y: Value) -> Value | None:
    """A linear layer between two reshapes that only put its leading axes together, and part them again."""
    added = y.first_input
    product = added.first_input if added.node.op == "Add" else added
    bias = added.node.inputs[1] if added is not product else None
    if product.node.op != "MatMul" or product.first_input.node.op != "Reshape" or (bias and bias.rank > 1):
        return None
    rows, weight = product.first_input.first_input, product.node.inputs[1]
    if not weight or weight.rank != 2 or (*rows.dims, y.dims[-1:]) != (*y.dims[:-1], weight.dims[0], weight.dims[1:]):
        return None
    return op.Add(op.MatMul(rows, weight), bias) if bias else op.MatMul(rows, weight)


def _unless_same_shape(op: GraphBuilder, y: Value) -> Value | None:
    return y.first_input if y.first_input.dims == y.dims else None


def _is_all(array: Any, number: int) -> bool:
    return bool(array.size and array.flat[0] == number and (array == number).all())


def _neutral(number: int, commutes: bool) -> Callable[[GraphBuilder, Value], Value | None]:
    def shorten(op: GraphBuilder, y: Value) -> Value | None:
        a, b = y.node.inputs
        for x, other in [(a, b), (b, a)][: 1 + commutes]:
            if x and other and other.const_value is not None and _is_all(other.const_value, number):
                return x if x.dims == y.dims else None
        return None

    return shorten


def _pad(op: GraphBuilder, y: Value) -> Value | None:
    amounts = y.node.inputs[1] and y.node.inputs[1].as_list()
    return y.first_input if amounts and not any(amounts) else None


_SHORTCUTS: dict[str, Callable[[GraphBuilder, Value], Value | None]] = dict.fromkeys(RESHAPES, _reshape) | {
    "Add": _neutral(0, commutes=True),
    "And": _and,
    "Cast": lambda op, y: y.first_input if y.first_input.dtype == y.dtype else None,
    "Concat": _concat,
    "Div": _neutral(1, commutes=False),
    "Expand": _unless_same_shape,
    "Gather": _gather,
    "GreaterOrEqual": _at_least,
    "Identity": lambda op, y: y.first_input,
    "Mul": _neutral(1, commutes=True),
    "Pad": _pad,
    "Pow": _neutral(1, commutes=False),
    "Slice": _slice,
    "Sub": _neutral(0, commutes=False),
    "Tile": _unless_same_shape,
    "Transpose": _transpose,
}


def simplify(op: GraphBuilder, term: Value) -> Value | None:
    rule = _SHORTCUTS.get(term.node.op)
    return rule(op, term) if rule else None
