"""Folds a batch norm, or a scale or shift by channel, into the weights of the layer in front of it.

All three compute `y * scale + shift` with one number for each channel, and the layer is linear. So

    Conv(x, W, b) * scale + shift    is    Conv(x, W * scale, b * scale + shift)

The layer must have no other reader, as its own result is gone afterwards.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing, tied_weights
from torchferry.graph.builder import Builder, constant, constant_value
from torchferry.graph.operators import attribute_values
from torchferry.optimize.patterns import is_private, made_by, nodes_of

#: A scale that was computed in float32 cancels with the exact one up to this.
_CANCELLED = 1e-6


class Affine(NamedTuple):
    """Each is a vector of one number, or of one for each channel."""

    scale: np.ndarray
    shift: np.ndarray


def fold_affine(model: ir.Model) -> None:
    tied = {weight for tie in tied_weights.find(model.graph) for weight in (tie.copy, tie.original)}
    for node in nodes_of(model, "BatchNormalization", "Mul", "Add"):
        x, *parameters = sorted(node.inputs, key=lambda value: value.const_value is not None)
        layer = made_by(x, "Conv", "ConvTranspose", "Gemm")
        if not layer or not is_private(x) or not _has_own_float32_weights(layer) or layer.inputs[1] in tied:
            continue
        arrays = [constant_value(parameter) for parameter in parameters]
        if len(node.outputs) > 1 or any(array is None for array in arrays):
            continue
        affine = as_affine(node, len(layer.inputs[1].shape), arrays)
        if affine is not None:
            _fold(layer, node, affine)


def fold_qat_batch_norms(model: ir.Model) -> None:
    """Folds what quantization-aware training leaves behind a convolution, so that it can be an integer kernel.

    The weights were multiplied by the batch norm's scale `s` before they were rounded. The layer then computes
    `BatchNormalization(Conv(x, W) / s + bias)`, in which the two scales cancel, and only a shift is left.
    """
    for norm in nodes_of(model, "BatchNormalization"):
        add = made_by(norm.inputs[0], "Add")
        division = made_by((add or norm).inputs[0], "Div")
        layer = division and made_by(division.inputs[0], "Conv")
        if not layer or not made_by(layer.inputs[1], "DequantizeLinear") or len(norm.outputs) > 1:
            continue
        affine = _composed([node for node in (division, add, norm) if node], len(layer.inputs[1].shape))
        biases: list[Any] = [constant_value(bias) for bias in layer.inputs[2:]]
        if affine is None or np.abs(affine.scale - 1).max() > _CANCELLED or any(bias is None for bias in biases):
            continue
        bias = constant((affine.shift + sum(biases)).astype(np.float32))
        result = Builder(layer).Conv(*layer.inputs[:2], bias, **attribute_values(layer))
        editing.replace(norm, [result])
        editing.replace(layer, [result])


def _composed(chain: list[Any], rank: int) -> Affine | None:
    """What these nodes do one after the other. Each must be the only reader of its first input."""
    total = Affine(np.ones(1), np.zeros(1))
    for node in chain:
        arrays = [constant_value(parameter) for parameter in node.inputs[1:]]
        if not is_private(node.inputs[0]) or any(array is None for array in arrays):
            return None
        affine = as_affine(node, rank, arrays)
        if affine is None:
            return None
        total = Affine(total.scale * affine.scale, total.shift * affine.scale + affine.shift)
    return total


def _has_own_float32_weights(layer: Any) -> bool:
    """Weights in half precision would lose digits, and shared weights would be stored twice."""
    weight = layer.inputs[1]
    is_constant = all(value.const_value is not None for value in layer.inputs[1:])
    return is_constant and weight.dtype == ir.DataType.FLOAT and len(weight.uses()) == 1


def as_affine(node: ir.Node, rank: int, arrays: list[Any]) -> Affine | None:
    """What the node does to a tensor of this rank. None if it is not the same throughout each channel."""
    arrays = [array.astype(np.float64) for array in arrays]
    if node.op_type == "BatchNormalization":
        gamma, beta, mean, variance = arrays
        scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return Affine(scale, beta - scale * mean)
    [operand] = arrays
    broadcast_shape = [1] * (rank - operand.ndim) + list(operand.shape)
    if operand.ndim > rank or broadcast_shape[1] != operand.size or not np.isfinite(operand).all():
        return None
    if node.op_type == "Div":
        return Affine(1 / operand.reshape(-1), np.zeros(1)) if operand.all() else None
    if node.op_type == "Mul":
        return Affine(operand.reshape(-1), np.zeros(1))
    return Affine(np.ones(1), operand.reshape(-1))


def _fold(layer: Any, node: Any, affine: Affine) -> None:
    attrs = attribute_values(layer)
    weight, *biases = [value.const_value.numpy() for value in layer.inputs[1:]]
    channel_axis = 0 if layer.op_type == "Conv" or attrs.get("transB") else 1
    channels = weight.shape[channel_axis]
    if attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1 or any(bias.ndim != 1 for bias in biases):
        return
    if not {affine.scale.size, affine.shift.size} <= {1, channels}:
        return
    if channel_axis == 1 and attrs.get("group", 1) > 1:
        return  # That axis of a grouped ConvTranspose holds the channels of one group only.

    later_axes = weight.ndim - 1 - channel_axis
    scale = affine.scale.astype(np.float32).reshape(-1, *[1] * later_axes)
    new_weight = constant(weight * scale)
    new_weight.name = layer.inputs[1].name
    shift = affine.shift + affine.scale * sum(biases)
    new_bias = constant(np.broadcast_to(shift, channels).astype(np.float32))
    new_bias.name = layer.inputs[-1].name if biases else node.inputs[-1].name

    result = Builder(layer).call(layer.op_type, layer.inputs[0], new_weight, new_bias, **attrs)
    editing.replace(node, [result])
    editing.replace(layer, [result])
