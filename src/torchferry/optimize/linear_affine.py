"""Folds a batch norm, or a scale for each column, into the linear layer on tokens in front of it.

    (x @ W + b) * scale + shift    is    x @ (W * scale) + (b * scale + shift)

That is the layer scale of many vision transformers. LeViT applies `BatchNorm1d` to its tokens as the rows of a matrix,
so a Reshape that keeps the columns may stand in between. `affine.py` does the same for a Conv or a Gemm.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, shape_of
from torchferry.optimize.affine import Affine, as_affine
from torchferry.optimize.convolutions import in_place_of, is_fixed, only_reader
from torchferry.optimize.linear_layers import Linear, as_linear, is_standard, shared_weights
from torchferry.optimize.patterns import nodes_of


def fold_linear_affine(model: ir.Model) -> None:
    foldable = []
    for product in nodes_of(model, "MatMul"):
        linear = as_linear(product)
        if linear is None:
            continue
        node = _reader_of_columns(linear)
        affine = _on_columns(node, linear.width)
        if affine is not None:
            foldable.append((linear, node, affine))
    if not foldable:
        return
    shared = shared_weights(model.graph)
    # The last layer goes first, since a fold replaces the input of the next.
    for linear, node, affine in reversed(foldable):
        if linear.weight not in shared and len(linear.weight.uses()) == 1:
            _fold(linear, node, affine)


def _reader_of_columns(linear: Linear) -> Any:
    reader = only_reader(linear.result)
    if is_standard(reader, "Reshape") and (shape_of(reader.outputs[0]) or [])[-1:] == [linear.width]:
        return only_reader(reader.outputs[0])
    return reader


def _on_columns(node: Any, width: int) -> Affine | None:
    """What the node does, if it has one number for each column. Runtimes put a single factor into the product."""
    if not is_standard(node, "BatchNormalization", "Mul") or len(node.outputs) > 1:
        return None
    x, *parameters = sorted(node.inputs, key=is_fixed)
    if not all(is_fixed(value) and value.const_value.shape == [width] for value in parameters):
        return None
    if node.op_type == "BatchNormalization":
        is_matrix = x.shape is not None and len(x.shape) == 2
        if not is_matrix or node.attributes.get_int("training_mode"):
            return None
    affine = as_affine(node, 2, [value.const_value.numpy() for value in parameters])
    if affine is None or not np.isfinite(affine.scale).all():
        return None
    return affine


def _fold(linear: Linear, node: Any, affine: Affine) -> None:
    x, *parameters = sorted(node.inputs, key=is_fixed)
    weight = linear.weight.const_value.numpy() * affine.scale.astype(np.float32)
    op = Builder(linear.product)
    result = op.MatMul(linear.x, in_place_of(linear.weight, weight))
    result.shape = linear.result.shape
    shift = np.broadcast_to(affine.shift, linear.width)
    if linear.bias is not None:
        shift = shift + affine.scale * linear.bias.const_value.numpy()
    if shift.any():
        result = op.Add(result, in_place_of(linear.bias or parameters[1], shift.astype(np.float32)))
    editing.replace(node, [result if x is linear.result else x])
    editing.replace(linear.result.producer(), [result])
    if linear.addition is not None:
        linear.product.graph.remove(linear.product, safe=True)
