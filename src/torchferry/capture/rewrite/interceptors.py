"""What rewritten functions call through. For plain values, each hook does just what Python would."""

from __future__ import annotations

import functools
import math
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry.capture import refusals
from torchferry.capture.loops import loop_driver, sequences
from torchferry.capture.loops.plans import Plans, Site
from torchferry.capture.symbolic import numpy_arrays, python_builtins, source_analysis
from torchferry.capture.symbolic.dict_keys import SymbolicKey
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import torch_private
from torchferry.shapes.expr import is_data_dependent
from torchferry.sources.call_log import kernel_name

_SUBSTITUTES = python_builtins.SUBSTITUTES | sequences.SUBSTITUTES


class Interceptors:
    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._thread = threading.get_ident()
        self._comprehensions = threading.local()
        self._stored: list[tuple[dict[Any, Any], SymbolicKey]] = []
        self.plans, self.sites = Plans(), list[Site]()
        self._drivers: list[loop_driver.LoopDriver] = []
        self._made: dict[int, list[Any]] = {}

    def call(self, function: Any) -> Any:
        """The function to call in its place."""
        if threading.get_ident() != self._thread or self.recorder is None:
            return function
        if isinstance(function, type | types.BuiltinFunctionType) and function in _SUBSTITUTES:
            return _SUBSTITUTES[function]
        if isinstance(function, types.BuiltinFunctionType):
            owner = function.__self__
            if isinstance(owner, torch.Size) and function.__name__ == "numel":
                return lambda: math.prod(owner)
            if isinstance(owner, dict) and function.__name__ in ("get", "setdefault"):
                return lambda key, *default: getattr(Table(owner, self), function.__name__)(key, *default)
            if name := kernel_name(function):
                return functools.partial(self._compiled, name, function)
        if isinstance(function, np.ufunc) or (
            str(getattr(function, "__module__", "")).startswith("numpy")
            and not isinstance(function, type | types.MethodType)
        ):
            return functools.partial(numpy_arrays.call, function)
        if type(getattr(function, "__func__", function)).__name__ == "_lru_cache_wrapper":
            return functools.partial(_uncached, function)
        return function

    def call_lazily(self, function: Any) -> Any:
        """As `call`, in a function whose loops may be rolled."""
        return sequences.lazily(function, self.call(function)) if self._active() else self.call(function)

    def loop(self, site: int, items: Any) -> loop_driver.LoopDriver:
        return loop_driver.LoopDriver(self.sites[site], items, sys._getframe(1), self._active(), self.plans)

    def comprehension(self, site: int, items: Any) -> Any:
        driver = loop_driver.LoopDriver(self.sites[site], items, sys._getframe(1), self._active(), self.plans)
        self._drivers.append(driver)
        return loop_driver.comprehension(driver, self._made.setdefault(threading.get_ident(), []))

    def made(self, results: Any) -> Any:
        """What the comprehension that has just ended stands for."""
        list(results)
        return self._made[threading.get_ident()].pop()

    def _active(self) -> Recorder | None:
        is_active = threading.get_ident() == self._thread and self.recorder and not self.recorder.is_paused
        return self.recorder if is_active else None

    def at(self, container: Any) -> Any:
        """The object to subscript or to search in its place."""
        if threading.get_ident() != self._thread or self.recorder is None:
            return container
        if isinstance(container, dict | set | frozenset):
            return Table(container, self)
        if container is np.mgrid or container is np.ogrid:
            return numpy_arrays.Grid(container)
        if isinstance(container, torch.Tensor):
            return Elements(container)
        return (
            Sequence(container) if isinstance(container, list | tuple | np.ndarray | torch.nn.ModuleList) else container
        )

    def times(self, items: list[Any], count: Any) -> Any:
        """For a list that is written out and then multiplied."""
        return python_builtins.Repeated(items, count) if is_symbolic(count) else items * count

    def each(self, items: Any) -> Any:
        """For a comprehension of plain arithmetic. On a lazy range it runs twice: on one number, and on them all."""
        is_lazy = type(items) is python_builtins.LazyRange and items.is_lazy
        self._comprehensions.is_lazy = is_lazy  # none can start before this one ends, as it makes no call
        return [items.bounds[0], items.tensor(torch.float64, None)] if is_lazy else items

    def collected(self, results: list[Any]) -> Any:
        return python_builtins.Computed(*results) if self._comprehensions.is_lazy else results

    def forget(self) -> None:
        """Takes the entries with symbolic keys out of the caches again, and ends the comprehensions that raised."""
        while self._drivers:
            self._drivers.pop().close()
        while self._stored:
            table, key = self._stored.pop()
            table.pop(key, None)

    def remember(self, table: dict[Any, Any], key: Any) -> SymbolicKey:
        self._stored.append((table, SymbolicKey(key)))
        return self._stored[-1][1]

    def _compiled(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self.recorder is not None
        with self.recorder.untraced():
            depends_on_inputs = any(
                self.recorder.depends_on_inputs(python_builtins.unwrap(leaf))
                for leaf in torch_private.tree_leaves((args, kwargs))
            )
        if depends_on_inputs:
            raise refusals.unknown_kernel(name, self.recorder.guards.here())
        return function(*args, **kwargs)


def _has_symbols(key: Any) -> bool:
    if isinstance(key, tuple):
        return any(map(_has_symbols, key))
    return is_symbolic(key) or (isinstance(key, str) and source_analysis.MARK in key)


def _uncached(function: Any, *args: Any, **kwargs: Any) -> Any:
    if not _has_symbols((*args, *kwargs.values())):
        return function(*args, **kwargs)
    owner = [function.__self__] if isinstance(function, types.MethodType) else []
    return function.__wrapped__(*owner, *args, **kwargs)


class Table:
    """A dict or set in which a symbolic key is compared with each of the others, each comparison a branch."""

    def __init__(self, table: Any, interceptors: Interceptors) -> None:
        self.table, self.interceptors = table, interceptors

    def _find(self, key: Any) -> Any:
        if not _has_symbols(key):
            return key
        return next(
            (each for each in self.table if key == (each.value if isinstance(each, SymbolicKey) else each)),
            SymbolicKey(key),
        )

    def __contains__(self, key: Any) -> bool:
        return self._find(key) in self.table

    def __getitem__(self, key: Any) -> Any:
        found = self._find(key)
        if isinstance(found, SymbolicKey) and found not in self.table and hasattr(self.table, "__missing__"):
            return self.table[key]
        return self.table[found]

    def __setitem__(self, key: Any, value: Any) -> None:
        found = self._find(key)
        self.table[
            self.interceptors.remember(self.table, key)
            if isinstance(found, SymbolicKey) and found not in self.table
            else found
        ] = value

    def __delitem__(self, key: Any) -> None:
        del self.table[self._find(key)]

    def get(self, key: Any, *default: Any) -> Any:
        return self.table.get(self._find(key), *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class Elements:
    """A tensor. torch goes through the lists in an index before any mode sees it, which would fix a lazy one."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def _index(self, index: Any) -> Any:
        if type(index) is tuple:
            return tuple(map(self._index, index))
        return (
            python_builtins.tensor(index)
            if isinstance(index, python_builtins.LazyList)
            else python_builtins.unwrap(index)
        )

    def __contains__(self, item: Any) -> bool:
        return item in self.items

    def __getitem__(self, index: Any) -> Any:
        return self.items[self._index(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.items[self._index(index)] = value

    def __delitem__(self, index: Any) -> None:
        del self.items[index]


class Sequence(Elements):
    """A list or array of numbers, in which a symbolic index is a Gather; or a list of anything else."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.items, np.ndarray):
            bounds = [index] if not isinstance(index, tuple) else index
            parts = [
                part for each in bounds for part in ((each.start, each.stop) if isinstance(each, slice) else [each])
            ]
            return (
                numpy_arrays.wrap(torch.tensor(self.items))[index]
                if python_builtins.holds_symbols(parts)
                else self.items[index]
            )
        place = python_builtins.number(index)
        if not is_symbolic(place) or not self.items:
            return self.items[index]
        for kind, dtype in (int, torch.int64), (float, torch.float64):
            if all(isinstance(item, kind) and not isinstance(item, bool) for item in self.items):
                return python_builtins.tensor(list(self.items), dtype)[place].item()
        if all(isinstance(item, int | float) for item in self.items):
            return python_builtins.tensor(list(self.items), torch.float64)[place].item()
        if is_data_dependent(place.node.expr):  # the data picks an item, so each is a side of a branch
            place %= len(self.items)
            return next((item for at, item in enumerate(self.items[:-1]) if place == at), self.items[-1])
        return self.items[place]
