"""Computes size expressions in the graph: from a tensor that has the size, or else by arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.capture.ir.builder import BOOL, DOUBLE, FLOAT, INT64
from torchferry.capture.ir.values import Value
from torchferry.graph import builder
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, kind_of

_TYPES = {int: INT64, float: DOUBLE, bool: BOOL}
_DIRECT = {
    name: name.title()
    for name in ("add", "mul", "div", "pow", "min", "max", "mod", "sqrt", "exp", "log", "not", "and", "or")
} | {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}


class SizeEmitter:
    """Each expression is a vector of one element, as that is what shapes are concatenated from."""

    def __init__(
        self, add: Callable[..., Any], value_of: Callable[[Value], ir.Value], outer: SizeEmitter | None
    ) -> None:
        self._add, self._value_of = add, value_of
        self._holders: dict[Expr, tuple[ir.Value, int]] = dict(outer._holders) if outer else {}
        self._made: dict[Any, ir.Value] = dict(outer._made) if outer else {}

    def offer(self, value: ir.Value, dims: Sequence[Sym]) -> None:
        for axis, size in enumerate(dims):
            if isinstance(size, Expr):
                self._holders.setdefault(size, (value, axis))

    def has(self, size: Sym) -> bool:
        return size in self._made or size in self._holders

    def tensor(self, content: np.ndarray, dtype: ir.DataType) -> ir.Value:
        elements = content.reshape(-1).tolist()
        if not any(isinstance(element, Expr) for element in elements):
            return builder.constant(content.astype(dtype.numpy()))
        key = (content.shape, dtype, tuple(elements))
        if key not in self._made:
            parts = [
                part
                for is_open, run in itertools.groupby(elements, lambda e: isinstance(e, Expr))
                for part in self._parts(list(run), is_open, dtype)
            ]
            flat = parts[0] if len(parts) == 1 else self._node(dtype, "Concat", *parts, axis=0, length=len(elements))
            if content.ndim != 1:
                flat = (
                    self._add("Reshape", flat, np.array(content.shape, np.int64))
                    if content.ndim
                    else self._add("Squeeze", flat, [0])
                )
            self._made[key] = flat
        return self._made[key]

    def _parts(self, run: list[Sym], is_open: bool, dtype: ir.DataType) -> list[ir.Value]:
        return (
            [self._vector(each, dtype) for each in run] if is_open else [builder.constant(np.array(run, dtype.numpy()))]
        )

    def _node(self, dtype: ir.DataType, op_type: str, *inputs: Any, length: int = 1, **attrs: Any) -> ir.Value:
        value: ir.Value = self._add(op_type, *inputs, **attrs)
        value.type, value.shape = ir.TensorType(dtype), ir.Shape([length])
        return value

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self._node(dtype, "Cast", value, to=int(dtype))

    def _vector(self, size: Sym, dtype: ir.DataType | None = None) -> ir.Value:
        dtype = dtype or _TYPES[kind_of(size)]
        if not isinstance(size, Expr):
            return builder.constant(np.array([size], dtype.numpy()))
        if size not in self._made:
            self._made[size] = self._compute(size)
        return self._cast(self._made[size], dtype)

    def _compute(self, size: Expr) -> ir.Value:
        dtype = _TYPES[size.kind]
        if size in self._holders or size.op == "dim":
            holder, axis = self._holders.get(size) or (self._value_of(size.args[0]), size.args[1])
            return self._node(INT64, "Shape", holder, start=axis, end=axis + 1)
        if size.op == "item":
            return self._node(dtype, "Unsqueeze", self._value_of(size.args[0]), [0])
        if size.op == "where":
            return self._node(
                dtype, "Where", self._vector(size.args[0]), *(self._vector(arg, dtype) for arg in size.args[1:])
            )
        first, *rest = operands = [self._vector(arg) for arg in size.args]
        match size.op:
            case "mod" | "floordiv" if size.kind is float:
                node = functools.partial(self._node, DOUBLE)
                left = node("Mod", *operands, fmod=1)
                opposed = self._node(BOOL, "Less", node("Mul", left, *rest), [0.0])
                left = node("Where", opposed, node("Add", left, *rest), left)
                return left if size.op == "mod" else node("Round", node("Div", node("Sub", first, left), *rest))
            case "float" | "trunc":
                return self._cast(first, dtype)
            case "floor" | "ceil" | "round":
                return self._cast(self._node(DOUBLE, size.op.title(), first), INT64)
            case "floordiv":
                if min(sym.bounds(arg)[0] for arg in size.args) < 0:  # ONNX's Div rounds towards zero
                    first = self._node(INT64, "Sub", first, self._node(INT64, "Mod", *operands))
                return self._node(INT64, "Div", first, *rest)
            case "log2":
                # A quotient of logarithms can be a last bit off at a power of two, where it must be whole.
                inexact = self._node(DOUBLE, "Div", self._node(DOUBLE, "Log", first), [math.log(2)])
                return self._node(DOUBLE, "Sub", self._node(DOUBLE, "Add", inexact, [4096.0]), [4096.0])
            case "sin" | "cos":
                return self._cast(self._node(FLOAT, size.op.title(), self._cast(first, FLOAT)), DOUBLE)
        apply = functools.partial(self._node, dtype, _DIRECT[size.op])
        return functools.reduce(apply, rest, first) if rest else apply(first)
