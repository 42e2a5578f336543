"""Takes a constant factor off the feature maps, on which it costs a whole pass through memory.

Normalizer-free networks scale the input of each block, and the result of each squeeze-and-excite gate:

    Conv(x * 0.98, W)    is    Conv(x, W * 0.98)
    (x * gate) * 2       is    x * (gate * 2),    where the gate has one number for each channel

A factor for each channel is left alone. In the weights it would spread each filter's magnitudes, which costs int8 its
precision.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value
from torchferry.optimize import convolutions
from torchferry.optimize.patterns import made_by, nodes_of, number

#: A factor that is further from 1 may be there to keep numbers in range, as `x / 255` does in float16.
_LARGEST_FACTOR = 16


def fold_input_scales(model: ir.Model) -> None:
    for node in nodes_of(model, "Mul"):
        x, scale = sorted(node.inputs, key=convolutions.is_fixed)
        if not convolutions.is_fixed(scale) or x.dtype != ir.DataType.FLOAT or x.shape is None:
            continue
        factor = number(scale)
        if factor is None or scale.const_value.shape.rank() > len(x.shape):
            continue
        if not 1 / _LARGEST_FACTOR <= abs(factor) <= _LARGEST_FACTOR:
            continue
        layers = _layers_that_read(node.outputs[0])
        if layers:
            _scale_weights(layers, factor)
            editing.replace(node, [x])
        else:
            _scale_gate(node, x, scale)


def _layers_that_read(value: Value) -> list[Any] | None:
    """The convolutions that read a value, also through average poolings. None if anything else does."""
    if value.is_graph_output():
        return None
    layers = []
    for reader in value.consumers():
        if convolutions.is_plain_conv(reader):
            layers.append(reader)
        elif reader.op_type == "AveragePool":
            behind_pooling = _layers_that_read(reader.outputs[0])
            if behind_pooling is None:
                return None
            layers += behind_pooling
        elif reader.op_type != "Shape":
            return None
    return layers


def _scale_weights(layers: list[Any], factor: float) -> None:
    for layer in layers:
        scaled = convolutions.weights_of(layer) * np.float32(factor)
        layer.replace_input_with(1, convolutions.in_place_of(layer.inputs[1], scaled))


def _scale_gate(node: ir.Node, gated: Value, scale: Value) -> None:
    product = made_by(gated, "Mul")
    if not product or not convolutions.only_reader(gated):
        return
    features, gate = sorted(product.inputs, key=convolutions.is_one_pixel)
    if convolutions.is_one_pixel(gate) and not convolutions.is_one_pixel(features):
        op = Builder(node)
        editing.replace(node, [op.Mul(features, op.Mul(gate, scale))])
