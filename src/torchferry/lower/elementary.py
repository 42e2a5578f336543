"""Elementary functions, activations and integer arithmetic, for engines that lack them."""

from __future__ import annotations

import functools
import math

from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes

#: The constants of formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf. The highest power is first.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

#: An integer power needs only this many bits of its exponent: from 2**64 on, any base but 0, 1 and -1 overflows.
_EXPONENT_BITS = 6

#: A float32 division gives some 22 bits of a quotient, so three of them cover an int64.
_DIVISION_ROUNDS = 3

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
    """erf(|x|) is about 1 - P(t) * exp(-x**2), where t = 1 / (1 + scale * |x|) and P is a polynomial."""
    t = op.Div(1.0, op.Add(op.Mul(op.Abs(x), _ERF_SCALE), 1.0))
    polynomial = op.Mul(t, _ERF_COEFFICIENTS[0])
    for coefficient in _ERF_COEFFICIENTS[1:]:
        polynomial = op.Mul(op.Add(polynomial, coefficient), t)
    sign = op.Sign(x)
    gaussian = op.Exp(op.Neg(op.Mul(x, x)))
    return op.Mul(sign, op.Sub(1.0, op.Mul(polynomial, gaussian)))


@decomposes("HardSigmoid")
def hard_sigmoid(op: LoweringBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6):  # Engines have a clip to [0, 6], which they fuse.
        return op.Mul(op.Clip(op.Add(x, 6 * beta), 0.0, 6.0), 1 / 6)
    return op.Clip(op.Add(op.Mul(x, alpha), beta), 0.0, 1.0)


@decomposes("Pow")
def mixed_or_integer_power(op: LoweringBuilder, base: Value, exponent: Value) -> Value:
    """For engines whose Pow takes only floats of one type."""
    if is_float(base) or is_float(exponent):
        dtype = base.dtype if is_float(base) else exponent.dtype
        return op.cast(op.native("Pow", op.cast(base, dtype), op.cast(exponent, dtype)), base.dtype)
    known = constant_value(exponent)
    if known is not None and known.ndim == 0 and 0 < known <= 2**_EXPONENT_BITS:
        return op.product([base] * int(known))
    return _power_by_squaring(op, base, exponent)


def _power_by_squaring(op: LoweringBuilder, base: Value, exponent: Value) -> Value:
    result = op.cast(op.Equal(base, base), base.dtype)  # These are ones, in the shape of the base.
    square = base
    remaining_bits = op.cast(exponent, base.dtype)
    for _ in range(_EXPONENT_BITS):
        is_bit_set = op.Equal(op.Mod(remaining_bits, 2), 1)
        result = op.Where(is_bit_set, op.Mul(result, square), result)
        square = op.Mul(square, square)
        remaining_bits = op.Div(remaining_bits, 2)
    # A power of zero is zero even if none of the low bits of the exponent is set.
    return op.Where(op.And(op.Equal(base, 0), op.Greater(exponent, 0)), 0, result)


def fmod_from_mod(op: LoweringBuilder, a: Value, b: Value, **_: int) -> Value:
    """Writes a Mod with `fmod=1`, which has the dividend's sign, for an engine whose Mod has the divisor's."""
    magnitude = op.native("Mod", op.Abs(a), op.Abs(b))
    return op.Where(op.Less(a, 0), op.Neg(magnitude), magnitude)


def long_division(op: LoweringBuilder, a: Value, b: Value) -> Value:
    """Divides int64 values, rounding toward zero, for an engine that can add and multiply them but not divide.

    Each round estimates the rest of the quotient in float32, and subtracts that multiple of the divisor exactly. For
    50_000_003 / 1, the first round finds 50_000_004 and leaves -1, and the second adds that. Throughout,
    `quotient * divisor + rest` equals |a|. After the last round, the quotient is off by one at most.
    """
    rest = op.Abs(a)
    divisor = op.Abs(b)
    quotient = op.Mul(a, 0)
    for _ in range(_DIVISION_ROUNDS):
        estimate = op.cast(op.Div(op.cast(rest, DataType.FLOAT), op.cast(divisor, DataType.FLOAT)), a.dtype)
        quotient = op.Add(quotient, estimate)
        rest = op.Sub(rest, op.Mul(estimate, divisor))
    is_too_large = op.Less(rest, 0)
    is_too_small = op.GreaterOrEqual(rest, divisor)
    excess = op.cast(is_too_large, a.dtype)
    shortfall = op.cast(is_too_small, a.dtype)
    quotient = op.Add(op.Sub(quotient, excess), shortfall)
    return op.Mul(quotient, op.Mul(op.Sign(a), op.Sign(b)))


@decomposes("BitShift")
def bit_shift(op: LoweringBuilder, x: Value, shift: Value, *, direction: str) -> Value | None:
    """Multiplies or divides by a power of two in int64. That serves types of up to 32 bits, and shifts of up to 32."""
    if x.dtype == DataType.UINT64:
        return None
    powers_of_two = [2**bits for bits in range(33)]
    factor = op.Gather(powers_of_two, op.Min(op.cast(shift, DataType.INT64), 32))
    op_type = "Mul" if direction == "LEFT" else "Div"
    return op.cast(op.call(op_type, op.cast(x, DataType.INT64), factor), x.dtype)
