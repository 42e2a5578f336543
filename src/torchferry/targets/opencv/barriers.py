"""Keeps OpenCV from fusing nodes into a layer that computes something else.

OpenCV looks for chains of operators, and seldom checks that their operands are those of the layer that it makes:

    Mul(HardSigmoid(a), b)       becomes    HardSwish(a)       b is lost, as in every gate of MobileNetV3
    Div(Exp(a), ReduceSum(Exp(b)))          Softmax

A chain is broken by an Identity between two of its nodes, which costs no copy. Chains that we write ourselves for
OpenCV to fuse, those of Gelu and Mish, are left whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder
from torchferry.optimize.patterns import is_private, made_by, number

#: For each chain that OpenCV looks for, one of its links: a producer, and the operators that may read it.
_LINKS = {
    "HardSigmoid": ("Mul",),  # HardSwish
    "Softplus": ("Tanh",),  # Mish
    "Erf": ("Add",),  # Gelu
    "Exp": ("ReduceSum", "Add"),  # Softmax, LogSoftmax and Softplus
    "Sqrt": ("Div", "Reciprocal"),  # LayerNormalization, BatchNormalization and Normalize
    "ReduceL2": ("Div", "Clip"),  # Normalize
    "Pow": ("ReduceSum",),  # Normalize
    "Mul": ("Cast",),  # The Cast is dropped.
    "Gather": ("Cast",),
}


class Link(NamedTuple):
    """An input of `reader` that may start a wrong fusion."""

    producer: ir.Node
    reader: ir.Node
    position: int


def break_chains(model: ir.Model) -> None:
    for link in list(risky_links(model)):
        link.reader.replace_input_with(link.position, Builder(link.reader).copy(link.producer.outputs[0]))
    editing.clean_up(model)


def risky_links(model: ir.Model) -> Iterator[Link]:
    for node in model.graph.all_nodes():
        for reader, index in node.outputs[0].uses():
            is_in_chain = reader.op_type in _LINKS.get(node.op_type, ()) and not _is_whole_activation(node)
            if is_in_chain or _is_unfit_addend(node, reader, index):
                yield Link(node, reader, index)


def _is_unfit_addend(node: ir.Node, reader: Any, index: int) -> bool:
    """An Add becomes the bias of a MatMul or the residual of a Conv before it, and neither of those broadcasts."""
    if reader.op_type != "Add" or node.op_type not in ("Conv", "MatMul"):
        return False
    addend = reader.inputs[1 - index]
    shape = node.outputs[0].shape
    if addend.shape is None or shape is None:
        return False
    if node.op_type == "MatMul":
        return addend.const_value is not None and len(addend.shape) > 1
    return len(addend.shape) != len(shape) or any((a == 1) != (b == 1) for a, b in zip(addend.shape, shape))


def _is_whole_activation(node: Any) -> bool:
    """Whether the node is part of a chain that computes just what OpenCV makes of it."""
    x = node.inputs[0]
    if node.op_type == "HardSigmoid":
        return _multiplies_by(_only_reader(node, "Mul"), x)
    if node.op_type == "Softplus":
        return _multiplies_by(_only_reader(_only_reader(node, "Tanh"), "Mul"), x)
    return node.op_type == "Erf" and _is_gelu(node)


def _is_gelu(erf: Any) -> bool:
    """Whether it is in `(x * (erf(x / sqrt 2) + 1)) * 0.5`. With the 0.5 elsewhere, OpenCV 5.1 crashes."""
    scaling = made_by(erf.inputs[0], "Div")
    addition = _only_reader(erf, "Add")
    product = _only_reader(addition, "Mul")
    halving = _only_reader(product, "Mul")
    if scaling is None or halving is None or not _multiplies_by(product, scaling.inputs[0]):
        return False
    found = [number(each.inputs[1]) or 0 for each in (scaling, addition, halving)]
    return all(math.isclose(value, wanted, rel_tol=1e-6) for value, wanted in zip(found, (math.sqrt(2), 1, 0.5)))


def _only_reader(node: ir.Node | None, op_type: str) -> Any:
    if node is None or not is_private(node.outputs[0]):
        return None
    return next((reader for reader in node.outputs[0].consumers() if reader.op_type == op_type), None)


def _multiplies_by(product: ir.Node | None, x: ir.Value) -> bool:
    return product is not None and x in product.inputs
