"""Convolutions whose number of groups depends on a size, which ONNX's Conv cannot express.

A model that gives each sample its own kernel folds the batch into the channels, and convolves with `groups=batch`.
The groups then become a batch axis of a matrix product. A *tap* is one position in the kernel:

    convolution      weights [groups, out, in * taps] @ patches [groups, in * taps, positions]
    transposed       weights [groups, out * taps, in] @ input [groups, in, positions], and the taps are then overlapped

One filter that is merely repeated for each channel, as a blur is, needs no product. The channels become the batch.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import views
from torchferry.shapes import algebra as sym


def convolve(op: GraphBuilder, x: Value, weight: Value, attrs: dict[str, Any]) -> Value:
    """`attrs` are those that a Conv would have."""
    batch, channels, *size = x.dims
    groups = attrs["group"]
    op.require(sym.eq(channels, sym.mul(groups, weight.dims[1])))
    op.require(sym.eq(sym.mod(weight.dims[0], groups), 0))

    one_filter = _repeated_filter(op, weight)
    if one_filter is not None and weight.dims[0] == groups:
        images = op.reshape(x, [sym.mul(batch, groups), weight.dims[1], *size])
        y = op.Conv(images, one_filter, **attrs | {"group": 1})
        return op.reshape(y, [batch, groups, *y.dims[2:]])

    patches = _patches(op, x, weight, attrs)
    output_size = patches.dims[x.rank :]
    patch_size = sym.product(weight.dims[1:])
    filters = op.reshape(weight, [groups, sym.floordiv(weight.dims[0], groups), patch_size])
    columns = op.reshape(patches, [batch, groups, patch_size, sym.product(output_size)])
    return op.reshape(op.MatMul(filters, columns), [batch, weight.dims[0], *output_size])


def _repeated_filter(op: GraphBuilder, weight: Value) -> Value | None:
    """Returns the weights of one output channel, if those of all the others are copies of them."""
    source = weight
    while source.node.op == "Identity":
        source = source.first_input
    if source.node.op != "Expand":
        return None
    source = source.first_input
    if source.rank == weight.rank and source.dims[0] != 1:
        return None
    return op.expand(source, [1, *weight.dims[1:]])


def _patches(op: GraphBuilder, x: Value, weight: Value, attrs: dict[str, Any]) -> Value:
    """Extracts the sliding windows, which takes [batch, channels, *size] to [batch, channels, *kernel, *positions]."""
    rank = x.rank - 2
    pads = attrs["pads"]
    x = op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    for axis in range(rank):
        dilation = attrs["dilations"][axis]
        span = sym.add(sym.mul(sym.sub(weight.dims[2 + axis], 1), dilation), 1)
        windows = views.unfold(op, x, 2 + axis, span, attrs["strides"][axis])
        assert windows is not None
        x = op.slice(windows, windows.rank - 1, 0, span, dilation)
    return views.permute(op, x, [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])


def tap_contributions(op: GraphBuilder, x: Value, weight: Value, groups: Any) -> tuple[Value, Value]:
    """Returns the input and the weights of an ungrouped transposed convolution that equals the grouped one.

    The new input has an image for each output channel of each sample, whose channels are what each tap contributes.
    The new weights are zeros and ones, which only put those contributions in their places.
    """
    batch, channels, *size = x.dims
    op.require(sym.eq(channels, weight.dims[0]))
    op.require(sym.eq(sym.mod(channels, groups), 0))
    kernel = [op.specialize(length) for length in weight.dims[2:]]
    taps = math.prod(kernel)
    channels_per_group = sym.floordiv(channels, groups)

    filters = op.reshape(weight, [groups, channels_per_group, sym.mul(weight.dims[1], taps)])
    columns = op.reshape(x, [batch, groups, channels_per_group, sym.product(size)])
    products = op.MatMul(views.transpose(op, filters, 1, 2), columns)
    contributions = op.reshape(products, [sym.product([batch, groups, weight.dims[1]]), taps, *size])
    placement = op.literal(np.eye(taps).reshape(taps, 1, *kernel), x.dtype)
    return contributions, placement
