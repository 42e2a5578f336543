"""Serves Netron's page for one file, on localhost.

Netron's own server is not used: its page asks two outside hosts for analytics, and locks itself after 180 days. Here
the page gets the version of a development build, which does not lock itself, and the browser is told to let it reach
no other host.
"""

from __future__ import annotations

import functools
import html
import http.server
import importlib.util
import os
import re
import sys
import threading
import urllib.parse
import webbrowser
from pathlib import Path
from typing import Any

from torchferry.core.errors import UsageError

#: These are sent with every response. The cookie keeps Netron from asking for consent.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self' data: blob: 'unsafe-inline'",
    "Set-Cookie": "consent=1; SameSite=Strict",
    "Cache-Control": "no-store",
}


class _Handler(http.server.SimpleHTTPRequestHandler):
    """Answers one request: with our start page, with one of the model's files, or from Netron's folder."""

    def __init__(self, *args: Any, page: bytes, files: dict[str, Path], **options: Any) -> None:
        # The base class handles the request within its constructor, so these are set first.
        self.page = page
        self.files = files
        super().__init__(*args, **options)

    def parse_request(self) -> bool:
        """Refuses requests for any host but localhost.

        A page elsewhere could otherwise point a name of its own at this port (DNS rebinding), and read the model.
        """
        if not super().parse_request():
            return False
        if re.fullmatch(r"(localhost|127\.0\.0\.1)(:\d+)?", self.headers.get("Host", "")):
            return True
        self.send_error(403)
        return False

    def do_GET(self) -> None:
        if urllib.parse.urlsplit(self.path).path not in ("/", "/index.html"):
            super().do_GET()
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(self.page)

    def translate_path(self, path: str) -> str:
        name = urllib.parse.unquote(urllib.parse.urlsplit(path).path)
        if name in self.files:
            return str(self.files[name])
        return super().translate_path(path)

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, *_: Any) -> None:
        """Keeps the requests out of the user's terminal."""


def make_server(graph_files: list[Path], port: int) -> http.server.ThreadingHTTPServer:
    """Returns a server for Netron and the model's own files. It serves nothing else from their folder.

    Netron opens the last of `graph_files`.
    """
    netron_folder = _find_netron()
    page = _start_page(netron_folder, graph_files[-1].name)
    handler = functools.partial(_Handler, page=page, files=_files_by_url(graph_files), directory=netron_folder)
    try:
        return http.server.ThreadingHTTPServer(("127.0.0.1", port), handler)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror or error}.") from error


def _find_netron() -> Path:
    spec = importlib.util.find_spec("netron")
    if spec is None or spec.origin is None:
        raise UsageError("`view` needs the package netron.", hint="Install it: pip install netron")
    return Path(spec.origin).parent


def _files_by_url(graph_files: list[Path]) -> dict[str, Path]:
    """Adds the files that may hold the weights: ONNX's external data, and the variables of a SavedModel."""
    main_file = graph_files[-1]
    folder = main_file.parent
    files = [*graph_files, folder / f"{main_file.name}.data", *(folder / "variables").glob("*")]
    return {f"/data/{file.relative_to(folder).as_posix()}": file.absolute() for file in files}


def _start_page(netron_folder: Path, file_name: str) -> bytes:
    """Returns Netron's index.html without its version and date, and with the tags that make it open the file."""
    settings = {
        "type": "Python",
        "version": "0.0.0",
        "file": f"/data/{urllib.parse.quote(file_name)}",
        "identifier": file_name,
        "name": file_name,
    }
    tags = "".join(f'<meta name="{name}" content="{html.escape(value)}">' for name, value in settings.items())
    page = (netron_folder / "index.html").read_text(encoding="utf-8")
    page = re.sub(r'<meta name="(version|date)"[^>]*>', "", page)
    return page.replace("</head>", f"{tags}</head>", 1).encode()


def address(running: http.server.HTTPServer) -> str:
    return f"http://127.0.0.1:{running.server_port}/"


def open_browser(url: str) -> None:
    """Does nothing without a display, where Python would start a text browser that blocks and draws no graph."""
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
