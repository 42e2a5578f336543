"""Sorts a script's calls of one method into groups that one file could serve, and chooses the calls to keep.

The calls in a group differ only in their tensors' values and sizes, and in their numbers. A script may make thousands,
and a size may first change in the last of them. So beyond the first few, a call is kept only if it shows something new:

    f(rand(1, 8), rand(1, 8))     kept, as one of the first
    f(rand(2, 8), rand(2, 8))     kept: the first axes vary, together
    f(rand(3, 8), rand(3, 8))     only counted
    f(rand(3, 8), rand(1, 8))     kept: they need not be equal
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.nn import Module

from torchferry.sources import binding, call_form, pytree
from torchferry.sources.script.watcher import DEFAULT_CALLS, ObservedCall, WatchedModel

#: A group has a call for at most this many combinations of numbers. More would be too many for a file each.
_MOST_SETTINGS = 8


class Outline(NamedTuple):
    """A call without its tensors' values."""

    #: What all the calls of a group have in common.
    form: Hashable
    #: The sizes of all the tensors' axes, in a row.
    sizes: tuple[int, ...]
    #: Each number among the arguments, by its dotted path. A bool is a switch, and so belongs to the form.
    numbers: dict[str, Any]

    @classmethod
    def of(cls, entry: Module, call: binding.Call, without: Collection[str]) -> Outline:
        """`without` names arguments that do not count."""
        omitted = [parameter for parameter in binding.parameters(entry) if parameter.name not in call.values]
        call = replace(call, values={name: value for name, value in call.values.items() if name not in without})
        leaves = call.constants() + [((parameter.name,), parameter.default) for parameter in omitted]
        numbers = {call_form.dotted(path): leaf for path, leaf in leaves if _is_quantity(leaf)}
        others = [(path, leaf) for path, leaf in call.constants() if not _is_quantity(leaf)]
        tensors = [(call_form.dotted(path), tensor) for path, tensor in call.tensors()]
        form = (
            tuple((path, tensor.dtype, tensor.dim()) for path, tensor in tensors),
            frozenset((path, type(number)) for path, number in numbers.items()),
            frozenset(call_form.constants_of(entry, others).items()),
        )
        return cls(form, tuple(size for _, tensor in tensors for size in tensor.shape), numbers)


def _is_quantity(leaf: Any) -> bool:
    return pytree.is_number(leaf) and not isinstance(leaf, bool) and leaf == leaf


@dataclass
class CallGroup:
    """The calls of one form, of one method of one module. The watcher fills it."""

    #: Its `model` is the module or a `Method`, and is shared by all the groups of that method.
    watched: WatchedModel
    #: The calls that were kept, and the outline of each.
    calls: list[ObservedCall] = field(default_factory=list)
    outlines: list[Outline] = field(default_factory=list)
    count: int = 0
    #: Whether each combination of numbers that the script used is among the kept calls.
    has_every_setting: bool = True

    def copy(self) -> CallGroup:
        return replace(self, calls=list(self.calls), outlines=list(self.outlines))

    def wants(self, outline: Outline, limit: int | None) -> bool:
        """With a `limit` from the user, exactly the first calls are kept."""
        if limit is not None:
            return len(self.calls) < limit
        if len(self.calls) < DEFAULT_CALLS or _shows_more(self.outlines, outline):
            return True
        alike = [each for each in self.outlines if each.numbers == outline.numbers]
        if alike:
            return _shows_more(alike, outline)
        return len({repr(each.numbers) for each in self.outlines}) < _MOST_SETTINGS

    def add(self, outline: Outline, call: ObservedCall | None) -> None:
        """Counts a call, and keeps it unless it is None."""
        self.count += 1
        if call is not None:
            self.calls.append(call)
            self.outlines.append(outline)
        self.has_every_setting &= any(each.numbers == outline.numbers for each in self.outlines)

    def varied_numbers(self) -> list[str]:
        return _varied_numbers(self.outlines)

    def outputs_to_keep(self) -> list[int] | None:
        """The positions, for `keep_outputs`, of the results' tensors and of their numbers that varied, if any did."""
        first, *others = [dict(pytree.leaves(call.result)) for call in self.calls]
        numbers = [path for path, leaf in first.items() if pytree.is_number(leaf)]
        fixed = [path for path in numbers if not any(_differs(other.get(path), first[path]) for other in others)]
        if fixed == numbers:
            return None
        return [position for position, path in enumerate(first) if path not in fixed]

    def split_by(self, paths: Sequence[str]) -> list[CallGroup]:
        """Returns a group for each combination of the numbers at these paths."""
        groups: dict[tuple[Any, ...], CallGroup] = {}
        for outline, call in zip(self.outlines, self.calls):
            values = tuple(outline.numbers[path] for path in paths)
            groups.setdefault(values, CallGroup(self.watched)).add(outline, call)
        return list(groups.values())


def _differs(leaf: Any, number: Any) -> bool:
    return pytree.is_number(leaf) and bool(leaf != number)


def _shows_more(outlines: Sequence[Outline], new: Outline) -> bool:
    extended = [*outlines, new]
    has_new_axes = _axis_pattern(outlines) != _axis_pattern(extended)
    return has_new_axes or _varied_numbers(outlines) != _varied_numbers(extended)


def _axis_pattern(outlines: Sequence[Outline]) -> list[int | None]:
    """For each axis: None if its size never varied, and else the first axis that always had the same size."""
    histories = list(zip(*(outline.sizes for outline in outlines)))
    return [histories.index(history) if len(set(history)) > 1 else None for history in histories]


def _varied_numbers(outlines: Sequence[Outline]) -> list[str]:
    first = outlines[0].numbers
    return [path for path in first if any(each.numbers[path] != first[path] for each in outlines)]
