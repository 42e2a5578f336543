"""Computes an operator while tracing, where its inputs are constants or size expressions.

Translations are full of arithmetic on shapes. If that stayed in the graph, shape inference would lose track of a size
as soon as it went through a tensor. So a small tensor of sizes keeps its elements as expressions, and operators on it
are computed on those. With `x` of shape [n, 3, h]:

    op.Shape(x)                             [n, 3, h]
    op.Gather(op.Shape(x), 2)               h
    op.Mul(op.Shape(x), [1, 2, 2])          [n, 6, 2 * h]
    op.ReduceProd(op.Shape(x), keepdims=0)  3 * n * h

A folded value equals the operator's result for every size, so folding never adds a guard.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from torchferry.capture.ir.values import Value
from torchferry.graph import folding
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym

if TYPE_CHECKING:
    from torchferry.capture.ir.builder import GraphBuilder

#: The operators on sizes whose result is a bool.
PREDICATES: dict[str, Callable[..., Sym]] = {
    "Equal": sym.eq,
    "Less": sym.lt,
    "Greater": sym.gt,
    "LessOrEqual": sym.le,
    "GreaterOrEqual": sym.ge,
    "And": sym.all_of,
    "Or": sym.any_of,
    "Not": sym.negate,
}
_ELEMENTWISE: dict[str, Callable[..., Sym]] = PREDICATES | {
    "Add": sym.add,
    "Sub": sym.sub,
    "Mul": sym.mul,
    "Div": lambda a, b: sym.trunc(sym.div(a, b)),
    "Mod": sym.mod,
    "Neg": sym.neg,
    "Abs": sym.absolute,
    "Min": sym.minimum,
    "Max": sym.maximum,
    "Where": sym.where,
}

# Each expression that is left in the end costs nodes of its own in the graph, so only small tensors are folded.
_MAX_MOVED_ELEMENTS = 64
_MAX_COMPUTED_ELEMENTS = 16
#: Beyond this many elements, one node that broadcasts a scalar is cheaper than an expression for each element.
_MAX_BROADCAST_ELEMENTS = 4


def fold(op: GraphBuilder, op_type: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> Value | None:
    """The result of an operator with one output, or None if it has to be a node. An absent input is None."""
    if op_type == "Shape":
        return op.literal(inputs[0].dims[attrs.get("start") : attrs.get("end")], ir.DataType.INT64)
    if op_type == "Size":
        return op.literal(sym.product(inputs[0].dims), ir.DataType.INT64)
    if any(x is not None and x.content is None for x in inputs):
        return None
    if _are_constant(inputs):
        return _fold_constants(op, op_type, inputs, attrs)
    data_count = len(inputs) if op_type == "Concat" else 1
    if op_type in folding.MOVES and _are_constant(inputs[data_count:]):
        return _fold_data_movement(op, op_type, inputs[:data_count], inputs[data_count:], attrs)
    return _fold_size_arithmetic(op, op_type, inputs, attrs)


def _are_constant(inputs: Sequence[Value | None]) -> bool:
    return all(x is None or x.const_value is not None for x in inputs)


def _arrays(constants: Sequence[Value | None]) -> list[np.ndarray | None]:
    return [None if x is None else x.const_value for x in constants]


def _fold_constants(op: GraphBuilder, op_type: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> Value | None:
    result = folding.fold(op_type, _arrays(inputs), attrs)
    if result is None:
        return None
    name = inputs[0].name if result.size > 1 else None  # a transposed weight, say, keeps the name of its parameter
    return op.constant(result, name)


def _fold_data_movement(
    op: GraphBuilder, op_type: str, data: Sequence[Any], parameters: Sequence[Value | None], attrs: dict[str, Any]
) -> Value | None:
    """Folds an operator that only moves elements. NumPy moves expressions as it does numbers, in an object array."""
    if any(x.content.size > _MAX_MOVED_ELEMENTS for x in data):
        return None
    arrays = [x.content.astype(object) for x in data] + _arrays(parameters)
    result = folding.fold(op_type, arrays, attrs)
    if result is None or result.size > _MAX_MOVED_ELEMENTS:
        return None
    return op.literal(result, data[0].dtype)


def _fold_size_arithmetic(op: GraphBuilder, op_type: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> Value | None:
    """Folds integer and boolean arithmetic by the algebra of size expressions."""
    if not all(_is_small_size_tensor(x) for x in inputs):
        return None
    if attrs.get("fmod"):  # the algebra has only Python's remainder
        return None
    if op_type == "ReduceProd" and inputs[0].rank == 1:
        shape = [1] if attrs.get("keepdims", 1) else []
        return op.literal(np.full(shape, sym.product(inputs[0].as_list()), object), ir.DataType.INT64)
    if op_type not in _ELEMENTWISE or (op_type in ("Min", "Max") and len(inputs) != 2):
        return None
    element_counts = [x.content.size for x in inputs]
    if min(element_counts) == 1 and max(element_counts) > _MAX_BROADCAST_ELEMENTS:
        return None
    elementwise = np.frompyfunc(_ELEMENTWISE[op_type], len(inputs), 1)
    result = elementwise(*(x.content.astype(object) for x in inputs))
    return op.literal(result, ir.DataType.BOOL if op_type in PREDICATES else inputs[-1].dtype)


def _is_small_size_tensor(x: Value | None) -> bool:
    if x is None or x.content is None:
        return False
    return x.dtype in (ir.DataType.INT64, ir.DataType.BOOL) and x.content.size <= _MAX_COMPUTED_ELEMENTS
