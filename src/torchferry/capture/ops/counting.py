"""Histograms, and the distinct values of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry.capture.ops.registry import decomposition


@decomposition("bincount", checked=True)
def bincount(x: Tensor, weights: Tensor | None, least: Any) -> Tensor:
    count: Any = pad(x.long() + 1, (0, 1)).max().clamp_min(least).item()
    amounts = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    amounts = amounts if weights is None or weights.dtype == torch.float32 else amounts.double()
    return amounts.new_zeros(count).scatter_add(0, x.long(), amounts)


def _span(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    low, high = (x.new_full((), bound) for bound in given) if given else (x.min(), x.max())
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


@decomposition("histc", checked=True)
def histc(x: Tensor, bins: int, least: float, most: float) -> Tensor:
    x = x.flatten()
    low, high = _span(x, None if least == most else (least, most), 1)
    places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, ((x >= low) & (x <= high)).to(x.dtype))


@decomposition("histogramdd", checked=True)
def histogramdd(x: Tensor, bins: Any, span: Any, weight: Tensor | None, density: bool) -> tuple[Tensor, list[Tensor]]:
    columns = x.reshape(-1, x.shape[-1]).unbind(1)
    amounts = torch.ones_like(columns[0]) if weight is None else weight.flatten()
    places, volumes, every_edge = torch.zeros_like(amounts, dtype=torch.int64), x.new_ones(()), []
    for axis, (values, edges) in enumerate(zip(columns, [bins] * len(columns) if isinstance(bins, int) else bins)):
        if not isinstance(edges, Tensor):
            low, high = _span(values, span and span[2 * axis : 2 * axis + 2], 0.5)
            edges = torch.cat([low + (high - low) / edges * torch.arange(edges, device=x.device), high[None]])
        amounts = amounts * ((values >= edges[0]) & (values <= edges[-1]))
        count = edges.shape[0] - 1
        places = places * count + (torch.searchsorted(edges, values.contiguous(), right=True) - 1).clamp(0, count - 1)
        volumes = volumes[..., None] * (edges[1:] - edges[:-1])
        every_edge.append(edges.clone())
    counts = x.new_zeros(math.prod(volumes.shape)).scatter_add(0, places, amounts).view(volumes.shape)
    return counts / counts.sum() / volumes if density else counts, every_edge


@decomposition("histogram", checked=True)
def histogram(x: Tensor, bins: Any, *, weight: Tensor | None, density: bool, range: Any = None) -> tuple[Tensor, ...]:
    counts, [edges] = histogramdd(x.reshape(-1, 1), [bins], range, weight, density)
    return counts, edges


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each run of equal rows starts, which run each row is in, and the length of each run."""
    differs = (rows != rows.roll(1, 0)).unsqueeze(-1).flatten(1).any(1)
    is_first = differs | (torch.arange(rows.shape[0], device=rows.device) == 0)
    starts, runs = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    return starts, runs, torch.cat([starts, starts.new_full([1], rows.shape[0])]).diff()


def _distinct(x: Tensor, dim: int | None, in_order: bool, *wanted: bool) -> tuple[Tensor, ...]:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    order = torch.arange(rows.shape[0], device=x.device)
    for column in reversed(rows.unsqueeze(-1).flatten(1).unbind(1)) if in_order else ():
        order = order[column[order].argsort(stable=True)]
    rows = rows[order] if in_order else rows
    starts, runs, counts = _runs(rows)
    inverse = torch.zeros_like(runs).scatter(0, order, runs) if in_order else runs
    extras = [inverse.view(x.shape) if dim is None else inverse, counts]
    return rows[starts].movedim(0, dim or 0), *(
        extra if is_wanted else extra.new_empty(0) for extra, is_wanted in zip(extras, wanted)
    )


decomposition("unique_consecutive")(lambda x, inverse, counts, dim: _distinct(x, dim, False, inverse, counts))
decomposition("_unique2")(lambda x, _, inverse, counts: _distinct(x, None, True, inverse, counts))
decomposition("unique_dim")(lambda x, dim, _, inverse, counts: _distinct(x, dim, True, inverse, counts))
