"""The operators that make, read and transform sparse tensors, as decompositions on their entries.

A function here is like those of `registry.py`, but it gets `Entries` in place of each sparse tensor. It may return
entries in any layout, or a dense tensor, and `tracer/sparse_tensors.py` converts them to the layout of PyTorch's
result. It returns NotImplemented to decline. Matrix products are in `sparse_products.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ops import sparse_entries
from torchferry.capture.ops.constraints import require_equal
from torchferry.capture.ops.registry import as_list, decomposition, sparse_decomposition
from torchferry.capture.ops.sparse_entries import COMPRESSED_AXES, Entries, coalesce, coo, sum_by_index

aten = torch.ops.aten

#: The functions that torch applies to the values of a sparse tensor, since they leave zero as it is.
_ZERO_PRESERVING = [
    "abs", "asin", "asinh", "atan", "atanh", "ceil", "erf", "expm1", "floor", "frac", "isinf", "isnan", "log1p",
    "nan_to_num", "pow", "relu", "round", "sgn", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
]  # fmt: skip

#: For each reduction of `segment_reduce`, the one that `scatter_reduce` does for it, and the value that it starts from.
_SEGMENT_REDUCTIONS = {
    **dict.fromkeys(["sum", "mean"], ("sum", 0.0)),
    **dict.fromkeys(["max", "amax"], ("amax", -math.inf)),
    **dict.fromkeys(["min", "amin"], ("amin", math.inf)),
    "prod": ("prod", 1.0),
}


# Making and converting.


@sparse_decomposition("sparse_coo_tensor", "_sparse_coo_tensor_unsafe")
def make_coo(*args: Any, is_coalesced: bool | None = None, **_: Any) -> Any:
    if len(args) == 1:  # This overload takes only a size.
        return NotImplemented
    indices, values = args[:2]
    shape = args[2] if len(args) > 2 else inferred_shape(indices, values)
    require_equal([indices.shape[1], *shape[indices.shape[0] :]], values.shape)
    return coo(indices, values, shape, is_coalesced=bool(is_coalesced))


@sparse_decomposition("_sparse_coo_tensor_with_dims_and_tensors")
def make_coo_with_ranks(_sparse: int, _dense: int, shape: Any, indices: Tensor, values: Tensor, **options: Any) -> Any:
    """With autograd on, this is what the constructors come down to."""
    return make_coo(indices, values, shape, **options)


def inferred_shape(indices: Tensor, values: Tensor) -> list[Any]:
    """The smallest shape that holds the entries. The appended zero gives no entries a maximum."""
    ends = torch.nn.functional.pad(indices + 1, (0, 1)).amax(1)
    return [*(end.item() for end in ends.unbind(0)), *values.shape[1:]]


@sparse_decomposition("_sparse_compressed_tensor_unsafe")
def make_compressed(offsets: Tensor, others: Tensor, values: Tensor, shape: Any, *, layout: Any, **_: Any) -> Any:
    if layout not in COMPRESSED_AXES or offsets.dim() != 1:
        return NotImplemented
    require_equal([others.shape[0], *shape[2:]], values.shape)
    require_equal([shape[COMPRESSED_AXES[layout]] + 1], offsets.shape)
    return Entries(layout, (offsets, others), values, tuple(shape), is_coalesced=True)


def _convert(layout: torch.layout, x: Entries | Tensor, sparse_rank: int) -> Any:
    if layout != torch.sparse_coo and (layout not in COMPRESSED_AXES or sparse_rank != 2):
        return NotImplemented
    if isinstance(x, Tensor):
        if sparse_rank == 0:
            return NotImplemented
        x = sparse_entries.from_dense(x, sparse_rank)
    return sparse_entries.with_layout(x, layout)


def _sparse_rank(x: Entries | Tensor, dense_rank: int | None) -> int:
    return x.sparse_rank if isinstance(x, Entries) else x.dim() - (dense_rank or 0)


@sparse_decomposition("to_sparse", "_to_sparse")
def to_sparse(x: Any, rank: int | None = None, *, layout: Any = None, dense_dim: int | None = None, **_: Any) -> Any:
    if rank is None:
        rank = _sparse_rank(x, dense_dim)
    return _convert(layout or torch.sparse_coo, x, rank)


@sparse_decomposition("to_sparse_csr", "_to_sparse_csr")
def to_csr(x: Entries | Tensor, dense_rank: int | None) -> Any:
    return _convert(torch.sparse_csr, x, _sparse_rank(x, dense_rank))


@sparse_decomposition("to_sparse_csc", "_to_sparse_csc")
def to_csc(x: Entries | Tensor, dense_rank: int | None) -> Any:
    return _convert(torch.sparse_csc, x, _sparse_rank(x, dense_rank))


@sparse_decomposition("to_dense", "_to_dense")
def to_dense(x: Entries, *_: Any, **_options: Any) -> Tensor:
    return sparse_entries.to_dense(x)


sparse_decomposition("coalesce", "_coalesce")(coalesce)


@decomposition("_convert_indices_from_coo_to_csr")
def rows_to_offsets(input: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    """The function mode calls this too, as the operator declares a plain size. So the names are torch's."""
    return sparse_entries.offsets_of(input.long(), size).to(torch.int32 if out_int32 else torch.int64)


@decomposition("_convert_indices_from_csr_to_coo")
def offsets_to_indices(offsets: Tensor, columns: Tensor, *, out_int32: bool, transpose: bool) -> Any:
    if offsets.dim() != 1:
        return NotImplemented
    places = [sparse_entries.expand_offsets(offsets.long(), columns.shape[0]), columns.long()]
    if transpose:
        places.reverse()
    return torch.stack(places).to(torch.int32 if out_int32 else torch.int64)


@sparse_decomposition("detach", "alias")
def detach(x: Entries) -> Entries:
    return x


@sparse_decomposition("clone")
def clone(x: Entries, **_: Any) -> Entries:
    return replace(x, stored_indices=tuple(part.clone() for part in x.stored_indices), values=x.values.clone())


@sparse_decomposition("to", "_to_copy", "type_as")
def to(x: Any, *_: Any, **_options: Any) -> Any:
    """The tracer casts the values to the dtype of PyTorch's result, and knows if that is the argument itself."""
    return clone(x) if isinstance(x, Entries) else NotImplemented


# Reading the parts. The results are views, so that a write to one changes the sparse tensor.


def _stored_part(pick: Callable[[Entries], Tensor], x: Entries) -> Any:
    return aten.alias(pick(x)) if x.is_exact else NotImplemented


def _coalesced_part(pick: Callable[[Entries], Tensor], x: Entries) -> Any:
    """torch raises for a tensor that it has not coalesced, but it may have done so where we have not."""
    return _stored_part(pick, coalesce(x))


for _names, _reader, _pick in [
    (["_values"], _stored_part, lambda x: x.values),
    (["values"], _coalesced_part, lambda x: x.values),
    (["indices"], _coalesced_part, lambda x: x.stored_indices[0]),
    (["_indices", "crow_indices", "ccol_indices"], _stored_part, lambda x: x.stored_indices[0]),
    (["col_indices", "row_indices"], _stored_part, lambda x: x.stored_indices[1]),
]:
    sparse_decomposition(*_names)(functools.partial(_reader, _pick))


# Moving axes.


@sparse_decomposition("permute")
def permute(x: Entries, order: Sequence[int]) -> Any:
    order = [axis % len(x.shape) for axis in order]
    rank = x.sparse_rank
    if order == sorted(order):
        return replace(x, is_exact=x.is_exact and x.is_coalesced)
    if order[rank:] != sorted(order)[rank:]:
        return NotImplemented
    if x.layout != torch.sparse_coo:
        return sparse_entries.transpose(x)
    indices = torch.stack([x.indices()[axis] for axis in order[:rank]])
    return coo(indices, x.values, [x.shape[axis] for axis in order], is_exact=x.is_exact)


@sparse_decomposition("transpose", "t", "mT", "numpy_T")
def transpose(x: Entries, first: int = -2, second: int = -1) -> Any:
    if x.sparse_rank < 2:
        return NotImplemented
    order = list(range(len(x.shape)))
    order[first] = second
    order[second] = first
    if x.layout == torch.sparse_coo:
        x = clone(x)
    return permute(x, order)


# Arithmetic.


def _apply_to_values(name: str, x: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(x, Entries) or any(isinstance(arg, Tensor | Entries) for arg in args):
        return NotImplemented
    x = coalesce(x)
    return replace(x, values=getattr(aten, name)(x.values, *args, **options))


for _name in _ZERO_PRESERVING:
    sparse_decomposition(_name)(functools.partial(_apply_to_values, _name))


@sparse_decomposition("neg")
def neg(x: Entries) -> Entries:
    return replace(x, values=-x.values)


def values_at(dense: Tensor, x: Entries) -> Tensor:
    """Returns the elements of a dense tensor, broadcast to the shape of `x`, at the places of the entries of `x`."""
    dense = dense.view(*[1] * (len(x.shape) - dense.dim()), *dense.shape)
    # An axis of size 1 is not expanded, so that scaling the rows of a large matrix stays cheap.
    sizes = [size if type(size) is int and size == 1 else whole for size, whole in zip(dense.shape, x.shape)]
    places = [index.clamp_max(size - 1) for size, index in zip(sizes, x.indices().unbind(0))]
    return dense.expand(sizes)[tuple(places)]


def _is_scalar(operand: Any) -> bool:
    return not isinstance(operand, Entries) and (not isinstance(operand, Tensor) or operand.dim() == 0)


@sparse_decomposition("mul")
def mul(x: Any, other: Any) -> Any:
    if not isinstance(x, Entries):
        return mul(other, x)
    if _is_scalar(other):
        return replace(x, values=x.values * other)
    if isinstance(other, Entries):
        return _mul_sparse(x, other)
    if other.dim() > len(x.shape):
        return NotImplemented
    is_exact = x.is_exact and x.is_coalesced and x.layout == torch.sparse_coo
    return replace(x, values=x.values * values_at(other, x), is_exact=is_exact)


def _mul_sparse(x: Entries, other: Entries) -> Any:
    """The product has an entry where both have one, which shows as two equal places among all of them."""
    if x.sparse_rank != other.sparse_rank or len(x.shape) != len(other.shape):
        return NotImplemented
    require_equal(x.shape, other.shape)
    x = coalesce(x)
    other = coalesce(other)
    places, place_of_entry = torch.unique(torch.cat([x.indices(), other.indices()], 1), dim=1, return_inverse=True)
    count = places.shape[1]
    is_shared = sparse_entries.occurrences(place_of_entry, count) > 1
    left = sum_by_index(torch.cat([x.values, torch.zeros_like(other.values)]), place_of_entry, count)
    right = sum_by_index(torch.cat([torch.zeros_like(x.values), other.values]), place_of_entry, count)
    kept = is_shared.nonzero()[:, 0]
    return coo(places[:, kept], (left * right)[kept], x.shape, is_coalesced=True)


@sparse_decomposition("div")
def div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if not _is_scalar(other) or rounding_mode is not None:
        return NotImplemented
    return replace(x, values=x.values / other, is_exact=x.is_exact and x.is_coalesced)


@sparse_decomposition("add")
def add(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    if not isinstance(other, Entries):
        return torch.add(sparse_entries.to_dense(x), other, alpha=alpha)
    if not isinstance(x, Entries):
        return torch.add(x, sparse_entries.to_dense(other), alpha=alpha)
    require_equal(x.shape, other.shape)
    indices = torch.cat([x.indices(), other.indices()], 1)
    values = torch.cat([x.values, other.values * alpha])
    return coo(indices, values, x.shape, is_exact=False)


@sparse_decomposition("sub")
def sub(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    return add(x, other, alpha=-alpha)


@sparse_decomposition("sparse_mask")
def sparse_mask(dense: Any, mask: Entries) -> Any:
    if not isinstance(dense, Tensor):
        return NotImplemented
    require_equal(dense.shape, mask.shape)
    return replace(mask, values=values_at(dense, mask))


# Reductions.


@sparse_decomposition("sum", "_sparse_sum")
def sum_(x: Entries, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    rank = len(x.shape)
    axes = list(range(rank))
    if dim not in (None, []):
        axes = [axis % rank for axis in as_list(dim)]
    values = x.values.to(dtype or x.values.dtype)
    if dtype is None and not values.is_floating_point():
        values = values.long()
    dense_axes = [axis - x.sparse_rank + 1 for axis in axes if axis >= x.sparse_rank]
    if dense_axes:
        values = values.sum(dense_axes, keepdim)

    kept = [axis for axis in range(rank) if keepdim or axis not in axes]
    shape = [1 if axis in axes else x.shape[axis] for axis in kept]
    indices = x.indices()
    rows = [indices[axis] * int(axis not in axes) for axis in kept if axis < x.sparse_rank]
    if not rows:
        return values.sum(0)
    return coo(torch.stack(rows), values, shape, is_exact=False)


@decomposition("segment_reduce", checked=True)
def segment_reduce(
    x: Tensor, reduce: str, *, lengths: Tensor | None, offsets: Tensor | None, axis: int, initial: Any, **_: Any
) -> Any:
    """Reduces runs of rows, as graph networks do with the entries in each row of a CSR matrix."""
    if offsets is None:
        assert lengths is not None
        offsets = torch.nn.functional.pad(lengths, (1, 0)).cumsum(-1)
    if offsets.dim() != 1 or axis % x.dim() != 0:
        return NotImplemented
    offsets = offsets.long()
    count = offsets.shape[0] - 1
    # The rows before the first offset and after the last go to two extra segments, which are dropped.
    segments = sparse_entries.expand_offsets(torch.nn.functional.pad(offsets, (1, 0)), x.shape[0])
    name, identity = _SEGMENT_REDUCTIONS[reduce]
    start = x.new_full((count + 2, *x.shape[1:]), identity if initial is None else initial)
    reduced = start.scatter_reduce(0, sparse_entries.per_element(segments, x), x, name)[1:-1]
    if reduce != "mean":
        return reduced.clone()
    sizes = (offsets[1:] - offsets[:-1]).view(count, *[1] * (x.dim() - 1))
    if initial is not None:
        sizes = sizes.clamp_min(1)
    return reduced / sizes


def _softmax(is_log: bool, x: Entries, dim: int, dtype: Any = None) -> Entries:
    """A place without an entry counts as minus infinity. `dtype` is a flag in the overload that takes none."""
    if isinstance(dtype, torch.dtype):
        x = replace(x, values=x.values.to(dtype))
    x = coalesce(x)
    dim %= len(x.shape)
    if dim >= x.sparse_rank:
        function = torch.log_softmax if is_log else torch.softmax
        return replace(x, values=function(x.values, dim - x.sparse_rank + 1))

    group, count = _groups_along(x, dim)
    lowest = x.values.new_full((count, *x.values.shape[1:]), -math.inf)
    largest = lowest.scatter_reduce(0, sparse_entries.per_element(group, x.values), x.values, "amax")
    shifted = x.values - largest[group]
    totals = sum_by_index(shifted.exp(), group, count)[group]
    if is_log:
        return replace(x, values=shifted - totals.log())
    return replace(x, values=shifted.exp() / totals)


def _groups_along(x: Entries, dim: int) -> tuple[Tensor, int]:
    """Numbers the entries so that those which differ only along `dim` get one number. Returns a bound on them too."""
    indices = x.indices()
    others = [axis for axis in range(x.sparse_rank) if axis != dim]
    if not others:
        return torch.zeros_like(indices[0]), 1
    if len(others) == 1:
        return indices[others[0]], x.shape[others[0]]
    _, group = torch.unique(torch.stack([indices[axis] for axis in others]), dim=1, return_inverse=True)
    return group, indices.shape[1]


sparse_decomposition("_sparse_softmax")(functools.partial(_softmax, False))
sparse_decomposition("_sparse_log_softmax")(functools.partial(_softmax, True))
