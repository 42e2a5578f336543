"""The lists that a captured loop fills, whose length is dynamic.

A graph has no list of tensors, so all that a Loop appended is held as one tensor. After

    outputs = [first]
    for row in x:
        outputs.append(f(row))
    outputs.append(last)

`outputs` is a `LoopList` of three segments: `first`, the `PackedItems` of the Loop, and `last`. Stacking,
concatenating, padding, indexing and `len` work on the segments, and keep the length dynamic. Any other use turns it
into a plain list, which specializes the length.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.symbolic import python_builtins, python_data
from torchferry.capture.symbolic.lazy_lists import LazyTensorList, python_type
from torchferry.capture.symbolic.pieces import Pieces
from torchferry.compat import torch_private

#: The dtype that keeps all the digits of each type of Python number, from the narrowest type to the widest.
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class PackedItems(NamedTuple):
    """All the items that one Loop appended to a list, as one tensor."""

    #: The items, stacked on a new first axis, or concatenated on `ragged_axis` if there is one.
    tensor: Tensor
    #: The axis on which the items differ in size.
    ragged_axis: int | None
    #: The number of items, which is symbolic.
    length: Any
    #: The items as they were in this run.
    real_items: list[Any]
    #: Whether the items are Python numbers, and not tensors.
    holds_numbers: bool
    #: The size of each item on the `ragged_axis`, as a vector.
    sizes: Tensor | None = None

    def concatenated(self, dim: int) -> Tensor:
        """`torch.cat` of the items, on the ragged axis if there is one."""
        if self.ragged_axis is None:
            axis = dim % (self.tensor.dim() - 1)
            return self.tensor.movedim(0, axis).flatten(axis, axis + 1)
        return self.tensor

    def reversed(self) -> PackedItems:
        """The items from last to first. They must not be ragged."""
        return self._replace(tensor=self.tensor.flip(0), real_items=self.real_items[::-1])

    def sizes_along(self, axis: int) -> Tensor:
        """The size of each item on the ragged axis, or on any axis if there is none."""
        if self.sizes is not None:
            return self.sizes
        return torch.full([self.length], self.tensor.shape[axis + 1])


class LoopList(python_data.LazyList):
    """What the model holds in place of a list that a captured loop appends to.

    Each of its `segments` is a single item or `PackedItems`. `on_read` is called before the packed items or their
    number are read. Inside a loop's body, that is how a list is found to be no scan output.
    """

    def __init__(self, segments: Iterable[Any], on_read: Callable[[], None] = lambda: None) -> None:
        self.segments = list(segments)
        self.on_read = on_read

    def append(self, item: Any) -> None:
        if self.is_lazy:
            self.segments.append(item)
        else:
            self.data.append(item)

    def insert(self, index: Any, item: Any) -> None:
        if self.is_lazy and type(index) is int and index == 0:
            self.segments.insert(0, item)
        else:
            self.data.insert(index, item)

    def extend(self, other: Iterable[Any]) -> None:
        if self.is_lazy and isinstance(other, LazyTensorList) and other.holds_numbers():
            self.segments.append(_packed_numbers(other.elements))
            return
        _note_read(other)
        for segment in segments_of(other):
            self.append(segment)

    def __iadd__(self, other: Iterable[Any]) -> LoopList:
        self.extend(other)
        return self

    def __add__(self, other: Iterable[Any]) -> LoopList:
        _note_read(other)
        return LoopList([*segments_of(self), *segments_of(other)], self.on_read)

    def __radd__(self, other: Iterable[Any]) -> LoopList:
        return LoopList([*other, *segments_of(self)], self.on_read)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_lazy:
            return self.data[index]
        is_first_or_last = type(index) is int and index in (0, -1)
        # An item at either end is the same in every iteration, however many packed items lie beyond it.
        if is_first_or_last and not isinstance(self.segments[index], PackedItems):
            return self.segments[index]
        if self._ragged_axis() is not None:
            return self.as_pieces()[index]
        stacked = self.stacked(0)
        holds_numbers = any(map(are_packed_numbers, self.segments))
        if not isinstance(index, slice):
            item = stacked[index]
            return item.item() if holds_numbers else item
        is_reversal = index == slice(None, None, -1)  # torch has no slices with a negative step
        sliced = stacked.flip(0) if is_reversal else stacked[index]
        return LoopList([PackedItems(sliced, None, sliced.shape[0], real_items_of(self)[index], holds_numbers)])

    def as_list(self) -> list[Any]:
        return [self[index] for index in range(self.length())]

    def length(self) -> Any:
        self.on_read()
        return sum(segment.length if isinstance(segment, PackedItems) else 1 for segment in segments_of(self))

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        stacked = self.stacked(0)
        if dtype is None:
            dtype = python_data.tensor(real_items_of(self)[:1]).dtype
        return stacked.to(device, dtype)

    def stacked(self, dim: int) -> Tensor:
        """`torch.stack` of the items."""
        self.on_read()
        if self._ragged_axis() is not None:
            return self.as_pieces().joined(torch.stack, dim)
        return torch.cat([as_block(segment) for segment in self.segments]).movedim(0, dim)

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        if join is torch.stack:
            return self.stacked(dim)
        self.on_read()
        packed = [segment for segment in self.segments if isinstance(segment, PackedItems)]
        if any(items.ragged_axis not in (None, dim % items.tensor.dim()) for items in packed if items.tensor.dim()):
            return self.as_pieces().joined(join, dim)
        blocks = []
        for segment in self.segments:
            if isinstance(segment, PackedItems):
                blocks.append(segment.concatenated(dim))
            else:
                blocks.append(segment)
        return join(blocks, dim)

    def as_pieces(self) -> Pieces:
        """The items as the pieces of one tensor, along their ragged axis, or else along their first."""
        axis = self._ragged_axis() or 0
        sizes = []
        for segment in self.segments:
            if isinstance(segment, PackedItems):
                sizes.append(segment.sizes_along(axis))
            else:
                sizes.append(sizes_along([segment], axis))
        return Pieces.in_a_row(self.joined(torch.cat, axis), axis, torch.cat(sizes))

    def common_rank(self) -> int | None:
        """The rank of the items, with 0 for numbers. None if they differ in it."""
        self.on_read()
        ranks = set()
        for segment in self.segments:
            if isinstance(segment, PackedItems):
                is_stacked = segment.ragged_axis is None
                ranks.add(segment.tensor.dim() - is_stacked)
            else:
                ranks.add(as_tensor(segment).dim())
        return ranks.pop() if len(ranks) == 1 else None

    def _ragged_axis(self) -> int | None:
        axes = {segment.ragged_axis for segment in self.segments if isinstance(segment, PackedItems)} - {None}
        if len(axes) > 1:
            raise TypeError("The tensors that loops append to a list may differ in only one size.")
        return next(iter(axes), None)


def sizes_along(items: list[Tensor], axis: int) -> Tensor:
    """The size of each tensor on an axis, as a vector."""
    return python_data.tensor([item.shape[axis] for item in items], torch.int64)


def _packed_numbers(vector: Tensor) -> PackedItems:
    """The items of `vector.tolist()`."""
    with torch_private.no_function_modes(), torch_private.no_dispatch_modes():
        real_items = vector.tolist()
    dtype = NUMBER_DTYPES[python_type(vector.dtype)]
    return PackedItems(vector.to(dtype), None, vector.shape[0], real_items, holds_numbers=True)


def are_packed_numbers(segment: Any) -> bool:
    """Whether a segment is any count of Python numbers, such as `extend(x.tolist())` adds."""
    return isinstance(segment, PackedItems) and segment.holds_numbers


def as_block(segment: Any) -> Tensor:
    """The items of a segment that is not ragged, stacked on a first axis."""
    if isinstance(segment, PackedItems):
        return segment.tensor
    return as_tensor(segment)[None]


def _note_read(items: Iterable[Any]) -> None:
    """Handing a list's packed items to another list counts as reading them."""
    if isinstance(items, LoopList):
        items.on_read()


def segments_of(items: Iterable[Any]) -> list[Any]:
    """The segments of a `LoopList`, or the items of any other iterable, as a new list."""
    if isinstance(items, LoopList) and items.is_lazy:
        return list(items.segments)
    return list(items)


def real_items_of(items: Iterable[Any]) -> list[Any]:
    """The items as they were in this run, with all `PackedItems` unpacked."""
    real_items = []
    for segment in segments_of(items):
        if isinstance(segment, PackedItems):
            real_items += segment.real_items
        else:
            real_items.append(segment)
    return real_items


def as_tensor(item: Any, number_type: type | None = None) -> Tensor:
    """A tensor as it is, or a Python number as a 0-d tensor that keeps all its digits."""
    if isinstance(item, Tensor):
        return item
    # For a symbolic number, `__class__` is int or float, whereas `type()` is not.
    return torch.scalar_tensor(item, dtype=NUMBER_DTYPES[number_type or item.__class__])


def widened_type(number_type: type, number: Any) -> type:
    """The wider of `number_type` and the type of `number`."""
    return max(number_type, number.__class__, key=list(NUMBER_DTYPES).index)


def _holds_numbers(items: LoopList) -> bool:
    first = items.segments[0]
    return first.holds_numbers if isinstance(first, PackedItems) else not isinstance(first, Tensor)


def _as_integers(items: Any) -> Tensor | None:
    """A lazy list of ints as a vector, or None for anything else."""
    if not isinstance(items, LazyTensorList | LoopList) or not items.is_lazy:
        return None
    if isinstance(items, LoopList) and not _holds_numbers(items):
        return None
    numbers = items.stacked(0) if isinstance(items, LoopList) else items.elements
    if numbers.dim() != 1 or numbers.dtype not in (torch.int64, torch.int32):
        return None
    return numbers


def _sum(items: Any, start: Any = 0) -> Any:
    if isinstance(items, LoopList) and items.is_lazy:
        total = items.stacked(0).sum(0)
        return start + (total.item() if _holds_numbers(items) else total)
    integers = _as_integers(items)
    if integers is None:
        is_lazy = isinstance(items, python_data.LazyList) and items.is_lazy
        return items.total(start) if is_lazy else sum(items, start)
    return start + integers.sum().item()


def _extreme_substitute(builtin: Callable[..., Any], reduce: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    """A substitute for `min` or `max` that takes a lazy list of ints without iterating over it."""

    def extreme(*args: Any, **kwargs: Any) -> Any:
        integers = _as_integers(args[0]) if len(args) == 1 and not kwargs else None
        if integers is None:
            return python_builtins.SUBSTITUTES[builtin](*args, **kwargs)
        return reduce(integers).item()

    return extreme


def _copying_substitute(container_type: type) -> Callable[..., Any]:
    """A substitute for `list` or `tuple` that copies a `LoopList` without iterating over it."""
    fallback = python_builtins.SUBSTITUTES.get(container_type, container_type)

    def copied(*args: Any) -> Any:
        if args and isinstance(args[0], LoopList):
            return LoopList(segments_of(args[0]), args[0].on_read)
        if args and isinstance(args[0], Pieces | LazyTensorList) and args[0].is_lazy:
            return copy.copy(args[0])
        return fallback(*args)

    return copied


#: What a rewritten function calls in place of these builtins. They override `python_builtins.SUBSTITUTES` in every
#: rewritten function, with a loop or without, since a `LoopList` may be handed to any of them.
SUBSTITUTES: dict[Any, Any] = {
    sum: _sum,
    min: _extreme_substitute(min, torch.min),
    max: _extreme_substitute(max, torch.max),
    list: _copying_substitute(list),
    tuple: _copying_substitute(tuple),
}
