"""Describes what a call leaves for its caller, so that `join_points` can tell whether two paths end alike.

Two traces make different objects, so an object's `id` tells nothing. A description is a hashable value instead:

    (2, 0.5)                    # a tuple of the int 2 and the float 0.5, which is not the list [2.0, 0.5]
    lambda x: x * scale         # this code, with this value of `scale`
    a generator                 # cannot be looked into, so it is described by the path that made it

This module keeps this true: objects that the caller can tell apart by what they hold have different descriptions.
"""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.dict_keys import SymbolicKey
from torchferry.capture.symbolic.sym_node import expression, is_symbolic, numpy_type
from torchferry.core.resource_limits import NESTING
from torchferry.sources import pytree

#: Equal values of these types behave alike.
_COMPARED_BY_VALUE = (
    int, str, bytes, range, enum.Enum, type(None), type(...), torch.dtype, torch.device, torch.layout,
    torch.memory_format, np.dtype, np.ufunc, types.ModuleType, types.MethodDescriptorType, types.WrapperDescriptorType,
)  # fmt: skip


class Describer:
    """Describes the objects that one path through one call leaves.

    `describe_tensor` describes a tensor. `path` identifies the path, and stands in for what cannot be looked into.
    """

    def __init__(self, describe_tensor: Callable[[torch.Tensor], Hashable], path: Hashable) -> None:
        self._describe_tensor = describe_tensor
        self._path = path
        #: The objects that are being described, outermost first.
        self._open: list[int] = []

    def describe(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value)
        if is_symbolic(value):
            return expression(value), str(numpy_type(value))
        if isinstance(value, float | complex | np.generic):
            return type(value), repr(value)  # This tells -0.0 from 0.0, and makes NaN equal to itself.
        if isinstance(value, _COMPARED_BY_VALUE):
            return _describe_class(type(value)), value
        if isinstance(value, type):
            return _describe_class(value)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.dtype.str, value.shape, value.tobytes()
        if id(value) in self._open:
            return "cycle", self._open.index(id(value))

        parts = _parts(value) if len(self._open) < NESTING else None
        if parts is None:
            return _describe_class(type(value)), self._path
        self._open.append(id(value))
        descriptions = tuple(map(self.describe, parts))
        self._open.pop()
        return _describe_class(type(value)), descriptions

    def describe_argument(self, value: Any) -> Hashable:
        """Describes an argument, which is the same object on every path. Only what the call can change in it counts."""
        if isinstance(value, torch.nn.Module | types.FunctionType | types.MethodType) or _is_opaque(value):
            return None
        return self.describe(value)


def _is_opaque(value: Any) -> bool:
    return not isinstance(value, torch.Tensor | np.ndarray) and not is_symbolic(value) and _parts(value) is None


def _describe_class(cls: type) -> Hashable:
    """A class that is defined inside a function is a new object in each trace."""
    return (cls.__module__, cls.__qualname__) if "<locals>" in cls.__qualname__ else cls


def _parts(value: Any) -> list[Any] | None:
    """All that the object holds, or None if it cannot be looked into."""
    if isinstance(value, SymbolicKey):
        return [value.value]
    if python_data.is_traced_array(value):
        return [value.tensor]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinFunctionType):
        return [value.__module__, value.__qualname__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, torch.nn.Module | python_data.LazyList):
        return [vars(value)]
    items = pytree.attributes(value)
    slots = _slots(value)
    if items is None and not slots:
        return None
    return [part for item in [*(items or []), *slots] for part in item]


def _slots(value: Any) -> list[tuple[str, Any]]:
    classes = [cls for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    members = [member for cls in classes for member in vars(cls).values()]
    names = [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Where the function was defined, and the values that it took along. Two lambdas may share a line."""
    code = function.__code__
    captured = []
    for cell in function.__closure__ or ():
        try:
            captured.append([cell.cell_contents])
        except ValueError:
            captured.append([])
    place = [code.co_filename, code.co_qualname, str(list(code.co_positions())), code.co_code]
    return [*place, captured, function.__defaults__, function.__kwdefaults__]
