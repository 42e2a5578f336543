"""Lets a job clean up when its process gets SIGTERM.

By default that signal ends a process at once, which would leave staging folders behind. Within this block it unwinds
the stack first, as Ctrl-C does:

    with unwinding_on_sigterm(), tempfile.TemporaryDirectory() as folder:
        ...    # SIGTERM: the folder is removed, and then the process ends

This module keeps these things true:

- The process still ends, and by that signal, so its caller sees what it would have seen without us.
- An application's own handler is never replaced, and a signal that it ignores stays ignored.
- A further SIGTERM does not interrupt the cleaning up.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

#: A bare `except` or a `__del__` can swallow the exception, so the signal is sent again after this many seconds.
_REPEAT_AFTER = 0.2


class Terminated(BaseException):
    """Raised in the main thread on SIGTERM. Like KeyboardInterrupt, it passes every `except Exception`."""


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Does nothing within another such block, or outside the main thread, where Python lets no handler be set."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    handler = _Handler()
    try:
        signal.signal(signal.SIGTERM, handler)
        yield
    finally:
        handler.has_block = False
        if handler.was_called:
            _end_process()
        # The user's code runs within the block, and may have set a handler of its own.
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def raise_if_terminated() -> None:
    """Call this before a step that must not follow a SIGTERM, even one whose exception was swallowed."""
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _Handler) and handler.was_called:
        raise Terminated


class _Handler:
    """The handler of SIGTERM for one block."""

    def __init__(self) -> None:
        self.was_called = False
        #: False once the block is left. Other code may have saved this handler, and put it back later.
        self.has_block = True
        self._pid = os.getpid()

    def __call__(self, *_: object) -> None:
        # A forked child inherits the handler and the stack, but what is to be cleaned up is its parent's.
        if not self.has_block or os.getpid() != self._pid:
            _end_process()
        self.was_called = True
        repetition = threading.Timer(_REPEAT_AFTER, os.kill, (self._pid, signal.SIGTERM))
        repetition.daemon = True
        repetition.start()
        if not _is_unwinding():
            raise Terminated


def _is_unwinding() -> bool:
    """Whether the code that the signal has interrupted is cleaning up after an earlier one."""
    error = sys.exception()
    while error is not None and not isinstance(error, Terminated):
        error = error.__context__
    return error is not None


def _end_process() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    # The first process of a container is immune to the default action. This is the status that a shell would give.
    os._exit(128 + signal.SIGTERM)
