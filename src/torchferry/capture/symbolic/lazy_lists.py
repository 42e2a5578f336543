"""Lists whose length is symbolic, for the Python idioms that build one only to make a tensor of it.

    torch.tensor([0.5] * n)                     # Repeated
    torch.tensor(range(n))                      # LazyRange
    torch.tensor([i / n for i in range(n)])     # Computed
    torch.tensor(x.nonzero().tolist())          # Values

A real list would specialize its length. Each class here keeps what is needed to compute the tensor instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.python_data import LazyList
from torchferry.capture.symbolic.sym_node import compute, expression
from torchferry.shapes.expr import is_data_dependent


class LazyRepeat(LazyList):
    """The list `items * times`, where `times` is symbolic."""

    def __init__(self, items: list[Any], times: Any) -> None:
        self._items = list(items)
        self._times = times

    def as_list(self) -> list[Any]:
        return self._items * int(self._times)

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return self._repeat_along(python_data.tensor(self._items, dtype, device), 0)

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        return self._repeat_along(join(self._items, dim), dim)

    def _repeat_along(self, once: Tensor, dim: int) -> Tensor:
        repeats = [1] * once.dim()
        repeats[dim % once.dim()] = self._times
        return once.repeat(repeats)


class LazyComprehension(LazyList):
    """The list `[arithmetic for i in range(size)]`, where `size` is symbolic.

    The interceptors evaluate the arithmetic twice. On the first index it gives `first`, whose type is that of the
    items. On a float64 tensor of all the indices it gives `elements`.
    """

    def __init__(self, first: Any, elements: Any) -> None:
        if not isinstance(first, int | float) or not isinstance(elements, Tensor):
            raise TypeError("Only a list of numbers that follow from the index can have a dynamic length.")
        self._is_integer = isinstance(first, int)
        self.elements = elements

    def as_list(self) -> list[Any]:
        elements = self.elements.long() if self._is_integer else self.elements
        return list(to_list(elements))

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        default_dtype = torch.int64 if self._is_integer else torch.get_default_dtype()
        return self.elements.to(device, dtype or default_dtype)


class LazyRange(LazyList):
    """A `range` with a symbolic bound, or the list of one. It takes the arguments of `range`."""

    def __init__(self, *bounds: Any) -> None:
        if len(bounds) == 1:
            bounds = (0, *bounds)
        if len(bounds) == 2:
            bounds = (*bounds, 1)
        #: The start, the stop and the step.
        self.bounds = bounds[:3]

    def as_list(self) -> list[Any]:
        return list(range(*self.bounds))

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return torch.arange(*self.bounds, device=device).to(dtype or torch.int64)

    def __getitem__(self, index: Any) -> Any:
        if self.is_lazy and index == slice(None, None, -1):
            return self.reversed()
        return self.data[index]

    def length(self) -> Any:
        if not self.is_lazy:
            return len(self.data)
        start, stop, step = self.bounds
        steps_rounded_up = -((start - stop) // step)
        return compute("sym_max", steps_rounded_up, 0)

    def reversed(self) -> LazyRange:
        start, _, step = self.bounds
        last = start + (self.length() - 1) * step
        return LazyRange(last, start - step, -step)


class LazyTensorList(LazyList):
    """The `tolist()` of a tensor whose first size is symbolic."""

    def __init__(self, elements: Tensor) -> None:
        self.elements = elements

    def as_list(self) -> list[Any]:
        return [to_list(row) for row in self.elements.unbind()]

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        if dtype is None:
            # A real list holds Python numbers, so the tensor gets torch's default dtype for those.
            dtype = torch.tensor(python_type(self.elements.dtype)()).dtype
        return self.elements.to(device, dtype)

    def length(self) -> Any:
        return self.elements.shape[0] if self.is_lazy else len(self.data)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_lazy:
            return self.data[index]
        if _is_open_ended(index):
            return LazyTensorList(self.elements[index])
        return to_list(self.elements[index])

    def holds_numbers(self) -> bool:
        """Whether the list is still lazy, and its items are real numbers and not lists."""
        return self.is_lazy and self.elements.dim() == 1 and not self.elements.is_complex()

    def __add__(self, other: Iterable[Any]) -> Any:
        if not self._can_concatenate(other):
            return super().__add__(other)
        return _concatenated(self, other)

    def __radd__(self, other: Iterable[Any]) -> Any:
        if not self._can_concatenate(other):
            return super().__radd__(other)
        return _concatenated(other, self)

    def _can_concatenate(self, other: Any) -> bool:
        """Whether both lists hold only ints, as in `[0] + ends.tolist()`."""
        if not self._holds_integers():
            return False
        if isinstance(other, LazyTensorList):
            return other._holds_integers()
        return isinstance(other, list) and all(item.__class__ is int for item in other)

    def _holds_integers(self) -> bool:
        return self.holds_numbers() and python_type(self.elements.dtype) is int


def _concatenated(*lists: Any) -> LazyTensorList:
    return LazyTensorList(torch.cat([python_data.tensor(items, torch.int64) for items in lists]))


def _is_open_ended(index: Any) -> bool:
    """Whether the index is a slice such as `1:` or `:-1`, whose length grows with the list's."""
    if not isinstance(index, slice) or index.step is not None:
        return False
    if not all(type(bound) in (int, type(None)) for bound in (index.start, index.stop)):
        return False
    return (index.start or 0) >= 0 and (index.stop is None or index.stop < 0)


def python_type(dtype: torch.dtype) -> type:
    """The type of the numbers that `item()` and `tolist()` give for a dtype."""
    if dtype == torch.bool:
        return bool
    if dtype.is_complex:
        return complex
    return float if dtype.is_floating_point else int


def to_list(x: Tensor) -> Any:
    """Does what `x.tolist()` does, with symbolic numbers as items. A list of data-dependent length stays lazy."""
    if x.dim() == 0:
        return x.item()
    if is_data_dependent(expression(x.shape[0])):
        return LazyTensorList(x.clone())  # The list must not see later writes to `x`.
    return [to_list(row) for row in x.unbind()]
