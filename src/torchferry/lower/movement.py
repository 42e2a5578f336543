"""Rules for operators that mask or rearrange elements in a fixed pattern: triangles, blocks and patches."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.convolution import Window
from torchferry.lower.registry import decomposes


@decomposes("EyeLike")
def eye_like(op: LoweringBuilder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    on_diagonal = op.Equal(_diagonal_offsets(op, x), k)
    return op.cast(on_diagonal, DataType(dtype) if dtype else x.dtype)


@decomposes("Trilu", before=14)
def trilu(op: LoweringBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    comparison = "Less" if upper else "Greater"
    is_outside = op.call(comparison, _diagonal_offsets(op, x), 0 if k is None else k)
    return op.Where(is_outside, 0, x)


def _diagonal_offsets(op: LoweringBuilder, x: Value) -> Value:
    """Returns column - row, for each element of the last two axes of x."""
    columns = op.arange(op.size(x, -1))
    rows = op.Unsqueeze(op.arange(op.size(x, -2)), [1])
    return op.Sub(columns, rows)


@decomposes("DepthToSpace", before=11)
def depth_to_space_in_dcr_order(op: LoweringBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value | None:
    """Reorders the channels for the mode "CRD", which is PyTorch's. Before opset 11, there is only "DCR"."""
    if mode == "DCR":
        return None
    channels = op.Reshape(op.arange(op.size(x, 1)), [-1, blocksize**2])
    order = op.Reshape(op.Transpose(channels, perm=[1, 0]), [-1])
    return op.DepthToSpace(op.take(x, order, 1), blocksize=blocksize)


@decomposes("DepthToSpace")
def depth_to_space(op: LoweringBuilder, x: Value, *, blocksize: int, **_: Any) -> Value:
    """The mode is "DCR" here, since the rule above is tried first."""
    batch, channels, height, width = op.sizes(x)
    channels = op.Div(channels, blocksize**2)
    new_height = op.Mul(height, blocksize)
    new_width = op.Mul(width, blocksize)
    blocks = op.Reshape(x, op.shape(batch, blocksize, blocksize, channels, height, width))
    return op.Reshape(op.Transpose(blocks, perm=[0, 3, 4, 1, 5, 2]), op.shape(batch, channels, new_height, new_width))


@decomposes("SpaceToDepth")
def space_to_depth(op: LoweringBuilder, x: Value, *, blocksize: int, **_: Any) -> Value:
    batch, channels, height, width = op.sizes(x)
    height = op.Div(height, blocksize)
    width = op.Div(width, blocksize)
    new_channels = op.Mul(channels, blocksize**2)
    blocks = op.Reshape(x, op.shape(batch, channels, height, blocksize, width, blocksize))
    return op.Reshape(op.Transpose(blocks, perm=[0, 3, 5, 1, 2, 4]), op.shape(batch, new_channels, height, width))


@decomposes("Col2Im", before=18)
def col2im(op: LoweringBuilder, x: Value, image_shape: Value, block_shape: Value, **attrs: Any) -> Value:
    """Adds the patches up with a transposed convolution, in which input channel i feeds only tap i of the kernel.

    x is [batch, channels * taps, patches]. Each channel of the image is treated as a batch item of its own.
    """
    kernel_shape = op.require_constant(block_shape, "block_shape")
    window = Window.from_attributes({**attrs, "kernel_shape": kernel_shape})
    taps = int(np.prod(kernel_shape))
    room = op.Add(image_shape, window.before + window.after - window.span)
    patch_counts = op.Add(op.Div(room, window.strides), 1)

    one_hot_taps = np.eye(taps, dtype=np.float32).reshape(taps, 1, *kernel_shape)
    weight = op.cast(constant(one_hot_taps), x.dtype)
    planes = op.Reshape(x, op.shape(-1, taps, patch_counts))
    summed = op.ConvTranspose(
        planes, weight, kernel_shape=kernel_shape, strides=window.strides.tolist(), dilations=window.dilations.tolist()
    )
    # The patches may stop up to stride - 1 short of the end of the padded image.
    pads_before = [0, 0, *window.zeros.tolist()]
    pads_after = [0, 0, *(window.strides - 1).tolist()]
    padded = op.Pad(summed, pads_before + pads_after)
    image = op.Slice(padded, window.before, op.Add(image_shape, window.before), window.axes)
    return op.Reshape(image, op.shape(op.size(x, 0), op.Div(op.size(x, 1), taps), image_shape))
