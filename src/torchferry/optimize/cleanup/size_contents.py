"""The elements of the small tensors in which a graph computes with sizes.

For x of shape [n, 3, h], the content of `Mul(Gather(Shape(x), [0, 2]), 2)` is `[2 * n, 2 * h]`. A content is an array
of objects: Python's integers and bools, and size expressions. Arithmetic is followed only in int64, and only on what
comes from sizes and constants. Other numbers may overflow, and the algebra knows nothing of that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.capture.ir.values import Value as Tensor
from torchferry.graph import folding
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym

#: A tensor with more elements than this is data. The longest list of sizes is a Pad's, with two for each axis.
LONGEST_CONTENT = 32
#: A larger constant is no size. It may be "to the end" in a Slice, or the factor of a hash.
_LARGEST_SIZE = 2**31 - 1
_INTEGERS = (DataType.INT32, DataType.INT64)


def _divide(a: Sym, b: Sym) -> Sym:
    """ONNX rounds towards zero, which is Python's `//` where nothing is negative."""
    if b == 0 or min(sym.bounds(a)[0], sym.bounds(b)[0]) < 0:
        return None
    return sym.floordiv(a, b)


def _remainder(a: Sym, b: Sym, fmod: int = 0) -> Sym:
    if b == 0 or (fmod and _divide(a, b) is None):
        return None
    return sym.mod(a, b)


#: Each gives one element, or None if that has no formula.
_ELEMENTWISE: dict[str, Callable[..., Sym]] = {
    "Abs": sym.absolute,
    "Add": sym.add,
    "And": sym.all_of,
    "Div": _divide,
    "Equal": sym.eq,
    "Greater": sym.gt,
    "GreaterOrEqual": sym.ge,
    "Less": sym.lt,
    "LessOrEqual": sym.le,
    "Max": sym.maximum,
    "Min": sym.minimum,
    "Mod": _remainder,
    "Mul": sym.mul,
    "Neg": sym.neg,
    "Not": sym.negate,
    "Or": sym.any_of,
    "Sub": sym.sub,
    "Where": sym.where,
}
_VARIADIC = ("Max", "Min")


def content_of(op_type: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]) -> np.ndarray | None:
    """The elements of a node's result, or None if they do not follow from what is known of its inputs."""
    x = inputs[0] if inputs else None
    if x is None:
        return None
    if op_type == "Shape":
        return np.array(x.dims[attrs.get("start") : attrs.get("end")], object)
    if op_type == "Size":
        return np.array(sym.product(x.dims), object)
    if any(operand is not None and operand.content is None for operand in inputs):
        return None
    if op_type in folding.MOVES:
        return _moved(op_type, inputs, attrs)
    if not all(operand is not None and _holds_sizes(operand) for operand in inputs):
        return None
    if op_type == "Cast":
        return _cast(x, attrs["to"])
    if any(operand is not None and operand.dtype not in (DataType.INT64, DataType.BOOL) for operand in inputs):
        return None
    if op_type == "ReduceProd" and x.rank == 1 and not attrs.get("noop_with_empty_axes"):
        return np.array(sym.product(x.as_list() or []), object)
    return _elementwise(op_type, inputs, attrs)


def _moved(op_type: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> np.ndarray | None:
    data_count = len(inputs) if op_type == "Concat" else 1
    data = [x.content.astype(object) for x in inputs[:data_count]]
    if any(x is not None and x.const_value is None for x in inputs[data_count:]):
        return None
    positions = [None if x is None else x.const_value for x in inputs[data_count:]]
    return folding.fold(op_type, [*data, *positions], attrs)


def _holds_sizes(x: Tensor) -> bool:
    for part in expr.subexpressions(*x.as_list() or []):
        if expr.is_data_dependent(part) or (not isinstance(part, Expr) and abs(part) > _LARGEST_SIZE):
            return False
    return True


def _cast(x: Tensor, to: int) -> np.ndarray | None:
    """Files from TensorFlow hold their shapes in int32. A product of sizes may not fit that, but a single size does."""
    assert x.content is not None
    if x.dtype not in _INTEGERS:
        return None
    if to == DataType.BOOL:
        return _map(lambda size: sym.ne(size, 0), [x.content])
    are_plain = all(not isinstance(size, Expr) or size.op == "axis" for size in x.as_list() or [])
    if to == DataType.INT64 or (to == DataType.INT32 and are_plain):
        return x.content.astype(object)
    return None


def _elementwise(op_type: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> np.ndarray | None:
    function = _ELEMENTWISE.get(op_type)
    if function is None or (op_type in _VARIADIC and len(inputs) != 2):
        return None
    return _map(lambda *elements: function(*elements, **attrs), [x.content for x in inputs])


def _map(function: Callable[..., Sym], operands: Sequence[np.ndarray]) -> np.ndarray:
    """Applies the function to each element of the broadcast operands, as Python numbers and expressions."""
    on_arrays = np.frompyfunc(function, len(operands), 1)
    return np.asarray(on_arrays(*(operand.astype(object) for operand in operands)), object)
