"""Detects models that change when they are called. A file keeps no state, so it has to stand for one state of them.

Outputs alone do not show state: a delay line or a counter may take any number of calls to have an effect. So each
place that a call writes, on any traced path, counts as state, unless it is shown to be one of these:

    self.grid = make_grid(h, w)      a cache: it depends neither on the input's values nor on the calls before,
                                     and calls on other sizes still give the outputs of a first call
    self.last_attention = weights    unread: no later call reads it before assigning it (`state_reads`)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import list_briefly
from torchferry.sources.access_paths import ABSENT
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.snapshot import Place
from torchferry.verification import probe_values, state_reads, variable_values
from torchferry.verification.state_reads import call
from torchferry.verification.tolerance import differing_outputs

#: Inputs this many times as large move a running maximum or minimum, which may pass for a value that is set up once.
_LOUD_SCALES = (1e3, -1e3)


def check_for_state(bound_model: BoundModel) -> None:
    """Chooses the state that the file stands for. That is the model's first call, with one exception.

    A model may initialize itself from its first input, as ActNorm does. Then a call on the example changes the outputs
    for another input, but no call changes those for the example. The file holds it as the example leaves it.
    """
    if not bound_model.mutates_state:
        return
    example = bound_model.example
    other = _other_call(bound_model, bound_model.axes.example)
    if other is None:
        return
    other_feed, other_as_first_call = other
    with bound_model.isolated_run():
        example_as_first_call = call(bound_model, example)
        if differ(call(bound_model, example), example_as_first_call):
            return
        if not differ(call(bound_model, other_feed), other_as_first_call):
            return
        for scale in _LOUD_SCALES:
            loud = {name: _scaled(array, scale) for name, array in example.items()}
            call(bound_model, variable_values.with_settings_of(example, bound_model.variables, loud))
        if differ(call(bound_model, example), example_as_first_call):
            return
    bound_model.warm_up()
    bound_model.diagnostics.warn(
        "The model sets itself up from its first input. The file holds it as the example leaves it."
    )


def warn_of_state(bound_model: BoundModel) -> None:
    """Warns of what one call hands to the next, or back through its arguments. It needs the traces of all paths."""
    state = []
    if bound_model.mutates_state or any(traced.writes for traced in bound_model.traced_calls):
        state = StateSearch(bound_model).run()
    if state:
        bound_model.diagnostics.warn(
            f"The model keeps state from one call to the next, in {_listed(state)}. The file keeps none: it computes "
            "the first call. To carry the state, pass --stateful."
        )
    remedy = "If the next call needs the new value, pass --stateful."
    warn_of_changed_arguments(list(bound_model.changed_arguments), remedy, bound_model.diagnostics)


def warn_of_changed_arguments(names: Sequence[str], remedy: str, diagnostics: Diagnostics) -> None:
    if names:
        diagnostics.warn(f"The model changes its argument {_listed(names)} in place. The file does not. {remedy}")


class StateSearch:
    """Finds the places in which one model keeps state."""

    def __init__(self, bound_model: BoundModel) -> None:
        self.bound_model = bound_model
        #: Every place that some call wrote, by name.
        self.places: dict[str, Place] = {}
        #: Those of them that are no caches.
        self.suspects: set[str] = set()
        #: Those of them that a plain call was seen to change.
        self.changed: set[str] = set()
        #: Calls in a row of which the last failed, or gave other outputs than a first call. Empty if none did.
        self.drifting_calls: list[Feed] = []
        #: Whether there is a path that no known input takes, so that only the code can say what it reads.
        self.goes_by_code = any(traced.was_forced for traced in bound_model.traced_calls)

    def run(self) -> list[str]:
        self.watch_calls()
        return self.places_that_are_read() or self.blame_for_drift()

    def watch_calls(self) -> None:
        """Finds the places that are written, and those of them that are no caches."""
        self._judge_traces()
        self._judge_repeated_calls(self.feed_for_each_path())
        self._suspect_hidden_assignments()
        for name, place in list(self.places.items()):
            if place.path[0] in self.bound_model.call.values:
                self.bound_model.changed_arguments[place.path[0]] = None
                del self.places[name]
            elif self.ignores(place):
                del self.places[name]

    def places_that_are_read(self) -> list[str]:
        suspects = {name: place for name, place in self.places.items() if name in self.suspects}
        state: set[str] = set()
        if self.goes_by_code:
            read = state_reads.names_read_by_code(self.bound_model)
            state |= {name for name, place in suspects.items() if place.variable in read}
        for feed in self.feed_for_each_path():
            unread = {name: place for name, place in suspects.items() if name not in state}
            state |= state_reads.read_places(self.bound_model, feed, unread)
        return [name for name in self.places if name in state]

    def ignores(self, place: Place) -> bool:
        """A subclass may leave some places out of the search."""
        return False

    def blame_for_drift(self) -> list[str]:
        """Names the state when the outputs drift, though each place looks like a cache or seems to be unread."""
        if not self.drifting_calls:
            return []
        # A backward pass adds to the gradients that the call before has left.
        return [*self.places, ".grad"] if self.bound_model.gradient_use.is_seen else list(self.places)

    def feed_for_each_path(self) -> list[Feed]:
        """The example, and the other inputs that were traced as they run."""
        feeds = [self.bound_model.example]
        for traced in self.bound_model.traced_calls:
            if not traced.was_forced and not any(traced.feed is feed for feed in feeds):
                feeds.append(traced.feed)
        return feeds

    def _judge_traces(self) -> None:
        """A cache holds no values of an input, and does not wait for values that no input is known to have."""
        written_for_real: set[str] = set()
        for traced in self.bound_model.traced_calls:
            self.places |= traced.writes
            self.suspects |= traced.holding_input_values
            if not traced.was_forced:
                written_for_real |= traced.writes.keys()
        self.suspects |= self.places.keys() - written_for_real

    def _judge_repeated_calls(self, feeds: Sequence[Feed]) -> None:
        """A cache holds the same after each call of the same sizes, and changes no output at any size."""
        bound_model = self.bound_model
        first_calls = []
        for feed in feeds:
            with bound_model.isolated_run():
                first_calls.append((feed, call(bound_model, feed)))
                contents = self._contents()
                if differ(call(bound_model, feed), first_calls[-1][1]):
                    self.drifting_calls = self.drifting_calls or [feed, feed]
                self._suspect_changes(contents)

        axes = bound_model.axes
        larger = {label: int(min(2 * size, axes.bounds(label)[1])) for label, size in axes.example.items()}
        other_values = _other_call(bound_model, axes.example)
        other_sizes = _other_call(bound_model, larger) if larger != axes.example else None
        with bound_model.isolated_run():
            call(bound_model, bound_model.example)
            contents = self._contents()
            calls = [bound_model.example]
            if other_values is not None:
                self._call_again(calls, *other_values)
                self._suspect_changes(contents)
            for later_call in (other_sizes, *reversed(first_calls), *first_calls[1:]):
                if later_call is not None:
                    self._call_again(calls, *later_call)
            self._contents()

    def _suspect_hidden_assignments(self) -> None:
        """`self.longest = max(self.longest, n)` may change nothing at the sizes that ran, but a trace shows it."""
        assigned = {name for name, place in self.places.items() if place.step is not ABSENT}
        self.suspects |= assigned - self.changed

    def _call_again(self, calls: list[Feed], feed: Feed, as_first_call: Outputs | None) -> None:
        """A cache that was built for other sizes may make the call fail. That gives nobody a wrong result."""
        outputs = call(self.bound_model, feed)
        calls.append(feed)
        if outputs is not None and differ(outputs, as_first_call):
            self.drifting_calls = self.drifting_calls or list(calls)

    def _contents(self) -> dict[str, Any]:
        """A digest of each place that has been written since the snapshot."""
        snapshot = self.bound_model.snapshot
        writes = snapshot.writes()
        self.places |= writes
        self.changed |= writes.keys()
        return {name: snapshot.digest(place) for name, place in writes.items()}

    def _suspect_changes(self, before: dict[str, Any]) -> None:
        after = self._contents()
        self.suspects |= {name for name in before | after if before.get(name) != after.get(name)}


def _other_call(bound_model: BoundModel, sizes: Mapping[str, int]) -> tuple[Feed, Outputs] | None:
    """Returns an input of these sizes with other values, if the model accepts one, and its outputs in a first call."""
    for feed in probe_values.resized(bound_model.example, bound_model.axes, dict(sizes), np.random.default_rng(4)):
        with bound_model.isolated_run():
            outputs = call(bound_model, feed)
        if outputs is not None:
            return feed, outputs
    return None


def differ(outputs: Outputs | None, expected: Outputs | None) -> bool:
    """Whether a call went otherwise than a first call that succeeded."""
    if expected is None:
        return False
    return outputs is None or bool(differing_outputs(outputs, expected))


def _scaled(array: np.ndarray, scale: float) -> np.ndarray:
    return np.asarray(array * scale, array.dtype) if array.dtype.kind == "f" else array


def _listed(names: Sequence[str]) -> str:
    return list_briefly(f"`{name}`" for name in names)
