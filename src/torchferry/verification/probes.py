"""Chooses the inputs on which a file is compared with its model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from torchferry.core import origin
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected, MismatchError, UsageError
from torchferry.core.interface import Limit, Sizes, describe_sizes
from torchferry.shapes import expr
from torchferry.shapes.axes import broken_limit
from torchferry.shapes.domain import Domain, Mask
from torchferry.verification import probe_values
from torchferry.verification.reference import Reference

_ALONE = 8  # inputs that are changed one at a time; any further ones change together with all the rest


@dataclass
class Probe:
    label: str
    feed: Feed
    expected: Outputs
    #: The one input in which it differs from the example.
    changed: str | None = None
    #: Whether it is real data from the user, and not made up.
    is_given: bool = False


@dataclass
class ProbePlan:
    """What is known about the valid inputs before verification starts."""

    domain: Domain
    limits: list[Limit]
    #: Inputs on the other sides of the guards.
    guard_probes: list[Probe]
    #: Whether the limits that probes teach are kept. For an existing file they only guide the next probes.
    learns: bool = True

    def adopt(self, stored: list[Limit]) -> None:
        """A file is held only to what it says that it is valid for."""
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
    """A probe that PyTorch rejects teaches a limit, which is added to the plan's."""

    def __init__(self, reference: Reference, plan: ProbePlan) -> None:
        self.reference, self.plan, self.axes = reference, plan, plan.domain.axes
        self._random = np.random.default_rng(2)
        self._accepted: list[Sizes] = []
        self._tried: list[Sizes] = []
        #: Limits that were learnt and not kept.
        self.dropped: list[Limit] = []

    def __iter__(self) -> Iterator[Probe]:
        given = list(self.plan.limits)
        for probe in self._all():
            self._accepted.append(self.axes.sizes(probe.feed))
            yield probe
        if not self.plan.learns:
            self.dropped = [limit for limit in self.plan.limits if limit not in given]
            self.plan.limits = given

    def unvaried(self) -> list[str]:
        return [
            name for name, size in self.axes.example.items() if all(sizes[name] == size for sizes in self._accepted)
        ]

    def _all(self) -> Iterator[Probe]:
        reference, example = self.reference, self.reference.example
        yield Probe("the example", example, reference.expected)
        for name in list(example)[:_ALONE]:
            if probe := self._first(f"other values of {name}", probe_values.changed(example, name, self._random)):
                probe.changed = name
                yield probe
        for number, feed in enumerate(reference.samples, 1):
            yield self._sample(number, feed)
        for number, (feed, got) in enumerate(reference.observed_calls, 1):
            yield Probe(f"call {number} of the script", feed, got, is_given=True)
        yield from (
            probe for probe in self.plan.guard_probes if not broken_limit(self.plan.limits, self.axes.sizes(probe.feed))
        )
        if len(example) > 1 and (probe := self._at("other values of all inputs", self.axes.example)):
            yield probe
        yield from self._other_sizes()
        modest = self.plan.domain.modest()
        sizes = min(self._accepted, key=lambda sizes: sum(abs(np.log((sizes[x] + 1) / (modest[x] + 1))) for x in sizes))
        feed = (
            example
            if sizes == self.axes.example
            else next(probe_values.resized(example, self.axes, sizes, self._random))
        )
        wider = (probe_values.wider(each, self._random) for each in (feed, example))
        if probe := self._first("wider values", filter(None, wider), overflows=True):
            yield probe

    def _sample(self, number: int, feed: Feed) -> Probe:
        try:
            expected = self.reference.run(feed)
        except InputRejected as rejection:
            raise UsageError(
                f"The model rejects sample {number}. {rejection}", origin.of_exception(rejection.__cause__ or rejection)
            ) from None
        if limit := broken_limit(self.plan.limits, self.axes.sizes(feed)):
            raise UsageError(f"Sample {number} is outside what the file is valid for: {limit['text']}.")
        return Probe(f"sample {number}", feed, expected, is_given=True)

    def _other_sizes(self) -> Iterator[Probe]:
        """Each axis alone and all together, at their smallest, at odd and at larger sizes."""
        example, names = self.axes.example, list(self.axes.example)
        lowest, modest = {name: self.axes.bounds(name)[0] for name in names}, self.plan.domain.modest()
        odd = {name: (size + size // 4 + 2 * index + 1) | 1 for index, (name, size) in enumerate(example.items())}
        large = {
            name: 2 * size + 2 * index if size < 100 else size + size // 2 + 2 * index
            for index, (name, size) in enumerate(example.items())
        }
        for name in names:
            for size, far in (lowest[name], lowest[name]), (odd[name], large[name] | 1):
                # While one axis goes far, the other long ones stay short. If that fails, it is tried really alone.
                cheap = modest != example and self._try(modest | {name: far}, [name], learns=False)
                yield from filter(None, [cheap or self._try(example | {name: size}, [name])])
        goals = [lowest, odd, large] if len(names) > 1 else [large] * len(names)
        if modest != example:
            long = [name for name in names if modest[name] != example[name]]
            goals = [lowest, odd | {name: modest[name] + 2 * index for index, name in enumerate(long)}]
            goals += [lowest | {name: odd[name] for name in long}]
        yield from filter(None, (self._try(goal, names) for goal in goals))

    def _try(self, goal: Sizes, moving: list[str], learns: bool = True) -> Probe | None:
        """At the valid sizes nearest to the goal for which one of the `moving` axes has gone the goal's way."""
        example, domain = self.axes.example, self.plan.domain
        domain.visit(goal, neighbours=False)
        for _ in range(3 if learns else 1):
            ways = [np.sign(domain.column(x) - example[x]) == (np.sign(goal[x] - example[x]) or 2) for x in moving]
            sizes = domain.nearest(self._valid() & domain.affordable() & np.any(ways, 0), goal)
            if sizes is None or sizes in self._tried or sizes in self._accepted:
                break
            self._tried.append(sizes)
            if probe := self._at(describe_sizes({x: size for x, size in sizes.items() if size != example[x]}), sizes):
                return probe
            if learns:
                self._learn(sizes)
        return None

    def _valid(self) -> Mask:
        domain = self.plan.domain
        columns = {name: domain.column(name) for name in domain.names}
        holds = [expr.evaluate_json(limit["condition"], columns) for limit in self.plan.limits]
        return np.asarray(np.all(np.broadcast_arrays(domain.everywhere(), *holds), 0))

    def _learn(self, rejected: Sizes) -> None:
        """Finds the limit on one axis that a rejection points to, by trying more sizes along that axis."""
        example, domain = self.axes.example, self.plan.domain
        if len(moved := [name for name in example if rejected[name] != example[name]]) != 1:
            return
        name, size = moved[0], example[moved[0]]
        others = np.all(
            [domain.everywhere(), *(domain.column(other) == example[other] for other in example if other != name)], 0
        )
        line = sorted(domain.column(name)[self._valid() & others].tolist())

        def accepts(candidate: int) -> bool:
            return candidate in line and self._at("", example | {name: candidate}) is not None

        step = next(
            (step for step in (2, 4, 8, 16, 32, 64) if (rejected[name] - size) % step and accepts(size + step)), None
        )
        if step and size % step == 0 and size + step // 2 in line and not accepts(size + step // 2):
            limit = Limit(text=f"{name} is a multiple of {step}", condition=["eq", ["mod", name, step], 0])
        elif rejected[name] < size:
            lowest = _last_accepted([each for each in line[::-1] if rejected[name] <= each <= size], accepts)
            limit = Limit(text=f"{name} is at least {lowest}", condition=["le", lowest, name])
        else:
            highest = _last_accepted([each for each in line if size <= each <= rejected[name]], accepts)
            limit = Limit(text=f"{name} is at most {highest}", condition=["le", name, highest])
        if not any(broken_limit([limit], sizes) for sizes in self._accepted):
            kind = limit["text"].rpartition(" ")[0]  # the new one is stricter than any other of its kind
            self.plan.limits = [
                *(other for other in self.plan.limits if other["text"].rpartition(" ")[0] != kind),
                limit,
            ]

    def _at(self, label: str, sizes: Sizes) -> Probe | None:
        return self._first(label, probe_values.resized(self.reference.example, self.axes, sizes, self._random))

    def _first(self, label: str, feeds: Iterable[Feed], overflows: bool = False) -> Probe | None:
        """The first that the model accepts. One that turns its outputs to NaN, or overflows them, is not valid."""
        broken = (lambda array: ~np.isfinite(array)) if overflows else np.isnan
        for feed in feeds:
            try:
                outputs = self.reference.run(feed)
            except InputRejected:
                continue
            if all(
                broken(self.reference.expected[name]).any() or not broken(array).any()
                for name, array in outputs.items()
            ):
                return Probe(label, feed, outputs)
        return None


def _last_accepted(sizes: list[int], accepts: Callable[[int], bool]) -> int:
    """Bisects sizes that run from an accepted one to a rejected one."""
    good, bad = 0, len(sizes) - 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if accepts(sizes[middle]) else (good, middle)
    return sizes[good]
