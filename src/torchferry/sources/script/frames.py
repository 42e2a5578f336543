"""Tells from a running frame which method of which module was called.

The name of a frame's code does not say. Under a decorator, the frame that gets the script's arguments is `wrapper`, and
the one named `encode` may get others.
"""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch.nn import Module

from torchferry.compat.torch_private import MODULE_CALL_CODE
from torchferry.core import origin
from torchferry.sources import access_paths

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@functools.cache
def may_be_method(code: CodeType) -> bool:
    """A quick test, for the many frames that are none."""
    if code is MODULE_CALL_CODE:
        return True
    if code.co_flags & _RESUMABLE or origin.is_own_code(code.co_filename):
        return False
    return code.co_name == "forward" or origin.is_user_code(code.co_filename)


def module_of(frame: FrameType) -> Module | None:
    """The frame's first argument, if that is a module."""
    code = frame.f_code
    first: Any = None
    if code.co_argcount:
        first = frame.f_locals.get(code.co_varnames[0])
    elif code.co_flags & inspect.CO_VARARGS:
        values = frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount])
        first = values[0] if type(values) is tuple and values else None
    # `isinstance` would ask for `__class__`, which runs code in a proxy.
    return first if issubclass(type(first), Module) else None


def method_of(frame: FrameType, module: Module) -> str | None:
    """The method of the module that this frame is the start of. Those that every module has compute nothing."""
    code = frame.f_code
    if code is MODULE_CALL_CODE or code.co_name == "forward":
        return "forward"
    cls: type = type(module)
    functions = _methods_by_code(cls).get(code, {})
    names = [name for name, function in functions.items() if _has_closure_of(frame, function)]
    if code.co_name in names:
        return code.co_name
    return next(iter(names), None)


@functools.cache
def _methods_by_code(cls: type) -> dict[CodeType, dict[str, FunctionType]]:
    """A decorator of torch's, such as `no_grad`, passes its arguments on, and is looked through."""
    found: dict[CodeType, dict[str, FunctionType]] = {}
    for name in dir(cls):
        function = inspect.getattr_static(cls, name, None)
        is_own = name == "forward" or not (name.startswith("__") or hasattr(Module, name))
        if is_own and inspect.isfunction(function):
            function = inspect.unwrap(function, stop=_is_users_function)
            if inspect.isfunction(function):
                found.setdefault(function.__code__, {})[name] = function
    return found


def _is_users_function(function: Any) -> bool:
    return inspect.isfunction(function) and origin.is_user_code(function.__code__.co_filename)


def _has_closure_of(frame: FrameType, function: FunctionType) -> bool:
    """All the methods under one decorator have the same code, and differ in what they close over."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return all(frame.f_locals.get(name, access_paths.ABSENT) is access_paths.contents_of(cell) for name, cell in cells)


def is_under_construction(frame: FrameType | None) -> bool:
    """Whether a module's constructor is running. Some call their layers, to find the sizes of the next ones."""
    while frame is not None:
        if frame.f_code.co_name == "__init__" and module_of(frame) is not None:
            return True
        frame = frame.f_back
    return False


def is_called_by_module(frame: FrameType) -> bool:
    return frame.f_back is not None and module_of(frame.f_back) is not None


def has_raised(frame: FrameType) -> bool:
    """A profile function gets None for an exception too, so the frame's last instruction has to tell."""
    return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
