"""Writes TFLite's dynamic-range int8. `quantize/weights.py` explains forms and readers.

A FullyConnected or a Conv2D that is given int8 weights and a float input rounds that input itself, at each call. An
embedding gathers its levels, and only those rows become floats. Any other reader gets its weight through a Dequantize
node, which the runtime computes once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Value, constant, constant_value
from torchferry.quantize.int8 import QuantizationParameters, set_parameters
from torchferry.quantize.quantizer import input_of, layer_key, new_node, put_before
from torchferry.quantize.weights import Form, Reader, Reading, Role, Weight, WeightWriter
from torchferry.targets.tensorflow.layout import dims

_FLOAT = ir.DataType.FLOAT
#: The input that takes a learned weight. Any other constant may be a grid or a mask, which must stay exact.
_WEIGHT_INPUTS = {
    "BatchMatMulV2": 1, "Conv2D": 1, "DepthwiseConv2D": 1, "FullyConnected": 1, "GatherV2": 0, "StridedSlice": 0,
    "TransposeConv": 1,
}  # fmt: skip


class TFLiteWeights(WeightWriter):
    """The writer for a graph of TFLite operators, in which an int8 constant carries its own scales."""

    FORMS: ClassVar = {"int8-dynamic": (Form.INT8, Form.DYNAMIC_ROWS)}

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._levels: dict[tuple[Weight, tuple[int, ...], int], Value] = {}

    def readings(self) -> Iterator[Reading]:
        for node in self.model.graph.all_nodes():
            position = _WEIGHT_INPUTS.get(node.op_type)
            if position is None:
                continue
            x = input_of(node, position)
            array = constant_value(x)
            if array is None or x.dtype != _FLOAT or array.ndim < 2 or not array.size:
                continue
            channels_first = np.moveaxis(array, _channel_axis(node), 0)
            matrix = channels_first.reshape(len(channels_first), -1)
            yield Reading(Reader(layer_key(node), position, _role(node), array.shape), matrix, str(node.name))

    def rewrite(self, node: ir.Node, reader: Reader, weight: Weight, form: Form) -> None:
        levels = self._levels_for(node, reader, weight)
        if reader.role is Role.LOOKUP:
            _gather_levels(node, levels, weight.rows().scales)
        elif reader.role is Role.PRODUCT and form.is_dynamic:
            node.replace_input_with(reader.position, levels)
            if node.op_type == "FullyConnected":
                node.attributes.add(ir.AttrInt64("asymmetric_quantize_inputs", 1))
        else:
            node.replace_input_with(reader.position, put_before(node, "Dequantize", [levels], _FLOAT))

    def _levels_for(self, node: ir.Node, reader: Reader, weight: Weight) -> Value:
        """Returns the int8 constant, which all readers of one layout share."""
        axis = _channel_axis(node)
        key = (weight, reader.shape, axis)
        if key not in self._levels:
            levels, scales = weight.rows()
            other_sizes = [size for other, size in enumerate(reader.shape) if other != axis]
            self._levels[key] = constant(np.moveaxis(levels.reshape(-1, *other_sizes), 0, axis))
            set_parameters(self._levels[key], QuantizationParameters(scales, np.zeros(len(scales), np.int8), axis))
        return self._levels[key]


def _channel_axis(node: ir.Node) -> int:
    return 3 if node.op_type == "DepthwiseConv2D" else 0


def _role(node: ir.Node) -> Role:
    """XNNPACK has no dynamic kernel for a depthwise convolution, and LiteRT's own has none for groups."""
    shapes = [dims(x) for x in node.inputs[:2] if x is not None]
    if node.op_type == "FullyConnected" or (node.op_type == "Conv2D" and shapes[0][3] == shapes[1][3]):
        return Role.PRODUCT
    gathers_from_matrix = node.op_type == "GatherV2" and len(shapes[0]) == 2
    if gathers_from_matrix and not node.attributes.get_int("batch_dims") and constant_value(node.inputs[2]) == 0:
        return Role.LOOKUP
    return Role.OTHER


def _gather_levels(node: ir.Node, levels: Value, scales: np.ndarray) -> None:
    """Replaces a lookup of floats by one of the levels and one of their scales."""
    sizes = dims(node.outputs[0])

    def gathered(table: Value, width: int) -> Value:
        assert table.dtype is not None
        gather = new_node(node, "GatherV2", [table, input_of(node, 1), input_of(node, 2)], table.dtype)
        gather.outputs[0].shape = ir.Shape([*sizes[:-1], width])
        node.prepend(gather)
        return gather.outputs[0]

    rows = put_before(node, "Cast", [gathered(levels, sizes[-1])], _FLOAT)
    editing.replace(node, [put_before(node, "Mul", [rows, gathered(constant(scales[:, None]), 1)], _FLOAT)])
