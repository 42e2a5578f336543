"""`torchferry inspect`."""

from typing import Annotated

from typer import Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Contents


def inspect(
    file: o.File,
    graph: Annotated[bool, Option("--graph", help="Print every node.")] = False,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Show a file's inputs, outputs, operators and size, without reading its weights."""

    def job(_: Diagnostics) -> Contents:
        from torchferry.api import inspect

        return inspect.read(file, graph)

    running.run(job, as_json, debug)
