import json
import math
import operator

from hypothesis import assume, given
from hypothesis import strategies as st

from torchferry.shapes import algebra as sym
from torchferry.shapes import expr

H, W = expr.axis("h"), expr.axis("w")
STEPS = [
    (operator.add, sym.add),
    (operator.sub, sym.sub),
    (operator.mul, sym.mul),
    (operator.floordiv, sym.floordiv),
    (operator.mod, sym.mod),
    (min, sym.minimum),
    (max, sym.maximum),
    (lambda a, b: math.ceil(a / b), lambda a, b: sym.ceil(sym.div(a, b))),
    (lambda a, b: int(a / b), lambda a, b: sym.trunc(sym.div(a, b))),
    (lambda a, b: math.floor(a * 0.75 + b), lambda a, b: sym.floor(sym.add(sym.mul(a, 0.75), b))),
    (lambda a, b: a if a < b else 3, lambda a, b: sym.where(sym.lt(a, b), a, 3)),
    (lambda a, b: 1 if a == b else b, lambda a, b: sym.where(sym.eq(a, b), 1, b)),
]
TREES = st.recursive(
    st.sampled_from(["h", "w"]) | st.integers(-9, 9),
    lambda part: st.tuples(st.sampled_from(STEPS), part, part),
    max_leaves=7,
)


def compute(tree, side, leaves):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    return tree[0][side](compute(tree[1], side, leaves), compute(tree[2], side, leaves))


@given(TREES, st.integers(1, 70), st.integers(1, 70))
def test_simplifying_keeps_pythons_value(tree, h, w):
    sizes = {"h": h, "w": w}
    try:
        expected = compute(tree, 0, sizes)
    except ZeroDivisionError:
        assume(False)
    simplified = compute(tree, 1, {"h": H, "w": W})
    assert expr.Evaluator(sizes)(simplified) == expected
    assert expr.evaluate_json(json.loads(json.dumps(expr.to_json(simplified))), sizes) == expected
    low, high = sym.bounds(simplified)
    assert low <= expected <= high


def test_sizes_that_are_equal_are_one_expression():
    def halved(size):
        return sym.add(sym.floordiv(sym.sub(size, 1), 2), 1)

    assert halved(halved(H)) is sym.ceildiv(H, 4)
    assert sym.floordiv(sym.product([6, sym.sub(H, 2), W]), sym.mul(2, sym.sub(H, 2))) is sym.mul(3, W)
