"""Comparisons and logic on size expressions, and what chooses by them: `minimum`, `maximum` and `where`.

Whatever the bounds of the axes decide is left out. If `h` is at least 1, then `maximum(h, 0)` is `h`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from torchferry.shapes.algebra.arithmetic import any_float, are_constant, has_op, neg, sub, to_float, to_int
from torchferry.shapes.expr import OPERATIONS, Expr, Sym, kind_of, make
from torchferry.shapes.intervals import bounds


def _canonical_order(x: Sym, y: Sym) -> list[Sym]:
    """Sorts the operands of a commutative operation: the older expression first, and a constant last."""
    return sorted([x, y], key=lambda value: value.serial if isinstance(value, Expr) else math.inf)


# Minimum and maximum


def minimum(x: Sym, y: Sym) -> Sym:
    return _min_or_max("min", x, y)


def maximum(x: Sym, y: Sym) -> Sym:
    return _min_or_max("max", x, y)


def absolute(x: Sym) -> Sym:
    return maximum(x, neg(x))


def _min_or_max(op: str, x: Sym, y: Sym) -> Sym:
    if any_float(x, y):
        x = to_float(x)
        y = to_float(y)
    if x == y or le(x, y) is True:
        return x if op == "min" else y
    if le(y, x) is True:
        return y if op == "min" else x
    # min(min(h, w), w) is min(h, w).
    if has_op(x, op) and y in x.args:
        return x
    if has_op(y, op) and x in y.args:
        return y
    return make(op, kind_of(x), *_canonical_order(x, y))


# Comparisons. Integers use only "eq" and "lt". Floats need "le" too, since `not y < x` holds for NaN.


def eq(x: Sym, y: Sym) -> Sym:
    return _compare("eq", *_canonical_order(x, y))


def ne(x: Sym, y: Sym) -> Sym:
    return negate(eq(x, y))


def lt(x: Sym, y: Sym) -> Sym:
    return _compare("lt", x, y)


def gt(x: Sym, y: Sym) -> Sym:
    return lt(y, x)


def le(x: Sym, y: Sym) -> Sym:
    if any_float(x, y):
        return _compare("le", x, y)
    return negate(lt(y, x))


def ge(x: Sym, y: Sym) -> Sym:
    return le(y, x)


def _compare(op: str, x: Sym, y: Sym) -> Sym:
    """Returns a plain bool for constants, and for integers where the bounds of `x - y` decide the outcome."""
    if are_constant(x, y):
        return bool(OPERATIONS[op](x, y))
    if any_float(x, y):
        return make(op, bool, to_float(x), to_float(y))

    low, high = bounds(sub(x, y))
    if op == "eq":
        always = low == high == 0
        never = low > 0 or high < 0
    else:
        always = high < 0
        never = low >= 0
    if always or never:
        return always
    return make(op, bool, to_int(x), to_int(y))


# Logic


def negate(condition: Sym) -> Sym:
    if are_constant(condition):
        return not condition
    if condition.op == "not":
        return condition.args[0]
    return make("not", bool, condition)


def all_of(*conditions: Sym) -> Sym:
    return _and_or("and", conditions, neutral=True)


def any_of(*conditions: Sym) -> Sym:
    return _and_or("or", conditions, neutral=False)


def _and_or(op: str, conditions: Iterable[Sym], neutral: bool) -> Sym:
    """Builds a flat "and" or "or" with no repeats. `neutral` is the constant that has no effect on it."""
    operands = []
    for condition in conditions:
        if has_op(condition, op):
            operands.extend(condition.args)
        else:
            operands.append(condition)
    if any(are_constant(operand) and bool(operand) != neutral for operand in operands):
        return not neutral

    undecided = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Expr)))
    has_opposites = not set(undecided).isdisjoint(map(negate, undecided))
    if has_opposites:
        return not neutral
    if not undecided:
        return neutral
    if len(undecided) == 1:
        return undecided[0]
    return make(op, bool, *undecided)


def where(condition: Sym, x: Sym, y: Sym) -> Sym:
    """Python's `x if condition else y`."""
    if are_constant(condition):
        return x if condition else y
    if x == y:
        return x
    if kind_of(x) is bool and kind_of(y) is bool:
        return any_of(all_of(condition, x), all_of(negate(condition), y))
    if any_float(x, y):
        return make("where", float, condition, to_float(x), to_float(y))
    return make("where", int, condition, x, y)
