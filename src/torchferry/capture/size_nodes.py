"""Writes the ONNX nodes that compute size expressions.

During capture a size is an expression such as `h // 2`, and costs no node. Nodes are needed only where a size is an
operand, as in a Reshape to `[batch, h // 2, 8]`. Each size is then read with Shape from a tensor that already has it,
or else computed from its parts:

    Concat(Shape(x, start=0, end=1), Div(Shape(x, start=2, end=3), [2]), [8])

Every expression becomes a vector of one element, since shapes are concatenated from those. The nodes follow Python's
arithmetic where ONNX's differs: floats are doubles, and division and remainder round down.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.capture.ir.builder import BOOL, DOUBLE, FLOAT, INT64
from torchferry.capture.ir.values import Value
from torchferry.graph import builder
from torchferry.shapes import algebra as sym
from torchferry.shapes import float32_forms, integer_forms
from torchferry.shapes.expr import Expr, Sym, kind_of

_DTYPE_OF_KIND = {int: INT64, float: DOUBLE, bool: BOOL}
#: The operations of expressions that are a single ONNX operator.
_ONNX_OPERATORS = {
    "add": "Add", "mul": "Mul", "div": "Div", "pow": "Pow", "min": "Min", "max": "Max", "mod": "Mod",
    "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos",
    "not": "Not", "and": "And", "or": "Or", "eq": "Equal", "lt": "Less", "le": "LessOrEqual",
}  # fmt: skip
_NARROW_FLOATS = {"float32": FLOAT, "float16": ir.DataType.FLOAT16}


class _TensorAxis(NamedTuple):
    """An axis of a tensor in the graph, from which Shape can read a size."""

    tensor: ir.Value
    axis: int


class SizeEmitter:
    """Computes sizes in one ONNX graph, each at most once. The writer of that graph owns it.

    `add_node(op_type, *inputs, **attrs)` appends a node to the graph, and `onnx_value` looks up a captured value there.
    """

    def __init__(self, add_node: Callable[..., ir.Value], onnx_value: Callable[[Value], ir.Value]) -> None:
        self._add_node = add_node
        self._onnx_value = onnx_value
        self._sources: MutableMapping[Expr, _TensorAxis] = {}
        self._vectors: MutableMapping[Expr, ir.Value] = {}
        self._tensors: MutableMapping[Hashable, ir.Value] = {}

    def inherit(self, outer: SizeEmitter) -> None:
        """Lets a subgraph use what the graph around it has so far. A copy for each of n Ifs would be quadratic."""
        self._sources = collections.ChainMap({}, outer._sources)
        self._vectors = collections.ChainMap({}, outer._vectors)
        self._tensors = collections.ChainMap({}, outer._tensors)

    def register(self, tensor: ir.Value, dims: Sequence[Sym]) -> None:
        """Notes that these sizes can be read from this tensor. The first tensor to have a size stays its source."""
        for axis, size in enumerate(dims):
            if isinstance(size, Expr):
                self._sources.setdefault(size, _TensorAxis(tensor, axis))

    def is_available(self, size: Sym) -> bool:
        """Whether the size has been computed already, or can be read from a tensor."""
        return size in self._vectors or size in self._sources

    def tensor(self, content: np.ndarray, dtype: ir.DataType) -> ir.Value:
        """The tensor for an array of numbers and expressions."""
        elements = content.reshape(-1).tolist()
        if not any(isinstance(element, Expr) for element in elements):
            return builder.constant(content.astype(dtype.numpy()))
        key = (content.shape, dtype, tuple(elements))
        if key not in self._tensors:
            tensor = self._concatenate(elements, dtype)
            if content.ndim == 0:
                tensor = self._add_node("Squeeze", tensor, [0])
            elif content.ndim > 1:
                tensor = self._add_node("Reshape", tensor, np.array(content.shape, np.int64))
            self._tensors[key] = tensor
        return self._tensors[key]

    def _concatenate(self, elements: Sequence[Sym], dtype: ir.DataType) -> ir.Value:
        """The vector of these elements. Each run of plain numbers becomes one constant."""
        parts = []
        for is_symbolic, run in itertools.groupby(elements, lambda element: isinstance(element, Expr)):
            if is_symbolic:
                parts += [self._vector(size, dtype) for size in run]
            else:
                parts.append(builder.constant(np.array(list(run), dtype.numpy())))
        if len(parts) == 1:
            return parts[0]
        return self._node(dtype, "Concat", *parts, axis=0, length=len(elements))

    def _vector(self, size: Sym, dtype: ir.DataType | None = None) -> ir.Value:
        """The size as a vector of one element, by default in the type of its Python value."""
        dtype = dtype or _DTYPE_OF_KIND[kind_of(size)]
        if not isinstance(size, Expr):
            return builder.constant(np.array([size], dtype.numpy()))
        if size not in self._vectors:
            self._vectors[size] = self._compute(size)
        return self._cast(self._vectors[size], dtype)

    def _compute(self, size: Expr) -> ir.Value:
        dtype = _DTYPE_OF_KIND[size.kind]
        if size in self._sources:
            return self._read_size(*self._sources[size])
        match size.op:
            case "dim":
                value, axis = size.args
                return self._read_size(self._onnx_value(value), axis)
            case "item":
                return self._node(dtype, "Unsqueeze", self._onnx_value(size.args[0]), [0])
            case "where":
                test, x, y = size.args
                return self._node(dtype, "Where", self._vector(test), self._vector(x, dtype), self._vector(y, dtype))
        in_integers = integer_forms.integer_form(size)
        if in_integers is not None:
            return self._vector(in_integers, dtype)
        if size.op in float32_forms.ROUNDINGS:
            return self._rounded(size)
        return self._arithmetic(size, dtype)

    def _rounded(self, size: Expr) -> ir.Value:
        """Rounds in float32 where that gives the same integer, since engines have no float64."""
        [number] = size.args
        narrow = float32_forms.float32_form(number)
        dtype = DOUBLE if narrow is None else FLOAT
        x = self._vector(number if narrow is None else narrow, dtype)
        if size.op != "trunc":  # The cast does that.
            x = self._node(dtype, size.op.title(), x)
        return self._cast(x, INT64)

    def _arithmetic(self, size: Expr, dtype: ir.DataType) -> ir.Value:
        x, *others = [self._vector(arg) for arg in size.args]
        match size.op:
            case "mod" if size.kind is float:
                return self._float_mod(x, others[0])
            case "floordiv" if size.kind is float:
                multiple = self._node(DOUBLE, "Sub", x, self._float_mod(x, others[0]))
                return self._node(DOUBLE, "Round", self._node(DOUBLE, "Div", multiple, others[0]))
            case "floordiv":
                may_be_negative = min(sym.bounds(arg)[0] for arg in size.args) < 0
                if may_be_negative:  # ONNX's Div rounds towards zero, so the division is made exact first
                    x = self._node(INT64, "Sub", x, self._node(INT64, "Mod", x, others[0]))
                return self._node(INT64, "Div", x, others[0])
            case "float":
                return self._cast(x, dtype)
            case "log2":
                return self._log2(x)
            case "float32" | "float16":
                return self._cast(self._cast(x, _NARROW_FLOATS[size.op]), DOUBLE)
        op_type = _ONNX_OPERATORS[size.op]
        if not others:
            return self._node(dtype, op_type, x)
        for y in others:
            x = self._node(dtype, op_type, x, y)
        return x

    def _float_mod(self, x: ir.Value, y: ir.Value) -> ir.Value:
        """Python's `x % y`, which has the sign of y. ONNX's Mod on floats gives the sign of x."""
        remainder = self._node(DOUBLE, "Mod", x, y, fmod=1)
        signs_differ = self._node(BOOL, "Less", self._node(DOUBLE, "Mul", remainder, y), [0.0])
        return self._node(DOUBLE, "Where", signs_differ, self._node(DOUBLE, "Add", remainder, y), remainder)

    def _log2(self, x: ir.Value) -> ir.Value:
        """log(x) / log(2) can be a last bit off at a power of two, where the result must be whole."""
        estimate = self._node(DOUBLE, "Div", self._node(DOUBLE, "Log", x), [math.log(2)])
        nearest = self._node(DOUBLE, "Round", estimate)
        is_power = self._node(BOOL, "Equal", self._node(DOUBLE, "Pow", self._vector(2.0), nearest), x)
        return self._node(DOUBLE, "Where", is_power, nearest, estimate)

    def _read_size(self, tensor: ir.Value, axis: int) -> ir.Value:
        return self._node(INT64, "Shape", tensor, start=axis, end=axis + 1)

    def _cast(self, vector: ir.Value, dtype: ir.DataType) -> ir.Value:
        if vector.dtype == dtype:
            return vector
        return self._node(dtype, "Cast", vector, to=int(dtype))

    def _node(self, dtype: ir.DataType, op_type: str, *inputs: Any, length: int = 1, **attrs: Any) -> ir.Value:
        """Appends a node whose result is a vector of this type and length."""
        vector = self._add_node(op_type, *inputs, **attrs)
        vector.type = ir.TensorType(dtype)
        vector.shape = ir.Shape([length])
        return vector
