"""Stores the weights of a quantized model in forms that ONNX Runtime computes with exactly, on every machine."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant, constant_value
from torchferry.optimize.patterns import made_by, nodes_of

#: ONNX Runtime sees through these that a layer's input is quantized.
_KEEPING_LEVELS = ("Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def make_weights_unsigned(model: ir.Model) -> None:
    """Adds 128 to the levels and the zero point of each int8 weight, which leaves the floats that they stand for.

    With signed weights, sums saturate on x86 without VNNI, so a file that was verified on one machine could be wrong on
    another. A model whose activations are all signed and symmetric is left alone, as TensorRT takes no other scheme.
    """
    if all(map(_is_symmetric, nodes_of(model, "QuantizeLinear"))):
        return
    for node in nodes_of(model, "DequantizeLinear"):
        levels = constant_value(node.inputs[0])
        zero_point = constant_value(node.inputs[2])
        if levels is None or zero_point is None or levels.dtype != np.int8:
            continue
        for index, array in ((0, levels), (2, zero_point)):
            shifted = constant(np.asarray(array.astype(np.int16) + 128).astype(np.uint8))
            shifted.name = node.inputs[index].name
            node.replace_input_with(index, shifted)


def _is_symmetric(quantize: Any) -> bool:
    zero_point = constant_value(quantize.inputs[2])
    return zero_point is not None and zero_point.dtype == np.int8 and not zero_point.any()


def keep_activations_float(model: ir.Model) -> None:
    """Where only the weight of a product is quantized, dequantizes that by plain arithmetic.

    ONNX Runtime would fuse a DequantizeLinear with the MatMul, into a kernel that rounds the activations as well.
    """
    for layer in nodes_of(model, "MatMul", "Gemm"):
        dequantize = _dequantize_behind(layer.inputs[1])
        if dequantize and dequantize.inputs[0].const_value is not None and not _dequantize_behind(layer.inputs[0]):
            levels, scale, _ = dequantize.inputs
            _replace_by_arithmetic(dequantize, Builder(dequantize).CastLike(levels, scale))  # A Cast would be folded.


def keep_weights_float(model: ir.Model) -> None:
    """Where only the input of a layer is quantized, dequantizes that by plain arithmetic. It takes a lowered graph.

    ONNX Runtime would round the float weights of a layer between QDQ nodes to a scale of its own choice. Before opset
    13, weights with a scale for each channel are such floats too.
    """
    for layer in nodes_of(model, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        dequantize = _dequantize_behind(layer.inputs[0])
        if dequantize and layer.inputs[1].const_value is not None:
            _replace_by_arithmetic(dequantize, Builder(dequantize).Cast(dequantize.inputs[0], to=ir.DataType.FLOAT))


def _dequantize_behind(x: Value) -> Any:
    while made_by(x, *_KEEPING_LEVELS):
        x = made_by(x, *_KEEPING_LEVELS).inputs[0]
    dequantize = made_by(x, "DequantizeLinear")
    has_fixed_scale = dequantize and all(parameter.const_value is not None for parameter in dequantize.inputs[1:])
    return dequantize if has_fixed_scale else None


def _replace_by_arithmetic(dequantize: Any, float_levels: Value) -> None:
    levels = dequantize.inputs[0]
    scale, zero_point = (parameter.const_value.numpy() for parameter in dequantize.inputs[1:])
    axis = dequantize.attributes.get_int("axis", 1)
    shape = [-1 if other == axis else 1 for other in range(len(levels.shape))] if scale.ndim else []
    op = Builder(dequantize)
    result = float_levels
    if zero_point.any():
        result = op.Sub(result, zero_point.astype(np.float32).reshape(shape))
    if (scale != 1).any():
        result = op.Mul(result, scale.reshape(shape))
    editing.replace(dequantize, [result])
