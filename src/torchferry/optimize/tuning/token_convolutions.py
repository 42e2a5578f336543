"""Makes the linear layers around a convolution on tokens into convolutions too.

The MLP of PVT and SegFormer widens its tokens, convolves them as an image, and narrows them again. The two changes of
layout are then on the wide tensor. With 1x1 convolutions they move outwards, to the narrow ones:

    image(x @ A + a)              becomes    Conv(image(x), A', a)
    Gelu(tokens(y)) @ B + b       becomes    tokens(Conv(Gelu(y), B', b))

It runs after `token_layouts.py`, so `image` is `Transpose(Reshape(x))` on four axes, and `tokens` is its inverse.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, entries, shape_of
from torchferry.graph.operators import OWN_DOMAIN, attribute_values
from torchferry.optimize.convolutions import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    in_place_of,
    only_reader,
    with_channels,
)
from torchferry.optimize.linear_layers import Linear, as_linear, is_standard
from torchferry.optimize.patterns import copy_with, nodes_of


def convolve_around_convolutions(model: ir.Model) -> None:
    for product in nodes_of(model, "MatMul"):
        linear = as_linear(product)
        if linear is None or len(linear.weight.uses()) > 1:
            continue
        if linear.weight.shape[0] < linear.width:
            _widen_as_image(linear)
        elif linear.weight.shape[0] > linear.width:
            _narrow_as_image(linear)


def _widen_as_image(linear: Linear) -> None:
    reshape = only_reader(linear.result)
    if not _keeps_width(reshape, linear.width):
        return
    transpose = only_reader(reshape.outputs[0])
    if not _has_perm(transpose, TO_CHANNELS_FIRST) or not is_standard(only_reader(transpose.outputs[0]), "Conv"):
        return
    op = Builder(transpose)
    pixels = _reshape_again(op, reshape, linear.x, linear.weight.shape[0])
    image = pointwise(op, op.Transpose(pixels, perm=TO_CHANNELS_FIRST), linear.weight, linear.bias)
    editing.replace(transpose, [image])


def _narrow_as_image(linear: Linear) -> None:
    activation: Any = linear.x.producer()
    if not keeps_blocks(activation):
        return
    reshape = activation.inputs[0].producer()
    if not _keeps_width(reshape, linear.weight.shape[0]):
        return
    transpose = reshape.inputs[0].producer()
    if not _has_perm(transpose, TO_CHANNELS_LAST) or not is_standard(transpose.inputs[0].producer(), "Conv"):
        return
    if not all(only_reader(node.outputs[0]) for node in (transpose, reshape, activation)):
        return
    wide = transpose.inputs[0]
    [activated] = copy_with(activation, [wide], [wide.shape])
    op = Builder(linear.product)
    narrow = with_channels(pointwise(op, activated, linear.weight, linear.bias), wide, linear.width)
    pixels = op.Transpose(narrow, perm=TO_CHANNELS_LAST)
    editing.replace(linear.result.producer(), [_reshape_again(op, reshape, pixels, linear.width)])


def _has_perm(node: Any, perm: list[int]) -> bool:
    return is_standard(node, "Transpose") and attribute_values(node).get("perm") == perm


def _keeps_width(reshape: Any, width: int) -> bool:
    if not is_standard(reshape, "Reshape") or None in (entries(reshape.inputs[1]) or [None]):
        return False
    return all((shape_of(value) or [])[-1:] == [width] for value in (reshape.inputs[0], reshape.outputs[0]))


def _reshape_again(op: Builder, reshape: Any, x: Value, width: int) -> Value:
    """The same Reshape, on rows of another width."""
    sizes = entries(reshape.inputs[1]) or []
    result: Value = op.Reshape(x, op.shape(*sizes[:-1], width), **attribute_values(reshape))
    result.shape = ir.Shape([*reshape.outputs[0].shape[:-1], width])
    return result


def pointwise(op: Builder, image: Value, weight: Any, bias: Value | None) -> Value:
    """A linear layer on each pixel. The kernel is a view of its matrix."""
    kernel = in_place_of(weight, weight.const_value.numpy().T[:, :, None, None])
    return op.Conv(image, kernel, bias, kernel_shape=[1, 1])


def keeps_blocks(activation: Any) -> bool:
    """Whether ONNX Runtime computes an activation in the blocked layout of its convolutions."""
    if activation is not None and (activation.domain, activation.op_type) == (OWN_DOMAIN, "Gelu"):
        return bool(activation.attributes.get_string("approximate", "none") == "none")
    return is_standard(activation, "Relu", "HardSwish")
