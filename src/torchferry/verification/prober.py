"""Chooses the probes: the inputs on which a file is compared with its reference.

A file that matches on the example can still be wrong: a size or a value may be baked into it, or a branch may be
missing. Each probe aims at such a fault, and there are few, since each costs a run of the model. For an example
`x` with the dynamic axes batch=2 and length=16, they are:

    the example
    other values of x                                 a baked value
    the user's samples, and the script's calls        real data
    inputs on the other side of each guard            a missing branch
    batch=1, batch=3, length=1, length=23             a baked size, one axis at a time
    (1, 1), (3, 23), (4, 34)                          all axes together
    zeros, flat values, padded masks, 100 times       an operator that is wrong at an edge
    values that select nothing                        an operator that fails on no rows
    wider values                                      a wrong clamp, or the tail of an activation function

`probe_sizes` proposes the sizes, and `probe_values` and `edge_values` the values.
It keeps these things true:

- The first probe is the example.
- The reference accepts every probe, so a file that fails on one is at fault.
- The sizes that it chooses are within the plan's limits. Where the reference rejects them all the same, it tries to
  learn another limit (see `learned_limits`).
- Where a probe cannot be made and the check is weaker for it, the user gets a warning.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, InputRejected, ResourcesExhausted, UsageError
from torchferry.core.interface import Limit, Sizes, describe_sizes
from torchferry.shapes import expr
from torchferry.shapes.axes import broken_limit
from torchferry.shapes.domain import Mask
from torchferry.verification import edge_values, learned_limits, probe_sizes, probe_values, variable_values
from torchferry.verification.probes import WIDER_VALUES, Probe, ProbePlan
from torchferry.verification.reference import Reference

#: This many inputs get a probe in which they alone change. Any further ones change only together with all the rest.
_MAX_INPUTS_CHANGED_ALONE = 8
#: How often one goal is tried. Each rejection may teach a limit, which moves the next attempt.
_ATTEMPTS_PER_GOAL = 3


class Prober:
    """Generates the probes for one verification, and runs the reference on each. It can be iterated once."""

    def __init__(self, reference: Reference, plan: ProbePlan, diagnostics: Diagnostics, may_select: bool) -> None:
        """`may_select` says that the number of rows in some tensor may depend on the values."""
        self._diagnostics = diagnostics
        self._may_select = may_select
        self._reference = reference
        self._plan = plan
        self._domain = plan.domain
        self._axes = plan.domain.axes
        self._random = np.random.default_rng(2)
        #: The sizes of all probes so far.
        self._accepted: list[Sizes] = []
        #: Of those with the example's value for each variable. Another value may make other sizes valid.
        self._accepted_like_example: list[Sizes] = []
        #: The sizes that `_probe_near` has tried, whether the reference accepted them or not.
        self._tried: list[Sizes] = []
        #: Those of them at which it gave no outputs, and the sizes at which it runs against a limit's prediction.
        self._failed: list[Sizes] = []
        self._counterexamples: list[Sizes] = []
        #: Why the latest attempt at a probe failed.
        self._failure: InputRejected | None = None
        #: After the last probe: the limits that were learned, but that the plan does not keep.
        self.dropped_limits: list[Limit] = []

    def __iter__(self) -> Iterator[Probe]:
        original_limits = list(self._plan.limits)
        for probe in self._attempts():
            if probe is not None:
                self._accepted.append(self._axes.sizes(probe.feed))
                if not any(self._differs_from_example(probe.feed, name) for name in self._plan.variables):
                    self._accepted_like_example.append(self._accepted[-1])
                yield probe
        if not self._plan.keeps_learned_limits:
            self.dropped_limits = [limit for limit in self._plan.limits if limit not in original_limits]
            self._plan.limits = original_limits

    def unvaried_axes(self) -> list[str]:
        """Returns the dynamic axes that had the example's size in every probe so far."""
        return [
            name for name, size in self._axes.example.items() if all(sizes[name] == size for sizes in self._accepted)
        ]

    def _attempts(self) -> Iterator[Probe | None]:
        """Yields each probe in turn, and None for one that could not be made."""
        reference = self._reference
        yield Probe("the example", reference.example, reference.expected)
        if not self._plan.is_brief:
            for name in list(reference.example)[:_MAX_INPUTS_CHANGED_ALONE]:
                yield self._probe_other_values(name)
        for number, feed in enumerate(reference.samples, 1):
            yield self._probe_sample(number, feed)
        for number, (feed, outputs) in enumerate(reference.observed_calls, 1):
            yield Probe(f"call {number} of the script", feed, outputs, is_given=True)
        for probe in self._plan.guard_probes:
            if not broken_limit(self._plan.limits, self._axes.sizes(probe.feed)):
                yield probe
        if self._plan.is_brief:
            for goal in (probe_sizes.lowest_sizes(self._axes), probe_sizes.next_sizes(self._axes.example)):
                yield self._probe_near(goal, list(self._axes.example))
            return
        if len(reference.example) > 1:
            yield self._probe_at("other values of all inputs", self._axes.example)
        yield from self._probe_each_axis()
        for goal in probe_sizes.goals_for_all_axes(self._domain):
            yield self._probe_near(goal, list(self._axes.example))
        for sizes in self._counterexamples:
            yield self._probe_at(describe_sizes(sizes), sizes)
        small = self._with_example_settings(self._small_feed())
        for name in self._plan.variables:
            for label, feed in variable_values.feeds_with(small, name, variable_values.usual_values(small[name])):
                yield self._first_edge(label, [feed])
        for edge in edge_values.edges(small):
            yield self._probe_edge(edge)
        if self._may_select:
            yield self._probe_empty_selection(small)
        yield self._probe_wider_values(small)

    # Probes of other values

    def _probe_other_values(self, name: str) -> Probe | None:
        feeds = probe_values.with_other_values(self._reference.example, name, self._random)
        probe = self._first_accepted(f"other values of {name}", feeds)
        has_sample = any(self._differs_from_example(sample, name) for sample in self._reference.samples)
        if probe is not None:
            probe.changed = name
        elif self._failure is not None and not isinstance(self._failure, ResourcesExhausted) and not has_sample:
            self._diagnostics.warn(
                f"The model rejected all other values of '{name}' that were tried, so the file may hold the example's. "
                f"Give a sample with other values. {self._failure}"
            )
        return probe

    def _differs_from_example(self, feed: Feed, name: str) -> bool:
        return not np.array_equal(feed[name], self._reference.example[name])

    def _probe_sample(self, number: int, feed: Feed) -> Probe | None:
        """The user says that a sample is valid, so it is an error if it is not."""
        try:
            expected = self._reference.run(feed)
        except ResourcesExhausted as exhaustion:
            self._warn_of_exhaustion(f"sample {number}", exhaustion)
            return None
        except InputRejected as rejection:
            where = origin.of_exception(rejection.__cause__ or rejection)
            raise UsageError(f"The model rejects sample {number}. {rejection}", where) from None
        limit = broken_limit(self._plan.limits, self._axes.sizes(feed))
        if limit is not None:
            raise UsageError(f"Sample {number} is outside what the file is valid for: {limit['text']}.")
        return Probe(f"sample {number}", feed, expected, is_given=True)

    # Probes at the edges

    def _small_feed(self) -> Feed:
        """Returns the example, or if that is costly an input like it, at cheap sizes that the reference accepts."""
        example = self._reference.example
        goal = probe_sizes.goal_for_edges(self._domain)
        sizes = min(self._accepted_like_example, key=lambda accepted: probe_sizes.log_distance(accepted, goal))
        if sizes == self._axes.example:
            return example
        return next(probe_values.resized(example, self._axes, sizes, self._random))

    def _probe_edge(self, edge: edge_values.Edge) -> Probe | None:
        probe = self._first_edge(edge.label, [self._with_example_settings(edge.feed)])
        if probe is not None:
            probe.is_far = edge.is_far
        return probe

    def _first_edge(self, label: str, feeds: Iterable[Feed]) -> Probe | None:
        probe = self._first_accepted(label, feeds)
        if probe is not None:
            probe.is_edge = True
        return probe

    def _with_example_settings(self, feed: Feed) -> Feed:
        return variable_values.with_settings_of(self._reference.example, self._plan.variables, feed)

    def _probe_empty_selection(self, small: Feed) -> Probe | None:
        """Probes the input that leaves the most tensors empty, as when a detector finds nothing."""
        best = None
        most_empty = 0
        for edge in edge_values.that_may_select_nothing(small):
            with contextlib.suppress(InputRejected, ConversionError):
                activations = self._reference.activations(self._with_example_settings(edge.feed))
                empty = sum(not activation.array.size for activation in activations)
                if empty > most_empty:
                    best = edge
                    most_empty = empty
        return None if best is None else self._probe_edge(best)

    def _probe_wider_values(self, small: Feed) -> Probe | None:
        feeds = (probe_values.wider(feed, self._random) for feed in (small, self._reference.example))
        return self._first_edge(WIDER_VALUES, map(self._with_example_settings, filter(None, feeds)))

    # Probes of other sizes

    def _probe_each_axis(self) -> Iterator[Probe | None]:
        """Moves each axis alone: down to its lowest size, and up to an odd one."""
        example = self._axes.example
        lowest = probe_sizes.lowest_sizes(self._axes)
        odd = probe_sizes.odd_sizes(example)
        large = probe_sizes.large_sizes(example)
        for name in example:
            yield self._probe_one_axis(name, size=lowest[name], far_size=lowest[name])
            yield self._probe_one_axis(name, size=odd[name], far_size=large[name] | 1)

    def _probe_one_axis(self, name: str, size: int, far_size: int) -> Probe | None:
        """Moves one axis to `size`. If the example is costly, it first tries `far_size` with the other axes short."""
        example = self._axes.example
        cheap = self._domain.cheap_sizes()
        if cheap != example:
            probe = self._probe_near(cheap | {name: far_size}, [name], learns=False)
            if probe is not None:
                return probe
        return self._probe_near(example | {name: size}, [name])

    def _probe_near(self, goal: Sizes, moving: Sequence[str], learns: bool = True) -> Probe | None:
        """Probes the valid sizes nearest to the goal, among those at which a `moving` axis has moved towards it."""
        example = self._axes.example
        self._domain.add_point(goal, neighbours=False)
        attempts = _ATTEMPTS_PER_GOAL if learns else 1
        for _ in range(attempts):
            eligible = self._valid_points() & self._domain.affordable() & self._points_towards(goal, moving)
            for failed in self._failed:
                eligible &= ~self._domain.at(failed)
            sizes = self._domain.nearest(eligible, goal)
            if sizes is None or sizes in self._tried or sizes in self._accepted:
                return None
            self._tried.append(sizes)

            label = describe_sizes({name: size for name, size in sizes.items() if size != example[name]})
            probe = self._probe_at(label, sizes)
            if probe is not None:
                return probe
            if isinstance(self._failure, ResourcesExhausted):
                return None
            if learns:
                self._failed.append(sizes)
                self._learn_from_rejection(label, sizes)
        return None

    def _points_towards(self, goal: Sizes, moving: Sequence[str]) -> Mask:
        """Returns the points at which any `moving` axis is on the same side of the example as in the goal."""
        points = ~self._domain.everywhere()
        for name in moving:
            start = self._axes.example[name]
            if goal[name] > start:
                points |= self._domain.column(name) > start
            elif goal[name] < start:
                points |= self._domain.column(name) < start
        return points

    def _valid_points(self) -> Mask:
        """Returns the points of the domain that are within the plan's limits."""
        columns = {name: self._domain.column(name) for name in self._domain.names}
        valid = self._domain.everywhere()
        for limit in self._plan.limits:
            with contextlib.suppress(KeyError):  # a stored limit, whose axis has since been fixed or renamed
                valid = np.logical_and(valid, expr.evaluate_json(limit["condition"], columns))
        return valid

    def _learn_from_rejection(self, label: str, rejected: Sizes) -> None:
        """Adds a limit to the plan, if the rejected sizes differ from the example's in one axis only."""
        example = self._axes.example
        moved = [name for name in example if rejected[name] != example[name]]
        if len(moved) != 1:
            return
        name = moved[0]
        reason = self._failure

        on_axis = self._valid_points() & self._domain.affordable()
        for other, size in example.items():
            if other != name:
                on_axis &= self._domain.column(other) == size
        candidates = sorted(self._domain.column(name)[on_axis].tolist())
        search = learned_limits.LimitSearch(name, example, candidates, self._runs_at)
        other_sizes = [probe_sizes.lowest_sizes(self._axes), {other: 2 * size for other, size in example.items()}]
        try:
            limit = search.limit_for(rejected[name], other_sizes)
        except ResourcesExhausted:
            limit = None
        if search.counterexample is not None and search.counterexample not in self._counterexamples:
            self._counterexamples.append(search.counterexample)

        if limit is None or any(broken_limit([limit], sizes) for sizes in self._accepted_like_example):
            self._diagnostics.warn(
                f"The model rejected the input that we made for {label}, and no limit was found that explains it, so "
                f"`valid_for` does not show it. {reason}"
            )
            return
        self._plan.limits = learned_limits.with_limit(self._plan.limits, limit)
        if self._plan.keeps_learned_limits:
            self._diagnostics.warn(
                f"The limit '{limit['text']}' rests on trials: the model rejected the inputs that we made for {name}="
                f"{', '.join(map(str, sorted(search.rejected)))}. It may take other sizes or values outside the limit, "
                f"where the file is not verified. {reason}"
            )

    # Running the reference

    def _runs_at(self, sizes: Sizes) -> bool:
        """Raises ResourcesExhausted, which is no rejection."""
        is_within_ranges = all(
            self._axes.bounds(name)[0] <= size <= self._axes.bounds(name)[1] for name, size in sizes.items()
        )
        if not is_within_ranges or broken_limit(self._plan.limits, sizes):
            return False
        probe = self._probe_at(describe_sizes(sizes), sizes)
        if probe is None and isinstance(self._failure, ResourcesExhausted):
            raise self._failure
        return probe is not None

    def _probe_at(self, label: str, sizes: Sizes) -> Probe | None:
        feeds = probe_values.resized(self._reference.example, self._axes, sizes, self._random)
        return self._first_accepted(label, feeds)

    def _first_accepted(self, label: str, feeds: Iterable[Feed]) -> Probe | None:
        """Returns a probe for the first input on which the reference runs, preferring one that brings no NaN."""
        self._failure = None
        with_nan = None
        for feed in feeds:
            try:
                outputs = self._reference.run(feed)
            except ResourcesExhausted as exhaustion:
                self._failure = exhaustion
                self._warn_of_exhaustion(label, exhaustion)
                break
            except InputRejected as rejection:
                self._failure = rejection
                continue
            in_example = self._reference.expected
            if not any(
                np.isnan(array).any() and not np.isnan(in_example[name]).any() for name, array in outputs.items()
            ):
                return Probe(label, feed, outputs)
            with_nan = with_nan or Probe(label, feed, outputs, is_edge=True)
        return with_nan

    def _warn_of_exhaustion(self, label: str, exhaustion: ResourcesExhausted) -> None:
        self._diagnostics.warn(
            f"The model ran out of memory or time on {label}, so the file is not verified there. {exhaustion}"
        )
