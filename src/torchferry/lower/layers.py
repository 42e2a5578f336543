"""Activations, norms and rolls that are one operator in the canonical graph."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph.builder import Value, known
from torchferry.lower.reductions import END
from torchferry.lower.rules import Lowering, T, lowers


@lowers("Gelu", before=20)
def gelu(op: Lowering, x: Value, *, approximate: str = "none") -> Value:
    # Runtimes fuse exactly these arrangements.
    if approximate == "none":
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


@lowers("Gelu", since=20)
def native_gelu(op: Lowering, x: Value, *, approximate: str = "none") -> Value:
    return op.native("Gelu", x, approximate=approximate)


@lowers("GroupNorm")
def group_norm(op: Lowering, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float) -> Value:
    if op.target.opset >= 21:
        return op.native("GroupNormalization", x, scale, bias, num_groups=num_groups, epsilon=epsilon)
    grouped = op.Reshape(x, [0, num_groups, -1])
    normal = op.InstanceNormalization(grouped, [1.0] * num_groups, [0.0] * num_groups, epsilon=epsilon)
    per_channel = [-1] + [1] * (op.rank(x) - 2)
    return op.Add(
        op.Mul(op.Reshape(normal, op.Shape(x)), op.Reshape(scale, per_channel)), op.Reshape(bias, per_channel)
    )


@lowers("RMSNorm")
def rms_norm(op: Lowering, x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    if op.target.opset >= 23:
        return op.native("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    mean_square = op.ReduceMean(op.Pow(x, 2.0), list(range(axis, 0)))
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), scale)


@lowers("Roll")
def roll(op: Lowering, x: Value, shift: Value, *, axis: int) -> Value:
    """`shift` is a vector of one element, already taken modulo the size."""
    if op.target.opset < 10 and known(shift) is None:
        source = op.Sub(op.arange(op.size(x, axis)), shift)
        return op.take(x, op.Where(op.Less(source, 0), op.Add(source, op.size(x, axis)), source), axis)
    cut = op.Neg(shift)  # at zero, the first piece is everything and the second nothing
    return op.Concat(op.Slice(x, cut, [END], [axis]), op.Slice(x, [0], cut, [axis]), axis=axis)


@lowers("LayerNormalization", before=17)
def layer_norm(
    op: Lowering, x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> list[Value]:
    axes = list(range(axis, 0 if axis < 0 else op.rank(x)))
    wide = op.cast(x, T.FLOAT) if x.dtype == T.FLOAT16 else x
    mean = op.ReduceMean(wide, axes)
    centred = op.Sub(wide, mean)
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Pow(centred, 2.0), axes), epsilon))
    scaled = op.Mul(op.cast(op.Div(centred, deviation), x.dtype), scale)
    return [op.Add(scaled, bias) if bias else scaled, mean, op.Reciprocal(deviation)]


@lowers("BatchNormalization", before=14)
def training_batch_norm(
    op: Lowering, x: Value, *given: Value, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Value] | None:
    if not training_mode:
        return None
    (scale, bias, *running), axes, layout = given, [0, *range(2, op.rank(x))], [-1] + [1] * (op.rank(x) - 2)
    mean = op.ReduceMean(x, axes, keepdims=0)
    variance = op.ReduceMean(op.Pow(op.Sub(x, op.Reshape(mean, layout)), 2.0), axes, keepdims=0)
    updated = [op.Add(op.Mul(old, momentum), op.Mul(new, 1 - momentum)) for old, new in zip(running, (mean, variance))]
    return [op.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon), *updated]


@lowers("Gemm", before=11)
def gemm(op: Lowering, a: Value, b: Value, c: Value | None = None, **attrs: Any) -> Value | None:
    return None if c else op.native("Gemm", a, b, [0], **attrs)


@lowers("RNN", "GRU", "LSTM", before=14)
def batch_first(op: Lowering, *inputs: Value | None, layout: int = 0, **attrs: Any) -> list[Value] | None:
    if not layout:
        return None
    swapped = [op.Transpose(x, perm=[1, 0, 2]) if x and index in (0, 5, 6) else x for index, x in enumerate(inputs)]
    steps, *states = op.call(op.op_type, *swapped, outputs=max(op.count, 2), **attrs)
    return [op.Transpose(steps, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)]
