"""Reads the sizes in a graph back as expressions, so that a pass can prove something about them.

    Div(Add(Shape(x, start=2, end=3), [1]), [2])    is    (height + 1) // 2

Capture leaves the formula behind each name in a shape with the graph. In a graph from a file, a name only says which
sizes are equal. What cannot be read is an atom of its own, of which nothing is known.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from torchferry.graph.builder import EXAMPLE_SIZES, SIZE_FORMULAS, Value, constant_value, shape_of, shape_source
from torchferry.shapes import algebra, expr
from torchferry.shapes.expr import Sym

_BINARY: dict[str, Callable[[Sym, Sym], Sym]] = {
    "Add": algebra.add,
    "Sub": algebra.sub,
    "Mul": algebra.mul,
    "Max": algebra.maximum,
    "Min": algebra.minimum,
}


class SizeExpressions:
    """The expressions of one graph's sizes. A pass makes one, and each value is read only once."""

    def __init__(self, graph: ir.Graph) -> None:
        self._by_name: dict[Any, Sym] = {}
        for x in graph.inputs:
            self._by_name |= {size: expr.axis(size) for size in shape_of(x) or () if isinstance(size, str)}
        self._by_name |= graph.meta.get(SIZE_FORMULAS, {})
        self._by_value: dict[Value, Sym | None] = {}
        self._example: dict[str, int] = graph.meta.get(EXAMPLE_SIZES, {})

    def pixels_in_example(self, x: Value, shortest_axis: int = 0) -> int | None:
        """How many pixels a feature map has when the model runs on its example. None if that is not known.

        With `shortest_axis`, each dynamic axis of the example is first enlarged to at least that size.
        """
        if x.shape is None:
            return None
        evaluate = expr.Evaluator({name: max(size, shortest_axis) for name, size in self._example.items()})
        try:
            return math.prod(evaluate(self.of_axis(x, axis)) for axis in range(2, len(x.shape)))
        except KeyError:
            return None

    def of_axis(self, x: Value, axis: int) -> Sym:
        """The size of an axis of a tensor whose rank is known."""
        assert x.shape is not None
        size = x.shape[axis]
        if isinstance(size, int):
            return size
        unknown = expr.make("dim", int, x, axis)
        if size.value is None:
            return unknown
        return self._by_name.setdefault(size.value, unknown)

    def of_entry(self, entry: Any) -> Sym | None:
        """What an entry of `builder.entries` stands for. None if that takes more than arithmetic on sizes."""
        if not isinstance(entry, Value):
            return entry
        if entry not in self._by_value:
            self._by_value[entry] = self._read(entry)
        return self._by_value[entry]

    def _read(self, value: Value) -> Sym | None:
        if value.dtype != ir.DataType.INT64 or shape_of(value) not in ([], [1]):
            return None
        array = constant_value(value)
        if array is not None:
            return array.item()
        source = shape_source(value)
        if source is not None:
            return self.of_axis(*source)
        node = value.producer()
        if node is None or len(node.inputs) != 2 or node.op_type not in ("Div", "Mod", *_BINARY):
            return None
        x, y = map(self.of_entry, node.inputs)
        if x is None or y is None:
            return None
        if node.op_type in _BINARY:
            return _BINARY[node.op_type](x, y)
        if not isinstance(y, int) or y <= 0 or node.attributes.get_int("fmod"):
            return None
        if node.op_type == "Mod":
            return algebra.mod(x, y)
        # Div rounds towards zero.
        rounded_down = algebra.floordiv(x, y)
        rounded_up = algebra.neg(algebra.floordiv(algebra.neg(x), y))
        return algebra.where(algebra.ge(x, 0), rounded_down, rounded_up)
