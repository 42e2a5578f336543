"""Layout rules for the operators that TensorFlow has only for channels-last images.

These rules are why values get permuted at all: each asks for its input with the channels last, and leaves its result
that way. They also replace ONNX's attributes by those that the rules in `image_operators.py` take.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.convolution import Window
from torchferry.lower.resize import optional_input
from torchferry.targets.tensorflow.layout import Layout, Perm, channels_last, dims
from torchferry.targets.tensorflow.restrictions import LiteTarget, padding_name, resize_flags


def _with_channels_last(layout: Layout, x: Value) -> tuple[Value, Perm]:
    perm = channels_last(layout.op.rank(x))
    return layout.materialize(x, perm), perm


def _window_attributes(layout: Layout, x: Value, attrs: dict[str, Any]) -> dict[str, Any]:
    window = Window.from_attributes(attrs)
    return {
        "padding": padding_name(layout.op.anchor.op_type, dims(x)[2:], attrs),
        "kernel": window.kernel.tolist(),
        "strides": window.strides.tolist(),
        "dilations": window.dilations.tolist(),
    }


def pool(layout: Layout, x: Value, **attrs: Any) -> None:
    image, perm = _with_channels_last(layout, x)
    layout.emit(perm, image, **_window_attributes(layout, x, attrs))


def rearrange_blocks(layout: Layout, x: Value, *, blocksize: int, **_: Any) -> None:
    image, perm = _with_channels_last(layout, x)
    layout.emit(perm, image, block_size=blocksize)


def conv(layout: Layout, x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any) -> None:
    """The new attribute `depthwise` is the number of input channels of a depthwise convolution, and otherwise 0."""
    image, perm = _with_channels_last(layout, x)
    is_depthwise = group > 1 and dims(w)[1] == 1
    weights = layout.materialize(w, _conv_weight_perm(layout, len(perm), is_depthwise))
    bias = layout.materialize_optional(bias)
    window = _window_attributes(layout, x, attrs)
    layout.emit(perm, image, weights, bias, **window, depthwise=group if is_depthwise else 0)


def _conv_weight_perm(layout: Layout, rank: int, is_depthwise: bool) -> Perm:
    """Returns the permutation from ONNX's weights, [out, in, height, width], to the target's."""
    if not isinstance(layout.target, LiteTarget) or rank != 4:
        return (*range(2, rank), 1, 0)  # [height, width, in, out]
    if is_depthwise:
        return (1, 2, 3, 0)  # [1, height, width, out]
    return (0, 2, 3, 1)  # [out, height, width, in]


def conv_transpose(layout: Layout, x: Value, w: Value, bias: Value | None = None, **attrs: Any) -> None:
    """The new node has a fourth input, the NHWC shape of its result, which both engines need."""
    op = layout.op
    window = Window.from_attributes(attrs)
    growth = window.span - window.strides - window.before - window.after + attrs.get("output_padding", 0)
    input_sizes = op.shape(layout.size(x, 2), layout.size(x, 3))
    output_sizes = op.Add(op.Mul(input_sizes, window.strides), growth)
    # ONNX's weights are [in, out, height, width].
    if isinstance(layout.target, LiteTarget):
        weights = layout.materialize(w, (1, 2, 3, 0))  # [out, height, width, in]
    else:
        weights = layout.materialize(w, (2, 3, 1, 0))  # [height, width, out, in]
    output_shape = op.shape(layout.size(x, 0), output_sizes, layout.size(w, 1))
    image, perm = _with_channels_last(layout, x)
    bias = layout.materialize_optional(bias)
    layout.emit(perm, image, weights, bias, output_shape, **_window_attributes(layout, x, attrs))


def resize(
    layout: Layout, x: Value, _roi: Value | None, scales: Value | None, sizes: Value | None = None, **attrs: Any
) -> None:
    """The new node has two inputs: the image, and the height and width of the result."""
    new_size = _resized_height_and_width(layout, x, scales, optional_input(sizes))
    image, perm = _with_channels_last(layout, x)
    flags = resize_flags(attrs) or {}
    layout.emit(perm, image, new_size, mode=attrs.get("mode", "nearest"), **flags)


def _resized_height_and_width(layout: Layout, x: Value, scales: Value | None, sizes: Value | None) -> Value:
    op = layout.op
    inferred = dims(layout.result)[2:]
    if len(inferred) == 2 and all(isinstance(size, int) for size in inferred):
        return op.shape(*inferred)
    if sizes is not None:
        return op.shape(*layout.vector_entries(sizes)[2:])
    factors = np.array(constant_value(scales), np.float64)[2:]
    return op.shape(*(_scaled_size(layout, x, axis, factor) for axis, factor in enumerate(factors, start=2)))


def _scaled_size(layout: Layout, x: Value, axis: int, factor: float) -> int | Value:
    size = dims(x)[axis]
    if isinstance(size, int):
        return round(size * factor)
    return layout.op.Mul(layout.size(x, axis), int(factor))  # lowering leaves only whole factors on a dynamic axis
