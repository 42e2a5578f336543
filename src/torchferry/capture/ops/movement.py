"""Operators that copy elements into a new tensor: joining, repeating, padding and shuffling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.ir import shape_arithmetic
from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.views import unsqueeze
from torchferry.capture.symbolic.sym_node import compute
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym


@translates("cat", "concat", "concatenate")
def cat(op: GraphBuilder, tensors: Sequence[Value], dim: int) -> Value:
    # PyTorch skips a tensor of shape [0], whatever the rank of the others.
    kept = [x for x in tensors if x.dims != (0,)]
    if not kept:
        kept = [tensors[0]]
    return op.Concat(*map(op.cast, kept), axis=dim % kept[0].rank)


@translates("stack")
def stack(op: GraphBuilder, tensors: Sequence[Value], dim: int) -> Value:
    first = tensors[0]
    sizes_match = [sym.eq(size, expected) for x in tensors for size, expected in zip(x.dims, first.dims)]
    op.require(sym.all_of(*sizes_match))
    slices = [unsqueeze(op, op.cast(x), dim) for x in tensors]
    return op.Concat(*slices, axis=dim % (first.rank + 1))


@translates("repeat")
def repeat(op: GraphBuilder, x: Value, counts: Sequence[Sym]) -> Value:
    x = op.reshape(x, [*[1] * (len(counts) - x.rank), *x.dims])
    is_broadcast = all(size == 1 or count == 1 for size, count in zip(x.dims, counts))
    if is_broadcast:
        return op.expand(x, list(map(sym.mul, x.dims, counts)))
    return op.Tile(x, list(counts))


@decomposition("tile")
def tile(x: Tensor, counts: Sequence[int]) -> Tensor:
    return x.repeat([*[1] * (x.dim() - len(counts)), *counts])


@decomposition("repeat_interleave")
def repeat_interleave(x: Tensor, repeats: Any = None, dim: int | None = None, **_: Any) -> Tensor:
    if repeats is None:  # In this overload `x` holds the counts, and what is repeated is their indices.
        return repeat_interleave(torch.arange(x.shape[0], dtype=x.dtype, device=x.device), x, 0)
    if dim is None:
        x = x.flatten()
        dim = 0
    dim %= x.dim()
    if isinstance(repeats, Tensor):
        # The source of each output position is the number of runs that have ended by then.
        counts = repeats.reshape(-1).expand(x.shape[dim])
        total = compute("sym_max", counts.sum().item(), 0)  # This tells later tests on sizes that it is not negative.
        positions = torch.arange(total, device=x.device)
        return x.index_select(dim, (positions[:, None] >= counts.cumsum(0)).sum(1))
    copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return copies.flatten(dim, dim + 1).clone()


@translates("flip")
def flip(op: GraphBuilder, x: Value, dims: Sequence[int]) -> Value:
    if x.rank == 0 or not dims:
        return x
    axes = [dim % x.rank for dim in dims]
    starts = [-1] * len(axes)
    ends = [-shape_arithmetic.END] * len(axes)
    steps = [-1] * len(axes)
    return op.Slice(x, starts, ends, axes, steps)


@translates("roll")
def roll(op: GraphBuilder, x: Value, shifts: Sequence[Sym], dims: Sequence[int]) -> Value:
    if not dims:
        return op.reshape(roll(op, op.reshape(x, [-1]), shifts, [0]), x.dims)
    for shift, dim in zip(shifts, dims):
        size = x.dims[dim]
        if sym.bounds(size)[0] < 1:  # The axis may be empty, and nothing can be taken modulo zero.
            size = sym.maximum(size, 1)
        wrapped_shift = sym.mod(shift, size)
        if wrapped_shift != 0:
            x = op.Roll(x, op.literal([wrapped_shift], INT64), axis=dim % x.rank)
    return x


class _Padding(NamedTuple):
    """How many elements are added at the two ends of one axis. A negative number removes elements."""

    before: Sym
    after: Sym


def _padding_by_axis(amounts: Sequence[Sym], rank: int) -> list[_Padding]:
    """Reads the argument of `F.pad`, which starts at the last axis and may leave out the leading ones."""
    from_last_axis = [_Padding(before, after) for before, after in zip(amounts[::2], amounts[1::2])]
    unpadded = [_Padding(0, 0)] * (rank - len(from_last_axis))
    return unpadded + from_last_axis[::-1]


def _pad_circular(op: GraphBuilder, x: Value, paddings: Sequence[_Padding]) -> Value:
    """Opset 18's Pad cannot wrap around. Each axis is cropped by any negative amounts, and joined to its own ends."""
    for axis, (before, after) in enumerate(paddings):
        size = x.dims[axis]
        op.require(sym.all_of(sym.le(before, size), sym.le(after, size)))
        x = op.slice(x, axis, sym.maximum(sym.neg(before), 0), sym.add(size, sym.minimum(after, 0)))
        size = x.dims[axis]
        before = sym.maximum(before, 0)
        after = sym.maximum(after, 0)
        pieces = []
        if before != 0:
            pieces.append(op.slice(x, axis, sym.sub(size, before), size))
        pieces += [x, op.slice(x, axis, 0, after)]
        x = op.Concat(*pieces, axis=axis)
    return x


def _replicate_and_crop(op: GraphBuilder, x: Value, paddings: Sequence[_Padding]) -> Value:
    """Gathers each axis at clamped indices, which repeats the edge even if a negative amount crops all the rest."""
    for axis, (before, after) in enumerate(paddings):
        size = x.dims[axis]
        indices = op.Sub(op.arange(sym.total(size, before, after)), before)
        indices = op.Min(op.Max(indices, 0), sym.sub(size, 1))
        if before != 0 or after != 0:
            x = op.Gather(x, indices, axis=axis)
    return x


@translates("pad")
def pad(op: GraphBuilder, x: Value, amounts: Sequence[Sym], mode: str, value: Sym = None) -> Value:
    paddings = _padding_by_axis(amounts, x.rank)
    if mode == "circular":
        return _pad_circular(op, x, paddings)
    if mode == "replicate" and any(type(amount) is int and amount < 0 for amount in amounts):
        return _replicate_and_crop(op, x, paddings)
    pads = op.literal([padding.before for padding in paddings] + [padding.after for padding in paddings], INT64)
    if mode == "replicate":
        return op.Pad(x, pads, mode="edge")
    if mode != "constant":
        return op.Pad(x, pads, mode=mode)
    if x.dtype == BOOL:
        return op.cast(op.Pad(op.cast(x, INT64), pads, int(bool(value))), BOOL)
    if not value:
        return op.Pad(x, pads)
    return op.Pad(x, pads, op.cast(value, x.dtype))


@translates("constant_pad_nd")
def constant_pad(op: GraphBuilder, x: Value, amounts: Sequence[Sym], value: Sym) -> Value:
    return pad(op, x, amounts, "constant", value)


@translates("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(op: GraphBuilder, x: Value, amounts: Sequence[Sym]) -> Value:
    return pad(op, x, amounts, "reflect")


@translates("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(op: GraphBuilder, x: Value, amounts: Sequence[Sym]) -> Value:
    return pad(op, x, amounts, "replicate")


@translates("pixel_shuffle")
def pixel_shuffle(op: GraphBuilder, x: Value, factor: int) -> Value:
    """DepthToSpace takes exactly one batch axis, where PyTorch takes any number."""
    batch = x.dims[:-3]
    images = op.reshape(x, [sym.product(batch), *x.dims[-3:]])
    shuffled = op.DepthToSpace(images, blocksize=factor, mode="CRD")
    return op.reshape(shuffled, [*batch, *shuffled.dims[1:]])


@decomposition("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """ONNX's SpaceToDepth does not serve here, as it puts the channels in another order."""
    *batch, channels, height, width = x.shape
    blocks = x.reshape(math.prod(batch) * channels, height // factor, factor, width // factor, factor)
    planes = blocks.permute(0, 2, 4, 1, 3)
    return planes.reshape(*batch, channels * factor**2, height // factor, width // factor).clone()


@decomposition("channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()


def _triangle_rule(upper: bool) -> Callable[..., Value]:
    def rule(op: GraphBuilder, x: Value, diagonal: Sym) -> Value:
        if not x.dtype.is_floating_point():
            x = op.cast(x, INT64)
        return op.Trilu(x, op.literal(diagonal, INT64), upper=upper)

    return rule


translates("triu")(_triangle_rule(upper=True))
translates("tril")(_triangle_rule(upper=False))


@decomposition("pad_sequence", checked=True)
def pad_sequence(sequences: Sequence[Tensor], batch_first: bool, value: float, side: str) -> Tensor:
    """The longest length is a formula, where PyTorch's own code would branch on each comparison."""
    longest = functools.reduce(functools.partial(compute, "sym_max"), [x.shape[0] for x in sequences])
    rows = []
    for x in sequences:
        filler = sequences[0].new_full([longest - x.shape[0], *x.shape[1:]], value)
        parts = [filler, x.to(filler.dtype)] if side == "left" else [x.to(filler.dtype), filler]
        rows.append(torch.cat(parts))
    return torch.stack(rows, 0 if batch_first else 1)
