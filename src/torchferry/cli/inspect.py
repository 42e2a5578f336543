"""`torchferry inspect`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, File, Json
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import CheckpointContents, Contents


def inspect(
    file: File,
    graph: Annotated[bool, Option("--graph", help="Print every node.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a file's inputs, outputs, operators and size, without reading its weights.

    For a PyTorch checkpoint, show its entries and layers, without running any of its code.
    """

    def job(diagnostics: Diagnostics) -> Contents | CheckpointContents:
        from torchferry.jobs.inspect import is_checkpoint, run

        if is_checkpoint(file):
            from torchferry.jobs import inspect_checkpoint  # only this one needs torch

            return inspect_checkpoint.run(file)
        return run(file, with_nodes=graph)

    execution.run(job, as_json, debug)
