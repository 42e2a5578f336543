"""Computes the nodes whose inputs are all known now: constants, and vectors of sizes.

ncnn has neither integers nor a Shape layer, so this is how the arithmetic on sizes leaves a graph. An array of sizes
has the dtype `object`, and holds numbers and the expressions of `shapes/`:

    Concat([-1], Div(Shape(x, start=2), 2))        array([-1, height // 2, width // 2])

Constants are folded whatever their size, since the alternative is to compute them on every run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import folding
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, kind_of


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: np.ndarray, axes: np.ndarray, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        return function(x, tuple(axes), keepdims=bool(keepdims)).astype(x.dtype)

    return reduce


def _expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """The result shares its memory, so `elementwise.py` can see that it is repeated."""
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


_MOVES: dict[str, Callable[..., Any]] = folding.MOVES | {"Expand": _expand, "Tile": np.tile}
_ON_CONSTANTS: dict[str, Callable[..., Any]] = (
    folding.ARITHMETIC
    | _MOVES
    | {
        "Exp": np.exp,
        "Log": np.log,
        "MatMul": np.matmul,
        "Pow": lambda x, y: np.power(x, y).astype(x.dtype),
        "Reciprocal": np.reciprocal,
        "ReduceMax": _reduction(np.max),
        "ReduceMean": _reduction(np.mean),
        "ReduceMin": _reduction(np.min),
        "ReduceProd": _reduction(np.prod),
        "ReduceSum": _reduction(np.sum),
    }
)


def _divide(x: Sym, y: Sym) -> Sym:
    """ONNX rounds an integer quotient toward zero."""
    if kind_of(x) is float:
        return sym.div(x, y)
    if sym.bounds(x)[0] >= 0 and sym.bounds(y)[0] >= 0:
        return sym.floordiv(x, y)
    return sym.trunc(sym.div(x, y))


def _remainder(x: Sym, y: Sym, fmod: int = 0) -> Sym:
    if not fmod:
        return sym.mod(x, y)
    return sym.sub(x, sym.mul(y, sym.trunc(_divide(x, y))))


def _cast(x: Sym, to: int) -> Sym:
    if to == ir.DataType.BOOL:
        return x if kind_of(x) is bool else sym.ne(x, 0)
    if ir.DataType(to).is_floating_point():
        return sym.to_float(x)
    return sym.trunc(x)


_ON_SIZES: dict[str, Callable[..., Sym]] = {
    "Abs": sym.absolute,
    "Add": sym.add,
    "And": sym.all_of,
    "Cast": _cast,
    "Ceil": lambda x: sym.to_float(sym.ceil(x)),
    "Div": _divide,
    "Equal": sym.eq,
    "Floor": lambda x: sym.to_float(sym.floor(x)),
    "Greater": sym.gt,
    "GreaterOrEqual": sym.ge,
    "Less": sym.lt,
    "LessOrEqual": sym.le,
    "Max": lambda *sizes: functools.reduce(sym.maximum, sizes),
    "Min": lambda *sizes: functools.reduce(sym.minimum, sizes),
    "Mod": _remainder,
    "Mul": sym.mul,
    "Neg": sym.neg,
    "Not": sym.negate,
    "Or": sym.any_of,
    "Sqrt": functools.partial(sym.function, "sqrt"),
    "Sub": sym.sub,
    "Where": sym.where,
}
_REDUCTIONS_OF_SIZES = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
#: Arithmetic on more elements than this is no arithmetic on shapes, and is left to layers.
_MOST_SIZES = 64


def evaluate(op_type: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> np.ndarray | None:
    """Returns the result of a node whose inputs are arrays or None, or None if it needs layers."""
    holds_sizes = [x is not None and x.dtype == object for x in inputs]
    if not any(holds_sizes):
        return _on_constants(op_type, inputs, attrs)
    if op_type == "Concat":
        return np.concatenate([x.astype(object) for x in inputs], attrs["axis"])
    if op_type == "Gather" and holds_sizes[1] and inputs[0].shape[attrs.get("axis", 0)] == 1:
        # There is nothing to choose. This is how a graph tests a guard, which `valid_for` then stands in for.
        return evaluate(op_type, [inputs[0], np.zeros(inputs[1].shape, np.int64)], attrs)
    if op_type in _MOVES and not any(holds_sizes[1:]):
        return sizes_array(_MOVES[op_type](*inputs, **attrs))
    if op_type in _REDUCTIONS_OF_SIZES and inputs[0].ndim == 1:
        total = functools.reduce(_ON_SIZES[_REDUCTIONS_OF_SIZES[op_type]], inputs[0])
        return sizes_array(total).reshape([1] * attrs.get("keepdims", 1))
    if op_type in _ON_SIZES and np.broadcast(*inputs).size <= _MOST_SIZES:
        function = np.frompyfunc(functools.partial(_ON_SIZES[op_type], **attrs), len(inputs), 1)
        return sizes_array(function(*(x.astype(object) for x in inputs)))
    return None


def _on_constants(op_type: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> np.ndarray | None:
    if op_type not in _ON_CONSTANTS or attrs.get("mode", "constant") != "constant":
        return None
    if op_type == "Pad" and (inputs[1] < 0).any():
        return None
    with np.errstate(all="ignore"):
        result = _ON_CONSTANTS[op_type](*inputs, **attrs)
    return None if result is None else np.asarray(result)


def sizes_array(sizes: Any) -> np.ndarray:
    """Returns a size, or a nested sequence of them, as an array. Without an expression in it, that is a constant."""
    array = np.array(sizes, object)
    if any(isinstance(size, Expr) for size in array.flat):
        return array
    if not array.size:
        return array.astype(np.int64)
    numbers = np.array(array.tolist())
    return numbers.astype(np.float32) if numbers.dtype.kind == "f" else numbers
