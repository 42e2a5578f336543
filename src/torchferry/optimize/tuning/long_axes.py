"""Arranges a softmax or a norm along the tokens so that it gets one of ONNX Runtime's fast kernels.

Attention across channels, as in CoaT and XCiT, normalizes along an axis that is not the last one in memory.

- Softmax works only on the last axis, and transposes back and forth by itself for any other. Where the model goes on to
  bring that axis to the end, the Transpose comes first.
- The runtime moves a Transpose behind a ReduceL2, and then has only a general loop for the axis. ReduceSum has a
  vectorized one for any axis.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, constant_value
from torchferry.graph.operators import attribute_values
from torchferry.optimize.convolutions import only_reader
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import nodes_of


def reduce_along_fast_axes(model: ir.Model) -> None:
    for node in nodes_of(model, "Softmax", "ReduceL2"):
        if is_standard(node, "Softmax"):
            _transpose_first(node)
        elif not node.domain and node.outputs[0].dtype == ir.DataType.FLOAT and _reads_transposed_axis(node):
            op = Builder(node)
            x, axes = node.inputs
            editing.replace(node, [op.Sqrt(op.ReduceSum(op.Mul(x, x), axes, **attribute_values(node)))])


def _transpose_first(softmax: Any) -> None:
    transpose = only_reader(softmax.outputs[0])
    if not is_standard(transpose, "Transpose") or "perm" not in transpose.attributes:
        return
    perm = list(transpose.attributes.get_ints("perm"))
    axis = softmax.attributes.get_int("axis", -1) % len(perm)
    if axis == perm[-1] and axis != len(perm) - 1:
        op = Builder(transpose)
        editing.replace(transpose, [op.Softmax(op.Transpose(softmax.inputs[0], perm=perm), axis=-1)])


def _reads_transposed_axis(norm: Any) -> bool:
    """Whether the norm is along one axis, which was not the last in front of a Transpose."""
    transpose = norm.inputs[0].producer()
    if not is_standard(transpose, "Transpose") or "perm" not in transpose.attributes or len(norm.inputs) != 2:
        return False
    axes = constant_value(norm.inputs[1])
    perm = transpose.attributes.get_ints("perm")
    return axes is not None and axes.size == 1 and perm[axes.item()] != len(perm) - 1
