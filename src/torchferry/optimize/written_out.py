"""Finds the operators that an exporter wrote out in parts, mostly because its opset lacked them.

    Div(d, Sqrt(ReduceMean(Pow(d, 2)) + epsilon)) * scale + bias, with d = x - ReduceMean(x)    LayerNormalization
    x * (Erf(x / sqrt(2)) + 1) * 0.5, or its approximation by Tanh                              Gelu
    MatMul(a, b) + c, on matrices                                                               Gemm

For an opset that still lacks one, lowering writes it out again, in the form that runtimes fuse.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant, constant_value
from torchferry.graph.operators import OWN_DOMAIN
from torchferry.optimize.patterns import is_private, made_by, nodes_of, number

#: A constant such as sqrt(2) was rounded to float32, perhaps after some arithmetic in that type.
_ROUNDING = 3e-7


def fuse_layer_norms(model: ir.Model) -> None:
    for node in nodes_of(model, "Div"):
        centered, deviation = node.inputs
        difference = made_by(centered, "Sub")
        root = made_by(deviation, "Sqrt")
        if not difference or not root or centered.dtype != ir.DataType.FLOAT:
            continue
        x, mean = difference.inputs
        for variance, epsilon in _operands(root.inputs[0], "Add"):
            squares, count = _mean_over_last_axes(variance)
            if squares is None or not _is_power(squares, centered, 2):
                continue
            if _mean_over_last_axes(mean) != (x, count):
                continue
            if _is_scalar_for(epsilon, x) and all(isinstance(size, int) for size in x.shape[-count:]):
                _fuse_layer_norm(node, x, count, number(epsilon))


def _mean_over_last_axes(value: Value) -> tuple[Value | None, int]:
    """The tensor of which the value is such a mean, and the number of those axes."""
    mean = made_by(value, "ReduceMean")
    if not mean or len(mean.inputs) < 2 or not mean.attributes.get_int("keepdims", 1):
        return None, 0
    x = mean.inputs[0]
    axes = constant_value(mean.inputs[1])
    if axes is None or not axes.size or x.shape is None:
        return None, 0
    are_last = axes.tolist() == list(range(len(x.shape) - axes.size, len(x.shape)))
    return (x, axes.size) if are_last else (None, 0)


def _fuse_layer_norm(last: Any, x: Any, count: int, epsilon: float | None) -> None:
    """Replaces the Div that normalizes x, and also the Mul by a weight and the Add of a bias, where those follow."""
    shape = tuple(x.shape[-count:])
    parameters = {"Mul": constant(np.ones(shape, np.float32)), "Add": None}
    for op_type in parameters:
        [result] = last.outputs
        readers = [reader for reader in result.consumers() if reader.op_type == op_type]
        if not readers or not is_private(result):
            continue
        weights = [value for value in readers[0].inputs if value.const_value is not None and value.shape == shape]
        if weights:
            parameters[op_type] = weights[0]
            last = readers[0]
    norm = Builder(last).LayerNormalization(x, *parameters.values(), axis=-count, epsilon=epsilon)
    editing.replace(last, [norm])


def fuse_gelus(model: ir.Model) -> None:
    for node in nodes_of(model, "Mul"):
        if node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        for x, half, gate in _three_factors(node.outputs[0]):
            if not _is_about(half, 0.5, x):
                continue
            approximate = _gelu_kind(x, gate)
            if approximate is not None:
                gelu = Builder(node).like_anchor("Gelu", [x], {"approximate": approximate})
                gelu.domain = OWN_DOMAIN
                node.prepend(gelu)
                editing.replace(node, gelu.outputs)
                break


def _gelu_kind(x: Value, gate: Value) -> str | None:
    """The attribute `approximate`, if the gate is `1 + erf(x / sqrt(2))` or its approximation."""
    curve = _beside_constant(gate, "Add", 1, x)
    erf = made_by(curve, "Erf")
    if erf:
        division = made_by(erf.inputs[0], "Div")
        is_divided = division and division.inputs[0] is x and _is_about(division.inputs[1], math.sqrt(2), x)
        is_multiplied = _beside_constant(erf.inputs[0], "Mul", math.sqrt(0.5), x) is x
        return "none" if is_divided or is_multiplied else None
    tanh = made_by(curve, "Tanh")
    polynomial = tanh and _beside_constant(tanh.inputs[0], "Mul", math.sqrt(2 / math.pi), x)
    for linear, cubic in _operands(polynomial, "Add"):
        if linear is x and _is_power(_beside_constant(cubic, "Mul", 0.044715, x), x, 3):
            return "tanh"
    return None


def fuse_gemms(model: ir.Model) -> None:
    for node in nodes_of(model, "Add"):
        for product, bias in _operands(node.outputs[0], "Add"):
            matmul = made_by(product, "MatMul")
            if not matmul or not is_private(product) or product.dtype != ir.DataType.FLOAT:
                continue
            a, b = matmul.inputs
            if a.shape is None or len(a.shape) != 2 or b.const_value is None or len(b.shape) != 2:
                continue
            if bias.const_value is not None and bias.shape == (b.shape[1],):
                editing.replace(node, [Builder(node).Gemm(a, b, bias)])
                break


def _operands(value: Value | None, op_type: str) -> list[tuple[Any, ...]]:
    """The operands of the commutative node that made the value, in both orders."""
    node = made_by(value, op_type)
    return list(itertools.permutations(node.inputs)) if node else []


def _three_factors(value: Value) -> Iterator[tuple[Any, ...]]:
    """Yields the factors of `a * b * c` in every order, wherever its brackets are."""
    for pair, third in _operands(value, "Mul"):
        inner = made_by(pair, "Mul")
        if inner:
            yield from itertools.permutations([*inner.inputs, third])


def _beside_constant(value: Value | None, op_type: str, wanted: float, x: Value) -> Value | None:
    """The `y` of `y + wanted` or `y * wanted`."""
    return next((y for y, other in _operands(value, op_type) if _is_about(other, wanted, x)), None)


def _is_power(value: Value | None, base: Value, exponent: int) -> bool:
    if exponent == 1:
        return value is base
    power = made_by(value, "Pow")
    if power:
        return power.inputs[0] is base and _is_scalar_for(power.inputs[1], base) and number(power.inputs[1]) == exponent
    return any(one is base and _is_power(other, base, exponent - 1) for one, other in _operands(value, "Mul"))


def _is_about(value: Value, wanted: float, x: Value) -> bool:
    return _is_scalar_for(value, x) and math.isclose(number(value) or 0, wanted, rel_tol=_ROUNDING)


def _is_scalar_for(value: Any, x: Value) -> bool:
    """Whether it is a constant of one element, which broadcasting with x adds no axis for."""
    return number(value) is not None and len(value.shape) <= len(x.shape or ())
