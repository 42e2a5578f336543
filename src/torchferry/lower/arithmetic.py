"""Rules for element-wise comparisons, arithmetic, bitwise operators, quantization and casts."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.target import EngineTarget

#: Half the weight of int64's sign bit. The whole weight does not fit in an int64, so this is applied twice.
_HALF_SIGN_BIT = 2**62

#: The product of a float32 and a whole number of this many bits is exact in float64.
_QUOTIENT_BITS = 28


def is_float(x: Value) -> bool:
    """Whether x holds floats. A value of unknown type is taken to."""
    return x.dtype is None or x.dtype.is_floating_point()


# Comparisons and bounds


@lowers("Equal", before=11)
def float_equal(op: LoweringBuilder, a: Value, b: Value) -> Value | None:
    """Before opset 11, Equal takes no floats. Two floats are equal if neither is less, greater or NaN."""
    if not is_float(a):
        return None
    differences = [op.Less(a, b), op.Greater(a, b)]
    for x in (a, b):
        known = constant_value(x)
        if known is None or np.isnan(known).any():
            differences.append(op.IsNaN(op.cast(x, DataType.FLOAT)))
    return op.Not(functools.reduce(op.Or, differences))


@decomposes("LessOrEqual", before=12)
def less_or_equal(op: LoweringBuilder, a: Value, b: Value) -> Value:
    if is_float(a):  # "Not greater" would be true of NaN.
        return op.Or(op.Less(a, b), op.Equal(a, b))
    return op.Not(op.Greater(a, b))


@decomposes("GreaterOrEqual", before=12)
def greater_or_equal(op: LoweringBuilder, a: Value, b: Value) -> Value:
    return less_or_equal(op, b, a)


@lowers("Max", "Min", before=12)
def integer_max_or_min(op: LoweringBuilder, *values: Value) -> Value | None:
    """Before opset 12, Max and Min take only floats."""
    if is_float(values[0]):
        return None
    return max_or_min_as_where(op, *values)


@decomposes("Max", "Min")
def max_or_min_as_where(op: LoweringBuilder, *values: Value) -> Value:
    comparison = "Greater" if op.op_type == "Max" else "Less"
    best, *others = values
    for other in others:
        best = op.Where(op.call(comparison, best, other), best, other)
    return best


@lowers("Clip", since=11)
def clip_with_both_bounds(
    op: LoweringBuilder, x: Value, low: Value | None = None, high: Value | None = None
) -> Value | None:
    """A bound that is left out defaults to the largest finite number, which would make an infinity finite."""
    if (low is not None and high is not None) or x.dtype != DataType.FLOAT or isinstance(op.target, EngineTarget):
        return None
    return op.native("Clip", x, low or -np.inf, high or np.inf)


@lowers("Clip", before=12)
def clip(op: LoweringBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value | None:
    """Before opset 12, Clip takes only floats. Before opset 11, its bounds are attributes."""
    if x.dtype in (DataType.FLOAT, DataType.FLOAT16) and op.target.opset == 11:
        return None
    if x.dtype == DataType.FLOAT:
        lowest = _constant_bound(low, default=-np.inf)
        highest = _constant_bound(high, default=np.inf)
        if lowest is not None and highest is not None and lowest <= highest:
            return op.native("Clip", x, min=lowest, max=highest)
    return clip_as_max_and_min(op, x, low, high)


def _constant_bound(bound: Value | None, default: float) -> float | None:
    """Returns a bound as a number: the default if it is left out, and None if it is computed."""
    if bound is None:
        return default
    known = constant_value(bound)
    return None if known is None else float(known.item())


@decomposes("Clip")
def clip_as_max_and_min(op: LoweringBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if low is not None:
        x = op.Max(x, low)
    if high is None:
        return op.Identity(x)
    return op.Min(x, high)


@decomposes("Relu", before=14)
def integer_relu(op: LoweringBuilder, x: Value) -> Value | None:
    if is_float(x):
        return None
    return op.Max(x, 0)


@decomposes("IsInf", before=20)
def is_inf(op: LoweringBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value | None:
    """Compares with the largest finite number. Before opset 20, IsInf takes only float32 and float64."""
    if op.target.has("IsInf") and x.dtype in (DataType.FLOAT, DataType.DOUBLE):
        return None
    largest: np.floating = np.finfo(np.float64).max
    if x.dtype != DataType.DOUBLE:
        x = op.cast(x, DataType.FLOAT)
        largest = np.finfo(np.float32).max
    # Nothing lies beyond infinity, so such a bound turns its side of the test off.
    upper = largest if detect_positive else np.inf
    lower = -largest if detect_negative else -np.inf
    return op.Or(op.Greater(x, upper), op.Less(x, lower))


# Arithmetic


@lowers("Pow", before=12)
def power_of_one_float_type(op: LoweringBuilder, base: Value, exponent: Value) -> Value | None:
    """Before opset 12, the base and the exponent are floats of one type. See also `integer_power`."""
    if is_float(base) and base.dtype == exponent.dtype:
        return None
    if not is_float(base) and not is_float(exponent):
        return None
    dtype = base.dtype if is_float(base) else DataType.DOUBLE
    return op.cast(op.Pow(op.cast(base, dtype), op.cast(exponent, dtype)), base.dtype)


@decomposes("Mod", before=10)
def mod(op: LoweringBuilder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    """The remainder has the sign of the dividend with `fmod`, as in C, and else that of the divisor, as in Python."""
    dtype = a.dtype
    if is_float(a):
        a = op.cast(a, DataType.DOUBLE)
        b = op.cast(b, DataType.DOUBLE)
        remainder = _float64_fmod(op, a, b)
    else:
        a = op.cast(a, DataType.INT64)
        b = op.cast(b, DataType.INT64)
        # Written as a - a / b * b, without the Neg, ONNX Runtime would simplify 1 / b * b to 1.
        remainder = op.Add(a, op.Mul(op.Neg(op.Div(a, b)), b))
    if not fmod:
        is_wrongly_negative = op.And(op.Less(remainder, 0), op.Greater(b, 0))
        is_wrongly_positive = op.And(op.Greater(remainder, 0), op.Less(b, 0))
        remainder = op.Where(op.Or(is_wrongly_negative, is_wrongly_positive), op.Add(remainder, b), remainder)
    return op.cast(remainder, dtype)


def _float64_fmod(op: LoweringBuilder, a: Value, b: Value) -> Value:
    """Computes a - trunc(a / b) * b.

    For float32 operands that is exact in float64 while the quotient has at most `_QUOTIENT_BITS` bits. So a large `a`
    is first reduced by multiples of `b` that are that much larger each, which leaves the remainder as it is.
    """
    remainder = a
    for bits in (2 * _QUOTIENT_BITS, _QUOTIENT_BITS, 0):
        divisor = op.Mul(b, 2.0**bits) if bits else b
        truncated = op.cast(op.cast(op.Div(remainder, divisor), DataType.INT64), DataType.DOUBLE)
        remainder = op.Sub(remainder, op.Mul(truncated, divisor))
    is_own_remainder = op.Less(op.Abs(a), op.Abs(b))  # This covers an infinite divisor, where 0 * b is NaN.
    nan_unless_finite = op.Mul(op.Div(a, b), 0.0)
    return op.Where(is_own_remainder, a, op.Add(remainder, nan_unless_finite))


@decomposes("Round", before=11)
def round_half_to_even(op: LoweringBuilder, x: Value) -> Value:
    floor = op.Floor(x)
    fraction = op.Sub(x, floor)
    even_floor = op.Mul(op.Floor(op.Mul(floor, 0.5)), 2.0)
    is_odd = op.Greater(op.Sub(floor, even_floor), 0.5)
    is_over_half = op.Greater(fraction, 0.5)
    is_at_least_half = op.Not(op.Less(fraction, 0.5))
    rounds_up = op.Or(is_over_half, op.And(is_at_least_half, is_odd))
    return op.Where(rounds_up, op.Add(floor, 1.0), floor)


@decomposes("HardSwish", before=14)
def hard_swish(op: LoweringBuilder, x: Value) -> Value:
    return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))


# Bitwise operators


@decomposes("BitwiseNot", before=18)
def bitwise_not(op: LoweringBuilder, x: Value) -> Value:
    """In two's complement, ~x is -1 - x."""
    return op.cast(op.Sub(-1, op.cast(x, DataType.INT64)), x.dtype)


@decomposes("BitwiseAnd", "BitwiseOr", "BitwiseXor", before=18)
def bitwise(op: LoweringBuilder, a: Value, b: Value) -> Value:
    """All three follow from a & b, since a | b is a + b - (a & b), and a ^ b is a + b - 2 * (a & b)."""
    dtype = a.dtype
    assert dtype is not None
    a = op.cast(a, DataType.INT64)
    b = op.cast(b, DataType.INT64)
    common_bits = _bitwise_and(op, a, b, dtype.bitwidth)
    if op.op_type == "BitwiseAnd":
        return op.cast(common_bits, dtype)
    times = 1 if op.op_type == "BitwiseOr" else 2
    return op.cast(op.Sub(op.Add(a, b), op.Mul(common_bits, times)), dtype)


def _bitwise_and(op: LoweringBuilder, a: Value, b: Value, width: int) -> Value:
    """Computes the low `width` bits of a & b for int64 values, by laying the bits out along a new last axis."""
    has_sign_bit = width == 64  # Its weight does not fit in an int64, so it is dealt with separately.
    weights = np.int64(1) << np.arange(min(width, 63))

    def bits(x: Value) -> Value:
        without_sign_bit = op.Where(op.Less(x, 0), op.Add(op.Add(x, _HALF_SIGN_BIT), _HALF_SIGN_BIT), x)
        return op.Mod(op.Div(op.Unsqueeze(without_sign_bit, [-1]), weights), 2)

    terms = op.Mul(op.Mul(bits(a), bits(b)), weights)
    if has_sign_bit:
        zeros = op.Mul(op.Slice(terms, [0], [1], [-1]), 0)
        terms = op.Concat(terms, zeros, axis=-1)
    total = _exact_sum_of_last_axis(op, terms, width)
    if not has_sign_bit:
        return total
    both_negative = op.And(op.Less(a, 0), op.Less(b, 0))
    return op.Where(both_negative, op.Sub(op.Sub(total, _HALF_SIGN_BIT), _HALF_SIGN_BIT), total)


def _exact_sum_of_last_axis(op: LoweringBuilder, x: Value, length: int) -> Value:
    """Sums an axis whose length is a power of two by adding its halves. ReduceSum may add integers as floats."""
    while length > 1:
        length //= 2
        x = op.Add(op.Slice(x, [0], [length], [-1]), op.Slice(x, [length], [2 * length], [-1]))
    return op.Squeeze(x, [-1])


# Quantization and casts

#: float32 holds every whole number up to this.
_EXACT_IN_FLOAT32 = 2**24


@decomposes("QuantizeLinear", before=13)
def quantize(
    op: LoweringBuilder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, **attrs: Any
) -> Value | None:
    """The operator came with opset 10, and its per-axis form with opset 13."""
    dtype = DataType.UINT8 if zero_point is None else zero_point.dtype
    if dtype not in (DataType.UINT8, DataType.INT8) or _uses_newer_quantization(attrs):
        return None
    if op.target.has(op.op_type) and op.rank(scale) == 0:
        return op.native("QuantizeLinear", x, scale, zero_point)
    levels = op.Round(op.Div(op.cast(x, scale.dtype), _broadcastable(op, scale, x, axis)))
    if zero_point is not None:
        levels = op.Add(levels, _broadcastable(op, op.cast(zero_point, scale.dtype), x, axis))
    return op.cast(op.Clip(levels, dtype.min, dtype.max), dtype)


@decomposes("DequantizeLinear", before=13)
def dequantize(
    op: LoweringBuilder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, **attrs: Any
) -> Value | None:
    if x.dtype not in (DataType.UINT8, DataType.INT8, DataType.INT32) or _uses_newer_quantization(attrs):
        return None
    if op.target.has(op.op_type) and op.rank(scale) == 0:
        return op.native("DequantizeLinear", x, scale, zero_point)
    levels = op.cast(x, scale.dtype)
    if zero_point is not None:
        levels = op.Sub(levels, _broadcastable(op, op.cast(zero_point, scale.dtype), x, axis))
    return op.Mul(levels, _broadcastable(op, scale, x, axis))


@decomposes("MatMulInteger", before=10)
def matmul_integer(
    op: LoweringBuilder, a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value | None:
    """Multiplies in float32, in pieces that are short enough for each sum to be exact."""
    length = b.shape[-2] if b.shape is not None and len(b.shape) > 1 else None
    if not isinstance(length, int) or (a_zero_point is not None and op.rank(a_zero_point) == 1):
        return None
    is_small = a_zero_point is None and b_zero_point is None and a.dtype == b.dtype == DataType.INT8
    piece = _EXACT_IN_FLOAT32 // (128 if is_small else 256) ** 2
    a = _centered(op, a, a_zero_point)
    b = _centered(op, b, b_zero_point)
    if length <= piece:
        return op.cast(op.MatMul(a, b), DataType.INT32)
    total = None
    for start in range(0, length, piece):
        bounds = ([start], [min(start + piece, length)])
        product = op.cast(op.MatMul(op.Slice(a, *bounds, [-1]), op.Slice(b, *bounds, [-2])), DataType.INT32)
        total = product if total is None else op.Add(total, product)
    return total


def _centered(op: LoweringBuilder, levels: Value, zero_point: Value | None) -> Value:
    floats = op.cast(levels, DataType.FLOAT)
    return floats if zero_point is None else op.Sub(floats, op.cast(zero_point, DataType.FLOAT))


def _uses_newer_quantization(attrs: dict[str, Any]) -> bool:
    return bool(attrs.get("block_size") or attrs.get("output_dtype"))


def _broadcastable(op: LoweringBuilder, parameter: Value, x: Value, axis: int) -> Value:
    """Shapes a scale or a zero point, which is a scalar or has an entry per index of `axis`, to broadcast with x."""
    if op.rank(parameter) == 0:
        return parameter
    return op.along_axis(parameter, axis, op.rank(x))


@decomposes("Cast", before=19)
def cast(op: LoweringBuilder, x: Value, *, to: int, **_: Any) -> Value:
    """Drops the attributes that came with opset 19 and later, which matter only for the types that came with them."""
    dtype = DataType(to)
    if dtype not in op.target.allowed_dtypes("Cast", 0):
        op.refuse(f"it gives no {dtype.name.lower()}")
    return op.native("Cast", x, to=to)
