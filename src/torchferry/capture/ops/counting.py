"""Histograms, and the distinct values of a tensor.

A histogram works out each element's bin, and adds the elements' weights into the bins with one `scatter_add`.
The `unique` operators sort, unless they only merge neighbours, and then keep the first of each run of equal elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry.capture.ops.registry import decomposition


@decomposition("bincount", checked=True)
def bincount(x: Tensor, weights: Tensor | None, min_length: Any) -> Tensor:
    # The appended zero gives an empty input a maximum.
    bin_count: Any = pad(x.long() + 1, (0, 1)).max().clamp_min(min_length).item()
    if weights is None:
        # A count fits int32, as the length of an axis does, and TFLite cannot sum int64 into bins.
        ones = torch.ones_like(x, dtype=torch.int32)
        return ones.new_zeros(bin_count).scatter_add(0, x.long(), ones).long()
    if weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(bin_count).scatter_add(0, x.long(), weights)


def _outer_edges(x: Tensor, bounds: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """Returns the given bounds, or else the extremes of `x`. If the two are equal, each moves out by `margin`."""
    if bounds:
        low, high = (x.new_full((), bound) for bound in bounds)
    else:
        low = x.min()
        high = x.max()
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


@decomposition("histc", checked=True)
def histc(x: Tensor, bins: int, minimum: float, maximum: float) -> Tensor:
    x = x.flatten()
    bounds = None if minimum == maximum else (minimum, maximum)
    low, high = _outer_edges(x, bounds, margin=1)
    bin_indices = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    counts = x.new_zeros(bins)
    is_inside = (x >= low) & (x <= high)
    return counts.scatter_add(0, bin_indices, is_inside.to(x.dtype))


def _even_edges(values: Tensor, bins: int, bounds: Sequence[float] | None) -> Tensor:
    """Returns the edges of bins of equal width. The last edge is the upper bound itself, free of rounding."""
    low, high = _outer_edges(values, bounds, margin=0.5)
    return torch.cat([low + (high - low) / bins * torch.arange(bins, device=values.device), high[None]])


@decomposition("histogramdd", checked=True)
def histogramdd(x: Tensor, bins: Any, bounds: Any, weight: Tensor | None, density: bool) -> tuple[Tensor, list[Tensor]]:
    """`bins` has a number of bins or a tensor of edges for each axis, and `bounds` has two numbers for each."""
    columns = x.reshape(-1, x.shape[-1]).unbind(1)
    if isinstance(bins, int):
        bins = [bins] * len(columns)
    weights = torch.ones_like(columns[0]) if weight is None else weight.flatten()
    flat_indices = torch.zeros_like(weights, dtype=torch.int64)
    volumes = x.new_ones(())
    all_edges = []
    for axis, (values, edges) in enumerate(zip(columns, bins)):
        if not isinstance(edges, Tensor):
            axis_bounds = bounds[2 * axis : 2 * axis + 2] if bounds else None
            edges = _even_edges(values, edges, axis_bounds)
        weights = weights * ((values >= edges[0]) & (values <= edges[-1]))
        bin_count = edges.shape[0] - 1
        flat_indices = flat_indices * bin_count
        bin_indices = torch.searchsorted(edges, values.contiguous(), right=True) - 1
        flat_indices = flat_indices + bin_indices.clamp(0, bin_count - 1)
        volumes = volumes[..., None] * (edges[1:] - edges[:-1])
        all_edges.append(edges.clone())
    counts = x.new_zeros(math.prod(volumes.shape)).scatter_add(0, flat_indices, weights).view(volumes.shape)
    if density:
        counts = counts / counts.sum() / volumes
    return counts, all_edges


@decomposition("histogram", checked=True)
def histogram(x: Tensor, bins: Any, *, weight: Tensor | None, density: bool, range: Any = None) -> tuple[Tensor, ...]:
    counts, [edges] = histogramdd(x.reshape(-1, 1), [bins], range, weight, density)
    return counts, edges


class _Runs(NamedTuple):
    """The runs of equal rows in a tensor. The comments give the fields for `[7, 7, 2, 7]`."""

    starts: Tensor  # [0, 2, 3]
    run_of_row: Tensor  # [0, 0, 1, 2]
    lengths: Tensor  # [2, 1, 1]


def _find_runs(rows: Tensor) -> _Runs:
    positions = torch.arange(rows.shape[0], device=rows.device)
    previous = rows[(positions - 1).clamp_min(0)]  # A roll would divide by the number of rows, which may be 0.
    differs = (rows != previous).unsqueeze(-1).flatten(1).any(1)
    is_start = differs | (positions == 0)
    starts = is_start.nonzero()[:, 0]
    run_of_row = is_start.cumsum(0) - 1
    lengths = torch.cat([starts, starts.new_full([1], rows.shape[0])])[1:] - starts
    return _Runs(starts, run_of_row, lengths)


def _unique(x: Tensor, dim: int | None, with_inverse: bool, with_counts: bool, *, sort: bool) -> tuple[Tensor, ...]:
    """Returns the distinct slices along `dim`, the inverse indices and the counts. A result not asked for is empty."""
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    order = torch.arange(rows.shape[0], device=x.device)
    if sort:
        # Stable sorts from the last column to the first put the rows in lexicographic order.
        for column in reversed(rows.unsqueeze(-1).flatten(1).unbind(1)):
            order = order[column[order].argsort(stable=True)]
        rows = rows[order]
    runs = _find_runs(rows)
    inverse = runs.run_of_row
    if sort:
        inverse = torch.zeros_like(inverse).scatter(0, order, inverse)
    if dim is None:
        inverse = inverse.view(x.shape)
    values = rows[runs.starts].movedim(0, dim or 0)
    if not with_inverse:
        inverse = inverse.new_empty(0)
    counts = runs.lengths if with_counts else runs.lengths.new_empty(0)
    return values, inverse, counts


@decomposition("unique_consecutive")
def unique_consecutive(x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None) -> tuple[Tensor, ...]:
    return _unique(x, dim, with_inverse, with_counts, sort=False)


@decomposition("_unique2")
def unique(x: Tensor, _sorted: bool, with_inverse: bool, with_counts: bool) -> tuple[Tensor, ...]:
    return _unique(x, None, with_inverse, with_counts, sort=True)


@decomposition("unique_dim")
def unique_dim(x: Tensor, dim: int, _sorted: bool, with_inverse: bool, with_counts: bool) -> tuple[Tensor, ...]:
    return _unique(x, dim, with_inverse, with_counts, sort=True)
