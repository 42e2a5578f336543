"""Ends a run of the model that does not end by itself.

A probe's values are not the user's, and a loop such as `while x.norm() < 1: x = 2 * x` never ends on zeros. The model
runs in our own process, on whichever thread called us, so neither a kill nor a signal can stop it. CPython can raise an
exception in another thread, between two bytecodes, and a timer does that.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from torchferry.core.errors import ResourcesExhausted


class _OutOfTime(BaseException):
    """It is no `Exception`, so that the model's own handlers let it through."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raises ResourcesExhausted if the block takes longer. A single call of compiled code is not interrupted."""
    if seconds is None:
        yield
        return
    thread = ctypes.c_ulong(threading.get_ident())
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, (thread, ctypes.py_object(_OutOfTime)))
    timer.daemon = True
    try:
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
            timer.join()  # If it has just fired, the exception arrives here at the latest.
    except _OutOfTime:
        raise ResourcesExhausted(f"It was still running after {seconds:.3g} seconds.") from None
