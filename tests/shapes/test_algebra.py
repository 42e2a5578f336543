"""Symbolic size arithmetic simplifies expressions without changing their values."""

import collections
import json
import math
import operator

from hypothesis import assume, given
from hypothesis import strategies as st

from torchferry.shapes import algebra as sym
from torchferry.shapes import expr

H = expr.axis("h")
W = expr.axis("w")

#: One binary operation, on Python numbers and on size expressions.
Operation = collections.namedtuple("Operation", "python symbolic")
OPERATIONS = [
    Operation(operator.add, sym.add),
    Operation(operator.sub, sym.sub),
    Operation(operator.mul, sym.mul),
    Operation(operator.floordiv, sym.floordiv),
    Operation(operator.mod, sym.mod),
    Operation(min, sym.minimum),
    Operation(max, sym.maximum),
    Operation(lambda a, b: math.ceil(a / b), lambda a, b: sym.ceil(sym.div(a, b))),
    Operation(lambda a, b: int(a / b), lambda a, b: sym.trunc(sym.div(a, b))),
    Operation(lambda a, b: math.floor(a * 0.75 + b), lambda a, b: sym.floor(sym.add(sym.mul(a, 0.75), b))),
    Operation(lambda a, b: a if a < b else 3, lambda a, b: sym.where(sym.lt(a, b), a, 3)),
    Operation(lambda a, b: 1 if a == b else b, lambda a, b: sym.where(sym.eq(a, b), 1, b)),
]

#: A tree is an axis name, an integer, or (operation, left tree, right tree).
TREES = st.recursive(
    st.sampled_from(["h", "w"]) | st.integers(-9, 9),
    lambda subtrees: st.tuples(st.sampled_from(OPERATIONS), subtrees, subtrees),
    max_leaves=7,
)


def python_value(tree, sizes):
    if not isinstance(tree, tuple):
        return sizes.get(tree, tree)
    operation, left, right = tree
    return operation.python(python_value(left, sizes), python_value(right, sizes))


def size_expression(tree):
    if not isinstance(tree, tuple):
        return {"h": H, "w": W}.get(tree, tree)
    operation, left, right = tree
    return operation.symbolic(size_expression(left), size_expression(right))


@given(TREES, st.integers(1, 70), st.integers(1, 70))
def test_an_expression_its_json_and_its_bounds_agree_with_python(tree, h, w):
    sizes = {"h": h, "w": w}
    try:
        expected = python_value(tree, sizes)
    except ZeroDivisionError:
        assume(False)

    simplified = size_expression(tree)
    assert expr.Evaluator(sizes)(simplified) == expected

    stored = json.dumps(expr.to_json(simplified))
    assert expr.evaluate_json(json.loads(stored), sizes) == expected

    low, high = sym.bounds(simplified)
    assert low <= expected <= high


def test_two_strided_halvings_are_one_division():
    def halved(size):
        return sym.add(sym.floordiv(sym.sub(size, 1), 2), 1)

    assert halved(halved(H)) is sym.ceildiv(H, 4)


def test_a_common_factor_cancels_in_a_division():
    numerator = sym.product([6, sym.sub(H, 2), W])
    denominator = sym.mul(2, sym.sub(H, 2))
    assert sym.floordiv(numerator, denominator) is sym.mul(3, W)
