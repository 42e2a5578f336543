"""Finds the line of the user's source that a node comes from."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

import onnx_ir as ir

#: A frame of a stack trace: `File "net.py", line 12` from torch.export, or `net.py(12)` from TorchScript.
_FRAME = re.compile(r'([^\s"]+\.py)(?:", line |\()(\d+)')
#: What we write into a node's doc string: `net.py:12 in Net.forward`.
_OWN_ORIGIN = re.compile(r"\S+:\d+ in ")


def source_line(node: ir.Node) -> str | None:
    """It comes from our tracer, from a file of ours, or from the stack trace that torch's exporter left."""
    origin = node.meta.get("origin")
    if origin:
        return str(origin)
    stack = node.metadata_props.get("pkg.torch.onnx.stack_trace") or node.doc_string or ""
    frames = [(file, line) for file, line in _FRAME.findall(stack) if "/torch/" not in file]
    if frames:
        is_innermost_last = 'File "' in stack
        file, line = frames[-1] if is_innermost_last else frames[0]
        # A Windows path splits at both kinds of slash.
        return f"{PureWindowsPath(file).name}:{line}"
    return stack if _OWN_ORIGIN.match(stack) else None
