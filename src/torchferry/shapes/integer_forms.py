"""Rewrites roundings and comparisons of float sizes in integers, so that an engine without float64 gets them right.

    round(h / 2)         (h + 1) // 2, less one if that is odd and h is too
    w / h > 1.5          2 * w > 3 * h
    h * 0.1 == 0.3       False, since 3 * 0.1 is 0.30000000000000004

Invariant: the new form has the value that Python's floats give, at every size within the bounds of the axes.
"""

from __future__ import annotations

import bisect
import math
from fractions import Fraction

from torchferry.shapes import algebra as sym
from torchferry.shapes.algebra.arithmetic import as_ratio, has_op
from torchferry.shapes.expr import OPERATIONS, Expr, Sym, kind_of
from torchferry.shapes.intervals import magnitude

#: Two different fractions round to different floats, if their cross products stay below this.
_MAX_CROSS_PRODUCT = 2**51
_MAX_DENOMINATOR = 2**16
_COMPARISONS = {"eq": sym.eq, "lt": sym.lt, "le": sym.le}


def integer_form(size: Expr) -> Sym | None:
    """None if the expression needs no floats, or cannot do without them."""
    if size.op in ("round", "trunc"):
        return _rounded(size.op, size.args[0])
    if size.op not in _COMPARISONS or kind_of(size.args[0]) is not float:
        return None
    by_threshold = _compared_by_threshold(size.op, *size.args)
    if by_threshold is not None:
        return by_threshold
    return _cross_multiplied(size.op, *size.args)


def _rounded(op: str, x: Sym) -> Sym | None:
    ratio = as_ratio(x)
    if ratio is None or magnitude(ratio.numerator) > _MAX_CROSS_PRODUCT:
        return None
    numerator, denominator = ratio
    if op == "trunc":
        return sym.where(
            sym.lt(numerator, 0), sym.ceildiv(numerator, denominator), sym.floordiv(numerator, denominator)
        )
    shifted = sym.add(sym.mul(2, numerator), denominator)
    half_up = sym.floordiv(shifted, sym.mul(2, denominator))
    is_tie = sym.eq(sym.mod(shifted, sym.mul(2, denominator)), 0)
    return sym.sub(half_up, sym.where(is_tie, sym.mod(half_up, 2), 0))


def _compared_by_threshold(op: str, left: Sym, right: Sym) -> Sym | None:
    """Compares `n * factor` or `n / factor` with a constant. It grows with n, so bisection finds where they meet."""
    is_left_constant = not isinstance(left, Expr)
    scaled = right if is_left_constant else left
    constant = left if is_left_constant else right
    if isinstance(constant, Expr) or scaled.op not in ("mul", "div") or len(scaled.args) != 2:
        return None
    operand, factor = scaled.args
    if scaled.op == "mul" and isinstance(factor, Expr):
        factor, operand = scaled.args
    if isinstance(factor, Expr) or not 0 < factor < math.inf or math.isnan(constant) or not has_op(operand, "float"):
        return None
    [n] = operand.args
    if magnitude(n) > _MAX_CROSS_PRODUCT:
        return None

    def value_at(size: int) -> float:
        return float(OPERATIONS[scaled.op](float(size), factor))

    sizes = range(-int(magnitude(n)), int(magnitude(n)) + 1)
    is_below = sym.lt(n, sizes.start + bisect.bisect_left(sizes, constant, key=value_at))
    is_above = sym.ge(n, sizes.start + bisect.bisect_right(sizes, constant, key=value_at))
    if op == "eq":
        return sym.negate(sym.any_of(is_below, is_above))
    if op == "lt":
        return is_above if is_left_constant else is_below
    return sym.negate(is_below if is_left_constant else is_above)


def _cross_multiplied(op: str, left: Sym, right: Sym) -> Sym | None:
    """Compares two floats that are each the nearest to a fraction, by comparing the fractions."""
    first = _as_fraction(left)
    second = _as_fraction(right)
    if first is None or second is None:
        return None
    products = [sym.mul(first[0], second[1]), sym.mul(second[0], first[1])]
    if max(map(magnitude, products)) > _MAX_CROSS_PRODUCT:
        return None
    return _COMPARISONS[op](*products)


def _as_fraction(x: Sym) -> tuple[Sym, Sym] | None:
    """Returns a numerator and a positive denominator whose quotient rounds to `x`. For 0.1, they are 1 and 10."""
    if isinstance(x, Expr):
        return as_ratio(x)
    if not math.isfinite(x):
        return None
    fraction = Fraction(x).limit_denominator(_MAX_DENOMINATOR)
    return fraction.as_integer_ratio() if float(fraction) == x else None
