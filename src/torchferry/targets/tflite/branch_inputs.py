"""Keeps LiteRT from checking the shapes in a branch that does not run, where they depend on a model's state.

    y = x if self.previous is None else x - self.previous

In the first call the state is empty, and `x - previous` would be an error. It does not run. But before an If runs,
LiteRT prepares both branches with the shapes at hand, up to the first result whose shape depends on values. So each
branch reads the state through a Reshape to its own shape, and gets that shape from outside, as a value.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from torchferry.graph.builder import Value, shape_of
from torchferry.lower import OpsetTarget
from torchferry.targets.translation import EngineBuilder, T


def defer_shape_checks(model: ir.Model, state_inputs: Collection[str], target: OpsetTarget) -> None:
    """Rewrites a translated model in place."""
    from_state = {x for x in model.graph.inputs if x.name in state_inputs}
    if from_state:
        _defer_in(model.graph, from_state, target)


def _defer_in(graph: ir.Graph, from_state: set[Value], target: OpsetTarget) -> None:
    """Adds to `from_state` each value of the graph that is computed from one in it."""
    for node in list(graph):
        subgraphs = [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
        readers = [node, *(inner for subgraph in subgraphs for inner in subgraph.all_nodes())]
        if from_state.isdisjoint(x for reader in readers for x in reader.inputs):
            continue
        if node.op_type == "If":
            for branch in subgraphs:
                _read_through_reshapes(node, branch, from_state, target)
                _defer_in(branch, from_state, target)
        from_state.update(node.outputs)


def _read_through_reshapes(if_node: ir.Node, branch: ir.Graph, from_state: set[Value], target: OpsetTarget) -> None:
    copies: dict[Value, Value] = {}
    for node in list(branch.all_nodes()):
        for index, x in enumerate(node.inputs):
            if x not in from_state or node.op_type in ("Shape", "Identity"):
                continue
            sizes = shape_of(x)
            if sizes is None or all(isinstance(size, int) for size in sizes):
                continue
            if x not in copies:
                shape = EngineBuilder(if_node, target).Shape(x, dtype=T.INT32, shape=[len(sizes)])
                copies[x] = EngineBuilder(branch[0], target).Reshape(x, shape)
            node.replace_input_with(index, copies[x])
    from_state.update(copies.values())
