"""Folds a batch norm into the convolution in front of it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, constant, known
from torchferry.graph.operators import attribute_values


def fold_batch_norm(model: ir.Model) -> None:
    for norm in list(model.graph.all_nodes()):
        if norm.op_type != "BatchNormalization" or norm.domain or len(norm.outputs) > 1:
            continue
        x = norm.inputs[0]
        conv = x and x.producer()
        if x and conv and conv.op_type == "Conv" and len(x.uses()) == 1 and not x.is_graph_output():
            _fold(conv, norm)


def _fold(conv: ir.Node, norm: ir.Node) -> None:
    given = [value for value in (*norm.inputs[1:], *conv.inputs[1:]) if value is not None]
    arrays = [array.astype(np.float64) for array in map(known, given) if array is not None]
    # Weights in half precision would lose digits, and shared weights would be stored twice.
    if len(arrays) < len(given) or given[4].dtype != ir.DataType.FLOAT or len(given[4].uses()) > 1:
        return
    scale, shift, mean, variance, weight, *bias = arrays
    factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    weight *= factor.reshape(-1, *[1] * (weight.ndim - 1))
    folded = [constant(array.astype(np.float32)) for array in (weight, shift + factor * (sum(bias) - mean))]
    folded[0].name, folded[1].name = given[4].name, given[1].name
    editing.replace(norm, [Builder(conv).Conv(conv.inputs[0], *folded, **attribute_values(conv))])
    editing.replace(conv, [])
