"""Activations, norms and rolls that are one operator in the canonical graph."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.reductions import END
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers


@decomposes("Gelu", before=20)
def gelu(op: LoweringBuilder, x: Value, *, approximate: str = "none") -> Value:
    # Runtimes fuse exactly these arrangements.
    if approximate == "none":
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


@lowers("Gelu", since=20)
def native_gelu(op: LoweringBuilder, x: Value, *, approximate: str = "none") -> Value:
    return op.native("Gelu", x, approximate=approximate)


@lowers("GroupNorm")
def group_norm(op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float) -> Value:
    if op.target.opset >= 21:
        return op.native("GroupNormalization", x, scale, bias, num_groups=num_groups, epsilon=epsilon)
    grouped = op.Reshape(x, [0, num_groups, -1])
    normal = op.InstanceNormalization(grouped, [1.0] * num_groups, [0.0] * num_groups, epsilon=epsilon)
    per_channel = [-1] + [1] * (op.rank(x) - 2)
    return op.Add(
        op.Mul(op.Reshape(normal, op.Shape(x)), op.Reshape(scale, per_channel)), op.Reshape(bias, per_channel)
    )


@decomposes("GroupNorm")
def group_norm_by_axes(
    op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float
) -> Value:
    """Only the channels are split, so the other axes may lie anywhere in memory."""
    batch, channels, *space = op.sizes(x)
    grouped = op.Reshape(x, op.shape(batch, num_groups, op.Div(channels, num_groups), *space))
    normal = _standardised(op, grouped, list(range(2, len(space) + 3)), epsilon)
    return _scaled(op, op.Reshape(normal, op.shape(batch, channels, *space)), scale, bias)


@decomposes("InstanceNormalization")
def instance_norm(op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _scaled(op, _standardised(op, x, list(range(2, op.rank(x))), epsilon), scale, bias)


def _standardised(op: LoweringBuilder, x: Value, axes: list[int], epsilon: float) -> Value:
    centred = op.Sub(x, op.ReduceMean(x, axes))
    return op.Div(centred, op.Sqrt(op.Add(op.ReduceMean(op.Pow(centred, 2.0), axes), epsilon)))


def _scaled(op: LoweringBuilder, x: Value, scale: Value, bias: Value) -> Value:
    """Channel by channel."""
    for op_type, vector, neutral in ("Mul", scale, 1), ("Add", bias, 0):
        if (fixed := constant_value(vector)) is None or (fixed != neutral).any():
            x = op.call(op_type, x, op.along(op.cast(vector, x.dtype), 0, max(op.rank(x) - 1, 1)))
    return x


@decomposes("LpNormalization")
def lp_norm(op: LoweringBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = op.call(f"ReduceL{p}", x, [axis])
    return op.Div(x, op.Where(op.Greater(norm, 0.0), norm, 1.0))


@decomposes("LRN")
def local_response_norm(
    op: LoweringBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    squares, channels = op.Pad(op.Mul(x, x), [(size - 1) // 2, size // 2], None, [1]), op.size(x, 1)
    total = op.Sum(*(op.Slice(squares, [first], op.Add(channels, first), [1]) for first in range(size)))
    return op.Div(x, op.Pow(op.Add(op.Mul(total, alpha / size), bias), beta))


@lowers("RMSNorm")
def rms_norm(op: LoweringBuilder, x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    if op.target.opset >= 23:
        return op.native("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    mean_square = op.ReduceMean(op.Pow(x, 2.0), list(range(axis, 0)))
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), scale)


@lowers("Roll")
def roll(op: LoweringBuilder, x: Value, shift: Value, *, axis: int) -> Value:
    """`shift` is a vector of one element, already taken modulo the size."""
    if op.target.opset < 10 and constant_value(shift) is None:
        source = op.Sub(op.arange(op.size(x, axis)), shift)
        return op.take(x, op.Where(op.Less(source, 0), op.Add(source, op.size(x, axis)), source), axis)
    cut = op.Neg(shift)  # at zero, the first piece is everything and the second nothing
    return op.Concat(op.Slice(x, cut, [END], [axis]), op.Slice(x, [0], cut, [axis]), axis=axis)


@decomposes("LayerNormalization", before=17)
def layer_norm(
    op: LoweringBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    **_: Any,
) -> list[Value]:
    axes = list(range(axis, 0 if axis < 0 else op.rank(x)))
    wide = op.cast(x, T.FLOAT) if x.dtype == T.FLOAT16 else x
    mean = op.ReduceMean(wide, axes)
    centred = op.Sub(wide, mean)
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Pow(centred, 2.0), axes), epsilon))
    scaled = op.Mul(op.cast(op.Div(centred, deviation), x.dtype), scale)
    return [op.Add(scaled, bias) if bias else scaled, mean, op.Reciprocal(deviation)]


@decomposes("BatchNormalization", before=14)
def training_batch_norm(
    op: LoweringBuilder, x: Value, *given: Value, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Value] | None:
    if not training_mode:
        return None
    (scale, bias, *running), axes, layout = given, [0, *range(2, op.rank(x))], [-1] + [1] * (op.rank(x) - 2)
    mean = op.ReduceMean(x, axes, keepdims=0)
    variance = op.ReduceMean(op.Pow(op.Sub(x, op.Reshape(mean, layout)), 2.0), axes, keepdims=0)
    updated = [op.Add(op.Mul(old, momentum), op.Mul(new, 1 - momentum)) for old, new in zip(running, (mean, variance))]
    return [op.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon), *updated]


@decomposes("BatchNormalization")
def batch_norm(
    op: LoweringBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    **_: Any,
) -> Value:
    factor = op.Div(scale, op.Sqrt(op.Add(variance, epsilon)))
    return _scaled(op, x, factor, op.Sub(bias, op.Mul(mean, factor)))


@decomposes("Gemm")
def gemm_as_product(
    op: LoweringBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    **flags: int,
) -> Value:
    a, b = (op.Transpose(x, perm=[1, 0]) if flags.get(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    product = op.MatMul(a, b) if alpha == 1 else op.Mul(op.MatMul(a, b), alpha)
    return product if c is None or beta == 0 else op.Add(product, c if beta == 1 else op.Mul(c, beta))


@lowers("Gemm", before=11)
def gemm(op: LoweringBuilder, a: Value, b: Value, c: Value | None = None, **attrs: Any) -> Value | None:
    return None if c else op.native("Gemm", a, b, [0], **attrs)


@decomposes("RNN", "GRU", "LSTM", before=14)
def batch_first(op: LoweringBuilder, *inputs: Value | None, layout: int = 0, **attrs: Any) -> list[Value] | None:
    if not layout:
        return None
    swapped = [op.Transpose(x, perm=[1, 0, 2]) if x and index in (0, 5, 6) else x for index, x in enumerate(inputs)]
    steps, *states = op.call(op.op_type, *swapped, outputs=max(op.count, 2), **attrs)
    return [op.Transpose(steps, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)]
