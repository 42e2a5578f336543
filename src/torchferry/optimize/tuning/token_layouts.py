"""Makes the moves between tokens and feature maps ones that ONNX Runtime folds into its own change of layout.

Its convolutions work on blocks of channels, and it copies each input into that layout. It can read channels-last data
while it does so, but only from a Transpose on four axes that the convolution alone reads. A hybrid model transposes on
three:

    Conv(Reshape(Transpose(tokens), [b, c, h, w]))    becomes    Conv(Transpose(Reshape(tokens, [b, h, w, c])))

The same goes for the way back. A position encoding `x + Conv(x)` reads its input twice, so `x` goes into the kernel.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, entries, shape_of
from torchferry.graph.operators import attribute_values
from torchferry.optimize.convolutions import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, in_place_of, is_fixed, only_reader
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import are_same_sizes, copy_with, is_private, nodes_of

_SWAP_TOKENS_AND_CHANNELS = [0, 2, 1]


def transpose_as_images(model: ir.Model) -> None:
    for transpose in nodes_of(model, "Transpose"):
        if transpose.domain or attribute_values(transpose).get("perm") != _SWAP_TOKENS_AND_CHANNELS:
            continue
        before = transpose.inputs[0].producer()
        after = only_reader(transpose.outputs[0])
        if is_standard(after, "Reshape") and any(node.op_type == "Conv" for node in after.outputs[0].consumers()):
            _into_image(transpose, after)
        elif is_standard(before, "Reshape") and is_standard(before.inputs[0].producer(), "Conv"):
            _out_of_image(before, transpose)


def _into_image(transpose: Any, reshape: Any) -> None:
    [image] = reshape.outputs
    sizes = _sizes_but_channels(reshape, tokens=transpose.outputs[0], image=image)
    if sizes is None:
        return
    op = Builder(reshape)
    pixels = op.Reshape(transpose.inputs[0], op.shape(*sizes, image.shape[1]), **attribute_values(reshape))
    pixels.shape = ir.Shape([image.shape[axis] for axis in TO_CHANNELS_LAST])
    editing.replace(reshape, [op.Transpose(pixels, perm=TO_CHANNELS_FIRST)])
    transpose.graph.remove(transpose, safe=True)


def _out_of_image(reshape: Any, transpose: Any) -> None:
    image = reshape.inputs[0]
    [flat] = reshape.outputs
    sizes = _sizes_but_channels(reshape, tokens=flat, image=image)
    if sizes is None or not is_private(flat):
        return
    op = Builder(reshape)
    pixels = op.Transpose(image, perm=TO_CHANNELS_LAST)
    pixels.shape = ir.Shape([image.shape[axis] for axis in TO_CHANNELS_LAST])
    tokens = op.Reshape(pixels, op.shape(*sizes, image.shape[1]), **attribute_values(reshape))
    editing.replace(transpose, [tokens])
    for reader in flat.consumers():
        if attribute_values(reader) == {"start": 2, "end": 3}:  # A Shape would keep the old layout alive.
            editing.replace(reader, [Builder(reader).Shape(tokens, start=1, end=2)])


def _sizes_but_channels(reshape: Any, tokens: Any, image: Any) -> list[Any] | None:
    """What the Reshape asks for, if it keeps the batch and a fixed number of channels, and copies no later size."""
    token_shape = shape_of(tokens) or ()
    image_shape = shape_of(image) or ()
    if len(token_shape) != 3 or len(image_shape) != 4 or not isinstance(image_shape[1], int):
        return None
    sizes = entries(reshape.inputs[1])
    if sizes is None or None in sizes or 0 in sizes[2:] or not are_same_sizes(tokens.shape[:2], image.shape[:2]):
        return None
    return [sizes[0], *sizes[2:]]


def add_residuals_to_kernels(model: ir.Model) -> None:
    """`x + Conv(x, W)` is `Conv(x, W + 1 at its centre)`, for a depthwise convolution that keeps the size."""
    for conv in nodes_of(model, "Conv"):
        x, weight, *biases = conv.inputs
        addition = only_reader(conv.outputs[0])
        if conv.domain or not is_standard(addition, "Add") or x not in addition.inputs or not _is_centred(conv):
            continue
        kernel = weight.const_value.numpy().copy()
        kernel[(..., *(size // 2 for size in kernel.shape[2:]))] += 1
        editing.replace(addition, copy_with(conv, [x, in_place_of(weight, kernel), *biases], [x.shape]))
        conv.graph.remove(conv, safe=True)


def _is_centred(conv: Any) -> bool:
    """Whether each element of the result is computed from its own channel, around its own position."""
    weight = conv.inputs[1]
    if not is_fixed(weight) or weight.dtype != ir.DataType.FLOAT:
        return False
    channels, channels_per_group, *kernel_shape = weight.const_value.shape
    attrs = attribute_values(conv)
    if channels_per_group != 1 or attrs.get("group", 1) != channels or not all(size % 2 for size in kernel_shape):
        return False
    is_dense = {*attrs.get("strides", [1]), *attrs.get("dilations", [1])} == {1}
    return is_dense and attrs.get("pads") == [size // 2 for size in kernel_shape] * 2
