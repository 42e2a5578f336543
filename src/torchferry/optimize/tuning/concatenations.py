"""Avoids copying feature maps into one tensor, where a pooling or a narrow 1x1 convolution is all that reads it.

    MaxPool(Concat(a, b))    is    Concat(MaxPool(a), MaxPool(b)),    which copies a quarter as much at stride 2
    Conv(Concat(a, b), W)    is    Conv(a, W[:, :n]) + Conv(b, W[:, n:])

ONNX Runtime has the second convolution add to the result of the first, so the sum is no node of its own. A part that is
one pixel spread over the frame, as in atrous spatial pyramid pooling, is convolved as that pixel, and then broadcast.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value
from torchferry.graph.operators import attribute_values
from torchferry.optimize import convolutions
from torchferry.optimize.patterns import made_by, nodes_of
from torchferry.optimize.tuning.upsampling import interpolates_pixels

#: The widest of ONNX Runtime's blocks of channels. A part that does not fill its blocks would take a slower kernel.
_CHANNEL_BLOCK = 16


def avoid_concatenations(model: ir.Model) -> None:
    for concat in nodes_of(model, "Concat"):
        if not _joins_whole_blocks(concat):
            continue
        reader = convolutions.only_reader(concat.outputs[0])
        if _is_strided_pooling(reader):
            concat = _pool_each_part(concat, reader)
            reader = convolutions.only_reader(concat.outputs[0])
        if _is_narrow_layer(reader, len(concat.inputs)):
            _convolve_each_part(concat, reader)


def _joins_whole_blocks(concat: Any) -> bool:
    if concat.attributes.get_int("axis") != 1 or concat.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    widths = [convolutions.channels_of(part) for part in concat.inputs]
    return all(width and width % _CHANNEL_BLOCK == 0 for width in widths)


def _is_strided_pooling(node: Any) -> bool:
    if node is None or node.op_type not in ("MaxPool", "AveragePool") or len(node.outputs) > 1:
        return False
    return max(attribute_values(node).get("strides", [1])) > 1


def _is_narrow_layer(node: Any, part_count: int) -> bool:
    """Each further part reads and writes the result once more. That must be less than the copy that it saves."""
    if not convolutions.is_plain_conv(node) or not convolutions.is_pointwise(node):
        return False
    out_channels, in_channels = node.inputs[1].shape[:2]
    return (part_count - 1) * out_channels < in_channels


def _pool_each_part(concat: Any, pooling: Any) -> Any:
    """Returns the new Concat."""
    op = Builder(pooling)
    pooled_parts = []
    for part in concat.inputs:
        pooled = op.call(pooling.op_type, part, **attribute_values(pooling))
        pooled_parts.append(convolutions.with_channels(pooled, pooling.outputs[0], convolutions.channels_of(part)))
    joined = op.Concat(*pooled_parts, axis=1)
    editing.replace(pooling, [joined])
    return joined.producer()


def _convolve_each_part(concat: Any, conv: Any) -> None:
    weights = convolutions.weights_of(conv)
    ends = np.cumsum([convolutions.channels_of(part) for part in concat.inputs])
    terms = list(zip(concat.inputs, np.split(weights, ends[:-1], axis=1)))
    # The first term is never broadcast, so that the sum has the size of the frame.
    terms.sort(key=lambda term: _spread_pixel(term[0]) is not None)

    [first_part, first_weights], *other_terms = terms
    [result] = conv.outputs
    total = convolutions.conv_like(conv, first_part, first_weights)
    convolutions.with_channels(total, result, len(weights))
    for part, part_weights in other_terms:
        pixel = _spread_pixel(part)
        term = convolutions.conv_like(conv, pixel or part, part_weights, with_bias=False)
        convolutions.with_channels(term, pixel or result, len(weights))
        total = Builder(conv).Add(total, term)
        convolutions.with_channels(total, result, len(weights))
    editing.replace(conv, [total])


def _spread_pixel(part: Value) -> Value | None:
    """The single pixel of which a part is a resized copy."""
    resize = made_by(part, "Resize")
    if resize and interpolates_pixels(resize) and convolutions.is_one_pixel(resize.inputs[0]):
        return resize.inputs[0]
    return None
