"""From the user's options to a backend. They are checked before any work is done."""

from __future__ import annotations

import re
from pathlib import Path

from torchferry.core.errors import UsageError, suggest
from torchferry.lower import EngineTarget, OpsetTarget
from torchferry.runtimes import runtime as runtimes
from torchferry.targets.backend import Backend
from torchferry.targets.caffe2.backend import Caffe2
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.targets.onnxruntime.backend import OnnxRuntime
from torchferry.targets.tensorflow.backend import Frozen, Lite, SavedModel
from torchferry.targets.tensorrt import supported_ops as tensorrt
from torchferry.targets.tensorrt.backend import TensorRt

_TENSORFLOW = {"tf": SavedModel, "tf-frozen": Frozen, "tflite": Lite}
_SUFFIXES = {".pb": "tf-frozen", ".tflite": "tflite"}
NAMES = ["onnx", *_TENSORFLOW, "caffe2"]


def choose(
    path: Path,
    to: str | None = None,
    opset: int | None = None,
    wanted: str | None = None,
    channels_last: bool = False,
    device: str | None = None,
    provider: str | None = None,
) -> Backend:
    """`wanted` is what `--for` says."""
    implied = None if wanted is None else wanted if wanted in NAMES else "onnx"
    by_suffix = "onnx" if path.name.lower().endswith(".onnx.pb") else _SUFFIXES.get(path.suffix.lower(), "onnx")
    if (name := to or implied or by_suffix) not in NAMES:
        raise UsageError(f"There is no target '{name}'.", hint=suggest(str(name), NAMES))
    if wanted is not None and opset is not None:
        raise UsageError("Give either --for or --opset.")
    for option, is_given, targets in (
        (f"--for {wanted}", implied, [implied]),
        ("--opset", opset is not None, ["onnx"]),
        ("--provider", provider not in (None, "cpu"), ["onnx"]),
        ("--channels-last", channels_last, list(_TENSORFLOW)),
        ("--device", device not in (None, "cpu"), ["caffe2"]),
    ):
        if is_given and name not in targets:
            raise UsageError(f"{option} is for {' and '.join(map(str, targets))}, and the target is {name}.")
    if device not in (None, "cpu", "cuda"):
        raise UsageError(f"--device is cpu or cuda, not '{device}'.")
    if name != "onnx":
        return Caffe2(device == "cuda") if name == "caffe2" else _TENSORFLOW[name](channels_last)
    target = onnx_backend.at_opset(opset) if wanted is None else named(wanted)
    kind = (
        TensorRt if isinstance(target, EngineTarget) else OnnxRuntime if wanted == "onnxruntime" else onnx_backend.Onnx
    )
    return kind(target, runtimes.onnx_runtime(provider))


def named(text: str) -> OpsetTarget:
    """The target of `--for`."""
    if text in NAMES:
        return choose(Path(), text).target or onnx_backend.at_opset(None)
    if text == "onnxruntime":
        return onnx_backend.at_opset(None)
    if match := re.fullmatch(r"opset:(\d{1,4})", text.strip()):
        return onnx_backend.at_opset(int(match[1]))
    if text.startswith("tensorrt:"):
        return tensorrt.engine(text.removeprefix("tensorrt:"))
    raise UsageError(
        f"--for takes opset:N, onnxruntime, tensorrt:VERSION or one of {', '.join(NAMES[1:])}, not '{text}'."
    )
