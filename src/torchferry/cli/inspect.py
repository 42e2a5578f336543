"""`torchferry inspect`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, File, Json
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Contents


def inspect(
    file: File,
    graph: Annotated[bool, Option("--graph", help="Print every node.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a file's inputs, outputs, operators and size, without reading its weights."""

    def job(diagnostics: Diagnostics) -> Contents:
        from torchferry.jobs.inspect import run

        return run(file, with_nodes=graph)

    execution.run(job, as_json, debug)
