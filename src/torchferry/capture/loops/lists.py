"""Sequences of unknown length: those that a loop goes through, and the lists that it fills."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.symbolic import python_builtins
from torchferry.capture.symbolic.sym_node import compute, is_symbolic


class Rows(python_builtins.LazyList):
    """`[item(0), item(1), ...]`. A `size` of None has no end."""

    def __init__(self, size: Any, item: Callable[[Any], Any]) -> None:
        self.size, self.item = size, item

    def as_list(self) -> list[Any]:
        return [self.item(index) for index in range(self.size)]

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return python_builtins.tensor(self.data, dtype, device)

    def length(self) -> Any:
        return self.size if self.is_lazy else len(self.data)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_lazy or isinstance(index, slice):
            return self.data[index]
        return self.item(index + self.size if type(index) is int and index < 0 else index)


class Pile(NamedTuple):
    """What a Loop appended: stacked on a new first axis, or joined on `axis` if that differs between items."""

    tensor: Tensor
    axis: int | None
    size: Any
    #: As they were in this run.
    items: list[Any]
    is_of_numbers: bool


class Collected(python_builtins.LazyList):
    """A list of single items and piles. `on_read` is called for every use but appending."""

    def __init__(self, parts: Iterable[Any], on_read: Callable[[], None] = lambda: None) -> None:
        self.parts, self.on_read = list(parts), on_read

    def append(self, item: Any) -> None:
        (self.parts if self.is_lazy else self.data).append(item)

    def extend(self, other: Iterable[Any]) -> None:
        for item in parts_of(other):
            self.append(item)

    def __iadd__(self, other: Iterable[Any]) -> Collected:
        self.extend(other)
        return self

    def __add__(self, other: Iterable[Any]) -> Collected:
        return Collected([*parts_of(self), *parts_of(other)], self.on_read)

    def __radd__(self, other: Iterable[Any]) -> Collected:
        return Collected([*other, *parts_of(self)], self.on_read)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_lazy:
            return self.data[index]
        if type(index) is int and index in (0, -1) and not isinstance(self.parts[index], Pile):
            return self.parts[index]
        whole, is_of_numbers = self.stacked(0), any(isinstance(x, Pile) and x.is_of_numbers for x in self.parts)
        if not isinstance(index, slice):
            return whole[index].item() if is_of_numbers else whole[index]
        whole = whole.flip(0) if index == slice(None, None, -1) else whole[index]
        return Collected([Pile(whole, None, whole.shape[0], real_items(self)[index], is_of_numbers)])

    def as_list(self) -> list[Any]:
        return [self[index] for index in range(self.length())]

    def length(self) -> Any:
        self.on_read()
        return sum(part.size if isinstance(part, Pile) else 1 for part in parts_of(self))

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        whole = self.stacked(0)
        return whole.to(device, dtype or python_builtins.tensor(real_items(self)[:1]).dtype)

    def stacked(self, dim: int) -> Tensor:
        self.on_read()
        if any(isinstance(part, Pile) and part.axis is not None for part in self.parts):
            raise _unequal()
        return torch.cat([x.tensor if isinstance(x, Pile) else as_tensor(x)[None] for x in self.parts]).movedim(0, dim)

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        def whole(pile: Pile) -> Tensor:
            axis = dim % (pile.tensor.dim() - (pile.axis is None))
            if pile.axis not in (None, axis):
                raise _unequal()
            return pile.tensor.movedim(0, axis).flatten(axis, axis + 1) if pile.axis is None else pile.tensor

        if join is torch.stack:
            return self.stacked(dim)
        self.on_read()
        return join([whole(part) if isinstance(part, Pile) else part for part in self.parts], dim)


def _unequal() -> Exception:
    return TypeError("A list that a loop fills with tensors of different sizes can only be concatenated on that axis.")


def parts_of(items: Any) -> list[Any]:
    return list(items.parts if isinstance(items, Collected) and items.is_lazy else items)


def real_items(items: Any) -> list[Any]:
    return [item for part in parts_of(items) for item in (part.items if isinstance(part, Pile) else [part])]


def as_tensor(item: Any, kind: type | None = None) -> Tensor:
    """A Python number keeps all its digits."""
    if isinstance(item, Tensor):
        return item
    return torch.scalar_tensor(item, dtype=NUMBERS[kind or item.__class__])


NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def rows_of(items: Any) -> Rows | None:
    """None unless an item can be had for a symbolic index."""
    if isinstance(items, range):
        return Rows(len(items), lambda index: items.start + index * items.step)
    if isinstance(items, itertools.count):
        first, second = next(items), next(items)
        return Rows(None, lambda index: first + index * (second - first))
    if isinstance(items, Tensor) and items.dim():
        return _unbind(items)
    if isinstance(items, python_builtins.LazyRange) and items.is_lazy:
        return Rows(items.length(), lambda index: items.bounds[0] + index * items.bounds[2])
    return (
        Rows(items.length(), items.__getitem__)
        if isinstance(items, Rows | Collected | python_builtins.Values) and items.is_lazy
        else None
    )


def is_dynamic(items: Any) -> bool:
    return not isinstance(items, itertools.count) and (rows := rows_of(items)) is not None and is_symbolic(rows.size)


def _unbind(x: Tensor, dim: int = 0) -> Rows:
    return Rows(x.shape[dim], lambda index: x.select(dim, index))


def _split(x: Tensor, size: Any, dim: int = 0) -> Rows | None:
    def piece(index: Any) -> Tensor:
        return x.select(dim, index).unsqueeze(dim) if type(size) is int and size == 1 else chunk(index * size)

    def chunk(start: Any) -> Tensor:
        return x.narrow(dim, start, compute("sym_min", size, x.shape[dim] - start))

    return Rows((x.shape[dim] + size - 1) // size, piece) if isinstance(size, int) else None


def _to_list(x: Tensor) -> python_builtins.Values | None:
    return python_builtins.Values(x.clone()) if x.dim() else None


def _zip(*sequences: Any, **_: Any) -> Rows | None:
    every = [rows_of(each) for each in sequences] if any(map(is_dynamic, sequences)) else [None]
    if not (rows := [each for each in every if each is not None]) or len(rows) < len(every):
        return None
    size = functools.reduce(functools.partial(compute, "sym_min"), [x.size for x in rows if x.size is not None])
    return Rows(size, lambda index: tuple(each.item(index) for each in rows))


def _reversed(items: Any) -> Rows | None:
    rows = rows_of(items) if is_dynamic(items) and not isinstance(items, python_builtins.LazyRange) else None
    return None if rows is None else Rows(rows.size, lambda index: rows.item(rows.size - 1 - index))


_LAZY: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.unbind, "unbind"], _unbind),
    **dict.fromkeys([torch.split, "split"], _split),
    "tolist": _to_list,
    zip: _zip,
    enumerate: lambda items, start=0: _zip(itertools.count(start), items),
    reversed: _reversed,
}


def lazily(function: Any, plain: Callable[..., Any]) -> Callable[..., Any]:
    """In a function whose loops may be rolled, what would list a dynamic number of items gives `Rows`."""
    owner = getattr(function, "__self__", None)
    key = function.__name__ if isinstance(owner, Tensor) else function
    lazy = next((each for known, each in _LAZY.items() if known is key or (type(key) is str and known == key)), None)

    def call(*args: Any, **kwargs: Any) -> Any:
        rows = lazy(*[owner] * isinstance(owner, Tensor), *args, **kwargs) if lazy else None
        return rows if rows is not None and is_symbolic(rows.length()) else plain(*args, **kwargs)

    return call if lazy else plain


def total(items: Any, start: Any = 0) -> Any:
    if not isinstance(items, Collected) or not items.is_lazy:
        return sum(items, start)
    whole = items.stacked(0).sum(0)
    return start + (whole if isinstance(real_items(items)[0], Tensor) else whole.item())


def _unless_collected(plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: Collected(parts_of(args[0])) if args and isinstance(args[0], Collected) else plain(*args)


#: These go before those of `idioms`, as a list from a loop may be handed to any function.
SUBSTITUTES: dict[Any, Any] = {
    sum: total,
    **{kind: _unless_collected(python_builtins.SUBSTITUTES.get(kind, kind)) for kind in (list, tuple)},
}
