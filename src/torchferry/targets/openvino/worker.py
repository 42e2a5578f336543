"""The child process that writes IR files and runs them in OpenVINO. `runtimes/serving.py` calls its commands."""

from __future__ import annotations

import collections
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchferry.runtimes import serving

_REPLIES = serving.claim_reply_pipe()

import numpy as np  # noqa: E402

from torchferry.core.interface import METADATA_KEY  # noqa: E402
from torchferry.targets.openvino.library import openvino  # noqa: E402
from torchferry.targets.openvino.reader import SOURCE_KEY  # noqa: E402

Arrays = dict[str, np.ndarray]

_CORE = openvino.Core()
#: Left to itself, OpenVINO computes in bfloat16 or float16 on a CPU that has those.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": serving.THREADS}
#: The first of these runs only warms up.
_PROFILED_RUNS = 3


def _write(source: str, path: str, metadata: str, source_lines: dict[str, str]) -> None:
    """Turns the ONNX file `source` into IR. The library insists on the suffix .xml, which `path` need not have."""
    model = _CORE.read_model(source)
    model.set_rt_info(metadata, METADATA_KEY)
    names = [layer.get_friendly_name() for layer in model.get_ordered_ops()]
    model.set_rt_info(json.dumps({name: source_lines[name] for name in names if name in source_lines}), SOURCE_KEY)
    destination = Path(path)
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        openvino.save_model(model, Path(folder, "model.xml"), compress_to_fp16=False)
        os.replace(Path(folder, "model.bin"), destination.with_suffix(".bin"))
        os.replace(Path(folder, "model.xml"), destination)


def _name_of(port: Any) -> str:
    """A tensor may have several names, or in a file from another tool none."""
    return min(port.get_names(), default=port.get_node().get_friendly_name())


def _names_of(port: Any) -> set[str]:
    return {*port.get_names(), _name_of(port)}


def _infer(request: Any, feed: Arrays) -> Arrays:
    """Returns each output under all of its names."""
    inputs = {}
    for index, port in enumerate(request.model_inputs):
        for name in _names_of(port).intersection(feed):
            inputs[index] = feed[name]
    results = request.infer(inputs, share_inputs=True)
    return {name: results[index] for index, port in enumerate(request.model_outputs) for name in _names_of(port)}


def _open(path: str) -> tuple[Callable[[Arrays], Arrays], dict[str, Any]]:
    """Returns a function that runs the file, and facts about it."""
    model = _CORE.read_model(path)
    request = _CORE.compile_model(model, "CPU", _SETTINGS).create_infer_request()
    facts: dict[str, Any] = {"inputs": _ports(model.inputs), "outputs": _ports(model.outputs)}
    if model.has_rt_info(METADATA_KEY):
        facts["metadata"] = model.get_rt_info(METADATA_KEY).astype(str)
    return lambda feed: _infer(request, feed), facts


def _ports(ports: Any) -> list[dict[str, Any]]:
    described = []
    for port in ports:
        shape = port.get_partial_shape()
        sizes = []
        if shape.rank.is_static:
            sizes = [size.get_length() if size.is_static else None for size in shape]
        described.append(serving.describe_port(_name_of(port), sizes, port.get_element_type().to_dtype().name))
    return described


def _activations(path: str, feed: Arrays) -> Arrays:
    """Runs the file with every named tensor of its main graph as an output."""
    model = _CORE.read_model(path)
    layers = [
        node for node in model.get_ordered_ops() if node.get_type_name() not in ("Constant", "Parameter", "Result")
    ]
    tensors = [tensor for node in layers for tensor in node.outputs() if tensor.get_names()]
    names = [name for tensor in tensors for name in sorted(tensor.get_names())]
    model.add_outputs(tensors)
    results = _infer(_CORE.compile_model(model, "CPU", _SETTINGS).create_infer_request(), feed)
    return {name: results[name] for name in names if name in results}


def _costs(path: str, feed: Arrays) -> dict[str, float]:
    """Returns the seconds that the profiler measures for each type of layer."""
    request = _CORE.compile_model(path, "CPU", {**_SETTINGS, "PERF_COUNT": True}).create_infer_request()
    for _ in range(_PROFILED_RUNS):
        _infer(request, feed)
    costs: dict[str, float] = collections.defaultdict(float)
    for layer in request.profiling_info:
        costs[layer.node_type] += layer.real_time.total_seconds()
    return costs


serving.serve(_REPLIES, _open, trace=_activations, costs=_costs, write=_write)
