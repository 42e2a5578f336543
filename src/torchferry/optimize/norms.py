"""Finds an RMS norm that was written by hand, and replaces it with the operator.

    x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight    becomes    RMSNorm(x, weight)

The operator is later lowered to the form that each runtime fuses.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Value, constant, constant_value
from torchferry.graph.operators import OWN_DOMAIN, attributes
from torchferry.optimize.patterns import is_private, made_by, nodes_of, number


def fuse_rms_norms(model: ir.Model) -> None:
    for node in nodes_of(model, "Mul"):
        if node.graph is None:  # It multiplied by the weight of an earlier norm.
            continue
        for x, factor in itertools.permutations(node.inputs):
            epsilon = _match_inverse_rms(x, factor)
            if epsilon is not None:
                _fuse(node, x, epsilon)
                break


def _match_inverse_rms(x: Value, factor: Value) -> float | None:
    """Returns epsilon, if the factor is `1 / sqrt(mean(x ** 2) + epsilon)` over the last axis."""
    nodes = {}
    value = factor
    for op_type in ("Reciprocal", "Sqrt", "Add", "ReduceMean", "Pow"):
        nodes[op_type] = made_by(value, op_type)
        if nodes[op_type] is None:
            return None
        value = nodes[op_type].inputs[0]
    if value is not x or number(nodes["Pow"].inputs[1]) != 2:
        return None
    if x.dtype != ir.DataType.FLOAT or x.shape is None or not isinstance(x.shape[-1], int):
        return None
    mean = nodes["ReduceMean"]
    if len(mean.inputs) < 2:
        return None
    if number(mean.inputs[1]) != len(x.shape) - 1 or not mean.attributes.get_int("keepdims", 1):
        return None
    return number(nodes["Add"].inputs[1])


def _fuse(normalizing: Any, x: Any, epsilon: float) -> None:
    """Replaces the Mul that normalizes x, and also the Mul by a weight, if one follows."""
    width = x.shape[-1]
    last = normalizing
    scale = constant(np.ones(width, np.float32))
    [normalized] = normalizing.outputs
    if is_private(normalized) and normalized.consumers()[-1].op_type == "Mul":
        scaling = normalized.consumers()[-1]
        weight = next(value for value in scaling.inputs if value is not normalized)
        array = constant_value(weight)
        if array is not None and array.shape == (width,):
            last = scaling
            scale = weight
    norm = ir.Node(OWN_DOMAIN, "RMSNorm", [x, scale], attributes({"axis": -1, "epsilon": epsilon}), name=last.name)
    norm.doc_string = last.doc_string
    norm.meta["origin"] = last.meta.get("origin")
    last.prepend(norm)
    editing.replace(last, norm.outputs)
