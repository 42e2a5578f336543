"""Tells whether the graph of one side of a branch is right on the other side too, so that no If is needed.

Many branches only skip work that would change nothing:

    if h % 8 != 0:
        x = pad(x, -h % 8)
    return conv(x)

The *general* side is `conv(pad(x, -h % 8))`, and the *special* side is `conv(x)`. At the special side's sizes the pad
amount is 0, so the general graph computes the same there. We say that it *covers* the special graph in that region.

`covers` walks up both graphs together from their outputs. On each side it skips the nodes that change nothing in the
region, such as that Pad. The nodes that it then arrives at must match, and so must their operands in turn.

Invariant: matched values have the same dtype, and the same elements in the same order, at every point of the region.
Being close is not enough, as what follows may magnify a difference. The check is conservative: graphs that are equal
for a reason that it does not know get an If, which is larger but still right.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.capture.ir.values import (
    CONSTANT,
    INPUT,
    RANDOM,
    RESHAPES,
    SIZES,
    Node,
    Value,
    resolved,
    subgraph_results,
    topological_order,
)
from torchferry.capture.paths.region import Region
from torchferry.capture.trace import Resolver
from torchferry.graph import operators
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym

_MAX_SETTING_SIZE = 16  # elements; pads, steps and scales are this small, and weights are not worth a look


def covers(
    general: Sequence[Value],
    special: Sequence[Value],
    region: Region,
    resolve_general: Resolver = resolved,
    resolve_special: Resolver = resolved,
) -> bool:
    """Whether each value of `general` equals its counterpart in `special` throughout the region.

    The resolvers say what placeholders stand for on each side. If they differ, even a value that both graphs share has
    to be compared with itself, since a placeholder among its operands may stand for two different things.
    """
    same_resolver = resolve_general is resolve_special
    pending = list(zip(general, special))
    seen = set()
    while pending:
        x, y = pending.pop()
        if (x is y and same_resolver) or (x, y) in seen:
            continue
        seen.add((x, y))
        if x.dtype != y.dtype or not region.all_equal(x.dims, y.dims):
            return False

        x = _skip_no_ops(x, region, resolve_general)
        y = _skip_no_ops(y, region, resolve_special)
        if x is y and (same_resolver or not x.node.inputs):
            continue
        if not region.all_hold(x.node.shape_constraints):  # the general graph would fail at some of the special sizes
            return False

        if x.content is not None and y.content is not None and SIZES in (x.node.op, y.node.op):
            if not region.all_equal(x.as_list() or [], y.as_list() or []):
                return False
        elif _is_same_operation(x, y, region):
            pending += _operand_pairs(x, y)
        elif not _is_precomputed(x, y, region, resolve_general, resolve_special):
            return False
    return True


def _is_same_operation(x: Value, y: Value, region: Region) -> bool:
    """Whether two values would be equal if their operands were."""
    if (x.node.op, x.node.domain) != (y.node.op, y.node.domain):
        return False
    if not x.node.inputs or subgraph_results(x.node) or x.node.op == RANDOM:
        return False  # the operands of these do not determine their results
    return (
        x.node.outputs.index(x) == y.node.outputs.index(y)
        and _given_inputs(x.node) == _given_inputs(y.node)
        and operators.hashable_attributes(x.node.attrs) == operators.hashable_attributes(y.node.attrs)
        and region.all_equal(x.dims, y.dims)
    )


def _given_inputs(node: Node) -> list[bool]:
    """For each input of the node, whether it is given. An optional one may be left out."""
    return [operand is not None for operand in node.inputs]


def _operand_pairs(x: Value, y: Value) -> list[tuple[Value, Value]]:
    if x.node.op in ("Expand", "Tile"):  # their second operand shows in the sizes of the result, which are equal
        return [(x.first_input, y.first_input)]
    return [(left, right) for left, right in zip(x.node.inputs, y.node.inputs) if left and right]


# Nodes that change nothing in the region.


def _skip_no_ops(value: Value, region: Region, resolve: Resolver) -> Value:
    """The earliest value that has the same elements in the same order. Its shape may differ."""
    while True:
        value = resolve(value)
        source = _unchanged_source(value, region)
        if source is None:
            return value
        value = source


def _unchanged_source(value: Value, region: Region) -> Value | None:
    """The operand whose elements the value's node passes on unchanged throughout the region, if there is one."""
    node = value.node
    if node.domain or not node.inputs or subgraph_results(node):
        return None
    if node.op in RESHAPES or node.op == "Identity":
        is_no_op = region.all_hold(node.shape_constraints)
    else:
        is_no_op = region.all_equal(value.dims, value.first_input.dims) and _is_no_op_at_same_shape(node, region)
    return value.first_input if is_no_op else None


def _is_no_op_at_same_shape(node: Node, region: Region) -> bool:
    """Whether a node whose result has the shape of its first operand also has that operand's elements."""
    second = _second_input(node)
    match node.op:
        case "Expand" | "Tile" | "Concat":
            return True
        case "Slice":
            has_steps = len(node.inputs) > 4
            return not has_steps or _is_filled_with(node.inputs[4], 1, region)
        case "Resize":
            has_sizes = len(node.inputs) > 3  # and otherwise it has scales
            return has_sizes or _is_filled_with(node.inputs[2], 1, region)
        case "Pad" | "Add" | "Sub":
            return _is_filled_with(second, 0, region)
        case "Mul" | "Div":
            return _is_filled_with(second, 1, region)
        case "Gather":
            return second is not None and _is_arange(second, region)
    return False


def _second_input(node: Node) -> Value | None:
    return node.inputs[1] if len(node.inputs) > 1 else None


def _is_filled_with(value: Value | None, number: Sym, region: Region) -> bool:
    """Whether the value is a small constant or tensor of sizes, all of whose elements equal `number`."""
    while value is not None and value.node.op == "Cast":
        value = value.first_input
    if value is None or value.content is None or not 0 < value.content.size <= _MAX_SETTING_SIZE:
        return False
    return all(region.equal(element, number) for element in value.as_list() or [])


def _is_arange(indices: Value, region: Region) -> bool:
    """Whether the indices are 0, 1, 2 and so on, as those of a nearest-neighbor resize to the same size are."""
    last_index = sym.sub(sym.product(indices.dims), 1)
    while indices.node.op != "Range":
        match indices.node.op:
            case "Cast":
                keeps_indices = True
            case "Mul":
                keeps_indices = _is_filled_with(_second_input(indices.node), 1, region)
            case "Min":
                keeps_indices = _is_filled_with(_second_input(indices.node), last_index, region)
            case _:
                keeps_indices = False
        if not keeps_indices:
            return False
        indices = indices.first_input
    start, _, step = indices.node.inputs
    return _is_filled_with(start, 0, region) and _is_filled_with(step, 1, region)


# A cached constant on one side, and its computation on the other.


def _is_precomputed(x: Value, y: Value, region: Region, resolve_x: Resolver, resolve_y: Resolver) -> bool:
    """Whether one value is a constant, and the other computes the same numbers from constants and sizes.

    An example is a position embedding that is stored for one size and interpolated for all others.
    """
    if (x.node.op == CONSTANT) == (y.node.op == CONSTANT):
        return False
    x_array = _evaluate(x, region, resolve_x)
    y_array = _evaluate(y, region, resolve_y)
    if x_array is None or y_array is None:
        return False
    return x_array.dtype == y_array.dtype and x_array.tobytes() == y_array.tobytes()


def _evaluate(value: Value, region: Region, resolve: Resolver) -> np.ndarray | None:
    """Computes a value that depends only on constants, and on sizes that are constant in the region. Else None."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    nodes = topological_order([value], resolve)
    if not all(map(_can_evaluate, nodes)):
        return None
    arrays: dict[Value, np.ndarray] = {}
    for node in nodes:
        if node.outputs[0].content is not None:
            array = _content_in_region(node.outputs[0], region)
            if array is None:
                return None
            arrays[node.outputs[0]] = array
        else:
            feeds = {f"in{index}": arrays[resolve(operand)] for index, operand in enumerate(node.inputs) if operand}
            proto = operators.node_proto(node.op, _given_inputs(node), node.attrs, len(node.outputs))
            results: Any = ReferenceEvaluator(proto, opsets={"": operators.CANONICAL_OPSET}).run(None, feeds)
            arrays.update(zip(node.outputs, results))
    return np.asarray(arrays[resolve(value)])


def _can_evaluate(node: Node) -> bool:
    if node.domain or node.op in (INPUT, RANDOM, "If", "Loop"):
        return False
    return bool(node.inputs) or node.outputs[0].content is not None


def _content_in_region(value: Value, region: Region) -> np.ndarray | None:
    """The numbers of a constant or of a tensor of sizes. None if one of the sizes varies within the region."""
    assert value.content is not None
    if value.node.op != SIZES:
        return value.content
    numbers = [region.constant(size) if isinstance(size, Expr) else size for size in value.as_list() or []]
    if None in numbers:
        return None
    return np.array(numbers, value.dtype.numpy()).reshape(value.content.shape)
