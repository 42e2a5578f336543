"""Prints the progress of a batch, and its table of models by targets."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Iterator

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from torchferry.core.job_results import Batch, BatchJob
from torchferry.report import batch_table
from torchferry.report.batch_table import describe_status, printable
from torchferry.report.terminal import show

_STYLES = {"converted": "green", "unchanged": "default", "failed": "bold red"}


class BatchProgress:
    """On a terminal, each capture and job that is running has a live line. Elsewhere, each new stage prints one."""

    def __init__(self, screen: Console, live: Progress) -> None:
        self._screen = screen
        self._live = live
        self._summary = live.add_task("Checking the jobs")
        self._lines: dict[Hashable, tuple[TaskID, str]] = {}
        self._done = 0
        self._total = 0

    def begin(self, total: int, unchanged: int) -> None:
        self._total = total
        self._count(unchanged)
        if unchanged < total:
            self.say(f"Converting {total - unchanged} of {total} jobs...")

    def say(self, text: str) -> None:
        for line in text.splitlines():
            self._screen.print(printable(line), soft_wrap=True)

    def stage(self, key: Hashable, name: str, stage: str) -> None:
        text = printable(f"{name}: {stage}...")
        task, old_text = self._lines.get(key) or (self._live.add_task(text), "")
        self._lines[key] = (task, text)
        self._live.update(task, description=text)
        if not self._screen.is_terminal and text != old_text:
            self.say(text)

    def drop(self, key: Hashable) -> None:
        if key in self._lines:
            task, _ = self._lines.pop(key)
            self._live.remove_task(task)

    def finish(self, key: Hashable, job: BatchJob) -> None:
        self.drop(key)
        self._count(1)
        self.say(printable(f"[{self._done}/{self._total}] {job['output']}: {describe_status(job)}"))

    def _count(self, done: int) -> None:
        self._done += done
        self._live.update(self._summary, description=f"{self._done} of {self._total} jobs are done")


@contextlib.contextmanager
def progress(screen: Console) -> Iterator[BatchProgress]:
    columns = [SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)]
    live = Progress(*columns, console=screen, transient=True, redirect_stdout=False, redirect_stderr=False)
    with live if screen.is_terminal else contextlib.nullcontext():
        yield BatchProgress(screen, live)


@show.register
def _show_batch(batch: Batch, screen: Console) -> None:
    """The table and the counts come last, where a long log ends."""
    for job in batch.jobs:
        if job["status"] == "failed":
            screen.print(Text(f"{printable(job['output'])} failed:", "bold red"), soft_wrap=True)
            for line in batch_table.describe_error(job).splitlines():
                screen.print(f"  {line}", soft_wrap=True)
        for warning in job.get("warnings", ()):
            screen.print(Text(printable(f"{job['output']}: {warning}"), "yellow"), soft_wrap=True)

    targets = batch_table.targets_of(batch)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("model", *targets):
        table.add_column(Text(printable(heading)), overflow="fold")
    rows = batch_table.rows_of(batch)
    row_counts = collections.Counter(row.model for row in rows)
    for row in rows:
        cells = dict.fromkeys(targets, Text())
        for target, index in row.jobs.items():
            job = batch.jobs[index]
            cells[target] = Text(describe_status(job), _STYLES[job["status"]])
            if row_counts[row.model] > 1:
                cells[target].append(f" ({printable(job['output'])})", "dim")
        table.add_row(Text(printable(row.model)), *cells.values())
    screen.print(table)
    screen.print(batch_table.describe_counts(batch))
