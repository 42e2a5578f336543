"""The child process that holds TensorFlow."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from torchferry.runtimes import serving

_REPLIES = serving.replies()

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

from torchferry.targets.tensorflow.graph_def import METADATA, write  # noqa: E402


def _port(name: str, tensor: Any) -> dict[str, Any]:
    return serving.port(name, tensor.shape.as_list() if tensor.shape.rank else (), tensor.dtype.name)


def _metadata(graph: Any) -> str | None:
    stored = [op.get_attr("value").string_val[0] for op in graph.get_operations() if op.name == METADATA]
    return stored[0].decode() if stored else None


def _saved_model(folder: Path) -> Any:
    model = tf.saved_model.load(str(folder))
    if "serving_default" not in model.signatures:
        raise ValueError("The SavedModel has no signature 'serving_default'.")
    signature = model.signatures["serving_default"]
    inputs, outputs = signature.structured_input_signature[1], signature.structured_outputs

    def run(feed: dict[str, np.ndarray]) -> Any:
        results = model.signatures["serving_default"](**{name: tf.constant(array) for name, array in feed.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}

    return run, inputs, outputs, _metadata(getattr(model, "graph", signature.graph))


def _frozen(path: Path) -> Any:
    """The outputs of a graph from another tool are the results that nothing reads."""
    definition = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
    session, metadata = tf.compat.v1.Session(graph=graph), _metadata(graph)
    nodes = {op.name: op for op in graph.get_operations() if op.outputs and op.type != "Const"}
    inputs = {name: op.outputs[0] for name, op in nodes.items() if op.type == "Placeholder"}
    names = [name for name, op in nodes.items() if name not in inputs and not any(x.consumers() for x in op.outputs)]
    names = [port["name"] for port in json.loads(metadata)["outputs"]] if metadata else names
    outputs = {name: nodes[name].outputs[0] for name in names}
    return lambda feed: session.run(outputs, {inputs[name]: x for name, x in feed.items()}), inputs, outputs, metadata


def _home(name: str) -> Path:
    return Path(name).parent if Path(name).name == "saved_model.pb" else Path(name)


def _open(name: str) -> Any:
    path = _home(name)
    run, inputs, outputs, metadata = _saved_model(path) if path.is_dir() else _frozen(path)
    ends = {"inputs": inputs, "outputs": outputs}
    return run, {"metadata": metadata} | {end: [_port(*each) for each in ports.items()] for end, ports in ends.items()}


def _trace(name: str, feed: Any) -> Any:
    """What lies on one side of a branch, or inside a loop, cannot be fetched."""
    path = _home(name)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tensors = {key: f"{key}:0" for key in feed}
        if path.is_dir():
            signature = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
            tensors = {key: info.name for key, info in signature.inputs.items()}
        else:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        fed, inner, wanted = set(tensors.values()), set[Any](), dict[str, Any]()
        for op in graph.get_operations():
            if op.type in ("Switch", "Enter") or (
                op.type not in ("Merge", "Exit") and inner & {x.op for x in op.inputs}
            ):
                inner.add(op)
            if fed & {x.name for x in op.inputs}:
                fed.update(x.name for x in op.outputs)
                is_sure = op not in inner and not (op.type == "Merge" and any(x.op.type == "Enter" for x in op.inputs))
                inner |= set() if is_sure else {op}
                wanted |= {op.name: op.outputs[0]} if is_sure and op.outputs and op.outputs[0].dtype.is_numeric else {}
        return session.run(wanted, {tensors[key]: array for key, array in feed.items()})


serving.serve(_REPLIES, _open, write=write, trace=_trace)
