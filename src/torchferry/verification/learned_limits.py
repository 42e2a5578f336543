"""Learns a limit on an axis by trial, after the reference has rejected a size that was thought to be valid.

Capture finds most limits from the model's shape constraints. It cannot find all, and there is no capture when the
reference is a file. So if the example has h=64 and the reference rejects h=81, we try more sizes to choose between
"h is a multiple of 32" and "h is at most 80". Then we try to refute that, with sizes that it would exclude.

This module keeps these things true:

- Only an exception of the reference counts as a rejection. Running out of memory or time ends the search.
- A limit is returned only if the reference rejected every size outside it that was tried, the first of them twice, and
  still runs at the example's sizes afterwards.
- Trials cannot show that all other sizes are rejected too. So a limit comes with the sizes on which it rests, for the
  user to be told.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torchferry.core.interface import Limit, Sizes
from torchferry.shapes.axes import broken_limit

#: The total strides that networks commonly have, and so the numbers that a size may have to be a multiple of.
_COMMON_STRIDES = (2, 4, 8, 16, 32, 64)
#: A limit is tested on this many of the sizes that it excludes: the nearest to the example's.
_NEAREST_EXCLUDED = 8


class LimitSearch:
    """The search that follows one rejection on one axis. The `Prober` makes one each time."""

    def __init__(self, name: str, example: Sizes, candidates: Sequence[int], runs_at: Callable[[Sizes], bool]) -> None:
        """
        Args:
            name: The axis.
            example: The sizes of the example.
            candidates: The sizes of the axis that may be tried, in ascending order.
            runs_at: Runs the reference, and returns whether that worked. It may raise ResourcesExhausted.
        """
        self._name = name
        self._example = example
        self._candidates = candidates
        self._runs_at = runs_at
        #: The sizes of the axis at which the reference was seen to raise.
        self.rejected: set[int] = set()
        #: Sizes at which the reference runs, although the limit that first seemed to fit excludes them.
        self.counterexample: Sizes | None = None

    def limit_for(self, rejected: int, other_sizes: Sequence[Sizes]) -> Limit | None:
        """Returns a limit that explains the rejection of this size, or None if the trials refute the one that fits.

        `other_sizes` are sizes for the other axes, on which the limit must not depend.
        """
        limit = self._propose(rejected)
        for sizes in self._excluded_by(limit, rejected, other_sizes):
            if self._try(sizes):
                self.counterexample = sizes
                return None
        if not self._runs_at(self._example):  # it fails whatever the size is
            return None
        return limit

    def _propose(self, rejected: int) -> Limit:
        name = self._name
        accepted = self._example[name]
        stride = self._required_stride(accepted, rejected)
        if stride is not None:
            return Limit(text=f"{name} is a multiple of {stride}", condition=["eq", ["mod", name, stride], 0])
        if rejected < accepted:
            lowest = self._last_accepted([size for size in reversed(self._candidates) if rejected <= size <= accepted])
            return Limit(text=f"{name} is at least {lowest}", condition=["le", lowest, name])
        highest = self._last_accepted([size for size in self._candidates if accepted <= size <= rejected])
        return Limit(text=f"{name} is at most {highest}", condition=["le", name, highest])

    def _excluded_by(self, limit: Limit, rejected: int, other_sizes: Sequence[Sizes]) -> Iterator[Sizes]:
        """Yields the sizes outside the limit that are the most likely to run all the same."""
        name = self._name
        accepted = self._example[name]
        excluded = [size for size in self._candidates if broken_limit([limit], {name: size})]
        nearest = sorted(excluded, key=lambda size: abs(size - accepted))[:_NEAREST_EXCLUDED]
        related = {2 * accepted, 3 * accepted, accepted // 2, accepted // 4}
        related |= {accepted + sign * stride for stride in _COMMON_STRIDES for sign in (1, -1)}
        untried = {*nearest, *related.intersection(excluded)} - self.rejected - {rejected}

        for size in (rejected, *sorted(untried)):
            yield self._example | {name: size}
        for sizes in other_sizes:
            if sizes | {name: accepted} != self._example:
                yield sizes | {name: nearest[0]}

    def _required_stride(self, accepted: int, rejected: int) -> int | None:
        """Finds a stride that explains the rejection: a whole stride past the example works, and half of it fails."""
        for stride in _COMMON_STRIDES:
            explains_rejection = (rejected - accepted) % stride != 0
            if explains_rejection and accepted + stride in self._candidates and self._try_size(accepted + stride):
                halfway = accepted + stride // 2
                if accepted % stride == 0 and halfway in self._candidates and not self._try_size(halfway):
                    return stride
                return None
        return None

    def _last_accepted(self, sizes: Sequence[int]) -> int:
        """Bisects a list of sizes whose first is accepted and whose last is rejected."""
        good = 0
        bad = len(sizes) - 1
        while bad - good > 1:
            middle = (good + bad) // 2
            if self._try_size(sizes[middle]):
                good = middle
            else:
                bad = middle
        return sizes[good]

    def _try_size(self, size: int) -> bool:
        return self._try(self._example | {self._name: size})

    def _try(self, sizes: Sizes) -> bool:
        runs = self._runs_at(sizes)
        if not runs:
            self.rejected.add(sizes[self._name])
        return runs


def with_limit(limits: Sequence[Limit], learned: Limit) -> list[Limit]:
    """Returns the limits with a learned one, and without those that it implies."""
    return [*(limit for limit in limits if not _implies(learned, limit)), learned]


def _implies(learned: Limit, other: Limit) -> bool:
    """Whether both are of one kind and on one axis, and the learned one is as strict."""
    match learned["condition"], other["condition"]:
        case ["le", int(lowest), str(name)], ["le", int(other_lowest), str(other_name)]:
            return name == other_name and lowest >= other_lowest
        case ["le", str(name), int(highest)], ["le", str(other_name), int(other_highest)]:
            return name == other_name and highest <= other_highest
        case ["eq", ["mod", name, int(stride)], 0], ["eq", ["mod", other_name, int(other_stride)], 0]:
            return name == other_name and stride % other_stride == 0
    return False
