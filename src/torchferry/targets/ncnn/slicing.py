"""Rules that shorten or lengthen an axis: Slice, Split and Pad.

Crop cuts a range with no step, so a step is a reshape. Every third of [0, 1, 2, 3, 4, 5] is the first column of

    [[0, 1, 2],
     [3, 4, 5]]

Padding takes only fixed amounts and a finite value. Any other border is a block that is concatenated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn import batch, movement, tensors
from torchferry.targets.ncnn.movement import as_tensor, known
from torchferry.targets.ncnn.network import Network, is_fixed, rules
from torchferry.targets.ncnn.tensors import Operand, Tensor

#: An index this large stands for the end of the axis. ncnn's sizes are int32.
_ENDLESS = 2**31 - 1
_PADDING_TYPES = {"constant": 0, "edge": 1, "reflect": 2}


@rules("Slice")
def slice_(
    net: Network, x: Operand, starts: Operand, ends: Operand, axes: Operand | None = None, steps: Operand | None = None
) -> Operand:
    x = as_tensor(net, x)
    bounds = list(zip(known(starts, "starts"), known(ends, "ends")))
    all_axes = range(len(bounds)) if axes is None else known(axes, "axes")
    all_steps = [1] * len(bounds) if steps is None else known(steps, "steps")
    movement.require_fixed(all_steps, "its step")
    for axis, (start, end), step in zip(all_axes, bounds, all_steps):
        axis %= x.ndim
        size = batch.full_shape(net, x)[axis]
        start, count = _start_and_count(size, start, end, step)
        if (start, count, step) == (0, size, 1):
            continue
        batch.require_apart(x, [axis])
        if not isinstance(count, Expr) and count <= 0:
            return _empty(net, x, axis)
        if step < 0:
            x = _flip(net, x, axis)
        x = take_strided(net, x, axis, start, count, abs(step))
    return x


def _start_and_count(size: Sym, start: Sym, end: Sym, step: int) -> tuple[Sym, Sym]:
    """With a negative step, the start is counted in the flipped axis."""
    start = from_front(start, size)
    end = from_front(end, size)
    if step < 0:
        start = sym.sub(sym.sub(size, 1), start)
        end = sym.sub(sym.sub(size, 1), end)
    start = sym.maximum(start, 0)
    return start, sym.ceildiv(sym.sub(sym.minimum(end, size), start), abs(step))


def from_front(index: Sym, size: Sym) -> Sym:
    if not isinstance(index, Expr) and abs(index) >= _ENDLESS:
        return size if index > 0 else -1
    return sym.where(sym.lt(index, 0), sym.add(index, size), index)


def _empty(net: Network, x: Tensor, axis: int) -> np.ndarray:
    """No blob is empty. Only a Concat takes such a tensor, and it looks at no other size."""
    sizes = [1 if isinstance(size, Expr) else size for size in batch.full_shape(net, x)]
    sizes[axis] = 0
    return np.zeros(sizes, np.float32)


def _flip(net: Network, x: Tensor, axis: int) -> Tensor:
    groups, index = tensors.isolate_axis(x, axis)
    blob = tensors.grouped(net, x, groups)
    return x.holding(net.add("Flip", [blob], blob.shape, axes=[index]))


def crop(net: Network, x: Tensor, axis: int, start: Sym, count: Sym) -> Tensor:
    if start == 0 and count == x.shape[axis]:
        return x
    groups, index = tensors.isolate_axis(x, axis)
    blob = tensors.grouped(net, x, groups)
    shape = x.with_size(axis, count)
    blob_shape = tensors.grouped_shape(shape, groups)
    end = sym.add(start, count)
    if is_fixed([start, end]):
        return x.holding(net.add("Crop", [blob], blob_shape, starts=[start], ends=[end], axes=[index]), shape)
    expressions = net.expressions_for(blob)
    texts = {"starts_expr": expressions.of([start]), "ends_expr": expressions.of([end]), "axes_expr": str(index)}
    return x.holding(net.add("Crop", expressions.blobs, blob_shape, **texts), shape)


def take_strided(net: Network, x: Tensor, axis: int, start: Sym, count: Sym, step: int) -> Tensor:
    """Takes `count` positions along an axis, with a positive step."""
    if step == 1 or count == 1:
        return crop(net, x, axis, start, count)
    shape = x.with_size(axis, count)
    length = sym.mul(count, step)
    column = 0 if isinstance(start, Expr) else min(start, step - 1)
    first_row = sym.sub(start, column)
    if sym.le(sym.add(first_row, length), x.shape[axis]) is not True:
        x = _pad_fixed(net, x, axis, 0, step - 1 - column, "constant", 0.0)
    rows = crop(net, x, axis, first_row, length)
    table = Tensor(rows.blob, (*shape[: axis + 1], step, *shape[axis + 1 :]))
    return x.holding(crop(net, table, axis + 1, column, 1).blob, shape)


@rules("Split")
def split(
    net: Network, x: Operand, split: Operand | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> Sequence[Operand]:
    axis %= x.ndim
    sizes = _equal_parts(x.shape[axis], len(net.node.outputs)) if split is None else known(split, "split")
    starts = [sym.total(*sizes[:index]) for index in range(len(sizes))]
    if isinstance(x, np.ndarray) and is_fixed(sizes):
        return np.split(x, starts[1:], axis)
    x = as_tensor(net, x)
    batch.require_apart(x, [axis])
    if not is_fixed(sizes) or 0 in sizes:
        return [crop(net, x, axis, start, size) if size else _empty(net, x, axis) for start, size in zip(starts, sizes)]
    groups, index = tensors.isolate_axis(x, axis)
    shapes = [x.with_size(axis, size) for size in sizes]
    blob_shapes = [tensors.grouped_shape(shape, groups) for shape in shapes]
    blobs = net.add_with_results("Slice", [tensors.grouped(net, x, groups)], blob_shapes, slices=sizes, axis=index)
    return [x.holding(blob, shape) for blob, shape in zip(blobs, shapes)]


def _equal_parts(size: Sym, count: int) -> list[Sym]:
    """The last may be smaller."""
    part = sym.ceildiv(size, count)
    return [part] * (count - 1) + [sym.sub(size, sym.mul(part, count - 1))]


@rules("Pad")
def pad(
    net: Network,
    x: Operand,
    pads: Operand,
    value: Operand | None = None,
    axes: Operand | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    x = as_tensor(net, x)
    fill = 0.0 if value is None or 0 in value.shape else float(np.ravel(known(value, "value"))[0])
    amounts = known(pads, "pads")
    padded_axes = range(x.ndim) if axes is None else [axis % x.ndim for axis in known(axes, "axes")]
    paddings = dict(zip(padded_axes, zip(amounts, amounts[len(padded_axes) :])))
    paddings = {axis: padding for axis, padding in paddings.items() if padding != (0, 0)}
    batch.require_apart(x, paddings)
    is_plain = is_fixed(amounts) and min(amounts) >= 0 and math.isfinite(fill)
    if is_plain and x.ndim > 2 and min(paddings, default=0) >= x.ndim - 2:
        return pad_image(net, x, paddings.get(x.ndim - 2, (0, 0)), paddings.get(x.ndim - 1, (0, 0)), mode, fill)
    for axis, (before, after) in paddings.items():
        x = _pad_axis(net, x, axis, before, after, mode, fill)
    return x


def pad_image(net: Network, x: Tensor, rows: Sequence[int], columns: Sequence[int], mode: str, fill: float) -> Tensor:
    """Pads the last two axes, by the amounts before and after each."""
    *leading, height, width = x.shape
    channels = sym.product(leading)
    sizes = (sym.add(height, sum(rows)), sym.add(width, sum(columns)))
    image = tensors.view(net, x.blob, (channels, height, width))
    amounts = dict(zip(["top", "bottom", "left", "right"], [*rows, *columns]))
    blob = net.add("Padding", [image], (channels, *sizes), type=_PADDING_TYPES[mode], value=fill, **amounts)
    return x.holding(blob, (*leading, *sizes))


def _pad_fixed(net: Network, x: Tensor, axis: int, before: int, after: int, mode: str, fill: float) -> Tensor:
    if before == after == 0:
        return x
    if axis == x.ndim - 1 and x.ndim > 1:
        return pad_image(net, x, (0, 0), (before, after), mode, fill)
    image = Tensor(x.blob, tensors.around_axis(x.shape, axis))
    padded = pad_image(net, image, (before, after), (0, 0), mode, fill)
    return x.holding(padded.blob, x.with_size(axis, padded.shape[1]))


def _pad_axis(net: Network, x: Tensor, axis: int, before: Sym, after: Sym, mode: str, fill: float) -> Tensor:
    """Pads by at least the amounts, which may be negative, and crops what is too much."""
    size = sym.total(x.shape[axis], before, after)
    added_before = sym.maximum(before, 0)
    added_after = sym.maximum(after, 0)
    if is_fixed([before, after]) and math.isfinite(fill):
        padded = _pad_fixed(net, x, axis, added_before, added_after, mode, fill)
    else:
        added_before = sym.maximum(before, 1)  # No blob is empty.
        added_after = sym.maximum(after, 1)
        first = _border(net, x, axis, 0, added_before, mode, fill)
        last = _border(net, x, axis, sym.sub(x.shape[axis], 1), added_after, mode, fill)
        padded = movement.join(net, [first, x, last], axis)
    return x.holding(crop(net, padded, axis, sym.sub(added_before, before), size).blob, x.with_size(axis, size))


def _border(net: Network, x: Tensor, axis: int, edge: Sym, size: Sym, mode: str, fill: float) -> Tensor:
    shape = x.with_size(axis, size)
    if mode == "edge":
        return movement.broadcast_to(net, crop(net, x, axis, edge, 1), shape)
    return movement.broadcast_to(net, tensors.from_constant(net, np.full([1] * x.ndim, fill)), shape)
