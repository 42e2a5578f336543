"""Which functions a plain run of the model goes through."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

_TRANSPARENT = frozenset({"torch", "numpy", "builtins", *sys.stdlib_module_names})


def kernel_name(function: Any) -> str | None:
    """The name of a compiled function that is neither Python's, torch's nor NumPy's."""
    home = getattr(function, "__module__", None)
    if not isinstance(function, types.BuiltinFunctionType) or not home or home.partition(".")[0] in _TRANSPARENT:
        return None
    return f"{home}.{function.__name__}"


class CallLog:
    def __init__(self) -> None:
        self._python: dict[int, types.CodeType] = {}
        #: The functions that call a compiled kernel.
        self.compiled: set[types.CodeType] = set()

    @property
    def python(self) -> list[types.CodeType]:
        return list(self._python.values())

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        def profile(frame: types.FrameType, event: str, function: Any) -> None:
            if event == "call":
                self._python[id(frame.f_code)] = frame.f_code
            elif event == "c_call" and kernel_name(function):
                self.compiled.add(frame.f_code)

        previous = sys.getprofile()
        if previous is not None and not callable(previous):  # a profiler written in C could not be put back
            yield
            return
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(previous)
