"""Views that reshape, permute or broadcast a tensor, or read it through windows. Slices are in `slicing.py`.

A function named `..._back` is the inverse of a view: it carries a write to the view back to the view's base.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir import shape_arithmetic
from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import as_list, decomposition, inverts, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym


@translates("alias", "detach", "lift_fresh")
def alias(op: GraphBuilder, x: Value) -> Value:
    return x


@translates("view", "reshape", "_unsafe_view")
def reshape(op: GraphBuilder, x: Value, shape: Any) -> Value | None:
    if not isinstance(shape, list | tuple):  # This is `x.view(dtype)`, which reinterprets the bits.
        return None
    return op.reshape(x, shape)


@translates("flatten")
def flatten(op: GraphBuilder, x: Value, first_dim: int, last_dim: int) -> Value:
    dims = x.dims or (1,)
    start = first_dim % len(dims)
    end = last_dim % len(dims) + 1
    return op.reshape(x, [*dims[:start], sym.product(dims[start:end]), *dims[end:]])


@translates("unflatten")
def unflatten(op: GraphBuilder, x: Value, dim: int, sizes: Sequence[Sym]) -> Value:
    dim %= x.rank
    resolved_sizes = shape_arithmetic.resolve_reshape(op.require, (x.dims[dim],), sizes)
    return op.reshape(x, [*x.dims[:dim], *resolved_sizes, *x.dims[dim + 1 :]])


@translates("unsqueeze")
def unsqueeze(op: GraphBuilder, x: Value, dim: int) -> Value:
    return op.Unsqueeze(x, [dim % (x.rank + 1)])


@decomposition("squeeze", view=True)
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """This is a decomposition so that, for a dynamic axis, the test `size == 1` is traced as a branch."""
    requested = range(x.dim()) if dim is None else as_list(dim)
    axes = [axis % max(x.dim(), 1) for axis in requested]
    return x.view([size for axis, size in enumerate(x.shape) if not (axis in axes and size == 1)])


@decomposition("view_as", "reshape_as", view=True)
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@decomposition("_shape_as_tensor")
def shape_as_tensor(x: Tensor) -> Tensor:
    """Code that was written for the TorchScript exporter calls this and the next, through `torch.onnx.operators`."""
    return torch.tensor(list(x.shape), dtype=torch.int64)


@decomposition("_reshape_from_tensor", view=True)
def reshape_from_tensor(x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape(shape.tolist())


@decomposition("ravel", view=True)
def ravel(x: Tensor) -> Tensor:
    return x.reshape(-1)


@inverts("alias", "detach", "lift_fresh", "contiguous")
@inverts("view", "reshape", "_unsafe_view", "flatten", "unflatten", "unsqueeze")
def reshape_back(op: GraphBuilder, old: Value, new: Value, *_: Any) -> Value:
    """Inverts every view that keeps all the elements in their order."""
    return op.reshape(new, old.dims)


@translates("permute")
def permute(op: GraphBuilder, x: Value, order: Sequence[int]) -> Value:
    if x.rank <= 1:
        return x
    return op.Transpose(x, perm=[axis % x.rank for axis in order])


@inverts("permute")
def permute_back(op: GraphBuilder, old: Value, new: Value, order: Sequence[int]) -> Value:
    inverse_order = sorted(range(new.rank), key=lambda axis: order[axis] % new.rank)
    return permute(op, new, inverse_order)


def swapped_axes(rank: int, first: int, second: int) -> list[int]:
    """Returns the permutation that swaps two axes."""
    order = list(range(rank))
    if rank:
        order[first] = second % rank
        order[second] = first % rank
    return order


@translates("transpose", "swapaxes", "swapdims")
def transpose(op: GraphBuilder, x: Value, first: int, second: int) -> Value:
    return permute(op, x, swapped_axes(x.rank, first, second))


@inverts("transpose", "swapaxes", "swapdims")
def transpose_back(op: GraphBuilder, old: Value, new: Value, first: int, second: int) -> Value:
    return transpose(op, new, first, second)


@decomposition("t", "numpy_T", view=True)
def reverse_axes(x: Tensor) -> Tensor:
    return x.permute(list(reversed(range(x.dim()))))


@decomposition("mT", view=True)
def matrix_transpose(x: Tensor) -> Tensor:
    return x.transpose(-2, -1)


@decomposition("movedim", "moveaxis", view=True)
def movedim(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    rank = x.dim()
    if rank == 0:
        return x.view([])
    sources = [axis % rank for axis in as_list(source)]
    destinations = [axis % rank for axis in as_list(destination)]
    source_of = dict(zip(destinations, sources))
    unmoved = (axis for axis in range(rank) if axis not in sources)
    return x.permute([source_of[axis] if axis in source_of else next(unmoved) for axis in range(rank)])


@translates("expand", "broadcast_to")
def expand(op: GraphBuilder, x: Value, size: Sequence[Sym], **_: Any) -> Value:
    dims = list(size)
    for axis in range(-len(dims), 0):
        if dims[axis] == -1:
            dims[axis] = x.dims[axis]
    return op.expand(x, dims)


@decomposition("expand_as", view=True)
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


@translates("broadcast_tensors")
def broadcast_tensors(op: GraphBuilder, tensors: Sequence[Value]) -> list[Value]:
    dims = shape_arithmetic.broadcast(op.require, *(x.dims for x in tensors))
    return [op.expand(x, dims) for x in tensors]


@translates("unfold")
def unfold(op: GraphBuilder, x: Value, dim: int, size: Sym, step: Sym) -> Value | None:
    """Gathers with a [windows, size] matrix of indices, and moves the axis within each window to the end."""
    if x.rank == 0:
        return None
    dim %= x.rank
    op.require(sym.le(size, x.dims[dim]))
    window_count = sym.add(sym.floordiv(sym.sub(x.dims[dim], size), step), 1)
    starts = op.Mul(op.arange(window_count), step)
    windows = op.Gather(x, op.Add(op.Unsqueeze(starts, [1]), op.arange(size)), axis=dim)
    return permute(op, windows, [*range(dim + 1), *range(dim + 2, x.rank + 1), dim + 1])


@translates("diagonal")
def diagonal(op: GraphBuilder, x: Value, offset: int, row_axis: int, column_axis: int) -> Value:
    """Flattens each matrix, in which the elements of a diagonal are then `columns + 1` apart."""
    row_axis %= x.rank
    column_axis %= x.rank
    batch_axes = [axis for axis in range(x.rank) if axis not in (row_axis, column_axis)]
    rows = x.dims[row_axis]
    columns = x.dims[column_axis]
    length = sym.maximum(sym.minimum(sym.add(rows, min(offset, 0)), sym.sub(columns, max(offset, 0))), 0)
    matrices = permute(op, x, [*batch_axes, row_axis, column_axis])
    flat = op.reshape(matrices, [*(x.dims[axis] for axis in batch_axes), sym.mul(rows, columns)])
    start = offset if offset >= 0 else sym.mul(-offset, columns)
    indices = op.Add(op.Mul(op.arange(length), sym.add(columns, 1)), start)
    return op.Gather(flat, indices, axis=len(batch_axes))


@decomposition("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, row_axis: int, column_axis: int) -> Tensor:
    result = x.clone()
    result.diagonal(offset, row_axis, column_axis).copy_(source)
    return result
