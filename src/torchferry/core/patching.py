"""Temporary patches of what the whole process shares. They are made by one thread at a time, and always undone."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

#: Held for a whole job, as torch's modules, its random state and `sys.path` belong to the whole process.
LOCK = threading.RLock()

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a module, class or object for the duration of the block.

    The old value is read from the owner's own `__dict__`. So a descriptor such as a staticmethod is put back as it
    was, and an attribute that was only inherited is inherited again.
    """
    with LOCK:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        try:
            yield
        finally:
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


@contextlib.contextmanager
def profiled(profile: Callable[[types.FrameType, str, Any], object]) -> Iterator[None]:
    """Has Python report this thread's calls and returns to `profile`, for the duration of the block."""
    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(previous)


def copy_of(function: Any) -> Any:
    """A function that goes on doing what this one does now, when this one is `redirected`."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextlib.contextmanager
def redirected(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Sends this thread's calls of a Python function to `replacement`. The function must have no closure.

    The function's code is swapped, so this also reaches those who hold it under a name of their own.
    """
    with LOCK:
        original = copy_of(function)
        thread = threading.get_ident()
        function.__kwdefaults__ = {"_choose": lambda: replacement if threading.get_ident() == thread else original}
        function.__code__ = _call_chosen.__code__
        try:
            yield
        finally:
            function.__code__ = original.__code__
            function.__kwdefaults__ = original.__kwdefaults__


def _call_chosen(*args: Any, _choose: Callable[[], Any], **kwargs: Any) -> Any:
    return _choose()(*args, **kwargs)
