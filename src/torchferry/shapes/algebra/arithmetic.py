"""Sums, products, division and rounding of size expressions, each in canonical form.

Integers and floats share this file because each leads to the other: `floor(h * 0.5)` is `h // 2`, and `h // 2.0` is
that same quotient as a float.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

from torchferry.shapes import polynomial
from torchferry.shapes.expr import OPERATIONS, Expr, Sym, kind_of, make
from torchferry.shapes.intervals import bounds, magnitude

#: Integer powers up to this are multiplied out. The polynomials of higher ones grow too large.
_MAX_EXPANDED_POWER = 4
#: A float constant counts as a fraction up to this denominator. So 0.75 is 3/4, but 0.1, which is rounded, is not 1/10.
_MAX_DENOMINATOR = 1024
#: A float64 holds every integer up to this.
_MAX_EXACT_INTEGER = 2**53


def are_constant(*values: Sym) -> bool:
    return not any(isinstance(value, Expr) for value in values)


def has_op(value: Sym, op: str) -> bool:
    return isinstance(value, Expr) and value.op == op


def any_float(*values: Sym) -> bool:
    return float in map(kind_of, values)


def to_int(x: Sym) -> Sym:
    """Turns a bool into 1 or 0, and leaves an integer as it is."""
    return add(x, 0)


# Sums and products


def add(x: Sym, y: Sym) -> Sym:
    if are_constant(x, y):
        return x + y
    if any_float(x, y):
        return make("add", float, to_float(x), to_float(y))
    terms = polynomial.add(polynomial.from_expression(x), polynomial.from_expression(y))
    return polynomial.to_expression(terms)


def mul(x: Sym, y: Sym) -> Sym:
    if are_constant(x, y):
        return x * y
    if any_float(x, y):
        if y == 1:
            return to_float(x)
        if x == 1:
            return to_float(y)
        return make("mul", float, to_float(x), to_float(y))
    terms = polynomial.multiply(polynomial.from_expression(x), polynomial.from_expression(y))
    return polynomial.to_expression(terms)


def neg(x: Sym) -> Sym:
    return mul(-1, x)


def sub(x: Sym, y: Sym) -> Sym:
    return add(x, neg(y))


def total(*values: Sym) -> Sym:
    return functools.reduce(add, values, 0)


def product(values: Iterable[Sym]) -> Sym:
    return functools.reduce(mul, values, 1)


# Integer division


def floordiv(x: Sym, y: Sym) -> Sym:
    if are_constant(x, y):
        return x // y
    if any_float(x, y):
        ratio = as_ratio(div(x, y))
        if ratio is None:
            return make("floordiv", float, to_float(x), to_float(y))
        return to_float(floordiv(ratio.numerator, ratio.denominator))
    if isinstance(y, Expr):
        quotient = _exact_quotient(x, y)
        return make("floordiv", int, x, y) if quotient is None else quotient
    if y < 0:
        return floordiv(neg(x), -y)
    return _floordiv_by_constant(x, y)


def _floordiv_by_constant(x: Expr, divisor: int) -> Sym:
    """Rewrites `x // divisor` as `quotient + (remainder + offset) // divisor`, in lowest terms.

    For example, `(8 * w + 2 * h + 7) // 4` becomes `2 * w + 1 + (h + 1) // 2`.
    """
    terms = polynomial.from_expression(x)
    whole_part, offset = divmod(terms.pop(polynomial.CONSTANT, 0), divisor)
    quotient_terms = {polynomial.CONSTANT: whole_part}
    remainder_terms = {}
    for monomial, coefficient in terms.items():
        if coefficient % divisor == 0:
            quotient_terms[monomial] = coefficient // divisor
        else:
            remainder_terms[monomial] = coefficient
    if not remainder_terms:
        return polynomial.to_expression(quotient_terms)

    # The common factor need not divide the offset: what is lost of it is too small to reach the next multiple.
    common = math.gcd(divisor, *remainder_terms.values())
    divisor //= common
    offset //= common
    remainder = polynomial.to_expression(
        {monomial: coefficient // common for monomial, coefficient in remainder_terms.items()}
    )

    quotient = polynomial.to_expression(quotient_terms)
    if has_op(remainder, "floordiv") and are_constant(remainder.args[1]):
        # (inner // step + offset) // divisor is (inner + offset * step) // (divisor * step).
        inner, step = remainder.args
        return add(quotient, floordiv(add(inner, offset * step), divisor * step))
    return add(quotient, make("floordiv", int, add(remainder, offset), divisor))


def ceildiv(x: Sym, y: Sym) -> Sym:
    """Divides integers and rounds up. `y` must be positive."""
    return floordiv(total(x, y, -1), y)


def mod(x: Sym, y: Sym) -> Sym:
    if are_constant(x, y):
        return x % y
    if y == 0:
        raise ZeroDivisionError("integer modulo by zero")
    if any_float(x, y):
        return make("mod", float, to_float(x), to_float(y))
    if _exact_quotient(x, y) is not None:
        return 0
    if are_constant(y):
        x = _without_multiples_of(y, x)
        if are_constant(x):
            return x % y
    return make("mod", int, x, y)


def _without_multiples_of(divisor: int, x: Sym) -> Sym:
    terms = polynomial.from_expression(x)
    return polynomial.to_expression(
        {monomial: coefficient for monomial, coefficient in terms.items() if coefficient % divisor}
    )


def _exact_quotient(dividend: Sym, divisor: Sym) -> Sym | None:
    """Does polynomial long division. Returns None if that leaves a remainder."""
    divisor_terms = polynomial.from_expression(divisor)
    quotient = 0
    while remainder_terms := polynomial.from_expression(dividend):
        leading = polynomial.divide_leading_terms(remainder_terms, divisor_terms)
        if leading is None:
            return None
        term = polynomial.to_expression(leading)
        quotient = add(quotient, term)
        dividend = sub(dividend, mul(term, divisor))
    return quotient


# Floats, and the way back to integers


def to_float(x: Sym) -> Sym:
    if are_constant(x):
        return float(x)
    if x.kind is float:
        return x
    return make("float", float, to_int(x))


def div(x: Sym, y: Sym) -> Sym:
    """Python's `/`, which always gives a float."""
    if are_constant(x, y):
        return x / y
    if y == 1:
        return to_float(x)
    return make("div", float, to_float(x), to_float(y))


def power(x: Sym, y: Sym) -> Sym:
    if are_constant(x, y):
        return x**y
    if kind_of(x) is int and type(y) is int and 0 <= y <= _MAX_EXPANDED_POWER:
        return product([x] * y)
    if y == 0.5:
        return function("sqrt", x)

    result = make("pow", float, to_float(x), to_float(y))
    # In Python, a power of integers is an integer unless the exponent is negative.
    lowest_exponent, _ = bounds(y)
    if any_float(x, y) or lowest_exponent < 0:
        return result
    return rounded(result)


def function(name: str, x: Sym) -> Sym:
    """Applies one of the float functions in `OPERATIONS`, such as "sqrt" or "log"."""
    if are_constant(x):
        return float(OPERATIONS[name](x))
    return make(name, float, to_float(x))


class _Ratio(NamedTuple):
    """A float as the quotient of two integers. The denominator is positive."""

    numerator: Sym
    denominator: Sym


def as_ratio(x: Sym, is_last_step: bool = True) -> _Ratio | None:
    """Returns integers whose quotient is the float `x`, or None if a step before the last one can round.

    `h * 0.75` is `3 * h / 4`, and `h / 3` qualifies too. `h / 3 * 3` does not, since the division rounds first.
    Nor does `h + 1e17`: a sum or a product is exact only while its numerator fits the 53 bits of a float.
    """
    if are_constant(x):
        return _constant_as_ratio(x)
    if x.op == "float":
        return _Ratio(x.args[0], 1)
    if x.op not in ("add", "mul", "div"):
        return None
    left = as_ratio(x.args[0], is_last_step=False)
    right = as_ratio(x.args[1], is_last_step=False)
    if left is None or right is None:
        return None
    ratio = _combine_ratios(x, left, right, is_last_step)
    if ratio is None or any(magnitude(part) > _MAX_EXACT_INTEGER for part in ratio):
        return None
    return ratio


def _combine_ratios(x: Expr, left: _Ratio, right: _Ratio, is_last_step: bool) -> _Ratio | None:
    """The ratio for the sum, product or quotient `x`, given those for its operands."""
    if x.op == "add":
        numerator = add(mul(left.numerator, right.denominator), mul(right.numerator, left.denominator))
        return _Ratio(numerator, mul(left.denominator, right.denominator))
    if x.op == "mul":
        return _Ratio(mul(left.numerator, right.numerator), mul(left.denominator, right.denominator))

    denominator = mul(left.denominator, right.numerator)
    is_power_of_two = are_constant(denominator) and denominator > 0 and denominator.bit_count() == 1
    if is_power_of_two or (is_last_step and bounds(denominator)[0] > 0):
        return _Ratio(mul(left.numerator, right.denominator), denominator)
    return None


def _constant_as_ratio(x: float) -> _Ratio | None:
    if not math.isfinite(x):
        return None
    fraction = Fraction(x)
    if fraction.denominator > _MAX_DENOMINATOR:
        return None
    return _Ratio(fraction.numerator, fraction.denominator)


def _round_with(op: str, divide: Callable[[Sym, Sym], Sym], x: Expr) -> Sym:
    """Rounds an expression by the integer division `divide` where it is a ratio, and by `op` otherwise."""
    if x.kind is not float:
        return to_int(x)
    ratio = as_ratio(x)
    if ratio is None:
        return make(op, int, x)
    return divide(ratio.numerator, ratio.denominator)


def floor(x: Sym) -> Sym:
    if are_constant(x):
        return math.floor(x)
    return _round_with("floor", floordiv, x)


def ceil(x: Sym) -> Sym:
    if are_constant(x):
        return math.ceil(x)
    return _round_with("ceil", ceildiv, x)


def trunc(x: Sym) -> Sym:
    """Python's `int(x)`. It equals `floor` where `x` is whole or cannot be negative."""
    if are_constant(x):
        return math.trunc(x)
    if x.kind is not float:
        return to_int(x)
    ratio = as_ratio(x)
    if ratio is not None:
        quotient = _exact_quotient(ratio.numerator, ratio.denominator)
        if quotient is not None or bounds(ratio.numerator)[0] >= 0:
            return floordiv(ratio.numerator, ratio.denominator)
    return make("trunc", int, x)


def rounded(x: Sym) -> Sym:
    """Python's `round(x)`, which takes a half to the even neighbor."""
    if are_constant(x):
        return round(x)
    is_whole = x.kind is not float or x.op == "float"
    if is_whole:
        return floor(x)
    return make("round", int, x)
