"""Functions of a size that go through floats, and must still give just what Python or NumPy gives.

Like those of `algebra`, each accepts a plain number as well as an expression.
"""

from __future__ import annotations

import math

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import OPERATIONS, Expr, Sym, make


def narrowed(x: Sym, dtype: str) -> Sym:
    """Rounds a number to the nearest "float32" or "float16". The result is a float like any other."""
    if not isinstance(x, Expr):
        return float(OPERATIONS[dtype](x))
    if x.op in (dtype, "float16"):
        return x
    return make(dtype, float, sym.to_float(x))


# The next three estimate with floats, and then settle the last unit by an exact comparison.


def isqrt(x: Sym) -> Sym:
    if not isinstance(x, Expr):
        return math.isqrt(x)
    nearest = sym.rounded(sym.function("sqrt", x))
    return sym.sub(nearest, sym.gt(sym.mul(nearest, nearest), x))


def bit_length(x: Sym) -> Sym:
    x = sym.absolute(x)
    nearest = sym.rounded(sym.function("log2", sym.maximum(x, 1)))
    return sym.add(nearest, sym.le(sym.rounded(sym.power(2.0, nearest)), x))


def log10(x: Sym) -> Sym:
    """log(1000) / log(10) is just under 3, but `math.log10` gives a whole number at each power of ten."""
    if not isinstance(x, Expr):
        return math.log10(x)
    estimate = sym.div(sym.function("log", x), math.log(10))
    nearest = sym.rounded(estimate)
    return sym.where(sym.eq(sym.power(10.0, nearest), x), nearest, estimate)
