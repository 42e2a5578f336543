"""The builder with which the clean-up's rules write nodes, and the table of those rules.

A rule has the signature of its operator, as those in `lower/` do. It returns the value that replaces the node's
result, or None to pass the node on to the next rule:

    @simplifies("Cast")
    def cast_to_own_type(op, x, *, to, **_):
        return x if x.dtype == to else None
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from torchferry.capture.ir.values import Dims
from torchferry.graph import operators
from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.optimize.cleanup.symbolic_shapes import SymbolicShapes
from torchferry.optimize.patterns import is_private, made_by

Rule = Callable[..., Value | None]

#: The rules for each operator, in the order in which they are tried.
RULES: dict[str, list[Rule]] = collections.defaultdict(list)
#: A key in the `meta` of a node that may be there to fail. No rule replaces such a node, or reads past it.
IS_ASSERTION = "is_assertion"


def simplifies(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            RULES[op_type].append(rule)
        return rule

    return register


class Rewriter(Builder):
    """Writes the replacement of one node, the anchor, and finds the shapes of what it writes."""

    def __init__(self, anchor: ir.Node, shapes: SymbolicShapes) -> None:
        super().__init__(anchor)
        self.shapes = shapes

    @property
    def result_dims(self) -> Dims | None:
        return self.shapes.dims(self.anchor.outputs[0])

    def keeps_shape_of(self, x: Value) -> bool:
        """Whether the anchor's result has the shape of x at every size."""
        return self.result_dims is not None and self.result_dims == self.shapes.dims(x)

    def emit(self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], count: int) -> Sequence[Value]:
        results = super().emit(op_type, inputs, attrs, count)
        node = results[0].producer()
        assert node is not None
        self.shapes.infer(node)
        return results


def producer(value: Value | None, *op_types: str) -> Any:
    """The node that made the value, if it is one of these canonical operators, and a rule may take it in."""
    node = made_by(value, *op_types)
    if node is None or not operators.is_canonical(node) or IS_ASSERTION in node.meta:
        return None
    return node


def private_producer(value: Value, *op_types: str) -> Any:
    """Like `producer`, but only if the value has one reader. Taking the node into that reader then saves a node."""
    return producer(value, *op_types) if is_private(value) else None


def integers(value: Value | None) -> list[int] | None:
    """The elements of a constant, such as a list of axes."""
    array = constant_value(value)
    return None if array is None else array.reshape(-1).tolist()
