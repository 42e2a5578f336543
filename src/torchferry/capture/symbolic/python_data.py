"""Builds tensors from Python data that has symbolic parts.

`torch.tensor([h, w])` reads its elements in C++ as plain numbers, which specializes both sizes. `tensor` builds the
same tensor from operators that the tracer sees: here, a `stack` of two `scalar_tensor`s.

The data may be any nesting of lists and tuples. Besides plain numbers, it may hold symbolic numbers, tensors, lazy
lists, and *traced arrays*, which are what the model gets in place of NumPy arrays that depend on the inputs.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.symbolic.sym_node import hint, is_symbolic, numpy_type
from torchferry.compat import torch_private


class LazyList(collections.UserList[Any]):
    """The base class of lists whose length is symbolic. `lazy_lists.py` has the common kinds.

    Such a list can become a tensor as it is. Any use that needs the single items, such as iterating, materializes
    the list: that specializes its length, and from then on it acts as an ordinary list.
    """

    _materialized: list[Any] | None = None

    def as_list(self) -> list[Any]:
        """Computes the items, which specializes the length."""
        raise NotImplementedError

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        """Returns `torch.tensor(self, dtype=dtype, device=device)`."""
        raise NotImplementedError

    def length(self) -> Any:
        """Returns the length. Unlike `len`, a subclass may give a symbolic one."""
        return len(self.data)

    def shallow_list(self) -> Any:
        """Returns `list(self)`. A subclass may keep that lazy."""
        return list(self)

    def total(self, start: Any) -> Any:
        """Returns `sum(self, start)`. A subclass may do without the single items."""
        return sum(self, start)

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        """Returns `join(self, dim)`, where `join` is `torch.cat` or `torch.stack`."""
        return join(self.data, dim)

    @property
    def data(self) -> list[Any]:  # type: ignore[override]
        """The items. Every method of `UserList` reads this, and so materializes the list."""
        if self._materialized is None:
            self._materialized = self.as_list()
        return self._materialized

    @property
    def is_lazy(self) -> bool:
        """Whether the list has not been materialized yet."""
        return self._materialized is None

    def __iter__(self) -> Any:
        return iter(self.data)

    def __copy__(self) -> LazyList:
        """`UserList` would look for the items in the instance's own attributes."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        if self._materialized is not None:
            copied._materialized = list(self._materialized)
        return copied

    # `UserList` would pass the results of these to the subclass's constructor, which does not take a list.
    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __add__(self, other: Iterable[Any]) -> Any:
        return [*self.data, *other]

    def __radd__(self, other: Iterable[Any]) -> Any:
        return [*other, *self.data]

    def __mul__(self, count: Any) -> Any:
        return self.data * count

    __rmul__ = __mul__


def materialized(value: Any) -> Any:
    """Turns a lazy list into the real list that torch's own functions need. Anything else is returned as it is."""
    return value.data if isinstance(value, LazyList) else value


def is_traced_array(value: Any) -> bool:
    """Whether the value is what the model gets in place of a NumPy array that depends on the inputs."""
    return torch_private.is_numpy_on_torch_array(value)


def unwrap(value: Any) -> Any:
    """Returns the tensor behind a traced array. Anything else is returned as it is."""
    return value.tensor if is_traced_array(value) else value


def number(value: Any) -> Any:
    """Returns the `item()` of a tensor or traced array of one element, as Python's numeric functions would read it.

    Any other traced array becomes its tensor, and anything else is returned as it is.
    """
    value = unwrap(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return value


def holds_symbols(value: Any) -> bool:
    """Whether a number or nested list has parts that torch and NumPy would read as plain numbers, and so lose.

    A tensor counts only inside a list.
    """
    if isinstance(value, list | tuple):
        return any(holds_symbols(item) or isinstance(item, Tensor) for item in value)
    return is_symbolic(value) or isinstance(value, LazyList) or is_traced_array(value)


def tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    """Does what `torch.tensor` does, for data that may have symbolic parts. A tensor is cast, and not copied."""
    data = unwrap(data)
    if isinstance(data, Tensor):
        return data.to(dtype or data.dtype)
    if not holds_symbols(data):
        return torch.tensor(data, dtype=dtype, device=device)
    if isinstance(data, LazyList):
        if data.is_lazy:
            return data.tensor(dtype, device)
        return tensor(data.data, dtype, device)

    if dtype is None:
        dtype = functools.reduce(torch.promote_types, _leaf_dtypes(data))
    if is_symbolic(data):
        return torch.scalar_tensor(data, dtype=dtype, device=device)
    rows = [tensor(item, dtype, device) for item in data]
    for index, item in enumerate(data):
        if isinstance(item, Tensor):  # `torch.tensor` reads a tensor inside a list as one number.
            rows[index] = rows[index].reshape([])
    return torch.stack(rows)


def _leaf_dtypes(data: Any) -> list[torch.dtype]:
    """Returns the dtype that torch gives each leaf of a nested list."""
    if isinstance(data, list | tuple):
        return [dtype for item in data for dtype in _leaf_dtypes(item)]
    data = unwrap(data)
    if isinstance(data, Tensor):
        return [data.dtype]
    if is_symbolic(data) and numpy_type(data) is not None:
        return [torch.tensor(data.plain_hint()).dtype]
    return [tensor(hint(data)).dtype]


def legacy_tensor(dtype: torch.dtype, *args: Any) -> Tensor:
    """Does what `torch.FloatTensor(...)` and `x.new(...)` do, which take either sizes or data."""
    first = args[0]
    if isinstance(first, torch.Size) or is_symbolic(first) or isinstance(first, int):
        return torch.empty(*args, dtype=dtype)
    return tensor(first, dtype)
