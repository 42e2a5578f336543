"""Carries a list that grows with each call as one tensor, since a form for each of its lengths would never end.

    self.keys.append(k)                 state_keys = cat([state_keys, k[None]])
    torch.stack(self.keys)              state_keys

Items of one shape are stacked. Items whose sizes differ on one axis, as chunks of a stream do, are concatenated along
it, and only their number is kept besides. The model can then do no more than count and concatenate them.

Python's numbers are stacked too, if they are all of one type.

A plain run gets a real list. A trace gets a `GrowingList`, whose length is symbolic.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.loops.iterables import IndexedSequence
from torchferry.capture.symbolic.sym_node import compute, is_symbolic
from torchferry.core import origin
from torchferry.core.errors import ConversionError

#: The dtypes that hold Python's numbers exactly.
NUMBER_DTYPES = {int: torch.int64, float: torch.float64}


class UnevenItems(RuntimeError):
    """The items of a list have shapes that do not fit into one tensor."""


class NeedsSingleItems(ConversionError):
    """The model does more with a list than its concatenated items allow."""


def pack(items: Any, axis: int | None) -> tuple[Tensor, Any]:
    """Returns the items as one tensor, and their number. They are stacked if `axis` is None."""
    try:
        if isinstance(items, GrowingList) and items.is_lazy:
            return items.packed(), items.length()
        if number_type(items):
            items = [_as_tensor(number) for number in items]
        packed = torch.stack(list(items)) if axis is None else torch.cat(list(items), axis)
    except RuntimeError as error:
        raise UnevenItems(str(error)) from error
    return packed, len(items)


def unpack(packed: Tensor, axis: int | None, count: Any) -> list[Tensor]:
    """The items for a plain run. Of concatenated ones, the first gets all the elements, and the others none."""
    if axis is None:
        return [item.clone() for item in packed]
    return [packed, *[packed.narrow(axis, 0, 0)] * (count - 1)]


class GrowingList(IndexedSequence):
    """A list or deque of tensors in a trace. Whatever needs each item by itself turns into a Loop, or is refused."""

    def __init__(self, kind: type, packed: Tensor, axis: int | None, count: Any, maxlen: int | None) -> None:
        #: What this is in a plain run.
        self.kind = kind
        self._packed = packed
        self._axis = axis
        self._count = count
        #: The items after the packed ones. They stay apart, as the model may still write to them.
        self._appended: list[Tensor] = []
        self.maxlen = maxlen

    @property
    def size(self) -> Any:
        size = self._count + len(self._appended)
        return size if self.maxlen is None else compute("sym_min", size, self.maxlen)

    def item(self, index: Any) -> Any:
        self._require_stack()
        return self._unpacked(self.packed()[index])

    def as_list(self) -> list[Any]:
        self._require_stack()
        return super().as_list()

    def packed(self) -> Tensor:
        if not self._appended:
            return self._packed
        if self.maxlen is not None:
            self._require_stack()
        if self._axis is not None:
            return torch.cat([self._packed, *self._appended], self._axis)
        stack = torch.cat([self._packed, torch.stack(self._appended)])
        return stack if self.maxlen is None else stack[-self.maxlen :]

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        packed = self.packed().clone()
        if join is not torch.stack and dim % packed.dim() == self._axis:
            return packed
        self._require_stack()
        if join is torch.stack:
            return packed.movedim(0, dim)
        dim %= packed.dim() - 1
        return packed.movedim(0, dim).flatten(dim, dim + 1)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_lazy:
            return self.data[index]
        if isinstance(index, slice):
            self._require_stack()
            items = self.packed()[index]
            return type(self)(list, items, None, items.shape[0], maxlen=None)
        if type(index) is int and -len(self._appended) <= index < 0:
            return self._unpacked(self._appended[index])
        return self.item(index)

    def __delitem__(self, index: Any) -> None:
        if index in (0, -1):
            self.pop(index)
        else:
            del self.data[index]

    def __add__(self, other: Iterable[Any]) -> Any:
        result = self.copy()
        result.extend(other)
        return result

    def __iadd__(self, other: Iterable[Any]) -> GrowingList:
        self.extend(other)
        return self

    def copy(self) -> GrowingList:
        result = copy.copy(self)
        result._appended = list(self._appended)
        return result

    def shallow_list(self) -> GrowingList:
        return type(self)(list, self.packed(), self._axis, self.size, maxlen=None)

    def total(self, start: Any) -> Any:
        self._require_stack()
        return start + self._unpacked(self.packed().sum(0))

    def append(self, item: Any) -> None:
        tensor = self._packable(item) if self.is_lazy else None
        if tensor is not None:
            self._appended.append(tensor)
            return
        self.data.append(item)
        if self.maxlen is not None:
            del self.data[: -self.maxlen]

    def extend(self, other: Iterable[Any]) -> None:
        for item in other:
            self.append(item)

    def pop(self, i: Any = -1) -> Any:
        if not self.is_lazy or i not in (0, -1):
            return self.data.pop(i)
        item = self[i]
        self._require_stack()
        self._packed = self.packed()[1:] if i == 0 else self.packed()[:-1]
        self._count = self._packed.shape[0]
        self._appended = []
        return item

    def popleft(self) -> Any:
        return self.pop(0)

    def clear(self) -> None:
        self._materialized = []

    def _packable(self, item: Any) -> Tensor | None:
        """The tensor that stands for an item. None if the item is not of this list's kind."""
        return item if isinstance(item, Tensor) else None

    def _unpacked(self, tensor: Tensor) -> Any:
        """The item that a tensor stands for."""
        return tensor

    def _require_stack(self) -> None:
        if self._axis is not None:
            raise NeedsSingleItems(
                f"This list grows with each call, by tensors whose sizes differ on axis {self._axis}. A file keeps "
                "them joined, so it can only count them, append to them, and concatenate them along that axis.",
                origin.of_caller(),
                "Leave that axis out of --dynamic, or pass --accept-limits for a file that fails if the size changes "
                "between calls.",
            )


class GrowingNumbers(GrowingList):
    """A list or deque of Python's ints, or of its floats, in a trace."""

    @property
    def number_type(self) -> type:
        return float if self._packed.is_floating_point() else int

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        if not self.is_lazy:
            return super().tensor(dtype, device)
        if dtype is None and self.number_type is float:
            dtype = torch.get_default_dtype()
        return self.packed().to(device, dtype, copy=True)

    def _packable(self, item: Any) -> Tensor | None:
        return _as_tensor(item) if _type_of_number(item) is self.number_type else None

    def _unpacked(self, tensor: Tensor) -> Any:
        return tensor.item()


def number_type(items: Sequence[Any]) -> type | None:
    """`int` or `float` if all the items are of that type, and otherwise None."""
    if isinstance(items, GrowingList) and items.is_lazy:
        return items.number_type if isinstance(items, GrowingNumbers) else None
    types = set(map(_type_of_number, items))
    return types.pop() if types in ({int}, {float}) else None


def _type_of_number(item: Any) -> type:
    return type(item.plain_hint() if is_symbolic(item) else item)


def _as_tensor(number: Any) -> Tensor:
    return torch.scalar_tensor(number, dtype=NUMBER_DTYPES[_type_of_number(number)])


def can_be_packed(items: Sequence[Any]) -> bool:
    """Whether a list holds nothing but tensors of one dtype and rank, or nothing but numbers of one type."""
    if isinstance(items, GrowingList) and items.is_lazy:
        return bool(items)
    if number_type(items):
        return True
    are_tensors = all(isinstance(item, Tensor) for item in items)
    return are_tensors and len({(item.dtype, item.dim()) for item in items}) == 1
