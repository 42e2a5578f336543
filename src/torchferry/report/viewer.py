"""Serves Netron's page for one file, on localhost.

Netron's own server is not used: its page asks two outside hosts for analytics, and locks itself after 180 days. Here
the page is told that it is no release and has its cookie, and the browser is told to let it reach no other host.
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

_HEADERS = {
    "Content-Security-Policy": "default-src 'self' data: blob: 'unsafe-inline'",
    "Set-Cookie": "consent=1; SameSite=Strict",
    "Cache-Control": "no-store",
}


class _Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, *args: Any, page: bytes, files: dict[str, Path], **options: Any) -> None:
        self.page, self.files = page, files
        super().__init__(*args, **options)

    def parse_request(self) -> bool:
        """A page elsewhere could otherwise point a name of its own at this port, and read the model."""
        if not super().parse_request():
            return False
        if re.fullmatch(r"(localhost|127\.0\.0\.1)(:\d+)?", self.headers.get("Host", "")):
            return True
        self.send_error(403)
        return False

    def do_GET(self) -> None:
        if urllib.parse.urlsplit(self.path).path not in ("/", "/index.html"):
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(self.page)

    def translate_path(self, path: str) -> str:
        name = urllib.parse.unquote(urllib.parse.urlsplit(path).path)
        return str(self.files.get(name) or super().translate_path(path))

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def server(graph_files: list[Path], port: int) -> http.server.ThreadingHTTPServer:
    """It serves Netron and the model's own files, and nothing else of their folder."""
    main = (parts := list(graph_files))[-1]
    if (netron := importlib.util.find_spec("netron")) is None or netron.origin is None:
        raise UsageError("`view` needs the package netron.", hint="Install it: pip install netron")
    parts += [main.with_name(f"{main.name}.data"), *(main.parent / "variables").glob("*")]
    files = {f"/data/{file.relative_to(main.parent).as_posix()}": file.absolute() for file in parts}
    facts = {
        "type": "Python",
        "version": "0.0.0",
        "file": f"/data/{urllib.parse.quote(main.name)}",
        "identifier": main.name,
        "name": main.name,
    }
    tags = "".join(f'<meta name="{name}" content="{html.escape(value)}">' for name, value in facts.items())
    folder = Path(netron.origin).parent
    page = re.sub(r'<meta name="(version|date)"[^>]*>', "", (folder / "index.html").read_text(encoding="utf-8"))
    handler = functools.partial(
        _Handler, page=page.replace("</head>", f"{tags}</head>", 1).encode(), files=files, directory=folder
    )
    try:
        return http.server.ThreadingHTTPServer(("127.0.0.1", port), handler)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror or error}.") from error


def address(running: http.server.HTTPServer) -> str:
    return f"http://127.0.0.1:{running.server_port}/"


def open_browser(url: str) -> None:
    """With no display, Python would start a text browser, which blocks and cannot draw the graph."""
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
