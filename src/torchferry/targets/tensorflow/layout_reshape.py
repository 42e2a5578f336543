"""Layout rules for Reshape, Squeeze and Unsqueeze. `layout.py` explains the pass and its terms.

A Reshape depends on the order of the elements in memory, so the safe rule is to transpose its input back to the logical
order. But most reshapes merge or split only a few axes. Only those must lie side by side and in order, and the others
may lie anywhere. So the old and new axes are matched up in *groups* that have the same number of elements:

    logical     [N, 8, 3, 4] -> [N, 8, 12]      groups: N -> N, 8 -> 8, (3, 4) -> 12
    stored      [N, 3, 4, 8] -> [N, 12, 8]      the result is stored with (0, 2, 1), and no data moves

What stays true:

- Before the Reshape, the axes of each group are adjacent and in their logical order, apart from axes of size 1.
  `FEATURE_ORDER` is the one exception.
- Groups are split only where the sizes prove it. Axes that cannot be matched form one group, which at worst is the
  safe rule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry.graph.builder import Value, constant_value, elements, entries, shape_source
from torchferry.targets.tensorflow.layout import Layout, Perm, dims, estimated_elements, named_sizes

#: A key in the `meta` of a logical value. An NHWC image that is flattened only to go into linear layers is not
#: transposed first, so its features are out of order. This array has the logical index of the feature at each stored
#: position, and the rule for MatMul reorders the rows of the weights to match.
FEATURE_ORDER = "feature_order"


class AxisGroup(NamedTuple):
    """Logical axes of a Reshape's input, and the axes of its result that hold the same elements."""

    old: list[int]
    new: list[int]


def constant_axes(layout: Layout, axes: Value) -> list[int]:
    """Returns an `axes` input as a list. The node is refused if it is not a constant."""
    return list(np.ravel(layout.op.require_constant(axes, "axes")).tolist())


def perm_without(perm: Perm, removed: Sequence[int]) -> Perm:
    """Returns the permutation that is left when these logical axes are removed and the others renumbered."""
    return tuple(axis - sum(other < axis for other in removed) for axis in perm if axis not in removed)


def _perm_with_unit_axes(order: list[int], rank: int) -> Perm:
    """Completes a permutation with the missing axes, which have size 1 and so could go anywhere.

    Each goes in front of the next higher axis in `order`. If there is none, it goes behind the next lower axis.
    """
    perm = list(order)
    for axis in range(rank):
        if axis in perm:
            continue
        higher = [other for other in order if other > axis]
        if higher:
            position = perm.index(min(higher))
        elif axis > 0:
            position = perm.index(axis - 1) + 1
        else:
            position = 0
        perm.insert(position, axis)
    return tuple(perm)


def _can_use_constant_shape(tensor: Value) -> bool:
    """Whether at most one size is dynamic or zero, so that a Reshape needs no shape computed at run time."""
    return sum(not isinstance(size, int) or size == 0 for size in dims(tensor)) <= 1


def insert_unit_axes(layout: Layout, tensor: Value, positions: Sequence[int]) -> Value:
    """Unsqueezes a stored tensor. Where it can, it writes a Reshape, which merges with the Reshapes around it."""
    if not _can_use_constant_shape(tensor):
        return layout.op.Unsqueeze(tensor, sorted(positions))
    sizes: list[int | Value] = [*layout.op.sizes(tensor)]
    for position in sorted(positions):
        sizes.insert(position, 1)
    return layout.reshape(tensor, sizes)


def remove_unit_axes(layout: Layout, tensor: Value, positions: Sequence[int]) -> Value:
    """Squeezes a stored tensor. Where it can, it writes a Reshape, which merges with the Reshapes around it."""
    if not _can_use_constant_shape(tensor):
        return layout.op.Squeeze(tensor, sorted(positions))
    sizes = [size for position, size in enumerate(layout.op.sizes(tensor)) if position not in positions]
    return layout.reshape(tensor, sizes)


def squeeze(layout: Layout, x: Value, axes: Value | None = None) -> None:
    tensor, perm = layout.stored(x)
    if axes is not None:
        removed = [axis % len(perm) for axis in constant_axes(layout, axes)]
    elif x.shape is None or x.shape.is_static():
        removed = [axis for axis, size in enumerate(dims(x)) if size == 1]
    else:
        layout.op.refuse("the axes that it drops are not known")
    squeezed = remove_unit_axes(layout, tensor, [perm.index(axis) for axis in removed])
    layout.store(layout.result, squeezed, perm_without(perm, removed))


def unsqueeze(layout: Layout, x: Value, axes: Value) -> None:
    tensor, perm = layout.stored(x)
    given_axes = constant_axes(layout, axes)
    rank = len(perm) + len(given_axes)
    inserted = [axis % rank for axis in given_axes]
    renumbered = [axis for axis in range(rank) if axis not in inserted]
    result_perm = _perm_with_unit_axes([renumbered[axis] for axis in perm], rank)
    unsqueezed = insert_unit_axes(layout, tensor, [result_perm.index(axis) for axis in inserted])
    layout.store(layout.result, unsqueezed, result_perm)


def reshape(layout: Layout, x: Value, shape: Value, **_: Any) -> None:
    result = layout.result
    shape_entries = elements(layout.op, layout.materialize(shape))
    if shape_entries is None or x.shape is None or result.shape is None:
        layout.emit(None, layout.materialize(x), layout.materialize(shape))
        return

    old_sizes, new_sizes = _comparable_sizes(x, shape, result)
    perm = layout.stored(x).perm
    groups = sorted(_match_axes(old_sizes, new_sizes), key=lambda group: _stored_position(group, x, perm))
    if _only_feeds_linear_layers(result, old_sizes, groups):
        features = groups[-1]
        stored_order = sorted(features.old, key=perm.index)
        result.meta[FEATURE_ORDER] = _feature_order(x, features.old, stored_order)
        groups[-1] = AxisGroup(stored_order, features.new)

    # Axes of size 1 stay where they are, and the grouped axes fill the other positions.
    grouped_axes = [axis for group in groups for axis in group.old]
    input_perm = tuple(axis if old_sizes[axis] == 1 else grouped_axes.pop(0) for axis in perm)
    result_perm = _perm_with_unit_axes([axis for group in groups for axis in group.new], len(new_sizes))
    tensor = layout.materialize(x, input_perm)
    has_shape_already = [dims(result)[axis] for axis in result_perm] == dims(tensor) and None not in new_sizes
    if not has_shape_already:
        sizes = [size if isinstance(size, int) else entry for size, entry in zip(dims(result), shape_entries)]
        tensor = layout.reshape(tensor, [sizes[axis] for axis in result_perm])
    layout.store(result, tensor, result_perm)


def _comparable_sizes(x: Value, shape: Value, result: Value) -> tuple[list[Any], list[Any]]:
    """Returns the sizes before and after a Reshape, such that entries that compare equal are equal sizes.

    A size of `x` that has no name gets one, and a new size that was read from that axis of `x` gets the same.
    """
    old_sizes = [f"axis {axis}" if size is None else size for axis, size in enumerate(named_sizes(x))]
    new_sizes = []
    for size, entry in zip(named_sizes(result), entries(shape) or []):
        source = shape_source(entry) if size is None else None
        if source is not None:
            tensor, axis = source
            if tensor is x:
                size = old_sizes[axis]
        new_sizes.append(size)
    return old_sizes, new_sizes


def _stored_position(group: AxisGroup, x: Value, perm: Perm) -> int:
    """Returns where the group's longest axis is stored. Of equally long axes, it takes the last."""
    if not group.old:
        return len(perm)
    longest = max(group.old, key=lambda axis: (estimated_elements([dims(x)[axis]]), perm.index(axis)))
    return perm.index(longest)


def _only_feeds_linear_layers(result: Value, old_sizes: Sequence[Any], groups: Sequence[AxisGroup]) -> bool:
    """Whether the last group merges fixed sizes into the last axis, and only products with constant matrices use it."""
    if not groups or result.is_graph_output():
        return False
    features = groups[-1]
    if features.new != [len(dims(result)) - 1] or not all(isinstance(old_sizes[axis], int) for axis in features.old):
        return False
    for node, input_index in result.uses():
        weights = constant_value(node.inputs[-1])
        if node.op_type != "MatMul" or input_index != 0 or weights is None or weights.ndim != 2:
            return False
    return True


def _feature_order(x: Value, axes: list[int], stored_order: list[int]) -> np.ndarray:
    """Returns the logical index of each feature when these axes of `x` are flattened in their stored order."""
    sizes = [dims(x)[axis] for axis in axes]
    indices = np.arange(math.prod(sizes)).reshape(sizes)
    return indices.transpose([axes.index(axis) for axis in stored_order]).ravel()


def _match_axes(old_sizes: Sequence[Any], new_sizes: Sequence[Any]) -> list[AxisGroup]:
    """Returns the smallest groups that the sizes prove, in logical order. Axes of size 1 are in no group.

    It matches from the front and then from the back. Whatever is left between is one group.
    """
    unmatched = AxisGroup(
        old=[axis for axis, size in enumerate(old_sizes) if size != 1],
        new=[axis for axis, size in enumerate(new_sizes) if size != 1],
    )
    front, unmatched = _match_from_front(unmatched, old_sizes, new_sizes)
    reversed_back, reversed_middle = _match_from_front(_reverse(unmatched), old_sizes, new_sizes)
    groups = list(front)
    if reversed_middle.old or reversed_middle.new:
        groups.append(_reverse(reversed_middle))
    groups.extend(_reverse(group) for group in reversed(reversed_back))
    return groups


def _reverse(group: AxisGroup) -> AxisGroup:
    return AxisGroup(group.old[::-1], group.new[::-1])


def _match_from_front(
    axes: AxisGroup, old_sizes: Sequence[Any], new_sizes: Sequence[Any]
) -> tuple[list[AxisGroup], AxisGroup]:
    """Splits groups off the front of `axes` for as long as it can. Returns them, and the axes that are left."""
    groups = []
    while (group := _first_group(axes, old_sizes, new_sizes)) is not None:
        groups.append(group)
        axes = AxisGroup(axes.old[len(group.old) :], axes.new[len(group.new) :])
    return groups, axes


def _first_group(axes: AxisGroup, old_sizes: Sequence[Any], new_sizes: Sequence[Any]) -> AxisGroup | None:
    """Returns the fewest leading axes with equally many elements on both sides, or None if the sizes prove none."""
    old_count = new_count = 1
    while old_count <= len(axes.old) and new_count <= len(axes.new):
        group = AxisGroup(axes.old[:old_count], axes.new[:new_count])
        before = [old_sizes[axis] for axis in group.old]
        after = [new_sizes[axis] for axis in group.new]
        if before == after:
            return group
        if not all(isinstance(size, int) and size > 0 for size in (*before, *after)):
            return None
        if math.prod(before) == math.prod(after):
            return group
        if math.prod(before) < math.prod(after):
            old_count += 1
        else:
            new_count += 1
    return None
