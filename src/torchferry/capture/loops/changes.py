"""Compares what a loop's iterations did with its plan, and widens the plan where they did more.

Each difference between two snapshots of the reachable state has one remedy:

    h = h + x                    a leaf differs                  `h` becomes a loop-carried variable
    cache = cat([cache, x])      so does one of its sizes        that axis becomes a varying one
    h = x if h is None else ...  so does its type or rank        an iteration is peeled
    outputs.append(h)            a list is longer                it becomes a scan output, or is carried
    buffer[t] = h                an older tensor was written to  the whole tensor is carried
    next(schedule)               hidden state may differ         the loop cannot be captured

A check returns only if the plan covers every difference. Otherwise it raises `Replan` or `CannotCaptureLoop`.

A Loop carries values, not memory. So no tensor that the iterations write to may also be held as a loop-carried
variable or as an item of a list, where Python would see the later writes and the graph would not.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.loops.lists import NUMBER_DTYPES, are_packed_numbers, as_tensor, segments_of, widened_type
from torchferry.capture.loops.plans import AppendedList, CannotCaptureLoop, CarriedVariable, LoopPlan, Replan
from torchferry.capture.loops.reachable_state import ReachableState, is_within
from torchferry.capture.symbolic.sym_node import expression, is_symbolic
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.view_tree import TensorState
from torchferry.shapes import expr
from torchferry.sources.access_paths import AccessPath, Global, as_source

#: Stands for the leaf at an access path that only the other snapshot has.
_MISSING = object()


class _ItemType(NamedTuple):
    """The type of one item of a list. A size is None if it may differ between iterations."""

    dtype: torch.dtype
    dims: list[Any]
    is_number: bool


def is_carryable(value: Any) -> bool:
    """Whether a Loop can carry it. That is so for a Python number, and for a tensor neither complex nor quantized."""
    if isinstance(value, Tensor):
        return not value.is_complex() and not value.is_quantized
    return value.__class__ in NUMBER_DTYPES


class _StateChanges:
    """The differences between two snapshots of one loop's state."""

    def __init__(self, plan: LoopPlan, before: ReachableState, after: ReachableState) -> None:
        self.plan = plan
        self.before = before
        self.after = after

    def _changed_leaves(self, ignored_lists: Sequence[AccessPath]) -> Iterator[tuple[AccessPath, Any, Any]]:
        """The path, the old value and the new value of each leaf that differs."""
        for path in self.before.leaves | self.after.leaves:
            old = self.before.leaves.get(path, _MISSING)
            new = self.after.leaves.get(path, _MISSING)
            if not is_within(path, ignored_lists) and not _is_same(old, new):
                yield path, old, new

    def _has_grown(self, path: AccessPath) -> bool:
        return len(self.after.lists.get(path, ())) > len(self.before.lists[path])

    def _require_no_hidden_state(self) -> None:
        for path, fingerprint in self.before.fingerprints.items():
            if fingerprint != self.after.fingerprints.get(path, fingerprint):
                type_name = type(self.before.leaves[path]).__name__
                raise CannotCaptureLoop(f"`{as_source(path)}`, a {type_name}, may change between iterations")

    def _require_stable_type(self, path: AccessPath, old: Any, new: Any) -> None:
        """Peels an iteration, unless one loop-carried variable can hold both values."""
        if not is_carryable(old) or not is_carryable(new) or _dtype_and_rank(old) != _dtype_and_rank(new):
            raise self.plan.peel_another(
                f"`{as_source(path)}` is not a real tensor of one dtype and rank, or a number, in every iteration"
            )
        self._require_assignable(path)

    def _require_assignable(self, path: AccessPath) -> None:
        if not self.after.can_put(path):
            raise CannotCaptureLoop(f"what `{as_source(path)}` holds changes between iterations")

    def _require_replaceable_list(self, path: AccessPath) -> None:
        """A `LoopList` has to take the list's place, but any module may have imported a global one."""
        if isinstance(path[-1], Global):
            raise CannotCaptureLoop(f"the global `{as_source(path)}` changes between iterations")
        self._require_assignable(path)


class TracedChanges(_StateChanges):
    """What the traced iteration changed. Its sizes are symbolic, and its in-place writes are known.

    `start_time` is the alias tracker's clock at the start of the iteration.
    """

    def __init__(
        self, plan: LoopPlan, before: ReachableState, after: ReachableState, aliases: AliasTracker, start_time: int
    ) -> None:
        super().__init__(plan, before, after)
        self.aliases = aliases
        self.start_time = start_time
        self._is_widened = False

    def check(self, written: Sequence[TensorState], mutated_roots: Sequence[Tensor]) -> None:
        """Widens the plan by all that it lacks, and raises `Replan` if that was anything.

        `written` are the roots that the iteration wrote to, and `mutated_roots` are those that the plan expects.
        """
        self._require_no_hidden_state()
        lists = [path for path in self.before.lists if path in self.plan.lists or self._has_grown(path)]
        for path in lists:
            self._plan_list(path)
        for path, old, new in self._changed_leaves(lists):
            self._plan_variable(path, old, new)
        for root in dict.fromkeys(written):
            if not any(root.tensor is expected for expected in mutated_roots):
                self._plan_write(root)
        if self._is_widened:
            raise Replan
        self._require_no_aliases(mutated_roots, lists)

    def appended(self, path: AccessPath) -> list[Any]:
        """The items that the iteration added to a list, in the order of adding."""
        old = self.before.lists[path]
        new = segments_of(self.after.get(path))
        if self._grows_at_front(path):
            old = old[::-1]
            new = new[::-1]
        if not _starts_with(new, old):
            raise CannotCaptureLoop(f"it changes the list `{as_source(path)}` in other ways than by appending")
        return new[len(old) :]

    def _grows_at_front(self, path: AccessPath) -> bool:
        """An empty list does not show at which end it grew. In the next trace it holds packed items, which do."""
        if path in self.plan.lists and self.plan.lists[path].grows_at_front:
            return True
        return not _starts_with(segments_of(self.after.get(path)), self.before.lists[path])

    def _plan_variable(self, path: AccessPath, old: Any, new: Any) -> None:
        self._require_stable_type(path, old, new)
        planned = self.plan.variables.get(path)
        variable = planned or CarriedVariable()
        if isinstance(new, Tensor):
            changed_axes = _differing_axes(self.aliases.dims(old), self.aliases.dims(new))
            variable = replace(variable, varying_axes=variable.varying_axes | changed_axes)
        else:
            variable = replace(variable, number_type=widened_type(variable.number_type, new))
        self.plan.variables[path] = variable
        self._is_widened |= variable != planned

    def _plan_list(self, path: AccessPath) -> None:
        self._require_replaceable_list(path)
        items = self.appended(path)
        if not all(is_carryable(item) or are_packed_numbers(item) for item in items):
            raise _uncarryable_item(path)
        planned = self.plan.lists.get(path)
        item_types = [self._item_type(item) for item in items]
        if planned is not None and not planned.is_provisional:
            item_types.insert(0, _ItemType(planned.dtype, planned.item_dims, planned.holds_numbers))
        if not item_types:  # only untraced iterations have appended, so their sizes are all that is known
            return
        common = _common_type(path, item_types)
        was_carried = planned is not None and planned.is_carried
        is_carried = was_carried or len(items) != 1 or are_packed_numbers(items[0]) or None in common.dims
        at_front = self._grows_at_front(path)
        if at_front and (None in common.dims or any(map(are_packed_numbers, items))):
            raise _ragged_at_front(path)
        appended_list = AppendedList(common.dtype, common.dims, common.is_number, is_carried, grows_at_front=at_front)
        self.plan.set_list(path, appended_list)
        self._is_widened |= appended_list != planned

    def _item_type(self, item: Any) -> _ItemType:
        if are_packed_numbers(item):
            return _ItemType(item.tensor.dtype, [], is_number=True)
        if not isinstance(item, Tensor):
            return _ItemType(NUMBER_DTYPES[item.__class__], [], is_number=True)
        dims = [size if self._is_loop_invariant(size) else None for size in self.aliases.dims(item)]
        return _ItemType(item.dtype, dims, is_number=False)

    def _is_loop_invariant(self, size: Any) -> bool:
        """A data-dependent size is invariant if a tensor had it before the iteration, on an axis that does not vary."""
        if not expr.is_data_dependent(size):
            return True
        for path, leaf in self.before.leaves.items():
            if not isinstance(leaf, Tensor) or not self.aliases.depends_on_inputs(leaf):
                continue
            varying_axes = self.plan.variables.get(path, CarriedVariable()).varying_axes
            for axis, leaf_size in enumerate(self.aliases.dims(leaf)):
                if leaf_size is size and axis not in varying_axes:
                    return True
        return False

    def _plan_write(self, root: TensorState) -> None:
        """Accounts for an in-place write to a tensor that is not among the plan's mutated ones."""
        paths = self._paths_to(root, self.before)
        if not paths:
            if root.created_at < self.start_time:
                raise CannotCaptureLoop("it writes to a tensor that none of its variables leads to")
            return  # the iteration made this tensor itself
        path = paths[0]
        old = self.before.leaves[path]
        new = self.after.leaves.get(path)
        if new is old and not any(item is new for item in self._all_appended()):
            self.plan.variables.pop(path, None)
            self.plan.mutated.append(path)
            self._is_widened = True
            return
        # What is left to accept is a variable that is written to and then rebound, as in `h += x; h = h.tanh()`.
        # The write is harmless if nothing else holds the tensor that one iteration hands to the next.
        if path not in self.plan.variables or not isinstance(new, Tensor) or new is old:
            raise _written_and_kept(path)
        if not self.plan.peeled:  # the first iteration writes to a tensor from before the loop, which others may hold
            raise self.plan.peel_another("")
        if not self._is_new_and_unshared(new):
            raise _written_and_kept(path)

    def _is_new_and_unshared(self, tensor: Tensor) -> bool:
        """Whether the iteration allocated the tensor, and only one access path leads to its memory."""
        root = self.aliases.state_of(tensor).root
        if root.created_at < self.start_time or len(self._paths_to(root, self.after)) > 1:
            return False
        return not any(self._is_alias_of(item, root) for item in self._all_appended())

    def _require_no_aliases(self, mutated_roots: Sequence[Tensor], lists: Sequence[AccessPath]) -> None:
        """Refuses a loop-carried variable or an appended item that shares the memory of a mutated tensor."""
        roots = [self.aliases.state_of(tensor) for tensor in mutated_roots]
        kept = []
        for state in (self.before, self.after):
            kept += [(path, leaf) for path, leaf in state.leaves.items() if path in self.plan.variables]
        for path in lists:
            kept += [(path, item) for item in self.appended(path)]
        for path, value in kept:
            if isinstance(value, Tensor) and self.aliases.state_of(value).root in roots:
                raise CannotCaptureLoop(
                    f"`{as_source(path)}` shares its memory with a tensor that later iterations write to"
                )

    def _all_appended(self) -> Iterator[Any]:
        for path in self.plan.lists:
            yield from self.appended(path)

    def _paths_to(self, root: TensorState, state: ReachableState) -> list[AccessPath]:
        return [path for path, leaf in state.leaves.items() if self._is_alias_of(leaf, root)]

    def _is_alias_of(self, value: Any, root: TensorState) -> bool:
        return isinstance(value, Tensor) and self.aliases.state_of(value).root is root


class UntracedChanges(_StateChanges):
    """What the iterations after the traced one changed, as far as their real values show.

    They may have taken another branch than the traced iteration, and changed something that it left alone.
    """

    def check(self, appended: dict[AccessPath, list[Any]], iterations: int) -> None:
        """Widens the plan by the first thing that it lacks, and raises `Replan`.

        `appended` has the items of each planned list, from `iterations` iterations. Both include the traced one.
        """
        self._require_no_hidden_state()
        for path, items in appended.items():
            self._check_planned_list(path, items, iterations)
        for path in self.before.lists:
            if path not in self.plan.lists and self._has_grown(path):
                self._plan_provisional_list(path)
                raise Replan
        for path, old, new in self._changed_leaves(list(self.plan.lists)):
            self._check_variable(path, old, new)

    def _check_planned_list(self, path: AccessPath, items: list[Any], iterations: int) -> None:
        planned = self.plan.lists[path]
        shapes = [as_tensor(item).shape for item in items if is_carryable(item)]
        dims = list(planned.item_dims)
        for axis in range(len(dims)):
            sizes = {shape[axis : axis + 1] for shape in shapes}  # a slice, since an item may lack the axis
            if len(sizes) > 1:
                dims[axis] = None
        if len(shapes) < len(items) or dims.count(None) > 1:
            raise CannotCaptureLoop(f"the items of `{as_source(path)}` differ in kind, or in more than one size")
        if planned.grows_at_front and None in dims:
            raise _ragged_at_front(path)
        is_carried = planned.is_carried or len(items) != iterations or None in dims
        widened = replace(planned, item_dims=dims, is_carried=is_carried)
        if widened != planned:
            self.plan.lists[path] = widened
            raise Replan

    def _plan_provisional_list(self, path: AccessPath) -> None:
        self._require_replaceable_list(path)
        item = self.after.lists[path][-1]
        if not is_carryable(item):
            raise _uncarryable_item(path)
        tensor = as_tensor(item)
        is_number = not isinstance(item, Tensor)
        appended_list = AppendedList(tensor.dtype, list(tensor.shape), is_number, is_carried=True, is_provisional=True)
        self.plan.set_list(path, appended_list)

    def _check_variable(self, path: AccessPath, old: Any, new: Any) -> None:
        self._require_stable_type(path, old, new)
        planned = self.plan.variables.get(path)
        if planned is None:
            widened = CarriedVariable()
        elif isinstance(new, Tensor):
            widened = replace(planned, varying_axes=planned.varying_axes | _differing_axes(old.shape, new.shape))
        else:
            widened = replace(planned, number_type=widened_type(planned.number_type, new))
        if widened != planned:
            self.plan.variables[path] = widened
            raise Replan


def _starts_with(items: Sequence[Any], start: Sequence[Any]) -> bool:
    return len(items) >= len(start) and all(item is expected for item, expected in zip(items, start))


def _is_same(old: Any, new: Any) -> bool:
    """Whether a leaf is unchanged. Numbers and strings are compared by value, and other objects by identity."""
    if is_symbolic(old) or is_symbolic(new):
        return expression(old) is expression(new)
    if old is new:
        return True
    return type(old) is type(new) and isinstance(old, int | float | str) and repr(old) == repr(new)  # 0.0 == -0.0


def _dtype_and_rank(value: Any) -> tuple[torch.dtype, int] | None:
    if not isinstance(value, Tensor):
        return None
    return value.dtype, value.dim()


def _differing_axes(old_dims: Sequence[Any], new_dims: Sequence[Any]) -> set[int]:
    return {axis for axis, (old, new) in enumerate(zip(old_dims, new_dims)) if old != new}


def _common_type(path: AccessPath, item_types: Sequence[_ItemType]) -> _ItemType:
    """The one type that fits all the items of a list, with None for the size in which they differ."""
    if len({(item.dtype, len(item.dims), item.is_number) for item in item_types}) > 1:
        raise CannotCaptureLoop(f"the items of `{as_source(path)}` differ in dtype or rank")
    sizes_by_axis = zip(*(item.dims for item in item_types))
    dims = [sizes[0] if len(set(sizes)) == 1 else None for sizes in sizes_by_axis]
    if dims.count(None) > 1:
        raise CannotCaptureLoop(f"the items of `{as_source(path)}` differ in more than one size")
    return item_types[0]._replace(dims=dims)


def _uncarryable_item(path: AccessPath) -> CannotCaptureLoop:
    return CannotCaptureLoop(f"it appends to `{as_source(path)}` what is neither a real tensor nor a number")


def _written_and_kept(path: AccessPath) -> CannotCaptureLoop:
    return CannotCaptureLoop(f"it writes to `{as_source(path)}`, which it also keeps elsewhere")


def _ragged_at_front(path: AccessPath) -> CannotCaptureLoop:
    return CannotCaptureLoop(f"what it adds to the front of `{as_source(path)}` differs in size")
