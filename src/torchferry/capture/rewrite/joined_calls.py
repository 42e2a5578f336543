"""Joins the paths through a plain function at its return, as `tracer.join_points` does for a module.

An ODE solver picks its first step in a function with nine paths, and then loops over steps, each with a dozen. If the
loop started from what one of the nine computed, its body would have to be explored nine times. With a join, it starts
from one placeholder.

A join costs a description of the function's arguments in every trace. So only the functions that the explorer asks for
are joined, which it does for a model that has too many paths without.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torchferry.capture.tracer import join_points
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.core import origin


class JoinedCalls:
    """The functions whose paths are joined. The `Interceptors` own it."""

    def __init__(self) -> None:
        self._places: set[tuple[str, str, int]] = set()

    def add(self, code: types.CodeType) -> bool:
        """Returns whether the function is new here. A closure is left out, as a signature would miss its variables."""
        if set(code.co_freevars) - {"__class__"} or _place_of(code) in self._places:
            return False
        self._places.add(_place_of(code))
        return True

    def substitute(self, recorder: Recorder, function: Any) -> Callable[..., Any] | None:
        """What to call in place of the function, or None if it is not one of these."""
        if not self._places or recorder.is_paused:
            return None
        bound = []
        if type(function) is types.MethodType:
            bound = [function.__self__]
            function = function.__func__
        inner = function
        # A decorator of torch's, such as `no_grad`, keeps nothing for its caller.
        while type(inner) is types.FunctionType and not origin.is_user_code(inner.__code__.co_filename):
            inner = vars(inner).get("__wrapped__")
        if type(inner) is not types.FunctionType or _place_of(inner.__code__) not in self._places:
            return None
        return functools.partial(_call_and_join, recorder, function, *bound)


def _place_of(code: types.CodeType) -> tuple[str, str, int]:
    """This is the same for a function's original code and its rewritten code."""
    return code.co_filename, code.co_name, code.co_firstlineno


def _call_and_join(recorder: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    guards = recorder.guards
    frame = guards.enter(guards.frames[-1].module)
    start_time = next(recorder.aliases.clock)
    earlier_writes = len(recorder.aliases.written_roots)
    try:
        result = function(*args, **kwargs)
        if frame.has_guards:
            with recorder.untraced():
                frame.call_exit = join_points.join_at_return(
                    recorder, frame, result, [args, kwargs], start_time, earlier_writes, constants=True
                )
        return result
    finally:
        guards.leave(frame)
