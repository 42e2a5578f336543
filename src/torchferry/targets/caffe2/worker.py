"""The child process that runs nets in Caffe2. `runtimes/serving.py` calls its commands.

Caffe2 comes only with old releases of PyTorch, so this file must stay valid Python 3.8.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable  # noqa: UP035

from torchferry.runtimes import serving
from torchferry.targets.caffe2.net_files import ON_CPU, nets_of

_REPLIES = serving.claim_reply_pipe()

import numpy as np  # noqa: E402
from caffe2.proto import caffe2_pb2  # noqa: E402
from caffe2.python import workspace  # noqa: E402


def _read_net(file: Path) -> caffe2_pb2.NetDef:
    return caffe2_pb2.NetDef.FromString(file.read_bytes())


def _open(path: str) -> tuple[Callable[..., dict[str, np.ndarray]], dict[str, Any]]:
    """Returns a function that runs the nets on the CPU, and facts about them."""
    init_file, predict_file = nets_of(Path(path))
    init = _read_net(init_file)
    predict = _read_net(predict_file)
    was_for_cuda = _clear_devices(init, predict)
    workspace.ResetWorkspace()
    workspace.C.run_net_once(init.SerializeToString())

    # Nets from another tool often fill their input with a placeholder too, and may not list their outputs.
    inputs = [name for name in predict.external_input if not workspace.HasBlob(name)] or predict.external_input[:1]
    outputs = list(predict.external_output or predict.op[-1].output[:1])
    serialized_predict = predict.SerializeToString()

    def run(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, array in feed.items():
            workspace.FeedBlob(name, array)
        if not workspace.C.run_net_once(serialized_predict):
            raise RuntimeError("The net failed.")
        return {name: np.asarray(workspace.FetchBlob(name)) for name in outputs}

    # A net states no shapes or types. Only our metadata has them.
    facts = {
        "inputs": [serving.describe_port(name, None, "float32") for name in inputs],
        "outputs": [serving.describe_port(name, None, "float32") for name in outputs],
        "metadata": next((argument.s.decode() for argument in predict.arg if argument.name == "torchferry"), None),
        "caveat": ON_CPU if was_for_cuda else None,
    }
    return run, facts


def _clear_devices(init: caffe2_pb2.NetDef, predict: caffe2_pb2.NetDef) -> bool:
    """Moves both nets to the CPU, and returns whether any part of them was for another device."""
    parts = [init, predict, *init.op, *predict.op]
    had_device = any(part.device_option.device_type for part in parts)
    for part in parts:
        part.ClearField("device_option")
    return had_device


def _activations(path: str, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs the nets, and returns the first output of each operator, where that is numeric."""
    run, _ = _open(path)
    run(feed)
    _, predict_file = nets_of(Path(path))
    names = [operator.output[0] for operator in _read_net(predict_file).op if operator.output]
    blobs = {name: np.asarray(workspace.FetchBlob(name)) for name in names}
    return {name: array for name, array in blobs.items() if array.dtype.kind in "biuf"}


serving.serve(_REPLIES, _open, trace=_activations)
