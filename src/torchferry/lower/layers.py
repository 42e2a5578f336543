"""Activations, norms and rolls that are one operator in the canonical graph."""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph.builder import Value
from torchferry.lower.legaliser import Lowering, lowers

END = np.iinfo(np.int64).max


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
    assert x.shape is not None
    grouped = op.Reshape(x, [0, num_groups, -1])
    normal = op.InstanceNormalization(grouped, [1.0] * num_groups, [0.0] * num_groups, epsilon=epsilon)
    per_channel = [-1] + [1] * (len(x.shape) - 2)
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
    cut = op.Neg(shift)  # at zero, the first piece is everything and the second nothing
    return op.Concat(op.Slice(x, cut, [END], [axis]), op.Slice(x, [0], cut, [axis]), axis=axis)
