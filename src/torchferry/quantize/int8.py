"""Static int8 quantization, as far as ONNX and TFLite share it.

A float is stored as an integer `q`, and stands for `(q - zero_point) * scale`. The problem is to choose those two
parameters for every tensor of a layer, such that the runtime can use its integer kernel:

- An activation has one scale. Its calibrated range is spread over the 256 levels. In uint8, the range from -1 to
  4.1 gets the scale 5.1 / 255 = 0.02 and the zero point 50.
- A weight has one scale for each output channel, and is symmetric. A channel whose largest magnitude is 0.254 gets
  the scale 0.254 / 127 = 0.002. A target may need a coarser one, and may make up for the rounding in the bias.
- A bias is int32, and has the scale of the sums that it is added to: here 0.02 * 0.002.

The search chooses only among layers with weights. Pooling, sums and reshapes follow where all their float inputs
are quantized already, so that `Conv -> MaxPool -> Conv` stays in integers throughout.

This module keeps these things true:

- Zero is exact in every tensor, as padding needs.
- No bias overflows int32. A channel's weights get a coarser scale instead.
- Every quantized value has its `QuantizationParameters` in `meta["scale"]`, where the TFLite writer reads them too.
"""

from __future__ import annotations

import abc
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant, constant_value
from torchferry.quantize.quantizer import Quantizer, input_of

# A tensor or a channel that is all zeros must not get a scale of zero.
_SMALLEST_RANGE = 1e-6
_SMALLEST_WEIGHT_SCALE = 1e-12
#: Half of what int32 holds, which leaves room for the products that are added to it.
_LARGEST_BIAS = 2**30


class QuantizationParameters(NamedTuple):
    """What the integers of a tensor stand for. The scale and zero point are scalars, or vectors along `axis`."""

    scale: np.ndarray | np.float32
    zero_point: np.ndarray
    axis: int = 0


def parameters_of(quantized: Value) -> QuantizationParameters:
    return quantized.meta["scale"]


def set_parameters(quantized: Value, parameters: QuantizationParameters) -> None:
    quantized.meta["scale"] = parameters


class Int8Quantizer(Quantizer):
    """Chooses the parameters and rounds the weights. A target's subclass names its operators, and writes the nodes."""

    #: The layers that the search chooses among. Their inputs are an activation, a weight and perhaps a bias.
    WEIGHTED_OPS: ClassVar[set[str]]
    #: Operators that only move or select elements, so that the result keeps the input's parameters.
    SCALE_KEEPING_OPS: ClassVar[set[str]]
    #: Operators without weights whose result needs parameters of its own.
    RESCALING_OPS: ClassVar[set[str]]
    #: The type of activations: int8 or uint8. Weights are int8.
    DTYPE: ClassVar[ir.DataType]

    @abc.abstractmethod
    def channel_axis(self, node: ir.Node) -> int:
        """Returns the axis of the node's weight that runs over the output channels."""

    @abc.abstractmethod
    def quantize_input(self, node: ir.Node, x: Value, parameters: QuantizationParameters) -> Value:
        """Inserts the quantization of a float activation in front of the node, and returns the quantized copy."""

    @abc.abstractmethod
    def as_operand(self, node: ir.Node, quantized: Value) -> Value:
        """Returns what the node must take as its input, in order to read a quantized value."""

    @abc.abstractmethod
    def quantize_result(self, node: ir.Node, parameters: QuantizationParameters | None) -> None:
        """Quantizes the node's result with these parameters, or else with those of its calibrated range."""

    def weight_magnitudes(self, rows: np.ndarray) -> np.ndarray:
        """Returns what the level 127 is to stand for in each output channel. `rows` has the weights of each."""
        return np.abs(rows).max(axis=1)

    def rounded(self, exact_levels: np.ndarray) -> np.ndarray:
        """Rounds a weight that has been divided by its scales."""
        return np.rint(exact_levels)

    def corrected_biases(self, node: ir.Node, biases: np.ndarray, weight_errors: np.ndarray) -> np.ndarray:
        """Returns the biases to use with weights that rounding has moved by so much."""
        return biases

    def can_quantize(self, node: ir.Node) -> bool:
        if node.op_type not in self.WEIGHTED_OPS:
            return False
        x = input_of(node, 0)
        if x.dtype != ir.DataType.FLOAT or not _has_constant_weights(node):
            return False
        return self.range_of(x) is not None and self.range_of(node.outputs[0]) is not None

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        floats = [x for x in node.inputs if x is not None and x.dtype == ir.DataType.FLOAT]
        if not is_chosen and not self._follows_its_inputs(node, floats):
            return
        activation, *others = floats
        if activation not in self.quantized_copies:
            parameters = self.calibrated_parameters(activation)
            self.quantized_copies[activation] = self.quantize_input(node, activation, parameters)
        input_parameters = parameters_of(self.quantized_copies[activation])

        # These are the layer's own, and not in `quantized_copies`, as they depend on the scale of its input.
        weights = {}
        if is_chosen:
            weights = dict(zip(others, self._quantize_weights(node, input_parameters.scale, *others)))
        for index, x in enumerate(node.inputs):
            if x is not None and x in floats:
                quantized = weights[x] if x in weights else self.quantized_copies[x]
                node.replace_input_with(index, self.as_operand(node, quantized))

        keeps_scale = node.op_type in self.SCALE_KEEPING_OPS
        self.quantize_result(node, input_parameters if keeps_scale else None)

    def calibrated_parameters(self, activation: Value) -> QuantizationParameters:
        """Spreads the activation's range, widened to include zero, over the 256 levels."""
        calibrated = self.range_of(activation)
        assert calibrated is not None
        low, high = calibrated
        low = min(low, 0)
        high = max(high, 0)
        scale = max(high - low, _SMALLEST_RANGE) / 255
        levels = np.iinfo(self.DTYPE.numpy())
        zero_point = levels.min + round(-low / scale)
        return QuantizationParameters(np.float32(scale), np.asarray(zero_point, levels.dtype))

    def _follows_its_inputs(self, node: ir.Node, floats: list[Value]) -> bool:
        """Whether a node without weights is quantized because all its float inputs are."""
        if node.op_type not in self.SCALE_KEEPING_OPS | self.RESCALING_OPS:
            return False
        if not floats or any(x not in self.quantized_copies for x in floats):
            return False
        y = node.outputs[0]
        return y.dtype == ir.DataType.FLOAT and self.range_of(y) is not None

    def _quantize_weights(
        self, node: ir.Node, input_scale: np.ndarray | np.float32, weight: Value, bias: Value | None = None
    ) -> tuple[Value, Value]:
        """Returns quantized copies of the weight and the bias. A missing bias counts as zeros."""
        weights = constant_value(weight)
        assert weights is not None
        axis = self.channel_axis(node)
        other_axes = tuple(other for other in range(weights.ndim) if other != axis)
        channels = weights.shape[axis]
        biases = constant_value(bias)
        if biases is None:
            biases = np.zeros(channels)

        scales_for_weights = self.weight_magnitudes(np.moveaxis(weights, axis, 0).reshape(channels, -1)) / 127
        scales_for_biases = np.abs(biases) / input_scale / _LARGEST_BIAS
        scales = np.maximum(scales_for_weights, scales_for_biases)
        scales = np.maximum(scales, _SMALLEST_WEIGHT_SCALE).astype(np.float32)

        steps = np.expand_dims(scales, other_axes)
        levels = self.rounded(weights / steps)
        quantized_weight = constant(levels.astype(np.int8))
        set_parameters(quantized_weight, QuantizationParameters(scales, np.zeros(channels, np.int8), axis))
        if weight.name:
            quantized_weight.name = f"{weight.name}_int8"

        biases = self.corrected_biases(node, biases, levels * steps - weights)
        bias_scales = scales * input_scale
        quantized_bias = constant(np.rint(biases / bias_scales).astype(np.int32))
        set_parameters(quantized_bias, QuantizationParameters(bias_scales, np.zeros(len(scales), np.int32)))
        return quantized_weight, quantized_bias


def _has_constant_weights(node: ir.Node) -> bool:
    """Whether the weight is a constant of at least two axes, and the bias, if there is one, a constant vector."""
    weight = input_of(node, 1).const_value
    if weight is None or len(weight.shape) < 2:
        return False
    biases = [bias.const_value for bias in node.inputs[2:] if bias is not None]
    return all(bias is not None and len(bias.shape) == 1 for bias in biases)
