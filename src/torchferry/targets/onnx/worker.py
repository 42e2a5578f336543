"""The child process that holds ONNX Runtime."""

from __future__ import annotations

import collections
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from torchferry.runtimes import serving

_REPLIES = serving.replies()

import onnxruntime  # noqa: E402

_CPU, _WANTED = "CPUExecutionProvider", sys.argv[3:]


def _session(path: str, profile: str = "") -> Any:
    # Optimisation stays at its default level, as that is how users will run the file.
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, serving.THREADS
    options.enable_profiling, options.profile_file_prefix = bool(profile), profile
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(bool(_WANTED))))
    # With TF32, a GPU is a thousand times further from the truth than float32's rounding.
    wanted = [(name, {"use_tf32": 0} if name.startswith("CUDA") else {}) for name in _WANTED]
    return onnxruntime.InferenceSession(path, options, providers=[*wanted, _CPU])


def _open(path: str) -> Any:
    session, facts = _session(path), {}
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


def _costs(path: str, feed: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        session, costs = _session(path, str(Path(folder, "profile"))), collections.Counter[str]()
        for _ in range(5):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    for event in (event for event in events if event["cat"] == "Node" and event["ts"] > warm):
        costs[event["args"]["op_name"]] += event["dur"]
    return {name: cost for name, cost in costs.items() if name not in ("If", "Loop")}


serving.serve(_REPLIES, _open, trace=_trace, costs=_costs)
