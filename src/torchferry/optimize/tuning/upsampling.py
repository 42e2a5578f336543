"""Moves a 1x1 convolution in front of the upsampling that it follows, where there are fewer pixels.

    Conv(Resize(x), W, b)    is    Resize(Conv(x, W, b))

A resized pixel is a weighted sum of pixels, with the same weights in every channel. Those weights add up to 1, so the
bias passes through too. The convolution must not add channels, or the Resize would have more to do.
"""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value, elements, shape_of
from torchferry.graph.operators import attribute_values, given_inputs
from torchferry.optimize import convolutions
from torchferry.optimize.patterns import nodes_of
from torchferry.optimize.tuning.size_expressions import SizeExpressions

#: These move the samples along an axis even where its size stays.
_SHIFTING_MODES = ("tf_crop_and_resize", "tf_half_pixel_for_nn")


def convolve_before_upsampling(model: ir.Model) -> None:
    sizes = SizeExpressions(model.graph)
    for resize in nodes_of(model, "Resize"):
        conv = convolutions.only_reader(resize.outputs[0])
        if not convolutions.is_plain_conv(conv) or not convolutions.is_pointwise(conv):
            continue
        weights = convolutions.weights_of(conv)
        out_channels, in_channels = weights.shape[:2]
        if out_channels > in_channels or not interpolates_pixels(resize) or not _adds_pixels(resize, sizes):
            continue
        x = resize.inputs[0]
        arguments = given_inputs(resize)[1:]
        op = Builder(conv)
        if len(arguments) == 3:
            arguments[2] = _with_new_channels(op, resize, out_channels)
            if arguments[2] is None:
                continue
        narrowed = convolutions.with_channels(convolutions.conv_like(conv, x, weights), x, out_channels)
        editing.replace(conv, [op.Resize(narrowed, *arguments, **attribute_values(resize))])


def interpolates_pixels(resize: Any) -> bool:
    """Whether a Resize keeps the batch and the channels, and makes each pixel from pixels of the input alone."""
    attrs = attribute_values(resize)
    if attrs.get("coordinate_transformation_mode") in _SHIFTING_MODES or attrs.get("mode") == "cubic":
        return False
    if attrs.get("antialias") or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    before = shape_of(resize.inputs[0])
    after = shape_of(resize.outputs[0])
    if before is None or after is None or len(before) < 3:
        return False
    scales = _scales_by_axis(resize)
    if scales is not None:
        return scales.get(0, 1) == 1 and scales.get(1, 1) == 1
    is_by_sizes = len(given_inputs(resize)) == 4
    return is_by_sizes and None not in before[:2] and before[:2] == after[:2]


def _axes(resize: Any) -> list[int]:
    rank = len(resize.inputs[0].shape)
    return [axis % rank for axis in attribute_values(resize).get("axes", range(rank))]


def _scales_by_axis(resize: Any) -> dict[int, float] | None:
    inputs = given_inputs(resize)
    scales = constant_value(inputs[2]) if len(inputs) == 3 else None
    return None if scales is None else dict(zip(_axes(resize), scales.tolist()))


def _adds_pixels(resize: Any, sizes: SizeExpressions) -> bool:
    scales = _scales_by_axis(resize)
    if scales is not None:
        return math.prod(scales.values()) > 1
    before = sizes.pixels_in_example(resize.inputs[0])
    after = sizes.pixels_in_example(resize.outputs[0])
    return before is not None and after is not None and before < after


def _with_new_channels(op: Builder, resize: Any, channels: int) -> Value | None:
    """The `sizes` of a Resize, for an input with that many channels."""
    axes = _axes(resize)
    if 1 not in axes:
        return resize.inputs[3]
    entries = elements(op, resize.inputs[3])
    if entries is None:
        return None
    entries[axes.index(1)] = channels
    return op.shape(*entries)
