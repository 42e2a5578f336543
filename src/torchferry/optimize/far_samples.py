"""Bounds the grid of a GridSample, unless the graph shows that it is bounded already.

Grids hold huge coordinates where optical flow is unknown, or where a point is projected from a depth near zero. Their
pixel indices overflow in ONNX Runtime, which then reads zeros for the border, or the border for zeros:

    grid_sample(image, 1e10, padding_mode="border")    the last pixel in PyTorch, and 0 in ONNX Runtime

Such a coordinate is moved to a near one at which PyTorch reads the same.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.optimize import dataflow
from torchferry.optimize.patterns import nodes_of

#: The picture spans -1 to 1. From here on, even the four taps of a bicubic sample miss a picture of two pixels.
_OUTSIDE = 8.0
#: Up to here, the indices into a picture of 4096 pixels fit 32 bits. Beyond, a reflected position is rounding noise,
#: which PyTorch soon clamps to the first pixel.
_FAR = 2.0**20


def bound_grids(model: ir.Model) -> None:
    samplers = nodes_of(model, "GridSample")
    if not samplers:
        return
    control_flow = dataflow.ControlFlow(model)
    for node in samplers:
        grid = node.inputs[1]
        if all(map(_adds_no_far_values, dataflow.upstream([grid], _carriers, control_flow))):
            continue
        op = Builder(node)
        if node.attributes.get_string("padding_mode") == "reflection":
            bounded = op.Where(op.Greater(op.Abs(grid), _FAR), -1.0, grid)
        else:
            bounded = op.Clip(grid, -_OUTSIDE, _OUTSIDE)
        node.replace_input_with(1, bounded)


def _carriers(node: ir.Node) -> Sequence[Value | None]:
    return node.inputs if node.op_type in dataflow.MOVES else []


def _adds_no_far_values(value: Value) -> bool:
    """Whether the value is bounded, or holds only elements of other float values."""
    node = value.producer()
    if node is None:
        return _is_near_constant(value)
    if node.op_type == "Clip":
        return len(node.inputs) == 3 and all(map(_is_near_constant, node.inputs[1:]))
    if node.op_type == "Cast":
        return dataflow.is_float(node.inputs[0])
    return node.op_type in dataflow.MOVES or node.op_type in ("Cos", "Sigmoid", "Sin", "Tanh")


def _is_near_constant(value: Value | None) -> bool:
    array = constant_value(value)
    return array is not None and bool((np.abs(array) <= _FAR).all())
