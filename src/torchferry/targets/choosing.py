"""From the user's options to a backend. They are checked before any work is done."""

from __future__ import annotations

import re
from pathlib import Path

from torchferry.core.errors import UsageError, suggest
from torchferry.lower import Target
from torchferry.targets import onnx
from torchferry.targets.backend import Backend
from torchferry.targets.tensorflow.backends import Frozen, Lite, SavedModel

_TENSORFLOW = {"tf": SavedModel, "tf-frozen": Frozen, "tflite": Lite}
_SUFFIXES = {".pb": "tf-frozen", ".tflite": "tflite"}
NAMES = ["onnx", *_TENSORFLOW]


def choose(
    path: Path, to: str | None = None, opset: int | None = None, wanted: str | None = None, channels_last: bool = False
) -> Backend:
    """`wanted` is what `--for` says."""
    if wanted is not None and opset is not None:
        raise UsageError("Give either --for or --opset.")
    if wanted is not None and to not in (None, wanted if wanted in NAMES else "onnx"):
        raise UsageError(f"--for {wanted} does not go with --to {to}.")
    by_suffix = "onnx" if path.name.lower().endswith(".onnx.pb") else _SUFFIXES.get(path.suffix.lower(), "onnx")
    name = to or (by_suffix if wanted is None else wanted if wanted in NAMES else "onnx")
    if name not in NAMES:
        raise UsageError(f"There is no target '{name}'.", hint=suggest(str(name), NAMES))
    if channels_last and name not in _TENSORFLOW:
        raise UsageError("--channels-last is for TensorFlow and TFLite.")
    if name == "onnx":
        return onnx.Onnx(onnx.at_opset(opset) if wanted in (None, name) else named(str(wanted)))
    if opset is not None:
        raise UsageError(f"An opset is for ONNX, and the target is {name}.", hint="Leave it out, or pass --to onnx.")
    return _TENSORFLOW[name](channels_last)


def named(text: str) -> Target:
    """The target of `--for`."""
    if text in _TENSORFLOW:
        return _TENSORFLOW[text].target
    if not (match := re.fullmatch(r"opset:(\d{1,4})", text.strip())):
        raise UsageError(f"--for takes opset:N or one of {', '.join(NAMES[1:])}, not '{text}'.")
    return onnx.at_opset(int(match[1]))
