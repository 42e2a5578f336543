"""Pooling, with fixed, adaptive and size-dependent windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, spread, translates
from torchferry.capture.symbolic.sym_node import expression
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym


def _batched(op: GraphBuilder, x: Value, rank: int) -> Value:
    return op.reshape(x, [1, *x.dims][-rank - 2 :])


def _like(op: GraphBuilder, y: Value, x: Value) -> Value:
    return op.reshape(y, y.dims[y.rank - x.rank :])


def _window(rank: int, kernel: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    strides = spread(stride or kernel, rank)
    rounds = ceil_mode and set(strides) != {1}
    return {
        "kernel_shape": spread(kernel, rank),
        "strides": strides,
        "pads": spread(padding, rank) * 2,
        "ceil_mode": rounds,
    }


def max_pool(
    rank: int, op: GraphBuilder, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Value:
    window = _window(rank, kernel, stride, padding, ceil_mode)
    return _like(op, op.MaxPool(_batched(op, x, rank), dilations=spread(dilation, rank), **window), x)


def max_pool_with_indices(
    rank: int, op: GraphBuilder, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Value]:
    window = _window(rank, kernel, stride, padding, ceil_mode)
    values, places = op.MaxPool(_batched(op, x, rank), dilations=spread(dilation, rank), outputs=2, **window)
    # ONNX counts through the whole tensor, PyTorch within each plane.
    return [_like(op, values, x), _like(op, op.Mod(places, sym.product(x.dims[-rank:])), x)]


def avg_pool(
    rank: int, op: GraphBuilder, x: Value, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, *rest: Any
) -> Value:
    count_padding, divisor = (*rest, None)[:2]
    window, images = _window(rank, kernel, stride, padding, ceil_mode), _batched(op, x, rank)
    if divisor and window["ceil_mode"]:  # with zeros under the last windows, each is a whole one
        counts = op.AveragePool(images, **window).dims[2:]
        spans = zip(counts, window["strides"], window["kernel_shape"], window["pads"], images.dims[2:])
        ends = [sym.total(sym.mul(sym.sub(n, 1), step), size - pad, sym.neg(old)) for n, step, size, pad, old in spans]
        framed = op.Pad(images, [0, 0, *window["pads"][:rank], 0, 0, *ends])
        return _like(op, avg_pool(rank, op, framed, kernel, stride, 0, False, True, divisor), x)
    counts_zeros = bool(divisor or count_padding) and any(window["pads"])
    pooled = op.AveragePool(images, count_include_pad=counts_zeros, **window)
    if counts_zeros and window["ceil_mode"]:
        # PyTorch counts the padding, but not the part of a last window that hangs over it.
        share = op.full([1, 1, *images.dims[2:]], 1)
        framed = op.Pad(share, [0, 0, *window["pads"][:rank]] * 2)
        share = op.AveragePool(op.Abs(framed), **window | {"pads": None})  # Abs keeps runtimes from fusing the Pad
        for axis in range(2, 2 + rank):
            share = op.slice(share, axis, 0, pooled.dims[axis])
        pooled = op.Mul(op.AveragePool(images, **window), share)
    return _like(op, op.Mul(pooled, math.prod(window["kernel_shape"]) / divisor) if divisor else pooled, x)


def _even_windows(x: Value, size: Sequence[Sym]) -> list[int] | None:
    pairs = list(zip(x.dims[-len(size) :], size))
    if any(isinstance(each, Expr) for pair in pairs for each in pair) or any(
        not count or n % count for n, count in pairs
    ):
        return None
    return [n // count for n, count in pairs]


def _bins(op: GraphBuilder, length: Sym, count: Sym) -> tuple[Value, Value]:
    """Where each adaptive window starts, and where it has ended, as columns."""
    index, count = op.Unsqueeze(op.arange(count), [1]), sym.maximum(count, 1)
    return op.Div(op.Mul(index, length), count), op.Div(
        op.Add(op.Mul(index, length), sym.total(length, count, -1)), count
    )


def adaptive_avg_pool(rank: int, op: GraphBuilder, x: Value, size: Any) -> Value:
    size = spread(size, rank)
    if set(size) == {1}:
        return _like(op, op.GlobalAveragePool(_batched(op, x, rank)), x)
    if (kernel := _even_windows(x, size)) and set(kernel) != {1}:
        return _like(op, op.AveragePool(_batched(op, x, rank), kernel_shape=kernel, strides=kernel), x)
    for axis, count in enumerate(size, x.rank - rank):
        length = x.dims[axis]
        if count == 1:
            x = op.ReduceMean(x, [axis])
        elif count != length:
            start, end = _bins(op, length, count)
            inside = op.And(op.Not(op.Less(op.arange(length), start)), op.Less(op.arange(length), end))
            weights = op.Transpose(op.Div(op.cast(inside), op.cast(op.Sub(end, start))), perm=[1, 0])
            order = [*range(x.rank)]
            order[axis], order[-1] = order[-1], order[axis]
            x = op.Transpose(op.MatMul(op.Transpose(x, perm=order), weights), perm=order)
    return x


def adaptive_max_pool(rank: int, op: GraphBuilder, x: Value, size: Any) -> list[Value | None]:
    size = spread(size, rank)
    if set(size) == {1}:
        places = op.ArgMax(op.reshape(x, [*x.dims[:-rank], sym.product(x.dims[-rank:])]), axis=x.rank - rank)
        values = _like(op, op.GlobalMaxPool(_batched(op, x, rank)), x)
        return [values, op.reshape(places, values.dims)]
    if kernel := _even_windows(x, size):
        return [*max_pool_with_indices(rank, op, x, kernel, kernel, 0, 1, False)]
    places = op.expand(op.reshape(op.arange(sym.product(x.dims[-rank:])), x.dims[-rank:]), x.dims)
    for axis, count in reversed(list(enumerate(size, x.rank - rank))):
        start, end = _bins(op, x.dims[axis], count)
        # Windows differ in length; the shorter ones repeat their last element.
        picks = op.Min(op.Add(start, op.arange(sym.add(sym.ceildiv(x.dims[axis], count), 1))), op.Sub(end, 1))
        windows = op.Gather(x, picks, axis=axis)
        best = op.GatherElements(op.Gather(places, picks, axis=axis), op.ArgMax(windows, axis=axis + 1), axis=axis + 1)
        x, places = op.ReduceMax(windows, [axis + 1], keepdims=0), op.Squeeze(best, [axis + 1])
    return [x, places]


for _rank in (1, 2, 3):
    translates(f"max_pool{_rank}d")(functools.partial(max_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool_with_indices, _rank))
    translates(f"avg_pool{_rank}d")(functools.partial(avg_pool, _rank))
    translates(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(functools.partial(adaptive_avg_pool, _rank))
    translates(f"adaptive_max_pool{_rank}d")(functools.partial(adaptive_max_pool, _rank))


@decomposition("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, places: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    planes = x.new_zeros(*x.shape[: -len(size)], math.prod(size))
    return planes.scatter(-1, places.flatten(-len(size)), x.flatten(-len(size))).unflatten(-1, size)


def pool_by_size(rank: int, reduce: Any, x: Tensor, kernel_size: Any, stride: Any, padding: Any) -> Tensor:
    """Pooling whose window follows a size, which ONNX's attributes cannot."""
    kernels, strides = spread(kernel_size, rank), spread(stride or kernel_size, rank)
    if any(2 * amount > kernel for amount, kernel in zip(spread(padding, rank), kernels)):
        raise RuntimeError("The padding must be at most half of the window.")
    amounts = [amount for amount in spread(padding, rank)[::-1] for _ in range(2)]
    if any(expression(amount) != 0 for amount in amounts):
        x = torch.nn.functional.pad(x, amounts, value=-math.inf if reduce is torch.amax else 0)
    for axis, kernel, step in zip(range(x.dim() - rank, x.dim()), kernels, strides):
        if sym.eq(*map(expression, (kernel, x.shape[axis]))) is True:
            x = reduce(x, axis, True)
            continue
        if kernel > x.shape[axis] or kernel < 1:
            raise RuntimeError(f"A window of {kernel} does not fit a size of {x.shape[axis]}.")
        starts = torch.arange((x.shape[axis] - kernel) // step + 1, device=x.device) * step
        x = reduce(x[(slice(None),) * axis + (starts[:, None] + torch.arange(kernel, device=x.device),)], axis + 1)
    return x


@decomposition("fractional_max_pool2d", "fractional_max_pool3d", checked=True)
def fractional_max_pool(x: Tensor, kernel: Sequence[int], size: Sequence[int], samples: Tensor) -> tuple[Tensor, ...]:
    """Each plane has windows of its own, whose starts follow from one random number for each axis."""
    rank = len(kernel)
    planes = x.reshape(-1, math.prod(x.shape[-rank:]))
    samples, places = samples.reshape(-1, rank), torch.zeros_like(planes[:, :1, None], dtype=torch.int64)
    for axis, (old, new, width) in enumerate(zip(x.shape[-rank:], size, kernel)):
        shift, steps = samples[:, 1 - axis if rank == 2 else axis, None], torch.arange(new, device=x.device)
        stride = x.new_full((), old - width) / torch.sym_max(new - 1, 1)
        starts = torch.where(steps == new - 1, old - width, ((steps + shift) * stride).long() - (shift * stride).long())
        window = starts[:, None, :, None, None] + torch.arange(width, device=x.device)
        places = (places[:, :, None, :, None] * old + window).flatten(3).flatten(1, 2)
    values, best = planes.gather(1, places.flatten(1)).view(places.shape).max(2, keepdim=True)
    return tuple(each.view(*x.shape[:-rank], *size) for each in (values, places.gather(2, best)))
