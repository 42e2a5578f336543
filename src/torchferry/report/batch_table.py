"""Arranges the jobs of a batch as models by targets, for the terminal and the page."""

from __future__ import annotations

import collections
from typing import NamedTuple

from torchferry.core.job_results import Batch, BatchJob


class Row(NamedTuple):
    """One line of the table: a model, with at most one job for each target."""

    model: str
    #: The position of the model's job for each target that it has.
    jobs: dict[str, int]


def targets_of(batch: Batch) -> list[str]:
    return list(dict.fromkeys(job["target"] for job in batch.jobs))


def rows_of(batch: Batch) -> list[Row]:
    """A model with several jobs for one target, as with other weights, gets a row for each."""
    rows: dict[str, list[Row]] = {}
    for index, job in enumerate(batch.jobs):
        own = rows.setdefault(job["model"], [])
        if not own or job["target"] in own[-1].jobs:
            own.append(Row(job["model"], {}))
        own[-1].jobs[job["target"]] = index
    return [row for own in rows.values() for row in own]


def describe_status(job: BatchJob) -> str:
    """As in `converted`, or `unchanged, not verified, 2 warnings`."""
    words: list[str] = [job["status"]]
    if job["status"] != "failed" and not job["verified"]:
        words.append("not verified")
    count = len(job.get("warnings", ()))
    if count:
        words.append("1 warning" if count == 1 else f"{count} warnings")
    return ", ".join(words)


def describe_counts(batch: Batch) -> str:
    counts = collections.Counter(job["status"] for job in batch.jobs)
    listed = ", ".join(f"{counts[status]} {status}" for status in ("converted", "unchanged", "failed"))
    summary = f"{listed}, in {batch.seconds:.1f} s."
    warned = sum(1 for job in batch.jobs if job.get("warnings"))
    if warned == 0:
        return summary
    subject = "1 job has" if warned == 1 else f"{warned} jobs have"
    return f"{summary} {subject} warnings."


def describe_error(job: BatchJob) -> str:
    error = job["error"]
    lines = [line for text in (error["message"], error["where"], error["hint"]) for line in (text or "").splitlines()]
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey, and which XML does not allow."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
