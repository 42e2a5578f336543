"""How a reshape follows a layout: axes that it merges must lie side by side, and the rest may lie anywhere."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value, elements, entries, shape_source
from torchferry.targets.tensorflow.layout import Layout, Perm, dims, names, weight

#: In the `meta` of a flattened image that was left as it lay: which of its features is at each place.
SHUFFLED = "shuffled"

#: Axes before a reshape, and those that they become.
Group = tuple[list[int], list[int]]


def without(perm: Perm, gone: Sequence[int]) -> Perm:
    return tuple(axis - sum(other < axis for other in gone) for axis in perm if axis not in gone)


def _is_nearly_fixed(tensor: Value) -> bool:
    return sum(not isinstance(size, int) or size == 0 for size in dims(tensor)) <= 1


def with_ones(layout: Layout, tensor: Value, places: Sequence[int]) -> Value:
    if not _is_nearly_fixed(tensor):
        return layout.op.Unsqueeze(tensor, sorted(places))
    sizes: list[Any] = layout.op.sizes(tensor)
    for place in sorted(places):
        sizes.insert(place, 1)
    return layout.reshaped(tensor, sizes)


def without_ones(layout: Layout, tensor: Value, places: Sequence[int]) -> Value:
    if not _is_nearly_fixed(tensor):
        return layout.op.Squeeze(tensor, sorted(places))
    return layout.reshaped(tensor, [size for axis, size in enumerate(layout.op.sizes(tensor)) if axis not in places])


def squeeze(layout: Layout, x: Value, axes: Value | None = None) -> None:
    tensor, perm = layout.held(x)
    if axes is None and x.shape is not None and not x.shape.is_static():
        layout.op.refuse("the axes that it drops are not known")
    ones = [axis for axis, size in enumerate(dims(x)) if size == 1]
    gone = [axis % len(perm) for axis in np.ravel(layout.op.fixed(axes, "axes")).tolist()] if axes else ones
    layout.hold(layout.result, without_ones(layout, tensor, list(map(perm.index, gone))), without(perm, gone))


def unsqueeze(layout: Layout, x: Value, axes: Value) -> None:
    tensor, perm = layout.held(x)
    listed = np.ravel(layout.op.fixed(axes, "axes")).tolist()
    rank = len(perm) + len(listed)
    new = [axis % rank for axis in listed]
    kept = [axis for axis in range(rank) if axis not in new]
    order = _with_new_axes([kept[axis] for axis in perm], rank)
    layout.hold(layout.result, with_ones(layout, tensor, list(map(order.index, new))), order)


def _with_new_axes(order: list[int], rank: int) -> Perm:
    """An axis of size 1 goes in front of the one that follows it, or else behind the one before."""
    placed = list(order)
    for axis in range(rank):
        if axis not in placed:
            later = [other for other in order if other > axis]
            placed.insert(placed.index(min(later)) if later else placed.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(placed)


def reshape(layout: Layout, x: Value, shape: Value, **_: Any) -> None:
    result, listed = layout.result, elements(layout.op, layout.need(shape))
    if listed is None or x.shape is None or result.shape is None:
        return layout.put(None, layout.need(x), layout.need(shape))
    sizes = [size if isinstance(size, int) else entry for size, entry in zip(dims(result), listed)]
    olds = [f"axis {axis}" if size is None else size for axis, size in enumerate(names(x))]
    news = [
        olds[found[1]] if size is None and (found := shape_source(entry)) and found[0] is x else size
        for size, entry in zip(names(result), entries(shape) or [])
    ]
    perm = layout.held(x)[1]
    groups = sorted(_groups(olds, news), key=lambda group: _place(group, x, perm))
    if _feeds_weights(result, olds, groups):
        merged, source = groups[-1][0], sorted(groups[-1][0], key=perm.index)
        features = np.arange(math.prod(dims(x)[axis] for axis in merged)).reshape([dims(x)[axis] for axis in merged])
        result.meta[SHUFFLED], groups[-1] = (
            features.transpose(list(map(merged.index, source))).ravel(),
            (source, groups[-1][1]),
        )
    order = _with_new_axes([axis for _, axes in groups for axis in axes], len(news))
    long = [axis for axes, _ in groups for axis in axes]
    tensor = layout.need(x, tuple(long.pop(0) if olds[axis] != 1 else axis for axis in perm))
    is_kept = [dims(result)[axis] for axis in order] == dims(tensor) and None not in news
    layout.hold(result, tensor if is_kept else layout.reshaped(tensor, [sizes[axis] for axis in order]), order)


def _place(group: Group, x: Value, perm: Perm) -> int:
    """Where its longest axis lies now."""
    return max(((weight([dims(x)[axis]]), perm.index(axis)) for axis in group[0]), default=(0, len(perm)))[1]


def _feeds_weights(result: Value, olds: Sequence[Any], groups: Sequence[Group]) -> bool:
    """Whether its last axis is all fixed, and goes only into linear layers, whose weights can move instead."""
    uses = [(node.op_type, index, constant_value(node.inputs[-1])) for node, index in result.uses()]
    return (
        bool(groups)
        and groups[-1][1] == [len(dims(result)) - 1]
        and all(isinstance(olds[axis], int) for axis in groups[-1][0])
        and not result.is_graph_output()
        and all(use[:2] == ("MatMul", 0) and use[2] is not None and use[2].ndim == 2 for use in uses)
    )


def _groups(olds: Sequence[Any], news: Sequence[Any]) -> list[Group]:
    """The finest split that the sizes prove, from both ends. Axes of size 1 are in no group."""
    left, right = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (olds, news))
    front = _leading(olds, left, news, right)
    left, right = (axes[sum(len(group[side]) for group in front) :] for side, axes in enumerate((left, right)))
    back = [(a[::-1], b[::-1]) for a, b in _leading(olds, left[::-1], news, right[::-1])][::-1]
    left, right = (
        axes[: len(axes) - sum(len(group[side]) for group in back)] for side, axes in enumerate((left, right))
    )
    return [*front, *[(left, right)] * bool(left or right), *back]


def _leading(olds: Sequence[Any], left: list[int], news: Sequence[Any], right: list[int]) -> list[Group]:
    groups: list[Group] = []
    taken = [1, 1]
    while taken[0] <= len(left) and taken[1] <= len(right):
        a, b = [olds[axis] for axis in left[: taken[0]]], [news[axis] for axis in right[: taken[1]]]
        is_fixed = all(isinstance(size, int) and size > 0 for size in (*a, *b))
        if a == b or (is_fixed and math.prod(a) == math.prod(b)):
            groups.append((left[: taken[0]], right[: taken[1]]))
            left, right, taken = left[taken[0] :], right[taken[1] :], [1, 1]
        elif is_fixed:
            taken[math.prod(a) > math.prod(b)] += 1
        else:
            break
    return groups
