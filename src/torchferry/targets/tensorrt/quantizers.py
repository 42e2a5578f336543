"""Writes int8 as TensorRT reads it: signed and symmetric, with QDQ nodes on what goes into a layer.

    x -> Q -> DQ -> Conv -> Relu -> ...
    int8 weight -> DQ --^

TensorRT moves each Q up to the layer before, and fuses it there. So a result gets no QDQ nodes of its own, and a bias
stays float32.
"""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value
from torchferry.optimize.patterns import made_by
from torchferry.quantize.int8 import QuantizationParameters, parameters_of
from torchferry.quantize.quantizer import input_of
from torchferry.targets.onnx.quantizers import OnnxInt8

#: A tensor that is all zeros must not get a scale of zero.
_SMALLEST_MAGNITUDE = 1e-6


class SymmetricInt8(OnnxInt8):
    """ONNX's int8 with every zero point at 0, which is all that TensorRT takes."""

    DTYPE: ClassVar = ir.DataType.INT8

    def calibrated_parameters(self, activation: Value) -> QuantizationParameters:
        calibrated = self.range_of(activation)
        assert calibrated is not None
        magnitude = max(*map(abs, calibrated), _SMALLEST_MAGNITUDE)
        return QuantizationParameters(np.float32(magnitude / 127), np.zeros((), np.int8))

    def weight_magnitudes(self, rows: np.ndarray) -> np.ndarray:
        """A GPU adds in 32 bits, so the weights may use all levels."""
        return np.abs(rows).max(axis=1)

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        if is_chosen:
            self._quantize_layer(node)
        elif node.op_type == "Add":
            self._quantize_residual(node)

    def _quantize_layer(self, node: ir.Node) -> None:
        x = input_of(node, 0)
        if x not in self.quantized_copies:
            self.quantized_copies[x] = self.quantize_input(node, x, self.calibrated_parameters(x))
        levels = self.quantized_copies[x]
        # The bias counts for the weight's scale, as TensorRT adds it in int32.
        weight, _ = self._quantize_weights(node, parameters_of(levels).scale, *filter(None, node.inputs[1:]))
        node.replace_input_with(0, self.as_operand(node, levels))
        node.replace_input_with(1, self.as_operand(node, weight))

    def _quantize_residual(self, node: ir.Node) -> None:
        """A sum is fused into the int8 convolution before it only if its other term is int8 too."""
        for index, (residual, other) in enumerate([node.inputs, node.inputs[::-1]]):
            layer = made_by(other, "Conv")
            if residual in self.quantized_copies and layer and made_by(layer.inputs[1], "DequantizeLinear"):
                node.replace_input_with(index, self.as_operand(node, self.quantized_copies[residual]))
                return
