"""The child process that holds LiteRT."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from torchferry.runtimes import serving

_REPLIES = serving.replies()

import numpy as np  # noqa: E402
from ai_edge_litert import schema_py_generated as schema  # noqa: E402
from ai_edge_litert.interpreter import Interpreter  # noqa: E402


def _entry(interpreter: Any) -> Any:
    """How to run it, its inputs and its outputs. Files from old converters have no signature; tensors' names serve."""
    if signatures := interpreter.get_signature_list():
        run = interpreter.get_signature_runner(
            "serving_default" if "serving_default" in signatures else min(signatures)
        )
        inputs, outputs = run.get_input_details(), run.get_output_details()
    else:
        inputs = {tensor["name"]: tensor for tensor in interpreter.get_input_details()}
        outputs = {tensor["name"]: tensor for tensor in interpreter.get_output_details()}

        def run(**feed: np.ndarray) -> Any:
            for name, array in feed.items():
                interpreter.resize_tensor_input(inputs[name]["index"], array.shape)
            interpreter.allocate_tensors()
            for name, array in feed.items():
                interpreter.set_tensor(inputs[name]["index"], array)
            interpreter.invoke()
            return {name: interpreter.get_tensor(tensor["index"]) for name, tensor in outputs.items()}

    return run, inputs, outputs


def _trace(path: str, feed: Any) -> Any:
    interpreter = Interpreter(model_content=Path(path).read_bytes(), experimental_preserve_all_tensors=True)
    _entry(interpreter)[0](**feed)
    graph, found = schema.Model.GetRootAs(Path(path).read_bytes()).Subgraphs(0), {}
    for index in (graph.Operators(number).Outputs(0) for number in range(graph.OperatorsLength())):
        with contextlib.suppress(ValueError):  # an empty tensor
            found[(graph.Tensors(index).Name() or b"").decode()] = interpreter.get_tensor(index)
    return found


def _open(path: str) -> Any:
    content = Path(path).read_bytes()
    (run, inputs, outputs), model = (
        _entry(Interpreter(model_content=content, num_threads=serving.THREADS or None)),
        schema.Model.GetRootAs(content),
    )
    facts: dict[str, Any] = {
        end: [
            serving.port(name, each["shape_signature"].tolist(), np.dtype(each["dtype"]).name)
            for name, each in ports.items()
        ]
        for end, ports in (("inputs", inputs), ("outputs", outputs))
    }
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == b"torchferry":
            facts["metadata"] = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().decode()
    return lambda feed: run(**feed), facts


serving.serve(_REPLIES, _open, trace=_trace)
