"""The temporary folder through which a supervisor and its processes talk.

Files serve better than pipes here. Nothing blocks, several forks can append to one, and what a process wrote just
before it crashed is still there. The folder is also these processes' `TMPDIR`, so a killed one leaves nothing behind.
"""

from __future__ import annotations

import json
import os
import pickle
import signal
from pathlib import Path
from typing import Any, NamedTuple

from torchferry.jobs.batch.job import Assignment

#: On this signal, a process prints its stack. Windows has none.
STACK_SIGNAL = getattr(signal, "SIGUSR1", None)
#: These say how many threads torch, NumPy and the runtimes take. A value of the user's is kept.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHFERRY_THREADS")
#: All the environment variables that the supervisor sets for its processes.
SUPERVISORS_VARIABLES = (*THREAD_VARIABLES, "TMPDIR", "PYTHONPATH")
#: The bytes at the end of a log that are read.
_LOG_TAIL = 2**20


class Event(NamedTuple):
    """The kinds, in their order:

    - `ready`: the imports are done, and the capture begins;
    - `stage`, with its name: of a job, or with none of the capture;
    - `captured`;
    - `started`, with the id of the job's process;
    - `ended`, with its exit status.
    """

    kind: str
    job: int | None
    value: Any


class Exchange:
    """Either side's view of the folder for one capture."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events = folder / "events"
        self._bytes_received = 0

    def write_assignment(self, assignment: Assignment) -> None:
        (self.folder / "assignment").write_bytes(pickle.dumps(assignment))
        self._events.touch()

    def read_assignment(self) -> Assignment:
        return pickle.loads((self.folder / "assignment").read_bytes())

    def send(self, kind: str, job: int | None = None, value: Any = None) -> None:
        with self._events.open("ab", buffering=0) as file:
            file.write(json.dumps([kind, job, value]).encode() + b"\n")

    def receive(self) -> list[Event]:
        """Returns the events since the last call."""
        with self._events.open("rb") as file:
            file.seek(self._bytes_received)
            lines = [line for line in file if line.endswith(b"\n")]
        self._bytes_received += sum(map(len, lines))
        return [Event(*json.loads(line)) for line in lines]

    def write_outcome(self, job: int, outcome: dict[str, Any]) -> None:
        (self.folder / f"{job}.json").write_text(json.dumps(outcome), encoding="utf-8")

    def read_outcome(self, job: int) -> dict[str, Any] | None:
        try:
            return json.loads((self.folder / f"{job}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def log(self, job: int | None) -> Path:
        """Where a job's process prints, or with None the capture's."""
        return self.folder / f"{'capture' if job is None else job}.log"

    def read_log(self, job: int | None) -> str:
        """A job that was built without a fork has printed into the capture's log."""
        path = self.log(job) if self.log(job).exists() else self.log(None)
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
            return file.read().decode(errors="replace")
