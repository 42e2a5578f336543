"""An RMS norm that was written by hand becomes the operator, which is lowered to the form that runtimes fuse."""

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
        for x, factor in itertools.permutations(node.inputs) if node.graph else ():
            if (epsilon := _epsilon(x, factor)) is not None:
                _fuse(node, x, epsilon)
                break


def _epsilon(x: Value, factor: Value) -> float | None:
    """If the factor is `1 / sqrt(mean(x ** 2) + epsilon)` over the last axis."""
    chain = []
    for op_type in ("Reciprocal", "Sqrt", "Add", "ReduceMean", "Pow"):
        if not (node := made_by(factor, op_type)):
            return None
        chain.append(node)
        factor = node.inputs[0]
    *_, add, mean, power = chain
    if factor is not x or number(power.inputs[1]) != 2 or x.shape is None or not isinstance(x.shape[-1], int):
        return None
    is_last = number(mean.inputs[1]) == len(x.shape) - 1 and mean.attributes.get_int("keepdims", 1)
    return number(add.inputs[1]) if is_last and x.dtype == ir.DataType.FLOAT else None


def _fuse(last: Any, x: Any, epsilon: float) -> None:
    scale, normal = constant(np.ones(x.shape[-1], np.float32)), last.outputs[0]
    if is_private(normal) and (scaling := normal.consumers()[-1]).op_type == "Mul":
        weight = next(each for each in scaling.inputs if each is not normal)
        if (array := constant_value(weight)) is not None and array.shape == (x.shape[-1],):
            scale, last = weight, scaling
    norm = ir.Node(OWN_DOMAIN, "RMSNorm", [x, scale], attributes({"axis": -1, "epsilon": epsilon}), name=last.name)
    norm.doc_string, norm.meta["origin"] = last.doc_string, last.meta.get("origin")
    last.prepend(norm)
    editing.replace(last, norm.outputs)
