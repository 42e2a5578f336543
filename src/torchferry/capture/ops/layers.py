"""Matrix products, convolutions, normalisation and attention."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import BOOL, GraphBuilder, RandomOperator
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, spread, translates
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.graph.operators import einsum_subscripts
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym

translates("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul")(lambda op, a, b: op.MatMul(a, b))


@translates("linear")
def linear(op: GraphBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype.is_floating_point():
        return op.Gemm(x, weight, bias, transB=1)
    product = op.MatMul(x, op.Transpose(weight, perm=[1, 0]) if weight.rank == 2 else weight)
    return product if bias is None else op.Add(product, bias)


@translates("addmm", "baddbmm", "addmv")
def addmm(op: GraphBuilder, bias: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    product = op.Mul(op.MatMul(a, b), alpha)
    return product if beta == 0 else op.Add(product, op.Mul(bias, beta))


@translates("einsum")
def einsum(op: GraphBuilder, equation: str, operands: Sequence[Value], **_: Any) -> Value:
    """Spelled out: lower-case letters, no ellipsis, and an explicit result."""
    specs, right = einsum_subscripts(equation, [x.rank for x in operands])
    letters = str.maketrans(dict(zip(dict.fromkeys("".join(specs)), string.ascii_lowercase)))
    return op.Einsum(*map(op.cast, operands), equation=f"{','.join(specs)}->{right}".translate(letters))


@translates("convolution", "_convolution")
def convolution(
    op: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    *rest: Any,
) -> Value:
    extra, groups, rank = rest[0], rest[1], weight.rank - 2
    if x.rank < weight.rank:
        batched = convolution(op, op.Unsqueeze(x, [0]), weight, bias, stride, padding, dilation, transposed, *rest)
        return op.Squeeze(batched, [0])
    dilations = spread(dilation, rank)
    if isinstance(padding, str):
        needed = [
            sym.mul(sym.sub(size, 1), step) if padding == "same" else 0
            for size, step in zip(weight.dims[2:], dilations)
        ]
        pads = [sym.floordiv(each, 2) for each in needed] + [sym.ceildiv(each, 2) for each in needed]
    else:
        pads = spread(padding, rank) * 2
    if not transposed and any(isinstance(amount, Expr) for amount in pads):
        x, pads = op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]), [0] * 2 * rank
    kernel = None if any(isinstance(size, Expr) for size in weight.dims[2:]) else weight.dims[2:]
    attrs = {
        "kernel_shape": kernel,
        "strides": spread(stride, rank),
        "pads": pads,
        "dilations": dilations,
        "group": groups,
    }
    if transposed and any(more >= step for more, step in zip(spread(extra, rank), spread(stride, rank))):
        # Runtimes take no output padding as large as the stride, which dilation allows.
        ends = [more - pad for more, pad in zip(spread(extra, rank), pads)]
        whole = op.ConvTranspose(x, weight, **attrs | {"pads": None})
        cut = op.Pad(whole, [0, 0, *(-pad for pad in pads[:rank]), 0, 0, *ends])
        return op.Add(cut, op.reshape(bias, [-1, *[1] * rank])) if bias else cut
    if transposed:
        return op.ConvTranspose(x, weight, bias, output_padding=spread(extra, rank), **attrs)
    return op.Conv(x, weight, bias, **attrs)


@translates("conv1d", "conv2d", "conv3d")
def conv(
    op: GraphBuilder, x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any, groups: Sym
) -> Value:
    return convolution(op, x, weight, bias, stride, padding, dilation, False, 0, groups)


@translates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    op: GraphBuilder, x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, *rest: Any
) -> Value:
    extra, groups, dilation = rest
    return convolution(op, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _affine(op: GraphBuilder, dims: Sequence[Sym], weight: Value | None, bias: Value | None) -> tuple[Value, Value]:
    return op.cast(weight or op.full(dims, 1)), op.cast(bias or op.full(dims, 0))


@translates("batch_norm")
def batch_norm(
    op: GraphBuilder, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Value:
    scale, shift = _affine(op, x.dims[1:2], weight, bias)
    if not training:
        return op.BatchNormalization(x, scale, shift, op.cast(mean), op.cast(variance), epsilon=float(rest[1]))
    axes, per_channel = [0, *range(2, x.rank)], [-1, *[1] * (x.rank - 2)]
    centred = op.Sub(x, op.ReduceMean(x, axes))
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Mul(centred, centred), axes), rest[1]))
    return op.Add(op.Mul(op.Div(centred, deviation), op.reshape(scale, per_channel)), op.reshape(shift, per_channel))


@translates("instance_norm")
def instance_norm(
    op: GraphBuilder, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, own_statistics: bool, *rest: Any
) -> Value:
    if not own_statistics:
        return batch_norm(op, x, weight, bias, mean, variance, False, *rest)
    return op.InstanceNormalization(x, *_affine(op, x.dims[1:2], weight, bias), epsilon=float(rest[1]))


@translates("layer_norm")
def layer_norm(op: GraphBuilder, x: Value, shape: Sequence[Sym], weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    return op.LayerNormalization(x, *_affine(op, shape, weight, bias), axis=-len(shape), epsilon=float(eps))


@translates("group_norm")
def group_norm(op: GraphBuilder, x: Value, groups: Sym, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    op.require(sym.eq(sym.mod(x.dims[1], groups), 0))
    return op.GroupNorm(x, *_affine(op, x.dims[1:2], weight, bias), num_groups=groups, epsilon=float(eps))


@decomposition("native_group_norm")
def group_norm_with_statistics(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> tuple[Tensor, ...]:
    groups, eps = sizes[-2:]
    variance, mean = torch.var_mean(x.reshape(x.shape[0], groups, -1), 2, correction=0)
    return torch.group_norm(x, groups, weight, bias, eps), mean, (variance + eps).rsqrt()


@translates("rms_norm")
def rms_norm(op: GraphBuilder, x: Value, shape: Sequence[Sym], weight: Any, eps: float | None) -> Value:
    epsilon = 2.0 ** (-52 if x.dtype.bitwidth == 64 else -23) if eps is None else float(eps)
    return op.RMSNorm(x, _affine(op, shape, weight, None)[0], axis=-len(shape), epsilon=epsilon)


@translates("scaled_dot_product_attention")
def attention(
    op: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
) -> Value:
    if dropout:
        raise RandomOperator
    if enable_gqa:
        k, v = (_repeat_heads(op, x, q.dims[-3]) for x in (k, v))
    if causal:
        mask = op.LessOrEqual(op.arange(k.dims[-2]), op.Unsqueeze(op.arange(q.dims[-2]), [1]))
    if scale is None and isinstance(q.dims[-1], Expr):
        q, scale = op.Div(q, sym.function("sqrt", q.dims[-1])), 1.0
    while mask and mask.node.op in ("Expand", "Identity") and mask.first_input.dims[-1:] == mask.dims[-1:]:
        mask = mask.first_input  # it is broadcast anyway
    mask = mask and (mask if mask.dtype == BOOL else op.cast(mask))
    return op.Attention(q, k, v, mask, scale=1 / math.sqrt(q.dims[-1]) if scale is None else float(scale))


def _repeat_heads(op: GraphBuilder, x: Value, heads: Sym) -> Value:
    *batch, own, length, width = x.dims
    copies = op.expand(op.Unsqueeze(x, [x.rank - 2]), [*batch, own, sym.floordiv(heads, own), length, width])
    return op.reshape(copies, [*batch, heads, length, width])


def _patches(x: Tensor, kernel: Sequence[int], dilation: Any, padding: Any, stride: Any) -> Tensor:
    """[..., *spatial] as [..., *kernel, *windows]."""
    rank, first = len(kernel), x.dim() - len(kernel)
    x = torch.nn.functional.pad(x, [amount for amount in spread(padding, rank)[::-1] for _ in range(2)])
    for axis, size, gap, step in zip(range(first, x.dim()), kernel, spread(dilation, rank), spread(stride, rank)):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.movedim(list(range(-rank, 0)), list(range(first, first + rank)))


@decomposition("im2col")
def im2col(x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    return _patches(x, spread(kernel, 2), dilation, padding, stride).flatten(-2).flatten(-4, -2).clone()


@decomposition("conv1d", "conv2d", "conv3d")
def conv_by_sample(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Any:
    """A matrix product where the groups follow the batch, as Conv takes their number as an attribute."""
    if not is_symbolic(groups) or isinstance(padding, str) or x.dim() != weight.dim():
        return NotImplemented
    patches = _patches(x, weight.shape[2:], dilation, padding, stride)
    windows, taps = patches.shape[x.dim() :], math.prod(weight.shape[1:])
    product = weight.reshape(groups, -1, taps) @ patches.reshape(x.shape[0], groups, taps, math.prod(windows))
    result = product.reshape(x.shape[0], weight.shape[0], *windows)
    return result if bias is None else result + bias.view(-1, *[1] * len(windows))


@translates("col2im")
def col2im(op: GraphBuilder, x: Value, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    attrs = {"dilations": spread(dilation, 2), "pads": spread(padding, 2) * 2, "strides": spread(stride, 2)}
    image = op.Col2Im(op.reshape(x, [1, *x.dims][-3:]), spread(size, 2), spread(kernel, 2), **attrs)
    return op.reshape(image, image.dims[3 - x.rank :])
