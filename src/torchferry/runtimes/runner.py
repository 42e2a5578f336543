"""Runs a file in its real runtime, which lives in a child process called the worker.

A runtime can crash or hang on a bad file, and may need another Python than ours. With a worker, a crash or a hang
is only a `RuntimeFailure`:

    with Runner(runtime) as runner:
        runner.open(path)
        outputs = runner.run({"x": array})

`serving.py` is the worker's side, and `protocol.py` has the format of the messages.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import numpy as np

from torchferry.core.errors import ConversionError
from torchferry.runtimes import protocol, serving
from torchferry.runtimes.runtime import Runtime

T = TypeVar("T")

#: The seconds that one load or one run may take, before the worker counts as hung.
PATIENCE = 600.0
#: The seconds that a worker gets to end, once its pipe has closed.
_EXIT_TIMEOUT = 5
#: A runtime's error is cut to this many characters.
_MAX_ERROR_LENGTH = 600


class RuntimeFailure(ConversionError):
    """The runtime rejected the file or the inputs, crashed, or did not answer."""


class RuntimeTimeout(RuntimeFailure):
    """The runtime did not answer. That may be the machine's fault, and says nothing about the file."""


class Runner:
    """Owns one worker, which has one file open at a time.

    The worker starts at once, so that the runtime loads while the caller does other work. It is killed when the
    runner is closed or garbage collected. After that or a crash, `open` and `write` start a new one.
    """

    def __init__(self, runtime: Runtime, patience: float = PATIENCE) -> None:
        runtime.require()
        self.name = runtime.name
        self.runtime = runtime
        #: Notes for the user on how the open file runs.
        self.notes: list[str] = []
        self._patience = patience
        self._maps_weights = False
        #: What `run_and_carry` keeps, if the worker cannot keep it.
        self._held: protocol.Arrays | None = None
        #: Held from a request until its reply.
        self._lock = threading.Lock()
        self._background = ThreadPoolExecutor(1)
        self._start_worker()

    @property
    def is_alive(self) -> bool:
        """False once the runner has been closed, or a request has found that the worker crashed or hangs."""
        return self._finalizer.alive

    @property
    def pid(self) -> int:
        return self._process.pid

    def open(self, path: Path) -> dict[str, Any]:
        """Loads a file, and returns what the runtime knows of it, such as its inputs, outputs and metadata."""
        self._restart_if_stopped()
        facts = self._request({"open": str(path.absolute()), "mapped": self._maps_weights}).header
        self._held = None if facts.pop("carries", False) else {}
        self.notes = [facts["note"]] if "note" in facts else []
        return facts

    @contextlib.contextmanager
    def mapping_weights(self, is_wanted: bool) -> Iterator[None]:
        """Files that are opened inside the block leave their weights on disk, if the runtime can. They run slower."""
        self._maps_weights = is_wanted
        try:
            yield
        finally:
            self._maps_weights = False

    def write(self, **arguments: Any) -> None:
        """Calls the worker's `write`. This is for a runtime that writes its own files."""
        self._restart_if_stopped()
        self._request({"write": arguments})

    def ask(self, **arguments: Any) -> dict[str, Any]:
        """Calls the worker's `ask`, and returns its answer. This is for a worker that runs no file."""
        return self._request({"ask": arguments}).header

    def run(self, feeds: Mapping[str, np.ndarray]) -> protocol.Arrays:
        """Runs the open file, and returns its outputs."""
        return self._request({}, feeds).arrays

    def run_and_carry(self, feeds: Mapping[str, np.ndarray], carried: Mapping[str, str]) -> protocol.Arrays:
        """Runs the open file on inputs that the worker keeps, so `feeds` need hold only those that have changed.

        `carried` maps outputs to the inputs that they become for the next such run. They are not returned.
        """
        if self._held is not None:
            return serving.run_carrying(self.run, self._held, feeds, carried)
        return self._request({"carry": dict(carried)}, feeds).arrays

    def time(self, feeds: Mapping[str, np.ndarray], seconds: float) -> float:
        """Runs the open file for that many seconds, and returns the median time of a run, measured in the worker."""
        return self._request({"time": seconds}, feeds).header["median"]

    def operator_times(self, path: Path, feeds: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Returns the time that a file spends in each type of operator, or nothing if the runtime cannot tell."""
        return self._request({"costs": str(path.absolute())}, feeds).header

    def trace(self, path: Path, feeds: Mapping[str, np.ndarray]) -> protocol.Arrays:
        """Returns every tensor in a run of a file, in order."""
        return self._request({"trace": str(path.absolute())}, feeds).arrays

    def run_in_background(self, method: Callable[..., T], *args: Any) -> Future[T]:
        """Calls a method in the background, after those that were given before."""
        return self._background.submit(method, *args)

    def close(self) -> None:
        """Kills the worker."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A background call may be waiting for the worker, so that is killed before the thread is joined.
        self._background.shutdown(wait=False, cancel_futures=True)
        self.close()
        self._background.shutdown()

    def _start_worker(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed with the process.
        # Linux kills a worker when the thread that started it ends, and the caller's thread may end before the runner.
        # The same thread then talks to the worker.
        self._parent_thread = ThreadPoolExecutor(1)
        starting = self._parent_thread.submit(
            subprocess.Popen,
            self.runtime.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **self.runtime.environment},
        )
        self._process: subprocess.Popen[bytes] = starting.result()
        self._finalizer = weakref.finalize(self, _stop_worker, self._process, self._log, self._parent_thread)

    def _restart_if_stopped(self) -> None:
        if not self.is_alive:
            self._start_worker()

    def _request(self, header: dict[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> protocol.Message:
        """Sends a request and returns the reply. Raises RuntimeFailure for an error, a crash or a timeout."""
        # Reading a pipe has no portable timeout, so a thread does it. Killing the worker is what ends that thread.
        with self._lock:
            if not self.is_alive:
                raise RuntimeFailure(f"{self.name} has been closed.")
            try:
                reply = self._parent_thread.submit(self._exchange, header, arrays).result(self._patience)
            except TimeoutError:
                self.close()
                raise RuntimeTimeout(f"{self.name} gave no answer within {self._patience:g} seconds.") from None
            except BaseException:
                self.close()
                raise
        if reply is None:
            raise self._close_after_crash()
        if "error" in reply.header:
            raise RuntimeFailure(f"{self.name} failed: {_shortened(reply.header['error'])}")
        return reply

    def _exchange(self, header: dict[str, Any], arrays: Mapping[str, np.ndarray] | None) -> protocol.Message | None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):  # a dead worker shows when its reply is read
            protocol.send(self._process.stdin, header, arrays)
        return protocol.receive(self._process.stdout)

    def _close_after_crash(self) -> RuntimeFailure:
        """Returns the error to raise, with the worker's exit status and the last line that it printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.close()
        message = f"{self.name} crashed with exit status {self._process.returncode}."
        if lines:
            message += f" {lines[-1]}"
        return RuntimeFailure(message)


def _shortened(error: str) -> str:
    """Returns a runtime's error on one line, without the C++ stack that may follow it."""
    before_stack = re.split("Exception raised from|frame #0", error)[0]
    return " ".join(before_stack.split())[:_MAX_ERROR_LENGTH]


def _stop_worker(process: subprocess.Popen[bytes], log: IO[bytes], parent_thread: ThreadPoolExecutor) -> None:
    """This is no method, as a finalizer must not keep its runner alive."""
    process.kill()
    process.wait()
    parent_thread.shutdown(wait=False)
    for pipe in (process.stdin, process.stdout, log):
        assert pipe is not None
        with contextlib.suppress(OSError):
            pipe.close()
