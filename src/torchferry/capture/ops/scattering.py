"""`scatter`, its reductions, and the operators that reduce groups of rows with them.

ONNX's ScatterElements can add, multiply, or keep the maximum or minimum, but it always includes the element that is
already there, and it has no mean. To leave the old elements out, they are first overwritten with the reduction's
identity. For a sum of `[1, 2]` into the indices `[0, 0]` of `[5, 5]`, that gives `[0, 5]` and then `[3, 5]`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym

#: ONNX's name for each `reduce` argument of `scatter` and `scatter_reduce`.
_ONNX_REDUCTIONS = {
    None: None,
    "add": "add",
    "multiply": "mul",
    "sum": "add",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}
_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}
#: The reduction for each `mode` of `embedding_bag`.
_BAG_REDUCTIONS = ("sum", "mean", "amax")


def _at_least_1d(op: GraphBuilder, x: Value) -> Value:
    return op.reshape(x, x.dims or [1])


@translates("scatter")
def scatter(
    op: GraphBuilder, x: Value, dim: int, indices: Value, source: Value | Sym, *, reduce: str | None = None
) -> Value | None:
    ranks = {operand.rank for operand in (x, indices, source) if isinstance(operand, Value)}
    if 0 in ranks:
        vector = _at_least_1d(op, x)
        indices = _at_least_1d(op, indices)
        if isinstance(source, Value):
            source = _at_least_1d(op, source)
        result = scatter(op, vector, dim, indices, source, reduce=reduce)
        return None if result is None else op.reshape(result, x.dims)
    if len(ranks) > 1:
        return None

    dim %= x.rank
    updates = op.cast(source) if isinstance(source, Value) else op.full(indices.dims, source)
    # PyTorch lets the source be larger than the indices, and ONNX does not.
    for axis, size in enumerate(indices.dims):
        fits_source = sym.le(size, updates.dims[axis])
        fits_target = axis == dim or sym.le(size, x.dims[axis])
        op.require(sym.all_of(fits_source, fits_target))
        updates = op.slice(updates, axis, 0, size)
    return op.ScatterElements(x, indices, updates, axis=dim, reduction=_ONNX_REDUCTIONS[reduce])


@translates("scatter_add")
def scatter_add(op: GraphBuilder, x: Value, dim: int, indices: Value, source: Value) -> Value | None:
    return scatter(op, x, dim, indices, source, reduce="add")


@translates("scatter_reduce")
def scatter_reduce(
    op: GraphBuilder, x: Value, dim: int, indices: Value, source: Value, reduce: str, **_: Any
) -> Value | None:
    """Takes the calls that `simplify_scatter_reduce` declines, which ScatterElements computes as they are."""
    return scatter(op, x, dim, indices, source, reduce=reduce)


def _reduction_identity(reduce: str, x: Tensor) -> float:
    """Returns the number that leaves the reduction unchanged, within the range of the dtype of `x`."""
    identity = _IDENTITIES[reduce]
    if x.is_floating_point() or not math.isinf(identity):
        return identity
    limits = torch.iinfo(x.dtype)
    return limits.min if identity < 0 else limits.max


@decomposition("scatter_reduce")
def simplify_scatter_reduce(
    x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Any:
    """Rewrites 0-d operands, a mean and `include_self=False` in terms of what ScatterElements can do."""
    if 0 in (x.dim(), indices.dim(), source.dim()):
        vector, indices, source = torch.atleast_1d(x, indices, source)
        return vector.scatter_reduce(dim, indices, source, reduce, include_self=include_self).view(x.shape)
    if include_self and reduce != "mean":
        return NotImplemented
    identity = _reduction_identity(reduce, x)
    initial = x if include_self else x.scatter(dim, indices, identity)
    if reduce != "mean":
        return initial.scatter_reduce(dim, indices, source, reduce)
    counts = torch.full_like(x, include_self).scatter_add(dim, indices, torch.ones_like(source)).clamp_min(1)
    rounding_mode = None if x.is_floating_point() else "floor"
    return initial.scatter_add(dim, indices, source).div(counts, rounding_mode=rounding_mode)


@decomposition("index_reduce", checked=True)
def index_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    source = torch.atleast_1d(source)
    shape = [1] * source.dim()
    shape[dim] = -1
    element_indices = indices.long().view(shape).expand_as(source)
    return x.scatter_reduce(dim, element_indices, source, reduce, include_self=include_self)


@decomposition("embedding_bag", checked=True)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding_id: int | None = None,
) -> tuple[Tensor, ...]:
    """Looks up every id, and reduces the rows into their bags. Padding goes to an extra bag, which is dropped."""
    bag_count = offsets.shape[0] - include_last_offset
    rows = table[ids]
    if weights is not None:
        rows = rows * weights[:, None]
    bag_of_row = torch.searchsorted(offsets.long(), torch.arange(ids.shape[0], device=ids.device), right=True) - 1
    if padding_id is not None:
        bag_of_row = bag_of_row.masked_fill(ids == padding_id % table.shape[0], bag_count)
    reduce = _BAG_REDUCTIONS[mode]
    bags = table.new_zeros(bag_count + 1, table.shape[1])
    bags = bags.scatter_reduce(0, bag_of_row[:, None].expand_as(rows), rows, reduce, include_self=reduce == "sum")
    # The other three results serve only the backward pass.
    return bags[:bag_count].clone(), ids.new_empty(0), ids.new_empty(0), ids.new_empty(0)
