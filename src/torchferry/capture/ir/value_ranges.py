"""Bounds the elements of an integer tensor, from the operators that compute it.

The indices that `topk` picks among 8 scores lie in [0, 7]. So their `bincount` has at most 8 bins, and with
`minlength=8` it has exactly 8, although its length is read from the data. A bound holds for every input, but it need
not be tight.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from torchferry.capture.ir import scalar_formulas
from torchferry.capture.ir.values import RESHAPES, Value
from torchferry.shapes import expr, intervals
from torchferry.shapes.expr import Sym
from torchferry.shapes.intervals import Interval

_UNBOUNDED: Interval = (-math.inf, math.inf)
#: Narrower types would wrap around too easily.
_DTYPES = (ir.DataType.INT64, ir.DataType.INT32)
_LARGEST_BOUND = 2**30  # the sum of two such numbers fits both types
_MAX_DEPTH = 16  # operators between the indices and their use
_MAX_CONSTANT_SIZE = 1024  # elements; a larger table is not worth a pass

#: Each element of their result is an element of their first operand.
_SELECTING = RESHAPES | {
    "Cast", "Expand", "Gather", "GatherElements", "GatherND", "Identity", "ReduceMax", "ReduceMin", "Slice", "Tile",
    "TopK", "Transpose",
}  # fmt: skip


def item_of(scalar: Value, kind: type) -> Sym:
    """The expression for the number in a 0-d tensor. It is a constant if the bounds leave only one."""
    formula = scalar_formulas.integer_in(scalar)
    if formula is not None:
        return formula
    low, high = element_bounds(scalar)
    if low == high:
        return int(low)
    item = expr.make("item", kind, scalar)
    item.bounds = (low, high)
    return item


def element_bounds(value: Value, depth: int = _MAX_DEPTH) -> Interval:
    """An interval that holds every element."""
    if value.dtype not in _DTYPES or value.node.domain or depth == 0:
        return _UNBOUNDED
    low, high = _bounds_by_operator(value, depth - 1)
    if value.node.op in ("Add", "Cast") and max(-low, high) > _LARGEST_BOUND:
        return _UNBOUNDED
    return low, high


def _bounds_by_operator(value: Value, depth: int) -> Interval:
    node = value.node
    if value.const_value is not None and 0 < value.const_value.size <= _MAX_CONSTANT_SIZE:
        return int(value.const_value.min()), int(value.const_value.max())
    if node.op in ("ArgMax", "ArgMin"):
        return _index_bounds(value, node.attrs.get("axis", 0))
    if node.op == "TopK" and value is node.outputs[1]:
        return _index_bounds(value, node.attrs.get("axis", -1))
    if node.op in _SELECTING:
        return element_bounds(value.first_input, depth)
    if node.op == "Pad" and len(node.inputs) == 2:  # with zeros, or with its own elements
        low, high = element_bounds(value.first_input, depth)
        return min(low, 0), max(high, 0)
    if node.op not in ("Add", "Max", "Min") or len(node.inputs) != 2:
        return _UNBOUNDED
    # One operand is a constant, so the walk stays a chain.
    operand, constant = node.inputs
    if operand is None or constant is None or constant.const_value is None:
        return _UNBOUNDED
    lows, highs = zip(element_bounds(operand, depth), element_bounds(constant))
    if node.op == "Add":
        return sum(lows), sum(highs)
    if node.op == "Max":
        return max(lows), max(highs)
    return min(lows), min(highs)


def _index_bounds(indices: Value, axis: int) -> Interval:
    _, longest = intervals.bounds(indices.first_input.dims[axis])
    return 0, longest - 1
