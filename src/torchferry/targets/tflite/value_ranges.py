"""Bounds the elements of each value in a translated graph, by interval arithmetic.

    i = ArgMax(x[4], 0)      0 to 3
    j = Add(Mul(i, 5), 1)    1 to 16
    k = Add(ids, 1)          anything, if `ids` is an input

A value that no rule covers has the range of its type, and so has one whose arithmetic may overflow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.targets.int32 import INT32_MAX

#: For each operator that only moves or selects elements, the inputs that those come from.
ELEMENT_SOURCES = {
    **dict.fromkeys(["BroadcastTo", "ExpandDims", "GatherV2", "Identity", "Max", "Min", "MirrorPad"], slice(1)),
    **dict.fromkeys(["Reshape", "Squeeze", "StridedSlice", "Tile", "Transpose"], slice(1)),
    **dict.fromkeys(["Fill", "SelectV2"], slice(1, None)),
    "ConcatV2": slice(-1),
}


class Range(NamedTuple):
    """The least and the greatest element that a value can hold. A float may be NaN besides."""

    low: Any
    high: Any

    def __contains__(self, other: Any) -> bool:
        return bool(self.low <= other.low and other.high <= self.high)


INT32 = Range(-INT32_MAX - 1, INT32_MAX)
#: TFLite has no larger size. Nor is a loop taken to run more often.
_INDEX = Range(0, INT32_MAX - 1)
_ANY = Range(-math.inf, math.inf)


class ValueRanges:
    """The ranges in one graph and its subgraphs, as they are when it is made."""

    def __init__(self, graph: ir.Graph) -> None:
        self._ranges: dict[Value, Range] = {}
        for node in graph.all_nodes():
            if node.op_type == "While":  # `lower/loops.py` makes the second carried value the counter.
                self._ranges[node.attributes["body"].as_graph().inputs[1]] = _INDEX
                self._ranges[node.outputs[1]] = _INDEX
            elif node.op_type == "TopKV2":
                self._ranges[node.outputs[1]] = _positions(node.inputs[0], -1)
            elif node.op_type == "NonMaxSuppressionV4":
                self._ranges[node.outputs[0]] = _INDEX
            else:
                found = self._of_result(node)
                if found in _of_type(node.outputs[0]):
                    self._ranges[node.outputs[0]] = found

    def __getitem__(self, value: Any) -> Range:
        array = constant_value(value)
        if array is not None and array.size and not math.isnan(array.min()):
            return Range(array.min().item(), array.max().item())
        return self._ranges.get(value) or _of_type(value)

    def _of_result(self, node: Any) -> Range:
        if node.op_type == "SelectV2":
            return _union([self._where_selected(*node.inputs[:2]), self[node.inputs[2]]])
        if node.op_type in ELEMENT_SOURCES:
            return _union([self[x] for x in node.inputs[ELEMENT_SOURCES[node.op_type]]])
        match node.op_type:
            case "ArgMax" | "ArgMin":
                return _positions(node.inputs[0], node.inputs[1].const_value.numpy().item())
            case "Shape" | "Where":
                return _INDEX
            case "Pad":
                return _union([self[node.inputs[0]], Range(0, 0)])
            case "Range":
                return _union([self[x] for x in node.inputs[:2]])
            case "Cast":
                return _widened(self[node.inputs[0]], node)
            case "Relu":
                return Range(*(max(end, 0) for end in self[node.inputs[0]]))
            case "Maximum" | "Minimum":
                extreme = max if node.op_type == "Maximum" else min
                return Range(*map(extreme, *(self[x] for x in node.inputs)))
        dtype = node.outputs[0].dtype
        return self._of_integer_arithmetic(node) if dtype is not None and dtype.is_integer() else _ANY

    def _where_selected(self, condition: Value, if_true: Value) -> Range:
        """`Select(x > low, Minimum(x, high), low)` is how lowering clamps a position that may be NaN."""
        test = condition.producer()
        cap = if_true.producer()
        if test is None or cap is None or (test.op_type, cap.op_type) != ("Greater", "Minimum"):
            return self[if_true]
        if test.inputs[0] is not cap.inputs[0]:
            return self[if_true]
        return Range(min(self[test.inputs[1]].low, self[cap.inputs[1]].low), self[if_true].high)

    def _of_integer_arithmetic(self, node: Any) -> Range:
        match node.op_type, [self[x] for x in node.inputs if x is not None]:
            case "Add", [a, b]:
                return Range(a.low + b.low, a.high + b.high)
            case "Sub", [a, b]:
                return Range(a.low - b.high, a.high - b.low)
            case "Mul", [a, b]:
                products = [x * y for x in a for y in b]
                return Range(min(products), max(products))
            case "Neg", [a]:
                return Range(-a.high, -a.low)
            case "Div", [a, b] if b.low > 0:
                return _union([a, Range(0, 0)])
            case "FloorMod", [_, b] if b.low > 0:
                return Range(0, b.high - 1)
            case (("Sum" | "Cumsum"), [a, _]):
                count = _most_elements(node.inputs[0])
                return Range(min(a.low, 0) * count, max(a.high, 0) * count)
        return _ANY


def _union(ranges: Sequence[Range]) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


def _of_type(value: Value) -> Range:
    if value.dtype == ir.DataType.BOOL:
        return Range(0, 1)
    if value.dtype is not None and value.dtype.is_integer():
        return Range(int(value.dtype.min), int(value.dtype.max))
    return _ANY


def _widened(before: Range, cast: ir.Node) -> Range:
    """Returns a range that holds the elements after any rounding that the Cast does."""
    dtype = cast.outputs[0].dtype
    if dtype is None or dtype == ir.DataType.BOOL or math.isinf(before.low) or math.isinf(before.high):
        return _ANY
    if dtype.is_integer():
        return Range(math.floor(before.low), math.ceil(before.high))
    is_exact = dtype.bitwidth >= 32 and before in Range(-(2**24), 2**24)
    return Range(math.floor(before.low), math.ceil(before.high)) if is_exact else _ANY


def _positions(x: Any, axis: int) -> Range:
    size = None if x.shape is None else x.shape[axis]
    return Range(0, max(size - 1, 0)) if isinstance(size, int) else _INDEX


def _most_elements(x: Value) -> int:
    if x.shape is None or not x.shape.is_static():
        return INT32_MAX
    return math.prod(x.shape.numpy())
