"""`torchferry verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.result import Result


def verify(
    file: Annotated[Path | None, Argument(metavar="FILE", help="A converted file, made by any tool.")] = None,
    model: Annotated[str | None, Argument(metavar="MODEL", help="Its model, as `convert` takes it.")] = None,
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Compare a converted file with its PyTorch model, or with saved cases."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.jobs.verify import run

        return run(file, read_request(flags, model), diagnostics)

    execution.run_with_report(job, flags["report"], as_json, debug)
