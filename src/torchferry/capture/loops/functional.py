"""Captures a loop whose body is a function, as those of `scan`, `while_loop` and TorchScript are.

Such a loop has no source to rewrite. So `_drive` is a loop, written by hand in the form that `syntax` generates,
and it calls the body. The `LoopDriver` then treats it like a loop of the model, with `carried` as its live variable.

A loop with a dynamic trip count is captured at once. Any other starts out unrolled, and is captured from the next trace
on if its iterations turn out to branch.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.loops.lists import LoopList
from torchferry.capture.loops.loop_driver import LoopDriver
from torchferry.capture.loops.plans import LoopPlans, LoopSite, Replan
from torchferry.capture.symbolic.guards import Guard
from torchferry.capture.symbolic.lazy_lists import LazyRange
from torchferry.capture.symbolic.sym_node import hint
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat.higher_order import Iteration, Step

#: How many iterations of an unrolled loop may branch. Each may double the paths, of which 64 are traced at most.
_MAX_BRANCHING_ITERATIONS = 4
#: The variables that the loop in `_drive` assigns.
_ASSIGNED = frozenset({"carried", "items", "index"})


def site_at(file: str, line: int, number: int, can_exit_early: bool, remedy: str = "") -> LoopSite:
    """The site of such a loop. `number` tells apart those on one line, and is never the column of a Python loop."""
    return LoopSite(file, line, -1 - number, _ASSIGNED, frozenset({"carried"}), can_exit_early, remedy)


class FunctionalLoop:
    """One run of such a loop. `count` is the most iterations that it makes, and is None for a `while` loop."""

    def __init__(self, recorder: Recorder, plans: LoopPlans, site: LoopSite, count: Any, step: Step) -> None:
        self.recorder = recorder
        self.plans = plans
        self.site = site
        self.count = count
        self.step = step
        self._is_traced = not recorder.is_paused
        self._frame = recorder.guards.frames[-1]
        self._branching_iterations = 0
        self._output_count = 0

    def run(self, carried: list[Any], reads: Any) -> tuple[list[Any], list[Tensor]]:
        """Returns the final loop-carried values, and the scan outputs. `reads` leads to all else that the body uses."""
        # The lists have to exist before the first iteration, or it would have to be peeled to make them.
        columns: list[Any] = [[] for _ in range(self.plans.output_counts.get(self.site, 0))]
        carried = self._drive(tuple(carried), columns, reads)
        return carried, [_stacked(column) for column in columns[: self._output_count]]

    def _drive(self, carried: Any, columns: list[Any], reads: Any) -> list[Any]:
        """The driver finds the state of the loop among the variables of this function."""
        with self._driver(sys._getframe()) as driver:
            for items in driver:
                carried = driver.to_assign.get("carried", carried)
                for index in items:
                    carried = self._iterate(driver, index, carried, columns)
        return list(driver.to_assign.get("carried", carried))

    def _driver(self, frame: Any) -> LoopDriver:
        indices: Any
        if self.count is None:
            indices = itertools.count()
        elif self._is_traced and self.recorder.depends_on_inputs(self.count):
            indices = LazyRange(self.count)
        else:
            indices = range(hint(self.count))
        return LoopDriver(self.site, indices, frame, self.recorder if self._is_traced else None, self.plans)

    def _iterate(self, driver: LoopDriver, index: Any, carried: tuple[Any, ...], columns: list[Any]) -> tuple[Any, ...]:
        earlier_steps = len(self._frame.steps)
        iteration = self.step(index, list(carried))
        driver.continue_if(iteration.continues)
        self._append_outputs(iteration, columns)
        self._capture_if_branching([step for step in self._frame.steps[earlier_steps:] if isinstance(step, Guard)])
        return tuple(iteration.carried)

    def _append_outputs(self, iteration: Iteration, columns: list[Any]) -> None:
        self._output_count = len(iteration.outputs)
        if self._output_count > len(columns):
            self.plans.output_counts[self.site] = self._output_count
            raise Replan
        for column, output in zip(columns, iteration.outputs):
            column.append(output)

    def _capture_if_branching(self, guards: list[Guard]) -> None:
        """Asks for a Loop if the `guards` of an unrolled iteration show that unrolling leads to too many paths."""
        if not guards or self.site in self.plans.requested:
            return
        self._branching_iterations += 1
        runs_on_data = self.count is None and any(guard.expression.data_dependent for guard in guards)
        if runs_on_data or self._branching_iterations > _MAX_BRANCHING_ITERATIONS:
            self.plans.requested.add(self.site)
            raise Replan


def _stacked(column: Any) -> Tensor:
    if isinstance(column, LoopList):
        return column.stacked(0)
    return torch.stack(column)
