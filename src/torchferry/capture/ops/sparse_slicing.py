"""Picks parts of sparse tensors, and joins them. `sparse.py` says what these functions take and return.

All of it renumbers the entries along one axis. For the rows [2, 0, 2] of a matrix, each entry of row 0 moves to row 1,
each entry of row 2 appears in rows 0 and 2, and the others are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ops import sparse_entries
from torchferry.capture.ops.constraints import require_equal
from torchferry.capture.ops.registry import sparse_decomposition
from torchferry.capture.ops.sparse_entries import Entries, coo


def _with_item(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


@sparse_decomposition("index_select")
def index_select(x: Entries, dim: int, index: Tensor) -> Entries:
    dim %= len(x.shape)
    index = index.long().reshape(-1)
    shape = _with_item(x.shape, dim, index.shape[0])
    if dim >= x.sparse_rank:
        return coo(x.indices(), x.values.index_select(dim - x.sparse_rank + 1, index), shape, is_exact=False)

    # Sorted by their place on the axis, the entries that one index picks lie side by side.
    indices = x.indices()
    order = indices[dim].argsort()
    offsets = sparse_entries.offsets_of(indices[dim], x.shape[dim]).long()
    picker, position = sparse_entries.entries_in_rows(offsets, torch.where(index < 0, index + x.shape[dim], index))
    picked = order[position]
    places = _with_item(indices[:, picked].unbind(0), dim, picker)
    return coo(torch.stack(places), x.values[picked], shape, is_exact=False)


@sparse_decomposition("select")
def select(x: Entries, dim: int, index: Any) -> Any:
    dim %= len(x.shape)
    if dim >= x.sparse_rank or x.layout != torch.sparse_coo:
        return NotImplemented
    require_equal([torch.sym_max(x.shape[dim], torch.sym_max(index + 1, -index))], [x.shape[dim]])  # It is in range.
    indices = x.indices()
    kept = (indices[dim] == index % x.shape[dim]).nonzero()[:, 0]
    if x.sparse_rank == 1:
        return x.values[kept].sum(0)
    places = [place[kept] for axis, place in enumerate(indices.unbind(0)) if axis != dim]
    return coo(torch.stack(places), x.values[kept], [*x.shape[:dim], *x.shape[dim + 1 :]], is_exact=False)


@sparse_decomposition("unsqueeze")
def unsqueeze(x: Entries, dim: int) -> Any:
    dim %= len(x.shape) + 1
    if dim > x.sparse_rank:
        return NotImplemented
    places = list(x.indices().unbind(0))
    places.insert(dim, torch.zeros_like(places[0]))
    # As in torch, the result shares its values with `x`.
    return coo(torch.stack(places), x.values, [*x.shape[:dim], 1, *x.shape[dim:]], is_exact=False)


@sparse_decomposition("cat")
def cat(parts: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(part, Entries) for part in parts):
        return NotImplemented
    first = parts[0]
    dim %= len(first.shape)
    if dim >= first.sparse_rank:
        return NotImplemented
    start = 0
    shifted = []
    for part in parts:
        require_equal(_with_item(part.shape, dim, 1), _with_item(first.shape, dim, 1))
        places = part.indices().unbind(0)
        shifted.append(torch.stack(_with_item(places, dim, places[dim] + start)))
        start = start + part.shape[dim]
    values = torch.cat([part.values for part in parts])
    return coo(torch.cat(shifted, 1), values, _with_item(first.shape, dim, start), is_exact=False)


@sparse_decomposition("stack")
def stack(parts: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(part, Entries) for part in parts):
        return NotImplemented
    return cat([unsqueeze(part, dim) for part in parts], dim)
