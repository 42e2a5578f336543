"""Where in the user's source a node comes from."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

import onnx_ir as ir


def source_line(node: ir.Node) -> str | None:
    """From our recorder, from a file of ours, or from the stack trace that a stock exporter left."""
    if origin := node.meta.get("origin"):
        return str(origin)
    trace = node.metadata_props.get("pkg.torch.onnx.stack_trace") or node.doc_string or ""
    frames = [
        (file, line) for file, line in re.findall(r'([^\s"]+\.py)(?:", line |\()(\d+)', trace) if "/torch/" not in file
    ]
    if frames:
        file, line = frames[-1 if 'File "' in trace else 0]
        return f"{PureWindowsPath(file).name}:{line}"
    return trace if re.match(r"\S+:\d+ in ", trace) else None
