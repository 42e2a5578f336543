"""The child process that runs TFLite files in LiteRT. `runtimes/serving.py` calls its commands."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torchferry.runtimes import serving

_REPLIES = serving.claim_reply_pipe()

import numpy as np  # noqa: E402
from ai_edge_litert import schema_py_generated as schema  # noqa: E402
from ai_edge_litert.interpreter import Interpreter  # noqa: E402

Arrays = dict[str, np.ndarray]
#: What the interpreter says about each tensor, by name.
TensorDetails = dict[str, dict[str, Any]]


class _EntryPoint(NamedTuple):
    """The function of a file that is run, with its inputs and outputs."""

    run: Callable[[Arrays], Arrays]
    inputs: TensorDetails
    outputs: TensorDetails


def _entry_point(interpreter: Interpreter) -> _EntryPoint:
    """Returns the default signature, or else the first by name."""
    signatures = interpreter.get_signature_list()
    if not signatures:
        return _entry_point_without_signature(interpreter)
    name = "serving_default" if "serving_default" in signatures else min(signatures)
    runner = interpreter.get_signature_runner(name)
    return _EntryPoint(lambda feed: runner(**feed), runner.get_input_details(), runner.get_output_details())


def _entry_point_without_signature(interpreter: Interpreter) -> _EntryPoint:
    """Files from old converters have no signature, so their inputs and outputs go by the names of the tensors."""
    inputs = {tensor["name"]: tensor for tensor in interpreter.get_input_details()}
    outputs = {tensor["name"]: tensor for tensor in interpreter.get_output_details()}

    def run(feed: Arrays) -> Arrays:
        for name, array in feed.items():
            interpreter.resize_tensor_input(inputs[name]["index"], array.shape)
        interpreter.allocate_tensors()
        for name, array in feed.items():
            interpreter.set_tensor(inputs[name]["index"], array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(tensor["index"]) for name, tensor in outputs.items()}

    return _EntryPoint(run, inputs, outputs)


def _open(path: str) -> tuple[Callable[[Arrays], Arrays], dict[str, Any]]:
    """Returns a function that runs the file, and facts about it."""
    content = Path(path).read_bytes()
    entry_point = _entry_point(Interpreter(model_content=content, num_threads=serving.THREADS or None))
    facts: dict[str, Any] = {"inputs": _ports(entry_point.inputs), "outputs": _ports(entry_point.outputs)}
    model = schema.Model.GetRootAs(content)
    for index in range(model.MetadataLength()):
        entry = model.Metadata(index)
        if entry.Name() == b"torchferry":
            facts["metadata"] = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().decode()
    return entry_point.run, facts


def _ports(tensors: TensorDetails) -> list[dict[str, Any]]:
    return [
        serving.describe_port(name, tensor["shape_signature"].tolist(), np.dtype(tensor["dtype"]).name)
        for name, tensor in tensors.items()
    ]


def _activations(path: str, feed: Arrays) -> Arrays:
    """Runs the file, and returns the first output of each operator in its main graph."""
    content = Path(path).read_bytes()
    interpreter = Interpreter(model_content=content, experimental_preserve_all_tensors=True)
    _entry_point(interpreter).run(feed)
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    activations = {}
    for operator_index in range(graph.OperatorsLength()):
        tensor_index = graph.Operators(operator_index).Outputs(0)
        with contextlib.suppress(ValueError):  # an empty tensor cannot be read
            name = (graph.Tensors(tensor_index).Name() or b"").decode()
            activations[name] = interpreter.get_tensor(tensor_index)
    return activations


serving.serve(_REPLIES, _open, trace=_activations)
