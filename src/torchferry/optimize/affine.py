"""Folds a batch norm, or a scale or shift by channel, into the weights of the layer in front of it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, constant, constant_value
from torchferry.graph.operators import attribute_values
from torchferry.optimize.patterns import is_private, made_by, nodes_of


def fold_affine(model: ir.Model) -> None:
    for node in nodes_of(model, "BatchNormalization", "Mul", "Add"):
        x, *others = sorted(node.inputs, key=lambda value: value.const_value is not None)
        layer, arrays = made_by(x, "Conv", "ConvTranspose", "Gemm"), list(map(constant_value, others))
        if not layer or not is_private(x) or len(node.outputs) > 1 or any(array is None for array in arrays):
            continue
        # Weights in half precision would lose digits, and shared weights would be stored twice.
        weight, is_fixed = layer.inputs[1], all(each.const_value is not None for each in layer.inputs[1:])
        is_plain = is_fixed and weight.dtype == ir.DataType.FLOAT and len(weight.uses()) == 1
        if is_plain and (line := _line(node, len(weight.shape), *arrays)) is not None:
            _fold(layer, node, *line)


def _line(node: ir.Node, rank: int, *arrays: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the offset, each one number or one for each channel."""
    first, *rest = (array.astype(np.float64) for array in arrays)
    if node.op_type == "BatchNormalization":
        shift, mean, variance = rest
        factor = first / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return factor, shift - factor * mean
    shape = [1] * (rank - first.ndim) + list(first.shape)
    if first.ndim > rank or shape[1] != first.size or not np.isfinite(first).all():
        return None
    return (first.reshape(-1), np.zeros(1)) if node.op_type == "Mul" else (np.ones(1), first.reshape(-1))


def _fold(layer: Any, node: Any, factor: np.ndarray, offset: np.ndarray) -> None:
    attrs, (weight, *bias) = attribute_values(layer), [each.const_value.numpy() for each in layer.inputs[1:]]
    is_first = layer.op_type == "Conv" or attrs.get("transB")
    channels = weight.shape[0 if is_first else 1]
    is_usual = attrs.get("alpha", 1) == attrs.get("beta", 1) == 1 and all(each.ndim == 1 for each in bias)
    if not is_usual or {factor.size, offset.size} - {1, channels} or (not is_first and attrs.get("group", 1) > 1):
        return
    weight = weight * factor.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 2 + bool(is_first)))
    shift = np.broadcast_to(offset + factor * sum(bias), channels).astype(np.float32)
    folded = [constant(weight), constant(shift)]
    folded[0].name, folded[1].name = layer.inputs[1].name, (layer.inputs[-1] if bias else node.inputs[-1]).name
    editing.replace(node, [result := Builder(layer).call(layer.op_type, layer.inputs[0], *folded, **attrs)])
    editing.replace(layer, [result])
