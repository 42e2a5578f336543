"""Holds what a turn did against the loop's plan, and widens the plan where the turn did more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.loops.plans import CannotRoll, Growth, Plan, Replan, Slot
from torchferry.capture.loops.reachable_state import Path, ReachableState, spelled
from torchferry.capture.loops.sequences import NUMBERS, as_tensor, parts_of
from torchferry.capture.symbolic.sym_node import expression, is_symbolic
from torchferry.capture.tracer.aliasing import AliasTracker, TensorState
from torchferry.shapes import expr

_MISSING = object()


def is_carryable(value: Any) -> bool:
    return not value.is_complex() if isinstance(value, Tensor) else value.__class__ in NUMBERS


def _is_same(old: Any, new: Any) -> bool:
    if is_symbolic(old) or is_symbolic(new):
        return expression(old) is expression(new)
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _no_item(path: Path) -> CannotRoll:
    return CannotRoll(f"it appends to `{spelled(path)}` what is neither a real tensor nor a number")


class Changes:
    def __init__(self, aliases: AliasTracker, plan: Plan, before: ReachableState, after: ReachableState) -> None:
        self.aliases, self.plan, self.before, self.after = aliases, plan, before, after
        self._is_widened = False

    def appended(self, path: Path) -> list[Any]:
        old = self.before.lists[path]
        new = parts_of(self.after.get(path))
        if len(new) < len(old) or any(a is not b for a, b in zip(old, new)):
            raise CannotRoll(f"it changes the list `{spelled(path)}` in other ways than by appending")
        return new[len(old) :]

    def check(self, start: int, written: Sequence[TensorState], roots: Sequence[Any]) -> None:
        """Raises Replan if the plan was too narrow."""
        self._require_no_hidden_state()
        before, after = self.before.lists, self.after.lists
        growing = [path for path in before if path in self.plan.lists or len(after.get(path, ())) > len(before[path])]
        for path in growing:
            self._list(path)
        for path in self.before.leaves | self.after.leaves:
            if not any(path[: len(each)] == each for each in growing):
                self._leaf(path, self.before.leaves.get(path, _MISSING), self.after.leaves.get(path, _MISSING))
        for root in dict.fromkeys(written):
            if not any(root.tensor is each for each in roots):
                self._write(root, start)
        if self._is_widened:
            raise Replan
        cells = [self.aliases.cell(root) for root in roots]
        kept = [
            (path, x)
            for places in (self.before, self.after)
            for path, x in places.leaves.items()
            if path in self.plan.slots
        ]
        for path, x in [*kept, *((each, item) for each in growing for item in self.appended(each))]:
            if isinstance(x, Tensor) and self.aliases.cell(x).root in cells:
                raise CannotRoll(f"`{spelled(path)}` shares its memory with a tensor that later turns write to")

    def _require_no_hidden_state(self) -> None:
        for path, content in self.before.contents.items():
            if content != self.after.contents.get(path, content):
                kind = type(self.before.leaves[path]).__name__
                raise CannotRoll(f"`{spelled(path)}`, a {kind}, may change from turn to turn")

    def check_later_turns(self, appended: dict[Path, list[Any]], taken: int) -> None:
        """They may have gone another way than the recorded one, and changed what the plan does not carry yet."""
        self._require_no_hidden_state()
        for path, items in appended.items():
            was, shapes = self.plan.lists[path], [as_tensor(item).shape for item in items if is_carryable(item)]
            dims = [
                size if len({shape[axis : axis + 1] for shape in shapes}) < 2 else None
                for axis, size in enumerate(was.dims)
            ]
            if len(shapes) < len(items) or dims.count(None) > 1:
                raise CannotRoll(f"the items of `{spelled(path)}` differ in kind, or in more than one size")
            if (
                wider := replace(was, dims=dims, is_carried=was.is_carried or len(items) != taken or None in dims)
            ) != was:
                self.plan.lists[path] = wider
                raise Replan
        for path, old in self.before.lists.items():
            if path not in self.plan.lists and len(self.after.lists.get(path, ())) > len(old):
                if not is_carryable(item := self.after.lists[path][-1]):
                    raise _no_item(path)
                self.plan.lists[path] = Growth(
                    as_tensor(item).dtype, [*as_tensor(item).shape], not torch.is_tensor(item), True, True
                )
                self.plan.slots = {each: slot for each, slot in self.plan.slots.items() if each[: len(path)] != path}
                raise Replan
        for path in self.before.leaves | self.after.leaves:
            old, new = (places.leaves.get(path, _MISSING) for places in (self.before, self.after))
            if not (_is_same(old, new) or any(path[: len(each)] == each for each in self.plan.lists)):
                self._require_one_form(path, old, new)
                if path not in self.plan.slots:
                    self.plan.slots[path] = Slot()
                    raise Replan
                self._widen_later(path, old, new)

    def _widen_later(self, path: Path, old: Any, new: Any) -> None:
        slot = self.plan.slots[path]
        varying = {axis for axis, (a, b) in enumerate(zip(as_tensor(old).shape, as_tensor(new).shape)) if a != b}
        kind = slot.kind if isinstance(new, Tensor) else max(slot.kind, new.__class__, key=list(NUMBERS).index)
        if (wider := Slot(slot.varying | varying, kind)) != slot:
            self.plan.slots[path] = wider
            raise Replan

    def _require_one_form(self, path: Path, old: Any, new: Any) -> None:
        forms = [(x.dtype, x.dim()) if isinstance(x, Tensor) else None for x in (old, new)]
        if not (is_carryable(old) and is_carryable(new)) or forms[0] != forms[1]:
            raise self.plan.peel(
                f"`{spelled(path)}` is not a real tensor of one dtype and rank, or a number, in every turn"
            )

    def _leaf(self, path: Path, old: Any, new: Any) -> None:
        if _is_same(old, new):
            return
        self._require_one_form(path, old, new)
        was = self.plan.slots.get(path)
        slot = Slot(set(was.varying), was.kind) if was else Slot()
        if isinstance(new, Tensor):
            slot.varying |= {axis for axis, (a, b) in enumerate(zip(*map(self.aliases.dims, (old, new)))) if a != b}
        else:
            slot.kind = max(slot.kind, new.__class__, key=list(NUMBERS).index)
        self.plan.slots[path], self._is_widened = slot, self._is_widened or slot != was

    def _list(self, path: Path) -> None:
        items, was = self.appended(path), self.plan.lists.get(path)
        if not all(map(is_carryable, items)):
            raise _no_item(path)
        if not items and was and was.is_guess:
            return
        forms = [(was.dtype, was.dims, was.is_of_numbers)] if was and not was.is_guess else []
        for item in items:
            is_number = not isinstance(item, Tensor)
            dims = [] if is_number else [size if self._is_steady(size) else None for size in self.aliases.dims(item)]
            forms.append((NUMBERS[item.__class__] if is_number else item.dtype, dims, is_number))
        if len({(dtype, len(dims), is_number) for dtype, dims, is_number in forms}) > 1:
            raise CannotRoll(f"the items of `{spelled(path)}` differ in dtype or rank")
        dims = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(form[1] for form in forms))]
        if dims.count(None) > 1:
            raise CannotRoll(f"the items of `{spelled(path)}` differ in more than one size")
        growth = Growth(forms[0][0], dims, forms[0][2], bool(was and was.is_carried) or len(items) != 1 or None in dims)
        self.plan.slots = {each: slot for each, slot in self.plan.slots.items() if each[: len(path)] != path}
        self.plan.lists[path], self._is_widened = growth, self._is_widened or growth != was

    def _is_steady(self, size: Any) -> bool:
        """A size that follows the data is the same in every turn if a tensor that is not carried has it too."""
        if not expr.is_data_dependent(size):
            return True
        for path, x in self.before.leaves.items():
            if isinstance(x, Tensor) and self.aliases.depends_on_inputs(x):
                dims, slot = self.aliases.dims(x), self.plan.slots.get(path)
                if any(each is size and not (slot and axis in slot.varying) for axis, each in enumerate(dims)):
                    return True
        return False

    def _write(self, root: TensorState, start: int) -> None:
        def holders(places: ReachableState, cell: TensorState) -> list[Path]:
            tensors = {path: x for path, x in places.leaves.items() if isinstance(x, Tensor)}
            return [path for path, x in tensors.items() if self.aliases.cell(x).root is cell]

        paths = holders(self.before, root)
        if not paths:
            if root.born < start:
                raise CannotRoll("it writes to a tensor that none of its variables leads to")
            return
        path, new = paths[0], self.after.leaves.get(paths[0])
        if new is self.before.leaves[path] and not any(
            new is x for each in self.plan.lists for x in self.appended(each)
        ):
            self.plan.slots.pop(path, None)
            self.plan.written.append(path)
            self._is_widened = True
        elif path not in self.plan.slots or not isinstance(new, Tensor) or new is self.before.leaves[path]:
            raise CannotRoll(f"it writes to `{spelled(path)}`, which it also keeps elsewhere")
        elif not self.plan.peeled:  # the first turn writes to a tensor that others may hold
            raise self.plan.peel("")
        elif (
            (cell := self.aliases.cell(new).root).born < start
            or len(holders(self.after, cell)) > 1
            or any(
                isinstance(x, Tensor) and self.aliases.cell(x).root is cell
                for each in self.plan.lists
                for x in self.appended(each)
            )
        ):
            raise CannotRoll(f"it writes to `{spelled(path)}`, which it also keeps elsewhere")
