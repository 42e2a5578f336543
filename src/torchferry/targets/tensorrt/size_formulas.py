"""Computes a size inside a graph from the sizes of the graph's inputs, without running what has that size.

Capture knows that the axis which it calls `size_3` is `(height + 1) // 2`, and leaves that with the graph. In a graph
from a file, only the inputs' own axes are known.
"""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from torchferry.graph.builder import SIZE_FORMULAS, shape_of
from torchferry.lower.builder import LoweringBuilder
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym

#: The operations on sizes that are one ONNX operator for any number of operands.
_OPERATORS = {
    "add": "Add", "mul": "Mul", "min": "Min", "max": "Max", "mod": "Mod",
    "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "and": "And", "or": "Or",
}  # fmt: skip


class SizeFormulas:
    """The formulas of one model, by the names in its shapes."""

    def __init__(self, graph: ir.Graph) -> None:
        #: An input and an axis of it, for the name of each dynamic axis.
        self._axes: dict[str, tuple[ir.Value, int]] = {}
        for x in graph.inputs:
            self._axes |= {size: (x, axis) for axis, size in enumerate(shape_of(x) or ()) if isinstance(size, str)}
        self._formulas: dict[Any, Sym] = {name: expr.axis(name) for name in self._axes}
        self._formulas |= graph.meta.get(SIZE_FORMULAS, {})

    def of(self, size: int | str | None) -> Sym:
        """Returns a number or an expression that `compute` takes, or else None."""
        if isinstance(size, int):
            return size
        formula = self._formulas.get(size)
        if formula is None or not all(map(self._is_computable, expr.subexpressions(formula))):
            return None
        return formula

    def compute(self, op: LoweringBuilder, formula: Sym) -> Any:
        """Writes a formula, as a vector of one element."""
        if not isinstance(formula, Expr):
            return op.shape(formula)
        if formula.op == "axis":
            return op.size(*self._axes[formula.args[0]])
        operands = [self.compute(op, argument) for argument in formula.args]
        match formula.op:
            case "where":
                return op.Where(*operands)
            case "not":
                return op.Not(*operands)
            case "floordiv":  # Div rounds towards zero.
                return op.Div(op.Sub(operands[0], op.Mod(*operands)), operands[1])
        return functools.reduce(functools.partial(op.call, _OPERATORS[formula.op]), operands)

    def _is_computable(self, part: Sym) -> bool:
        """The sizes on a path that is not taken are computed too, so a divisor must be a constant."""
        if not isinstance(part, Expr):
            return type(part) is int
        if part.op == "axis":
            return part.args[0] in self._axes
        if part.op in ("floordiv", "mod"):
            return isinstance(part.args[1], int) and part.args[1] > 0
        return part.op in ("where", "not", *_OPERATORS)
