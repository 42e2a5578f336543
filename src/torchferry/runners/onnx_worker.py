"""The child process that holds ONNX Runtime."""

from __future__ import annotations

from typing import Any

from torchferry.runners import serving

_REPLIES = serving.replies()

import onnxruntime  # noqa: E402


def _open(path: str) -> Any:
    # Optimisation stays at its default level, as that is how users will run the file.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed))), {}


serving.serve(_REPLIES, _open)
