"""Rewrites a float32 number that is about to be rounded to an integer, so that an engine without float64 gets it right.

`ceil(float32(160 * n / 441))` divides in float64. An engine would round `160 * n` to float32 first, and for a long
recording be off by one. So the quotient is split into a whole part and a fraction, which float32 holds well enough:

    float32(160 * n // 441) + float32(160 * n % 441) / 441

Invariant: the new form rounds to the same integer as the old one, and each of its steps is exact in float32.
"""

from __future__ import annotations

from torchferry.shapes import algebra as sym
from torchferry.shapes.algebra.arithmetic import as_ratio, has_op
from torchferry.shapes.expr import Expr, Sym
from torchferry.shapes.float_functions import narrowed

ROUNDINGS = ("floor", "ceil", "round", "trunc")
#: Up to this, no fraction is so close to a tie that its own rounding could decide that of the sum.
_MAX_DENOMINATOR = 2048


def float32_form(x: Sym) -> Sym | None:
    """None if `x` is no float32, or takes float64 to compute."""
    if _is_float32_arithmetic(x):
        return x
    ratio = as_ratio(x.args[0]) if has_op(x, "float32") else None
    if ratio is None:
        return None
    numerator, denominator = ratio
    if isinstance(denominator, Expr) or denominator > _MAX_DENOMINATOR or sym.bounds(numerator)[0] < 0:
        return None
    whole = sym.floordiv(numerator, denominator)
    fraction = _float32(sym.div(_float32(sym.mod(numerator, denominator)), denominator))
    lost = sym.sub(whole, sym.trunc(_float32(whole)))  # This is 0 below 2**24.
    return _float32(sym.add(_float32(whole), _float32(sym.add(_float32(lost), fraction))))


def _float32(x: Sym) -> Sym:
    return narrowed(x, "float32")


def _is_float32_arithmetic(x: Sym) -> bool:
    """Whether `x` is a float32, and computing each of its steps in float32 changes nothing."""
    if not isinstance(x, Expr):
        return bool(_float32(x) == x)
    first = x.args[0]
    if x.op == "float":
        return first.op in ROUNDINGS and _is_float32_arithmetic(first.args[0])
    if x.op == "mul" and len(x.args) == 2 and any(arg == -1 for arg in x.args):
        return all(map(_is_float32_arithmetic, x.args))
    if x.op != "float32":
        return False
    is_one_step = first.op in ("add", "mul", "div") and len(first.args) == 2
    return first.op == "float" or (is_one_step and all(map(_is_float32_arithmetic, first.args)))
