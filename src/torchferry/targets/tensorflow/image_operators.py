"""TensorFlow's convolutions, pools and resizes. The rules get the nodes that `layout_images.py` wrote, all in NHWC."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant, constant_value
from torchferry.targets.tensorflow.layout import dims
from torchferry.targets.translation import EngineBuilder, Rules, T, int32

rules = Rules()


def _for_all_axes(spatial: Sequence[int]) -> list[int]:
    """TensorFlow's window attributes also have an entry for the batch and for the channels."""
    return [1, *spatial, 1]


def _add_bias(tf: EngineBuilder, y: Value, bias: Value | None) -> Value:
    return y if bias is None else tf.BiasAdd(y, bias)


@rules("Resize")
def resize(tf: EngineBuilder, x: Value, size: Value, *, mode: str, **flags: Any) -> Value:
    op_type = "ResizeBilinear" if mode == "linear" else "ResizeNearestNeighbor"
    return tf.call(op_type, x, tf.cast(size, T.INT32), **flags)


@rules("MaxPool", "AveragePool")
def pool(
    tf: EngineBuilder, x: Value, *, kernel: Sequence[int], strides: Sequence[int], padding: str, **_: Any
) -> Value:
    op_type = "MaxPool" if tf.op_type == "MaxPool" else "AvgPool"
    return tf.call(op_type, x, ksize=_for_all_axes(kernel), strides=_for_all_axes(strides), padding=padding)


@rules("Conv")
def conv(
    tf: EngineBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    depthwise: int,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Value:
    strides = _for_all_axes(strides)
    if not depthwise:
        y = tf.call(f"Conv{len(kernel)}D", x, w, dilations=_for_all_axes(dilations), strides=strides, padding=padding)
        if bias is not None and dims(x)[-1] != dims(w)[-2]:
            # TensorFlow would fuse a BiasAdd with the convolution, into a kernel that has no groups.
            return tf.Add(y, bias)
        return _add_bias(tf, y, bias)

    w = _depthwise_weights(tf, w, kernel, channels=depthwise)
    if max(dilations) == 1:
        y = tf.DepthwiseConv2dNative(x, w, strides=strides, padding=padding)
    else:
        y = _dilated_depthwise_conv(tf, x, w, kernel, strides, dilations, padding)
    return _add_bias(tf, y, bias)


def _depthwise_weights(tf: EngineBuilder, w: Value, kernel: Sequence[int], channels: int) -> Value:
    """Reshapes [height, width, 1, out] to [height, width, channels, multiplier]."""
    shape = int32([*kernel, channels, -1])
    array = constant_value(w)
    if array is None:
        return tf.Reshape(w, shape)
    return constant(array.reshape(shape))


def _dilated_depthwise_conv(
    tf: EngineBuilder,
    x: Value,
    w: Value,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Value:
    """The CPU's depthwise kernel ignores or rejects dilation, so the pixels of each phase become an image of their own.

    Height and width are padded to multiples of the dilation for that, and the result is cropped by the same amount.
    """
    block = int32(dilations)
    total_padding = (int32(kernel) - 1) * block if padding == "SAME" else np.zeros_like(block)
    before = total_padding // 2
    conv_padding = np.stack([before, total_padding - before], axis=1)

    height_and_width = tf.StridedSlice(tf.Shape(x, dtype=T.INT32), int32([1]), int32([3]), int32([1]))
    to_multiple = tf.FloorMod(tf.Neg(height_and_width), block)
    crops = tf.Pad(tf.ExpandDims(to_multiple, int32(1)), int32([[0, 0], [1, 0]]))  # a row (0, amount) for each axis
    phases = tf.SpaceToBatchND(x, block, tf.Add(crops, conv_padding))
    convolved = tf.DepthwiseConv2dNative(phases, w, strides=strides, padding="VALID")
    return tf.BatchToSpaceND(convolved, block, crops)


@rules("ConvTranspose")
def conv_transpose(
    tf: EngineBuilder,
    x: Value,
    w: Value,
    bias: Value | None,
    output_shape: Value,
    *,
    strides: Sequence[int],
    padding: str,
    **_: Any,
) -> Value:
    output_shape = tf.cast(output_shape, T.INT32)
    y = tf.Conv2DBackpropInput(output_shape, w, x, strides=_for_all_axes(strides), padding=padding, dtype=x.dtype)
    return _add_bias(tf, y, bias)
