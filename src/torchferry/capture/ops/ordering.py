"""Sorting, order statistics (median, mode, quantile), and searching in sorted values.

ONNX's only operator for order is TopK, so a sort is a TopK of the whole axis. An order statistic sorts along the last
axis, computes the position that it wants, and gathers the value and the original index from there. For
`nanmedian([7, NaN, 3, 5])`:

    sorted values    [3, 5, 7, NaN]
    their indices    [2, 3, 0, 1]
    position         (3 numbers - 1) // 2 = 1, which gives the value 5 and the index 3

Positions are tensors, so one graph serves any length of the axis and any number of NaNs.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry.capture.ir.builder import INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.reductions import orderable
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.repeating import bit_length, repeat
from torchferry.shapes.expr import Sym


@translates("topk")
def topk(op: GraphBuilder, x: Value, k: Sym, dim: int, largest: bool, *_: Any) -> list[Value]:
    if x.rank == 0:
        return [x, op.literal(0)]
    return list(op.TopK(orderable(op, x), op.literal([k], INT64), axis=dim % x.rank, largest=largest, outputs=2))


@translates("sort")
def sort(op: GraphBuilder, x: Value, dim: int, descending: bool, **_: Any) -> list[Value]:
    """TopK keeps equal elements in their order, so this sort is stable whether or not that is asked for."""
    length = x.dims[dim] if x.rank else 1
    return topk(op, x, length, dim, descending)


@translates("argsort")
def argsort(op: GraphBuilder, x: Value, dim: int, descending: bool, **_: Any) -> Value:
    return sort(op, x, dim, descending)[1]


def _sort_to_last_axis(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Moves `dim` to the end and sorts along it. Returns the values and their indices.

    Runtimes put NaN anywhere, so it is sorted as infinity, and infinity as the largest finite number.
    """
    x = torch.atleast_1d(x).movedim(dim, -1)
    keys = x
    if x.is_floating_point():
        keys = x.clamp(-math.inf, torch.finfo(x.dtype).max).masked_fill(x.isnan(), math.inf)
    indices = keys.argsort(dim=-1, stable=True)
    return x.gather(-1, indices), indices


def _as_reduction(picked: Tensor, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    """Gives what was picked along the last axis the shape of a reduction of `x` over `dim`."""
    if keepdim and x.dim():
        return picked.movedim(-1, dim).clone()
    return picked.squeeze(-1).clone()


@decomposition("kthvalue", checked=True)
def kthvalue(x: Tensor, k: Any, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    values, indices = _sort_to_last_axis(x, dim)
    value = _as_reduction(values.select(-1, k - 1).unsqueeze(-1), x, dim, keepdim)
    index = _as_reduction(indices.select(-1, k - 1).unsqueeze(-1), x, dim, keepdim)
    return value, index


def _last_number_position(is_nan: Tensor) -> Tensor:
    """Returns the position of the last sorted value that is not NaN, or 0 if there is none."""
    return ((~is_nan).sum(-1, keepdim=True) - 1).clamp_min(0)


def _median_along(ignore_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the median and its index. Of two middle values it is the lower, and a NaN that is not ignored wins."""
    values, indices = _sort_to_last_axis(x, dim)
    is_nan = values.isnan()
    if ignore_nan:
        position = _last_number_position(is_nan) // 2
    else:
        has_nan = is_nan.any(-1, keepdim=True)
        first_nan = is_nan.int().argmax(-1, keepdim=True)
        position = torch.where(has_nan, first_nan, (values.shape[-1] - 1) // 2)
    value = _as_reduction(values.gather(-1, position), x, dim, keepdim)
    index = _as_reduction(indices.gather(-1, position), x, dim, keepdim)
    return value, index


def _median(ignore_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Without a `dim`, this returns only the median of all the elements, and no index."""
    if dim is not None:
        return _median_along(ignore_nan, x, dim, keepdim)
    if not x.is_floating_point():
        value, _ = _median_along(ignore_nan, x.flatten(), 0)
        return value
    # The median of no values is NaN. One more NaN, which is ignored, gives that and changes nothing else.
    value, _ = _median_along(True, pad(x.flatten(), (0, 1), value=math.nan), 0)
    if ignore_nan:
        return value
    return value.masked_fill(x.isnan().any(), math.nan)


decomposition("median")(functools.partial(_median, False))
decomposition("nanmedian")(functools.partial(_median, True))


@decomposition("mode")
def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    """Returns the smallest of the most frequent values, and the index of its last occurrence."""
    values, indices = _sort_to_last_axis(x, dim)
    run_ends = torch.searchsorted(values, values, right=True)
    run_lengths = run_ends - torch.searchsorted(values, values)
    position = run_ends.gather(-1, run_lengths.argmax(-1, keepdim=True)) - 1
    value = _as_reduction(values.gather(-1, position), x, dim, keepdim)
    index = _as_reduction(indices.gather(-1, position), x, dim, keepdim)
    return value, index


def _interpolate(values: Tensor, positions: Tensor, interpolation: str) -> Tensor:
    """Reads the last axis of `values` at fractional positions, in one of `torch.quantile`'s five ways."""
    if interpolation == "lower":
        positions = positions.floor()
    elif interpolation == "higher":
        positions = positions.ceil()
    elif interpolation == "nearest":
        positions = positions.round()
    floor = positions.floor()
    ceiling = positions.ceil()
    below = values.gather(-1, floor.long())
    above = values.gather(-1, ceiling.long())
    if interpolation == "linear":
        return torch.lerp(below, above, positions - floor)
    if interpolation == "midpoint":
        return torch.lerp(below, above, 0.5)
    return below


def _reduced_shape(x: Tensor, dim: int | None, keepdim: bool) -> list[int]:
    shape = []
    for axis, size in enumerate(x.shape):
        if dim is not None and axis != dim % x.dim():
            shape.append(size)
        elif keepdim:
            shape.append(1)
    return shape


def _quantile(ignore_nan: bool, x: Tensor, q: Any, dim: int | None, keepdim: bool, *, interpolation: str) -> Tensor:
    levels = q if isinstance(q, Tensor) else x.new_full((), q)
    values, _ = _sort_to_last_axis(x.flatten() if dim is None else x, dim or 0)
    positions = levels.reshape(-1) * _last_number_position(values.isnan())
    quantiles = _interpolate(values, positions, interpolation)
    if not ignore_nan:
        quantiles = quantiles.masked_fill(values.isnan().any(-1, keepdim=True), math.nan)
    shape = _reduced_shape(x, dim, keepdim)
    return quantiles.movedim(-1, 0).reshape([*levels.shape, *shape])


decomposition("quantile", checked=True)(functools.partial(_quantile, False))
decomposition("nanquantile", checked=True)(functools.partial(_quantile, True))


@decomposition("searchsorted", checked=True)
def searchsorted(
    edges: Tensor, x: Any, *, out_int32: bool, right: bool, side: str | None = None, sorter: Tensor | None = None
) -> Tensor:
    """Follows PyTorch's own binary search step for step, and so gives its answer even if the edges are not sorted."""
    x = torch.as_tensor(x)
    count = edges.shape[-1]
    if sorter is not None:
        edges = edges.gather(-1, sorter)
    is_beyond = torch.gt if right or side == "right" else torch.ge

    def bisect(_: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
        middle = (low + high).div(2, rounding_mode="trunc")
        index = middle.clamp_max(count - 1)
        edge = edges[index] if edges.dim() == 1 else edges.gather(-1, index)
        # All the searches take the same number of iterations. One that has ended goes left, which changes nothing.
        goes_left = is_beyond(edge, x) | (low == high)
        return [torch.where(goes_left, low, middle + 1), torch.where(goes_left, middle, high)]

    zeros = torch.zeros_like(x, dtype=torch.int64)
    low, _ = repeat(bit_length(count), bisect, zeros, zeros + count)
    return low.to(torch.int32 if out_int32 else torch.int64)


@decomposition("bucketize", checked=True)
def bucketize(x: Any, edges: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(edges, x, out_int32=out_int32, right=right)


@decomposition("isin")
def isin(x: Any, candidates: Any, *, invert: bool, **_: Any) -> Tensor:
    is_found = (torch.as_tensor(x)[..., None] == torch.as_tensor(candidates).flatten()).any(-1)
    return ~is_found if invert else is_found
