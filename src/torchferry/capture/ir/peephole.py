"""Algebraic identities that the builder applies to each new node.

Translating one torch operator at a time leaves many nodes that do nothing, or that undo each other:

    Mul(x, 1)                                      x
    Transpose(Transpose(x, [1, 0]), [1, 0])        x
    Reshape(Unsqueeze(x, [0]), shape)              Reshape(x, shape)
    Slice(Concat(a, b), exactly the rows of b)     b

Removing them at once keeps a trace small. It also gives equal computations one spelling, so that the builder shares
them and traces agree more often.

A rule gets the result `y` of the new node, with its sizes inferred. It returns a simpler value, or None. That value
equals `y` for all sizes that meet the node's shape constraints, which the builder goes on reporting. Sizes are compared
as expressions and never by their values in one trace, so no rule adds a guard.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchferry.capture.ir.values import RESHAPES, Value
from torchferry.shapes.expr import Sym

if TYPE_CHECKING:
    from torchferry.capture.ir.builder import GraphBuilder

Rule = Callable[["GraphBuilder", Value], Value | None]


def simplify(op: GraphBuilder, y: Value) -> Value | None:
    """A simpler value that equals the result `y` of a new node, or None."""
    rule = _RULES.get(y.node.op)
    return rule(op, y) if rule else None


def as_arange(x: Value) -> tuple[int, Sym] | None:
    """The axis and its length, if `x` counts 0, 1, 2, ... along one axis and all its other axes have size 1."""
    source = x.first_input if x.node.op in RESHAPES else x
    if source.node.op != "Range":
        return None
    start, _, delta = source.node.inputs
    if _elements(start) != [0] or _elements(delta) != [1]:
        return None
    long_axes = [axis for axis, size in enumerate(x.dims) if size != 1]
    if len(long_axes) != 1:
        return None
    return long_axes[0], x.dims[long_axes[0]]


def _elements(x: Value | None) -> list[Sym] | None:
    return None if x is None else x.as_list()


def _reshape(op: GraphBuilder, y: Value) -> Value | None:
    """Simplifies a Reshape, a Squeeze, an Unsqueeze or a Flatten."""
    x = y.first_input
    if x.dims == y.dims:
        return x
    shape = y.node.inputs[1] if y.node.op == "Reshape" else None
    if shape is not None and shape.content is None:  # only the graph knows the shape
        return None
    linear = _linear_between_reshapes(op, y)
    if linear is not None:
        return linear
    if x.node.op in RESHAPES:
        return op.reshape(x.first_input, y.dims)
    # Each Reshape gets one spelling, with its sizes written out and `allowzero` set, so that equal ones are shared.
    if shape is not None and (shape.as_list() != list(y.dims) or not y.node.attrs):
        return op.reshape(x, y.dims)
    return None


def _linear_between_reshapes(op: GraphBuilder, y: Value) -> Value | None:
    """Drops the reshapes around a linear layer, if they only merge its leading axes and split them again.

    `Reshape(Reshape(x) @ weight + bias)` is then `x @ weight + bias`, with or without the bias.
    """
    product = y.first_input
    bias = None
    if product.node.op == "Add":
        bias = product.node.inputs[1]
        product = product.first_input
    if product.node.op != "MatMul" or product.first_input.node.op != "Reshape":
        return None
    x = product.first_input.first_input
    weight = product.node.inputs[1]
    if weight is None or weight.rank != 2 or (bias is not None and bias.rank > 1):
        return None
    in_features, out_features = weight.dims
    leading_dims = y.dims[:-1]
    if x.dims != (*leading_dims, in_features) or y.dims != (*leading_dims, out_features):
        return None
    result = op.MatMul(x, weight)
    return result if bias is None else op.Add(result, bias)


def _transpose(op: GraphBuilder, y: Value) -> Value | None:
    x = y.first_input
    perm = y.node.attrs.get("perm")
    if perm == list(range(x.rank)):
        return x
    inner_perm = x.node.attrs.get("perm") if x.node.op == "Transpose" else None
    if perm and inner_perm:
        return op.Transpose(x.first_input, perm=[inner_perm[axis] for axis in perm])
    return None


def _slice(op: GraphBuilder, y: Value) -> Value | None:
    """Simplifies a Slice on one axis, with known bounds and no step."""
    if len(y.node.inputs) != 4:
        return None
    starts, ends, axes = (_elements(bound) for bound in y.node.inputs[1:])
    if starts is None or ends is None or axes is None or len(starts) != 1:
        return None
    x = y.first_input
    if x.dims == y.dims:
        return x
    [start] = starts
    [axis] = axes
    if x.node.op == "Concat" and x.node.attrs["axis"] % x.rank == axis % x.rank:
        return _slice_of_concat(op, x, axis, start, y.dims[axis])
    return None


def _slice_of_concat(op: GraphBuilder, x: Value, axis: int, start: Sym, length: Sym) -> Value | None:
    """Takes a slice from the one part of the Concat `x` that holds it, if there is one and the sizes are static.

    An assignment to a slice is translated to a Concat, so this is what drops a buffer that is filled piece by piece.
    """
    parts = [part for part in x.node.inputs if part is not None]
    if any(type(size) is not int for size in (start, length, *(part.dims[axis] for part in parts))):
        return None
    if start < 0:
        start = max(start + x.dims[axis], 0)
    pieces = []
    for part in parts:  # `start` is counted from the beginning of this part
        part_length = part.dims[axis]
        end = start + length
        if start < part_length and end > 0:
            pieces.append(op.slice(part, axis, max(start, 0), min(end, part_length)))
        start -= part_length
    if len(pieces) != 1:
        return None
    return op.Concat(*pieces, axis=axis)


def _concat(op: GraphBuilder, y: Value) -> Value | None:
    """Drops the empty parts of a Concat, and a Concat of one part."""
    axis = y.node.attrs["axis"]
    parts = [part for part in y.node.inputs if part is not None and part.dims[axis] != 0]
    if len(parts) == 1:
        return parts[0]
    if 0 < len(parts) < len(y.node.inputs):
        return op.Concat(*parts, axis=axis)
    return None


def _gather(op: GraphBuilder, y: Value) -> Value | None:
    """A known element at the head of a concatenated vector, such as a size, is still known when it is taken out."""
    x = y.first_input
    index = y.node.inputs[1]
    if x.node.op != "Concat" or x.rank != 1:
        return None
    if index is None or index.rank != 0 or index.const_value is None:
        return None
    head = x.first_input
    if 0 <= index.const_value < len(head.as_list() or ()):
        return op.Gather(head, index)
    return None


def _greater_or_equal(op: GraphBuilder, y: Value) -> Value | None:
    """`arange(n) >= 0` is true everywhere."""
    if as_arange(y.first_input) is not None and _elements(y.node.inputs[1]) == [0]:
        return op.full(y.dims, True, y.dtype)
    return None


def _greater(op: GraphBuilder, y: Value) -> Value | None:
    """Nothing is greater than itself or than infinity, not even NaN."""
    larger, smaller = y.node.inputs if y.node.op == "Greater" else y.node.inputs[::-1]
    if larger is smaller or (smaller is not None and _is_filled_with(smaller, math.inf)):
        return op.full(y.dims, False, y.dtype)
    return None


def _and(op: GraphBuilder, y: Value) -> Value | None:
    """`x & True` is `x`, broadcast to the shape of the result."""
    for x, other in _operand_orders(y, commutes=True):
        mask = other.first_input if other.node.op == "Expand" else other
        if mask.const_value is not None and mask.const_value.all():
            return op.expand(x, y.dims)
    return None


def _identity_element(number: int, commutes: bool) -> Rule:
    """The rule that drops a binary operator if an operand is `number` everywhere, and does not broadcast the other."""

    def rule(op: GraphBuilder, y: Value) -> Value | None:
        for x, other in _operand_orders(y, commutes):
            if _is_filled_with(other, number):
                return x if x.dims == y.dims else None
        return None

    return rule


def _operand_orders(y: Value, commutes: bool) -> list[tuple[Any, Any]]:
    a, b = y.node.inputs
    return [(a, b), (b, a)] if commutes else [(a, b)]


def _is_filled_with(x: Value, number: float) -> bool:
    array = x.const_value
    if array is None or array.size == 0:
        return False
    return bool(array.flat[0] == number and (array == number).all())  # the first test spares a pass over a weight


def _pad(op: GraphBuilder, y: Value) -> Value | None:
    amounts = _elements(y.node.inputs[1])
    if amounts and not any(amounts):
        return y.first_input
    return None


def _drop_if_same_shape(op: GraphBuilder, y: Value) -> Value | None:
    return y.first_input if y.first_input.dims == y.dims else None


def _drop_if_same_dtype(op: GraphBuilder, y: Value) -> Value | None:
    return y.first_input if y.first_input.dtype == y.dtype else None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Add": _identity_element(0, commutes=True),
    "And": _and,
    "Cast": _drop_if_same_dtype,
    "Concat": _concat,
    "Div": _identity_element(1, commutes=False),
    "Expand": _drop_if_same_shape,
    "Gather": _gather,
    "Greater": _greater,
    "GreaterOrEqual": _greater_or_equal,
    "Identity": lambda op, y: y.first_input,
    "Less": _greater,
    "Mul": _identity_element(1, commutes=True),
    "Pad": _pad,
    "Pow": _identity_element(1, commutes=False),
    "Slice": _slice,
    "Sub": _identity_element(0, commutes=False),
    "Tile": _drop_if_same_shape,
    "Transpose": _transpose,
}
