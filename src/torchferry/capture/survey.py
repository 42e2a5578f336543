"""Watches plain runs of the model for the functions that will need rewriting."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torchferry.capture.hooks import kernel_name
from torchferry.core import origin

# `type(size)` and a compiled call leave no guard behind, so they have to be found beforehand. For the rest,
# this only saves a recording: `min` and `max` would be branches, and the others would pin their argument.
_TELLTALES = frozenset({"type", "min", "max", "int", "float", "np", "numpy", "from_numpy"})


@contextlib.contextmanager
def survey(found: set[CodeType], dynamic: bool) -> Iterator[None]:
    seen: set[int] = set()

    def profile(frame: FrameType, event: str, function: Any) -> None:
        code = frame.f_code
        if event == "c_call":
            if kernel_name(function) and origin.is_users(code.co_filename):
                found.add(code)
        elif event == "call" and dynamic and id(code) not in seen:
            seen.add(id(code))
            if not _TELLTALES.isdisjoint(code.co_names) and origin.is_users(code.co_filename):
                found.add(code)

    previous = sys.getprofile()
    if previous is not None and not callable(previous):  # a profiler written in C could not be put back
        yield
        return
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(previous)
