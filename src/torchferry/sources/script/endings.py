"""Makes a script that runs in this process end as it would in its own, and leave the job to finish.

`python` waits for a script's threads after its last line, and `os._exit(0)` ends the process at once, as a success.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torchferry.core import origin
from torchferry.core.patching import patched


def unwinding_exit() -> contextlib.AbstractContextManager[None]:
    """Turns `os._exit` into `sys.exit`. Where threads would outlive that, the process does end, but as a failure."""
    exit_at_once = os._exit
    process = os.getpid()
    earlier_threads = set(threading.enumerate())

    def exit_script(status: int) -> None:
        if os.getpid() != process:
            exit_at_once(status)
        is_alone = all(thread.daemon or thread in earlier_threads for thread in threading.enumerate())
        if is_alone and threading.current_thread() is threading.main_thread():
            raise SystemExit(status)
        print("The script called os._exit while threads ran, so torchferry could not finish.", file=sys.stderr)
        sys.stderr.flush()
        exit_at_once(status or 1)

    return patched(os, "_exit", exit_script)


class BackgroundWork:
    """The threads that the user's code starts, and the tasks that it gives to pools of threads.

    Joining all the threads would hang, as a pool's idle workers and a library's own end only with the interpreter.
    """

    def __init__(self) -> None:
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._tasks: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        start_thread = threading.Thread.start
        submit_task: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

        @functools.wraps(start_thread)
        def start(thread: threading.Thread) -> None:
            start_thread(thread)
            if not thread.daemon and origin.is_user_code(sys._getframe(1).f_code.co_filename):
                with self._lock:
                    self._threads.add(thread)

        @functools.wraps(submit_task)
        def submit(*args: Any, **kwargs: Any) -> Future[Any]:
            task = submit_task(*args, **kwargs)
            with self._lock:
                self._tasks.add(task)
            return task

        with patched(threading.Thread, "start", start), patched(ThreadPoolExecutor, "submit", submit):
            yield

    def wait(self) -> None:
        """Also waits for the work that this work starts."""
        while True:
            with self._lock:
                threads = [thread for thread in self._threads if thread.is_alive()]
                tasks = [task for task in self._tasks if not task.done()]
            if not threads and not tasks:
                return
            concurrent.futures.wait(tasks)
            for thread in threads:
                thread.join()
