"""Writes an If inside an If as plain ones, since the builder of TensorRT-RTX fails on any nested If.

Each path gets an If of its own, which gives its result as a vector, or an empty one if that path is not taken:

    y = If(c, then: {A; If(d, then: B, else: C); D}, else: E)

becomes

    y1 = If(c and d, then: {A; B; D; flatten}, else: [])
    y2 = If(c and not d, then: {A; C; D; flatten}, else: [])
    y3 = If(not c, then: {E; flatten}, else: [])
    y = Reshape(Concat(y1, y2, y3), the shape that y has at these sizes of the inputs)

No node runs that did not run before, except those that compute `d`. So that must be arithmetic on sizes which cannot
fail, and other nested Ifs are left to the builder. The copies of A and D share their weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Value, constant, constant_value, is_size, shape_of
from torchferry.lower import OpsetTarget
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.target import Restriction
from torchferry.targets.tensorrt import rewiring
from torchferry.targets.tensorrt.size_formulas import SizeFormulas

_SIDES = ("then_branch", "else_branch")
#: Ifs in a row inside one side double the paths each. An If with more than this many inside is left as it is.
_MOST_INNER_IFS = 6

NESTED = Restriction(
    ["If"],
    "its sides may hold no further If",
    lambda node: any(inner.op_type == "If" for side in _SIDES for inner in node.attrs[side]),
    is_certain=False,
)


def unnest(model: ir.Model, formulas: SizeFormulas, target: OpsetTarget) -> None:
    """Rewrites the Ifs of a lowered model's main graph."""
    for node in list(model.graph):
        if node.op_type != "If" or not 0 < _count_inner_ifs(node) <= _MOST_INNER_IFS:
            continue
        if any(y.dtype is None or y.shape is None for y in node.outputs):
            continue
        shapes = [[formulas.of(size) for size in shape_of(y) or ()] for y in node.outputs]
        if any(size is None for shape in shapes for size in shape):
            continue

        op = LoweringBuilder(node, target)
        vectors_by_path = [_run_if(op, condition, path) for condition, path in _paths(op)]
        results = []
        for vectors, shape in zip(zip(*vectors_by_path), shapes):
            sizes = [formulas.compute(op, size) for size in shape]
            results.append(op.Reshape(op.Concat(*vectors, axis=0), op.shape(*sizes), allowzero=1))
        editing.replace(node, results)
    editing.clean_up(model)


def _count_inner_ifs(node: ir.Node) -> int:
    return sum(inner.op_type == "If" for name in _SIDES for inner in node.attributes[name].as_graph().all_nodes())


def _paths(op: LoweringBuilder) -> Iterator[tuple[Value, ir.Graph]]:
    """Takes the sides from the builder's If, and yields each path through them, with its condition."""
    node = op.anchor
    sides = [node.attributes.pop(name).as_graph() for name in _SIDES]
    pending = list(zip(_both_outcomes(op, node), sides))
    while pending:
        condition, path = pending.pop()
        inner = next((each for each in path if each.op_type == "If"), None)
        if inner is None or not all(map(_cannot_fail, _nodes_behind(inner.inputs[0], path))):
            yield condition, path
            continue
        for each in _nodes_behind(inner.inputs[0], path):
            path.remove(each)
            node.prepend(each)
        for name, outcome in zip(_SIDES, _both_outcomes(op, inner)):
            pending.append((op.And(condition, outcome), _with_side_inlined(path, list(path).index(inner), name)))
        _detach(path)


def _both_outcomes(op: LoweringBuilder, conditional: ir.Node) -> list[Value]:
    test = op.Reshape(conditional.inputs[0], [1])
    return [test, op.Not(test)]


def _run_if(op: LoweringBuilder, condition: Value, path: ir.Graph) -> Sequence[Value]:
    """Writes an If that gives the path's outputs as vectors, which are empty if the condition is false."""
    node = op.anchor
    path.meta.clear()  # What `branches.compare_sides` noted is about the If that is gone.
    skipped = ir.Graph([], [], nodes=[], name="skipped")
    for index, y in enumerate(node.outputs):
        assert y.dtype is not None
        rewiring.flatten_output(path, index, node, op.target)
        empty = op.like_anchor("Identity", [constant(np.zeros(0, y.dtype.numpy()))])
        empty.outputs[0].type = y.type
        empty.outputs[0].shape = ir.Shape([0])
        skipped.append(empty)
        skipped.outputs.extend(empty.outputs)

    conditional = op.like_anchor(
        "If", [op.Squeeze(condition, [0])], dict(zip(_SIDES, (path, skipped))), len(node.outputs)
    )
    node.prepend(conditional)
    for vector, y in zip(conditional.outputs, node.outputs):
        vector.type = y.type
        vector.shape = ir.Shape([None])
    return conditional.outputs


def _nodes_behind(value: Value | None, side: ir.Graph) -> list[ir.Node]:
    """Returns the nodes of the side from which the value is computed, in their order."""
    needed = {value}
    nodes = []
    for node in reversed(side):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _cannot_fail(node: ir.Node) -> bool:
    """Whether it computes on sizes, with only constants as divisors and indices."""
    if node.op_type in ("Div", "Mod", "Gather"):
        operand = constant_value(node.inputs[1])
        if operand is None or (node.op_type != "Gather" and not operand.all()):
            return False
    return is_size(node.outputs[0])


def _with_side_inlined(side: ir.Graph, position: int, name: str) -> ir.Graph:
    """Returns a copy of the side, in which the If at this position is replaced by one of its own sides."""
    copy = side.clone(allow_outer_scope_values=True)
    inner = copy[position]
    taken = inner.attributes[name].as_graph()
    results = list(taken.outputs)
    taken.outputs.clear()
    taken.initializers.clear()
    for node in list(taken):
        taken.remove(node)
        inner.prepend(node)
    for attribute in inner.attributes.values():
        _detach(attribute.as_graph())
    editing.replace(inner, results, keep_types=False)
    return copy


def _detach(graph: ir.Graph) -> None:
    """A graph that is dropped must not count as a user of the values around it."""
    for node in graph.all_nodes():
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
