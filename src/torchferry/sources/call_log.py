"""Logs which functions a plain run of the model goes through, so that capture can rewrite some before it traces."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

#: The packages whose compiled functions are not custom kernels.
_FRAMEWORKS = frozenset({"torch", "numpy", "builtins", *sys.stdlib_module_names})


def kernel_name(function: Any) -> str | None:
    """The dotted name of a compiled function that is neither Python's, torch's nor NumPy's. None for any other."""
    module_name = getattr(function, "__module__", None)
    if not isinstance(function, types.BuiltinFunctionType) or not module_name:
        return None
    if module_name.partition(".")[0] in _FRAMEWORKS:
        return None
    return f"{module_name}.{function.__name__}"


class CallLog:
    """The code objects of the Python functions that ran inside `logging_calls`."""

    def __init__(self) -> None:
        # The key is the identity, as two code objects from different files can be equal.
        self._python: dict[int, types.CodeType] = {}
        #: The functions that called a compiled kernel.
        self.kernel_callers: set[types.CodeType] = set()

    @property
    def python_functions(self) -> list[types.CodeType]:
        """All the functions, in the order of their first calls."""
        return list(self._python.values())

    @contextlib.contextmanager
    def logging_calls(self) -> Iterator[None]:
        """Logs the calls inside the block, unless a profiler written in C is active, which could not be put back."""

        def profile(frame: types.FrameType, event: str, function: Any) -> None:
            if event == "call":
                self._python[id(frame.f_code)] = frame.f_code
            elif event == "c_call" and kernel_name(function):
                self.kernel_callers.add(frame.f_code)

        previous = sys.getprofile()
        if previous is not None and not callable(previous):
            yield
            return
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(previous)
