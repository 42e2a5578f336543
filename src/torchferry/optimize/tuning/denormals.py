"""Rounds to zero the weights of attention that are too small for a normal float32.

Swin hides a key by adding -100 to its score. That key's weight is then about `exp(-100)`, or 4e-44, and an x86 core
takes some twenty times as long for a product with such denormal numbers. So the weights become

    (Softmax(scores + mask) + t) - t,    with t = 2 ** -100

In real arithmetic that changes nothing. In float32 it rounds what is below 1e-37 to zero, and keeps zeros and NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.optimize.convolutions import only_reader
from torchferry.optimize.dataflow import MOVES, ControlFlow, upstream
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import copy_with, nodes_of

#: The smallest numbers that remain are 2 ** -23 of this, which is still normal.
_TINY = 2.0**-100
#: The exponentials from -104 to -87 are denormal. Scores that differ by 20 bring these masks into that range.
_LOWEST_MASK = -124
_HIGHEST_MASK = -67


def flush_denormal_weights(model: ir.Model) -> None:
    for softmax in softmaxes_with_denormals(model):
        op = Builder(softmax)
        [rough] = copy_with(softmax, softmax.inputs, [softmax.outputs[0].shape])
        editing.replace(softmax, [op.Sub(op.Add(rough, _TINY), _TINY)])


def softmaxes_with_denormals(model: ir.Model) -> list[Any]:
    """Those that weight a product in float32, and to whose scores such a mask is added."""
    softmaxes = [node for node in nodes_of(model, "Softmax") if _weights_a_product(node)]
    if not softmaxes:
        return []
    control_flow = ControlFlow(model)
    return [node for node in softmaxes if any(map(_makes_denormals, upstream(node.inputs, _terms, control_flow)))]


def _weights_a_product(softmax: Any) -> bool:
    [weights] = softmax.outputs
    return not softmax.domain and weights.dtype == ir.DataType.FLOAT and is_standard(only_reader(weights), "MatMul")


def _terms(node: ir.Node) -> Sequence[Value | None]:
    return node.inputs if node.op_type == "Add" or node.op_type in MOVES else []


def _makes_denormals(term: Value) -> bool:
    array = constant_value(term)
    return array is not None and bool(((array > _LOWEST_MASK) & (array < _HIGHEST_MASK)).any())
