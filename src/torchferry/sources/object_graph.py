"""Walks every place in which the model's code can keep something.

State need not be in an attribute of a module. This function can leave a trace of its call in five places:

    def forward(self, x, seen=[]):       # a default argument
        self.schedule.step += 1          # an attribute or a slot
        Model.calls += 1                 # a class attribute
        config.METER.add(x)              # a global of any module, and whatever the method `add` names
        return next(self.rates) * x      # the position of an iterator

The walk leads from an object to its items, attributes and class, from a class to its functions, and from a function to
its closure, its defaults and the globals that its code names. Each value is named by its access path. Only the model's
code is followed: the classes and globals of Python, torch, NumPy and torchferry hold no state of the model.
"""

from __future__ import annotations

import collections
import functools
import io
import logging
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry.core import origin
from torchferry.sources.access_paths import (
    ATOM_TYPES,
    CODE_TYPES,
    SEQUENCE_TYPES,
    AccessPath,
    Attribute,
    Global,
    Referent,
    attributes_of,
    cells_of,
    has_dict,
    is_special,
    plain_type,
    read,
    referents_of,
    slots_of,
)
from torchferry.sources.code_names import names_in

#: These hold objects that can be reached, but not replaced.
_SEALED_TYPES = (
    types.MethodType,
    types.BuiltinMethodType,
    types.MethodWrapperType,
    types.CellType,
    types.MappingProxyType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
    set,
    frozenset,
)
#: These change while a model runs, but only on their way to a screen or a file.
_OUTPUT_TYPES = (logging.Filterer, logging.LoggerAdapter, io.IOBase)
_PLAIN_DICTS = (dict, collections.OrderedDict)
#: The class of what `functools.lru_cache` returns, which has no public name.
_CACHED_FUNCTION_TYPE = type(functools.cache(len))


class ObjectWalk:
    """A breadth-first walk. An object that two access paths lead to is entered only by the first, unless it is a tuple.

    `is_open` says whether to enter the instances of a class. `is_hidden` leaves out a closure variable.
    An installed library is large, so its methods are reached only once some code mentions their name, as are the
    attributes of any Python module. What its code names is followed only in the files that define the model's layers.
    For its other functions, call `add_code` with those that run.
    """

    def __init__(
        self, is_open: Callable[[type], bool], is_hidden: Callable[[str, types.CellType], bool] = lambda *_: False
    ) -> None:
        self._is_open = is_open
        self._holder_types: dict[type, bool] = {}
        self._is_hidden = is_hidden
        #: The globals that were reached or may be created, and the dicts that hold them, by `id`.
        self.globals: dict[Global, None] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.functions: list[types.FunctionType] = []
        #: How many paths have led to each object, by its `id`.
        self.path_counts: collections.Counter[int] = collections.Counter()
        #: For each object in a holder, by its `id`: that holder, and the step from there.
        self.holders: dict[int, tuple[Any, Any]] = {}
        self._queue: collections.deque[tuple[AccessPath, Any]] = collections.deque()
        self._entered: dict[int, Any] = {}
        self._modules: list[dict[str, Any]] = []
        self._layer_files: set[str] = set()
        self._mentioned = {"forward"}
        self._unmentioned_methods: dict[str, list[tuple[AccessPath, Any]]] = {}

    def add(self, path: AccessPath, value: Any) -> None:
        self._queue.append((path, value))

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Adds all that some code can name. `namespace` holds its globals."""
        names = names_in(code)
        for name in names.globals:
            self._add_global(namespace, name)
        for name in names.imports:
            for module_name in (name, f"{namespace.get('__package__')}.{name}".rstrip(".")):
                self._add_module(sys.modules.get(module_name))
        for name in sorted(names.mentioned - self._mentioned):
            self._mentioned.add(name)
            self._queue += self._unmentioned_methods.pop(name, ())
            for module in self._modules:
                if name in module:
                    self._add_global(module, name)

    def __iter__(self) -> Iterator[tuple[AccessPath, Any, bool]]:
        """Yields each value with its path, and whether it is a plain holder, which is no more than what it holds."""
        while self._queue:
            path, value = self._queue.popleft()
            kind = type(value)
            if kind in ATOM_TYPES:
                yield path, value, False
                continue
            is_holder = self.is_holder(kind)
            self.path_counts[id(value)] += 1
            if isinstance(value, tuple) or id(value) not in self._entered:
                self._entered[id(value)] = value
                self._enter(path, value, is_holder)
            elif is_holder:
                continue
            yield path, value, is_holder

    def is_holder(self, kind: type) -> bool:
        if kind not in self._holder_types:
            self._holder_types[kind] = self._is_holder(kind)
        return self._holder_types[kind]

    def _is_holder(self, kind: type) -> bool:
        if issubclass(kind, (*SEQUENCE_TYPES, dict)):
            return True
        if issubclass(kind, (*CODE_TYPES, *_SEALED_TYPES, *_OUTPUT_TYPES, torch.Tensor, np.ndarray, random.Random)):
            return False
        return self._is_open(kind) and (has_dict(kind) or bool(slots_of(kind)))

    def _enter(self, path: AccessPath, value: Any, is_holder: bool) -> None:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            self._layer_files.add(origin.file_of_module(kind.__module__))
        if kind in _PLAIN_DICTS and not value:  # each module has a dozen of these, for its hooks
            return
        if is_holder:
            for step, child in contents(value):
                self._queue.append(((*path, step), child))
                self.holders[id(child)] = (value, step)
        elif kind is types.FunctionType:
            self._enter_function(path, value)
        elif kind is _CACHED_FUNCTION_TYPE:
            self.add((*path, Attribute("__wrapped__")), value.__wrapped__)
        elif issubclass(kind, type):
            self._enter_class(path, value)
        elif issubclass(kind, types.ModuleType):
            self._add_module(value)
        elif issubclass(kind, _SEALED_TYPES) or is_builtin_iterator(value):
            self._queue += [((*path, Referent(index)), child) for index, child in enumerate(referents_of(value))]

    def _enter_function(self, path: AccessPath, function: types.FunctionType) -> None:
        if not origin.is_user_code(function.__code__.co_filename):
            if "__wrapped__" in vars(function):  # a decorator such as `torch.no_grad`
                self.add((*path, Attribute("__wrapped__")), vars(function)["__wrapped__"])
            return
        self.functions.append(function)
        for name in (*vars(function), "__defaults__", "__kwdefaults__"):
            self.add((*path, Attribute(name)), getattr(function, name))
        for step, cell in cells_of(function).items():
            if id(cell) not in self._entered and not self._is_hidden(step.name, cell):
                self._entered[id(cell)] = cell
                self.add((*path, step), read(function, step))
        file = function.__code__.co_filename
        if file in self._layer_files or not origin.is_installed(file):
            self.add_code(function.__code__, function.__globals__)

    def _enter_class(self, path: AccessPath, kind: type) -> None:
        if not is_user_class(kind):
            return
        is_installed = origin.is_installed(origin.file_of_module(kind.__module__))
        for name, value in vars(kind).items():
            entry = ((*path, Attribute(name)), value)
            is_method = isinstance(value, types.FunctionType | property | staticmethod | classmethod)
            is_implicit = is_special(name) and not name.startswith(("__init", "__post_init"))
            if is_method and is_installed and not is_implicit and name not in self._mentioned:
                self._unmentioned_methods.setdefault(name, []).append(entry)
            elif is_method or not is_special(name):
                self.add(*entry)
        self.add((*path, Attribute("__bases__")), kind.__bases__)

    def _add_module(self, module: Any) -> None:
        if not isinstance(module, types.ModuleType) or any(vars(module) is known for known in self._modules):
            return
        namespace = vars(module)
        if _is_user_module(namespace.get("__name__", "")):
            self._modules.append(namespace)
            for name in sorted(self._mentioned & namespace.keys()):
                self._add_global(namespace, name)

    def _add_global(self, namespace: dict[str, Any], name: str) -> None:
        step = Global(name, id(namespace))
        if step not in self.globals and not is_special(name):
            self.globals[step] = None
            self.namespaces[step.namespace] = namespace
            self.add((step,), read(namespace, step))


def is_user_class(kind: type) -> bool:
    return _is_user_module(str(kind.__module__))


def is_own_class(kind: type) -> bool:
    return origin.is_own_code(origin.file_of_module(str(kind.__module__)))


def is_builtin_iterator(value: Any) -> bool:
    """Whether it is a generator, or an iterator that is written in C and so has no attributes to show its position."""
    kind = type(value)
    return isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType) and not issubclass(kind, io.IOBase)


def position_of(iterator: Any) -> list[Any] | None:
    """How far a builtin iterator has got, apart from what its referents show. None if that cannot be seen."""
    if isinstance(iterator, types.GeneratorType):
        return [iterator.gi_frame and iterator.gi_frame.f_lasti]
    try:
        parts = list(iterator.__reduce__()[1:])
    except TypeError:
        return None
    position: list[Any] = [operator.length_hint(iterator)]
    for part in parts:  # the list grows as it is read
        if type(part) is tuple:
            parts += part
        elif type(part) in (bool, int, float, range):
            position.append(part)
        elif is_builtin_iterator(part):
            position.append(position_of(part))
    return position


def contents(holder: Any) -> list[tuple[Any, Any]]:
    """The items, attributes, slots and class of a holder, each with its step."""
    kind = type(holder)
    found: list[tuple[Any, Any]] = []
    if isinstance(holder, dict):
        found += dict.items(holder)
    elif isinstance(holder, SEQUENCE_TYPES):
        found += enumerate(plain_type(holder).__iter__(holder))
    if kind in _PLAIN_DICTS or kind in SEQUENCE_TYPES:
        return found
    attributes = attributes_of(holder)
    if attributes is not holder:  # a dict may serve as its own `__dict__`
        found += [(Attribute(name), child) for name, child in attributes.items()]
    found += [(slot, read(holder, slot)) for slot in slots_of(kind)]
    if is_user_class(kind):
        found.append((Attribute("__class__"), kind))
    return found


def _is_user_module(name: str) -> bool:
    return name not in sys.builtin_module_names and origin.is_user_code(origin.file_of_module(name))
