"""Takes two quick steps for a Transpose that exchanges the channels with the last of two further axes.

MobileViT and HaloNet turn `[batch, channels, patches, pixels]` into `[batch, pixels, patches, channels]`, and back.
ONNX Runtime does that one element at a time. It is quick at transposing a matrix, and at moving whole rows:

    (batch, channels, patches * pixels)  ->  (batch, patches, pixels, channels)  ->  (batch, pixels, patches, channels)

The Reshape between the two steps keeps the runtime from joining them again.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, shape_of
from torchferry.graph.operators import attribute_values
from torchferry.optimize.patterns import nodes_of

#: Shorter rows are moved no quicker than single elements.
_SHORTEST_ROW = 16


def reverse_axes_in_steps(model: ir.Model) -> None:
    for transpose in nodes_of(model, "Transpose"):
        [x] = transpose.inputs
        shape = shape_of(x)
        if transpose.domain or attribute_values(transpose).get("perm") != [0, 3, 2, 1] or shape is None:
            continue
        if any(reader.op_type == "Transpose" for reader in transpose.outputs[0].consumers()):
            continue  # The runtime joins the two, which may leave a quick one.
        op = Builder(transpose)
        batch, first, middle, last = (op.size(x, axis) for axis in range(4))
        if _is_long(shape[1]):
            rows = _transposed(op, x, [batch, first, op.Mul(middle, last)], [batch, middle, last, first])
            editing.replace(transpose, [op.Transpose(rows, perm=[0, 2, 1, 3])])
        elif _is_long(shape[3]):
            rows = op.Transpose(x, perm=[0, 2, 1, 3])
            result = _transposed(op, rows, [batch, op.Mul(middle, first), last], [batch, last, middle, first])
            editing.replace(transpose, [result])


def _is_long(size: Any) -> bool:
    return isinstance(size, int) and size >= _SHORTEST_ROW


def _transposed(op: Builder, x: Value, matrix_sizes: list[Value], new_sizes: list[Value]) -> Value:
    matrices = op.Reshape(x, op.shape(*matrix_sizes), allowzero=1)
    return op.Reshape(op.Transpose(matrices, perm=[0, 2, 1]), op.shape(*new_sizes), allowzero=1)
