"""Runs a file in its real runtime. That lives in a child process, so its crash or hang is only a message."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import re
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import numpy as np

from torchferry.core.errors import ConversionError
from torchferry.runtimes import protocol
from torchferry.runtimes.runtime import Runtime

T = TypeVar("T")
PATIENCE = 600.0  # seconds for one load or one run


class RuntimeFailure(ConversionError):
    """The runtime rejected the file or the inputs, crashed, or did not answer."""


class Runner:
    """Starts at once, so that the runtime loads while the caller does other work."""

    def __init__(self, runtime: Runtime, patience: float = PATIENCE) -> None:
        runtime.require()
        self.name, self.runtime, self._patience = runtime.name, runtime, patience
        #: For the user, on how the file that is open runs.
        self.notes: list[str] = []
        self._turn, self._background = threading.Lock(), concurrent.futures.ThreadPoolExecutor(1)
        self._start()

    @property
    def is_alive(self) -> bool:
        return self._stop.alive

    @property
    def pid(self) -> int:
        return self._process.pid

    def open(self, path: Path) -> dict[str, Any]:
        """Gives what the runtime has to say of the file."""
        facts = self._command({"open": str(path.absolute())})
        self.notes = [facts["note"]] if "note" in facts else []
        return facts

    def write(self, **arguments: Any) -> None:
        """For a runtime that writes its own files."""
        self._command({"write": arguments})

    def run(self, feeds: Mapping[str, np.ndarray]) -> protocol.Arrays:
        return self._ask({}, feeds)[1]

    def time(self, feeds: Mapping[str, np.ndarray], seconds: float) -> float:
        """The median of as many runs as fit into the seconds, taken inside the runtime's process."""
        return self._ask({"time": seconds}, feeds)[0]["median"]

    def costs(self, path: Path, feeds: Mapping[str, np.ndarray]) -> dict[str, float]:
        """The time of each type of operator, if the runtime tells."""
        return self._ask({"costs": str(path.absolute())}, feeds)[0]

    def trace(self, path: Path, feeds: Mapping[str, np.ndarray]) -> protocol.Arrays:
        """Every tensor in a run of a file, in order."""
        return self._ask({"trace": str(path.absolute())}, feeds)[1]

    def later(self, method: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
        """Calls a method in the background, after those that were given before."""
        return self._background.submit(method, *args)

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)
        self.close()
        self._background.shutdown()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed with the process.
        command, environment = self.runtime.command, {**os.environ, **self.runtime.environment}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
        )
        self._stop = weakref.finalize(self, _stop, self._process, self._log)

    def _command(self, header: dict[str, Any]) -> dict[str, Any]:
        if not self.is_alive:
            self._start()
        return self._ask(header)[0]

    def _ask(self, header: dict[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> protocol.Message:
        with self._turn, concurrent.futures.ThreadPoolExecutor(1) as pool:
            if not self._stop.alive:
                raise RuntimeFailure(f"{self.name} has been closed.")
            try:
                reply = pool.submit(self._exchange, header, arrays).result(self._patience)
            except TimeoutError:
                self.close()
                raise RuntimeFailure(f"{self.name} gave no answer within {self._patience:g} seconds.") from None
            except BaseException:
                self.close()
                raise
        if reply is None:
            raise RuntimeFailure(self._obituary())
        if "error" in reply[0]:
            words = re.split("Exception raised from|frame #0", reply[0]["error"])[0].split()  # less a stack of C++
            raise RuntimeFailure(f"{self.name} failed: {' '.join(words)[:600]}")
        return reply

    def _exchange(self, header: dict[str, Any], arrays: Mapping[str, np.ndarray] | None) -> protocol.Message | None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):  # a dead process shows when its reply is read
            protocol.send(self._process.stdin, header, arrays)
        return protocol.receive(self._process.stdout)

    def _obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.close()
        return " ".join([f"{self.name} crashed with exit status {self._process.returncode}.", *last_words])


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout, log):
        with contextlib.suppress(OSError):
            assert pipe is not None
            pipe.close()
