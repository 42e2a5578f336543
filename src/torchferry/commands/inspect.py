"""`torchferry inspect`."""

from typing import Annotated

from typer import Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.outcomes import Contents
from torchferry.core.result import Journal


def inspect(
    file: o.File,
    graph: Annotated[bool, Option("--graph", help="Print every node.")] = False,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Show a file's inputs, outputs, operators and size, without reading its weights."""

    def job(_: Journal) -> Contents:
        from torchferry.contents import reading

        return reading.read(file, graph)

    running.run(job, as_json, debug)
