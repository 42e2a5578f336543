"""Finds the places in which a step still keeps state of its own, and which therefore have to be lifted too."""

from __future__ import annotations

import collections
from collections.abc import Callable

import torch

from torchferry.capture.trace_session import TraceOptions
from torchferry.core.arrays import Feed, Outputs
from torchferry.sources import access_paths
from torchferry.sources.access_paths import ABSENT, Attribute
from torchferry.sources.snapshot import Place
from torchferry.state import sequences
from torchferry.state.later_calls import LaterCalls, rewinder
from torchferry.state.step_model import StepModel
from torchferry.verification import state_reads
from torchferry.verification.model_state import StateSearch, differ


class UnliftedState(StateSearch):
    """The search behind the warning about state, but with more care, since here a file rests on its answer."""

    def __init__(self, step: StepModel) -> None:
        super().__init__(step)
        self._step = step
        self._tallies = state_reads.names_only_added_to(step)

    def find(self, captured_with: TraceOptions | None) -> list[Place]:
        """With the options of a capture that has succeeded, it goes on to trace later calls."""
        step = self._step
        has_traced_writes = any(not self.ignores(place) for call in step.traced_calls for place in call.writes.values())
        if not has_traced_writes and not self._plain_call_writes():
            return []
        self.goes_by_code |= step.missed_state
        self.watch_calls()
        names = self._causes_of_drift() or self.places_that_are_read() or self.blame_for_drift()
        if not names and self.goes_by_code:
            names = self._doubtful_caches()
        if not names and captured_with is not None:
            names = self._state_in_later_calls(captured_with)
        return [self.places[name] for name in names if name in self.places]

    def ignores(self, place: Place) -> bool:
        """Besides those that are lifted, a number that the code only adds to, such as a count of a cache's misses."""
        if self._step.places.includes(place):
            return True
        is_attribute = place.step is not ABSENT and isinstance(place.path[-1], Attribute)
        return is_attribute and place.variable in self._tallies and _holds_number(place)

    def _causes_of_drift(self) -> list[str]:
        """The places that change the drifting call's outputs when they are put back before it. A cache does not.

        These are lifted first, as their effect would hide which of the others are read. Half of a cache that is put
        back may make the call fail, so a failure counts only against a place that is no cache.
        """
        if not self.drifting_calls:
            return []
        drifted = self._last_outputs(lambda: None)
        causes = []
        for name, place in self.places.items():
            outputs = self._last_outputs(rewinder(place))
            if outputs is None:
                is_cause = drifted is not None and name in self.suspects
            else:
                is_cause = drifted is None or differ(outputs, drifted)
            if is_cause:
                causes.append(name)
        return causes

    def _last_outputs(self, before_last_call: Callable[[], object]) -> Outputs | None:
        *earlier, last = self.drifting_calls
        with self._step.isolated_run():
            for feed in earlier:
                state_reads.call(self._step, feed)
            before_last_call()
            return state_reads.call(self._step, last)

    def _state_in_later_calls(self, options: TraceOptions) -> list[str]:
        read = state_reads.names_read_by_code(self._step)
        snapshot = self._step.snapshot
        places = {name: place for name, place in self.places.items() if snapshot.variables_of(place) & read}
        if not places:
            return []
        names = LaterCalls(self._step, options, self.feed_for_each_path(), places, self.suspects).find_state()
        if names:
            return names
        self._call_on_distant_sizes()
        return self._causes_of_drift() or self.blame_for_drift()

    def _call_on_distant_sizes(self) -> None:
        """Looks for drift from a table that is made for one size and used for others, as `table[:n]` is."""
        step = self._step
        for label in step.own.axes.example:
            feeds = sequences.size_ladder(step.own, label)
            first_calls = []
            for feed in feeds:
                with step.isolated_run():
                    whole_feed = feed | step.first_state
                    first_calls.append((whole_feed, state_reads.call(step, whole_feed)))
            for order in (first_calls, first_calls[::-1]):
                calls: list[Feed] = []
                with step.isolated_run():
                    for feed, outputs in order:
                        self._call_again(calls, feed, outputs)

    def _plain_call_writes(self) -> bool:
        with self._step.isolated_run():
            state_reads.call(self._step, self._step.example)
            return not all(map(self.ignores, self._step.snapshot.writes().values()))

    def _doubtful_caches(self) -> list[str]:
        """No run shows what a forced path makes of a place. So where that is unlike a cache, it counts as state.

        A cache has a tensor, and the input's sizes alone decide whether a first call fills it.
        """
        with self._step.isolated_run():
            for feed in self.feed_for_each_path():
                state_reads.call(self._step, feed)
            snapshot = self._step.snapshot
            with_tensors = {
                place.path[:-1]
                for place in self.places.values()
                if any(isinstance(leaf, torch.Tensor) for leaf in snapshot.leaves_at(place))
            }
        read = state_reads.names_read_by_code(self._step)
        writes_by_sizes = collections.defaultdict(list)
        for call in self._step.traced_calls:
            if not call.was_forced:
                writes_by_sizes[tuple(self._step.own.axes.sizes(call.feed).values())].append(set(call.writes))
        sometimes = {
            name for writes in writes_by_sizes.values() for name in set.union(*writes) - set.intersection(*writes)
        }
        candidates = {name: place for name, place in self.places.items() if place.variable in read}
        return [name for name, place in candidates.items() if name in sometimes or place.path[:-1] not in with_tensors]


def _holds_number(place: Place) -> bool:
    return isinstance(access_paths.read(place.holder, place.step), int | float)
