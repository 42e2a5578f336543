"""How a job has ended: its `status`, and the fields that `convert --json` would print."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.jobs.batch.job import Job
from torchferry.jobs.batch.record import Record
from torchferry.jobs.reporting import with_report
from torchferry.report import data

Outcome = dict[str, Any]


def of_record(record: Record, run: str) -> Outcome:
    """A worker that was lost in this run may have finished the job before that."""
    status = "converted" if record.run == run else "unchanged"
    return {"status": status, **record.result}


def of_error(error: ConversionError) -> Outcome:
    return {"status": "failed", **data.error_fields(error)}


def of_lost_job(job: Job, error: ConversionError) -> Outcome:
    """For a job whose process could not write its own report. That of an earlier run must not stay."""

    def fail() -> Any:
        raise error

    with contextlib.suppress(ConversionError):
        with_report(fail, Diagnostics(), job.page, command_for(job))
    return of_error(error)


def command_for(job: Job) -> str:
    """What a report shows as the way to repeat the job."""
    return f"{shlex.join(['torchferry', 'batch', str(job.file)])}  # job {job.table}"


@contextlib.contextmanager
def locked(jobs: Iterable[Job], patience: float) -> Iterator[None]:
    """Keeps every other process from these jobs, and removes what a killed one has left, before and after the block.

    The other may belong to a worker that is lost but still running, or to a second batch. Raises TimeoutError.
    """
    import filelock

    with contextlib.ExitStack() as stack:
        # All take the locks in one order, so that no two wait for each other.
        for job in sorted(jobs, key=lambda job: job.label):
            stack.enter_context(filelock.FileLock(job.in_record(".lock"), timeout=patience))
            job.remove_leftovers()
            stack.callback(job.remove_leftovers)
        yield
