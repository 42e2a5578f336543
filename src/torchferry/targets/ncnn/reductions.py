"""Rules that combine the elements along some axes: reductions, softmax, running sums and normalizations."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.targets.ncnn import batch, tensors
from torchferry.targets.ncnn.elementwise import binary
from torchferry.targets.ncnn.movement import as_tensor, known
from torchferry.targets.ncnn.network import MAX_RANK, Network, is_fixed, rules
from torchferry.targets.ncnn.tensors import Operand, Tensor

_OPERATIONS = {"ReduceSum": 0, "ReduceMean": 3, "ReduceMax": 4, "ReduceMin": 5, "ReduceProd": 6}
POOLING_TYPES = {"ReduceMax": 0, "ReduceMean": 1}


@rules(*_OPERATIONS)
def reduce(net: Network, x: Operand, axes: Operand, *, keepdims: int = 1, **_: int) -> Tensor:
    reduced = [axis % x.ndim for axis in known(axes, "axes")]
    result = reduce_axes(net, net.op_type, as_tensor(net, x), reduced)
    if keepdims:
        return result
    sizes = batch.full_shape(net, result)
    return batch.reshaped(net, result, [size for axis, size in enumerate(sizes) if axis not in reduced])


def reduce_axes(net: Network, op_type: str, x: Tensor, axes: Collection[int]) -> Tensor:
    """The result keeps the axes, with the size 1."""
    batch.require_apart(x, axes)
    labels = [None if size == 1 else axis in axes for axis, size in enumerate(x.shape)]
    if True not in labels:
        return x
    groups = tensors.group_axes(x.shape, labels, x.blob.shape)
    if len(groups) > MAX_RANK:
        for axis in axes:
            x = reduce_axes(net, op_type, x, [axis])
        return x
    blob = tensors.grouped(net, x, groups)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    blob_shape = tensors.grouped_shape(shape, groups)
    if op_type in POOLING_TYPES and blob_shape == (blob.shape[0], 1, 1):  # Pooling has SIMD kernels.
        pooled = net.add("Pooling", [blob], blob.shape[:1], pooling_type=POOLING_TYPES[op_type], global_pooling=1)
        return x.holding(pooled, shape)
    blob_axes = [index for index, group in enumerate(groups) if group and group[0] in axes]
    return x.holding(net.add("Reduction", [blob], blob_shape, **reduction_parameters(op_type, blob_axes)), shape)


def reduction_parameters(op_type: str, axes: list[int]) -> dict[str, Any]:
    """`fixbug0` says that the axes do not count a batch."""
    return {"operation": _OPERATIONS[op_type], "axes": axes, "reduce_all": 0, "keepdims": 1, "fixbug0": 1}


def _along_axis(net: Network, layer_type: str, x: Operand, axis: int, **parameters: Any) -> Tensor:
    x = as_tensor(net, x)
    axis %= x.ndim
    batch.require_apart(x, [axis])
    groups, index = tensors.isolate_axis(x, axis)
    blob = tensors.grouped(net, x, groups)
    return x.holding(net.add(layer_type, [blob], blob.shape, axis=index, **parameters))


@rules("Softmax")
def softmax(net: Network, x: Operand, *, axis: int = -1) -> Tensor:
    return _along_axis(net, "Softmax", x, axis, fixbug0=1)


@rules("CumSum")
def cumulative_sum(net: Network, x: Operand, axis: np.ndarray, **_: int) -> Tensor:
    return _along_axis(net, "CumulativeSum", x, axis.item())


# Normalizations


@rules("LayerNormalization")
def layer_norm(
    net: Network,
    x: Operand,
    scale: Operand,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    **_: int,
) -> Tensor:
    weights = [scale, np.zeros((), np.float32) if bias is None else bias]
    return _normalize_rows(net, "LayerNorm", as_tensor(net, x), axis % x.ndim, epsilon, weights)


@rules("RMSNormalization")
def rms_norm(net: Network, x: Operand, scale: Operand, *, axis: int = -1, epsilon: float = 1e-5, **_: int) -> Tensor:
    return _normalize_rows(net, "RMSNorm", as_tensor(net, x), axis % x.ndim, epsilon, [scale])


def _normalize_rows(
    net: Network, layer_type: str, x: Tensor, axis: int, epsilon: float, weights: Sequence[Operand]
) -> Tensor:
    """Normalizes over all axes from this one on. `weights` are the scale, and perhaps the bias."""
    batch.require_apart(x, range(axis, x.ndim))
    row_shape = x.shape[axis:]
    length = sym.product(row_shape)
    rows = (sym.product(x.shape[:axis]), length)
    constants = [weight for weight in weights if isinstance(weight, np.ndarray) and weight.ndim <= len(row_shape)]
    if not weights or len(constants) < len(weights) or not is_fixed(row_shape):
        blob = tensors.view(net, x.blob, rows)
        return _scaled(net, x.holding(net.add(layer_type, [blob], rows, eps=epsilon, affine=0)), weights)
    blob = x.blob
    if blob.shape[-1] != length or len(blob.shape) == MAX_RANK:
        blob = tensors.view(net, blob, rows)
    arrays = [np.broadcast_to(weight, row_shape) for weight in constants]
    return x.holding(net.add(layer_type, [blob], blob.shape, arrays, affine_size=length, eps=epsilon))


def _scaled(net: Network, x: Tensor, weights: Sequence[Operand]) -> Tensor:
    for operation, weight in zip(["Mul", "Add"], weights):
        x = binary(net, operation, x, weight)
    return x


@rules("InstanceNormalization")
def instance_norm(net: Network, x: Operand, scale: Operand, bias: Operand, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(net, x, scale, bias, num_groups=scale.shape[0], epsilon=epsilon)


@rules("GroupNormalization")
def group_norm(
    net: Network, x: Operand, scale: Operand, bias: Operand, *, num_groups: int, epsilon: float = 1e-5, **_: int
) -> Tensor:
    x = as_tensor(net, x)
    batch.require_leading(x)
    count, _channels, *spatial = x.shape
    [channels] = scale.shape
    if count == 1 and isinstance(scale, np.ndarray) and isinstance(bias, np.ndarray):
        blob = x.blob
        if blob.shape[0] != channels:
            blob = tensors.view(net, blob, (channels, sym.product(spatial)))
        parameters = {"group": num_groups, "channels": channels, "eps": epsilon}
        return x.holding(net.add("GroupNorm", [blob], blob.shape, [scale, bias], **parameters))
    by_group = Tensor(x.blob, (count, num_groups, sym.floordiv(channels, num_groups), *spatial))
    normalized = x.holding(_normalize_rows(net, "LayerNorm", by_group, 2, epsilon, []).blob)
    per_channel = [channels] + [1] * len(spatial)
    return _scaled(net, normalized, [batch.reshaped(net, as_tensor(net, each), per_channel) for each in (scale, bias)])
