"""Runs a rewritten loop, either as Python would or so that it is captured as a Loop.

The loop's body stays in the model's function, and only that function can assign its own variables. So the driver is a
coroutine. It yields once for each iteration, and leaves the assignments that it wants for the function to carry out.
`syntax` shows the other half of this protocol.

A captured loop runs in three phases. With five items and one peeled iteration:

    item 0          is peeled: it is traced as straight-line code
    item 1          is traced on placeholders, at a symbolic index, and becomes the body of the Loop
    items 2, 3, 4   run untraced, to get the real values that the code after the loop goes on with

The body runs once for each item, as in a plain run. A loop that has no item left after peeling gives no Loop. That
test is a guard, so the explorer traces the other side too. The test at the end of the body is none, if it is a tensor.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator, Hashable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from torchferry.capture.loops import iterables
from torchferry.capture.loops.body import Assignments, LoopBody
from torchferry.capture.loops.iterables import IndexedSequence
from torchferry.capture.loops.plans import CannotCaptureLoop, LoopPlan, LoopPlans, LoopSite, Replan, Retrace
from torchferry.capture.loops.reachable_state import ReachableState
from torchferry.capture.symbolic.lazy_lists import LazyRange
from torchferry.capture.symbolic.sym_node import expression, hint, is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder

#: The names of the variables that the rewriting adds begin with this.
GENERATED_PREFIX = "_torchferry_"
#: The name of a generated variable that says how its loop was left ends with this. It is part of the loop's state.
EXIT_CODE_SUFFIX = "_exit"
#: The variable under which a comprehension's results appear in the state, though the function has no such variable.
_RESULTS_VARIABLE = GENERATED_PREFIX

#: For each iteration, a list that holds its item. The list is empty where the body is to be skipped.
Iterations = Iterator[list[Any]]


class LoopDriver:
    """Drives one run of a loop. The rewritten function gets it from the `Interceptors`, and iterates over it.

    Before each iteration and after the last, the function carries out `to_assign` and `to_delete`. `iterable` is None
    for a `while` loop. `recorder` is None when nothing is being traced, and the loop then runs as Python would run it.
    """

    def __init__(
        self, site: LoopSite, iterable: Any, frame: FrameType, recorder: Recorder | None, plans: LoopPlans
    ) -> None:
        self.site = site
        self.iterable = iterable
        self.frame = frame
        self.recorder = recorder
        self.plans = plans
        self.to_assign: Assignments = {}
        self.to_delete: set[str] = set()
        #: For a comprehension, its results so far. A `LoopList` replaces the list if the loop is captured.
        self.results: Any = []
        self._continues = False
        #: Whether the traced iteration is running, and the tensor that decides if another follows it, if there is one.
        self._is_in_body = False
        self._condition: Tensor | None = None
        self._iterations = self._run()

    def __enter__(self) -> LoopDriver:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterations:
        return self._iterations

    def close(self) -> None:
        """Undoes what an unfinished iteration has set up in the recorder, as after an exception in the body."""
        self._iterations.close()

    def continue_if(self, condition: Any = True) -> None:
        """Ends an iteration. An iteration that ends without this call has met a `break`."""
        if not self._is_in_body or not isinstance(condition, Tensor):
            self._continues = bool(condition)
            return
        # The Loop takes the tensor as it is. A guard would double the paths through the body.
        assert self.recorder is not None
        self._condition = condition.reshape(()).bool()
        with self.recorder.untraced():
            self._continues = bool(self._condition)

    def add_result(self, item: Any) -> None:
        self.results.append(item)

    def _run(self) -> Generator[list[Any], None, None]:
        iterable = self.iterable
        if iterable is None:  # a `while` loop first evaluates its condition, without running the body
            yield from self._iterate([])
            iterable = itertools.count() if self._continues else ()
        sequence = self._sequence_to_capture(iterable)
        if sequence is None:
            yield from self._run_unrolled(iterable)
            return
        assert self.recorder is not None
        try:
            yield from self._run_captured(self.recorder, sequence)
        except CannotCaptureLoop as reason:
            self.plans.unrolled_reasons[self.site] = str(reason).replace(f"`{_RESULTS_VARIABLE}`", "its result")
            raise Replan from None

    def _sequence_to_capture(self, iterable: Any) -> IndexedSequence | None:
        """The loop's items by index, or None if the loop is to be unrolled."""
        if self.recorder is None or self.site in self.plans.unrolled_reasons:
            return None
        if self.site in self.plans.requested or iterables.has_dynamic_length(iterable):
            return iterables.as_indexed(iterable)
        return None

    def _iterate(self, items: list[Any]) -> Iterations:
        """Lets the function run one iteration."""
        self._continues = False
        yield items
        self.to_assign = {}
        self.to_delete = set()

    def _run_unrolled(self, iterable: Any) -> Iterations:
        for item in iterable:
            yield from self._iterate([item])
            if not self._continues:
                return

    def _run_captured(self, recorder: Recorder, sequence: IndexedSequence) -> Iterations:
        plan = self.plans.plan_for(self.site, _calling_context(recorder))
        for index in range(plan.peeled):
            if not _has_item(sequence, index):
                return
            yield from self._iterate([sequence.item(index)])
            if not self._continues:
                return
        if not _has_item(sequence, plan.peeled):
            return
        try:
            yield from self._run_as_loop_node(recorder, sequence, plan.after_peeling(_calling_context(recorder)))
        except Replan:  # One from the model's own code does not pass through here, so this one is about `plan`.
            if plan.is_in_use:
                raise
            raise Retrace from None

    def _run_as_loop_node(self, recorder: Recorder, sequence: IndexedSequence, plan: LoopPlan) -> Iterations:
        """Runs the iterations after the peeled ones, of which there is at least one."""
        temporaries = self.site.assigned - plan.live_out
        self.plans.deleted_temporaries |= dict.fromkeys(temporaries, plan)
        trip_count = None if sequence.size is None else sequence.size - plan.peeled
        body = LoopBody(recorder, self.site, plan, self._snapshot(temporaries), trip_count)

        with body.traced_iteration() as (iteration, assignments):
            self._request(assignments, temporaries)
            index = iteration + plan.peeled
            self._note_range_bounds(recorder, sequence, index)
            self._is_in_body = True
            yield from self._iterate([sequence.item(index)])
            self._is_in_body = False
            continues = self._continues if self._condition is None else self._condition
            body.end_iteration(self._snapshot(temporaries), continues)

        with recorder.paused():
            self._request(body.restore_plain_lists(self._snapshot(temporaries)), frozenset())
            iterations = yield from self._run_untraced(recorder, sequence, plan.peeled, body)

        assignments = body.finish(self._snapshot(temporaries), iterations)
        # If no untraced iteration ran, the function has not yet carried out the previous request.
        self._request(self.to_assign | assignments, temporaries)

    def _run_untraced(
        self, recorder: Recorder, sequence: IndexedSequence, peeled: int, body: LoopBody
    ) -> Generator[list[Any], None, int]:
        """Runs the iterations after the traced one, and returns their number with that one included.

        After a forced outcome they work on made-up values. If they fail or find no end, that says nothing about the
        model, so the trace is made again without them.
        """
        length = hint(sequence.size) or sys.maxsize
        is_forced = recorder.guards.was_forced
        if is_forced and self.site in self.plans.cut_short:
            iterations = 1 if self.site.can_exit_early else length - peeled
            body.repeat_scan_items(self._snapshot(frozenset()), iterations - 1)
            return iterations
        recorder.guards.forced_loop = self.site if is_forced else None
        iterations = 1
        while self._continues and peeled + iterations < length:
            recorder.guards.count_untraced_step()
            yield from self._iterate([sequence.item(peeled + iterations)])
            iterations += 1
        recorder.guards.forced_loop = None
        return iterations

    def _note_range_bounds(self, recorder: Recorder, sequence: IndexedSequence, index: Any) -> None:
        """Tells the graph builder the bounds of an ascending range's item, so that slices by it keep a static width."""
        if type(self.iterable) is range:
            start = self.iterable.start
            stop = self.iterable.stop
            step = self.iterable.step
        elif isinstance(self.iterable, LazyRange):
            start, stop, step = self.iterable.bounds
        else:
            return
        if not is_symbolic(step) and step > 0:
            recorder.builder.loop_ranges[expression(sequence.item(index))] = (expression(start), expression(stop))

    def _variables(self) -> dict[str, Any]:
        """The function's variables, as they will be once it has carried out `to_assign`."""
        variables = {name: value for name, value in self.frame.f_locals.items() if _holds_state(name)}
        return variables | self.to_assign | {_RESULTS_VARIABLE: self.results}

    def _snapshot(self, temporaries: frozenset[str]) -> ReachableState:
        variables = {name: value for name, value in self._variables().items() if name not in temporaries}
        assert self.recorder is not None
        return ReachableState(variables, self.frame, self.recorder.aliases.snapshot)

    def _request(self, assignments: Assignments, temporaries: frozenset[str]) -> None:
        """Asks the function to assign some variables, and to delete those of the temporaries that are bound."""
        self.to_delete = self._variables().keys() & temporaries
        self.results = assignments.pop(_RESULTS_VARIABLE, self.results)
        self.to_assign = assignments


class PassThrough:
    """Stands in for the driver of a generator expression that has to stay lazy, and so runs as Python would run it."""

    @staticmethod
    def add_result(item: Any) -> Any:
        return item


def is_eager(consumer: Any) -> bool:
    """Whether a comprehension is used up at once. `consumer` is None for one that makes a list."""
    return any(consumer is eager for eager in (None, sum, min, max, list, tuple))


def drive_comprehension(driver: LoopDriver, finished: list[Any]) -> Iterator[tuple[LoopDriver, Any]]:
    """What a rewritten comprehension iterates over. At its end, its results are pushed onto the stack `finished`."""
    with driver:
        for [item] in driver:
            yield driver, item
            driver.continue_if(True)
    finished.append(driver.results)


def _holds_state(variable: str) -> bool:
    return not variable.startswith(GENERATED_PREFIX) or variable.endswith(EXIT_CODE_SUFFIX)


def _calling_context(recorder: Recorder) -> Hashable:
    """Identifies the point that the run has reached, by the branches taken and the calls made so far."""
    frame = recorder.guards.frames[-1]
    return frame.history, frame.call_count


def _has_item(sequence: IndexedSequence, index: int) -> bool:
    """Whether the sequence is long enough. For a dynamic size, asking this adds a guard."""
    return sequence.size is None or bool(sequence.size > index)
