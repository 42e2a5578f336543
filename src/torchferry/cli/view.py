"""`torchferry view`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, File


def view(
    file: File,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port on localhost; 0 is any free one.")] = 0,
    browser: Annotated[bool, Option(help="Whether to open a browser.")] = True,
    debug: Debug = False,
) -> None:
    """Show a file in Netron, on localhost only, until Ctrl-C."""
    with execution.errors_shown(debug):
        from torchferry.jobs.view import run

        run(file, port, opens_browser=browser)
