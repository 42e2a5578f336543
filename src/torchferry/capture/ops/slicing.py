"""Slices and splits, and writes to them.

An ONNX value cannot be changed, so a write such as `x[2:5] = y` builds a new x. `slice_back` has three ways to do that:

    x[2:5] = y      Concat(x[:2], y, x[5:])
    x[2:5] = 0.0    Where(2 <= arange(n) < 5, 0.0, x), if the size n is dynamic
    x[2::2] = y     a Gather from Concat(x, y)

Every split is decomposed into slices, so that its pieces can be written to in the same way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir import shape_arithmetic
from torchferry.capture.ir.builder import INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, inverts, translates
from torchferry.capture.ops.views import unsqueeze
from torchferry.capture.symbolic.sym_node import compute, expression
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, is_data_dependent

aten = torch.ops.aten


@translates("slice")
def slice_(op: GraphBuilder, x: Value, dim: int, start: Sym, end: Sym, step: Sym) -> Value:
    onnx_start = 0 if start is None else start
    onnx_end = shape_arithmetic.END if end is None else end
    result = op.slice(x, dim, onnx_start, onnx_end, step)
    if step == 1 and start is not None and end is not None and _window_stays_inside(op, start, end, x.dims[dim]):
        dims = list(x.dims)
        dims[dim] = sym.sub(end, start)
        return op.with_dims(result, dims)
    return result


def _window_stays_inside(op: GraphBuilder, start: Sym, end: Sym, size: Sym) -> bool:
    """Tells whether a window of fixed width that moves with a loop's index is never cut short by an edge.

    That holds for `x[i : i + 3]` in `for i in range(len(x) - 2)`, so this slice has the static size 3.
    """
    for loop_index, (loop_start, loop_stop) in op.loop_ranges.items():
        offset = sym.sub(start, loop_index)
        width = sym.sub(end, start)
        if type(offset) is int and type(width) is int and width >= 0:
            room_before_first = sym.add(loop_start, offset)
            room_after_last = sym.sub(size, sym.add(loop_stop, offset + width - 1))
            return all(type(room) is int and room >= 0 for room in (room_before_first, room_after_last))
    return False


@inverts("slice")
def slice_back(op: GraphBuilder, old: Value, new: Value, dim: int, start: Sym, end: Sym, step: Sym) -> Value:
    dim %= old.rank
    size = old.dims[dim]
    first = shape_arithmetic.clamp_slice_bound(0 if start is None else start, size)
    if step != 1:
        return _write_strided(op, old, new, dim, first, step)
    if isinstance(size, Expr) and old.dtype.is_floating_point():
        old_slice = slice_(op, old, dim, start, end, step)
        filled = _fill_box(op, old, new, old_slice, dim, first, end)
        if filled is not None:
            return filled
    before = op.slice(old, dim, 0, first)
    after = op.slice(old, dim, sym.add(first, new.dims[dim]), size)
    return op.Concat(before, new, after, axis=dim)


def _fill_box(
    op: GraphBuilder, old: Value, new: Value, old_slice: Value, dim: int, first: Sym, end: Sym
) -> Value | None:
    """Writes one number to a box, as in `mask[a:b, c:d] = 1.0`, with a single Where. Returns None for any other write.

    Unlike a Concat, this cuts no pieces, and several boxes share their comparisons. The write arrives one axis at a
    time, from the innermost slice outwards. So `new` is either the number, or the Where that was made for the axes so
    far, to whose condition this axis is added.
    """
    size = old.dims[dim]
    end = size if end is None else shape_arithmetic.clamp_slice_bound(end, size)
    while new.node.op == "Identity":
        new = new.first_input
    inner_conditions = []
    if _is_fill_along_other_axes(new, old_slice, dim):
        inner_conditions.append(new.first_input)
        if_true = new.node.inputs[1]
        assert if_true is not None
        new = if_true
    number = new.first_input if new.node.op == "Expand" else new
    if number.const_value is None or number.const_value.size != 1:
        return None

    shape: list[Sym] = [1] * old.rank
    shape[dim] = size
    positions = op.reshape(op.arange(size), shape)
    is_before_end = op.Less(positions, [end])
    conditions = []
    if end != size:
        conditions.append(is_before_end)
    if first != 0:
        conditions.append(op.GreaterOrEqual(positions, [first]))
    if not conditions:
        return None
    in_box = functools.reduce(op.And, conditions + inner_conditions)
    return op.Where(in_box, op.reshape(number, []), old)


def _is_fill_along_other_axes(new: Value, old_slice: Value, dim: int) -> bool:
    """Tells whether `new` is `Where(condition, ..., old_slice)`, with a condition of size 1 along `dim`."""
    if new.node.op != "Where" or new.node.inputs[2] is not old_slice:
        return False
    condition = new.first_input
    axes_from_end = old_slice.rank - dim
    return condition.rank >= axes_from_end and condition.dims[-axes_from_end] == 1


def _write_strided(op: GraphBuilder, old: Value, new: Value, dim: int, first: Sym, step: Sym) -> Value:
    """Puts the new elements behind the old ones, and gathers each position from the one or the other."""
    size = old.dims[dim]
    positions = op.arange(size)
    offsets = op.Sub(positions, first)
    new_indices = op.Div(offsets, step)
    is_on_stride = op.Equal(op.Mul(new_indices, step), offsets)
    is_in_range = op.And(op.Greater(offsets, -1), op.Less(new_indices, new.dims[dim]))
    is_written = op.And(is_on_stride, is_in_range)
    old_then_new = op.Concat(old, new, axis=dim)
    return op.Gather(old_then_new, op.Where(is_written, op.Add(new_indices, size), positions), axis=dim)


@translates("slice_scatter")
def slice_scatter(op: GraphBuilder, x: Value, source: Value, dim: int, start: Sym, end: Sym, step: Sym) -> Value:
    return slice_back(op, x, op.cast(source), dim, start, end, step)


@translates("select")
def select(op: GraphBuilder, x: Value, dim: int, index: Sym) -> Value:
    dim %= x.rank
    if x.node.op == "Concat" and x.node.attrs["axis"] == dim and type(index) is int:
        # If the builder can take this slice from one input of the Concat, the other inputs need not be computed.
        end = shape_arithmetic.END if index == -1 else index + 1
        piece = op.slice(x, dim, index, end)
        was_simplified = piece.node.op != "Slice" or piece.first_input is not x
        if was_simplified:
            return op.Squeeze(piece, [dim])
    return op.Gather(x, op.literal(index, INT64), axis=dim)


@inverts("select")
def select_back(op: GraphBuilder, old: Value, new: Value, dim: int, index: Sym) -> Value:
    return slice_back(op, old, unsqueeze(op, new, dim % old.rank), dim, index, None, 1)


@translates("select_scatter")
def select_scatter(op: GraphBuilder, x: Value, source: Value, dim: int, index: Sym) -> Value:
    return select_back(op, x, op.cast(source), dim, index)


@decomposition("narrow", view=True)
def narrow(x: Tensor, dim: int, start: Any, length: int) -> Tensor:
    if isinstance(start, Tensor):
        start = start.item()
    if is_data_dependent(expression(start)) or is_data_dependent(expression(length)):
        # A negative start is wrapped without a branch on the data. The runtime finds what is out of range.
        one_if_negative = compute("sym_min", compute("sym_max", -start, 0), 1)
        start = one_if_negative * x.shape[dim] + start
        return aten.slice(x, dim, start, start + length)
    if start < 0:
        start = start + x.shape[dim]
    if length < 0 or start + length > x.shape[dim]:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds the size ({x.shape[dim]}).")
    return aten.slice(x, dim, start, start + length)


@decomposition("split_with_sizes", "unsafe_split_with_sizes", view=True)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    can_check = not is_data_dependent(expression(sum(sizes) - x.shape[dim]))
    if can_check and sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"The split sizes {sizes} must sum to {x.shape[dim]}.")
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes))]


@decomposition("split", "unsafe_split", view=True)
def split(x: Tensor, size: Any, dim: int) -> list[Tensor]:
    """The number of pieces is specialized, as it is the length of a Python list. Their sizes stay symbolic."""
    if isinstance(size, list | tuple):
        return split_with_sizes(x, size, dim)
    count = 1
    if size:
        count = max(int((x.shape[dim] + size - 1) // size), 1)
    return [aten.slice(x, dim, index * size, (index + 1) * size) for index in range(count)]


@decomposition("tensor_split", view=True)
def tensor_split(x: Tensor, sections: Any, dim: int) -> list[Tensor]:
    """`sections` is the number of pieces, of which the first ones may be longer by one, or the indices to cut at."""
    if isinstance(sections, Tensor):
        sections = sections.tolist()
    if isinstance(sections, int):
        size = x.shape[dim] // sections
        longer_pieces = x.shape[dim] % sections
        cuts = [index * size + compute("sym_min", index, longer_pieces) for index in range(1, sections)]
    else:
        cuts = sections
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise([None, *cuts, None])]


@decomposition("chunk", "unsafe_chunk", view=True)
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    size = (x.shape[dim] + chunks - 1) // chunks
    if size:
        return split(x, size, dim)
    return [aten.slice(x, dim, 0, 0) for _ in range(chunks)]


@decomposition("unbind", view=True)
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]
