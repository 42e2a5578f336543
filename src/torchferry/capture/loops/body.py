"""The one recorded turn of a loop: stand-ins for its state going in, and a Loop for what comes out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import refusals
from torchferry.capture.ir.builder import BOOL, INT64
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import JOIN, Node, Value, unbacked_size
from torchferry.capture.loops.changes import Changes, is_carryable
from torchferry.capture.loops.plans import CannotRoll, Growth, Plan, Replan, Site, Slot
from torchferry.capture.loops.reachable_state import Path, ReachableState, spelled
from torchferry.capture.loops.sequences import Collected, Pile, as_tensor, parts_of, real_items
from torchferry.capture.symbolic.guards import CallExit
from torchferry.capture.symbolic.sym_node import expression
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.shapes.expr import Expr


class Body:
    """The state is, in order: the slots, the tensors that are written to, and each carried list with its length."""

    def __init__(self, recorder: Recorder, site: Site, plan: Plan, before: ReachableState, count: Any) -> None:
        self.recorder, self.site, self.plan, self.before, self.count = recorder, site, plan, before, count
        self.given: dict[str, Any] = {}
        for path, value in before.leaves.items():
            if path[0] in plan.lasting and is_carryable(value) and not _within(path, [*plan.lists, *plan.written]):
                plan.slots.setdefault(path, Slot())
        with recorder.untraced():
            tensors = {path: x for path in (*plan.slots, *plan.written) if isinstance(x := before.get(path), Tensor)}
            roots = {path: recorder.aliases.cell(x).root for path, x in tensors.items()}
        for path in plan.slots:
            if path in roots and any(roots[path] is roots[each] for each in plan.written):
                raise plan.peel(f"`{spelled(path)}` shares its memory with a tensor that the turns write to")
        self._originals = {path: before.get(path) for path in plan.lists}
        self._prefixes = {path: parts_of(items) for path, items in self._originals.items()}
        self._piles = {path: growth for path, growth in plan.lists.items() if growth.is_carried}
        with recorder.untraced():
            self._roots = [recorder.aliases.cell(before.get(path)).root.tensor for path in plan.written]
        if any(root is None for root in self._roots):
            raise CannotRoll("it writes to a view of a tensor that is gone")

    @contextlib.contextmanager
    def trace(self) -> Iterator[Any]:
        """Gives the number of the turn."""
        recorder, plan, guards = self.recorder, self.plan, self.recorder.guards
        state = self._state(self.before, dict.fromkeys(self._piles, ()), None)
        varying = [slot.varying for slot in plan.slots.values()] + [set()] * len(self._roots)
        varying += [axes for growth in self._piles.values() for axes in ({growth.axis or 0}, set())]
        with recorder.untraced():
            self._first = [recorder.aliases.value_of(x) for x in state]
            types = [
                (x.dtype, tuple(None if axis in axes else size for axis, size in enumerate(x.dims)))
                for x, axes in zip(self._first, varying)
            ]
            key = (self.site, guards.frames[-1].history, guards.frames[-1].calls, *self._first)
            self._carried = recorder.builder.carried(key, types)
            self._start, self._writes = next(recorder.aliases.clock), len(recorder.aliases.written)
        turn, *stand_ins = self._bound([torch.tensor(0), *state], self._carried)
        self._frame = guards.enter(guards.frames[-1].module, self._carried[0])
        try:
            self._install(self.before, stand_ins, {})
            self._writes = len(recorder.aliases.written)
            self._inside = ReachableState(self.before.get(()))
            yield turn.item()
        finally:
            guards.leave(self._frame)

    def end(self, after: ReachableState, goes_on: bool) -> None:
        op, aliases = self.recorder.builder, self.recorder.aliases
        with self.recorder.untraced():
            changes = Changes(aliases, self.plan, self._inside, after)
            changes.check(self._start, aliases.written[self._writes :], self._roots)
        appended = {path: changes.appended(path) for path in self.plan.lists}
        state = self._state(after, appended, self._stand_in_piles)
        single = [as_tensor(items[0]) for path, items in appended.items() if path not in self._piles]
        with self.recorder.untraced():
            self._body = [op.literal(goes_on), *map(aliases.value_of, [*state, *single])]
        if self._frame.branches:
            types = [(BOOL, ()), *((x.dtype, _open(x)) for x in self._carried[1:])]
            types += [(x.dtype, x.dims) for x in self._body[len(types) :]]
            joins = op.intern_node((JOIN, self._carried[0], *types), Node(JOIN), types)
            self._frame.call_exit, self._body = CallExit("turn", self._body, joins), joins
        else:
            self._frame.call_exit = CallExit("turn")
        self._appended, self._after = appended, after

    def real_lists(self, after: ReachableState) -> dict[str, Any]:
        """Plain lists for the later turns."""
        given: dict[str, Any] = {}
        for path, prefix in self._prefixes.items():
            given |= after.put(path, real_items(prefix) + self._appended[path])
        return given

    def finish(self, last: ReachableState, taken: int) -> dict[str, Any]:
        op, lists = self.recorder.builder, self.plan.lists
        new = {path: last.get(path)[len(real_items(prefix)) :] for path, prefix in self._prefixes.items()}
        with self.recorder.paused():
            Changes(self.recorder.aliases, self.plan, self._after, last).check_later_turns(new, taken)
            state = self._state(last, new, None)
            state += [torch.stack([as_tensor(x) for x in new[path]]) for path in lists if path not in self._piles]
        count = expression(self.count)
        with self.recorder.untraced():
            limit = None if count is None else op.literal(count, INT64)
            terms = op.loop(limit, self._carried, self._first, self._body, None if self.site.exits else count)
        self.given = {}
        self._install(last, self._bound(state, terms), new)
        for path, original in self._originals.items():
            with self.recorder.untraced():  # whoever else holds the list has not seen it grow
                error = refusals.shared_list(spelled(path), self.recorder.guards.here())
                original.append(self.recorder.refused(torch.zeros(()), (), error))
        return self.given

    def _state(self, places: ReachableState, new: dict[Path, Any], piles: dict[Path, Pile] | None) -> list[Tensor]:
        state = []
        for path, slot in self.plan.slots.items():
            value = places.get(path)
            if not isinstance(value, Tensor):
                slot.kind = max(slot.kind, value.__class__, key=[bool, int, float].index)
            state.append(as_tensor(value, slot.kind))
        state += self._roots
        for path, growth in self._piles.items():
            items = [as_tensor(x)[None] if growth.axis is None else x for x in new[path]]
            old, size = (piles[path].tensor, piles[path].size) if piles else (self._no_items(growth), 0)
            state += [torch.cat([old, *items], growth.axis or 0), as_tensor(size + len(items))]
        return state

    def _no_items(self, growth: Growth) -> Tensor:
        sizes = [0 if size is None else self.recorder.number(size) for size in growth.dims]
        return torch.zeros([0, *sizes] if growth.axis is None else sizes, dtype=growth.dtype)

    def _bound(self, values: Sequence[Tensor], terms: Sequence[Value]) -> list[Tensor]:
        with self.recorder.untraced():
            copies = [value.clone() for value in values]
            for copy, term in zip(copies, terms):
                assert DTYPES[copy.dtype] == term.dtype
                hints = self.recorder.guards.hints
                hints.known |= {
                    size: real for size, real, own in zip(term.dims, copy.shape, _open(term)) if own is None
                }
                self.recorder.aliases.bind(copy, term)
        return copies

    def _install(self, places: ReachableState, state: Sequence[Tensor], new: dict[Path, list[Any]]) -> None:
        """Puts the state where the model's code finds it. Without `new` items, a turn starts with it."""
        values, aliases = iter(state), self.recorder.aliases
        for path, value in zip(self.plan.slots, values):
            self.given |= places.put(path, value if isinstance(places.get(path), Tensor) else value.item())
        for root, value in zip(self._roots, values):
            with self.recorder.untraced():
                aliases.write(root, aliases.value_of(value))
        piles = {}
        for path, growth in self._piles.items():
            whole, size = next(values), next(values).item()
            size = whole.shape[0] if growth.axis is None else size
            piles[path] = Pile(whole, growth.axis, size, new.get(path, []), growth.is_of_numbers)
        self._stand_in_piles = piles
        for path, growth in self.plan.lists.items():
            if path not in piles:
                whole = next(values, torch.zeros(0))
                piles[path] = Pile(whole, None, whole.shape[0], new.get(path, []), growth.is_of_numbers)
            items = Collected([*self._prefixes[path], piles[path]])
            if not new and not growth.is_carried:
                items.on_read = lambda growth=growth: _carry(growth)  # type: ignore[misc]
            self.given |= places.put(path, items)


def _carry(growth: Growth) -> None:
    growth.is_carried = True
    raise Replan


def _within(path: Path, lists: Any) -> bool:
    return any(path[: len(each)] == each for each in lists)


def _open(term: Value) -> tuple[Any, ...]:
    """Its sizes, with None for those that are its own."""
    return tuple(
        None if isinstance(x, Expr) and x is unbacked_size(term, axis) else x for axis, x in enumerate(term.dims)
    )
