"""Views, and operators that only rearrange elements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir import shape_inference
from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, inverts, translates
from torchferry.capture.symbolic.sym_node import compute, expression
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, is_data_dependent

aten = torch.ops.aten

translates("alias", "detach", "lift_fresh")(lambda op, x: x)


@translates("view", "reshape", "_unsafe_view")
def reshape(op: GraphBuilder, x: Value, shape: Any) -> Value | None:
    return op.reshape(x, shape) if isinstance(shape, list | tuple) else None


@translates("flatten")
def flatten(op: GraphBuilder, x: Value, start: int, end: int) -> Value:
    dims = x.dims or (1,)
    start, end = start % len(dims), end % len(dims) + 1
    return op.reshape(x, [*dims[:start], sym.product(dims[start:end]), *dims[end:]])


@translates("unflatten")
def unflatten(op: GraphBuilder, x: Value, dim: int, sizes: Sequence[Sym]) -> Value:
    dim %= x.rank
    return op.reshape(
        x, [*x.dims[:dim], *shape_inference.resolve_reshape(op.require, (x.dims[dim],), sizes), *x.dims[dim + 1 :]]
    )


@translates("unsqueeze")
def unsqueeze(op: GraphBuilder, x: Value, dim: int) -> Value:
    return op.Unsqueeze(x, [dim % (x.rank + 1)])


@decomposition("squeeze", view=True)
def squeeze(x: Tensor, dim: Any = None) -> Tensor:
    """Whether a dynamic axis goes is a branch on its size."""
    axes = (
        range(x.dim()) if dim is None else [axis % max(x.dim(), 1) for axis in ([dim] if isinstance(dim, int) else dim)]
    )
    return x.view([size for axis, size in enumerate(x.shape) if not (axis in axes and size == 1)])


@inverts(
    "contiguous",
    "view",
    "reshape",
    "_unsafe_view",
    "flatten",
    "unflatten",
    "unsqueeze",
    "alias",
    "detach",
    "lift_fresh",
)
def reshape_back(op: GraphBuilder, old: Value, new: Value, *_: Any) -> Value:
    return op.reshape(new, old.dims)


def _swapped(rank: int, first: int, second: int) -> list[int]:
    order = list(range(rank))
    if rank:
        order[first], order[second] = order[second], order[first]
    return order


@translates("permute")
def permute(op: GraphBuilder, x: Value, order: Sequence[int]) -> Value:
    return op.Transpose(x, perm=[axis % x.rank for axis in order]) if x.rank > 1 else x


@inverts("permute")
def permute_back(op: GraphBuilder, old: Value, new: Value, order: Sequence[int]) -> Value:
    return permute(op, new, sorted(range(new.rank), key=lambda axis: order[axis] % new.rank))


@translates("transpose", "swapaxes", "swapdims")
def transpose(op: GraphBuilder, x: Value, first: int, second: int) -> Value:
    return permute(op, x, _swapped(x.rank, first, second))


inverts("transpose", "swapaxes", "swapdims")(lambda op, old, new, *axes: transpose(op, new, *axes))
decomposition("t", "numpy_T", view=True)(lambda x: x.permute(list(range(x.dim()))[::-1]))
decomposition("mT", view=True)(lambda x: x.transpose(-2, -1))
decomposition("view_as", "reshape_as", view=True)(lambda x, other: x.reshape(other.shape))
decomposition("expand_as", view=True)(lambda x, other: x.expand(other.shape))
decomposition("ravel", view=True)(lambda x: x.reshape(-1))


@decomposition("movedim", "moveaxis", view=True)
def movedim(x: Tensor, source: Any, destination: Any) -> Tensor:
    if not x.dim():
        return x.view([])
    sources, places = (
        [axis % x.dim() for axis in ([each] if isinstance(each, int) else each)] for each in (source, destination)
    )
    rest = iter(axis for axis in range(x.dim()) if axis not in sources)
    return x.permute([sources[places.index(axis)] if axis in places else next(rest) for axis in range(x.dim())])


@translates("expand", "broadcast_to")
def expand(op: GraphBuilder, x: Value, size: Sequence[Sym], **_: Any) -> Value:
    return op.expand(x, [x.dims[axis - len(size)] if wanted == -1 else wanted for axis, wanted in enumerate(size)])


@translates("broadcast_tensors")
def broadcast_tensors(op: GraphBuilder, tensors: Sequence[Value]) -> list[Value]:
    dims = shape_inference.broadcast(op.require, *(x.dims for x in tensors))
    return [op.expand(x, dims) for x in tensors]


@translates("slice")
def slice_(op: GraphBuilder, x: Value, dim: int, start: Sym, end: Sym, step: Sym) -> Value:
    part = op.slice(x, dim, 0 if start is None else start, shape_inference.END if end is None else end, step)
    if step == 1 and start is not None and end is not None and _is_inside(op, start, end, x.dims[dim]):
        return op.with_dims(part, [sym.sub(end, start) if axis == dim % x.rank else n for axis, n in enumerate(x.dims)])
    return part


def _is_inside(op: GraphBuilder, start: Sym, end: Sym, size: Sym) -> bool:
    """Whether a window of fixed width that moves with a loop's index never meets an edge."""
    for index, (first, stop) in op.spans.items():
        before, width = sym.sub(start, index), sym.sub(end, start)
        if type(before) is int and type(width) is int and width >= 0:
            margins = sym.add(first, before), sym.sub(size, sym.add(stop, before + width - 1))
            return all(type(margin) is int and margin >= 0 for margin in margins)
    return False


def _filled(op: GraphBuilder, old: Value, new: Value, part: Value, dim: int, first: Sym, end: Sym) -> Value | None:
    """One number written to a box is a Where, which shares its tests with other boxes and needs no pieces."""
    size, tests = old.dims[dim], []
    end = size if end is None else shape_inference.clamped(end, size)
    while new.node.op == "Identity":
        new = new.first_input
    if (
        new.node.op == "Where"
        and new.node.inputs[2] is part
        and (0, *new.first_input.dims)[dim - old.rank :][:1] == (1,)
    ):
        tests, new = [new.first_input], new.node.inputs[1] or new
    number = new.first_input if new.node.op == "Expand" else new
    if number.const_value is None or number.const_value.size != 1:
        return None
    places = op.reshape(op.arange(size), [size if axis == dim else 1 for axis in range(old.rank)])
    own = [op.Less(places, [end])] * (end != size) + ([op.GreaterOrEqual(places, [first])] if first != 0 else [])
    return op.Where(functools.reduce(op.And, own + tests), op.reshape(number, []), old) if own else None


@inverts("slice")
def slice_back(op: GraphBuilder, old: Value, new: Value, dim: int, start: Sym, end: Sym, step: Sym) -> Value:
    dim %= old.rank
    size, count = old.dims[dim], new.dims[dim]
    first = shape_inference.clamped(0 if start is None else start, size)
    is_box = step == 1 and isinstance(size, Expr) and old.dtype.is_floating_point()
    if is_box and (filled := _filled(op, old, new, slice_(op, old, dim, start, end, step), dim, first, end)):
        return filled
    if step == 1:
        parts = [op.slice(old, dim, 0, first), new, op.slice(old, dim, sym.add(first, count), size)]
        return op.Concat(*parts, axis=dim)
    # With the new elements behind the old ones, a gather picks each place from one or the other.
    place = op.arange(size)
    offset = op.Sub(place, first)
    turn = op.Div(offset, step)
    written = op.And(op.Equal(op.Mul(turn, step), offset), op.And(op.Greater(offset, -1), op.Less(turn, count)))
    return op.Gather(op.Concat(old, new, axis=dim), op.Where(written, op.Add(turn, size), place), axis=dim)


translates("slice_scatter")(lambda op, x, source, *place: slice_back(op, x, op.cast(source), *place))


@translates("select")
def select(op: GraphBuilder, x: Value, dim: int, index: Sym) -> Value:
    dim %= x.rank
    if x.node.op == "Concat" and x.node.attrs["axis"] == dim and type(index) is int:
        piece = op.slice(x, dim, index, index + 1 or shape_inference.END)
        if piece.node.op != "Slice" or piece.first_input is not x:
            return op.Squeeze(piece, [dim])
    return op.Gather(x, op.literal(index, INT64), axis=dim)


@inverts("select")
def select_back(op: GraphBuilder, old: Value, new: Value, dim: int, index: Sym) -> Value:
    return slice_back(op, old, unsqueeze(op, new, dim % old.rank), dim, index, None, 1)


translates("select_scatter")(lambda op, x, source, *place: select_back(op, x, op.cast(source), *place))


@decomposition("narrow", view=True)
def narrow(x: Tensor, dim: int, start: Any, length: int) -> Tensor:
    start = start.item() if isinstance(start, Tensor) else start
    if is_data_dependent(expression(start)) or is_data_dependent(
        expression(length)
    ):  # the runtime finds what is out of range
        start = compute("sym_min", compute("sym_max", -start, 0), 1) * x.shape[dim] + start
        return aten.slice(x, dim, start, start + length)
    start = start + x.shape[dim] if start < 0 else start
    if length < 0 or start + length > x.shape[dim]:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds the size ({x.shape[dim]}).")
    return aten.slice(x, dim, start, start + length)


@decomposition("split_with_sizes", "unsafe_split_with_sizes", view=True)
def pieces(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    if not is_data_dependent(expression(sum(sizes) - x.shape[dim])) and sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"The split sizes {sizes} must sum to {x.shape[dim]}.")
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes))]


@decomposition("split", "unsafe_split", view=True)
def split(x: Tensor, size: Any, dim: int) -> list[Tensor]:
    if isinstance(size, list | tuple):
        return pieces(x, size, dim)
    count = max(int((x.shape[dim] + size - 1) // size), 1) if size else 1
    return [aten.slice(x, dim, index * size, (index + 1) * size) for index in range(count)]


@decomposition("tensor_split", view=True)
def tensor_split(x: Tensor, places: Any, dim: int) -> Any:
    places = places.tolist() if isinstance(places, Tensor) else places
    if isinstance(places, int):
        size, longer = x.shape[dim] // places, x.shape[dim] % places
        places = [index * size + compute("sym_min", index, longer) for index in range(1, places)]
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise([None, *places, None])]


@decomposition("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, *place: int) -> Tensor:
    (result := x.clone()).diagonal(*place).copy_(source)
    return result


@decomposition("chunk", "unsafe_chunk", view=True)
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    size = (x.shape[dim] + chunks - 1) // chunks
    return split(x, size, dim) if size else [aten.slice(x, dim, 0, 0) for _ in range(chunks)]


@decomposition("unbind", view=True)
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@translates("unfold")
def unfold(op: GraphBuilder, x: Value, dim: int, size: Sym, step: Sym) -> Value | None:
    if not x.rank:
        return None
    dim %= x.rank
    op.require(sym.le(size, x.dims[dim]))
    starts = op.Mul(op.arange(sym.add(sym.floordiv(sym.sub(x.dims[dim], size), step), 1)), step)
    windows = op.Gather(x, op.Add(op.Unsqueeze(starts, [1]), op.arange(size)), axis=dim)
    return permute(op, windows, [*range(dim + 1), *range(dim + 2, x.rank + 1), dim + 1])


@translates("diagonal")
def diagonal(op: GraphBuilder, x: Value, offset: int, first: int, second: int) -> Value:
    first, second = first % x.rank, second % x.rank
    rest = [axis for axis in range(x.rank) if axis not in (first, second)]
    rows, columns = x.dims[first], x.dims[second]
    count = sym.maximum(sym.minimum(sym.add(rows, min(offset, 0)), sym.sub(columns, max(offset, 0))), 0)
    flat = op.reshape(
        permute(op, x, [*rest, first, second]), [*(x.dims[axis] for axis in rest), sym.mul(rows, columns)]
    )
    start = offset if offset >= 0 else sym.mul(-offset, columns)
    return op.Gather(flat, op.Add(op.Mul(op.arange(count), sym.add(columns, 1)), start), axis=len(rest))


@translates("cat", "concat", "concatenate")
def cat(op: GraphBuilder, tensors: Sequence[Value], dim: int) -> Value:
    parts = [op.cast(x) for x in tensors if x.dims != (0,)] or [op.cast(tensors[0])]
    return op.Concat(*parts, axis=dim % parts[0].rank)


@translates("stack")
def stack(op: GraphBuilder, tensors: Sequence[Value], dim: int) -> Value:
    op.require(sym.all_of(*(sym.eq(a, b) for x in tensors for a, b in zip(x.dims, tensors[0].dims))))
    return op.Concat(*(unsqueeze(op, op.cast(x), dim) for x in tensors), axis=dim % (tensors[0].rank + 1))


@translates("repeat")
def repeat(op: GraphBuilder, x: Value, counts: Sequence[Sym]) -> Value:
    x = op.reshape(x, [*[1] * (len(counts) - x.rank), *x.dims])
    if all(1 in pair for pair in zip(x.dims, counts)):
        return op.expand(x, list(map(sym.mul, x.dims, counts)))
    return op.Tile(x, list(counts))


decomposition("tile")(lambda x, counts: x.repeat([*[1] * (x.dim() - len(counts)), *counts]))


@decomposition("repeat_interleave")
def repeat_interleave(x: Tensor, repeats: Any = None, dim: int | None = None, **_: Any) -> Tensor:
    if repeats is None:
        return repeat_interleave(torch.arange(x.shape[0], dtype=x.dtype, device=x.device), x, 0)
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    if isinstance(repeats, Tensor):
        counts = repeats.reshape(-1).expand(x.shape[dim])
        places = torch.arange(counts.sum().item(), device=x.device)
        return x.index_select(dim, (places[:, None] >= counts.cumsum(0)).sum(1))
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]).flatten(dim, dim + 1).clone()


@translates("flip")
def flip(op: GraphBuilder, x: Value, dims: Sequence[int]) -> Value:
    count = len(dims) if x.rank else 0
    return (
        op.Slice(x, [-1] * count, [-shape_inference.END] * count, [dim % x.rank for dim in dims], [-1] * count)
        if count
        else x
    )


@translates("roll")
def roll(op: GraphBuilder, x: Value, shifts: Sequence[Sym], dims: Sequence[int]) -> Value:
    if not dims:
        return op.reshape(roll(op, op.reshape(x, [-1]), shifts, [0]), x.dims)
    for shift, dim in zip(shifts, dims):
        size = x.dims[dim] if sym.bounds(x.dims[dim])[0] >= 1 else sym.maximum(x.dims[dim], 1)
        if (steps := sym.mod(shift, size)) != 0:
            x = op.Roll(x, op.literal([steps], INT64), axis=dim % x.rank)
    return x


@translates("pad")
def pad(op: GraphBuilder, x: Value, amounts: Sequence[Sym], mode: str, value: Any = None) -> Value:
    pairs = [(0, 0)] * (x.rank - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2]))[::-1]
    if mode == "circular":
        for axis, (before, after) in enumerate(pairs):
            size = x.dims[axis]
            op.require(sym.all_of(sym.le(before, size), sym.le(after, size)))
            x = op.slice(x, axis, sym.maximum(sym.neg(before), 0), sym.add(size, sym.minimum(after, 0)))
            size, before, after = x.dims[axis], sym.maximum(before, 0), sym.maximum(after, 0)
            head = [op.slice(x, axis, sym.sub(size, before), size)] if before != 0 else []
            x = op.Concat(*head, x, op.slice(x, axis, 0, after), axis=axis)
        return x
    if mode == "replicate" and any(type(amount) is int and amount < 0 for amount in amounts):
        for axis, (before, after) in enumerate(pairs):
            places = op.Sub(op.arange(sym.total(x.dims[axis], before, after)), before)
            places = op.Min(op.Max(places, 0), sym.sub(x.dims[axis], 1))
            x = x if (before, after) == (0, 0) else op.Gather(x, places, axis=axis)
        return x
    widths = op.literal([pair[side] for side in (0, 1) for pair in pairs], INT64)
    if mode != "constant":
        return op.Pad(x, widths, mode={"replicate": "edge"}.get(mode, mode))
    if x.dtype == BOOL:
        return op.cast(op.Pad(op.cast(x, INT64), widths, int(bool(value))), BOOL)
    return op.Pad(x, widths, op.cast(value, x.dtype) if value else None)


translates("constant_pad_nd")(lambda op, x, amounts, value: pad(op, x, amounts, "constant", value))
translates(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(lambda op, x, amounts: pad(op, x, amounts, "reflect"))
translates(*(f"replication_pad{n}d" for n in (1, 2, 3)))(lambda op, x, amounts: pad(op, x, amounts, "replicate"))


@translates("pixel_shuffle")
def pixel_shuffle(op: GraphBuilder, x: Value, factor: int) -> Value:
    images = op.DepthToSpace(op.reshape(x, [sym.product(x.dims[:-3]), *x.dims[-3:]]), blocksize=factor, mode="CRD")
    return op.reshape(images, [*x.dims[:-3], *images.dims[1:]])


@decomposition("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(math.prod(batch) * channels, height // factor, factor, width // factor, factor)
    return (
        blocks.permute(0, 2, 4, 1, 3).reshape(*batch, channels * factor**2, height // factor, width // factor).clone()
    )


@decomposition("channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()


def _triangle(upper: int) -> Any:
    def rule(op: GraphBuilder, x: Value, diagonal: Sym) -> Value:
        wide = x if x.dtype.is_floating_point() else op.cast(x, INT64)
        return op.Trilu(wide, op.literal(diagonal, INT64), upper=upper)

    return rule


translates("triu")(_triangle(1))
translates("tril")(_triangle(0))
