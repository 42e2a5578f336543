"""Convolutions, and the `unfold` and `fold` of images (im2col and col2im).

ONNX's Conv takes its padding and its number of groups as attributes, which cannot depend on a size. A symbolic padding
therefore becomes a Pad node. For a symbolic number of groups, see `grouped_convolution.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import grouped_convolution
from torchferry.capture.ops.registry import as_list, decomposition, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym

#: A size for each spatial axis, or one for all of them.
Sizes = Sequence[Sym] | Sym


def _any_symbolic(sizes: Sequence[Sym]) -> bool:
    return any(isinstance(size, Expr) for size in sizes)


def _onnx_pads(padding: Sizes | str, kernel: Sequence[Sym], dilations: Sequence[Sym]) -> list[Sym]:
    """Returns the padding at the start of each axis, and then at each end. An odd "same" has more at the end."""
    if not isinstance(padding, str):
        return as_list(padding, len(kernel)) * 2
    if padding != "same":
        return [0] * 2 * len(kernel)
    totals = [sym.mul(sym.sub(size, 1), dilation) for size, dilation in zip(kernel, dilations)]
    return [sym.floordiv(total, 2) for total in totals] + [sym.ceildiv(total, 2) for total in totals]


@translates("convolution", "_convolution")
def convolution(
    op: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Sym,
    *_: Any,
) -> Value:
    if x.rank < weight.rank:  # ONNX needs a batch axis.
        batch = op.Unsqueeze(x, [0])
        y = convolution(op, batch, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
        return op.Squeeze(y, [0])
    kernel = weight.dims[2:]
    rank = len(kernel)
    dilations = as_list(dilation, rank)
    pads = _onnx_pads(padding, kernel, dilations)
    if not transposed and _any_symbolic(pads):
        x = op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
        pads = [0] * 2 * rank
    attrs = {
        "kernel_shape": None if _any_symbolic(kernel) else kernel,
        "strides": as_list(stride, rank),
        "pads": pads,
        "dilations": dilations,
        "group": groups,
    }
    if transposed:
        return _transposed_convolution(op, x, weight, bias, as_list(output_padding, rank), attrs)
    if isinstance(groups, Expr):
        return _with_bias(op, grouped_convolution.convolve(op, x, weight, attrs), bias)
    return op.Conv(x, weight, bias, **attrs)


def _with_bias(op: GraphBuilder, y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    return op.Add(y, op.reshape(bias, [-1, *[1] * (y.rank - 2)]))


def _transposed_convolution(
    op: GraphBuilder, x: Value, weight: Value, bias: Value | None, output_padding: list[Sym], attrs: dict[str, Any]
) -> Value:
    groups = attrs["group"]
    if isinstance(groups, Expr):
        contributions, placement = grouped_convolution.tap_contributions(op, x, weight, groups)
        y = _transposed_convolution(op, contributions, placement, None, output_padding, attrs | {"group": 1})
        return _with_bias(op, op.reshape(y, [x.dims[0], sym.mul(groups, weight.dims[1]), *y.dims[2:]]), bias)
    if not any(extra >= stride for extra, stride in zip(output_padding, attrs["strides"])):
        return op.ConvTranspose(x, weight, bias, output_padding=output_padding, **attrs)
    # Runtimes take no output padding as large as the stride, which dilation allows. So the full result is computed,
    # and a Pad crops or extends it. The bias comes last, as the added elements need it too.
    rank = len(output_padding)
    pads = attrs["pads"][:rank]
    starts = [-pad for pad in pads]
    ends = [extra - pad for extra, pad in zip(output_padding, pads)]
    full = op.ConvTranspose(x, weight, output_padding=[0] * rank, **attrs | {"pads": [0] * 2 * rank})
    return _with_bias(op, op.Pad(full, [0, 0, *starts, 0, 0, *ends]), bias)


@translates("conv1d", "conv2d", "conv3d")
def conv(
    op: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: Sym,
) -> Value:
    return convolution(op, x, weight, bias, stride, padding, dilation, False, 0, groups)


@translates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    op: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: Sym,
    dilation: Sizes,
) -> Value:
    return convolution(op, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def both_sides(padding: Sequence[int]) -> list[int]:
    """Turns a padding for each axis into the argument of `F.pad`, which has two each and starts at the last axis."""
    amounts = []
    for amount in reversed(padding):
        amounts += [amount, amount]
    return amounts


def patches_of(x: Tensor, kernel: Sequence[int], dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    """Extracts the sliding windows of `x`, which goes from [..., *spatial] to [..., *kernel, *window positions]."""
    rank = len(kernel)
    spatial_axes = list(range(x.dim() - rank, x.dim()))
    x = torch.nn.functional.pad(x, both_sides(as_list(padding, rank)))
    for axis, size, spacing, step in zip(spatial_axes, kernel, as_list(dilation, rank), as_list(stride, rank)):
        x = x.unfold(axis, (size - 1) * spacing + 1, step)[..., ::spacing]
    return x.movedim(list(range(-rank, 0)), spatial_axes)


@decomposition("im2col")
def im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    patches = patches_of(x, as_list(kernel, 2), dilation, padding, stride)
    return patches.flatten(-2).flatten(-4, -2).clone()


@translates("col2im")
def col2im(
    op: GraphBuilder, x: Value, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    batched_dims = x.dims if x.rank == 3 else (1, *x.dims)
    image = op.Col2Im(
        op.reshape(x, batched_dims),
        as_list(size, 2),
        as_list(kernel, 2),
        dilations=as_list(dilation, 2),
        pads=as_list(padding, 2) * 2,
        strides=as_list(stride, 2),
    )
    return op.reshape(image, image.dims[3 - x.rank :])
