"""Finds the axes that a model lets vary, for `--dynamic auto`, by running it on resized examples.

    forward(ids[2, 16], mask[2, 16], style[2, 8])

    axis 0 of all three, together     runs, and no part of it runs alone      one dynamic axis
    axis 1 of ids and mask            runs, and neither runs alone            another
    axis 1 of style                   fails                                   fixed

A set of axes is resized together first and split afterwards, since one axis alone may run only because the others
broadcast or are cut to fit. The sizes are far from the example's: a classifier for 224 pixels may happen to take 223.

This only chooses what the file is to take, as the user's own `--dynamic` would. Capture and verification then treat
these axes like any others, so a poor choice cannot make a file wrong.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError, InputRejected
from torchferry.core.resource_limits import ELEMENTS
from torchferry.shapes.axes import Axes
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import auto_axis_names, probe_values
from torchferry.verification.auto_axis_names import InputAxis
from torchferry.verification.time_limit import time_limit

#: Axes that are resized by the same factor.
_Group = Sequence[InputAxis]

#: An axis varies if the model takes two of these multiples of it, one of which is among the first two. Whole factors
#: keep a size divisible by the model's stride, and those below 1 suit an example of the greatest length.
_FACTORS = (Fraction(1, 2), Fraction(2), Fraction(3, 4), Fraction(3, 2), Fraction(3))
_MAX_SUBSETS = 64  # of one set of axes; all those of six axes
_MAX_TRIALS = 1000  # enough for a few dozen inputs; most are rejected at once
#: A run that takes this many times as long as the example's, and at least `_LEAST_SECONDS`, is taken not to end.
_SLOWDOWN = 100
_LEAST_SECONDS = 20
_NOTE = "--dynamic auto chose"


def choose(bound_model: BoundModel) -> None:
    """Sets the model's dynamic axes, and notes them for the summary. Does nothing unless the user asked for that."""
    if not bound_model.has_auto_axes:
        return
    bound_model.diagnostics.stage("Finding the dynamic axes")
    search = _Search(bound_model)
    groups = search.groups()
    labels = auto_axis_names.labels(bound_model, groups)
    bound_model.set_axes(labels)
    _note_choice(bound_model)
    if search.trial_count >= _MAX_TRIALS:
        bound_model.diagnostics.warn(f"--dynamic auto stopped after {_MAX_TRIALS} trials, and may have missed an axis.")


def fix_blamed_axis(bound_model: BoundModel, refusal: ConversionError) -> bool:
    """Fixes an axis of our own choice that caused a refusal, and returns whether there was one.

    An axis stays dynamic if the user needs it: if it has a range, or another size in a sample or an observed call.
    """
    if not bound_model.has_auto_axes:
        return False
    axes = bound_model.axes
    needed = set(axes.ranges)
    for feed in _known_feeds(bound_model):
        needed |= {label for label, size in axes.sizes(feed).items() if size != axes.example[label]}
    blamed = [label for label in axes.example if label in refusal.blamed_axes and label not in needed]
    if not blamed:
        return False
    label = blamed[-1]  # The last is the least likely to be the batch.
    bound_model.diagnostics.warn(
        f"The model lets {label} vary, but the file takes {label}={axes.example[label]} only. "
        + " ".join(filter(None, [refusal.message, refusal.where]))
    )
    bound_model.axes = axes.without([label])
    _note_choice(bound_model)
    return True


def _known_feeds(bound_model: BoundModel) -> list[Feed]:
    """The example, the user's samples, and the calls that a script made."""
    observed = [feed for feed, _ in bound_model.observed_calls]
    return [bound_model.example, *bound_model.samples, *observed]


def _note_choice(bound_model: BoundModel) -> None:
    """Says what was chosen, in options that the user can copy and change. It replaces any earlier such note."""
    options = []
    for name, labels in bound_model.axes.labels.items():
        entries = [labels.get(index, "_") for index in range(bound_model.example[name].ndim)]
        if labels:
            options.append(f"--dynamic {name}={','.join(entries)}")
    diagnostics = bound_model.diagnostics
    diagnostics.notes[:] = [note for note in diagnostics.notes if not note.startswith(_NOTE)]
    diagnostics.note(f"{_NOTE} {' '.join(options) or 'no axis, so every size is fixed.'}")


class _Search:
    """The trials on one model, each of which is run once."""

    def __init__(self, bound_model: BoundModel) -> None:
        self._bound_model = bound_model
        self._example = bound_model.example
        self._axes = [InputAxis(name, index) for name, array in self._example.items() for index in range(array.ndim)]
        self._outcomes: dict[frozenset[tuple[InputAxis, int]], bool] = {}
        start = time.perf_counter()
        bound_model.run(self._example)
        self._seconds = max(_LEAST_SECONDS, _SLOWDOWN * (time.perf_counter() - start))

    @property
    def trial_count(self) -> int:
        return len(self._outcomes)

    def groups(self) -> list[_Group]:
        """Returns the dynamic axes, each as the axes of the inputs that share it, in the order of the inputs."""
        seen_to_vary = [axis for axis in self._axes if len(set(self._known_sizes(axis))) > 1]
        found = [part for group in self._by_known_sizes(seen_to_vary) for part in self._split_if_resizable(group)]
        remaining = [axis for axis in self._axes if axis not in seen_to_vary]
        strategies: list[Callable[[InputAxis, _Group], Iterator[_Group]]] = [
            self._likely_sets,
            self._small_sets,
            self._proportional_sets,
        ]
        for candidate_sets in strategies:
            for axis in self._axes:
                if axis not in remaining:
                    continue
                group = next(filter(self._accepted_factors, candidate_sets(axis, remaining)), None)
                if group is not None:
                    found += [same for part in self._split_if_resizable(group) for same in self._by_known_sizes(part)]
                    remaining = [other for other in remaining if other not in group]
        return sorted(found, key=lambda group: self._axes.index(group[0]))

    # Which axes to resize together

    def _likely_sets(self, axis: InputAxis, remaining: _Group) -> Iterator[_Group]:
        equal = self._of_equal_size(axis, remaining)
        yield [other for other in equal if other.index == axis.index]
        yield [other for other in equal if self._index_from_end(other) == self._index_from_end(axis)]
        yield equal
        if self._size(axis) > 1:  # An axis of size 1 may broadcast, so it is tried alone only after all else.
            yield [axis]

    def _small_sets(self, axis: InputAxis, remaining: _Group) -> Iterator[_Group]:
        """For sizes that are equal by chance, as in an RNN's input [1, T, F] and its state [1, 1, H]."""
        others = [other for other in self._of_equal_size(axis, remaining) if other != axis]
        for subset in _subsets(others, len(others)):
            yield sorted([axis, *subset], key=self._axes.index)
        yield [axis]

    def _proportional_sets(self, axis: InputAxis, remaining: _Group) -> Iterator[_Group]:
        """For sizes that differ but grow together, such as the heights of the levels of a feature pyramid."""
        yield [
            other
            for other in remaining
            if self._index_from_end(other) == self._index_from_end(axis) and other.index == axis.index
        ]

    def _split_if_resizable(self, group: _Group) -> list[_Group]:
        """Splits a set into parts that the model lets vary independently, each both below and above the rest."""
        if len(group) == 1:
            return [group]
        factors = self._accepted_factors(group)
        if not factors:
            return [group]
        for part in _subsets(group, len(group) // 2):
            rest = [axis for axis in group if axis not in part]
            orders = itertools.permutations(factors)
            if all(self._accepts(self._scaled(part, one) | self._scaled(rest, other)) for one, other in orders):
                return self._split_if_resizable(part) + self._split_if_resizable(rest)
        return [group]

    # Sizes

    def _size(self, axis: InputAxis) -> int:
        return int(self._example[axis.input].shape[axis.index])

    def _index_from_end(self, axis: InputAxis) -> int:
        return self._example[axis.input].ndim - axis.index

    def _known_sizes(self, axis: InputAxis) -> tuple[int, ...]:
        return tuple(feed[axis.input].shape[axis.index] for feed in _known_feeds(self._bound_model))

    def _of_equal_size(self, axis: InputAxis, axes: _Group) -> _Group:
        return [other for other in axes if self._size(other) == self._size(axis)]

    def _by_known_sizes(self, axes: _Group) -> list[_Group]:
        groups: dict[tuple[int, ...], list[InputAxis]] = {}
        for axis in axes:
            groups.setdefault(self._known_sizes(axis), []).append(axis)
        return list(groups.values())

    def _scaled(self, group: _Group, factor: Fraction) -> dict[InputAxis, int]:
        """An axis that is empty in the example grows as one of size 1 does."""
        return {axis: int(max(self._size(axis), 1) * factor) for axis in group}

    # Trials

    def _accepted_factors(self, group: _Group) -> list[Fraction]:
        """Returns two factors by which the model lets all these axes be resized, or none."""
        accepted: list[Fraction] = []
        tried = [self._scaled(group, Fraction(1))]
        for position, factor in enumerate(_FACTORS):
            if position == 2 and not accepted:
                break
            sizes = self._scaled(group, factor)
            if sizes in tried or min(sizes.values()) < 2:  # A size of 1 broadcasts, which shows nothing.
                continue
            tried.append(sizes)
            if self._accepts(sizes):
                accepted.append(factor)
            if len(accepted) == 2:
                return accepted
        return []

    def _accepts(self, sizes: Mapping[InputAxis, int]) -> bool:
        if self._separates_aligned_axes(sizes):
            return False
        key = frozenset(sizes.items())
        if key not in self._outcomes and self.trial_count < _MAX_TRIALS:
            self._bound_model.diagnostics.working_on(lambda: f"Finding the dynamic axes: trial {self.trial_count + 1}")
            self._outcomes[key] = any(map(self._runs, self._feeds(sizes)))
        return self._outcomes.get(key, False)

    def _separates_aligned_axes(self, sizes: Mapping[InputAxis, int]) -> bool:
        """Whether inputs that are known to have one shape would get different ones."""
        model = self._bound_model
        names = [name for name, path in zip(self._example, model.paths) if path[0] in model.aligned_arguments]
        aligned = [axis for axis in self._axes if axis.input in names]
        for one, other in itertools.combinations(aligned, 2):
            is_same_axis = one.index == other.index and self._size(one) == self._size(other)
            if is_same_axis and sizes.get(one) != sizes.get(other):
                return True
        return False

    def _feeds(self, sizes: Mapping[InputAxis, int]) -> Iterator[Feed]:
        """Yields inputs of these sizes. Several are needed only where integers may be indices or lengths."""
        axes = Axes()
        new_sizes = {}
        for axis, size in sizes.items():
            axes.labels.setdefault(axis.input, {})[axis.index] = axis.default_label
            axes.example[axis.default_label] = self._size(axis)
            new_sizes[axis.default_label] = size
        shapes = [axes.shape(name, array.shape, new_sizes) for name, array in self._example.items()]
        if any(np.prod(shape) > ELEMENTS for shape in shapes):
            return
        variables = {name: self._example[name] for name in self._bound_model.variables}
        for feed in probe_values.resized(self._example, axes, new_sizes, np.random.default_rng(0)):
            yield feed | variables
            if all(map(probe_values.is_continuous, self._example.values())):
                return

    def _runs(self, feed: Feed) -> bool:
        """A run that returns another number of outputs counts as rejected, since no file can do that."""
        try:
            with time_limit(self._seconds):
                self._bound_model.run(feed)
        except (InputRejected, ConversionError):
            return False
        return True


def _subsets(axes: _Group, largest: int) -> Iterator[_Group]:
    """Yields the first few subsets of up to `largest` axes, the smallest first."""
    by_length = (itertools.combinations(axes, length) for length in range(1, largest + 1))
    return itertools.islice(itertools.chain.from_iterable(by_length), _MAX_SUBSETS)
