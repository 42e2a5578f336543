"""What the passes on linear layers ask about one. On more than two axes, `nn.Linear` is `Add(MatMul(x, W), b)`."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph import tied_weights
from torchferry.graph.builder import Value
from torchferry.optimize.convolutions import is_fixed, only_reader


class Linear(NamedTuple):
    """A product with a constant float32 matrix, and the Add of a bias if that is its only reader."""

    product: Any
    addition: Any
    x: Any
    weight: Any
    bias: Any

    @property
    def result(self) -> Any:
        return (self.addition or self.product).outputs[0]

    @property
    def width(self) -> int:
        """The number of columns of the result."""
        return int(self.weight.shape[1])


def as_linear(product: Any) -> Linear | None:
    if not is_standard(product, "MatMul"):
        return None
    x, weight = product.inputs
    if not is_fixed(weight) or weight.dtype != ir.DataType.FLOAT or weight.const_value.shape.rank() != 2:
        return None
    if x.shape is None or len(x.shape) < 2 or weight.const_value.size == 0:
        return None
    addition = only_reader(product.outputs[0])
    if is_standard(addition, "Add"):
        bias = other_input(addition, product.outputs[0])
        if is_fixed(bias) and bias.const_value.shape == weight.const_value.shape[1:]:
            return Linear(product, addition, x, weight, bias)
    return Linear(product, None, x, weight, None)


def shared_weights(graph: ir.Graph) -> set[Value]:
    """The weights that a file stores once for several layers. A pass that changed one would make the file larger."""
    tied = {weight for tie in tied_weights.find(graph) for weight in (tie.copy, tie.original)}
    return tied | {weight for weight in graph.initializers.values() if len(weight.uses()) > 1}


def is_standard(node: Any, *op_types: str) -> bool:
    """Whether the node is one of these ONNX operators, and not a custom one of the same name."""
    return node is not None and node.op_type in op_types and not node.domain


def other_input(node: ir.Node, known: Value) -> Any:
    """The second operand of a node with two."""
    return node.inputs[1] if node.inputs[0] is known else node.inputs[0]
