"""Keeps the batch and the heads as two axes, where a model merges them only because `torch.bmm` takes three.

    Reshape(MatMul(Reshape(q), Transpose(Reshape(k))), [batch, heads, ...])    becomes    MatMul(q, Transpose(k))

That saves the Reshapes and the arithmetic for their sizes. The Transpose of the keys then stands next to the one that
split them into heads, and the runtime makes one of the two.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Value, shape_of
from torchferry.graph.operators import attribute_values
from torchferry.optimize.convolutions import is_fixed, only_reader
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import are_same_sizes, copy_with, nodes_of

#: The operators that treat each matrix of a batch by itself, with the attributes that they need for it.
_ON_MATRICES: dict[str, list[dict[str, Any]]] = {
    "MatMul": [{}],
    "Mul": [{}],
    "Div": [{}],
    "Softmax": [{"axis": -1}, {"axis": 2}],
    "Transpose": [{"perm": [0, 2, 1]}],
}
_ON_FOUR_AXES: dict[str, dict[str, Any]] = {"Softmax": {"axis": -1}, "Transpose": {"perm": [0, 1, 3, 2]}}
#: Attention has no more of them in a row.
_MOST_STEPS = 8


def keep_heads_apart(model: ir.Model) -> None:
    for reshape in nodes_of(model, "Reshape"):
        merged = reshape.inputs[0]
        [y] = reshape.outputs
        if reshape.graph is None or reshape.domain or not is_standard(merged.producer(), "MatMul"):
            continue
        if _is_merged(merged, y) and _comes_from_heads(merged, y, _MOST_STEPS):
            editing.replace(reshape, [_with_heads(merged, y)])


def _is_merged(merged: Any, apart: Any) -> bool:
    """Whether two tensors, of which one is the other reshaped, have three and four axes, and the same matrices."""
    if len(shape_of(merged) or ()) != 3 or len(shape_of(apart) or ()) != 4:
        return False
    return are_same_sizes(merged.shape[1:], apart.shape[2:])


def _is_factor(value: Any) -> bool:
    return is_fixed(value) and len(value.const_value.shape) == 0


def _comes_from_heads(x: Any, like: Any, steps: int) -> bool:
    """Whether `x` is computed, matrix by matrix, from tensors that had the batch and the heads of `like`."""
    node = x.producer()
    if is_standard(node, "Reshape"):
        source = node.inputs[0]
        return _is_merged(x, source) and are_same_sizes(source.shape[:2], like.shape[:2])
    if not steps or not is_standard(node, *_ON_MATRICES) or not only_reader(x) or len(shape_of(x) or ()) != 3:
        return False
    if attribute_values(node) not in _ON_MATRICES[node.op_type]:
        return False
    return all(_is_factor(value) or _comes_from_heads(value, like, steps - 1) for value in node.inputs)


def _with_heads(x: Any, like: Any) -> Value:
    if _is_factor(x):
        return x
    node = x.producer()
    if node.op_type == "Reshape":
        return node.inputs[0]
    inputs = [_with_heads(value, like) for value in node.inputs]
    shape = ir.Shape([*like.shape[:2], *x.shape[1:]])
    return copy_with(node, inputs, [shape], **_ON_FOUR_AXES.get(node.op_type, {}))[0]
