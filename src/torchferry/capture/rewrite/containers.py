"""Proxies that let a dict, a list or a tensor take a symbolic key or index without specializing it.

Python hashes a dict's key and converts a list's index to an int, and either would specialize a size. With `h` dynamic:

    cache[h]             compares `h` with each key, and each comparison is a branch
    [0.5, 0.25][h % 2]   is a Gather from a constant

A proxy lasts for one subscript, one `in`, or one call of `get` or `setdefault`. The `Interceptors` make them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.capture.symbolic import numpy_arrays, python_data, source_analysis
from torchferry.capture.symbolic.dict_keys import SymbolicKey
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.shapes.expr import is_data_dependent


class SymbolicEntry(NamedTuple):
    """An entry that a trace stored in a dict of the model under a symbolic key. It is removed when the trace ends."""

    table: dict[Any, Any]
    key: SymbolicKey


def is_symbolic_key(key: Any) -> bool:
    """Whether the key holds a symbolic number, or is a string into which one was formatted."""
    if isinstance(key, tuple):
        return any(is_symbolic_key(part) for part in key)
    return is_symbolic(key) or (isinstance(key, str) and source_analysis.CACHE_KEY_MARK in key)


class DictProxy:
    """A dict or a set, in which a symbolic key is looked up by comparing it with each stored key.

    An entry that is stored under a new symbolic key is noted in `symbolic_entries`.
    """

    def __init__(self, table: Any, symbolic_entries: list[SymbolicEntry]) -> None:
        self.table = table
        self.symbolic_entries = symbolic_entries

    def _stored_key(self, key: Any) -> Any:
        """The key to use on the real table. For a symbolic key that equals no stored one, it is a new `SymbolicKey`."""
        if not is_symbolic_key(key):
            return key
        for stored in self.table:
            unwrapped = stored.value if isinstance(stored, SymbolicKey) else stored
            if key == unwrapped:
                return stored
        return SymbolicKey(key)

    def _is_new_symbolic(self, stored_key: Any) -> bool:
        return isinstance(stored_key, SymbolicKey) and stored_key not in self.table

    def __contains__(self, key: Any) -> bool:
        return self._stored_key(key) in self.table

    def __getitem__(self, key: Any) -> Any:
        stored_key = self._stored_key(key)
        if self._is_new_symbolic(stored_key) and hasattr(self.table, "__missing__"):
            return self.table[key]  # `__missing__` has to see the model's own key
        return self.table[stored_key]

    def __setitem__(self, key: Any, value: Any) -> None:
        stored_key = self._stored_key(key)
        if self._is_new_symbolic(stored_key):
            stored_key = SymbolicKey(key)
            self.symbolic_entries.append(SymbolicEntry(self.table, stored_key))
        self.table[stored_key] = value

    def __delitem__(self, key: Any) -> None:
        del self.table[self._stored_key(key)]

    def get(self, key: Any, *default: Any) -> Any:
        return self.table.get(self._stored_key(key), *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class TensorProxy:
    """A tensor, whose index may hold lazy lists.

    Torch iterates over the lists in an index before any mode sees it, which would specialize the length of a lazy one.
    So they are made tensors first.
    """

    def __init__(self, container: Any) -> None:
        self.container = container

    def __contains__(self, item: Any) -> bool:
        return item in self.container

    def __getitem__(self, index: Any) -> Any:
        return self.container[_as_tensor_index(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.container[_as_tensor_index(index)] = value

    def __delitem__(self, index: Any) -> None:
        del self.container[index]


class SequenceProxy(TensorProxy):
    """A list, a tuple, a `ModuleList` or a NumPy array, which may be read at a symbolic index."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.container, np.ndarray):
            return _read_array(self.container, index)
        position = python_data.number(index)
        if not is_symbolic(position) or not self.container:
            return self.container[index]
        dtype = _dtype_of_numbers(self.container)
        if dtype is not None:
            return python_data.tensor(list(self.container), dtype)[position].item()
        if is_data_dependent(position.node.expr):
            return _choose_by_branching(self.container, position)
        return self.container[position]


def _as_tensor_index(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(_as_tensor_index(part) for part in index)
    if isinstance(index, python_data.LazyList):
        return python_data.tensor(index)
    return python_data.unwrap(index)


def _read_array(array: np.ndarray, index: Any) -> Any:
    """Indexes a traced copy of the array if the index is symbolic, and else the array itself."""
    parts = index if isinstance(index, tuple) else (index,)
    positions = []
    for part in parts:
        if isinstance(part, slice):
            positions += [part.start, part.stop]
        else:
            positions.append(part)
    if python_data.holds_symbols(positions):
        return numpy_arrays.wrap(torch.tensor(array))[index]
    return array[index]


def _dtype_of_numbers(items: Any) -> torch.dtype | None:
    """The dtype of a tensor that can hold the items, or None unless they are all numbers."""
    if all(isinstance(item, int) and not isinstance(item, bool) for item in items):
        return torch.int64
    if all(isinstance(item, int | float) for item in items):
        return torch.float64
    return None


def _choose_by_branching(items: Any, position: Any) -> Any:
    """The item that the data picks, found so that each item is a side of a branch."""
    position = position % len(items)
    for candidate, item in enumerate(items[:-1]):
        if position == candidate:
            return item
    return items[-1]
