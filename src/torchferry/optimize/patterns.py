"""Questions about what made a value, for passes that look for a pattern."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.graph.operators import attribute_values

#: Common operators that compute each element of their result from the same element of their broadcast inputs.
ELEMENTWISE = frozenset(
    """Abs Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Mish Mul Neg Pow Relu Sigmoid Softplus
    Sqrt Sub Tanh""".split()  # noqa: SIM905
)


def is_private(value: Value) -> bool:
    """Whether one node alone reads its elements."""
    return sum(use.node.op_type != "Shape" for use in value.uses()) == 1 and not value.is_graph_output()


def made_by(value: Value | None, *op_types: str) -> Any:
    """The node, if it is one of these."""
    node = value.producer() if value else None
    return node if node and node.op_type in op_types else None


def number(value: Value | None) -> float | None:
    array = constant_value(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def nodes_of(model: ir.Model, *op_types: str) -> list[Any]:
    return [node for node in model.graph.all_nodes() if node.op_type in op_types]


def rebuilt(op: Builder, node: ir.Node, *inputs: Any) -> Any:
    """Writes the node once more, with these in place of its first inputs. It returns what `Builder.call` does."""
    other_inputs = node.inputs[len(inputs) :]
    results = op.call(node.op_type, *inputs, *other_inputs, outputs=len(node.outputs), **attribute_values(node))
    for result, original in zip(results if len(node.outputs) > 1 else [results], node.outputs):
        result.type = original.type
        result.shape = original.shape
    return results


def copy_with(node: ir.Node, inputs: Sequence[Any], shapes: Sequence[Any], **attrs: Any) -> Sequence[Value]:
    """Writes the node once more, with other inputs and these changed attributes. `shapes` are those of its results."""
    copy = Builder(node).like_anchor(node.op_type, inputs, attribute_values(node) | attrs, len(node.outputs))
    copy.domain = node.domain
    node.prepend(copy)
    for result, original, shape in zip(copy.outputs, node.outputs, shapes, strict=True):
        result.type = original.type
        result.shape = shape
    return copy.outputs


def are_same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two runs of sizes are known to be equal. Two sizes without a name are not."""
    return list(first) == list(second) and ir.SymbolicDim(None) not in first
