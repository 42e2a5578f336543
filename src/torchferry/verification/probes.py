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
    wider values                                      a wrong clamp, or the tail of an activation function

This module chooses the sizes, and `probe_values` the values. It keeps these things true:

- The first probe is the example.
- The reference accepts every probe, so a file that fails on one is at fault.
- The sizes that it chooses are within the plan's limits. Where the reference rejects them all the same, it tries to
  learn another limit (see `learned_limits`).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torchferry.core import origin
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected, MismatchError, UsageError
from torchferry.core.interface import Limit, Sizes, describe_sizes
from torchferry.shapes import expr
from torchferry.shapes.axes import broken_limit
from torchferry.shapes.domain import Domain, Mask
from torchferry.verification import learned_limits, probe_values
from torchferry.verification.reference import Reference

#: This many inputs get a probe in which they alone change. Any further ones change only together with all the rest.
_MAX_INPUTS_CHANGED_ALONE = 8
#: How often one goal is tried. Each rejection may teach a limit, which moves the next attempt.
_ATTEMPTS_PER_GOAL = 3


@dataclass
class Probe:
    """An input with the reference's outputs for it, both under the reference's names."""

    #: Describes it in messages, such as "the example" or "sample 2".
    label: str
    feed: Feed
    expected: Outputs
    #: The name of the input, if the probe was made by changing only that one in the example.
    changed: str | None = None
    #: Whether it is real data from the user, other than the example.
    is_given: bool = False

    def tensors(self) -> Outputs:
        """Returns its inputs and expected outputs together.

        A file's input can be an output of the reference, as in a stand-in graph or a file that was cut, and the
        other way around.
        """
        return self.feed | self.expected


@dataclass
class ProbePlan:
    """What is known about the valid inputs when verification starts. The `Baseline` owns it."""

    domain: Domain
    #: The sizes for which the file is valid. The `Prober` adds the limits that it learns.
    limits: list[Limit]
    #: Inputs on the other sides of the guards, which capture found.
    guard_probes: list[Probe]
    #: Whether learned limits are kept for the file. Otherwise they only guide the later probes.
    keeps_learned_limits: bool = True

    def add_stored_limits(self, stored: list[Limit]) -> None:
        """Adds the limits that a file stores, so that it is probed only where it claims to be valid."""
        for limit in stored:
            try:
                holds = expr.evaluate_json(limit["condition"], self.domain.axes.example)
            except KeyError:  # its axes have since been fixed or renamed
                continue
            if not holds:
                raise MismatchError(f"The example is outside what the file is valid for: {limit['text']}.")
            if all(limit["text"] != known["text"] for known in self.limits):
                self.limits.append(limit)


class Prober:
    """Generates the probes for one verification, and runs the reference on each. It can be iterated once."""

    def __init__(self, reference: Reference, plan: ProbePlan) -> None:
        self._reference = reference
        self._plan = plan
        self._domain = plan.domain
        self._axes = plan.domain.axes
        self._random = np.random.default_rng(2)
        #: The sizes of all probes so far.
        self._accepted: list[Sizes] = []
        #: The sizes that `_probe_near` has tried, whether the reference accepted them or not.
        self._tried: list[Sizes] = []
        #: After the last probe: the limits that were learned, but that the plan does not keep.
        self.dropped_limits: list[Limit] = []

    def __iter__(self) -> Iterator[Probe]:
        original_limits = list(self._plan.limits)
        for probe in self._attempts():
            if probe is not None:
                self._accepted.append(self._axes.sizes(probe.feed))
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
        for name in list(reference.example)[:_MAX_INPUTS_CHANGED_ALONE]:
            yield self._probe_other_values(name)
        for number, feed in enumerate(reference.samples, 1):
            yield self._probe_sample(number, feed)
        for number, (feed, outputs) in enumerate(reference.observed_calls, 1):
            yield Probe(f"call {number} of the script", feed, outputs, is_given=True)
        for probe in self._plan.guard_probes:
            if not broken_limit(self._plan.limits, self._axes.sizes(probe.feed)):
                yield probe
        if len(reference.example) > 1:
            yield self._probe_at("other values of all inputs", self._axes.example)
        yield from self._probe_each_axis()
        for goal in self._goals_for_all_axes():
            yield self._probe_near(goal, list(self._axes.example))
        yield self._probe_wider_values()

    # Probes of other values

    def _probe_other_values(self, name: str) -> Probe | None:
        feeds = probe_values.with_other_values(self._reference.example, name, self._random)
        probe = self._first_accepted(f"other values of {name}", feeds)
        if probe is not None:
            probe.changed = name
        return probe

    def _probe_sample(self, number: int, feed: Feed) -> Probe:
        """The user says that a sample is valid, so it is an error if it is not."""
        try:
            expected = self._reference.run(feed)
        except InputRejected as rejection:
            where = origin.of_exception(rejection.__cause__ or rejection)
            raise UsageError(f"The model rejects sample {number}. {rejection}", where) from None
        limit = broken_limit(self._plan.limits, self._axes.sizes(feed))
        if limit is not None:
            raise UsageError(f"Sample {number} is outside what the file is valid for: {limit['text']}.")
        return Probe(f"sample {number}", feed, expected, is_given=True)

    def _probe_wider_values(self) -> Probe | None:
        """Tries cheap sizes that the reference is known to accept, and then the example's."""
        example = self._reference.example
        cheap = self._domain.cheap_sizes()
        sizes = min(self._accepted, key=lambda accepted: _log_distance(accepted, cheap))
        cheap_feed = example
        if sizes != self._axes.example:
            cheap_feed = next(probe_values.resized(example, self._axes, sizes, self._random))

        for feed in (cheap_feed, example):
            widened = probe_values.wider(feed, self._random)
            if widened is None:
                continue
            probe = self._first_accepted("wider values", [widened], must_be_finite=True)
            if probe is not None:
                return probe
        return None

    # Probes of other sizes

    def _probe_each_axis(self) -> Iterator[Probe | None]:
        """Moves each axis alone: down to its lowest size, and up to an odd one."""
        example = self._axes.example
        lowest = self._lowest_sizes()
        odd = _odd_sizes(example)
        large = _large_sizes(example)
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

    def _goals_for_all_axes(self) -> list[Sizes]:
        """Returns the sizes to aim for with all axes at once."""
        example = self._axes.example
        lowest = self._lowest_sizes()
        odd = _odd_sizes(example)
        cheap = self._domain.cheap_sizes()

        if cheap != example:  # the example is costly, so the long axes grow only while the others are at their lowest
            long_axes = [name for name in example if cheap[name] != example[name]]
            shortened = {name: cheap[name] + 2 * index for index, name in enumerate(long_axes)}
            lengthened = {name: odd[name] for name in long_axes}
            return [lowest, odd | shortened, lowest | lengthened]
        if not example:
            return []
        if len(example) == 1:  # `_probe_each_axis` has covered the other two
            return [_large_sizes(example)]
        return [lowest, odd, _large_sizes(example)]

    def _lowest_sizes(self) -> Sizes:
        return {name: self._axes.bounds(name)[0] for name in self._axes.example}

    def _probe_near(self, goal: Sizes, moving: Sequence[str], learns: bool = True) -> Probe | None:
        """Probes the valid sizes nearest to the goal, among those at which a `moving` axis has moved towards it."""
        example = self._axes.example
        self._domain.add_point(goal, neighbours=False)
        attempts = _ATTEMPTS_PER_GOAL if learns else 1
        for _ in range(attempts):
            eligible = self._valid_points() & self._domain.affordable() & self._points_towards(goal, moving)
            sizes = self._domain.nearest(eligible, goal)
            if sizes is None or sizes in self._tried or sizes in self._accepted:
                return None
            self._tried.append(sizes)

            label = describe_sizes({name: size for name, size in sizes.items() if size != example[name]})
            probe = self._probe_at(label, sizes)
            if probe is not None:
                return probe
            if learns:
                self._learn_from_rejection(sizes)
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
            valid = np.logical_and(valid, expr.evaluate_json(limit["condition"], columns))
        return valid

    def _learn_from_rejection(self, rejected: Sizes) -> None:
        """Adds a limit to the plan, if the rejected sizes differ from the example's in one axis only."""
        example = self._axes.example
        moved = [name for name in example if rejected[name] != example[name]]
        if len(moved) != 1:
            return
        name = moved[0]

        on_axis = self._valid_points()
        for other, size in example.items():
            if other != name:
                on_axis &= self._domain.column(other) == size
        candidates = sorted(self._domain.column(name)[on_axis].tolist())

        def runs_at(size: int) -> bool:
            return self._probe_at("", example | {name: size}) is not None

        limit = learned_limits.learn_limit(name, example[name], rejected[name], candidates, runs_at)
        is_contradicted = any(broken_limit([limit], sizes) for sizes in self._accepted)
        if not is_contradicted:
            self._plan.limits = learned_limits.with_limit(self._plan.limits, limit)

    # Running the reference

    def _probe_at(self, label: str, sizes: Sizes) -> Probe | None:
        feeds = probe_values.resized(self._reference.example, self._axes, sizes, self._random)
        return self._first_accepted(label, feeds)

    def _first_accepted(self, label: str, feeds: Iterable[Feed], must_be_finite: bool = False) -> Probe | None:
        """Returns a probe for the first input on which the reference runs and gives usable outputs."""
        for feed in feeds:
            try:
                outputs = self._reference.run(feed)
            except InputRejected:
                continue
            if self._are_usable(outputs, must_be_finite):
                return Probe(label, feed, outputs)
        return None

    def _are_usable(self, outputs: Outputs, must_be_finite: bool) -> bool:
        """An input is not valid if it brings NaNs, or optionally infinities, into an output that had none before."""

        def is_degenerate(array: np.ndarray) -> bool:
            if must_be_finite:
                return not np.isfinite(array).all()
            return bool(np.isnan(array).any())

        for name, array in outputs.items():
            if not is_degenerate(self._reference.expected[name]) and is_degenerate(array):
                return False
        return True


def _odd_sizes(example: Sizes) -> Sizes:
    """Returns odd sizes about a quarter above the example's. Offsets make axes differ that are equal there."""
    return {name: (size + size // 4 + 2 * index + 1) | 1 for index, (name, size) in enumerate(example.items())}


def _large_sizes(example: Sizes) -> Sizes:
    """Returns twice the example's size for a short axis, and one and a half times for a long one, with offsets."""
    sizes = {}
    for index, (name, size) in enumerate(example.items()):
        growth = size if size < 100 else size // 2
        sizes[name] = size + growth + 2 * index
    return sizes


def _log_distance(sizes: Sizes, target: Sizes) -> float:
    return sum(abs(np.log((size + 1) / (target[name] + 1))) for name, size in sizes.items())
