"""The process that captures a model once, and then forks a process for each target.

A graph cannot simply be sent to another process: verification calls the live model, and a retry captures it again. A
fork has both, and shares the weights' memory. Whatever it does to them, or however it ends, the next fork starts from
the same capture.

Only the calling thread lives on in a fork. So where the model has started threads of its own, and on systems other than
Linux, this process builds one target itself and ends. The supervisor then starts another for the remaining ones.

It is run as `python -m torchferry.jobs.batch.capturing FOLDER`, where the folder is an `Exchange`.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from torchferry.core import staging
from torchferry.core.collector import fewer_collections
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.result import Result
from torchferry.graph import files
from torchferry.jobs import convert
from torchferry.jobs.batch import outcomes, record
from torchferry.jobs.batch.exchange import STACK_SIGNAL, Exchange
from torchferry.jobs.batch.file_states import FileStates
from torchferry.jobs.batch.job import Job
from torchferry.jobs.batch.watching import CHANGED, Watcher
from torchferry.jobs.reporting import as_conversion_error, with_report
from torchferry.options.groups import Request
from torchferry.pipeline.ahead import Opened
from torchferry.runtimes.serving import ask_to_die_with_parent
from torchferry.targets.selection import choose_backend

#: The seconds that a thread gets to end, since it may just have been told to.
_THREAD_PATIENCE = 1.0
#: OpenMP's `omp_pause_soft`, on which the GNU runtime ends its threads.
_OMP_PAUSE = 1
#: Linux kills the process with the highest score when memory runs out, from -1000 to 1000. That should be a target
#: before its capture, and either before a Dask worker.
_CAPTURE_SCORE = 500
_TARGET_SCORE = 1000


class _Capture:
    """One model, and the jobs that are to be built from it."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._assignment = exchange.read_assignment()
        self._states = FileStates(self._assignment.own_paths)
        self._watcher = Watcher(self._states)
        self._diagnostics = Diagnostics(self._stage_sender(None))
        #: A job whose options are in the way has their error here, in place of a request.
        self._requests: dict[int, Request | ConversionError] = {}
        self._opened: Opened[Any] | None = None
        self._seconds = 0.0
        # These are taken first, as a package may be upgraded while the job runs.
        self._conditions = {index: record.conditions_of(job) for index, job in self._assignment.jobs.items()}

    def run(self) -> None:
        self._capture()
        pending = list(self._assignment.jobs)
        if not _prepare_to_fork():
            self._build(pending[0])
            return
        running: dict[int, int] = {}  # each fork's job, by its process id
        while pending or running:
            if pending and len(running) < self._assignment.targets_at_once:
                index = pending.pop(0)
                running[self._fork(index)] = index
                continue
            pid, status = os.wait()
            if pid in running:  # The model may have children of its own.
                self._exchange.send("ended", running.pop(pid), os.waitstatus_to_exitcode(status))

    def _capture(self) -> None:
        jobs = self._assignment.jobs
        first = next(iter(jobs.values()))
        # What is imported before the watcher starts is covered by the versions.
        importlib.import_module("torchferry.report.page")
        if not files.is_onnx(first.keywords["model"]):
            importlib.import_module("torchferry.pipeline.model_source")
        for job in jobs.values():
            with contextlib.suppress(ConversionError):
                choose_backend(job.request().target, job.output)
        self._watcher.start()
        self._exchange.send("ready")
        self._diagnostics.set_clock(0)

        self._watch_named_files(first.without_target())
        for index, job in jobs.items():
            try:
                self._watch_dependencies(job)
                self._requests[index] = job.request()
            except ConversionError as error:
                self._requests[index] = error
        usable = [request for request in self._requests.values() if isinstance(request, Request)]
        if usable:
            self._opened = convert.capture_ahead(usable[0], self._diagnostics)
        self._seconds = self._diagnostics.seconds
        self._exchange.send("captured")
        self._watcher.observations()  # The forks inherit the digests.

    def _watch_named_files(self, job: Job) -> None:
        """They count even if only compiled code reads them. Of a folder, only what is read counts."""
        for path in job.named_inputs():
            if not path.is_dir():
                self._watcher.add(path)

    def _watch_dependencies(self, job: Job) -> None:
        for path in job.depends_on:
            if not path.exists():
                raise UsageError(f"`depends_on` names {path}, which is not there.")
            self._watcher.add(path)

    def _fork(self, index: int) -> int:
        _flush()
        pid = os.fork()
        if pid != 0:
            return pid
        try:
            os.setpgid(0, 0)
            _become_expendable(_TARGET_SCORE)
            with self._exchange.log(index).open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            self._build(index)
        except BaseException:
            traceback.print_exc()
            _exit(1)
        _exit(0)

    def _build(self, index: int) -> None:
        job = self._assignment.jobs[index]
        self._exchange.send("started", index, os.getpid())
        staging.label_scratch_folders(job.label)
        self._watch_named_files(job)
        diagnostics = self._diagnostics
        diagnostics.stage = self._stage_sender(index)
        diagnostics.set_clock(self._seconds)
        try:
            result = with_report(
                lambda: self._convert(index),
                diagnostics,
                job.page,
                outcomes.command_for(job),
                compares_layers=self._assignment.compares_layers or "report" in job.keywords,
            )
            outcome = self._record(job, result, self._conditions[index])
        except ConversionError as error:
            outcome = outcomes.of_error(error)
        self._exchange.write_outcome(index, outcome)

    def _convert(self, index: int) -> Result:
        request = self._requests[index]
        if isinstance(request, ConversionError):
            raise request
        try:
            result = convert.run(request, self._diagnostics, self._opened)
        except Exception as error:
            if self._assignment.debug:
                traceback.print_exc()
            raise as_conversion_error(error) from None
        # The output is in place. To be stopped before that is recorded would mean writing it twice.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return result

    def _record(self, job: Job, result: Result, conditions: str) -> outcomes.Outcome:
        inputs = self._watcher.observations()
        for observation in inputs:
            if observation.answer == CHANGED:
                result.warnings.append(f"{observation.path} changed meanwhile, so the next batch converts this again.")
        outputs = record.observe_outputs(job, result.files, self._states)
        entry = record.Record(conditions, self._assignment.run, inputs, outputs, dataclasses.asdict(result))
        record.write(job, entry)
        return outcomes.of_record(entry, self._assignment.run)

    def _stage_sender(self, index: int | None) -> Callable[..., None]:
        return lambda stage, *_: self._exchange.send("stage", index, stage)


def _prepare_to_fork() -> bool:
    """Returns whether a fork would work."""
    if sys.platform != "linux":
        return False
    for thread in threading.enumerate():
        # tqdm's thread only redraws progress bars.
        if thread is not threading.current_thread() and not type(thread).__module__.startswith("tqdm"):
            with contextlib.suppress(RuntimeError):  # A thread that compiled code has started cannot be joined.
                thread.join(_THREAD_PATIENCE)
            if thread.is_alive():
                return False
    torch = sys.modules.get("torch")
    if torch is not None:
        # A fork would wait for ever for OpenMP's pool of threads. Once that has been ended, it starts its own.
        pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
        has_no_pool = pause is not None and pause(_OMP_PAUSE) == 0
        if torch.cuda.is_initialized() or (torch.get_num_threads() > 1 and not has_no_pool):
            return False
    # A collection in a fork would touch, and so copy, the page of every object.
    gc.freeze()
    return True


def _become_expendable(score: int) -> None:
    if sys.platform == "linux":
        ask_to_die_with_parent()
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text(str(score))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The model may have closed or replaced it.
            stream.flush()


def _exit(status: int) -> NoReturn:
    """Ends at once. The usual way would wait for the model's threads, and take seconds to free what torch imported."""
    _flush()
    os._exit(status)


def main() -> None:
    _become_expendable(_CAPTURE_SCORE)
    faulthandler.enable(2, all_threads=False)
    if STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, 2, all_threads=False)
    exchange = Exchange(Path(sys.argv.pop()))
    with fewer_collections():
        _Capture(exchange).run()
    _exit(0)


if __name__ == "__main__":
    main()
