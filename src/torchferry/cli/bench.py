"""`torchferry bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Timings


def bench(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Files of any target, that take the same inputs.")],
    model: Annotated[str | None, Option(metavar="MODEL", help="A PyTorch model, to time beside them.")] = None,
    threads: Annotated[int, Option(metavar="N", help="The threads of each runtime.")] = 1,
    rounds: Annotated[int, Option(metavar="N", help="In each round, every file runs for 50 ms or once.")] = 20,
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Time files side by side. --input is given as the first file takes it.

    Folders from --generate are timed by their tokens per second.
    """

    def job(diagnostics: Diagnostics) -> Timings:
        from torchferry.jobs.bench import run

        return run(files, read_request(flags, model), threads, rounds, diagnostics)

    execution.run(job, as_json, debug)
