"""Leaves it to an arithmetic node to broadcast, where the model expands an operand first.

    x / norm.expand_as(x)    becomes    x / norm

That is how `F.normalize` is written. The Expand would write a whole tensor, and the Div would read it back. An Expand
that is transposed moves behind the Transpose, which then has fewer elements to move.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, shape_of
from torchferry.optimize.convolutions import is_fixed, only_reader
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import are_same_sizes, nodes_of


def broadcast_late(model: ir.Model) -> None:
    for expand in nodes_of(model, "Expand"):
        if not expand.domain and is_standard(only_reader(expand.outputs[0]), "Transpose"):
            _transpose_first(expand)
    for node in nodes_of(model, "Add", "Sub", "Mul", "Div"):
        for index, operand in enumerate(node.inputs):
            expand = operand.producer()
            if is_standard(expand, "Expand") and _is_broadcast_anyway(node, expand.inputs[0], node.inputs[1 - index]):
                node.replace_input_with(index, expand.inputs[0])


def _transpose_first(expand: Any) -> None:
    x, shape = expand.inputs
    transpose = only_reader(expand.outputs[0])
    perm = list(transpose.attributes.get_ints("perm") or ())
    if not is_fixed(shape) or not perm or len(perm) != shape.const_value.size or len(perm) != len(x.shape or ()):
        return
    op = Builder(transpose)
    editing.replace(transpose, [op.Expand(op.Transpose(x, perm=perm), shape.const_value.numpy()[perm])])


def _is_broadcast_anyway(node: Any, small: Any, other: Any) -> bool:
    """Whether one of the two operands has each size of the node's result."""
    if node.domain or any(shape_of(value) is None for value in (node.outputs[0], small, other)):
        return False
    shape = node.outputs[0].shape
    for axis in range(-len(shape), 0):
        sizes = [x.shape[axis] for x in (small, other) if len(x.shape) >= -axis]
        if not any(are_same_sizes([size], [shape[axis]]) for size in sizes):
            return False
    return True
