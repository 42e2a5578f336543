"""Finds the places in which a step still keeps state of its own, and which therefore have to be lifted too."""

from __future__ import annotations

import collections
from collections.abc import Callable

import torch

from torchferry.core.arrays import Outputs
from torchferry.sources import access_paths
from torchferry.sources.access_paths import ABSENT, Attribute
from torchferry.sources.saved_state import SavedContainer, SavedFields, SavedOpaque, SavedTensor
from torchferry.sources.snapshot import Place
from torchferry.state.step_model import StepModel
from torchferry.verification import state_reads
from torchferry.verification.model_state import StateSearch, differ


class UnliftedState(StateSearch):
    """The search behind the warning about state, but with more care, since here a file rests on its answer."""

    def __init__(self, step: StepModel) -> None:
        super().__init__(step)
        self._step = step
        self._tallies = state_reads.names_only_added_to(step)

    def find(self) -> list[Place]:
        step = self._step
        has_traced_writes = any(not self.ignores(place) for call in step.traced_calls for place in call.writes.values())
        if not has_traced_writes and not self._plain_call_writes():
            return []
        self.goes_by_code |= step.missed_state
        self.watch_calls()
        names = self._causes_of_drift() or self.places_that_are_read() or self.blame_for_drift()
        if not names and self.goes_by_code:
            names = self._doubtful_caches()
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
            outputs = self._last_outputs(_rewinder(place))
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


def _rewinder(place: Place) -> Callable[[], object]:
    """Returns a function that gives a place the contents that it has now."""
    if place.step is not ABSENT:
        return SavedFields(place.path, place.holder, [place.step].copy).restore
    if isinstance(place.holder, torch.Tensor):
        return SavedTensor(place.path, place.holder).restore
    if isinstance(place.holder, list | set | collections.deque):
        return SavedContainer(place.path, place.holder).restore
    return SavedOpaque(place.path, place.holder).restore
