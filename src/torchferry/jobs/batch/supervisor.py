"""The small process that runs one assignment for a Dask task, and sees to it that every job ends, and leaves nothing.

It starts `capturing.py`, ends a process that overruns its `timeout`, and says why a process died. It is a process of
its own because it must outlive its worker: when that is killed, stdin closes, and the supervisor then ends its
processes and removes their staging folders. It holds its jobs' locks until then, so the next worker waits for it.

It reads a pickled `Assignment` from stdin, and prints a line of JSON for each piece of news:

    ["stage", 3, "Verifying"]      ["stage", null, "Loading"]      ["output", 3, TEXT]      ["outcome", 3, {...}]
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from torchferry.core import origin, termination
from torchferry.core.errors import ConversionError
from torchferry.jobs.batch import outcomes, record
from torchferry.jobs.batch.exchange import STACK_SIGNAL, THREAD_VARIABLES, Event, Exchange
from torchferry.jobs.batch.file_states import FileStates
from torchferry.jobs.batch.job import Assignment

#: How often the events and the timeouts are looked at.
_POLL_SECONDS = 0.05
#: The seconds between SIGTERM and SIGKILL, in which a process that is publishing can finish or roll back.
_GRACE_SECONDS = 3
#: The heading and the lines of a stack, as `faulthandler` prints it.
_STACK_HEADING = "(most recent call first):"
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
#: The characters of a log's last line that an error quotes.
_LONGEST_LAST_LINE = 300


class _Abandoned(Exception):
    """Nobody waits for the outcomes any more."""


@dataclass
class _Watched:
    """A process at work: the capture, or one target."""

    pid: int
    timeout: float | None = None
    start: float = dataclasses.field(default_factory=time.monotonic)
    has_overrun: bool = False


class _Supervisor:
    """Runs the jobs of one assignment, and tells the outcome of each exactly once."""

    def __init__(self, assignment: Assignment, abandoned: threading.Event) -> None:
        self._assignment = assignment
        self._abandoned = abandoned
        self._pending = dict(assignment.jobs)
        #: By the job, or by None for the capture.
        self._watched: dict[int | None, _Watched] = {}

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            self._wait_for_locks(stack)
            states = FileStates(self._assignment.own_paths)
            for index, job in self._assignment.jobs.items():
                found = record.if_unchanged(job, states)
                if found is None:
                    record.remove_orphaned_weights(job, states)
                else:
                    self._finish(index, outcomes.of_record(found, self._assignment.run))
            # Each round ends at least one job, and nearly always all.
            while self._pending:
                with tempfile.TemporaryDirectory(prefix="torchferry-batch-", ignore_cleanup_errors=True) as folder:
                    self._run_capture(Exchange(Path(folder)))

    def _wait_for_locks(self, stack: contextlib.ExitStack) -> None:
        while not self._abandoned.is_set():
            try:
                stack.enter_context(outcomes.locked(self._pending.values(), patience=1))
                return
            except TimeoutError:
                _tell("stage", None, "Waiting for another process that has these jobs")
        raise _Abandoned

    def _run_capture(self, exchange: Exchange) -> None:
        _tell("stage", None, "Starting")
        process = self._start_capture(exchange)
        capture = _Watched(process.pid)
        self._watched = {None: capture}
        pending_before = len(self._pending)
        try:
            while process.poll() is None:
                for event in exchange.receive():
                    self._on_event(event, exchange)
                self._end_overrunning()
                if self._abandoned.wait(_POLL_SECONDS):
                    raise _Abandoned
        except BaseException:
            started = [event.value for event in exchange.receive() if event.kind == "started"]
            # The targets go first, as they would be killed with their parent.
            _end_groups([*started, *(each.pid for index, each in self._watched.items() if index is not None)])
            _end_groups([process.pid])
            process.wait()
            raise

        for event in exchange.receive():
            self._on_event(event, exchange)
        _end_groups([each.pid for each in self._watched.values()])
        if self._assignment.debug:
            _tell("output", None, exchange.read_log(None))
        for index in [index for index in self._watched if index is not None]:
            self._on_end(index, process.returncode, exchange)
        if len(self._pending) == pending_before:
            error = _reason("The capture", process.returncode, capture, exchange.read_log(None))
            for index, job in list(self._pending.items()):
                self._finish(index, outcomes.of_lost_job(job, error))

    def _start_capture(self, exchange: Exchange) -> subprocess.Popen[bytes]:
        exchange.write_assignment(dataclasses.replace(self._assignment, jobs=self._pending))
        environment = dict.fromkeys(THREAD_VARIABLES, str(self._assignment.threads)) | dict(os.environ)
        environment |= {"TMPDIR": str(exchange.folder), "PYTHONPATH": os.pathsep.join(record.python_path())}
        with exchange.log(None).open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "torchferry.jobs.batch.capturing", exchange.folder],
                cwd=next(iter(self._pending.values())).folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _on_event(self, event: Event, exchange: Exchange) -> None:
        if event.kind == "stage":
            _tell(*event)
        elif event.kind == "ready":
            timeouts = [job.timeout or float("inf") for job in self._pending.values()]
            self._watched[None].timeout = max(timeouts)
            self._watched[None].start = time.monotonic()
        elif event.kind == "captured":
            self._watched[None].timeout = None
        elif event.kind == "started" and event.job is not None:
            self._watched[event.job] = _Watched(event.value, self._pending[event.job].timeout)
            _tell("stage", event.job, "Starting")
        elif event.kind == "ended" and event.job is not None:
            _end_groups([self._watched[event.job].pid])
            if self._assignment.debug:
                _tell("output", event.job, exchange.read_log(event.job))
            self._on_end(event.job, event.value, exchange)

    def _on_end(self, index: int, status: int, exchange: Exchange) -> None:
        watched = self._watched.pop(index)
        job = self._pending[index]
        outcome = exchange.read_outcome(index)
        if outcome is None:
            job.remove_leftovers()
            outcome = outcomes.of_lost_job(job, _reason("The conversion", status, watched, exchange.read_log(index)))
        self._finish(index, outcome)

    def _finish(self, index: int, outcome: outcomes.Outcome) -> None:
        del self._pending[index]
        _tell("outcome", index, outcome)

    def _end_overrunning(self) -> None:
        for watched in self._watched.values():
            if watched.timeout is None or watched.has_overrun or time.monotonic() - watched.start < watched.timeout:
                continue
            watched.has_overrun = True
            if STACK_SIGNAL is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(watched.pid, STACK_SIGNAL)
                time.sleep(_POLL_SECONDS)
            _end_groups([watched.pid])


def _tell(kind: str, job: int | None, value: Any) -> None:
    try:
        print(json.dumps([kind, job, value]), flush=True)
    except OSError:
        raise _Abandoned from None


def _reason(subject: str, status: int, watched: _Watched, log: str) -> ConversionError:
    """Says why a process has ended with no outcome, and at which line of the user's code."""
    frames = _FRAME.findall(log.rpartition(_STACK_HEADING)[2])
    places = [origin.Origin(file, int(line), function) for file, line, function in frames if origin.is_user_code(file)]
    where = places[0] if places else None
    if watched.has_overrun:
        message = f"{subject} timed out: it was still running after {watched.timeout:g} seconds."
        return ConversionError(message, where, "If it is only slow, raise the job's `timeout`.")
    if status >= 0:
        last_line = log.strip().rpartition("\n")[2][:_LONGEST_LAST_LINE]
        return ConversionError(f"{subject} ended early, with exit status {status}. {last_line}".strip(), where)
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    if name == "SIGKILL":
        message = f"{subject} was killed by SIGKILL, which is how the system ends a process when memory runs out."
        return ConversionError(message, hint="Try fewer --workers, or a machine with more memory.")
    return ConversionError(f"{subject} crashed with {name} ({signal.strsignal(-status)}).", where)


def _end_groups(leaders: Sequence[int]) -> None:
    """Ends these processes, and all that they have started, even where a leader itself is gone."""
    if sys.platform == "win32":
        for pid in leaders:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in leaders:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_is_running, leaders)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def main() -> None:
    assignment = pickle.load(sys.stdin.buffer)
    abandoned = threading.Event()

    def wait_for_stdin_to_close() -> None:
        os.read(sys.stdin.fileno(), 1)
        abandoned.set()

    threading.Thread(target=wait_for_stdin_to_close, daemon=True).start()
    with termination.unwinding_on_sigterm(), contextlib.suppress(_Abandoned):
        _Supervisor(assignment, abandoned).run()


if __name__ == "__main__":
    main()
