"""The limits within which the search runs a repo's code: on time, on memory, on the network, and on writing.

They keep a careless constructor from doing harm, such as one that downloads a backbone or makes a folder for its logs.
They are no defence against hostile code: an audit hook sees what Python does, and not what a compiled library does.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from torchferry.verification.time_limit import time_limit

#: The seconds for importing one file, for building one model without its weights, and for loading and running it.
IMPORT_SECONDS = 30.0
BUILD_SECONDS = 15.0
RUN_SECONDS = 100.0
#: A step that is past its time by this much cannot be interrupted, so the process ends.
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.05

_NETWORK_EVENTS = {
    f"socket.{name}"
    for name in ("connect", "bind", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo")
}
#: Another program would be under none of these limits.
_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.fork", "os.forkpty"}
#: The events that change a file, each with the positions of the paths that it changes.
_WRITING_EVENTS = {
    **dict.fromkeys(
        ("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.utime", "shutil.rmtree"), (0,)
    ),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

#: When the step that is under way must have ended, by `time.monotonic`.
_deadlines = [math.inf]


def enter(scratch: Path, memory: int, work_in: Callable[[Path], str | None]) -> None:
    """Puts the limits on this process for good. Only `scratch` stays writable.

    `work_in` gives the place where a file starts work on import, and such a file is then not run.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING_FLAGS:
                _check_writable(arguments[0], scratch)
        elif event == "exec":
            check_not_a_script(work_in(Path(getattr(arguments[0], "co_filename", ""))))
        elif event in _NETWORK_EVENTS:
            raise PermissionError("The search has no network.")
        elif event in _PROCESS_EVENTS:
            raise PermissionError("The search starts no other program.")
        elif event in _WRITING_EVENTS:
            for position in _WRITING_EVENTS[event]:
                _check_writable(arguments[position], scratch)

    sys.dont_write_bytecode = True
    threading.Thread(target=_watch, args=(memory,), daemon=True).start()
    sys.addaudithook(audit)


@contextlib.contextmanager
def step(seconds: float) -> Iterator[None]:
    """Raises ResourcesExhausted if the block takes longer, or ends the process if it cannot be interrupted."""
    _deadlines.append(time.monotonic() + seconds + _GRACE_SECONDS)
    try:
        with time_limit(seconds):
            yield
    finally:
        _deadlines.pop()


def check_not_a_script(place_of_work: str | None) -> None:
    if place_of_work is not None:
        raise PermissionError(f"{place_of_work} starts work on import, with no main guard, so it was not run.")


def _check_writable(target: Any, scratch: Path) -> None:
    if isinstance(target, int):  # a file that is open already
        return
    path = os.fsdecode(target)
    if path != os.devnull and not Path(os.path.realpath(path)).is_relative_to(scratch):
        raise PermissionError(f"The search writes no file, and so not {path}.")


def _watch(memory: int) -> None:
    process = psutil.Process()
    while True:
        time.sleep(_POLL_SECONDS)
        if process.memory_info().rss > memory:
            _end(f"It took more than {memory / 1e9:.1f} GB of memory.")
        if time.monotonic() > _deadlines[-1]:
            _end("It ran out of time.")


def _end(reason: str) -> None:
    """The parent quotes the last line that was printed."""
    os.write(2, f"\n{reason}\n".encode())
    os._exit(1)
