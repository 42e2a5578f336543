"""Identities that keep a recording small. Each gives a simpler term for a new one, or None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchferry.capture.terms import RESHAPES, Term

Tape = Any  # the tape imports this module


def _reshape(op: Tape, y: Term) -> Term | None:
    x = y.source
    if x.dims == y.dims:
        return x
    wanted = y.node.inputs[1] if y.node.op == "Reshape" else None
    if wanted is not None and wanted.content is None:
        return None
    if (direct := _over_rows(op, y)) is not None:
        return direct
    if x.node.op in RESHAPES:
        return op.reshape(x.source, y.dims)
    # One spelling for each reshape, so that equal ones are shared.
    return op.reshape(x, y.dims) if wanted and (wanted.listed() != list(y.dims) or not y.node.attrs) else None


def _transpose(op: Tape, y: Term) -> Term | None:
    x, perm = y.source, y.node.attrs.get("perm")
    if perm == list(range(x.rank)):
        return x
    if perm and x.node.op == "Transpose" and (inner := x.node.attrs.get("perm")):
        return op.Transpose(x.source, perm=[inner[axis] for axis in perm])
    return None


def _slice(op: Tape, y: Term) -> Term | None:
    x, bounds = y.source, [each and each.listed() for each in y.node.inputs[1:]]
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


def _concat(op: Tape, y: Term) -> Term | None:
    axis = y.node.attrs["axis"]
    parts = [part for part in y.node.inputs if part and part.dims[axis] != 0]
    if len(parts) == 1:
        return parts[0]
    return op.Concat(*parts, axis=axis) if 0 < len(parts) < len(y.node.inputs) else None


def _gather(op: Tape, y: Term) -> Term | None:
    """A size that was put at the head of a vector is still known when it is taken out."""
    x, index = y.source, y.node.inputs[1]
    if x.node.op != "Concat" or x.rank != 1 or index is None or index.rank or index.fixed is None:
        return None
    return op.Gather(x.source, index) if 0 <= index.fixed < len(x.source.listed() or ()) else None


def count_along(x: Term) -> tuple[int, Any] | None:
    """The axis and the length, if it is 0, 1, 2, ... along one axis and has no other."""
    source = x.source if x.node.op in RESHAPES else x
    if source.node.op != "Range" or [each and each.listed() for each in source.node.inputs[::2]] != [[0], [1]]:
        return None
    long = [axis for axis, size in enumerate(x.dims) if size != 1]
    return (long[0], x.dims[long[0]]) if len(long) == 1 else None


def _at_least(op: Tape, y: Term) -> Term | None:
    bound = y.node.inputs[1]
    return op.full(y.dims, True, y.dtype) if count_along(y.source) and bound and bound.listed() == [0] else None


def _and(op: Tape, y: Term) -> Term | None:
    for x, other in (y.node.inputs, y.node.inputs[::-1]):
        truths = (other.source if other.node.op == "Expand" else other).fixed if other else None
        if truths is not None and truths.all():
            return op.expand(x, y.dims)
    return None


def _over_rows(op: Tape, y: Term) -> Term | None:
    """A linear layer between two reshapes that only put its leading axes together, and part them again."""
    added = y.source
    product = added.source if added.node.op == "Add" else added
    bias = added.node.inputs[1] if added is not product else None
    if product.node.op != "MatMul" or product.source.node.op != "Reshape" or (bias and bias.rank > 1):
        return None
    rows, weight = product.source.source, product.node.inputs[1]
    if not weight or weight.rank != 2 or (*rows.dims, y.dims[-1:]) != (*y.dims[:-1], weight.dims[0], weight.dims[1:]):
        return None
    return op.Add(op.MatMul(rows, weight), bias) if bias else op.MatMul(rows, weight)


def _unless_same_shape(op: Tape, y: Term) -> Term | None:
    return y.source if y.source.dims == y.dims else None


def _is_all(array: Any, number: int) -> bool:
    return bool(array.size and array.flat[0] == number and (array == number).all())


def _neutral(number: int, commutes: bool) -> Callable[[Tape, Term], Term | None]:
    def shorten(op: Tape, y: Term) -> Term | None:
        a, b = y.node.inputs
        for x, other in [(a, b), (b, a)][: 1 + commutes]:
            if x and other and other.fixed is not None and _is_all(other.fixed, number):
                return x if x.dims == y.dims else None
        return None

    return shorten


def _pad(op: Tape, y: Term) -> Term | None:
    amounts = y.node.inputs[1] and y.node.inputs[1].listed()
    return y.source if amounts and not any(amounts) else None


_SHORTCUTS: dict[str, Callable[[Tape, Term], Term | None]] = dict.fromkeys(RESHAPES, _reshape) | {
    "Add": _neutral(0, commutes=True),
    "And": _and,
    "Cast": lambda op, y: y.source if y.source.dtype == y.dtype else None,
    "Concat": _concat,
    "Div": _neutral(1, commutes=False),
    "Expand": _unless_same_shape,
    "Gather": _gather,
    "GreaterOrEqual": _at_least,
    "Identity": lambda op, y: y.source,
    "Mul": _neutral(1, commutes=True),
    "Pad": _pad,
    "Pow": _neutral(1, commutes=False),
    "Slice": _slice,
    "Sub": _neutral(0, commutes=False),
    "Tile": _unless_same_shape,
    "Transpose": _transpose,
}


def shorten(op: Tape, term: Term) -> Term | None:
    rule = _SHORTCUTS.get(term.node.op)
    return rule(op, term) if rule else None
