"""`torchferry batch`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, Json
from torchferry.core.job_results import Batch
from torchferry.report import batch_terminal

_JOBS_HELP = "A [[job]] table for each model, with `model`, `output` and the keywords of torchferry.convert."
_WORKERS_HELP = "How many to convert at once.  [default: one for each core, or all that the scheduler has]"
_SCHEDULER_HELP = "An existing Dask scheduler, whose workers share the file system."
_REPORT_HELP = "Write the table as a page that links to each job's report."

EXAMPLES = """torchferry batch jobs.toml --report report.html
torchferry batch jobs.toml --scheduler tcp://head-node:8786 --junit jobs.xml
"""


def batch(
    jobs: Annotated[Path, Argument(metavar="JOBS.toml", help=_JOBS_HELP)],
    workers: Annotated[int | None, Option(metavar="N", help=_WORKERS_HELP)] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help=_SCHEDULER_HELP)] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help=_REPORT_HELP)] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write the outcomes as JUnit XML, for CI.")] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Convert many models for many targets, and again only what has changed."""

    def job(progress: batch_terminal.BatchProgress) -> Batch:
        from torchferry.jobs.batch import running

        return running.run(jobs, running.BatchOptions(workers, scheduler, report, junit, debug), progress)

    execution.run_with_progress(job, batch_terminal.progress, as_json, debug)
