"""The child process that holds Caffe2. Keep it valid Python 3.8."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchferry.runtimes import serving
from torchferry.targets.caffe2.net_files import ON_CPU, nets_of

_REPLIES = serving.replies()

import numpy as np  # noqa: E402
from caffe2.proto import caffe2_pb2  # noqa: E402
from caffe2.python import workspace  # noqa: E402


def _open(path: str) -> Any:
    """Nets from another tool say nothing of shapes and types, and often fill their input with a placeholder."""
    init, predict = (caffe2_pb2.NetDef.FromString(file.read_bytes()) for file in nets_of(Path(path)))
    parts = [init, predict, *init.op, *predict.op]
    is_for_cuda = any(part.device_option.device_type for part in parts)
    for part in parts:
        part.ClearField("device_option")
    workspace.ResetWorkspace()
    workspace.C.run_net_once(init.SerializeToString())
    inputs = [name for name in predict.external_input if not workspace.HasBlob(name)] or predict.external_input[:1]
    outputs, net = list(predict.external_output or predict.op[-1].output[:1]), predict.SerializeToString()

    def run(feed: dict[str, np.ndarray]) -> Any:
        for name, array in feed.items():
            workspace.FeedBlob(name, array)
        if not workspace.C.run_net_once(net):
            raise RuntimeError("The net failed.")
        return {name: np.asarray(workspace.FetchBlob(name)) for name in outputs}

    return run, {
        "inputs": [serving.port(name, None, "float32") for name in inputs],
        "outputs": [serving.port(name, None, "float32") for name in outputs],
        "metadata": next((each.s.decode() for each in predict.arg if each.name == "torchferry"), None),
        "caveat": ON_CPU if is_for_cuda else None,
    }


def _trace(path: str, feed: Any) -> Any:
    _open(path)[0](feed)
    predict = caffe2_pb2.NetDef.FromString(nets_of(Path(path))[1].read_bytes())
    blobs = {op.output[0]: np.asarray(workspace.FetchBlob(op.output[0])) for op in predict.op if op.output}
    return {name: array for name, array in blobs.items() if array.dtype.kind in "biuf"}


serving.serve(_REPLIES, _open, trace=_trace)
