"""Makes room for new nodes behind a value. Builders write in front of a node, so an Identity is put there first.

op = behind(y, target)
editing.replace(op.anchor, [op.Neg(y)])      # all that read y now read -y
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value
from torchferry.lower import OpsetTarget
from torchferry.lower.builder import LoweringBuilder


def behind(value: Value, target: OpsetTarget) -> LoweringBuilder:
    """Returns a builder at a new Identity, whose result has taken over the name and the uses of a node's result."""
    producer = value.producer()
    assert producer is not None
    identity = _identity_like(producer, None, value)
    value.replace_all_uses_with(identity.outputs[0], replace_graph_outputs=True)
    identity.replace_input_with(0, value)
    producer.append(identity)
    _move_name(value, identity.outputs[0])
    return LoweringBuilder(identity, target)


def at_output(graph: ir.Graph, index: int, origin: ir.Node, target: OpsetTarget) -> LoweringBuilder:
    """The same for one output of a graph. The value's other uses stay. New nodes get the source line of `origin`."""
    value = graph.outputs[index]
    identity = _identity_like(origin, value, value)
    graph.append(identity)
    graph.outputs[index] = identity.outputs[0]
    if value.producer() is not None:
        _move_name(value, identity.outputs[0])
    return LoweringBuilder(identity, target)


def flatten_output(graph: ir.Graph, index: int, origin: ir.Node, target: OpsetTarget) -> None:
    op = at_output(graph, index, origin, target)
    op.anchor.outputs[0].shape = ir.Shape([None])
    editing.replace(op.anchor, [op.Reshape(op.anchor.inputs[0], [-1])])


def _identity_like(origin: ir.Node, operand: Value | None, like: Value) -> ir.Node:
    identity = Builder(origin).like_anchor("Identity", [operand])
    identity.outputs[0].type = like.type
    identity.outputs[0].shape = like.shape
    return identity


def _move_name(old: Value, new: Value) -> None:
    new.name = old.name
    old.name = f"{old.name}_inner"
