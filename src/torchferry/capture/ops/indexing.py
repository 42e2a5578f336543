"""Reading and writing at places that tensors give."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from torchferry.capture.ir import shape_inference
from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder
from torchferry.capture.ir.peephole import as_arange
from torchferry.capture.ir.values import Dims, Value
from torchferry.capture.ops.elementwise import select
from torchferry.capture.ops.movement import permute
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes import algebra as sym

Indices = Sequence[Value | None]
_MASKS = (BOOL, ir.DataType.UINT8)

translates("embedding")(lambda op, table, indices, *_: op.Gather(table, indices))


@translates("index_select")
def index_select(op: GraphBuilder, x: Value, dim: int, indices: Value) -> Value:
    return op.Gather(x, op.reshape(indices, [-1]), axis=dim % x.rank) if x.rank else x


@translates("gather")
def gather(op: GraphBuilder, x: Value, dim: int, indices: Value, **_: Any) -> Value | None:
    return op.GatherElements(x, indices, axis=dim % x.rank) if x.rank and indices.rank else None


@translates("nonzero", "argwhere")
def nonzero(op: GraphBuilder, x: Value) -> Value | None:
    places = op.Transpose(op.NonZero(op.cast(op.reshape(x, x.dims or [1]), BOOL)), perm=[1, 0])
    return op.slice(places, 1, 0, x.rank)


@decomposition("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _by_axis(op: GraphBuilder, x: Value, indices: Indices) -> dict[int, Value]:
    """Integer indices for each axis that has some. A mask stands for the places at which it is true."""
    found, axis = dict[int, Value](), 0
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            op.require(sym.all_of(*map(sym.eq, index.dims, x.dims[axis:])))
            places = (
                op.NonZero(op.cast(index, BOOL))
                if index.const_value is None
                else op.literal(list(index.const_value.nonzero()), INT64)
            )
            found |= {axis + row: op.Gather(places, row) for row in range(index.rank)}
            axis += index.rank
            continue
        if index is not None:
            found[axis] = op.cast(index, INT64)
        axis += 1
    return found


def _places(op: GraphBuilder, x: Value, by_axis: dict[int, Value]) -> tuple[list[int], Dims, Value]:
    """The order that puts the indexed axes first, the indices' common shape, and the indices side by side."""
    dims = shape_inference.broadcast(op.require, *(index.dims for index in by_axis.values()))
    places = op.Concat(
        *(op.Unsqueeze(op.expand(index, dims), [len(dims)]) for index in by_axis.values()), axis=len(dims)
    )
    return [*by_axis, *(axis for axis in range(x.rank) if axis not in by_axis)], dims, places


def _result_order(by_axis: dict[int, Value], index_rank: int, rank: int) -> list[int]:
    """The indices' axes come first, unless the indexed axes were neighbours: then they take their place."""
    first = min(by_axis) if max(by_axis) - min(by_axis) + 1 == len(by_axis) else 0
    return [*range(index_rank, index_rank + first), *range(index_rank), *range(index_rank + first, rank)]


@translates("index", "_unsafe_index")
def index(op: GraphBuilder, x: Value, indices: Indices) -> Value:
    by_axis = _by_axis(op, x, indices)
    if len(by_axis) == 1:
        [(axis, places)] = by_axis.items()
        return op.Gather(x, places, axis=axis)
    counts = [as_arange(places) for places in by_axis.values()]
    if [count and count[1] for count in counts] == list(x.dims) and len({each.rank for each in by_axis.values()}) == 1:
        axes = [count[0] for count in counts if count]
        if axes == sorted(set(axes)):  # every element is picked once, in its order
            return op.reshape(x, shape_inference.broadcast(op.require, *(each.dims for each in by_axis.values())))
    order, dims, places = _places(op, x, by_axis)
    picked = op.GatherND(permute(op, x, order), places)
    return permute(op, picked, _result_order(by_axis, len(dims), picked.rank))


@translates("index_put", "_unsafe_index_put")
def index_put(op: GraphBuilder, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    given, values = [index for index in indices if index is not None], op.cast(values)
    if len(given) == 1 and given[0].dtype in _MASKS and set(values.dims) <= {1} and not accumulate:
        mask, start = given[0], list(indices).index(given[0])
        op.require(sym.all_of(*map(sym.eq, mask.dims, x.dims[start:])))
        aligned = op.reshape(mask, [*mask.dims, *[1] * (x.rank - start - mask.rank)])
        return op.with_dims(select(op, aligned, op.reshape(values, []), x), x.dims)
    by_axis = _by_axis(op, x, indices)
    order, dims, places = _places(op, x, by_axis)
    dims = (*dims, *(x.dims[axis] for axis in order[len(by_axis) :]))
    shown = _result_order(by_axis, places.rank - 1, len(dims))
    values = op.expand(
        op.reshape(values, values.dims[max(values.rank - len(dims), 0) :]), [dims[axis] for axis in shown]
    )
    updates = permute(op, values, [shown.index(axis) for axis in range(len(dims))])
    written = op.ScatterND(permute(op, x, order), places, updates, reduction="add" if accumulate else None)
    return permute(op, written, [order.index(axis) for axis in range(x.rank)])


@translates("scatter")
def scatter(
    op: GraphBuilder, x: Value, dim: int, indices: Value, source: Any, *, reduce: str | None = None
) -> Value | None:
    if not all(each.rank for each in (x, indices, source) if isinstance(each, Value)):
        x1, indices, source = (
            op.reshape(each, each.dims or [1]) if isinstance(each, Value) else each for each in (x, indices, source)
        )
        return (result := scatter(op, x1, dim, indices, source, reduce=reduce)) and op.reshape(result, x.dims)
    if indices.rank != x.rank or (isinstance(source, Value) and source.rank != x.rank):
        return None
    updates = op.cast(source) if isinstance(source, Value) else op.full(indices.dims, source)
    for axis, size in enumerate(indices.dims):
        op.require(sym.all_of(sym.le(size, updates.dims[axis]), axis == dim % x.rank or sym.le(size, x.dims[axis])))
        updates = op.slice(updates, axis, 0, size)
    return op.ScatterElements(x, indices, updates, axis=dim % x.rank, reduction=reduce and reduce[:3])


translates("scatter_add")(lambda op, *operands: scatter(op, *operands, reduce="add"))


_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}


@decomposition("scatter_reduce")
def scatter_onto_neutral(x: Tensor, dim: int, places: Tensor, source: Tensor, kind: str, *, include_self: bool) -> Any:
    if not (x.dim() and places.dim() and source.dim()):
        x1, places, source = torch.atleast_1d(x, places, source)
        return x1.scatter_reduce(dim, places, source, kind, include_self=include_self).view(x.shape)
    if include_self and kind != "mean":
        return NotImplemented
    neutral = _NEUTRAL[kind]
    if math.isinf(neutral) and not x.is_floating_point():
        neutral = torch.iinfo(x.dtype).min if neutral < 0 else torch.iinfo(x.dtype).max
    start = x if include_self else x.scatter(dim, places, neutral)
    if kind != "mean":
        return start.scatter_reduce(dim, places, source, kind)
    counts = torch.full_like(x, include_self).scatter_add(dim, places, torch.ones_like(source)).clamp_min(1)
    return start.scatter_add(dim, places, source).div(counts, rounding_mode=None if x.is_floating_point() else "floor")


@translates("scatter_reduce")
def scatter_reduce(
    op: GraphBuilder, x: Value, dim: int, places: Value, source: Value, kind: str, **_: Any
) -> Value | None:
    return scatter(op, x, dim, places, source, reduce={"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}[kind])


@decomposition("index_reduce", checked=True)
def index_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, kind: str, *, include_self: bool) -> Tensor:
    source = torch.atleast_1d(source)
    places = indices.long().view([-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())])
    return x.scatter_reduce(dim, places.expand_as(source), source, kind, include_self=include_self)


decomposition("take", checked=True)(lambda x, places: x.flatten()[places.flatten()].view(places.shape))


@decomposition("put", checked=True)
def put(x: Tensor, places: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([places.flatten()], source.flatten(), accumulate).view(x.shape)


@decomposition("masked_scatter", checked=True)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    padded = torch.cat([source.new_zeros(1), source.flatten()])
    return torch.where(mask, padded[mask.flatten().cumsum(0)].view(x.shape), x)


@decomposition("nonzero_static")
def nonzero_static(x: Tensor, *, size: Any, fill_value: int) -> Tensor:
    filler = torch.full([size, x.dim()], fill_value, device=x.device)
    return torch.cat([x.nonzero(), filler])[torch.arange(size, device=x.device)] if x.dim() else filler


@decomposition("embedding_bag", checked=True)
def embedding_bag(table: Tensor, ids: Tensor, starts: Tensor, _: bool, mode: int, *options: Any) -> tuple[Tensor, ...]:
    """The other three results serve the backward pass."""
    weights, has_end, padding = (*options, None)[1:4]
    count, rows = starts.shape[0] - has_end, table[ids] if weights is None else table[ids] * weights[:, None]
    bags = torch.searchsorted(starts.long(), torch.arange(ids.shape[0], device=ids.device), right=True) - 1
    bags = bags if padding is None else bags.masked_fill(ids == padding % table.shape[0], count)
    spare = table.new_zeros(count + 1, table.shape[1])
    pooled = spare.scatter_reduce(
        0, bags[:, None].expand_as(rows), rows, ("sum", "mean", "amax")[mode], include_self=not mode
    )
    return pooled[:count].clone(), *(ids.new_empty(0) for _ in range(3))


def _along(x: Tensor, dim: int, indices: Tensor) -> list[Tensor | None]:
    return [*[None] * (dim % x.dim()), indices.reshape(-1)]


@decomposition("index_add")
def index_add(x: Tensor, dim: int, indices: Tensor, source: Tensor, *, alpha: Any) -> Any:
    return torch.ops.aten.index_put(x, _along(x, dim, indices), source * alpha, True) if x.dim() else NotImplemented


@decomposition("index_copy", "index_fill")
def index_copy(x: Tensor, dim: int, indices: Tensor, source: Any) -> Any:
    values = source if isinstance(source, Tensor) else torch.scalar_tensor(source, dtype=x.dtype)
    return torch.ops.aten.index_put(x, _along(x, dim, indices), values.to(x.dtype)) if x.dim() else NotImplemented
