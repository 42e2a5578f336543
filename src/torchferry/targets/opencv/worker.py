"""The child process that runs ONNX files in OpenCV's `dnn` module. `runtimes/serving.py` calls its commands."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torchferry.runtimes import serving

_REPLIES = serving.claim_reply_pipe()

import cv2  # noqa: E402
import numpy as np  # noqa: E402
import onnx  # noqa: E402

Arrays = dict[str, np.ndarray]

if serving.THREADS:
    cv2.setNumThreads(serving.THREADS)


def _open(path: str) -> tuple[Callable[[Arrays], Arrays], dict[str, Any]]:
    """Returns a function that runs the file, and facts about it. OpenCV does not tell the types of the outputs."""
    declared = _declared_outputs(path)
    net = cv2.dnn.readNetFromONNX(path)

    def run(feed: Arrays) -> Arrays:
        for name, array in feed.items():
            net.setInput(array, name)
        results = net.forward(list(declared))
        return {name: _as_declared(result, declared[name]) for name, result in zip(declared, results)}

    return run, {"note": f"It ran in OpenCV {cv2.__version__}."}


def _declared_outputs(path: str) -> dict[str, onnx.TypeProto.Tensor]:
    """Returns copies of the types, which do not keep the weights in memory."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    return {output.name: copy.deepcopy(output.type.tensor_type) for output in graph.output}


def _as_declared(result: Any, declared: onnx.TypeProto.Tensor) -> np.ndarray:
    """OpenCV 4 has floats for every type, and at least two axes. A cast that would change a value is not made."""
    array = np.array(result)
    rank = len(declared.shape.dim)
    if declared.HasField("shape") and rank < 2 and array.ndim <= 2:
        if rank == 0 and array.size == 1:
            array = array.reshape(())
        elif rank == 1 and array.size == max(array.shape, default=1):
            array = array.reshape(-1)
    if declared.elem_type:
        cast = array.astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
        if np.array_equal(cast, array, equal_nan=True):
            return cast
    return array


def _activations(path: str, feed: Arrays) -> Arrays:
    """Runs a file in which every value has been made an output."""
    run, _ = _open(path)
    return run(feed)


serving.serve(_REPLIES, _open, trace=_activations)
