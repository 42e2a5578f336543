"""Rounding to a model's own quantization scales: fake quantization, `quantized_decomposed`, and integer products.

A float `x` is stored as the integer *level* `round(x / scale) + zero_point`, within some bounds. Where the scale is a
constant and the levels fit 8 bits, that is written as QuantizeLinear and DequantizeLinear (QDQ), which runtimes fuse
with the layers between them into integer kernels:

    fake_quantize(x, 0.1, 5, 0, 255)          DequantizeLinear(QuantizeLinear(x, 0.1, 5), 0.1, 5)
    fake_quantize(weight, 0.1, 0, -128, 127)  DequantizeLinear(levels of the weight, 0.1, 0)

Anything else, such as 16 bits or a scale that is computed from the input, is plain arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx_ir import DataType
from torch import Tensor

from torchferry.capture.ir.builder import FLOAT, GraphBuilder, Untranslatable
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.compat import packed_weights

#: The lowest and the highest level of each of torch's quantized dtypes.
LEVELS = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(2**31), 2**31 - 1)}


class Grid(NamedTuple):
    """The floats that levels stand for. The scale and the zero point are scalars, or vectors along `axis`."""

    scale: Value
    zero_point: Value
    low: int
    high: int
    axis: int | None = None

    @classmethod
    def of(cls, op: GraphBuilder, scale: Any, zero_point: Any, low: Any, high: Any, axis: int | None = None) -> Grid:
        """Takes numbers or values. Without an axis, a value may have any shape with one element."""
        if isinstance(low, Value):
            low = _constant_number(low)
            high = _constant_number(high)
        shape = [] if axis is None else [-1]
        scale = op.reshape(op.cast(scale, FLOAT), shape)
        zero_point = op.reshape(op.cast(zero_point, FLOAT), shape)
        return cls(scale, zero_point, low, high, axis)

    @property
    def dtype(self) -> DataType | None:
        """The type of the levels in QDQ nodes, or None if those cannot express the grid."""
        zero_point = self.zero_point.const_value
        if self.scale.const_value is None or zero_point is None or (zero_point % 1).any():
            return None
        for dtype in (DataType.UINT8, DataType.INT8):
            if dtype.min <= min(self.low, zero_point.min()) and max(self.high, zero_point.max()) <= dtype.max:
                return dtype
        return None


def _constant_number(value: Value) -> int:
    if value.const_value is None:
        raise Untranslatable("bounds that depend on the inputs")
    return int(value.const_value.item())


def _shape_along_axis(grid: Grid, rank: int) -> list[int]:
    """The shape in which the grid's parameters broadcast with a tensor of this rank."""
    if grid.axis is None:
        return []
    return [-1 if axis == grid.axis % rank else 1 for axis in range(rank)]


def _linear_node(op: GraphBuilder, op_type: str, x: Value, grid: Grid) -> Value:
    axis = None if grid.axis is None else grid.axis % x.rank
    return op.call(op_type, x, grid.scale, op.cast(grid.zero_point, grid.dtype), axis=axis)


def quantize(op: GraphBuilder, x: Value, grid: Grid) -> Value:
    """Returns the levels of `x`, in the grid's dtype if it has one, and else as floats."""
    x = op.cast(x, FLOAT)
    shape = _shape_along_axis(grid, x.rank)
    scale = op.reshape(grid.scale, shape)
    zero_point = op.reshape(grid.zero_point, shape)
    dtype = grid.dtype
    if dtype is None:
        levels = op.Add(op.Round(op.Mul(x, op.Div(1.0, scale))), zero_point)
        return op.Clip(levels, grid.low, grid.high)
    if x.const_value is not None:
        # PyTorch multiplies by the reciprocal, which now and then rounds otherwise than a division.
        reciprocal = op.Div(1.0, scale).const_value
        steps = np.rint(x.const_value * reciprocal)
        return op.constant(np.clip(steps + zero_point.const_value, grid.low, grid.high).astype(dtype.numpy()), x.name)

    low = grid.low
    if x.node.op == "Relu" and grid.axis is None:  # That is a bound at the zero point, which is often the lowest level.
        x = x.first_input
        low = max(low, _constant_number(zero_point))
    levels = _linear_node(op, "QuantizeLinear", x, grid)
    if (low, grid.high) == (dtype.min, dtype.max):
        return levels
    # Narrower bounds are applied after a first rounding, so that the layer in front can still be fused with that.
    lowest = op.Mul(op.Sub(low, zero_point), scale)
    highest = op.Mul(op.Sub(grid.high, zero_point), scale)
    rounded = dequantize(op, levels, grid)
    if grid.axis is None:
        return _linear_node(op, "QuantizeLinear", op.Clip(rounded, lowest, highest), grid)
    return _linear_node(op, "QuantizeLinear", op.Min(op.Max(rounded, lowest), highest), grid)


def dequantize(op: GraphBuilder, levels: Value, grid: Grid) -> Value:
    if grid.dtype is not None:
        return _linear_node(op, "DequantizeLinear", op.cast(levels, grid.dtype), grid)
    shape = _shape_along_axis(grid, levels.rank)
    steps = op.Sub(op.cast(levels, FLOAT), op.reshape(grid.zero_point, shape))
    return op.Mul(steps, op.reshape(grid.scale, shape))


def round_to_grid(op: GraphBuilder, x: Value, grid: Grid) -> Value:
    return dequantize(op, quantize(op, x, grid), grid)


def grid_of(op: GraphBuilder, tensor: Tensor) -> Grid:
    """The grid of a real quantized tensor."""
    if tensor.dtype not in LEVELS:
        raise Untranslatable(f"a tensor of {tensor.dtype}")
    low, high = LEVELS[tensor.dtype]
    if tensor.qscheme() == torch.per_tensor_affine:
        return Grid.of(op, tensor.q_scale(), tensor.q_zero_point(), low, high)
    scales = tensor.q_per_channel_scales().numpy()
    zero_points = tensor.q_per_channel_zero_points().numpy()
    return Grid.of(op, scales, zero_points, low, high, tensor.q_per_channel_axis())


def quantized_constant(op: GraphBuilder, tensor: Tensor) -> Value:
    """The floats that a real quantized tensor stands for. The file stores its levels."""
    grid = grid_of(op, tensor)
    return dequantize(op, op.constant(tensor.int_repr().contiguous().numpy()), grid)


@translates("fake_quantize_per_tensor_affine")
def fake_quantize(op: GraphBuilder, x: Value, scale: Any, zero_point: Any, low: int, high: int) -> Value:
    return round_to_grid(op, x, Grid.of(op, scale, zero_point, low, high))


@translates("fake_quantize_per_channel_affine", "quantized_decomposed::fake_quant_per_channel")
def fake_quantize_per_channel(
    op: GraphBuilder, x: Value, scale: Value, zero_point: Value, axis: int, low: int, high: int
) -> Value:
    grid = Grid.of(op, scale, zero_point, low, high, axis)
    if not zero_point.dtype.is_floating_point() or grid.dtype is not None:
        return round_to_grid(op, x, grid)
    # A zero point that is no whole number is added before the rounding.
    shape = _shape_along_axis(grid, x.rank)
    steps = op.Mul(op.cast(x, FLOAT), op.Div(1.0, op.reshape(grid.scale, shape)))
    levels = op.Round(op.Add(steps, op.reshape(grid.zero_point, shape)))
    return dequantize(op, op.Clip(levels, low, high), grid)


@translates("_fake_quantize_learnable_per_tensor_affine")
def learnable(op: GraphBuilder, x: Value, scale: Value, zero_point: Value, low: int, high: int, *_: Any) -> Value:
    return fake_quantize(op, x, scale, _nearest_level(op, zero_point, low, high), low, high)


@translates("_fake_quantize_learnable_per_channel_affine")
def learnable_per_channel(
    op: GraphBuilder, x: Value, scale: Value, zero_point: Value, axis: int, low: int, high: int, *_: Any
) -> Value:
    return round_to_grid(op, x, Grid.of(op, scale, _nearest_level(op, zero_point, low, high), low, high, axis))


def _nearest_level(op: GraphBuilder, zero_point: Value, low: int, high: int) -> Value:
    if zero_point.const_value is None:
        return op.Clip(op.Round(zero_point), low, high)
    return op.constant(np.clip(np.rint(zero_point.const_value), low, high))


@translates("_int_mm")
def int_mm(op: GraphBuilder, a: Value, b: Value) -> Value:
    return op.MatMulInteger(a, b)


@translates("_weight_int8pack_mm")
def weight_int8_mm(op: GraphBuilder, x: Value, levels: Value, scales: Value) -> Value:
    weight = dequantize(op, op.Transpose(levels, perm=[1, 0]), Grid.of(op, 1.0, 0, -128, 127))
    return op.Mul(op.MatMul(op.cast(x, FLOAT), weight), op.cast(scales, FLOAT))


# The operators of `quantized_decomposed`, which keep levels in plain integer tensors


def _decomposed_grid(op: GraphBuilder, dtype: torch.dtype, *parameters: Any) -> Grid:
    if dtype.is_floating_point:
        raise Untranslatable(f"a tensor of {dtype}")
    return Grid.of(op, *parameters)


@translates("quantized_decomposed::quantize_per_tensor")
def quantize_per_tensor(
    op: GraphBuilder, x: Value, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype
) -> Value:
    return quantize(op, x, _decomposed_grid(op, dtype, scale, zero_point, low, high))


@translates("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(
    op: GraphBuilder, x: Value, scale: Value, zero_point: Value, axis: int, low: int, high: int, dtype: torch.dtype
) -> Value:
    return quantize(op, x, _decomposed_grid(op, dtype, scale, zero_point, low, high, axis))


@translates("quantized_decomposed::dequantize_per_tensor")
def dequantize_per_tensor(op: GraphBuilder, levels: Value, scale: Any, zero_point: Any, *_: Any, **__: Any) -> Value:
    """PyTorch ignores the bounds that it is given, so any level of the dtype may occur."""
    return dequantize(op, levels, Grid.of(op, scale, zero_point, int(levels.dtype.min), int(levels.dtype.max)))


@translates("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    op: GraphBuilder, levels: Value, scale: Value, zero_point: Value | None, axis: int, *_: Any, **__: Any
) -> Value:
    zero_points = np.zeros(scale.dims, np.float32) if zero_point is None else zero_point
    return dequantize(op, levels, Grid.of(op, scale, zero_points, int(levels.dtype.min), int(levels.dtype.max), axis))


@decomposition("quantized_decomposed::choose_qparams")
def choose_parameters(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least = x.min().clamp(max=0)
    scale = ((x.max().clamp(min=0) - least) / (high - low)).clamp(min=eps)
    zero_point = (low - (least / scale).round()).clamp(low, high)
    return scale.double().view(1), zero_point.long().view(1)


@decomposition("quantized_decomposed::choose_qparams_symmetric")
def choose_symmetric_parameters(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = (x.abs().max() / ((high - low) / 2)).clamp(min=eps)
    return scale.double().view(1), torch.tensor([128 if dtype == torch.uint8 else 0])


def _as_torch_defines(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: packed_weights.decomposed_quantization_function(name)(*args, **kwargs)


for _name in (
    *("choose_qparams_per_token", "choose_qparams_per_token_asymmetric", "quantize_per_token", "dequantize_per_token"),
    *("quantize_per_channel_group", "dequantize_per_channel_group"),
):
    decomposition(f"quantized_decomposed::{_name}")(_as_torch_defines(_name))
