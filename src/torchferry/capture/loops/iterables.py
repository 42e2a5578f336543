"""Turns what a loop iterates over into a trip count, and a formula for the item at an index.

A Loop's body is traced once, at a symbolic index, so it cannot take its item from a Python iterator. With `n` the
dynamic length of `x`:

    iterable           trip count      item at index i
    x                  n               x.select(0, i)
    range(1, n)        max(n - 1, 0)   1 + i
    enumerate(x)       n               (i, x.select(0, i))
    x.split(4)         (n + 3) // 4    x.narrow(0, 4 * i, min(4, n - 4 * i))

`enumerate`, `split` and their like would specialize `n` before the loop even starts, so `lazy_version` replaces them.
Where the length is static, they behave as usual.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.loops.lists import LoopList
from torchferry.capture.symbolic import lazy_lists, python_data
from torchferry.capture.symbolic.pieces import Pieces
from torchferry.capture.symbolic.sym_node import compute, is_symbolic

_MAX_CHAINED_CHOICES = 8  # items of which the data picks one, that are tested one after the other


class IndexedSequence(python_data.LazyList):
    """The list `[item(0), item(1), ...]`, where both `size` and the index may be symbolic. Size None is endless."""

    def __init__(self, size: Any, item: Callable[[Any], Any]) -> None:
        self.size = size
        self.item = item

    def as_list(self) -> list[Any]:
        return [self.item(index) for index in range(self.size)]

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return python_data.tensor(self.data, dtype, device)

    def length(self) -> Any:
        return self.size if self.is_lazy else len(self.data)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_lazy or isinstance(index, slice):
            return self.data[index]
        if type(index) is int and index < 0:
            index = index + self.size
        return self.item(index)


def as_indexed(iterable: Any) -> IndexedSequence | None:
    """The iterable as an `IndexedSequence`, or None if it cannot give its item at a symbolic index.

    An `itertools.count` is used up by this, as its start and step can only be seen by taking two items.
    """
    if isinstance(iterable, range):
        return IndexedSequence(len(iterable), lambda index: iterable.start + index * iterable.step)
    if isinstance(iterable, itertools.count):
        first = next(iterable)
        second = next(iterable)
        return IndexedSequence(None, lambda index: first + index * (second - first))
    if isinstance(iterable, Tensor) and iterable.dim():
        return _unbind(iterable)
    if python_data.is_traced_array(iterable) and iterable.ndim:
        return IndexedSequence(iterable.tensor.shape[0], iterable.__getitem__)
    if isinstance(iterable, lazy_lists.LazyRange) and iterable.is_lazy:
        start, _, step = iterable.bounds
        return IndexedSequence(iterable.length(), lambda index: start + index * step)
    if isinstance(iterable, IndexedSequence | LoopList | Pieces | lazy_lists.LazyTensorList) and iterable.is_lazy:
        return IndexedSequence(iterable.length(), iterable.__getitem__)
    return None


def has_dynamic_length(iterable: Any) -> bool:
    if isinstance(iterable, itertools.count):
        return False
    sequence = as_indexed(iterable)
    return sequence is not None and is_symbolic(sequence.size)


def lazy_version(function: Any, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in place of `function`, so that a result of dynamic length stays lazy.

    `fallback` is called for any other function, and for a result of static length.
    """
    lazy_function = _find_lazy_function(function)
    if lazy_function is None:
        return fallback

    def call(*args: Any, **kwargs: Any) -> Any:
        sequence = lazy_function(*args, **kwargs)
        if sequence is not None and is_symbolic(sequence.length()):
            return sequence
        return fallback(*args, **kwargs)

    return call


def _find_lazy_function(function: Any) -> Callable[..., Any] | None:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, Tensor):
        if function.__name__ not in _LAZY_TENSOR_METHODS:
            return None
        return functools.partial(_LAZY_TENSOR_METHODS[function.__name__], owner)
    # The search is by identity, since the model may call an object that is not hashable.
    for original, lazy_function in _LAZY_FUNCTIONS.items():
        if original is function:
            return lazy_function
    return None


# Each of the following takes the arguments of the function that it replaces, and returns None to decline.


def _unbind(x: Tensor, dim: int = 0) -> IndexedSequence:
    return IndexedSequence(x.shape[dim], lambda index: x.select(dim, index))


def _split(x: Tensor, size: Any = None, dim: int = 0, **_: Any) -> IndexedSequence | None:
    if not isinstance(size, int):
        return None

    def piece(index: Any) -> Tensor:
        if type(size) is int and size == 1:
            return x.select(dim, index).unsqueeze(dim)
        start = index * size
        return x.narrow(dim, start, compute("sym_min", size, x.shape[dim] - start))

    return IndexedSequence((x.shape[dim] + size - 1) // size, piece)


def _to_list(x: Tensor) -> lazy_lists.LazyTensorList | None:
    if x.dim() == 0:
        return None
    return lazy_lists.LazyTensorList(x.clone())


def _zip(*iterables: Any, **_: Any) -> IndexedSequence | None:
    if not any(has_dynamic_length(iterable) for iterable in iterables):
        return None
    candidates = [_as_indexed_operand(iterable) for iterable in iterables]
    sequences = [sequence for sequence in candidates if sequence is not None]
    if len(sequences) < len(iterables):
        return None
    sizes = [sequence.size for sequence in sequences if sequence.size is not None]
    shortest = functools.reduce(functools.partial(compute, "sym_min"), sizes)
    return IndexedSequence(shortest, lambda index: tuple(sequence.item(index) for sequence in sequences))


def _as_indexed_operand(iterable: Any) -> IndexedSequence | None:
    """As `as_indexed`, but it also takes a list of modules, from which a symbolic index chooses by branching."""
    if not isinstance(iterable, torch.nn.ModuleList):
        return as_indexed(iterable)
    modules = list(iterable)
    return IndexedSequence(len(modules), functools.partial(choose_by_branching, modules))


def choose_by_branching(items: Any, position: Any) -> Any:
    """The item that the data picks, found so that each item is a side of a branch."""
    position = position % len(items)
    if len(items) > _MAX_CHAINED_CHOICES:
        return _choose_by_bisection(items, position)
    for candidate, item in enumerate(items[:-1]):
        if position == candidate:
            return item
    return items[-1]


def _choose_by_bisection(items: Any, position: Any) -> Any:
    """A chain of Ifs would be nested deeper than a protobuf may be."""
    low = 0
    high = len(items)
    while high - low > 1:
        middle = (low + high) // 2
        if position < middle:
            high = middle
        else:
            low = middle
    return items[low]


def _enumerate(iterable: Any, start: Any = 0) -> IndexedSequence | None:
    return _zip(itertools.count(start), iterable)


def _reversed(iterable: Any) -> IndexedSequence | None:
    # A `LazyRange` has a substitute of its own, whose result is still a range.
    if not has_dynamic_length(iterable) or isinstance(iterable, lazy_lists.LazyRange):
        return None
    sequence = as_indexed(iterable)
    if sequence is None:
        return None
    return IndexedSequence(sequence.size, lambda index: sequence.item(sequence.size - 1 - index))


_LAZY_TENSOR_METHODS: dict[str, Callable[..., Any]] = {"unbind": _unbind, "split": _split, "tolist": _to_list}
_LAZY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.unbind: _unbind,
    torch.split: _split,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
}
