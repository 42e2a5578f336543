"""Sorting, and what is read off sorted values: medians, quantiles, and where a value belongs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry.capture.ir.builder import INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.reductions import orderable
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.repeating import halvings, repeat
from torchferry.shapes.expr import Sym


@translates("topk")
def topk(op: GraphBuilder, x: Value, k: Sym, dim: int, largest: bool, *_: Any) -> list[Value]:
    if not x.rank:
        return [x, op.literal(0)]
    return list(op.TopK(orderable(op, x), op.literal([k], INT64), axis=dim % x.rank, largest=largest, outputs=2))


@translates("sort")
def sort(op: GraphBuilder, x: Value, *given: Any, **options: Any) -> list[Value]:
    dim, descending = given or (options["dim"], options["descending"])
    return topk(op, x, x.dims[dim] if x.rank else 1, dim, descending)


translates("argsort")(lambda op, x, *given, **options: sort(op, x, *given, **options)[1])


def _sorted(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Along the last axis. Runtimes put NaN anywhere, so it is sorted as if it were the greatest."""
    x = torch.atleast_1d(x).movedim(dim, -1)
    order = (x.masked_fill(x.isnan(), math.inf) if x.is_floating_point() else x).argsort(dim=-1, stable=True)
    return x.gather(-1, order), order


def _reduced(results: Iterable[Tensor], x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    return tuple((each.movedim(-1, dim) if keepdim and x.dim() else each.squeeze(-1)).clone() for each in results)


@decomposition("kthvalue", checked=True)
def kthvalue(x: Tensor, k: Any, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    return _reduced((each.select(-1, k - 1).unsqueeze(-1) for each in _sorted(x, dim)), x, dim, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of two middle values, the lower."""
    if dim is None and x.is_floating_point():  # of no values it is NaN, and a further NaN changes nothing else
        middle = _median(True, pad(x.flatten(), (0, 1), value=math.nan), 0)[0]
        return middle if skips_nan else middle.masked_fill(x.isnan().any(), math.nan)
    if dim is None:
        return _median(skips_nan, x.flatten(), 0)[0]
    values, order = _sorted(x, dim)
    is_nan = values.isnan()
    if skips_nan:
        place = ((~is_nan).sum(-1, keepdim=True) - 1).clamp_min(0) // 2
    else:
        place = torch.where(is_nan.any(-1, True), is_nan.int().argmax(-1, True), (values.shape[-1] - 1) // 2)
    return _reduced((each.gather(-1, place) for each in (values, order)), x, dim, keepdim)


decomposition("median")(functools.partial(_median, False))
decomposition("nanmedian")(functools.partial(_median, True))


@decomposition("mode")
def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    """The least of the most frequent values, at its last place."""
    values, order = _sorted(x, dim)
    ends = torch.searchsorted(values, values, right=True)
    place = ends.gather(-1, (ends - torch.searchsorted(values, values)).argmax(-1, True)) - 1
    return _reduced((each.gather(-1, place) for each in (values, order)), x, dim, keepdim)


def _quantile(skips_nan: bool, x: Tensor, q: Any, dim: int | None, keepdim: bool, *, interpolation: str) -> Tensor:
    levels = q if isinstance(q, Tensor) else x.new_full((), q)
    values = _sorted(x.flatten() if dim is None else x, dim or 0)[0]
    ranks = levels.reshape(-1) * ((~values.isnan()).sum(-1, keepdim=True) - 1).clamp_min(0)
    ranks = {"lower": ranks.floor, "higher": ranks.ceil, "nearest": ranks.round}.get(interpolation, ranks.clone)()
    below, above = (values.gather(-1, place.long()) for place in (ranks.floor(), ranks.ceil()))
    found = below
    if interpolation in ("linear", "midpoint"):
        found = below + (above - below) * (0.5 if interpolation == "midpoint" else ranks - ranks.floor())
    if not skips_nan:
        found = found.masked_fill(values.isnan().any(-1, True), math.nan)
    reduced = range(x.dim()) if dim is None else [dim % max(x.dim(), 1)]
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape) if keepdim or axis not in reduced]
    return found.movedim(-1, 0).reshape([*levels.shape, *shape])


decomposition("quantile", checked=True)(functools.partial(_quantile, False))
decomposition("nanquantile", checked=True)(functools.partial(_quantile, True))


@decomposition("searchsorted", checked=True)
def searchsorted(
    edges: Tensor, x: Any, *, out_int32: bool, right: bool, side: str | None = None, sorter: Tensor | None = None
) -> Tensor:
    """PyTorch's own bisection, which gives its answer even where the edges are not in order."""
    x, count = torch.as_tensor(x), edges.shape[-1]
    edges = edges if sorter is None else edges.gather(-1, sorter)
    is_past = torch.gt if right or side == "right" else torch.ge

    def halve(turn: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
        middle = (low + high).div(2, rounding_mode="trunc")
        place = middle.clamp_max(count - 1)
        goes_down = is_past(edges[place] if edges.dim() == 1 else edges.gather(-1, place), x) | (low == high)
        return [torch.where(goes_down, low, middle + 1), torch.where(goes_down, middle, high)]

    start = torch.zeros_like(x, dtype=torch.int64)
    return repeat(halvings(count), halve, start, start + count)[0].to(torch.int32 if out_int32 else torch.int64)


decomposition("bucketize", checked=True)(lambda x, edges, **options: searchsorted(edges, x, **options))


@decomposition("isin")
def isin(x: Any, wanted: Any, *, invert: bool, **_: Any) -> Tensor:
    found = (torch.as_tensor(x)[..., None] == torch.as_tensor(wanted).flatten()).any(-1)
    return ~found if invert else found
