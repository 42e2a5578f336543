"""Finds the formula of an integer that was computed from sizes by way of float tensors.

    length = torch.ceil(torch.tensor(2 * n / 3)).long().item()          ceil(float32(2 * n / 3))

`constant_folding` follows sizes through integer tensors only, since a float tensor is seldom read back. Where one is,
the number would count as data, and every test on it as a branch that any size can take either way.

Invariant: the formula rounds as the nodes do. For these operators, computing in float64 and then rounding to float32
gives exactly the result of computing in float32.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from torchferry.capture.ir.values import RESHAPES, Value
from torchferry.shapes import algebra as sym
from torchferry.shapes import float_functions
from torchferry.shapes.expr import Expr, Sym

_MAX_DEPTH = 10  # operators between a size and its use
_ARITHMETIC: dict[str, Callable[..., Sym]] = {
    "Add": sym.add,
    "Sub": sym.sub,
    "Mul": sym.mul,
    "Div": sym.div,
    "Cast": lambda x: x,
}
#: A whole number near a float has no more digits than that float, so these need no rounding to their dtype.
_ROUNDINGS: dict[str, Callable[[Sym], Sym]] = {"Ceil": sym.ceil, "Floor": sym.floor, "Round": sym.rounded}
_TO_DTYPE: dict[ir.DataType, Callable[[Sym], Sym]] = {
    ir.DataType.INT64: sym.trunc,
    ir.DataType.DOUBLE: sym.to_float,
    ir.DataType.FLOAT: lambda x: float_functions.narrowed(x, "float32"),
}


def integer_in(scalar: Value) -> Sym | None:
    """The number in a 0-d tensor as a formula of the input sizes. None if it is no integer, or has no such formula."""
    return _formula(scalar, _MAX_DEPTH) if scalar.dtype == ir.DataType.INT64 else None


def _formula(value: Value, depth: int) -> Sym | None:
    if value.dtype not in _TO_DTYPE or any(size != 1 for size in value.dims):
        return None
    if value.content is not None:
        element = value.content.item()
        return None if isinstance(element, Expr) and element.data_dependent else element
    node = value.node
    if depth == 0 or node.domain:
        return None
    if node.op in RESHAPES:
        return _formula(value.first_input, depth - 1)
    if node.op not in _ARITHMETIC | _ROUNDINGS:
        return None
    operands = [_formula(x, depth - 1) for x in node.inputs if x is not None]
    if any(operand is None for operand in operands):
        return None
    if node.op in _ROUNDINGS:
        return sym.to_float(_ROUNDINGS[node.op](*operands))
    return _TO_DTYPE[value.dtype](_ARITHMETIC[node.op](*operands))
