"""The methods that rewritten functions call. `function_rewriter` and `loops.syntax` generate the calls.

An interceptor swaps a function or a container for one that also takes symbolic numbers. For example, `callee(int)` is
a function that truncates a symbolic float to a symbolic int, and calls `int` on anything else.

For plain values, every interceptor does just what Python would. That matters because the rewritten code is in the
model's own functions, which other threads may call while a trace runs.
"""

from __future__ import annotations

import functools
import math
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry.capture import refusals
from torchferry.capture.loops import iterables, lists, ragged_batches
from torchferry.capture.loops.joined_iterations import JoiningDriver
from torchferry.capture.loops.loop_driver import LoopDriver, PassThrough, drive_comprehension, is_eager
from torchferry.capture.loops.plans import LoopPlans, LoopSite
from torchferry.capture.rewrite import containers
from torchferry.capture.rewrite.containers import DictProxy, SymbolicEntry, is_symbolic_key
from torchferry.capture.rewrite.joined_calls import JoinedCalls
from torchferry.capture.symbolic import (
    dict_keys,
    known_functions,
    lazy_lists,
    numpy_arrays,
    python_builtins,
    python_data,
    value_flow,
)
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import torch_private
from torchferry.sources.call_log import kernel_name

_SUBSTITUTES = python_builtins.SUBSTITUTES | lists.SUBSTITUTES
#: The class of what `functools.lru_cache` and `functools.cache` return, which has no public name.
_CACHED_FUNCTION_TYPE = type(functools.cache(len))
_DICT_KEYS_TYPE: type = type({}.keys())


class Interceptors(value_flow.RewriteMarker):
    """The object through which all rewritten code calls. The `Rewriter` owns it, and it lasts for all the traces."""

    def __init__(self) -> None:
        #: The recorder of the trace that is running, if there is one. The trace session sets it.
        self.recorder: Recorder | None = None
        self.plans = LoopPlans()
        self.joined_calls = JoinedCalls()
        #: The rewritten loops. Generated code refers to one by its index here.
        self.sites: list[LoopSite] = []
        self._tracing_thread = threading.get_ident()
        self._symbolic_entries: list[SymbolicEntry] = []
        self._comprehension_drivers: list[LoopDriver] = []
        #: For each thread, a stack with the results of the driven comprehensions that have just ended.
        self._comprehension_results: dict[int, list[Any]] = {}
        #: `is_lazy` says whether this thread's arithmetic comprehension runs over a lazy range.
        self._arithmetic = threading.local()

    def callee(self, function: Any) -> Any:
        """The function to call in place of `function`."""
        if not self._is_tracing():
            return function
        if isinstance(function, type | types.BuiltinFunctionType) and function in _SUBSTITUTES:
            return _SUBSTITUTES[function]
        substitute = ragged_batches.substitute(function)
        if substitute is not None:
            return substitute
        if isinstance(function, types.BuiltinFunctionType):
            substitute = self._builtin_substitute(function)
            if substitute is not None:
                return substitute
        if _is_numpy_function(function):
            return functools.partial(numpy_arrays.call, function)
        if type(getattr(function, "__func__", function)) is _CACHED_FUNCTION_TYPE:
            return functools.partial(_call_cached_function, function)
        assert self.recorder is not None
        return self.joined_calls.substitute(self.recorder, function) or function

    def lazy_callee(self, function: Any) -> Any:
        """As `callee`, for a function whose loops have drivers. There `zip`, `split` and their like are lazy."""
        if self._active_recorder() is None:
            return self.callee(function)
        return iterables.lazy_version(function, self.callee(function))

    def container(self, container: Any) -> Any:
        """The object to subscript, or to search with `in`, in place of `container`."""
        if not self._is_tracing():
            return container
        numbers = self._marked_numbers()
        if isinstance(container, dict | set | frozenset | _DICT_KEYS_TYPE):
            return DictProxy(container, numbers, self._symbolic_entries)
        if container is np.mgrid or container is np.ogrid:
            return numpy_arrays.Grid(container)
        if isinstance(container, torch.Tensor):
            return containers.TensorProxy(container, numbers)
        if isinstance(container, list | tuple | np.ndarray | torch.nn.ModuleList):
            return containers.SequenceProxy(container, numbers)
        if type(container) in (torch.nn.ModuleDict, torch.nn.ParameterDict):
            return containers.ModuleDictProxy(container, numbers)
        return containers.ObjectProxy(container, numbers)

    def lookup_method(self, method: Any) -> Any:
        """The function to call in place of a method such as `get`, whose first argument may be a key."""
        if not self._is_tracing():
            return method
        numbers = self._marked_numbers()
        if isinstance(method, types.BuiltinMethodType) and isinstance(method.__self__, dict):
            return getattr(DictProxy(method.__self__, numbers, self._symbolic_entries), method.__name__)
        function = self.callee(method)
        return lambda *args, **kwargs: function(*dict_keys.filled_in(args, numbers), **kwargs)

    def comparand(self, value: Any) -> Any:
        """The object to compare with `==` or `!=` in place of `value`."""
        if self._is_tracing() and dict_keys.has_marks(value):
            return dict_keys.Comparand(value, self._marked_numbers())
        return value

    def percent_format(self, template: str, values: Any) -> str:
        """Computes `"..." % values`. `%d` would take a size as a plain number, so `%s`, which is the same, is used."""
        if not known_functions.is_plain_percent_template(template):
            return template % values
        remaining = iter(values if isinstance(values, tuple) else [values])

        def as_text(field: re.Match[str]) -> str:
            value = None if field[0] == "%%" else next(remaining, None)
            return "%s" if is_symbolic(value) and isinstance(value, int) else field[0]

        return re.sub("%.", as_text, template) % values

    def repeat_list(self, items: list[Any], count: Any) -> Any:
        """Computes `[...] * count`."""
        if is_symbolic(count):
            return lazy_lists.LazyRepeat(items, count)
        return items * count

    def arithmetic_items(self, iterable: Any) -> Any:
        """What a comprehension of plain arithmetic, such as `[i / 2 for i in range(n)]`, iterates over.

        For a lazy range, that is two items: its first number, which shows the type of the results, and a tensor of all
        its numbers, which gives all the results at once.
        """
        is_lazy = type(iterable) is lazy_lists.LazyRange and iterable.is_lazy
        # One flag for each thread is enough. The element makes no call, so no other comprehension starts meanwhile.
        self._arithmetic.is_lazy = is_lazy
        if not is_lazy:
            return iterable
        return [iterable.bounds[0], iterable.tensor(torch.float64, None)]

    def arithmetic_result(self, results: list[Any]) -> Any:
        """The value of the comprehension that `arithmetic_items` began."""
        if self._arithmetic.is_lazy:
            return lazy_lists.LazyComprehension(*results)
        return results

    def loop(self, site_index: int, iterable: Any) -> LoopDriver:
        """The driver for a `for` or `while` loop of the calling function."""
        return self._driver(self.sites[site_index], iterable, sys._getframe(1))

    def comprehension(self, site_index: int, iterable: Any, consumer: Any) -> Iterator[tuple[Any, Any]]:
        """What a driven comprehension of the calling function iterates over."""
        if not is_eager(consumer):
            return ((PassThrough, item) for item in iterable)
        driver = self._driver(self.sites[site_index], iterable, sys._getframe(1))
        self._comprehension_drivers.append(driver)
        return drive_comprehension(driver, self._comprehension_results.setdefault(threading.get_ident(), []))

    def comprehension_result(self, comprehension: Iterable[None], consumer: Any) -> Any:
        """The value of a driven comprehension. Its own elements are all None, as its driver collects the results."""
        if not is_eager(consumer):
            return comprehension
        list(comprehension)  # a generator expression has yet to run
        return self._comprehension_results[threading.get_ident()].pop()

    def clean_up(self) -> None:
        """Ends the comprehensions that an exception left open, and takes the symbolic keys out of the model's dicts."""
        while self._comprehension_drivers:
            self._comprehension_drivers.pop().close()
        while self._symbolic_entries:
            entry = self._symbolic_entries.pop()
            entry.table.pop(entry.key, None)

    def _driver(self, site: LoopSite, iterable: Any, frame: types.FrameType) -> LoopDriver:
        recorder = self._active_recorder()
        if recorder is not None and site in self.plans.joined:
            return JoiningDriver(site, iterable, frame, recorder, self.plans)
        return LoopDriver(site, iterable, frame, recorder, self.plans)

    def _marked_numbers(self) -> dict[str, Any]:
        assert self.recorder is not None
        return self.recorder.guards.marked_numbers

    def _is_tracing(self) -> bool:
        return self.recorder is not None and threading.get_ident() == self._tracing_thread

    def _active_recorder(self) -> Recorder | None:
        """The recorder, unless it is paused or this thread is not being traced."""
        if self.recorder is None or self.recorder.is_paused or not self._is_tracing():
            return None
        return self.recorder

    def _builtin_substitute(self, function: types.BuiltinFunctionType) -> Callable[..., Any] | None:
        """A substitute for a method of a builtin type, or for a function of a compiled extension."""
        owner = function.__self__
        if isinstance(owner, torch.Size) and function.__name__ == "numel":
            return lambda: math.prod(owner)
        if isinstance(owner, dict) and function.__name__ in value_flow.LOOKUP_METHODS:
            return self.lookup_method(function)
        name = kernel_name(function)
        if name:
            return functools.partial(self._call_unknown_kernel, name, function)
        return None

    def _call_unknown_kernel(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The tracer cannot see into a compiled function, so the arguments of one must not depend on the inputs."""
        assert self.recorder is not None
        with self.recorder.untraced():
            leaves = torch_private.tree_leaves((args, kwargs))
            depends_on_inputs = any(self.recorder.depends_on_inputs(python_data.unwrap(leaf)) for leaf in leaves)
        if depends_on_inputs:
            raise refusals.unknown_kernel(name, self.recorder.guards.current_origin())
        return function(*args, **kwargs)


def _is_numpy_function(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package == "numpy" and not isinstance(function, type | types.MethodType)


def _call_cached_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Goes around an `lru_cache` if an argument is symbolic, since hashing that argument would specialize it."""
    if not is_symbolic_key((*args, *kwargs.values())):
        return function(*args, **kwargs)
    uncached = function.__wrapped__
    if isinstance(function, types.MethodType):
        return uncached(function.__self__, *args, **kwargs)
    return uncached(*args, **kwargs)
