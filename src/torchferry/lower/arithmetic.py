"""Element-wise operators."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers


def is_float(x: Value) -> bool:
    return x.dtype is None or x.dtype.is_floating_point()


@lowers("Equal", before=11)
def equal(op: LoweringBuilder, a: Value, b: Value) -> Value | None:
    if not is_float(a):
        return None
    may_be_nan = [x for x in (a, b) if (fixed := constant_value(x)) is None or np.isnan(fixed).any()]
    unequal = [op.Less(a, b), op.Greater(a, b), *(op.IsNaN(op.cast(x, T.FLOAT)) for x in may_be_nan)]
    return op.Not(functools.reduce(op.Or, unequal))


@decomposes("LessOrEqual", "GreaterOrEqual", before=12)
def or_equal(op: LoweringBuilder, a: Value, b: Value) -> Value:
    a, b = (a, b) if op.op_type == "LessOrEqual" else (b, a)
    return op.Or(op.Less(a, b), op.Equal(a, b)) if is_float(a) else op.Not(op.Greater(a, b))


@lowers("Max", "Min", before=12)
def whole_extreme(op: LoweringBuilder, *values: Value) -> Value | None:
    return None if is_float(values[0]) else extreme(op, *values)


@decomposes("Max", "Min")
def extreme(op: LoweringBuilder, *values: Value) -> Value:
    beats = "Greater" if op.op_type == "Max" else "Less"
    return functools.reduce(lambda a, b: op.Where(op.call(beats, a, b), a, b), values)


@lowers("Clip", before=12)
def clip(op: LoweringBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value | None:
    if x.dtype in (T.FLOAT, T.FLOAT16) and op.target.opset == 11:
        return None
    bounds = [None if bound is None else constant_value(bound) for bound in (low, high)]
    if x.dtype == T.FLOAT and all(array is not None or bound is None for array, bound in zip(bounds, (low, high))):
        lowest, highest = (
            default if array is None else float(array.item()) for array, default in zip(bounds, (-np.inf, np.inf))
        )
        if lowest <= highest:
            return op.native("Clip", x, min=lowest, max=highest)
    return clamped(op, x, low, high)


@decomposes("Clip")
def clamped(op: LoweringBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else op.Max(x, low)
    return op.Identity(x) if high is None else op.Min(x, high)


@decomposes("Relu", before=14)
def whole_relu(op: LoweringBuilder, x: Value) -> Value | None:
    return None if is_float(x) else op.Max(x, 0)


@lowers("Pow", before=12)
def power(op: LoweringBuilder, base: Value, exponent: Value) -> Value | None:
    if is_float(base) and base.dtype == exponent.dtype:
        return None
    wide = base.dtype if is_float(base) else T.DOUBLE
    return op.cast(op.Pow(op.cast(base, wide), op.cast(exponent, wide)), base.dtype)


@decomposes("Mod", before=10)
def mod(op: LoweringBuilder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    dtype = a.dtype
    if is_float(a):
        # In float64, the product below is exact for float32 operands of ordinary size.
        a, b = op.cast(a, T.DOUBLE), op.cast(b, T.DOUBLE)
        whole = op.cast(op.cast(op.Div(a, b), T.INT64), T.DOUBLE)
        rest = op.Where(
            op.Less(op.Abs(a), op.Abs(b)), a, op.Add(op.Sub(a, op.Mul(whole, b)), op.Mul(op.Div(a, b), 0.0))
        )
    else:
        a, b = op.cast(a, T.INT64), op.cast(b, T.INT64)
        rest = op.Add(a, op.Mul(op.Neg(op.Div(a, b)), b))  # without the Neg, ONNX Runtime takes 1 / b * b for 1
    if not fmod:
        opposed = op.Or(op.And(op.Less(rest, 0), op.Greater(b, 0)), op.And(op.Greater(rest, 0), op.Less(b, 0)))
        rest = op.Where(opposed, op.Add(rest, b), rest)
    return op.cast(rest, dtype)


@decomposes("Round", before=11)
def round_to_even(op: LoweringBuilder, x: Value) -> Value:
    below = op.Floor(x)
    excess, is_odd = op.Sub(x, below), op.Greater(op.Sub(below, op.Mul(op.Floor(op.Mul(below, 0.5)), 2.0)), 0.5)
    return op.Where(
        op.Or(op.Greater(excess, 0.5), op.And(op.Not(op.Less(excess, 0.5)), is_odd)), op.Add(below, 1.0), below
    )


@decomposes("IsInf", before=20)
def is_inf(op: LoweringBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value | None:
    if op.target.has("IsInf") and x.dtype in (T.FLOAT, T.DOUBLE):
        return None
    x = x if x.dtype == T.DOUBLE else op.cast(x, T.FLOAT)
    largest = np.finfo(np.float64 if x.dtype == T.DOUBLE else np.float32).max
    return op.Or(
        op.Greater(x, largest if detect_positive else np.inf), op.Less(x, -largest if detect_negative else -np.inf)
    )


@decomposes("HardSwish", before=14)
def hard_swish(op: LoweringBuilder, x: Value) -> Value:
    return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))


@decomposes("BitwiseNot", before=18)
def bitwise_not(op: LoweringBuilder, x: Value) -> Value:
    return op.cast(op.Sub(-1, op.cast(x, T.INT64)), x.dtype)


@decomposes("BitwiseAnd", "BitwiseOr", "BitwiseXor", before=18)
def bitwise(op: LoweringBuilder, a: Value, b: Value) -> Value:
    """Each follows from the bits that both numbers have, and those are found one by one."""
    assert a.dtype is not None
    dtype, width = a.dtype, a.dtype.bitwidth
    a, b = op.cast(a, T.INT64), op.cast(b, T.INT64)
    places = np.int64(1) << np.arange(min(width, 63))

    def bits(x: Value) -> Value:
        lifted = op.Where(op.Less(x, 0), op.Add(op.Add(x, 2**62), 2**62), x)
        return op.Mod(op.Div(op.Unsqueeze(lifted, [-1]), places), 2)

    common = op.Mul(op.Mul(bits(a), bits(b)), places)
    # ReduceSum may add integers as floats, so the halves are added by hand.
    count = len(places)
    common = op.Concat(common, op.Mul(op.Slice(common, [0], [1], [-1]), 0), axis=-1) if count == 63 else common
    while width > 1:
        width //= 2
        common = op.Add(op.Slice(common, [0], [width], [-1]), op.Slice(common, [width], [2 * width], [-1]))
    both = op.Squeeze(common, [-1])
    if count == 63:
        both = op.Where(op.And(op.Less(a, 0), op.Less(b, 0)), op.Sub(op.Sub(both, 2**62), 2**62), both)
    times = {"BitwiseOr": 1, "BitwiseXor": 2}.get(op.op_type)
    return op.cast(both if times is None else op.Sub(op.Add(a, b), op.Mul(both, times)), dtype)


def _along(op: LoweringBuilder, x: Value, values: Value, axis: int) -> Value:
    return values if op.rank(values) == 0 else op.along(values, axis, op.rank(x))


@decomposes("QuantizeLinear", before=13)
def quantize(
    op: LoweringBuilder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, **newer: Any
) -> Value | None:
    dtype = zero.dtype if zero else T.UINT8
    if dtype not in (T.UINT8, T.INT8) or newer.get("block_size") or newer.get("output_dtype"):
        return None
    if op.target.has(op.op_type) and op.rank(scale) == 0:
        return op.native("QuantizeLinear", x, scale, zero)
    steps = op.Round(op.Div(op.cast(x, scale.dtype), _along(op, x, scale, axis)))
    shifted = op.Add(steps, _along(op, x, op.cast(zero, scale.dtype), axis)) if zero else steps
    return op.cast(op.Clip(shifted, dtype.min, dtype.max), dtype)


@decomposes("DequantizeLinear", before=13)
def dequantize(
    op: LoweringBuilder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, **newer: Any
) -> Value | None:
    if x.dtype not in (T.UINT8, T.INT8, T.INT32) or newer.get("block_size") or newer.get("output_dtype"):
        return None
    if op.target.has(op.op_type) and op.rank(scale) == 0:
        return op.native("DequantizeLinear", x, scale, zero)
    steps = op.cast(x, scale.dtype)
    return op.Mul(
        op.Sub(steps, _along(op, x, op.cast(zero, scale.dtype), axis)) if zero else steps, _along(op, x, scale, axis)
    )


@decomposes("Cast", before=19)
def cast(op: LoweringBuilder, x: Value, *, to: int, **_: Any) -> Value:
    """The further attributes matter only for types that are newer still."""
    if T(to) not in op.target.types("Cast", 0):
        op.refuse(f"it gives no {T(to).name.lower()}")
    return op.native("Cast", x, to=to)
