"""Matrix products in which a factor, or the result, is sparse. `sparse.py` says what these functions take and return.

A sparse matrix times a dense one is message passing. Each entry (row, column, value) fetches a row of the dense matrix,
scales it, and adds it to a row of the result:

    result[rows] += values[:, None] * dense[columns]
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ops import sparse_entries
from torchferry.capture.ops.constraints import require_equal
from torchferry.capture.ops.registry import sparse_decomposition
from torchferry.capture.ops.sparse_entries import Entries, coo, sum_by_index

#: The name that `scatter_reduce` has for each `reduce` of `torch.sparse.mm`, where it is another.
_REDUCTIONS = {"max": "amax", "min": "amin"}


@sparse_decomposition("mm", "mv", "matmul", "_sparse_mm", "_sparse_sparse_matmul")
def matmul(left: Any, right: Any, reduce: str = "sum") -> Any:
    if any(isinstance(x, Entries) and (len(x.shape), x.sparse_rank) != (2, 2) for x in (left, right)):
        return NotImplemented
    if not isinstance(left, Entries):
        return _dense_times_sparse(left, right)
    if isinstance(right, Entries):
        return _sparse_times_sparse(left, right)
    axis = max(right.dim() - 2, 0)
    return _sparse_times_dense(left, right.movedim(axis, 0), reduce).movedim(0, axis).contiguous()


def _sparse_times_dense(left: Entries, right: Tensor, reduce: str = "sum") -> Tensor:
    """Contracts the first axis of `right`, which may have any rank."""
    require_equal([left.shape[1]], [right.shape[0]])
    rows, columns = left.indices().unbind(0)
    messages = left.values.view(left.values.shape[0], *[1] * (right.dim() - 1)) * right[columns]
    if reduce == "sum":
        return sum_by_index(messages, rows, left.shape[0])
    zeros = messages.new_zeros(left.shape[0], *right.shape[1:])
    targets = sparse_entries.per_element(rows, messages)
    return zeros.scatter_reduce(0, targets, messages, _REDUCTIONS.get(reduce, reduce), include_self=False)


def _dense_times_sparse(left: Tensor, right: Entries) -> Tensor:
    return _sparse_times_dense(sparse_entries.transpose(right), left.movedim(-1, 0)).movedim(0, -1).contiguous()


def _sparse_times_sparse(left: Entries, right: Entries) -> Entries:
    """Pairs each entry (i, k) on the left with every entry (k, j) on the right, which in CSR lie side by side."""
    require_equal([left.shape[1]], [right.shape[0]])
    rows, inner = left.indices().unbind(0)
    right = sparse_entries.with_layout(right, torch.sparse_csr)
    offsets, columns = (part.long() for part in right.stored_indices)
    left_entry, right_entry = sparse_entries.entries_in_rows(offsets, inner)
    indices = torch.stack([rows[left_entry], columns[right_entry]])
    values = left.values[left_entry] * right.values[right_entry]
    return coo(indices, values, (left.shape[0], right.shape[1]), is_exact=False)


@sparse_decomposition("bmm")
def bmm(left: Any, right: Any) -> Any:
    """A batch of matrices is one matrix with them along its diagonal."""
    if not isinstance(right, Tensor) or left.sparse_rank != 3:
        return NotImplemented
    batch, height, width = left.shape
    require_equal([batch, width], right.shape[:2])
    sample, rows, columns = left.indices().unbind(0)
    indices = torch.stack([sample * height + rows, sample * width + columns])
    blocks = coo(indices, left.values, (batch * height, batch * width))
    return _sparse_times_dense(blocks, right.flatten(0, 1)).view(batch, height, right.shape[2]).clone()


@sparse_decomposition("addmm", "addmv", "_sparse_addmm")
def addmm(x: Any, left: Any, right: Any, *, beta: Any, alpha: Any) -> Any:
    if not isinstance(x, Tensor):
        return NotImplemented
    product = matmul(left, right)
    if product is NotImplemented:
        return NotImplemented
    if isinstance(product, Entries):
        product = sparse_entries.to_dense(product)
    return product * alpha if beta == 0 else product * alpha + x * beta


@sparse_decomposition("linear")
def linear(x: Any, weight: Any, bias: Any) -> Any:
    if isinstance(bias, Entries) or len(weight.shape) != 2:
        return NotImplemented
    product = matmul(x, sparse_entries.transpose(weight) if isinstance(weight, Entries) else weight.t())
    if not isinstance(product, Tensor):
        return NotImplemented
    return product if bias is None else product + bias


@sparse_decomposition("sparse_sampled_addmm")
def sampled_addmm(x: Entries, left: Tensor, right: Tensor, *, beta: Any, alpha: Any) -> Any:
    """Computes the product only where `x` has entries."""
    if left.dim() != 2:
        return NotImplemented
    require_equal([*x.shape, left.shape[1]], [left.shape[0], right.shape[1], right.shape[0]])
    rows, columns = x.indices().unbind(0)
    products = (left[rows] * right.t()[columns]).sum(1)
    return replace(x, values=products * alpha + x.values * beta)
