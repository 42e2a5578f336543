"""Writes size expressions as formulas of the SMT solver Z3.

Integer arithmetic is written exactly, with Python's rounding: `(h + 1) // 2 > 4` stays just that. A float is written
as a real number that lies within one rounding of the exact result, and a function such as `exp` as any real number.

Invariant: the formula allows every value that the expression can take, and perhaps more. So a formula without a
solution is a proof. A solution is only a candidate, which the caller has to check by evaluating the expression.
"""

from __future__ import annotations

import functools
import math
import operator
from fractions import Fraction
from typing import Any

import z3

from torchferry.shapes.expr import Expr, Sym
from torchferry.shapes.intervals import bounds

#: The relative error of one correctly rounded operation, for each operation that rounds.
_ROUNDING_ERRORS = dict.fromkeys(["add", "mul", "div", "sqrt"], Fraction(1, 2**53)) | {"float32": Fraction(1, 2**24)}
#: Every integer up to this is a float64.
_LARGEST_EXACT_INTEGER = 2**53
_COMPARISONS = {"eq": operator.eq, "lt": operator.lt, "le": operator.le}

Formula = Any


class Encoder:
    """Encodes expressions for one query. `side_conditions` must be asserted along with the formulas that it returns."""

    def __init__(self, context: z3.Context, largest_size: int) -> None:
        self._context = context
        self._largest_size = largest_size
        self._formulas: dict[Expr, Formula] = {}
        #: The variable of each axis that has occurred.
        self.axes: dict[str, Formula] = {}
        #: The bounds of the axes, and how each rounded float relates to its exact value.
        self.side_conditions: list[Formula] = []

    def encode(self, value: Sym) -> Formula:
        if not isinstance(value, Expr):
            return self._constant(value)
        if value not in self._formulas:
            self._formulas[value] = self._encode(value)
        return self._formulas[value]

    def _constant(self, number: bool | int | float) -> Formula:
        if isinstance(number, bool):
            return z3.BoolVal(number, self._context)
        if isinstance(number, int):
            return z3.IntVal(number, self._context)
        if not math.isfinite(number):
            return self._unknown(float)
        return z3.RealVal(str(Fraction(number)), self._context)

    def _encode(self, value: Expr) -> Formula:
        if value.op == "axis":
            return self._axis(*value.args)
        if value.op == "dim":
            size = self._unknown(int)
            self.side_conditions.append(size >= 0)
            return size
        if value.op == "item":
            return self._unknown(value.kind)
        operands = [self.encode(operand) for operand in value.args]
        if value.op in _COMPARISONS:
            return _COMPARISONS[value.op](*operands)
        match value.op:
            case "not":
                return z3.Not(*operands)
            case "and":
                return z3.And(*operands)
            case "or":
                return z3.Or(*operands)
            case "where":
                return z3.If(*operands)
            case "min":
                return z3.If(operands[0] <= operands[1], *operands)
            case "max":
                return z3.If(operands[0] >= operands[1], *operands)
        if value.kind is int:
            return self._integer(value, operands)
        if value.kind is float:
            return self._float(value, operands)
        return self._unknown(value.kind)

    def _axis(self, name: str, lowest: int, highest: float) -> Formula:
        variable = z3.Int(f"axis {name}", self._context)
        self.axes[name] = variable
        self.side_conditions += [variable >= lowest, variable <= int(min(highest, self._largest_size))]
        return variable

    def _integer(self, value: Expr, operands: list[Formula]) -> Formula:
        first = operands[0]
        match value.op:
            case "add":
                return z3.Sum(operands)
            case "mul":
                return z3.Product(operands)
            case "mod" if isinstance(value.args[1], int) and value.args[1] > 0 and _is_nonlinear(value.args[0]):
                return self._remainder(*value.args)
            case "floordiv" | "mod":
                return _divide(value, *operands)
            case "floor":
                return z3.ToInt(first)
            case "ceil":
                return -z3.ToInt(-first)
            case "trunc":
                return z3.If(first >= 0, z3.ToInt(first), -z3.ToInt(-first))
            case "round":  # Which way a half goes is left open.
                rounded = self._unknown(int)
                self.side_conditions.append(z3.Abs(2 * (z3.ToReal(rounded) - first)) <= 1)
                return rounded
        return self._unknown(int)

    def _remainder(self, dividend: Sym, divisor: int) -> Formula:
        """`(a * b) % 7` is `(a % 7) * (b % 7) % 7`, in which Z3 has only a few values to try."""
        if not isinstance(dividend, Expr) or dividend.op not in ("add", "mul"):
            return self.encode(dividend) % divisor
        combine = z3.Sum if dividend.op == "add" else z3.Product
        return combine([self._remainder(operand, divisor) for operand in dividend.args]) % divisor

    def _float(self, value: Expr, operands: list[Formula]) -> Formula:
        first = operands[0]
        match value.op:
            case "float":
                converted = z3.ToReal(first)
                return z3.If(z3.Abs(first) <= _LARGEST_EXACT_INTEGER, converted, self._rounded(converted, "add"))
            case "add":
                return self._rounded(functools.reduce(operator.add, operands), value.op)
            case "mul":
                return self._rounded(functools.reduce(operator.mul, operands), value.op)
            case "div":
                return self._rounded(first / operands[1], value.op)
            case "float32":
                return self._rounded(first, value.op)
            case "sqrt":
                root = self._unknown(float)
                self.side_conditions.append(z3.Implies(first >= 0, z3.And(root >= 0, root * root == first)))
                return self._rounded(root, value.op)
        return self._unknown(float)

    def _rounded(self, exact: Formula, operation: str) -> Formula:
        """Returns a number within one rounding of `exact`."""
        rounded = self._unknown(float)
        error = z3.RealVal(str(_ROUNDING_ERRORS[operation]), self._context)
        self.side_conditions.append(z3.Abs(rounded - exact) <= error * z3.Abs(exact))
        return rounded

    def _unknown(self, kind: type) -> Formula:
        make = {int: z3.FreshInt, float: z3.FreshReal, bool: z3.FreshBool}[kind]
        return make(ctx=self._context)


def _is_nonlinear(value: Sym) -> bool:
    """Whether a sum of products has a term in which two unknowns are multiplied."""
    if not isinstance(value, Expr):
        return False
    if value.op == "add":
        return any(map(_is_nonlinear, value.args))
    return value.op == "mul" and sum(isinstance(factor, Expr) for factor in value.args) > 1


def _divide(value: Expr, dividend: Formula, divisor: Formula) -> Formula:
    """Z3's remainder is never negative, where Python's has the sign of the divisor."""
    lowest_divisor, _ = bounds(value.args[1])
    is_quotient = value.op == "floordiv"
    by_positive = dividend / divisor if is_quotient else dividend % divisor
    if lowest_divisor >= 0:
        return by_positive
    by_negative = -dividend / -divisor if is_quotient else -(-dividend % -divisor)
    return z3.If(divisor > 0, by_positive, by_negative)
