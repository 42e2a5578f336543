"""The child process that holds ONNX Runtime."""

from __future__ import annotations

import sys
from typing import Any

from torchferry.runners import serving

_REPLIES = serving.replies()

import onnxruntime  # noqa: E402

_CPU, _WANTED = "CPUExecutionProvider", sys.argv[3:]


def _open(path: str) -> Any:
    # Optimisation stays at its default level, as that is how users will run the file.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(bool(_WANTED))))
    # With TF32, a GPU is a thousand times further from the truth than float32's rounding.
    wanted = [(name, {"use_tf32": 0} if name.startswith("CUDA") else {}) for name in _WANTED]
    session, facts = onnxruntime.InferenceSession(path, options, providers=[*wanted, _CPU]), {}
    session.disable_fallback()
    for name in _WANTED:
        if name not in session.get_providers():
            raise RuntimeError(f"{name} is installed, but does not start. It may lack a library, a driver or a device.")
        counts = [(part.ep_name, len(part.get_nodes())) for part in session.get_provider_graph_assignment_info()]
        left = sum(count for provider, count in counts if provider == _CPU)
        facts["note"] = f"{name} left {left} of {sum(count for _, count in counts)} nodes to the CPU."
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed))), facts


def _trace(path: str, feed: Any) -> Any:
    """Of a file whose every tensor has been made an output."""
    return {name: x for name, x in _open(path)[0](feed).items() if getattr(x, "dtype", object) != object}  # noqa: E721


serving.serve(_REPLIES, _open, trace=_trace)
