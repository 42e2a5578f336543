"""Elementary functions, activations and integer arithmetic, for engines that lack them."""

from __future__ import annotations

import functools
import math

from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers

#: A minimax fit, with which `erf` is off by 1e-7 of its value at most. The highest power is first.
_ERF_COEFFICIENTS = (
    1.41852656e-7,
    -5.66848321e-6,
    8.76373741e-5,
    -6.19784784e-4,
    -1.91830658e-4,
    0.102769056,
    1.12837927,
)
#: From here on, erf is 1 in float32.
_ERF_IS_ONE = 4.5

#: Below this, two terms of a series are better in float32 than a logarithm of about 1.
_SMALL = 0.04
#: Above this, 1 is lost next to a square in float32, and the square may overflow.
_LARGE = 1e4

#: The bits of an exponent that an integer power reads. From 64 on, any base but 0, 1 and -1 overflows anyway.
_EXPONENT_BITS = 16
#: Up to this constant exponent, a power is a plain product.
_MAX_FACTORS = 64

#: A float32 division gives some 22 bits of a quotient, so three of them cover an int64.
_DIVISION_ROUNDS = 3

decomposes("Reciprocal")(lambda op, x: op.Div(1.0, x))
decomposes("Tan")(lambda op, x: op.Div(op.Sin(x), op.Cos(x)))
decomposes("Sinh")(lambda op, x: op.Mul(op.Tanh(x), op.Cosh(x)))
decomposes("Softplus")(lambda op, x: op.Add(op.Relu(x), op.Log(op.Add(op.Exp(op.Neg(op.Abs(x))), 1.0))))
decomposes("Abs")(lambda op, x: op.Max(x, op.Neg(x)))
decomposes("Sign")(lambda op, x: op.Sub(op.cast(op.Greater(x, 0), x.dtype), op.cast(op.Less(x, 0), x.dtype)))
decomposes("IsNaN")(lambda op, x: op.Not(op.Equal(x, x)))
decomposes("Xor")(lambda op, a, b: op.Not(op.Equal(a, b)))
decomposes("Sum")(lambda op, *terms: functools.reduce(op.Add, terms))
decomposes("Mean")(lambda op, *terms: op.Div(op.Sum(*terms), len(terms)))
decomposes("PRelu")(lambda op, x, slope: op.Add(op.Relu(x), op.Mul(op.Min(x, 0), slope)))


@decomposes("Asin")
def asin(op: LoweringBuilder, x: Value) -> Value:
    """Uses tan(a / 2) = sin(a) / (1 + cos(a)), whose divisor is never zero."""
    cosine = op.Sqrt(op.Mul(op.Sub(1.0, x), op.Add(x, 1.0)))
    return op.Mul(op.Atan(op.Div(x, op.Add(cosine, 1.0))), 2.0)


@decomposes("Acos")
def acos(op: LoweringBuilder, x: Value) -> Value:
    """Uses the same identity for a / 2, whose sine and cosine follow from x. A small angle keeps all its digits."""
    tangent = op.Div(op.Sqrt(op.Sub(1.0, x)), op.Add(op.Sqrt(op.Add(x, 1.0)), math.sqrt(2)))
    return op.Mul(op.Atan(tangent), 4.0)


@decomposes("Cosh")
def cosh(op: LoweringBuilder, x: Value) -> Value:
    """Halves before it squares, since exp(x) overflows a little before cosh(x) does."""
    magnitude = op.Abs(x)
    root = op.Exp(op.Mul(magnitude, 0.5))
    return op.Add(op.Mul(op.Mul(root, 0.5), root), op.Mul(op.Exp(op.Neg(magnitude)), 0.5))


@decomposes("Acosh")
def acosh(op: LoweringBuilder, x: Value) -> Value:
    """Uses acosh(x) = 2 * asinh(sqrt((x - 1) / 2)), which neither overflows nor loses digits near 1."""
    return op.Mul(op.Asinh(op.Sqrt(op.Mul(op.Sub(x, 1.0), 0.5))), 2.0)


@decomposes("Asinh")
def asinh(op: LoweringBuilder, x: Value) -> Value:
    """Computes log(|x| + sqrt(x**2 + 1)), with its series where x is small and log(2 * |x|) where it is large."""
    magnitude = op.Abs(x)
    square = op.Mul(x, x)
    ordinary = op.Log(op.Add(magnitude, op.Sqrt(op.Add(square, 1.0))))
    large = op.Add(op.Log(magnitude), math.log(2))
    far_from_zero = op.Mul(op.Sign(x), op.Where(op.Greater(magnitude, _LARGE), large, ordinary))
    series = op.Mul(x, op.Sub(1.0, op.Div(square, 6.0)))
    return op.Where(op.Less(magnitude, _SMALL), series, far_from_zero)


@decomposes("Atanh")
def atanh(op: LoweringBuilder, x: Value) -> Value:
    """Computes (log(1 + x) - log(1 - x)) / 2, with its series where x is small."""
    far_from_zero = op.Mul(op.Sub(op.Log(op.Add(x, 1.0)), op.Log(op.Sub(1.0, x))), 0.5)
    series = op.Mul(x, op.Add(op.Div(op.Mul(x, x), 3.0), 1.0))
    return op.Where(op.Less(op.Abs(x), _SMALL), series, far_from_zero)


@decomposes("Erf")
def erf(op: LoweringBuilder, x: Value) -> Value:
    """erf(x) is about tanh(x * P(x**2)) for a polynomial P. In this form a small result keeps its digits."""
    x = op.Clip(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    square = op.Mul(x, x)
    polynomial: Value | float = _ERF_COEFFICIENTS[0]
    for coefficient in _ERF_COEFFICIENTS[1:]:
        polynomial = op.Add(op.Mul(square, polynomial), coefficient)
    return op.Tanh(op.Mul(x, polynomial))


@decomposes("HardSigmoid")
def hard_sigmoid(op: LoweringBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6):  # Engines have a clip to [0, 6], which they fuse.
        return op.Mul(op.Clip(op.Add(x, 6 * beta), 0.0, 6.0), 1 / 6)
    return op.Clip(op.Add(op.Mul(x, alpha), beta), 0.0, 1.0)


@decomposes("Pow")
def mixed_power(op: LoweringBuilder, base: Value, exponent: Value) -> Value:
    """For engines whose Pow takes only floats of one type."""
    if not is_float(base) and not is_float(exponent):
        return _integer_power(op, base, exponent)
    dtype = base.dtype if is_float(base) else exponent.dtype
    return op.cast(op.native("Pow", op.cast(base, dtype), op.cast(exponent, dtype)), base.dtype)


@lowers("Pow")
def integer_power(op: LoweringBuilder, base: Value, exponent: Value) -> Value | None:
    """ONNX Runtime computes a power of integers in float64, which is inexact above 2**53 and does not wrap."""
    if is_float(base) or is_float(exponent):
        return None
    return _integer_power(op, base, exponent)


def _integer_power(op: LoweringBuilder, base: Value, exponent: Value) -> Value:
    known = constant_value(exponent)
    if known is not None and known.ndim == 0 and 0 < known <= _MAX_FACTORS:
        return op.product([base] * int(known))
    return _power_by_squaring(op, base, exponent)


def _power_by_squaring(op: LoweringBuilder, base: Value, exponent: Value) -> Value:
    """Reads the exponent from its highest bit: b**5 is (b**2)**2 * b. A result that overflows wraps, as in PyTorch."""
    exponent = op.cast(exponent, DataType.INT64)
    # A larger exponent is cut down to one of the same parity, which keeps the powers of 0, 1, -1 and every even base.
    magnitude = op.Abs(exponent)
    remaining = op.Min(magnitude, op.Add(op.Mod(magnitude, 2), 2**_EXPONENT_BITS - 2))
    result = op.cast(op.Equal(base, base), base.dtype)  # These are ones, in the shape of the base.
    for bit in reversed(range(_EXPONENT_BITS)):
        is_bit_set = op.GreaterOrEqual(remaining, 2**bit)
        remaining = op.Where(is_bit_set, op.Sub(remaining, 2**bit), remaining)
        result = op.Mul(result, result)
        result = op.Where(is_bit_set, op.Mul(result, base), result)
    is_fraction = op.And(op.Less(exponent, 0), op.Not(op.Equal(op.Abs(base), 1)))
    return op.Where(is_fraction, 0, result)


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
