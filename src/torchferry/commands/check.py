"""`torchferry check`."""

from pathlib import Path
from typing import Annotated

import typer

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.result import Journal, Review


def check(
    file: o.File,
    wanted: Annotated[
        str | None, typer.Option("--for", metavar="opset:N", help="List the nodes that this target cannot take.")
    ] = None,
    plugins: o.Plugins = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Check that a file is valid and loads, and whether a target can take it."""

    def job(journal: Journal) -> Review:
        from torchferry.api import checking
        from torchferry.targets import onnx

        return checking.check(Path(file), None if wanted is None else onnx.named(wanted), plugins or [], journal)

    running.run(job, as_json, debug)
