"""Logs which functions a plain run of the model goes through, so that capture can rewrite some before it traces."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from torchferry.core import origin
from torchferry.core.patching import profiled
from torchferry.sources.snapshot import Snapshot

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
    def logging_calls(self, snapshot: Snapshot | None = None) -> Iterator[None]:
        """Logs the calls inside the block, unless a profiler written in C is active, which could not be put back.

        The `snapshot` gets to save the globals of each function of the model before it runs. An import happens only
        once, so what it does is never undone.
        """
        imports: list[types.FrameType] = []

        def extend(snapshot: Snapshot, frame: types.FrameType, event: str) -> None:
            code = frame.f_code
            if event == "return":
                if imports and frame is imports[-1]:
                    imports.pop()
                    if not imports:
                        snapshot.accept_globals()
            elif code.co_name == "<module>" and frame.f_globals.get("__file__") == code.co_filename:
                imports.append(frame)
            elif id(code) not in self._python and not imports and origin.is_user_code(code.co_filename):
                snapshot.include(code, frame.f_globals)

        def profile(frame: types.FrameType, event: str, function: Any) -> None:
            code = frame.f_code
            if snapshot is not None and event in ("call", "return"):
                extend(snapshot, frame, event)
            if event == "call":
                self._python[id(code)] = code
            elif event == "c_call" and kernel_name(function):
                self.kernel_callers.add(code)

        previous = sys.getprofile()
        if previous is not None and not callable(previous):
            yield
            return
        with profiled(profile):
            yield
