"""`view`: shows a file in Netron, until Ctrl-C."""

from __future__ import annotations

import contextlib
from pathlib import Path

from torchferry.report import viewer
from torchferry.targets import registry


def run(path: Path, port: int, opens_browser: bool) -> None:
    graph_files = registry.of_file(path).graph_files(path)
    with viewer.make_server(graph_files, port) as server, contextlib.suppress(KeyboardInterrupt):
        address = viewer.address(server)
        print(f"Serving at {address} until Ctrl-C.", flush=True)
        if opens_browser:
            viewer.open_browser(address)
        server.serve_forever()
