"""`torchferry view`."""

import contextlib
from typing import Annotated

from typer import Option

from torchferry.commands import options as o
from torchferry.commands import running


def view(
    file: o.File,
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port on localhost; by default a free one.")
    ] = 0,
    browser: Annotated[bool, Option(help="Whether to open a browser.")] = True,
    debug: o.Debug = False,
) -> None:
    """Show a file in Netron, on localhost only, until Ctrl-C."""
    with running.errors_shown(debug):
        from torchferry.report import viewer

        server = viewer.server(file, port)
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving at {viewer.address(server)} until Ctrl-C.", flush=True)
        if browser:
            viewer.open_browser(viewer.address(server))
        server.serve_forever()
