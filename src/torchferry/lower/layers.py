"""Rules for network layers that are one operator in the canonical graph: Gelu, normalizations, Gemm and a few more."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.slicing import END


@decomposes("Gelu", before=20)
def gelu(op: LoweringBuilder, x: Value, *, approximate: str = "none") -> Value:
    """Runtimes recognize exactly these arrangements of nodes, and fuse them."""
    if approximate == "none":
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    # The constant comes first. ONNX Runtime would share a model's own `x * 0.5` with this, and then fuse it away.
    return op.Mul(op.Mul(0.5, x), op.Add(op.Tanh(inner), 1.0))


@lowers("Gelu", since=20)
def native_gelu(op: LoweringBuilder, x: Value, *, approximate: str = "none") -> Value:
    return op.native("Gelu", x, approximate=approximate)


# Normalizations


@lowers("GroupNorm")
def group_norm(op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float) -> Value:
    """Before opset 21, it is an InstanceNormalization in which each group is one channel."""
    if op.target.opset >= 21:
        return op.native("GroupNormalization", x, scale, bias, num_groups=num_groups, epsilon=epsilon)
    grouped = op.Reshape(x, [0, num_groups, -1])
    normalized = op.InstanceNormalization(grouped, [1.0] * num_groups, [0.0] * num_groups, epsilon=epsilon)
    per_channel = _per_channel_shape(op, x)
    scaled = op.Mul(op.Reshape(normalized, op.Shape(x)), op.Reshape(scale, per_channel))
    return op.Add(scaled, op.Reshape(bias, per_channel))


@decomposes("GroupNorm")
def group_norm_keeping_spatial_axes(
    op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float
) -> Value:
    """Splits only the channel axis, so that an engine with a channels-last layout need not move the data."""
    batch, channels, *spatial = op.sizes(x)
    grouped = op.Reshape(x, op.shape(batch, num_groups, op.Div(channels, num_groups), *spatial))
    normalized = _standardize(op, grouped, list(range(2, len(spatial) + 3)), epsilon)
    return _scale_channels(op, op.Reshape(normalized, op.shape(batch, channels, *spatial)), scale, bias)


@decomposes("InstanceNormalization")
def instance_norm(op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    spatial_axes = list(range(2, op.rank(x)))
    return _scale_channels(op, _standardize(op, x, spatial_axes, epsilon), scale, bias)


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
    """Returns the result, the mean and the inverse deviation. The statistics of float16 are computed in float32."""
    axes = list(range(axis, 0 if axis < 0 else op.rank(x)))
    dtype = x.dtype
    if dtype == DataType.FLOAT16:
        x = op.cast(x, DataType.FLOAT)
    mean = op.ReduceMean(x, axes)
    centered = op.Sub(x, mean)
    deviation = _root_mean_square(op, centered, axes, epsilon)
    result = op.Mul(op.cast(op.Div(centered, deviation), dtype), scale)
    if bias is not None:
        result = op.Add(result, bias)
    return [result, mean, op.Reciprocal(deviation)]


@lowers("RMSNorm")
def rms_norm(op: LoweringBuilder, x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    """Normalizes over the axes from `axis` on. In this operator of ours, `axis` is always negative."""
    if op.target.opset >= 23:
        return op.native("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    return op.Mul(op.Div(x, _root_mean_square(op, x, list(range(axis, 0)), epsilon)), scale)


@decomposes("BatchNormalization", before=14)
def training_batch_norm(
    op: LoweringBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    running_mean: Value,
    running_variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value] | None:
    """Computes the statistics of the batch, and normalizes with those. Also returns the updated running statistics."""
    if not training_mode:
        return None
    axes = [0, *range(2, op.rank(x))]
    mean = op.ReduceMean(x, axes, keepdims=0)
    centered = op.Sub(x, op.Reshape(mean, _per_channel_shape(op, x)))
    variance = op.ReduceMean(op.Pow(centered, 2.0), axes, keepdims=0)
    next_mean = op.Add(op.Mul(running_mean, momentum), op.Mul(mean, 1 - momentum))
    next_variance = op.Add(op.Mul(running_variance, momentum), op.Mul(variance, 1 - momentum))
    return [op.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon), next_mean, next_variance]


@decomposes("BatchNormalization")
def inference_batch_norm(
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
    return _scale_channels(op, x, factor, op.Sub(bias, op.Mul(mean, factor)))


@decomposes("LpNormalization")
def lp_norm(op: LoweringBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = op.call(f"ReduceL{p}", x, [axis])
    return op.Div(x, op.Where(op.Greater(norm, 0.0), norm, 1.0))


@decomposes("LRN")
def local_response_norm(
    op: LoweringBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """Sums the squares over a window of `size` channels, as that many shifted slices."""
    squares = op.Pad(op.Mul(x, x), [(size - 1) // 2, size // 2], None, [1])
    channels = op.size(x, 1)
    shifted = [op.Slice(squares, [shift], op.Add(channels, shift), [1]) for shift in range(size)]
    return op.Div(x, op.Pow(op.Add(op.Mul(op.Sum(*shifted), alpha / size), bias), beta))


def _root_mean_square(op: LoweringBuilder, x: Value, axes: list[int], epsilon: float) -> Value:
    return op.Sqrt(op.Add(op.ReduceMean(op.Pow(x, 2.0), axes), epsilon))


def _standardize(op: LoweringBuilder, x: Value, axes: list[int], epsilon: float) -> Value:
    """Brings x to mean 0 and variance 1 over these axes."""
    centered = op.Sub(x, op.ReduceMean(x, axes))
    return op.Div(centered, _root_mean_square(op, centered, axes, epsilon))


def _per_channel_shape(op: LoweringBuilder, x: Value) -> list[int]:
    """Returns the shape in which a vector broadcasts along the channel axis of x."""
    return [-1] + [1] * (op.rank(x) - 2)


def _scale_channels(op: LoweringBuilder, x: Value, scale: Value, bias: Value) -> Value:
    """Computes x * scale + bias channel by channel, leaving out a scale of ones and a bias of zeros."""
    if not _is_filled_with(scale, 1):
        x = op.Mul(x, op.Reshape(op.cast(scale, x.dtype), _per_channel_shape(op, x)))
    if not _is_filled_with(bias, 0):
        x = op.Add(x, op.Reshape(op.cast(bias, x.dtype), _per_channel_shape(op, x)))
    return x


def _is_filled_with(x: Value, number: int) -> bool:
    known = constant_value(x)
    return known is not None and bool((known == number).all())


# Other layers


@decomposes("Gemm")
def gemm_as_matmul(
    op: LoweringBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    **attrs: int,
) -> Value:
    if attrs.get("transA"):
        a = op.Transpose(a, perm=[1, 0])
    if attrs.get("transB"):
        b = op.Transpose(b, perm=[1, 0])
    product = op.MatMul(a, b)
    if alpha != 1:
        product = op.Mul(product, alpha)
    if c is None or beta == 0:
        return product
    if beta != 1:
        c = op.Mul(c, beta)
    return op.Add(product, c)


@lowers("Gemm", before=11)
def gemm_with_bias(op: LoweringBuilder, a: Value, b: Value, c: Value | None = None, **attrs: Any) -> Value | None:
    """Before opset 11, the third input is required."""
    if c is not None:
        return None
    return op.native("Gemm", a, b, [0], **attrs)


@decomposes("Dropout", before=12)
def inference_dropout(
    op: LoweringBuilder, x: Value, ratio: Value | None = None, training: Value | None = None, **_: Any
) -> list[Value]:
    """Returns the input, and a mask that keeps everything."""
    is_training = training is not None and op.require_constant(training, "training_mode")
    if is_training and (ratio is None or op.require_constant(ratio, "ratio")):
        op.refuse("it is in training mode")
    return [op.Identity(x), op.Expand(np.array(True), op.Shape(x))]


@lowers("Roll")
def roll(op: LoweringBuilder, x: Value, shift: Value, *, axis: int) -> Value:
    """`shift` is a vector of one element, already taken modulo the size of the axis."""
    if op.target.opset < 10 and constant_value(shift) is None:  # Slice takes only constant bounds there.
        size = op.size(x, axis)
        indices = op.Sub(op.arange(size), shift)
        return op.take(x, op.Where(op.Less(indices, 0), op.Add(indices, size), indices), axis)
    cut = op.Neg(shift)  # For a shift of zero, the first piece is everything and the second is empty.
    return op.Concat(op.Slice(x, cut, [END], [axis]), op.Slice(x, [0], cut, [axis]), axis=axis)
