"""An integer form has the value that Python's floats give."""

import itertools

import pytest

from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.axes import Axes
from torchferry.shapes.integer_forms import integer_form

AXES = Axes({"x": {0: "h", 1: "w"}}, example={"h": 4, "w": 6})
H = AXES.symbol("h")
W = AXES.symbol("w")
SIZES = [*range(1, 42), 90, 2**24 + 1, 2**31 - 1]


@pytest.mark.parametrize(
    ("size", "in_python"),
    [
        (sym.rounded(sym.div(H, 2)), lambda h, w: round(h / 2)),
        (sym.rounded(sym.div(sym.sub(H, 9), W)), lambda h, w: round((h - 9) / w)),
        (sym.trunc(sym.div(sym.sub(H, W), 4)), lambda h, w: int((h - w) / 4)),
        (sym.gt(sym.div(W, H), 1.5), lambda h, w: w / h > 1.5),
        (sym.le(sym.div(W, H), 1.3), lambda h, w: w / h <= 1.3),
        (sym.eq(sym.mul(H, 0.1), 0.2), lambda h, w: h * 0.1 == 0.2),
        (sym.eq(sym.mul(H, 0.1), 0.3), lambda h, w: h * 0.1 == 0.3),
        (sym.lt(sym.mul(H, 0.7), 63), lambda h, w: h * 0.7 < 63),
        (sym.ge(sym.div(H, 0.3), 10), lambda h, w: h / 0.3 >= 10),
    ],
)
def test_it_rounds_and_compares_as_python_does(size, in_python):
    form = integer_form(size)
    assert form is not None
    assert all(expr.kind_of(part) is not float for part in expr.subexpressions(form))
    for h, w in itertools.product(SIZES, SIZES):
        assert expr.Evaluator({"h": h, "w": w})(form) == in_python(h, w), (h, w)


def test_a_root_has_no_integer_form():
    assert integer_form(sym.rounded(sym.power(H, 0.7))) is None
