"""The child process that writes and runs files in TensorFlow. `runtimes/serving.py` calls its commands."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torchferry.runtimes import serving

_REPLIES = serving.claim_reply_pipe()

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

from torchferry.targets.tensorflow import graph_def  # noqa: E402

Arrays = dict[str, np.ndarray]

_SIGNATURE = "serving_default"


class _LoadedModel(NamedTuple):
    """A SavedModel or a frozen graph that is ready to run."""

    run: Callable[[Arrays], Arrays]
    #: Tensors or their specs, by name.
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    metadata: str | None


def _open(name: str) -> tuple[Callable[[Arrays], Arrays], dict[str, Any]]:
    """Returns a function that runs the file, and facts about it."""
    path = _model_path(name)
    model = _load_saved_model(path) if path.is_dir() else _load_frozen_graph(path)
    return model.run, {"metadata": model.metadata, "inputs": _ports(model.inputs), "outputs": _ports(model.outputs)}


def _model_path(name: str) -> Path:
    """A SavedModel may be named by its folder or by the saved_model.pb in it."""
    path = Path(name)
    return path.parent if path.name == "saved_model.pb" else path


def _ports(tensors: dict[str, Any]) -> list[dict[str, Any]]:
    ports = []
    for name, tensor in tensors.items():
        shape = tensor.shape.as_list() if tensor.shape.rank else ()
        ports.append(serving.describe_port(name, shape, tensor.dtype.name))
    return ports


def _metadata(graph: tf.Graph) -> str | None:
    for op in graph.get_operations():
        if op.name == graph_def.METADATA_NODE:
            return op.get_attr("value").string_val[0].decode()
    return None


def _load_saved_model(folder: Path) -> _LoadedModel:
    model = tf.saved_model.load(str(folder))
    if _SIGNATURE not in model.signatures:
        raise ValueError(f"The SavedModel has no signature '{_SIGNATURE}'.")
    signature = model.signatures[_SIGNATURE]

    def run(feed: Arrays) -> Arrays:
        # Going through `model` keeps it alive, and with it its variables.
        results = model.signatures[_SIGNATURE](**{name: tf.constant(array) for name, array in feed.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}

    _, keyword_inputs = signature.structured_input_signature
    metadata = _metadata(getattr(model, "graph", signature.graph))
    return _LoadedModel(run, keyword_inputs, signature.structured_outputs, metadata)


def _import_frozen_graph(path: Path) -> None:
    """Adds the file's nodes to the default graph, under their own names."""
    tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")


def _load_frozen_graph(path: Path) -> _LoadedModel:
    """Our metadata names the outputs. In a graph from another tool, they are the results that nothing reads."""
    with tf.Graph().as_default() as graph:
        _import_frozen_graph(path)
    session = tf.compat.v1.Session(graph=graph)
    metadata = _metadata(graph)
    ops = {op.name: op for op in graph.get_operations() if op.outputs and op.type != "Const"}
    inputs = {name: op.outputs[0] for name, op in ops.items() if op.type == "Placeholder"}
    if metadata:
        output_names = [port["name"] for port in json.loads(metadata)["outputs"]]
    else:
        output_names = [name for name, op in ops.items() if name not in inputs and not _is_consumed(op)]
    outputs = {name: ops[name].outputs[0] for name in output_names}

    def run(feed: Arrays) -> Arrays:
        return session.run(outputs, {inputs[name]: array for name, array in feed.items()})

    return _LoadedModel(run, inputs, outputs, metadata)


def _is_consumed(op: tf.Operation) -> bool:
    return any(output.consumers() for output in op.outputs)


def _activations(name: str, feed: Arrays) -> Arrays:
    """Runs the file, and returns the first output of each node that can be fetched."""
    path = _model_path(name)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        if path.is_dir():
            signature = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def[_SIGNATURE]
            tensor_names = {key: info.name for key, info in signature.inputs.items()}
        else:
            _import_frozen_graph(path)
            tensor_names = {key: f"{key}:0" for key in feed}
        fetches = _fetchable_tensors(graph, set(tensor_names.values()))
        return session.run(fetches, {tensor_names[key]: array for key, array in feed.items()})


def _fetchable_tensors(graph: tf.Graph, input_names: set[str]) -> dict[str, tf.Tensor]:
    """Returns, by node, the numeric tensors that depend on the inputs and lie outside every branch and loop.

    In the control flow of 1.x, a branch lies between Switch and Merge, and a loop between Enter and Exit.
    """
    depends_on_inputs = set(input_names)
    in_control_flow: set[tf.Operation] = set()
    fetchable = {}
    for op in graph.get_operations():
        continues_inside = op.type not in ("Merge", "Exit") and any(x.op in in_control_flow for x in op.inputs)
        if op.type in ("Switch", "Enter") or continues_inside:
            in_control_flow.add(op)
        if not any(x.name in depends_on_inputs for x in op.inputs):
            continue
        depends_on_inputs.update(x.name for x in op.outputs)
        is_loop_header = op.type == "Merge" and any(x.op.type == "Enter" for x in op.inputs)
        if is_loop_header:
            in_control_flow.add(op)
        if op not in in_control_flow and op.outputs and op.outputs[0].dtype.is_numeric:
            fetchable[op.name] = op.outputs[0]
    return fetchable


serving.serve(_REPLIES, _open, write=graph_def.write, trace=_activations)
