"""Applies a squeeze-and-excite gate to the weights of the 1x1 convolution behind it, and not to the feature map.

    Conv(x * gate, W)    is    MatMul(W * gate, x),    with a matrix for each image, and the pixels of x as columns

Early in a network the weights are far fewer than the features. The product `x * gate` is a pass over all of those, and
ONNX Runtime needs another to bring it back into its blocked layout, in which it cannot broadcast.
"""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value, may_be_empty
from torchferry.graph.operators import given_inputs
from torchferry.optimize import convolutions
from torchferry.optimize.patterns import nodes_of
from torchferry.optimize.tuning.size_expressions import SizeExpressions

#: With fewer pixels for each channel of the result, scaling and packing the weights at each call takes the gain.
_FEWEST_PIXELS_PER_CHANNEL = 16
#: The bias and a residual become passes over the result, so that must be this many times narrower than the input.
_LEAST_NARROWING = 2


def gate_weights(model: ir.Model) -> None:
    sizes = SizeExpressions(model.graph)
    for product in nodes_of(model, "Mul"):
        conv = convolutions.only_reader(product.outputs[0])
        if not convolutions.is_plain_conv(conv) or not convolutions.is_pointwise(conv):
            continue
        x, gate = sorted(product.inputs, key=convolutions.is_one_pixel)
        out_channels, in_channels = conv.inputs[1].shape[:2]
        if not _is_gate_of(gate, x) or x.shape[1] != in_channels or in_channels < _LEAST_NARROWING * out_channels:
            continue
        if may_be_empty(x.shape[0]):
            continue  # ONNX Runtime puts -1 for a computed size of a Reshape, and cannot infer it without an image.
        pixels = sizes.pixels_in_example(x)
        if pixels is not None and pixels >= _FEWEST_PIXELS_PER_CHANNEL * out_channels:
            editing.replace(conv, [_as_matrix_product(conv, x, gate)])


def _is_gate_of(gate: Any, x: Any) -> bool:
    """Whether it has one number for each image and channel. Constants are not gates."""
    if not convolutions.is_one_pixel(gate) or x.shape is None or len(gate.shape) != len(x.shape):
        return False
    return gate.shape[:2] == x.shape[:2] and gate.const_value is None


def _as_matrix_product(conv: Any, x: Any, gate: Value) -> Value:
    op = Builder(conv)
    _, weight, *biases = given_inputs(conv)
    out_channels, in_channels = conv.inputs[1].shape[:2]
    matrix = convolutions.in_place_of(weight, convolutions.weights_of(conv).reshape(out_channels, in_channels))
    gated_matrices = op.Mul(op.Reshape(gate, [-1, 1, in_channels]), matrix)
    frame = [op.size(x, axis) for axis in range(2, len(x.shape))]
    columns = op.Reshape(x, op.shape(0, in_channels, functools.reduce(op.Mul, frame)))
    result = op.MatMul(gated_matrices, columns)
    for bias in biases:
        column: Any = constant_value(bias)
        result = op.Add(result, convolutions.in_place_of(bias, column.reshape(-1, 1)))
    return op.Reshape(result, op.shape(0, out_channels, *frame))
