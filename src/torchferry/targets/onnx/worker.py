"""The child process that runs files in ONNX Runtime. `runtimes/serving.py` calls its commands."""

from __future__ import annotations

import collections
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchferry.runtimes import serving

_REPLIES = serving.claim_reply_pipe()

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

Arrays = dict[str, np.ndarray]

_CPU_PROVIDER = "CPUExecutionProvider"
#: The execution providers to use before the CPU's. They follow the package's path and the worker's name.
_REQUESTED_PROVIDERS = sys.argv[3:]
#: ONNX Runtime's highest log level. Errors reach us as exceptions, and need not be printed as well.
_LOG_FATAL_ONLY = 4
#: The first of these runs only warms up.
_PROFILED_RUNS = 5


def _session_options(profile_prefix: str = "") -> onnxruntime.SessionOptions:
    # Optimization stays at its default level, as that is how users will run the file.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.intra_op_num_threads = serving.THREADS
    options.enable_profiling = bool(profile_prefix)
    options.profile_file_prefix = profile_prefix
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1" if _REQUESTED_PROVIDERS else "0")
    return options


def _create_session(path: str, profile_prefix: str = "") -> onnxruntime.InferenceSession:
    options = _session_options(profile_prefix)
    providers = [(name, _provider_options(name)) for name in _REQUESTED_PROVIDERS]
    return onnxruntime.InferenceSession(path, options, providers=[*providers, _CPU_PROVIDER])


def _provider_options(provider: str) -> dict[str, int]:
    """With TF32, a GPU's error is a thousand times float32's rounding error."""
    return {"use_tf32": 0} if provider.startswith("CUDA") else {}


def _open(path: str) -> tuple[Callable[[Arrays], Arrays], dict[str, str]]:
    """Returns a function that runs the file, and facts about it."""
    session = _create_session(path)
    session.disable_fallback()
    facts = {}
    for name in _REQUESTED_PROVIDERS:
        if name not in session.get_providers():
            raise RuntimeError(f"{name} is installed, but does not start. It may lack a library, a driver or a device.")
        facts["note"] = _describe_assignment(session, name)
    output_names = [output.name for output in session.get_outputs()]

    def run(feed: Arrays) -> Arrays:
        return dict(zip(output_names, session.run(None, feed)))

    return run, facts


def _open_mapped(path: str) -> tuple[Callable[[Arrays], Arrays], dict[str, str]]:
    """As `_open`, with the weights left on disk. Whether a file loads at all is for the default session to say."""
    from torchferry.targets.onnx import mapped_session  # It imports onnx, which a small file need not wait for.

    if _REQUESTED_PROVIDERS:
        return _open(path)
    try:
        mapped = mapped_session.MappedSession(Path(path), _session_options())
    except Exception:
        return _open(path)
    mapped.session.disable_fallback()
    output_names = [output.name for output in mapped.session.get_outputs()]

    def run(feed: Arrays) -> Arrays:
        with mapped.dropping_pages():
            return dict(zip(output_names, mapped.session.run(None, feed)))

    return run, {"note": mapped_session.NOTE}


def _describe_assignment(session: onnxruntime.InferenceSession, provider: str) -> str:
    partitions = session.get_provider_graph_assignment_info()
    total = sum(len(partition.get_nodes()) for partition in partitions)
    on_cpu = sum(len(partition.get_nodes()) for partition in partitions if partition.ep_name == _CPU_PROVIDER)
    return f"{provider} left {on_cpu} of {total} nodes to the CPU."


def _activations(path: str, feed: Arrays) -> Arrays:
    """Runs a file in which every value has been made an output. Sequences and strings are left out."""
    run, _ = _open(path)
    return {name: result for name, result in run(feed).items() if _is_numeric_array(result)}


def _is_numeric_array(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind != "O"


def _costs(path: str, feed: Arrays) -> dict[str, int]:
    """Returns the microseconds that the profiler measures for each operator, summed over several runs."""
    with tempfile.TemporaryDirectory() as folder:
        session = _create_session(path, profile_prefix=str(Path(folder, "profile")))
        for _ in range(_PROFILED_RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    end_of_warm_up = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    costs = collections.Counter[str]()
    for event in events:
        if event["cat"] == "Node" and event["ts"] > end_of_warm_up:
            costs[event["args"]["op_name"]] += event["dur"]
    # The nodes inside an If or a Loop have events of their own, and would count twice.
    return {op_type: cost for op_type, cost in costs.items() if op_type not in ("If", "Loop")}


serving.serve(_REPLIES, _open, trace=_activations, costs=_costs, open_mapped=_open_mapped)
