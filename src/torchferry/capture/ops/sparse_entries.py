"""A sparse tensor as the dense tensors that it stores, and the conversions between its layouts.

No target has sparse tensors, but all can compute with the *entries* of one, which are indices and values:

    [[0, 5],       COO    indices [[0, 1, 1], [1, 0, 1]]             values [5, 6, 7]
     [6, 7]]       CSR    offsets [0, 1, 3]    columns [1, 0, 1]     values [5, 6, 7]

CSC is CSR with the axes swapped. Entries of a COO tensor may share a place, and then add up. It is *coalesced* if they
are sorted by place and none do. Values may have further axes, which are the tensor's last, dense ones.

All of this is plain PyTorch, to be traced. Its cost follows the number of entries, and not the size of the matrix.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

#: The axis whose indices each compressed layout stores as offsets.
COMPRESSED_AXES = {torch.sparse_csr: 0, torch.sparse_csc: 1}


@dataclass(frozen=True, eq=False)
class Entries:
    """What one sparse tensor stores. The sizes in `shape` may be symbolic."""

    layout: torch.layout
    #: For COO the matrix of indices. For a compressed layout the offsets, and the indices on the other axis.
    stored_indices: tuple[Tensor, ...]
    values: Tensor
    shape: tuple[Any, ...]
    #: Whether torch takes the entries to be coalesced, however many there are. It always does in a compressed layout.
    is_coalesced: bool
    #: Whether torch stores these very entries, in this order. Otherwise they only add up to the same tensor.
    is_exact: bool = True

    @property
    def sparse_rank(self) -> int:
        return len(self.shape) - self.values.dim() + 1

    def indices(self) -> Tensor:
        """Returns the place of each entry, as a matrix with a row for each sparse axis."""
        if self.layout == torch.sparse_coo:
            return self.stored_indices[0]
        offsets, others = self.stored_indices
        places = [expand_offsets(offsets.long(), others.shape[0]), others.long()]
        return torch.stack(places if self.layout == torch.sparse_csr else places[::-1])


def coo(indices: Tensor, values: Tensor, shape: Any, *, is_coalesced: bool = False, is_exact: bool = True) -> Entries:
    return Entries(torch.sparse_coo, (indices,), values, tuple(shape), is_coalesced, is_exact)


def expand_offsets(offsets: Tensor, count: int) -> Tensor:
    """The row of an entry is the number of rows that have ended by then. So [0, 1, 3] gives [0, 1, 1]."""
    ends = offsets[1:]
    return occurrences(ends, count + 1).cumsum(0)[:count]


def offsets_of(rows: Tensor, row_count: int) -> Tensor:
    """Returns where each row's entries start among the sorted entries, and last their number."""
    return occurrences(rows + 1, row_count + 1).cumsum(0)


def entries_in_rows(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Lists the entries of some rows, which may repeat. For each it returns its row's place in `rows`, and its own.

    So with the offsets [0, 1, 3], the rows [1, 0] give [0, 0, 1] and [1, 2, 0].
    """
    counts = offsets[rows + 1] - offsets[rows]
    starts = torch.nn.functional.pad(counts, (1, 0)).cumsum(0)
    total: Any = starts[-1].item()
    owner = expand_offsets(starts, total)
    rank_in_row = torch.arange(owner.shape[0], device=rows.device) - starts[owner]
    return owner, offsets[rows[owner]] + rank_in_row


def per_element(index: Tensor, values: Tensor) -> Tensor:
    """Repeats an index for each element of its entry, as `scatter` wants it."""
    return index.view(index.shape[0], *[1] * (values.dim() - 1)).expand_as(values)


def sum_by_index(values: Tensor, index: Tensor, count: int) -> Tensor:
    """Returns `count` rows, each the sum of the values that have its index."""
    if values.dtype == torch.bool:
        return sum_by_index(values.int(), index, count) != 0
    return values.new_zeros(count, *values.shape[1:]).scatter_add(0, per_element(index, values), values)


def occurrences(index: Tensor, count: int) -> Tensor:
    """Returns how often each number below `count` occurs. That is an int32, since TFLite cannot scatter an int64."""
    return sum_by_index(torch.ones_like(index, dtype=torch.int32), index, count)


def coalesce(x: Entries) -> Entries:
    if x.is_coalesced:
        return x
    # Places are compared axis by axis. One number for each would overflow on targets that have only 32-bit integers.
    places, place_of_entry = torch.unique(x.indices(), dim=1, return_inverse=True)
    return coo(places, sum_by_index(x.values, place_of_entry, places.shape[1]), x.shape, is_coalesced=True)


def to_dense(x: Entries) -> Tensor:
    sparse_sizes = x.shape[: x.sparse_rank]
    indices = x.indices()
    positions = indices.new_zeros(indices.shape[1])
    for size, index in zip(sparse_sizes, indices.unbind(0)):
        positions = positions * size + index
    return sum_by_index(x.values, positions, math.prod(sparse_sizes)).view(x.shape).clone()


def from_dense(x: Tensor, sparse_rank: int) -> Entries:
    is_stored = x != 0
    if sparse_rank < x.dim():
        is_stored = is_stored.flatten(sparse_rank).any(-1)
    indices = is_stored.nonzero().t()
    return coo(indices, x[tuple(indices.unbind(0))], x.shape, is_coalesced=True)


def transpose(x: Entries) -> Entries:
    """Swaps the two sparse axes of a matrix. A compressed layout turns into the other, and shares its memory."""
    shape = (x.shape[1], x.shape[0], *x.shape[2:])
    if x.layout == torch.sparse_coo:
        return coo(x.indices().flip(0), x.values.clone(), shape, is_exact=x.is_exact)
    layout = torch.sparse_csc if x.layout == torch.sparse_csr else torch.sparse_csr
    return replace(x, layout=layout, shape=shape)


def with_layout(x: Entries, layout: torch.layout) -> Entries:
    if x.layout == layout:
        return x
    if layout == torch.sparse_coo:
        is_sorted = x.layout == torch.sparse_csr
        return coo(x.indices(), x.values, x.shape, is_coalesced=is_sorted, is_exact=x.is_exact and is_sorted)
    if layout == torch.sparse_csc:
        return transpose(with_layout(transpose(x), torch.sparse_csr))
    is_exact = x.is_exact or not x.is_coalesced  # Sorting the entries makes up for an unknown order.
    x = coalesce(with_layout(x, torch.sparse_coo))
    rows, columns = x.indices().unbind(0)
    return Entries(layout, (offsets_of(rows, x.shape[0]), columns), x.values, x.shape, True, is_exact)
