"""Drives one run of a rewritten loop. One turn is recorded for all; the later ones only give the real values."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any

from torchferry.capture.loops import sequences
from torchferry.capture.loops.body import Body
from torchferry.capture.loops.plans import CannotRoll, Plans, Replan, Site
from torchferry.capture.loops.reachable_state import ReachableState
from torchferry.capture.symbolic.python_builtins import LazyRange
from torchferry.capture.symbolic.sym_node import expression, hint, is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder

PREFIX = "_torchferry_"  # of the variables that the rewriting adds
_DIVERTED_TURNS = 256  # a loop that was forced past its end may never find another


class LoopDriver:
    """Iterating gives each turn's item. Before each, and at the end, the caller assigns `given` and deletes `gone`."""

    def __init__(self, site: Site, items: Any, frame: FrameType, recorder: Recorder | None, plans: Plans) -> None:
        self.site, self.items, self.frame, self.recorder, self.plans = site, items, frame, recorder, plans
        self.given: dict[str, Any] = {}
        self.gone: set[str] = set()
        #: What a comprehension has made so far.
        self.made: Any = []
        self._goes_on: Any = False
        self._steps = self._all()

    def __enter__(self) -> LoopDriver:
        return self

    def close(self, *_: Any) -> None:
        self._steps.close()

    __exit__ = close

    def __iter__(self) -> Iterator[list[Any]]:
        """A `while` begins with a turn without an item, which only evaluates the condition."""
        return self._steps

    def go_on(self, test: Any = True) -> None:
        """A turn that ends without this has met a `break`."""
        self._goes_on = bool(test)

    def keep(self, item: Any) -> None:
        self.made.append(item)

    def _turn(self, items: list[Any]) -> Iterator[list[Any]]:
        self._goes_on = False
        yield items
        self.given, self.gone = {}, set()

    def _all(self) -> Generator[list[Any], None, None]:
        site, items = self.site, self.items
        if items is None:
            yield from self._turn([])
            items = itertools.count() if self._goes_on else ()
        is_wanted = self.recorder and site not in self.plans.given_up
        is_wanted = is_wanted and (site in self.plans.chosen or sequences.is_dynamic(items))
        if is_wanted and (rows := sequences.rows_of(items)) is not None:
            try:
                yield from self._rolled(rows)
            except CannotRoll as reason:
                self.plans.given_up[site] = str(reason)
                raise Replan from None
            return
        for item in items:
            yield from self._turn([item])
            if not self._goes_on:
                return

    def _rolled(self, rows: sequences.Rows) -> Iterator[list[Any]]:
        assert self.recorder is not None
        guards = self.recorder.guards
        plan = self.plans.of(self.site, (guards.frames[-1].history, guards.frames[-1].calls))
        for index in range(plan.peeled + 1):
            if rows.size is not None and not rows.size > index:
                return
            if index < plan.peeled:
                yield from self._turn([rows.item(index)])
                if not self._goes_on:
                    return
        plan = plan.after((guards.frames[-1].history, guards.frames[-1].calls))
        fleeting = self.site.assigned - plan.lasting
        self.plans.deleted |= dict.fromkeys(fleeting, plan)
        count = None if rows.size is None else rows.size - plan.peeled
        numbers = self._global_numbers()
        body = Body(self.recorder, self.site, plan, self._places(fleeting), count)
        with body.trace() as turn:
            self._prepare(body.given, fleeting)
            self._note_bounds(turn + plan.peeled, rows)
            yield from self._turn([rows.item(turn + plan.peeled)])
            body.end(self._places(fleeting), self._goes_on)
        with self.recorder.paused():
            self._prepare(body.real_lists(self._places(fleeting)), frozenset())
            limit = hint(rows.size) or (_DIVERTED_TURNS if guards.was_forced else sys.maxsize)
            taken = 1
            while self._goes_on and plan.peeled + taken < limit:
                yield from self._turn([rows.item(plan.peeled + taken)])
                taken += 1
        if changed := sorted(name for name, _ in numbers - self._global_numbers()):
            raise CannotRoll(f"the global `{changed[0]}` changes from turn to turn")
        self._prepare(self.given | body.finish(self._places(fleeting), taken), fleeting)

    def _note_bounds(self, index: Any, rows: sequences.Rows) -> None:
        items = (
            LazyRange(self.items.start, self.items.stop, self.items.step) if type(self.items) is range else self.items
        )
        if self.recorder and isinstance(items, LazyRange) and not is_symbolic(step := items.bounds[2]) and step > 0:
            self.recorder.builder.spans[expression(rows.item(index))] = tuple(map(expression, items.bounds[:2]))

    def _global_numbers(self) -> set[tuple[str, Any]]:
        """And the lengths of global lists."""
        items = self.frame.f_globals.items()
        return {(name, len(x) if type(x) is list else x) for name, x in items if type(x) in (int, float, list)}

    def _variables(self) -> dict[str, Any]:
        variables = self.frame.f_locals
        own = {name: variables[name] for name in variables if not name.startswith(PREFIX) or name.endswith("_way")}
        return own | self.given | {PREFIX: self.made}

    def _places(self, fleeting: frozenset[str]) -> ReachableState:
        return ReachableState({name: value for name, value in self._variables().items() if name not in fleeting})

    def _prepare(self, given: dict[str, Any], fleeting: frozenset[str]) -> None:
        self.given, self.gone = given, self._variables().keys() & fleeting
        self.made = given.pop(PREFIX, self.made)


def comprehension(turns: LoopDriver, finished: list[Any]) -> Iterator[tuple[LoopDriver, Any]]:
    with turns:
        for [item] in turns:
            yield turns, item
            turns.go_on()
    finished.append(turns.made)
