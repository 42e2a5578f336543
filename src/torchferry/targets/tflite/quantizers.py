"""Rewrites a graph of TFLite operators to fp16 or int8. `quantize/quantizer.py` and `int8.py` explain the scheme."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.quantize.fp16 import LARGEST_FP16, as_fp16
from torchferry.quantize.int8 import Int8Quantizer, QuantizationParameters, set_parameters
from torchferry.quantize.quantizer import Quantizer, input_of, new_node, put_before

#: A constant of up to this many elements stays float32, as it would save about as much as its Dequantize node costs.
_SMALL_CONSTANT = 64


class TFLiteFp16(Quantizer):
    """Stores only the weights in float16, which is what fp16 means in TFLite.

    Each is read through a Dequantize node. A delegate that has float16 arithmetic then uses it.
    """

    def can_quantize(self, node: ir.Node) -> bool:
        return bool(_weight_indices(node))

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        if not is_chosen:
            return
        for index in _weight_indices(node):
            weight = input_of(node, index)
            if weight not in self.quantized_copies:
                self.quantized_copies[weight] = put_before(node, "Dequantize", [as_fp16(weight)], ir.DataType.FLOAT)
            node.replace_input_with(index, self.quantized_copies[weight])


def _weight_indices(node: ir.Node) -> list[int]:
    """Returns the positions of the node's large float32 constants that fit into float16."""
    indices = []
    for index, x in enumerate(node.inputs):
        if x is None or x.dtype != ir.DataType.FLOAT:
            continue
        array = constant_value(x)
        if array is not None and array.size > _SMALL_CONSTANT and np.abs(array).max() < LARGEST_FP16:
            indices.append(index)
    return indices


class TFLiteInt8(Int8Quantizer):
    """TFLite's operators read and give int8 tensors directly, and each tensor carries its own parameters."""

    WEIGHTED_OPS: ClassVar = {"Conv2D", "DepthwiseConv2D", "FullyConnected"}
    SCALE_KEEPING_OPS: ClassVar = {"MaxPool2D", "Pad", "Reshape"}
    RESCALING_OPS: ClassVar = {"Add", "Mean"}
    DTYPE = ir.DataType.INT8

    def channel_axis(self, node: ir.Node) -> int:
        return 3 if node.op_type == "DepthwiseConv2D" else 0

    def quantize_input(self, node: ir.Node, x: Value, parameters: QuantizationParameters) -> Value:
        quantized = put_before(node, "Quantize", [x], self.DTYPE)
        set_parameters(quantized, parameters)
        return quantized

    def as_operand(self, node: ir.Node, quantized: Value) -> Value:
        return quantized

    def quantize_result(self, node: ir.Node, parameters: QuantizationParameters | None) -> None:
        y = node.outputs[0]
        y.type = ir.TensorType(self.DTYPE)
        set_parameters(y, parameters or self.calibrated_parameters(y))
        dequantize = new_node(node, "Dequantize", [y], ir.DataType.FLOAT)
        self.convert_back(y, dequantize)
        self.quantized_copies[dequantize.outputs[0]] = y
