"""`torchferry bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Timings
from torchferry.core.request import Arguments


def bench(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Files of any target, that take the same inputs.")],
    building: o.Building,
    model: Annotated[str | None, Option(metavar="MODEL", help="A PyTorch model, to time beside them.")] = None,
    inputs: Annotated[o.Texts, Option("--input", metavar="NAME=SPEC", help="As the first file takes it.")] = None,
    threads: Annotated[int, Option(metavar="N", help="For each runtime.")] = 1,
    rounds: Annotated[int, Option(metavar="N", help="In each, every file runs for 50 ms or once.")] = 20,
    provider: o.Provider = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Time files side by side."""

    def job(diagnostics: Diagnostics) -> Timings:
        from torchferry.api import timing
        from torchferry.options import parsers

        given, source = (
            Arguments(*parsers.inputs(inputs)) if inputs else None,
            building.source(model) if model else None,
        )
        return timing.bench(files, source, given, threads, rounds, provider, diagnostics)

    running.run(job, as_json, debug)
