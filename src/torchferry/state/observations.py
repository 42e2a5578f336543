"""Collects the states that a model has been seen in, and derives the tightest layout that holds them all.

    seen                                                    layout
    h=None,                 calls=0                         form 0: h=None, calls=0
    h=[1, 4, 6, 10],        calls=1                         form 1: h=[1, 4, axis_2, axis_3], calls >= 1
    h=[1, 4, 12, 10],       calls=2
    h=[1, 4, height, width], calls=max(state_calls, 1) + 1

A plain run shows numbers, and only guesses at the layout. A trace shows expressions, which stand for all its inputs.
Each new observation can only weaken the layout's claims, so learning from those that do not fit comes to an end.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchferry.capture.symbolic.sym_node import expression
from torchferry.shapes import intervals
from torchferry.shapes.axes import LARGEST_SIZE
from torchferry.shapes.expr import Expr, Sym
from torchferry.sources.access_paths import AccessPath
from torchferry.state.forms import Slot
from torchferry.state.layout import FormFacts, Layout, StateTensor
from torchferry.state.places import State, StateForm

#: Each form is a path that has to be traced, and capture has a budget of 64 for all paths.
MAX_FORMS = 40


@dataclass
class Observation:
    """One state, without the values of its tensors."""

    form: StateForm
    numbers: dict[Slot, Sym]
    shapes: dict[Slot, tuple[Sym, ...]]
    #: The sizes that are known to be at least 1, though their expressions do not show it.
    nonempty_sizes: Collection[Sym]

    @classmethod
    def of(cls, state: State, nonempty_sizes: Iterable[Any] = ()) -> Observation:
        numbers = {slot: expression(leaf) for slot, leaf in state.leaves.items() if slot.is_number}
        shapes = {slot: tuple(map(expression, getattr(leaf, "shape", ()))) for slot, leaf in state.leaves.items()}
        return cls(state.form, numbers, shapes, set(map(expression, nonempty_sizes)))

    def size(self, slot: Slot, axis: int) -> Sym:
        """The size of an axis of the slot's tensor. A 0-d slot counts as a vector here, and a missing one as empty."""
        if slot not in self.shapes:
            return 0
        return self.shapes[slot][axis] if slot.rank else 1

    def number_key(self, slot: Slot) -> Expr | str:
        """Equal for two slots if they hold the same number, or if both are missing."""
        number = self.numbers.get(slot)
        return number if isinstance(number, Expr) else repr(number)

    def lists(self) -> dict[AccessPath, list[tuple[Sym, ...]]]:
        """The shapes of the items in each list."""
        lists = collections.defaultdict(list)
        for slot, shape in self.shapes.items():
            if type(slot.path[-1]) is int:
                lists[slot.path[:-1]].append(shape)
        return lists

    def is_nonempty(self, size: Sym) -> bool:
        return intervals.bounds(size)[0] >= 1 or size in self.nonempty_sizes

    def fits(self, layout: Layout) -> bool:
        """Whether all the layout's claims hold for this state."""
        facts = next((facts for facts in layout.forms if facts.form == self.form), None)
        if facts is None:
            return False
        if not all(_is_same_number(self.numbers[slot], value) for slot, value in facts.constants.items()):
            return False
        if any(self.shapes[slot] != shape for slot, shape in facts.empty_shapes.items()):
            return False
        if any(intervals.bounds(self.numbers[slot])[0] < lowest for slot, lowest in facts.lowest.items()):
            return False
        sizes: dict[str, Sym] = {}
        for declared in layout.tensors:
            slot = declared.slot
            if slot is None:
                continue
            if any(self.number_key(other) != self.number_key(slot) for other in declared.equal_slots):
                return False
            if slot in self.shapes and declared.shape_when_present not in (None, list(self.shapes[slot])):
                return False
            for axis, claimed in enumerate(declared.shape):
                size = self.size(slot, axis)
                if isinstance(claimed, str) and sizes.setdefault(claimed, size) != size:
                    return False
                if isinstance(claimed, int) and slot in self.shapes and size != claimed:
                    return False
        is_selected_by_emptiness = layout.selector in sizes and facts is layout.selected[0]
        if is_selected_by_emptiness and sizes[layout.selector or ""] != 0:
            return False
        return all(self.is_nonempty(sizes[label]) for label in facts.nonempty_axes)


class TooManyForms(Exception):
    """The state takes ever new forms, as a list that grows does."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self.observations = observations

    def changing_places(self) -> list[int]:
        """The numbers of the places that have several forms, those with the most first."""
        counts = [len(set(parts)) for parts in zip(*(each.form for each in self.observations))]
        return sorted((index for index, count in enumerate(counts) if count > 1), key=lambda index: -counts[index])


class Observations:
    """All the states seen so far, starting with the first. The `Lifter` owns it, for as long as the places stay.

    `names` are those that the user has for the tensors of some slots, and `labels` the axes that the user declared as
    dynamic on them. No other name may be among `taken`.
    """

    def __init__(
        self, first: State, names: Mapping[Slot, str], labels: Mapping[Slot, Mapping[int, str]], taken: Iterable[str]
    ) -> None:
        self._names = names
        self._labels = labels
        self._taken = {*taken, *names.values()}
        self._by_form: dict[StateForm, list[Observation]] = collections.defaultdict(list)
        self.add(Observation.of(first))

    def add(self, observation: Observation) -> None:
        self._by_form[observation.form].append(observation)
        if len(self._by_form) <= MAX_FORMS:
            return
        raise TooManyForms(self._all())

    def growing_lists(self, others: Iterable[Observation]) -> dict[AccessPath, int | None]:
        """The paths of the lists that had several lengths, each with an axis on which its items differ.

        `others` count for that, and not for the layout.
        """
        lengths = collections.defaultdict(set)
        axes: dict[AccessPath, set[int]] = collections.defaultdict(set)
        for observation in (*self._all(), *others):
            for path, shapes in observation.lists().items():
                lengths[path].add(len(shapes))
                axes[path] |= {axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
        return {path: min(axes[path], default=None) for path in lengths if len(lengths[path]) > 1}

    def lists_outgrown_by(self, observation: Observation) -> list[AccessPath]:
        """The lists that have been seen with items, but never with as many as they have here."""
        longest: dict[AccessPath, int] = {}
        for known in self._all():
            for path, shapes in known.lists().items():
                longest[path] = max(longest.get(path, 0), len(shapes))
        return [path for path, shapes in observation.lists().items() if len(shapes) > longest.get(path, len(shapes))]

    def layout(self, device: torch.device) -> Layout:
        forms = [_facts_about(seen) for seen in self._by_form.values()]
        slots = dict.fromkeys(slot for facts in forms for slot in facts.variables)
        taken = set(self._taken)
        labels: dict[Any, str] = {}
        tensors = []
        for slot, *equal_slots in self._group_equal_numbers(sorted(slots, key=lambda slot: slot.place)):
            tensors.append(self._declare(slot, labels, taken))
            tensors[-1].equal_slots = equal_slots

        # Any one axis stands for all those of its name.
        axes = {label: (each, axis) for each in tensors for axis, label in enumerate(each.shape) if type(label) is str}
        ranges = {}
        empty_in: dict[str, list[FormFacts]] = collections.defaultdict(list)
        for label, (declared, axis) in axes.items():
            assert declared.slot is not None
            for facts in forms:
                seen = [(each, each.size(declared.slot, axis)) for each in self._by_form[facts.form]]
                if all(observation.is_nonempty(size) for observation, size in seen):
                    facts.nonempty_axes.add(label)
                    continue
                ranges[label] = (0, LARGEST_SIZE)
                if all(size == 0 for _, size in seen):
                    empty_in[label].append(facts)

        layout = Layout(forms, tensors, ranges, selector=None, selected=forms, device=device)
        if len(forms) > 1:
            _choose_selector(layout, empty_in, taken)
        return layout

    def _all(self) -> list[Observation]:
        return [observation for observations in self._by_form.values() for observation in observations]

    def _group_equal_numbers(self, slots: Iterable[Slot]) -> Iterable[list[Slot]]:
        """Each tensor is a group by itself."""
        seen = self._all()
        groups = collections.defaultdict(list)
        for slot in slots:
            values = tuple(observation.number_key(slot) for observation in seen)
            groups[values if slot.is_number else slot].append(slot)
        return groups.values()

    def _declare(self, slot: Slot, labels: dict[Any, str], taken: set[str]) -> StateTensor:
        """Chooses a slot's names and shape. `labels` has the axes so far, by the sizes that each was seen to have."""
        seen = self._all()
        shapes = [observation.shapes[slot] for observation in seen if slot in observation.shapes]
        name = self._names.get(slot) or _unique(f"state_{_as_identifier(slot)}", taken)
        declared = StateTensor(name, _unique(f"next_{name}", taken), slot, shape=[])

        given_labels = self._labels.get(slot, {})
        dynamic = [axis for axis, sizes in enumerate(zip(*shapes)) if not _is_fixed(sizes) or axis in given_labels]
        fixed_shape: list[Any] = list(shapes[0])
        if len(shapes) < len(seen) and not dynamic:
            declared.shape_when_present = list(fixed_shape)
            fixed_shape = fixed_shape or [1]
            dynamic = [fixed_shape.index(min(fixed_shape))]

        declared.shape = fixed_shape
        for axis in dynamic:
            sizes = tuple(observation.size(slot, axis) for observation in seen)
            key = (given_labels.get(axis), sizes)
            if key not in labels:
                labels[key] = _unique(f"{name}_axis_{axis}", taken)
            declared.shape[axis] = labels[key]
        return declared


def _facts_about(seen: Sequence[Observation]) -> FormFacts:
    """Of the bounds on an integer, only 0 and 1 are kept. By those a model tells its first call from the rest."""
    facts = FormFacts(seen[0].form)
    for slot in seen[0].shapes:
        if not slot.is_number:
            shapes = [observation.shapes[slot] for observation in seen]
            if 0 in shapes[0] and all(map(_is_fixed, zip(*shapes))):
                facts.empty_shapes[slot] = shapes[0]
            else:
                facts.variables.append(slot)
            continue
        values = [observation.numbers[slot] for observation in seen]
        if all(_is_same_number(value, values[0]) for value in values):
            facts.constants[slot] = values[0]
            continue
        facts.variables.append(slot)
        lowest = min(intervals.bounds(value)[0] for value in values)
        if slot.kind is int and lowest >= 0:
            facts.lowest[slot] = int(min(lowest, 1))
    return facts


def _choose_selector(layout: Layout, empty_in: Mapping[str, list[FormFacts]], taken: set[str]) -> None:
    """Of two forms, one may have an axis empty that the other never has. Otherwise a tensor is added."""
    if len(layout.forms) == 2:
        for label, [empty, *_] in empty_in.items():
            other = next(facts for facts in layout.forms if facts is not empty)
            if label in other.nonempty_axes:
                layout.selector = label
                layout.selected = [empty, other]
                return
    name = _unique("state_form", taken)
    layout.selector = _unique(f"{name}_number", taken)
    layout.tensors.append(StateTensor(name, _unique(f"next_{name}", taken), slot=None, shape=[layout.selector]))
    layout.ranges[layout.selector] = (0, len(layout.forms) - 1)


def _is_fixed(sizes: Sequence[Sym]) -> bool:
    return not isinstance(sizes[0], Expr) and len(set(sizes)) == 1


def _is_same_number(number: Sym, constant: Sym) -> bool:
    """It goes by the text, which tells -0.0 from 0.0, and makes NaN equal to itself."""
    return not isinstance(number, Expr) and not isinstance(constant, Expr) and repr(number) == repr(constant)


def _as_identifier(slot: Slot) -> str:
    """A name that every target takes as it is: `self.memory[0].keys` becomes `memory_0_keys`."""
    return re.sub(r"[^A-Za-z0-9]+", "_", str(slot).removeprefix("self.")).strip("_")


def _unique(name: str, taken: set[str]) -> str:
    """Adds the result to `taken`."""
    unique = name
    number = 1
    while unique in taken:
        number += 1
        unique = f"{name}_{number}"
    taken.add(unique)
    return unique
