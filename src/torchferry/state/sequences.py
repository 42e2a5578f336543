"""Makes the sequences of calls that a model with state is run through.

    the example, over and over      until no new form comes, and every guard on a counter has had each outcome
    the samples, or a script's      in their order
    other sizes                     from the first call on, and from one call to the next

A counter that is far from its next guard is set forward to just before it, so that `if self.calls > 10**6:` costs as
few calls as `> 10`. A call that the model rejects is left out, and the next one gets the state from before it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized

import numpy as np

from torchferry.capture.trace import Trace
from torchferry.core.arrays import Feed
from torchferry.core.errors import InputRejected, UsageError
from torchferry.core.interface import Sizes, describe_sizes
from torchferry.sources.access_paths import AccessPath
from torchferry.state.arguments import ModelWithState
from torchferry.state.counters import CounterGuards, Outcomes, Trend
from torchferry.state.growing_lists import UnevenItems
from torchferry.state.observations import Observation, Observations
from torchferry.state.places import StatePlaces
from torchferry.state.step_model import StepModel
from torchferry.verification import probe_values
from torchferry.verification.call_sequences import CallSequence, PlannedCall

#: A trend shows after three calls, and a fourth has the state of a call that itself had an ordinary state.
_FEWEST_CALLS = 4
#: A guard that is at most this many calls away is reached by making them all.
_MOST_CALLS_TO_A_GUARD = 32
#: Counters are set to this many calls before a guard, so that the file itself crosses it.
_RUN_UP = 2
#: Guards such as `calls % 7` and `calls % 11` have many combinations, of which this many calls show the first.
_MOST_CALLS = 256
#: One for the example's sizes, and the rest for those of other paths.
_MOST_LONG_SEQUENCES = 8
#: The last call comes this many later, for arithmetic such as `calls // 10_000`, which has no guard.
_DISTANT_CALLS = 20_000
#: A list that gets an item on every tenth call then holds several.
_MIXED_CALLS = 64
#: Tables are often made for at least some round size, and for more only when an input needs that.
_DISTANT_SIZES = (16, 65, 257, 1025)
#: An input of a distant size has at most this many elements, which keeps its run short.
_MOST_ELEMENTS = 2**16


def rehearse(model: ModelWithState, places: StatePlaces, observations: Observations) -> set[AccessPath]:
    """Watches the state in plain runs, so that the first layout is nearly always the last.

    Returns the paths of the lists that some call has shortened.
    """
    shortened = set()
    repeated = itertools.cycle(_like_the_example(model))
    for feeds in (*(feeds for _, feeds in _finite_sequences(model)), repeated):
        forms = []
        lists: Mapping[AccessPath, Sized] = {}
        with contextlib.suppress(InputRejected, UnevenItems), model.isolated_run():
            for number, feed in enumerate(feeds, 1):
                model.evaluate(feed)
                state = places.read()
                observation = Observation.of(state)
                observations.add(observation)
                before = lists
                lists = observation.lists()
                shortened |= {path for path in before if len(lists.get(path, ())) < len(before[path])}
                if feeds is repeated and number >= _FEWEST_CALLS and state.form in forms:
                    break
                forms.append(state.form)
    return shortened


def rehearse_while_growing(model: ModelWithState, places: StatePlaces, observations: Observations) -> None:
    """Goes on for as long as new forms come now and then. Capture would find only one of them in each attempt."""
    forms = set()
    calls_to_go = _MOST_CALLS_TO_A_GUARD
    with contextlib.suppress(InputRejected, UnevenItems), model.isolated_run():
        for feed in itertools.cycle(_like_the_example(model)):
            model.evaluate(feed)
            state = places.read()
            calls_to_go -= 1
            if state.form not in forms:
                forms.add(state.form)
                observations.add(Observation.of(state))
                calls_to_go = _MOST_CALLS_TO_A_GUARD
            if not calls_to_go:
                return


def after_mixed_sizes(model: ModelWithState, places: StatePlaces) -> list[Observation]:
    """The states in a run whose sizes keep changing, for each axis on which the model accepts that.

    Those show whether the items of a list may differ in size, even if only some of the calls add one.
    """
    seen = []
    random = np.random.default_rng(9)
    for _, feeds in _sequences_on_other_sizes(model):
        run = []
        with contextlib.suppress(InputRejected, UnevenItems), model.isolated_run():
            for index in random.integers(len(feeds), size=_MIXED_CALLS):
                model.evaluate(feeds[index])
                run.append(Observation.of(places.read()))
            seen += run
    return seen


def _like_the_example(model: ModelWithState) -> list[Feed]:
    """The example, and two inputs of its sizes with other values."""
    random = np.random.default_rng(6)
    others = [_resized(model, model.axes.example, random) for _ in range(2)]
    return [model.example, *filter(None, others)]


def _resized(model: ModelWithState, sizes: dict[str, int], random: probe_values.Random) -> Feed | None:
    """An input that the model accepts in a first call. Variables keep the example's values."""
    settings = {name: model.example[name] for name in model.variables}
    for feed in probe_values.resized(model.example, model.axes, sizes, random):
        with contextlib.suppress(InputRejected):
            model.run(feed | settings)
            return feed | settings
    return None


def size_ladder(model: ModelWithState, label: str) -> list[Feed]:
    """Inputs on which one axis grows from the smallest size to the largest that is quick to run."""
    size = model.axes.example[label]
    lowest, highest = model.axes.bounds(label)
    elements_per_size = sum(array.size for array in model.example.values()) / max(size, 1)
    distant = [other for other in _DISTANT_SIZES if other * elements_per_size <= _MOST_ELEMENTS]
    sizes = {int(min(max(other, lowest), highest)) for other in (1, size, 2 * size, *distant)}
    random = np.random.default_rng(8)
    feeds = (_resized(model, model.axes.example | {label: other}, random) for other in sorted(sizes))
    return list(filter(None, feeds))


def _finite_sequences(model: ModelWithState) -> Iterator[tuple[str, list[Feed]]]:
    """Yields lists of inputs, each with the words that describe its calls."""
    if model.samples:
        yield "of the example and the samples", [model.example, *model.samples]
    if model.observed_calls:
        yield "of the script", [feed for feed, _ in model.observed_calls]
    yield from _sequences_on_other_sizes(model)


def _sequences_on_other_sizes(model: ModelWithState) -> Iterator[tuple[str, list[Feed]]]:
    example = model.example
    random = np.random.default_rng(7)
    for label, size in model.axes.example.items():
        lowest, highest = model.axes.bounds(label)
        other_sizes = [other for other in (2 * size or 1, size // 2) if lowest <= other <= highest]
        feeds = (_resized(model, model.axes.example | {label: other}, random) for other in other_sizes)
        feed = next(filter(None, feeds), None)
        if feed is not None:
            sizes = describe_sizes({label: model.axes.sizes(feed)[label]})
            yield f"of a sequence that starts at {sizes}", [feed, feed, example, example, feed]


class Planner:
    """Plans the sequences for one step model, by running it on its own state."""

    def __init__(self, step: StepModel) -> None:
        self._step = step
        self._scalars = [each.input for each in step.layout.tensors if each.is_scalar]
        self._guards = CounterGuards([], [], [])
        #: The inputs that each long sequence goes round, by the words that describe its calls.
        self._inputs = {"": _like_the_example(step.own)}
        #: The whole input of each call that may take a path of its own, by the call's label.
        self._milestones: dict[str, Feed] = {}
        self._finite = [self._plan_finite(words, feeds) for words, feeds in _finite_sequences(step.own)]
        self._finite += self._plan_left_out_samples()
        self._long = self._plan_long()

    @property
    def sequences(self) -> list[CallSequence]:
        return [*self._long, *self._finite]

    def real_inputs(self, traces: Sequence[Trace], open_sizes: Sequence[Sizes]) -> dict[str, Feed]:
        """For the explorer: calls that cross the guards of these traces, so that it need not force those."""
        tests = [guard.expression for trace in traces for guard in trace.guards() if guard.expression.kind is bool]
        guards = CounterGuards(dict.fromkeys(tests), self._scalars, self._step.axes.example)
        has_more_inputs = any(test.data_dependent for test in guards.tests) and self._add_inputs(open_sizes)
        if guards.tests != self._guards.tests or has_more_inputs:
            self._guards = guards
            self._long = self._plan_long()
        return dict(self._milestones)

    def _add_inputs(self, open_sizes: Sequence[Sizes]) -> bool:
        """Gives these sizes long sequences too, as resizing would not keep a counter in step with the sizes."""
        own = self._step.own
        count = len(self._inputs)
        for all_sizes in open_sizes:
            sizes = {label: all_sizes.get(label, size) for label, size in own.axes.example.items()}
            words = f" at {describe_sizes(sizes)}"
            if sizes != own.axes.example and words not in self._inputs and len(self._inputs) < _MOST_LONG_SEQUENCES:
                feed = _resized(own, sizes, np.random.default_rng(count))
                self._inputs[words] = [] if feed is None else [feed]
        return len(self._inputs) > count

    def _plan_finite(self, words: str, feeds: Iterable[Feed]) -> CallSequence:
        step = self._step
        given = [*step.own.samples, *(feed for feed, _ in step.own.observed_calls)]
        calls: CallSequence = []
        state = step.first_state
        for feed in feeds:
            with contextlib.suppress(InputRejected):
                outputs = step.run(feed | state)
                label = f"call {len(calls) + 1} {words}"
                calls.append(PlannedCall(label, feed, is_given=any(feed is other for other in given)))
                if len(calls) in (2, 3):  # the first with a state of these sizes, and the first with other sizes
                    self._milestones[label] = feed | state
                state = step.next_state(outputs)
        return calls

    def _plan_left_out_samples(self) -> Iterator[CallSequence]:
        """A sample that cannot follow the one before, as when its size differs, starts a sequence of its own."""
        planned = [call.feed for sequence in self._finite for call in sequence]
        for number, sample in enumerate(self._step.own.samples, 1):
            if not any(sample is feed for feed in planned):
                sequence = self._plan_finite(f"of sample {number}", [sample, sample])
                if not sequence:
                    raise UsageError(f"The model rejects sample {number}, in its turn and as a first call.")
                yield sequence

    def _plan_long(self) -> list[CallSequence]:
        sequences = []
        for words, inputs in self._inputs.items():
            run = _LongRun(self._step, self._guards, self._scalars, words)
            run.make_calls(inputs)
            sequences.append(run.calls)
            self._milestones = run.milestones | self._milestones
            if not words:
                self._milestones |= run.other_counters()
        return sequences


class _LongRun:
    """Calls a step until its forms, and the outcomes of the guards on its counters, only repeat."""

    def __init__(self, step: StepModel, guards: CounterGuards, scalars: Sequence[str], words: str) -> None:
        self._step = step
        self._guards = guards
        self._scalars = scalars
        self._words = words
        self.calls: CallSequence = []
        #: The whole input of each call that was the first with its form and its outcomes, by label.
        self.milestones: dict[str, Feed] = {}
        #: For each form, by its number: the outcomes seen so far, and the whole input of its first call.
        self._seen: dict[int, set[Outcomes]] = collections.defaultdict(set)
        self._first_in_form: dict[int, Feed] = {}
        #: The counters and the sizes before each call since the last jump.
        self._history: list[dict[str, float]] = []

    def make_calls(self, inputs: Sequence[Feed]) -> None:
        state = self._step.first_state
        number = 0
        calls_to_go = _FEWEST_CALLS
        for feed in itertools.islice(itertools.cycle(inputs), _MOST_CALLS):
            self._history.append(self._numbers_in(feed | state))
            form = self._step.layout.forms.index(self._step.layout.facts_for(list(state.values())))
            skipped = 0 if calls_to_go > 0 else self._calls_to_skip(form)
            is_last = skipped is None
            if skipped is None:
                skipped = _DISTANT_CALLS
            jump = self._jump(state, skipped)
            if is_last and (not jump or self._words or self._is_growing()):
                return
            whole_feed = feed | state | jump
            if jump:
                self._history = [self._numbers_in(whole_feed)]
                calls_to_go = _FEWEST_CALLS
            try:
                state = self._step.next_state(self._step.run(whole_feed))
            except InputRejected:
                return
            number += 1 + skipped
            self.calls.append(PlannedCall(f"call {number}{self._words}", feed, jump, is_far=is_last))
            if is_last:
                return
            calls_to_go -= 1
            if self._note_if_new(form, whole_feed, self.calls[-1].label):
                calls_to_go = max(calls_to_go, 1)  # the next call gets what this one leaves

    def other_counters(self) -> dict[str, Feed]:
        """Pairs each form with each milestone's counters. The file has paths for those, though no call gets there."""
        known = dict(self.milestones)
        for form, feed in self._first_in_form.items():
            for label, other in known.items():
                counters = {name: other[name] for name in self._scalars if other[name].shape == feed[name].shape}
                self._note_if_new(form, feed | counters, f"the counters of {label} in form {form}")
        return {label: feed for label, feed in self.milestones.items() if label not in known}

    def _note_if_new(self, form: int, feed: Feed, label: str) -> bool:
        outcomes = self._guards.outcomes(_trends([self._numbers_in(feed)]))
        if outcomes in self._seen[form]:
            return False
        self._seen[form].add(outcomes)
        self._first_in_form.setdefault(form, feed)
        self.milestones[label] = feed
        return True

    def _numbers_in(self, feed: Feed) -> dict[str, float]:
        """The value of each input of one element, or 0 while it is empty, and the size of each axis."""
        numbers = {name: float(feed[name].sum()) for name in self._scalars}
        return numbers | self._step.axes.sizes(feed)

    def _calls_to_skip(self, form: int) -> int | None:
        """None if nothing new is to come. A size cannot be set forward, so a far guard on one is left to its probe."""
        trends = _trends(self._history)
        seen = self._seen[form]
        if not seen or self._guards.calls_until_new(trends, seen, _MOST_CALLS_TO_A_GUARD) is not None:
            return 0
        sizes = {label: Trend(trends[label].value, 0) for label in self._step.axes.example}
        ahead = self._guards.calls_until_new(trends | sizes, seen, most=None)
        return None if ahead is None else max(ahead - _RUN_UP, 0)

    def _is_growing(self) -> bool:
        """A counter beside a growing tensor may well be a size, as that of a mask over all tokens so far is."""
        trends = _trends(self._history)
        return any(trends[label].step for label in self._step.axes.example)

    def _jump(self, state: Feed, calls: int) -> Feed:
        """The values that the counters will have after so many calls."""
        trends = _trends(self._history)
        jump = {}
        for name in self._scalars:
            value, step = trends[name]
            if calls and step:
                jump[name] = np.full(state[name].shape, value + step * calls).astype(state[name].dtype)
        return jump


def _trends(history: Sequence[dict[str, float]]) -> dict[str, Trend]:
    """A number has a step if the last two calls changed it by about as much, as they do a slow decay."""
    trends = {name: Trend(value, 0) for name, value in history[-1].items()}
    if len(history) < 3:
        return trends
    for name, value in history[-1].items():
        step = value - history[-2][name]
        if math.isfinite(step) and math.isclose(step, history[-2][name] - history[-3][name], rel_tol=0.05):
            trends[name] = Trend(value, step)
    return trends
