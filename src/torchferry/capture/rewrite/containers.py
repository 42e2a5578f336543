"""Proxies that let a dict, a list or a tensor take a symbolic key or index without specializing it.

Python hashes a dict's key and converts a list's index to an int, and either would specialize a size. With `h` dynamic:

    cache[h]             compares `h` with each key, and each comparison is a branch
    cache[f"{h}x{w}"]    does the same with the sizes in the text: the key "24x32" gives `h == 24` and `w == 32`
    [0.5, 0.25][h % 2]   is a Gather from a constant

A proxy lasts for one subscript, one `in`, or one call of `get`, `setdefault` or `pop`. The `Interceptors` make them.
No proxy passes on text that has a mark in it.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.capture.loops.iterables import choose_by_branching
from torchferry.capture.symbolic import dict_keys, numpy_arrays, python_data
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
    return is_symbolic(key) or dict_keys.has_marks(key)


class ObjectProxy:
    """Any object, which gets the real text of a key. That specializes the sizes in it.

    `numbers` gives the number that each mark stands for.
    """

    def __init__(self, container: Any, numbers: Mapping[str, Any]) -> None:
        self.container = container
        self.numbers = numbers

    def _real_key(self, key: Any) -> Any:
        return dict_keys.filled_in(key, self.numbers)

    def __contains__(self, key: Any) -> bool:
        return self._real_key(key) in self.container

    def __getitem__(self, key: Any) -> Any:
        return self.container[self._real_key(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.container[self._real_key(key)] = value

    def __delitem__(self, key: Any) -> None:
        del self.container[self._real_key(key)]


class ModuleDictProxy(ObjectProxy):
    """A `ModuleDict` or a `ParameterDict`, which is read by comparing the text of a key with each stored key."""

    def _stored_key(self, key: Any) -> Any:
        if not dict_keys.has_marks(key):
            return key
        return next((stored for stored in self.container if dict_keys.are_equal(key, stored, self.numbers)), key)

    def __contains__(self, key: Any) -> bool:
        return self._stored_key(key) in self.container

    def __getitem__(self, key: Any) -> Any:
        return self.container[self._stored_key(key)]


class DictProxy:
    """A dict or a set, in which a symbolic key is looked up by comparing it with each stored key.

    An entry that is stored under a new symbolic key is noted in `symbolic_entries`.
    """

    def __init__(self, table: Any, numbers: Mapping[str, Any], symbolic_entries: list[SymbolicEntry]) -> None:
        self.table = table
        self.numbers = numbers
        self.symbolic_entries = symbolic_entries

    def _stored_key(self, key: Any) -> Any:
        """The key to use on the real table. For a symbolic key that equals no stored one, it is a new `SymbolicKey`."""
        is_plain = not is_symbolic_key(key)
        if is_plain and not any(entry.table is self.table for entry in self.symbolic_entries):
            return key
        if is_plain and key in self.table:
            return key
        # The plain keys go first. One that code without interceptors stored may equal an older symbolic one.
        for stored in sorted(self.table, key=lambda stored: isinstance(stored, SymbolicKey)):
            unwrapped = stored.value if isinstance(stored, SymbolicKey) else stored
            if dict_keys.are_equal(key, unwrapped, self.numbers):
                return stored
        return key if is_plain else SymbolicKey(key)

    def _is_new_symbolic(self, stored_key: Any) -> bool:
        return isinstance(stored_key, SymbolicKey) and stored_key not in self.table

    def __contains__(self, key: Any) -> bool:
        return self._stored_key(key) in self.table

    def __getitem__(self, key: Any) -> Any:
        stored_key = self._stored_key(key)
        if not self._is_new_symbolic(stored_key) or not hasattr(self.table, "__missing__"):
            return self.table[stored_key]
        if type(self.table) is collections.defaultdict and self.table.default_factory is not None:
            return self.setdefault(key, self.table.default_factory())
        return self.table[dict_keys.filled_in(key, self.numbers)]  # `__missing__` has to see the model's own key

    def __setitem__(self, key: Any, value: Any) -> None:
        stored_key = self._stored_key(key)
        if self._is_new_symbolic(stored_key):
            self.symbolic_entries.append(SymbolicEntry(self.table, stored_key))
        self.table[stored_key] = value

    def __delitem__(self, key: Any) -> None:
        del self.table[self._stored_key(key)]

    def get(self, key: Any, *default: Any, **options: Any) -> Any:
        return self.table.get(self._stored_key(key), *default, **options)

    def pop(self, key: Any, *default: Any, **options: Any) -> Any:
        return self.table.pop(self._stored_key(key), *default, **options)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class TensorProxy(ObjectProxy):
    """A tensor, whose index may hold lazy lists.

    Torch iterates over the lists in an index before any mode sees it, which would specialize the length of a lazy one.
    So they are made tensors first.
    """

    def __getitem__(self, index: Any) -> Any:
        return self.container[_as_tensor_index(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.container[_as_tensor_index(index)] = value


class SequenceProxy(TensorProxy):
    """A list, a tuple, a `ModuleList` or a NumPy array, which may be read at a symbolic index."""

    def __contains__(self, item: Any) -> bool:
        if dict_keys.has_marks(item) and type(self.container) in (list, tuple):
            return any(dict_keys.are_equal(item, stored, self.numbers) for stored in self.container)
        return super().__contains__(item)

    def __getitem__(self, index: Any) -> Any:
        index = self._real_key(index)
        if isinstance(self.container, np.ndarray):
            return _read_array(self.container, index)
        position = python_data.number(index)
        if not is_symbolic(position) or not self.container:
            return self.container[index]
        dtype = _dtype_of_numbers(self.container)
        if dtype is not None:
            return python_data.tensor(list(self.container), dtype)[position].item()
        if is_data_dependent(position.node.expr):
            return choose_by_branching(self.container, position)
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
