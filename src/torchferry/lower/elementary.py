"""Elementary functions and activations, for engines that lack them."""

from __future__ import annotations

import functools
import math

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.rules import LoweringBuilder, T, decomposes

#: Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

decomposes("Reciprocal")(lambda op, x: op.Div(1.0, x))
decomposes("Tan")(lambda op, x: op.Div(op.Sin(x), op.Cos(x)))
decomposes("Cosh")(lambda op, x: op.Mul(op.Add(op.Exp(x), op.Exp(op.Neg(x))), 0.5))
decomposes("Sinh")(lambda op, x: op.Mul(op.Tanh(x), op.Cosh(x)))
decomposes("Asin")(lambda op, x: op.Atan(op.Div(x, op.Sqrt(op.Mul(op.Sub(1.0, x), op.Add(x, 1.0))))))
decomposes("Acos")(lambda op, x: op.Sub(math.pi / 2, op.Asin(x)))
decomposes("Acosh")(lambda op, x: op.Log(op.Add(x, op.Mul(op.Sqrt(op.Sub(x, 1.0)), op.Sqrt(op.Add(x, 1.0))))))
decomposes("Asinh")(lambda op, x: op.Mul(op.Sign(x), op.Log(op.Add(op.Abs(x), op.Sqrt(op.Add(op.Mul(x, x), 1.0))))))
decomposes("Atanh")(lambda op, x: op.Mul(op.Log(op.Div(op.Add(x, 1.0), op.Sub(1.0, x))), 0.5))
decomposes("Softplus")(lambda op, x: op.Add(op.Relu(x), op.Log(op.Add(op.Exp(op.Neg(op.Abs(x))), 1.0))))
decomposes("Abs")(lambda op, x: op.Max(x, op.Neg(x)))
decomposes("Sign")(lambda op, x: op.Sub(op.cast(op.Greater(x, 0), x.dtype), op.cast(op.Less(x, 0), x.dtype)))
decomposes("IsNaN")(lambda op, x: op.Not(op.Equal(x, x)))
decomposes("Xor")(lambda op, a, b: op.Not(op.Equal(a, b)))
decomposes("Sum")(lambda op, *terms: functools.reduce(op.Add, terms))
decomposes("Mean")(lambda op, *terms: op.Div(op.Sum(*terms), len(terms)))
decomposes("PRelu")(lambda op, x, slope: op.Add(op.Relu(x), op.Mul(op.Min(x, 0), slope)))


@decomposes("Erf")
def erf(op: LoweringBuilder, x: Value) -> Value:
    t = op.Div(1.0, op.Add(op.Mul(op.Abs(x), _ERF_SCALE), 1.0))
    series = functools.reduce(
        lambda sum_, term: op.Mul(op.Add(sum_, term), t), _ERF_TERMS[1:], op.Mul(t, _ERF_TERMS[0])
    )
    return op.Mul(op.Sign(x), op.Sub(1.0, op.Mul(series, op.Exp(op.Neg(op.Mul(x, x))))))


@decomposes("HardSigmoid")
def hard_sigmoid(op: LoweringBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6):  # engines have a clip at 6, and fuse it
        return op.Mul(op.Clip(op.Add(x, 6 * beta), 0.0, 6.0), 1 / 6)
    return op.Clip(op.Add(op.Mul(x, alpha), beta), 0.0, 1.0)


@decomposes("Pow")
def power(op: LoweringBuilder, base: Value, exponent: Value) -> Value | None:
    """Of two types, or of integers."""
    if is_float(base) or is_float(exponent):
        wide = base.dtype if is_float(base) else exponent.dtype
        return op.cast(op.native("Pow", op.cast(base, wide), op.cast(exponent, wide)), base.dtype)
    if (fixed := constant_value(exponent)) is not None and fixed.ndim == 0 and 0 < fixed <= 64:
        return op.product([base] * int(fixed))
    # By squaring. Any higher power of a base beyond 1 overflows.
    result, square, rest = op.cast(op.Equal(base, base), base.dtype), base, op.cast(exponent, base.dtype)
    for _ in range(6):
        result = op.Where(op.Equal(op.Mod(rest, 2), 1), op.Mul(result, square), result)
        square, rest = op.Mul(square, square), op.Div(rest, 2)
    return op.Where(op.And(op.Equal(base, 0), op.Greater(exponent, 0)), 0, result)


def remainder(op: LoweringBuilder, a: Value, b: Value, **_: int) -> Value:
    """The one with the dividend's sign, from the one with the divisor's."""
    rest = op.native("Mod", op.Abs(a), op.Abs(b))
    return op.Where(op.Less(a, 0), op.Neg(rest), rest)


def long_division(op: LoweringBuilder, a: Value, b: Value) -> Value:
    """Of integers. Each step estimates what is left of the quotient in float32, which gives some 22 bits of it."""
    rest, divisor, quotient = op.Abs(a), op.Abs(b), op.Mul(a, 0)
    for _ in range(3):
        step = op.cast(op.Div(op.cast(rest, T.FLOAT), op.cast(divisor, T.FLOAT)), a.dtype)
        quotient, rest = op.Add(quotient, step), op.Sub(rest, op.Mul(step, divisor))
    too_many, too_few = (op.cast(test, a.dtype) for test in (op.Less(rest, 0), op.GreaterOrEqual(rest, divisor)))
    return op.Mul(op.Add(op.Sub(quotient, too_many), too_few), op.Mul(op.Sign(a), op.Sign(b)))


@decomposes("BitShift")
def bit_shift(op: LoweringBuilder, x: Value, count: Value, *, direction: str) -> Value | None:
    if x.dtype == T.UINT64:
        return None
    factor = op.Gather([2**bits for bits in range(33)], op.Min(op.cast(count, T.INT64), 32))
    return op.cast(op.call("Mul" if direction == "LEFT" else "Div", op.cast(x, T.INT64), factor), x.dtype)
