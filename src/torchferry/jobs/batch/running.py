"""The job of `torchferry batch`: check the file, skip what is unchanged, run the rest, and write the reports."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torchferry.core import staging
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.job_results import Batch, BatchJob
from torchferry.core.packages import require_package
from torchferry.jobs.batch import jobs_file, outcomes, overlaps, record
from torchferry.jobs.batch.file_states import FileStates
from torchferry.jobs.batch.job import Assignment, Job, record_folder
from torchferry.jobs.reporting import check_report_name
from torchferry.options.declaration import above_zero
from torchferry.report import batch_files
from torchferry.report.batch_terminal import BatchProgress

#: The seconds that we wait for a stopped job's supervisor to clean up.
_STOP_PATIENCE = 15


@dataclass
class BatchOptions:
    """The flags of the command."""

    workers: int | None = None
    scheduler: str | None = None
    report: Path | None = None
    junit: Path | None = None
    debug: bool = False

    def check(self) -> None:
        if self.workers is not None:
            above_zero("--workers", self.workers)
        if self.report is not None:
            check_report_name(self.report)
        for path in (self.report, self.junit):
            if path is not None and path.is_dir():
                raise UsageError(f"Cannot write {path}: it is a folder.")


def run(file: Path, options: BatchOptions, progress: BatchProgress) -> Batch:
    start = time.perf_counter()
    options.check()
    problems = jobs_file.Problems(file)
    jobs = jobs_file.read(file, problems)
    claims = overlaps.claims(jobs, _own_files(file, options))
    overlaps.check(claims, jobs, problems)

    # The jobs file is no input, even where it lies in a repo: its options are compared one by one.
    own_paths = frozenset(os.path.realpath(path) for path in (file, *(claim.path for claim in claims)))
    batch_run = _Run(file, jobs, own_paths, progress)
    stale = batch_run.find_stale()
    # An unchanged job has passed these checks before.
    if stale:
        jobs_file.check_combinations(list(stale.values()), problems)
    problems.raise_if_any()

    progress.begin(len(jobs), unchanged=len(jobs) - len(stale))
    if stale:
        batch_run.convert(stale, options)
    batch = Batch(batch_run.results(), time.perf_counter() - start)
    if options.report is not None:
        batch_files.write_page(batch, options.report)
    if options.junit is not None:
        batch_files.write_junit(batch, file.name, options.junit)
    return batch


def _own_files(file: Path, options: BatchOptions) -> dict[str, Path]:
    files = {"the record": record_folder(file)}
    if options.report is not None:
        files["--report"] = options.report
        files["the pages of --report"] = batch_files.pages_folder(options.report)
    if options.junit is not None:
        files["--junit"] = options.junit
    return files


class _Run:
    """One run of a batch, which collects the outcomes as they come."""

    def __init__(self, file: Path, jobs: Sequence[Job], own_paths: frozenset[str], progress: BatchProgress) -> None:
        self._file = file
        self._jobs = jobs
        self._own_paths = own_paths
        self._progress = progress
        self._name = uuid.uuid4().hex
        self._states = FileStates(own_paths)
        self._outcomes: dict[int, outcomes.Outcome] = {}

    def find_stale(self) -> dict[int, Job]:
        """Returns the jobs that must be converted, by their positions. The others have their outcomes from here on."""
        stale = {}
        for index, job in enumerate(self._jobs):
            found = record.if_unchanged(job, self._states)
            if found is None:
                stale[index] = job
            else:
                self._outcomes[index] = outcomes.of_record(found, self._name)
        return stale

    def convert(self, jobs: dict[int, Job], options: BatchOptions) -> None:
        require_package("distributed", "distributed", extra="batch")
        from torchferry.jobs.batch import cluster

        folder = record_folder(self._file)
        with staging.writing(folder):
            folder.mkdir(exist_ok=True)
            (folder / ".gitignore").write_text("*\n", encoding="utf-8")
        by_capture: dict[str, dict[int, Job]] = {}
        for index, job in jobs.items():
            by_capture.setdefault(job.capture_key, {})[index] = job
        assignments = [
            Assignment(shared, self._name, self._own_paths, options.report is not None, options.debug)
            for shared in by_capture.values()
        ]
        try:
            cluster.run(assignments, options.workers, options.scheduler, self._listen)
        except ConversionError:
            raise
        except BaseException:
            _clean_up_after([job for index, job in jobs.items() if index not in self._outcomes])
            raise

    def results(self) -> list[BatchJob]:
        return [self._result(index) for index in range(len(self._jobs))]

    def _listen(self, assignment: Assignment, kind: str, index: int | None, value: Any) -> None:
        unfinished = {each: job for each, job in assignment.jobs.items() if each not in self._outcomes}
        if kind == "waiting":
            self._progress.say("The scheduler has no worker yet. Waiting for one...")
        elif kind == "output":
            self._progress.say(value)
        elif kind == "lost":
            self._give_up(unfinished, value)
        elif kind == "outcome" and index in unfinished:
            self._finish(index, value)
        elif kind == "stage" and index in unfinished:
            self._progress.stage(index, self._shown(unfinished[index].output), value)
            self._progress.drop(unfinished[index].capture_key)
        elif kind == "stage" and index is None and unfinished:
            job = next(iter(unfinished.values()))
            self._progress.stage(job.capture_key, job.keywords["model"], value)

    def _give_up(self, jobs: dict[int, Job], error: ConversionError) -> None:
        _clean_up_after(list(jobs.values()))
        for index, job in jobs.items():
            found = record.if_unchanged(job, self._states)
            if found is None:
                self._finish(index, outcomes.of_lost_job(job, error))
            else:
                self._finish(index, outcomes.of_record(found, self._name))

    def _finish(self, index: int, outcome: outcomes.Outcome) -> None:
        self._outcomes[index] = outcome
        self._progress.drop(self._jobs[index].capture_key)
        self._progress.finish(index, self._result(index))

    def _result(self, index: int) -> BatchJob:
        job = self._jobs[index]
        result = {"output": self._shown(job.output), "model": job.keywords["model"], "target": job.target_text}
        result |= self._outcomes[index]
        for fields in (result, *(part["result"] for part in result.get("parts", ()))):
            fields["files"] = [self._shown(Path(file)) for file in fields["files"]]
        result["report"] = self._shown(job.page) if job.page.is_file() else None
        return cast(BatchJob, result)

    def _shown(self, path: Path) -> str:
        """Spells a path from the current folder, by way of the jobs file as the user named it."""
        folder = self._jobs[0].folder
        if path.is_relative_to(folder):
            path = self._file.parent / path.relative_to(folder)
        return str(path)


def _clean_up_after(jobs: Sequence[Job]) -> None:
    """A supervisor lets go of its locks once its processes have ended. If it was killed, its leftovers are ours."""
    deadline = time.monotonic() + _STOP_PATIENCE
    for job in jobs:
        patience = max(deadline - time.monotonic(), 0)
        with contextlib.suppress(OSError), outcomes.locked([job], patience):
            pass  # Taking the lock removes the leftovers.
