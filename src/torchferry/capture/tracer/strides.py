"""Gives a tensor's strides and storage offset as expressions, and records `as_strided` with them.

A graph has no memory layout, but a model may ask for it: to test for channels-last, or to cut a signal into frames.
The layout of a tensor that owns its memory is dense, in some order of its axes. That of a view follows from its
parent's:

    x                     sizes [n, w]         strides [w, 1]      offset 0
    row = x[1, 4:]        sizes [w - 4]        strides [1]         offset w + 4
    row.as_strided((k, 3), (2, 1))             is x.flatten()[w + 4 + 2 * arange(k)[:, None] + arange(3)]

The order in which an operator lays out its result follows from the layouts of its arguments, and from which of their
sizes are 1. So before that order is read from the real tensor, the tests `size == 1` that led to it become guards.

The layout also decides whether `reshape` and `contiguous` return a view or a copy. With `x` of sizes [n, w],
`x[:, ::2].reshape(-1)` is a view if n is 1, if w is at most 2, or if w is even, and is otherwise a copy.

Every layout is compared with the real tensor's. Where it differs, or a view is of an unknown kind, there is none, and
the caller specializes the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.ir import shape_arithmetic
from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import INPUT, Dims, Value, topological_order
from torchferry.capture.ops import views
from torchferry.capture.symbolic.sym_node import expression
from torchferry.capture.tracer.operator_call import OperatorCall
from torchferry.capture.tracer.translation import Translator
from torchferry.capture.tracer.view_tree import MayAlias, TensorState, View
from torchferry.compat.torch_private import tree_map
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, is_data_dependent


class Layout(NamedTuple):
    """Where a tensor's elements lie in its memory. Strides and the offset count elements."""

    dims: Dims
    strides: Sequence[Sym]
    offset: Sym


def layout_of(translator: Translator, tensor: Tensor) -> Layout | None:
    """Returns the tensor's layout at all sizes that pass the guards, which it may add to. None if that is not known."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    translator.aliases.guard_on_sharing(tensor)
    layout = _layout(translator, translator.aliases.state_of(tensor))
    if layout is None or not _has_real_strides_and_offset(translator, layout, tensor):
        return None
    return layout


def record_as_strided(translator: Translator, call: OperatorCall) -> Any:
    """Records the view as a Gather from the memory of its root. Returns NotImplemented if a layout is not known."""
    source, dims, strides, offset = tree_map(expression, call.with_defaults().args)
    root = translator.aliases.state_of(source).root
    source_layout = layout_of(translator, source)
    if source_layout is None or root.tensor is None or not _fills_its_memory(root.tensor):
        return NotImplemented
    layout = Layout(tuple(dims), strides, source_layout.offset if offset is None else offset)
    order = _memory_order(root.tensor)
    op = translator.builder
    _require_inside(op, layout, sym.product(_dims(translator, root)))
    result = call.run()

    def read(root_value: Value) -> Value:
        memory = op.reshape(views.permute(op, root_value, order), [-1])
        return op.Gather(memory, _positions(op, layout))

    with_offset = OperatorCall(call.operator, call.name, [None, layout.dims, layout.strides, layout.offset], {})
    value = translator.fit_to_real(read(translator.aliases.value_of(root.tensor)), result)
    translator.aliases.bind(result, value, View(root, read, None, call=with_offset))
    return result


def guard_on_view_or_copy(translator: Translator, may_alias: MayAlias) -> None:
    """Adds the guards under which a `reshape` or a `contiguous` gives a view or a copy, as it does in this trace."""
    source = may_alias.source
    layout = _layout(translator, source)
    if layout is None or not _has_real_strides(translator, layout, source.real_layout):
        for state in source.lineage():
            for size in _dims(translator, state):
                translator.guards.specialize_always(size, translator.guards.hints(size))
        return
    if may_alias.memory_format is None:
        _viewed_as(translator, layout, _dims(translator, may_alias.result))
        return
    order = list(range(len(layout.dims)))
    if may_alias.memory_format != torch.contiguous_format:
        order.append(order.pop(1))
    runs = _even_runs(translator, _permute(layout, tuple(layout.dims[axis] for axis in order), order))
    if len(runs) == 1:
        _holds(translator, sym.eq(runs[0].stride, 1))


class _Run(NamedTuple):
    """Neighbouring axes whose elements are evenly spaced in memory, so that they can be viewed in any shape."""

    count: Sym
    stride: Sym


def _even_runs(translator: Translator, layout: Layout) -> list[_Run]:
    """Merges the axes into as few runs as possible, the outermost first. An axis of size 1 belongs to none."""
    runs: list[_Run] = []
    for size, stride in zip(layout.dims, layout.strides):
        if _holds(translator, sym.eq(size, 1)):
            continue
        if runs and _holds(translator, sym.eq(runs[-1].stride, sym.mul(size, stride))):
            runs[-1] = _Run(sym.mul(runs[-1].count, size), stride)
        else:
            runs.append(_Run(size, stride))
    return runs


def _viewed_as(translator: Translator, layout: Layout, dims: Dims) -> Layout | None:
    """The layout of a view with these sizes. There is none if a new axis would reach across two runs."""
    runs = _even_runs(translator, layout) or [_Run(1, 1)]
    run = runs.pop()
    covered: Sym = 1
    strides: list[Sym] = []
    for size in reversed(dims):
        strides.insert(0, sym.mul(covered, run.stride))
        covered = sym.mul(covered, size)
        if runs and _holds(translator, sym.eq(covered, run.count)):
            run = runs.pop()
            covered = 1
    return None if runs else Layout(dims, strides, layout.offset)


def _holds(translator: Translator, condition: Sym) -> bool:
    """Evaluates a condition for this trace, and guards on it."""
    return translator.guards.branch_on(condition, bool(translator.guards.hints(condition)))


def _has_real_strides(translator: Translator, layout: Layout, tensor: Tensor | None) -> bool:
    """The stride of an axis of size 1 leads nowhere, so it may differ."""
    if tensor is None:
        return False
    hints = translator.guards.hints
    axes = zip(tensor.shape, tensor.stride(), layout.strides)
    return all(size == 1 or hints(stride) == real_stride for size, real_stride, stride in axes)


def _positions(op: GraphBuilder, layout: Layout) -> Value:
    """Returns the place of each element in memory."""
    positions = op.literal(layout.offset)
    for axis, (size, stride) in enumerate(zip(layout.dims, layout.strides)):
        steps = op.Mul(op.arange(size), stride)
        positions = op.Add(op.Unsqueeze(positions, [axis]), steps)
    return positions


def _require_inside(op: GraphBuilder, layout: Layout, capacity: Sym) -> None:
    """Notes what torch requires of a view: no negative size, and its last element, if it has one, inside the memory."""
    op.require(sym.all_of(*(sym.ge(size, 0) for size in layout.dims)))
    spans = [sym.mul(sym.sub(size, 1), stride) for size, stride in zip(layout.dims, layout.strides)]
    is_empty = sym.any_of(*(sym.eq(size, 0) for size in layout.dims))
    op.require(sym.any_of(is_empty, sym.lt(sym.total(layout.offset, *spans), capacity)))


def _has_real_strides_and_offset(translator: Translator, layout: Layout, tensor: Tensor) -> bool:
    hints = translator.guards.hints
    try:
        return [hints(size) for size in (*layout.strides, layout.offset)] == [*tensor.stride(), tensor.storage_offset()]
    except KeyError:  # An unbacked size has no hint if it exists only inside a translation.
        return False


def _dims(translator: Translator, state: TensorState) -> Dims:
    if state.tensor is not None:
        return translator.aliases.dims(state.tensor)
    return translator.aliases.read(state).dims


def _layout(translator: Translator, state: TensorState) -> Layout | None:
    if state.view is None:
        return _root_layout(translator, state)
    parent = _layout(translator, state.view.parent)
    call = state.view.call
    if state.view.is_identity:
        return parent
    if parent is None or call is None or call.name not in _VIEW_LAYOUTS:
        return None
    dims = _dims(translator, state)
    arguments = tree_map(expression, list(call.with_defaults().args[1:]))
    rule = _VIEW_LAYOUTS[call.name]
    layout = rule(parent, dims, *arguments)
    if layout is None and rule is _reshape:
        return _viewed_as(translator, parent, dims)
    return layout


# Tensors that own their memory.


def _root_layout(translator: Translator, root: TensorState) -> Layout | None:
    real = root.real_layout
    if real is None:
        return None
    value = root.first_value
    if value is None:
        return Layout(tuple(real.shape), real.stride(), real.storage_offset())

    dims = value.dims
    contiguous = _dense_layout(dims, range(len(dims)))
    if len(dims) <= 1 or (value.node.op == INPUT and _has_real_strides_and_offset(translator, contiguous, real)):
        return contiguous
    if any(map(is_data_dependent, dims)):
        return None
    earlier_values = [output for node in topological_order([value]) for output in node.outputs]
    for size in dict.fromkeys(size for earlier in earlier_values for size in earlier.dims):
        if isinstance(size, Expr) and not size.data_dependent:
            translator.guards.guard_on_condition(sym.eq(size, 1))
    return _dense_layout(dims, _memory_order(real))


def _memory_order(tensor: Tensor) -> list[int]:
    """Returns the axes, the outermost first. Of two with the same stride, one of size 1 is the inner."""
    return sorted(range(tensor.dim()), key=lambda axis: (-tensor.stride(axis), -tensor.shape[axis]))


def _fills_its_memory(tensor: Tensor) -> bool:
    is_dense = tensor.permute(_memory_order(tensor)).is_contiguous()
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()


def _dense_layout(dims: Dims, order: Sequence[int]) -> Layout:
    strides: list[Sym] = [1] * len(dims)
    for position, axis in enumerate(order):
        strides[axis] = sym.product(sym.maximum(dims[inner], 1) for inner in order[position + 1 :])
    return Layout(dims, strides, 0)


# Views. Each function gets the parent's layout, the view's sizes, and the further arguments of the operator.


def _same(parent: Layout, dims: Dims, *_: Any) -> Layout:
    return parent


def _select(parent: Layout, dims: Dims, dim: int, index: Sym) -> Layout:
    strides = list(parent.strides)
    stride = strides.pop(dim)
    position = sym.where(sym.lt(index, 0), sym.add(index, parent.dims[dim]), index)
    return Layout(dims, strides, sym.add(parent.offset, sym.mul(position, stride)))


def _slice(parent: Layout, dims: Dims, dim: int, start: Sym | None, _end: Any, step: Sym) -> Layout:
    first = shape_arithmetic.clamp_slice_bound(0 if start is None else start, parent.dims[dim])
    strides = list(parent.strides)
    strides[dim] = sym.mul(strides[dim], step)
    return Layout(dims, strides, sym.add(parent.offset, sym.mul(first, parent.strides[dim])))


def _permute(parent: Layout, dims: Dims, order: Sequence[int]) -> Layout:
    return Layout(dims, [parent.strides[axis] for axis in order], parent.offset)


def _transpose(parent: Layout, dims: Dims, first: int, second: int) -> Layout:
    return _permute(parent, dims, views.swapped_axes(len(dims), first, second))


def _unsqueeze(parent: Layout, dims: Dims, dim: int) -> Layout:
    dim %= len(dims)
    strides = list(parent.strides)
    is_last = dim == len(strides)
    strides.insert(dim, 1 if is_last else sym.mul(parent.dims[dim], strides[dim]))
    return Layout(dims, strides, parent.offset)


def _unfold(parent: Layout, dims: Dims, dim: int, _size: Sym, step: Sym) -> Layout | None:
    if not parent.dims:
        return None
    strides = list(parent.strides)
    strides[dim] = sym.mul(strides[dim], step)
    return Layout(dims, [*strides, parent.strides[dim]], parent.offset)


def _expand(parent: Layout, dims: Dims, *_: Any) -> Layout:
    new_axes = len(dims) - len(parent.dims)
    old_axes = zip(dims[new_axes:], parent.dims, parent.strides)
    strides = [sym.where(sym.eq(size, old_size), stride, 0) for size, old_size, stride in old_axes]
    return Layout(dims, [0] * new_axes + strides, parent.offset)


def _diagonal(parent: Layout, dims: Dims, shift: Sym, first: int, second: int) -> Layout:
    first %= len(parent.dims)
    second %= len(parent.dims)
    others = [stride for axis, stride in enumerate(parent.strides) if axis not in (first, second)]
    down = sym.mul(sym.maximum(sym.sub(0, shift), 0), parent.strides[first])
    across = sym.mul(sym.maximum(shift, 0), parent.strides[second])
    strides = [*others, sym.add(parent.strides[first], parent.strides[second])]
    return Layout(dims, strides, sym.total(parent.offset, down, across))


def _as_strided(_parent: Layout, dims: Dims, _sizes: Any, strides: Sequence[Sym], offset: Sym | None) -> Layout | None:
    return None if offset is None else Layout(dims, strides, offset)


def _reshape(parent: Layout, dims: Dims, *_: Any) -> Layout | None:
    """Handles a parent whose elements are evenly spaced, and the mere removal of axes of size 1."""
    long_axes = [axis for axis, size in enumerate(parent.dims) if size != 1]
    long_dims = tuple(parent.dims[axis] for axis in long_axes)
    long_strides = [parent.strides[axis] for axis in long_axes]
    if dims == long_dims:
        return Layout(dims, long_strides, parent.offset)
    spacing = long_strides[-1] if long_strides else 1
    if long_strides != _evenly_spaced(long_dims, spacing):
        return None
    return Layout(dims, _evenly_spaced(dims, spacing), parent.offset)


def _evenly_spaced(dims: Dims, spacing: Sym) -> list[Sym]:
    return [sym.mul(stride, spacing) for stride in _dense_layout(dims, range(len(dims))).strides]


_VIEW_LAYOUTS: dict[str, Callable[..., Layout | None]] = {
    **dict.fromkeys(["alias", "detach", "lift_fresh", "contiguous"], _same),
    **dict.fromkeys(["view", "reshape", "_unsafe_view", "flatten", "unflatten"], _reshape),
    **dict.fromkeys(["transpose", "swapaxes", "swapdims"], _transpose),
    "as_strided": _as_strided,
    **dict.fromkeys(["expand", "broadcast_to"], _expand),
    "diagonal": _diagonal,
    "permute": _permute,
    "select": _select,
    "slice": _slice,
    "unfold": _unfold,
    "unsqueeze": _unsqueeze,
}
