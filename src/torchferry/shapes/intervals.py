"""Interval arithmetic on size expressions, with which `algebra` decides comparisons.

If `h` is at least 1, then `(h + 1) // 2` lies in [1, inf], so `(h + 1) // 2 > 0` is simply True. An interval holds
the value for every input, but it need not be tight.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence

from torchferry.shapes.expr import Expr, Sym

#: The lowest and the highest value, both inclusive. Either may be infinite.
Interval = tuple[float, float]

_UNBOUNDED: Interval = (-math.inf, math.inf)
#: No size, and no product of different sizes, exceeds this: it would count the elements of 256 GiB of floats.
_MAX_ELEMENTS = 2**36


def bounds(value: Sym) -> Interval:
    """Returns an interval that holds the value for every input. Float and bool expressions are unbounded."""
    if not isinstance(value, Expr):
        return value, value
    if value.bounds is None:
        value.bounds = _integer_bounds(value) if value.kind is int else _UNBOUNDED
    return value.bounds


def _integer_bounds(value: Expr) -> Interval:
    if value.op == "axis":
        _, lowest, highest = value.args
        return lowest, highest
    if value.op == "dim":
        return 0, math.inf
    if value.op == "item":
        return _UNBOUNDED

    if value.op in ("floor", "ceil", "trunc", "round") and _is_logarithm_of_a_size(value.args[0]):
        return 0, math.inf  # This shows that `2 ** ceil(log2(n))` is an integer.

    lows, highs = zip(*map(bounds, value.args))
    match value.op:
        case "add":
            return sum(lows), sum(highs)
        case "mul":
            return _product_bounds(lows, highs)
        case "floordiv" if lows[1] == highs[1] > 0:  # by a positive constant
            return _floordiv_end(lows[0], lows[1]), _floordiv_end(highs[0], lows[1])
        case "floordiv" if min(lows) >= 0:
            return 0, highs[0]
        case "mod" if lows[1] >= 0:
            return 0, highs[1] - 1
        case "min":
            return min(lows), min(highs)
        case "max":
            return max(lows), max(highs)
        case "where":  # the first operand is the condition
            return min(lows[1:]), max(highs[1:])
    return _UNBOUNDED


def _is_logarithm_of_a_size(value: Expr) -> bool:
    """Whether it is the logarithm of an integer that is at least 1, to a base above 1."""
    if value.op == "div":
        dividend, divisor = value.args
        return not isinstance(divisor, Expr) and divisor > 0 and _is_logarithm_of_a_size(dividend)
    if value.op not in ("log", "log2") or value.args[0].op != "float":
        return False
    lowest, _ = bounds(value.args[0].args[0])
    return lowest >= 1


def magnitude(value: Sym) -> float:
    """Returns a number that the value's magnitude does not exceed, for any input that a machine can hold."""

    @functools.cache  # Expressions share their parts, which a plain recursion would visit again and again.
    def growth(part: Sym) -> _Growth:
        if not isinstance(part, Expr):
            return abs(part), Counter()
        return _growth_from_operands(part, growth)

    coefficient, degrees = growth(value)
    low, high = bounds(value)
    degree = max(degrees.values(), default=0)
    return min(max(-low, high), coefficient * math.prod([_MAX_ELEMENTS * 1.0] * degree))


#: A bound on a magnitude: a coefficient times a product of sizes, each to the given power.
_Growth = tuple[float, Counter[Expr]]


def _growth_from_operands(value: Expr, growth: Callable[[Sym], _Growth]) -> _Growth:
    if value.op in ("float", "floor", "ceil", "trunc", "round"):
        coefficient, degrees = growth(value.args[0])
        return coefficient + 1, degrees
    if value.op == "mod":
        return growth(value.args[1])
    if value.op in ("floordiv", "div") and not isinstance(value.args[1], Expr) and value.args[1]:
        coefficient, degrees = growth(value.args[0])
        return coefficient / abs(value.args[1]) + 1, degrees
    if value.op == "floordiv" and value.kind is int:
        return growth(value.args[0])
    if value.op == "mul":
        coefficients, all_degrees = zip(*map(growth, value.args))
        return math.prod(coefficients), sum(all_degrees, Counter())
    if value.op in ("add", "min", "max", "where"):
        operands = value.args[1:] if value.op == "where" else value.args
        coefficients, all_degrees = zip(*map(growth, operands))
        return sum(coefficients), functools.reduce(operator.or_, all_degrees)
    if value.op in ("item", "pow", "exp"):
        return math.inf, Counter()
    return 1, Counter([value])


def _product_bounds(lows: Sequence[float], highs: Sequence[float]) -> Interval:
    result: Interval = (1, 1)
    for factor in zip(lows, highs):
        corners = [_multiply_ends(x, y) for x in result for y in factor]
        result = (min(corners), max(corners))
    return result


def _multiply_ends(x: float, y: float) -> float:
    """Zero times infinity is zero here, where Python gives NaN."""
    return x * y if x and y else 0


def _floordiv_end(end: float, divisor: float) -> float:
    """An infinite end stays infinite, where Python gives NaN."""
    return end // divisor if math.isfinite(end) else end
