"""Reading and writing elements at the indices that tensors give.

The main job is NumPy's advanced indexing. ONNX's GatherND and ScatterND index only the leading axes of a tensor, and
take all the indices stacked in one tensor. So for `x[:, i, j]`, with x of shape [N, H, W] and i and j of shape [K]:

    move the indexed axes to the front     x is [H, W, N]
    broadcast and stack the indices        they are [K, 2]
    GatherND                               the result is [K, N]
    move K to where NumPy puts it          the result is [N, K]

A write takes the same steps with the values in the other direction. A mask is first turned into the indices of its
true elements. Simpler nodes are written where they do the job: a Gather for one index, a Where for `x[mask] = number`.

`scattering.py` has `scatter` and its reductions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from torchferry.capture.ir import shape_arithmetic
from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder
from torchferry.capture.ir.peephole import as_arange
from torchferry.capture.ir.values import Dims, Value
from torchferry.capture.ops.elementwise import choose
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.views import permute
from torchferry.shapes import algebra as sym

#: The subscripts of `aten.index`, in which None stands for `:`.
Indices = Sequence[Value | None]

_MASK_DTYPES = (BOOL, ir.DataType.UINT8)


@translates("embedding")
def embedding(op: GraphBuilder, table: Value, indices: Value, *_: Any) -> Value:
    return op.Gather(table, indices)


@translates("index_select")
def index_select(op: GraphBuilder, x: Value, dim: int, indices: Value) -> Value:
    if x.rank == 0:
        return x
    return op.Gather(x, op.reshape(indices, [-1]), axis=dim % x.rank)


@translates("gather")
def gather(op: GraphBuilder, x: Value, dim: int, indices: Value, **_: Any) -> Value | None:
    if x.rank == 0 or indices.rank == 0:
        return None
    return op.GatherElements(x, indices, axis=dim % x.rank)


@translates("nonzero", "argwhere")
def nonzero(op: GraphBuilder, x: Value) -> Value:
    """A 0-d tensor is searched as a vector of one, and the slice then drops the column of that vector's axis."""
    mask = op.cast(op.reshape(x, x.dims or [1]), BOOL)
    indices = op.Transpose(op.NonZero(mask), perm=[1, 0])
    return op.slice(indices, 1, 0, x.rank)


@decomposition("nonzero_static")
def nonzero_static(x: Tensor, *, size: Any, fill_value: int) -> Tensor:
    filler = torch.full([size, x.dim()], fill_value, device=x.device)
    if x.dim() == 0:
        return filler
    return torch.cat([x.nonzero(), filler])[torch.arange(size, device=x.device)]


def _require_mask_fits(op: GraphBuilder, mask: Value, x: Value, first_axis: int) -> None:
    op.require(sym.all_of(*map(sym.eq, mask.dims, x.dims[first_axis:])))


def _true_indices(op: GraphBuilder, mask: Value) -> list[Value]:
    """Returns the indices of a mask's true elements, as one vector for each of its axes."""
    if mask.const_value is None:
        indices = op.NonZero(op.cast(mask, BOOL))
    else:
        indices = op.literal(list(mask.const_value.nonzero()), INT64)
    return [op.Gather(indices, axis) for axis in range(mask.rank)]


def _indices_by_axis(op: GraphBuilder, x: Value, indices: Indices) -> dict[int, Value]:
    """Maps each indexed axis of `x` to its int64 indices. A mask indexes as many axes as it has."""
    by_axis: dict[int, Value] = {}
    axis = 0
    for subscript in indices:
        if subscript is None:
            axis += 1
        elif subscript.dtype in _MASK_DTYPES:
            _require_mask_fits(op, subscript, x, axis)
            by_axis.update(enumerate(_true_indices(op, subscript), start=axis))
            axis += subscript.rank
        else:
            by_axis[axis] = op.cast(subscript, INT64)
            axis += 1
    return by_axis


def _broadcast_dims(op: GraphBuilder, by_axis: dict[int, Value]) -> Dims:
    return shape_arithmetic.broadcast(op.require, *(indices.dims for indices in by_axis.values()))


class _StackedIndices(NamedTuple):
    """Advanced indices in the form that GatherND and ScatterND take."""

    #: The permutation that moves the indexed axes of the tensor to the front.
    permutation: list[int]
    #: The shape to which the indices broadcast.
    dims: Dims
    #: The indices, with the shape [*dims, number of indexed axes].
    coordinates: Value


def _stack_indices(op: GraphBuilder, x: Value, by_axis: dict[int, Value]) -> _StackedIndices:
    dims = _broadcast_dims(op, by_axis)
    columns = [op.Unsqueeze(op.expand(indices, dims), [len(dims)]) for indices in by_axis.values()]
    other_axes = [axis for axis in range(x.rank) if axis not in by_axis]
    return _StackedIndices([*by_axis, *other_axes], dims, op.Concat(*columns, axis=len(dims)))


def _numpy_order(by_axis: dict[int, Value], index_rank: int, rank: int) -> list[int]:
    """Returns the permutation from GatherND's result, in which the axes of the indices come first, to NumPy's.

    NumPy leaves them first too, unless the indexed axes are adjacent: then the indices' axes take their place.
    """
    are_adjacent = max(by_axis) - min(by_axis) + 1 == len(by_axis)
    leading = min(by_axis) if are_adjacent else 0
    return [*range(index_rank, index_rank + leading), *range(index_rank), *range(index_rank + leading, rank)]


def _picks_all_in_order(x: Value, by_axis: dict[int, Value]) -> bool:
    """Tells whether the indices pick every element once and in order, as in `x[arange(h)[:, None], arange(w)]`."""
    index_axes = []
    lengths = []
    for indices in by_axis.values():
        arange = as_arange(indices)
        if arange is None:
            return False
        axis, length = arange
        index_axes.append(axis)
        lengths.append(length)
    have_one_rank = len({indices.rank for indices in by_axis.values()}) == 1
    return lengths == list(x.dims) and have_one_rank and index_axes == sorted(set(index_axes))


@translates("index", "_unsafe_index")
def index(op: GraphBuilder, x: Value, indices: Indices) -> Value:
    by_axis = _indices_by_axis(op, x, indices)
    if len(by_axis) == 1:
        [(axis, axis_indices)] = by_axis.items()
        selected = op.Gather(x, axis_indices, axis=axis)
        selected.node.counts_from_end = True
        return selected
    if _picks_all_in_order(x, by_axis):
        return op.reshape(x, _broadcast_dims(op, by_axis))
    stacked = _stack_indices(op, x, by_axis)
    gathered = op.GatherND(permute(op, x, stacked.permutation), stacked.coordinates)
    return permute(op, gathered, _numpy_order(by_axis, len(stacked.dims), gathered.rank))


def _fill_masked(op: GraphBuilder, x: Value, mask: Value, first_axis: int, number: Value) -> Value:
    """Writes `x[..., mask] = number` as a Where, which has no data-dependent shape."""
    _require_mask_fits(op, mask, x, first_axis)
    trailing_axes = x.rank - first_axis - mask.rank
    aligned_mask = op.reshape(mask, [*mask.dims, *[1] * trailing_axes])
    return op.with_dims(choose(op, aligned_mask, op.reshape(number, []), x), x.dims)


def _inverse_permutation(permutation: list[int]) -> list[int]:
    return [permutation.index(axis) for axis in range(len(permutation))]


@translates("index_put", "_unsafe_index_put")
def index_put(op: GraphBuilder, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    values = op.cast(values)
    subscripts = [subscript for subscript in indices if subscript is not None]
    is_one_mask = len(subscripts) == 1 and subscripts[0].dtype in _MASK_DTYPES
    is_one_number = set(values.dims) <= {1}
    if is_one_mask and is_one_number and not accumulate:
        [mask] = subscripts
        return _fill_masked(op, x, mask, list(indices).index(mask), values)

    by_axis = _indices_by_axis(op, x, indices)
    stacked = _stack_indices(op, x, by_axis)
    other_axes = stacked.permutation[len(by_axis) :]
    update_dims = [*stacked.dims, *(x.dims[axis] for axis in other_axes)]
    numpy_order = _numpy_order(by_axis, len(stacked.dims), len(update_dims))

    # The values broadcast to the shape of `x[indices]`. They may have extra leading axes of size 1.
    extra_axes = max(values.rank - len(update_dims), 0)
    values = op.reshape(values, values.dims[extra_axes:])
    values = op.expand(values, [update_dims[axis] for axis in numpy_order])
    updates = permute(op, values, _inverse_permutation(numpy_order))

    reduction = "add" if accumulate else None
    written = op.ScatterND(permute(op, x, stacked.permutation), stacked.coordinates, updates, reduction=reduction)
    return permute(op, written, _inverse_permutation(stacked.permutation))


def _subscripts_along(x: Tensor, dim: int, indices: Tensor) -> list[Tensor | None]:
    """Returns the subscripts of `x[:, ..., :, indices]`, with the indices on axis `dim`."""
    return [*[None] * (dim % x.dim()), indices.reshape(-1)]


@decomposition("index_add")
def index_add(x: Tensor, dim: int, indices: Tensor, source: Tensor, *, alpha: Any) -> Any:
    if x.dim() == 0:
        return NotImplemented
    return torch.ops.aten.index_put(x, _subscripts_along(x, dim, indices), source * alpha, True)


@decomposition("index_copy", "index_fill")
def index_copy(x: Tensor, dim: int, indices: Tensor, source: Any) -> Any:
    if not isinstance(source, Tensor):
        source = torch.scalar_tensor(source, dtype=x.dtype)
    if x.dim() == 0:
        return NotImplemented
    return torch.ops.aten.index_put(x, _subscripts_along(x, dim, indices), source.to(x.dtype))


@decomposition("take", checked=True)
def take(x: Tensor, indices: Tensor) -> Tensor:
    return x.flatten()[indices.flatten()].view(indices.shape)


@decomposition("put", checked=True)
def put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([indices.flatten()], source.flatten(), accumulate).view(x.shape)


@decomposition("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@decomposition("masked_scatter", checked=True)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The running count of the mask says which element of `source` goes where. It counts from 1, hence the padding."""
    x, mask = torch.broadcast_tensors(x, mask)
    padded = torch.cat([source.new_zeros(1), source.flatten()])
    return torch.where(mask, padded[mask.flatten().cumsum(0)].view(x.shape), x)
