"""The child process that holds LiteRT."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchferry.runners import serving

_REPLIES = serving.replies()

import numpy as np  # noqa: E402
from ai_edge_litert import schema_py_generated as schema  # noqa: E402
from ai_edge_litert.interpreter import Interpreter  # noqa: E402


def _open(path: str) -> Any:
    """Files from old converters have no signature; their tensors' own names serve."""
    content = Path(path).read_bytes()
    interpreter, model = Interpreter(model_content=content), schema.Model.GetRootAs(content)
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


serving.serve(_REPLIES, _open)
