"""Shape rules for the operators that reshape, slice, gather or repeat a tensor, or make one from sizes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.capture.ir.shape_arithmetic import (
    END,
    Require,
    broadcast,
    constant_axes,
    is_nonnegative,
    range_length,
    reduced_dims,
    resolve_reshape,
    slice_length,
    unify,
)
from torchferry.capture.ir.shape_inference.registry import Shape, infers_shape
from torchferry.capture.ir.values import Value
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym


@infers_shape("Reshape")
def _reshape(require: Require, x: Value, shape: Value, *, allowzero: int = 0) -> Shape:
    target = shape.as_list()
    if target is None:
        return [None] * shape.dims[0]
    if not allowzero:
        target = [x.dims[axis] if size == 0 else size for axis, size in enumerate(target)]
    return resolve_reshape(require, x.dims, target)


@infers_shape("Flatten")
def _flatten(require: Require, x: Value, *, axis: int = 1) -> Shape:
    return sym.product(x.dims[:axis]), sym.product(x.dims[axis:])


@infers_shape("Squeeze")
def _squeeze(require: Require, x: Value, axes: Value | None = None) -> Shape:
    removed = constant_axes(axes, x.rank)
    if removed is None:
        return None
    require(sym.all_of(*(sym.eq(x.dims[axis], 1) for axis in removed)))
    return reduced_dims(x.dims, removed, keepdims=0)


@infers_shape("Unsqueeze")
def _unsqueeze(require: Require, x: Value, axes: Value) -> Shape:
    rank = x.rank + sym.product(axes.dims)
    inserted = constant_axes(axes, rank)
    if inserted is None:
        return None
    old_sizes = iter(x.dims)
    return [1 if axis in inserted else next(old_sizes) for axis in range(rank)]


@infers_shape("Transpose")
def _transpose(require: Require, x: Value, *, perm: Sequence[int] | None = None) -> Shape:
    return x.dims[::-1] if perm is None else [x.dims[axis] for axis in perm]


@infers_shape("Concat")
def _concat(require: Require, *parts: Value, axis: int) -> Shape:
    result = []
    for index, sizes in enumerate(zip(*(part.dims for part in parts))):
        if index == axis % parts[0].rank:
            result.append(sym.total(*sizes))
        else:
            result.append(unify(require, *sizes))
    return result


@infers_shape("Slice")
def _slice(
    require: Require, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Shape:
    if axes is not None and axes.const_value is None:
        return [None] * x.rank
    count = starts.dims[0]
    unknown = [None] * count
    known_starts = starts.as_list() or unknown
    known_ends = ends.as_list() or unknown
    known_steps = [1] * count if steps is None else steps.as_list() or unknown
    sliced_axes = constant_axes(axes, x.rank) or range(count)
    result = list(x.dims)
    for axis, start, end, step in zip(sliced_axes, known_starts, known_ends, known_steps):
        is_reversal = (start, end, step) == (-1, -END, -1)
        if None not in (start, end, step) and is_nonnegative(step):
            result[axis] = slice_length(result[axis], start, end, step)
        elif not is_reversal:
            result[axis] = None
    return result


@infers_shape("Pad")
def _pad(
    require: Require, x: Value, pads: Value, value: Any = None, axes: Value | None = None, *, mode: str = "constant"
) -> Shape:
    amounts = pads.as_list()
    if amounts is None or axes is not None:
        return None
    for size, amount in zip(x.dims * 2, amounts):  # the amounts before each axis, and then those after
        if mode == "reflect" and amount != 0:
            require(sym.lt(amount, size))
    return [sym.total(size, amounts[axis], amounts[axis + x.rank]) for axis, size in enumerate(x.dims)]


@infers_shape("Expand")
def _expand(require: Require, x: Value, shape: Value) -> Shape:
    target = shape.as_list()
    if target is None:
        return None
    return broadcast(require, x.dims, target)


@infers_shape("Tile")
def _tile(require: Require, x: Value, repeats: Value) -> Shape:
    counts = repeats.as_list()
    if counts is None:
        return None
    return [sym.mul(size, count) for size, count in zip(x.dims, counts)]


@infers_shape("ConstantOfShape")
def _constant_of_shape(require: Require, shape: Value, **_: Any) -> Shape:
    return shape.as_list()


@infers_shape("Range")
def _range(require: Require, start: Value, limit: Value, delta: Value) -> Shape:
    if start.content is None or limit.content is None or delta.content is None:
        return [None]
    span = sym.sub(limit.content.item(), start.content.item())
    step = delta.content.item()
    if step == 1 and start.content.item() == 0 and start.dtype.is_integer():
        # The limit is the size of some result, or the end of a `torch.arange`. PyTorch rejects a negative one.
        return [span]
    return [range_length(span, step)]


def _highest_index(indices: Value) -> Sym | None:
    """The highest index, if the indices are a Range with step 1, constants, or a single size.

    A negative constant counts as the index that needs an equally long axis: -3 as 2.
    """
    while indices.node.op in ("Reshape", "Unsqueeze", "Expand", "Cast", "Tile"):
        indices = indices.first_input
    if indices.node.op == "Range":
        bounds = [x.content.item() for x in indices.node.inputs if x is not None and x.content is not None]
        if len(bounds) < 3:
            return None
        _, limit, delta = bounds
        return sym.sub(limit, 1) if delta == 1 else None
    if indices.const_value is not None and indices.const_value.size:
        return int(max(indices.const_value.max(), -1 - indices.const_value.min()))
    if indices.content is not None and indices.content.size == 1:
        return indices.content.item()
    return None


@infers_shape("Gather")
def _gather(require: Require, x: Value, indices: Value, *, axis: int = 0) -> Shape:
    axis %= x.rank
    highest = _highest_index(indices)
    if highest is not None:
        require(sym.lt(highest, x.dims[axis]))
    return *x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]


@infers_shape("GatherElements")
def _gather_elements(require: Require, x: Value, indices: Value, *, axis: int = 0) -> Shape:
    other_axes = [other for other in range(x.rank) if other != axis % x.rank]
    require(sym.all_of(*(sym.le(indices.dims[other], x.dims[other]) for other in other_axes)))
    return indices.dims


@infers_shape("GatherND")
def _gather_nd(require: Require, x: Value, indices: Value, *, batch_dims: int = 0) -> Shape:
    return *indices.dims[:-1], *x.dims[batch_dims + indices.dims[-1] :]
