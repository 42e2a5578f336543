"""Opens a file of any target in its runtime."""

from __future__ import annotations

import re
from pathlib import Path

from torchferry.core.errors import UsageError
from torchferry.core.interface import Interface, read_interface
from torchferry.core.staging import head_of
from torchferry.graph import files
from torchferry.runtimes import runtime as runtimes
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets.caffe2 import net_files

#: How each format starts. A GraphDef has a node, with its name; a NetDef has a name or an operator; ONNX has a number.
_STARTS = {"tflite": rb"....TFL3", "tf-frozen": rb"\n[\x80-\xff]*[\x00-\x7f]\n", "caffe2": rb"[\n\x12]"}


def target_of(path: Path) -> str:
    """By its content, as three formats share the suffix .pb."""
    if path.is_dir() and not (path / "saved_model.pb").is_file():
        raise UsageError(f"{path} is a folder, and holds no saved_model.pb.")
    if path.is_dir() or (path.name == "saved_model.pb" and path.exists()):
        return "tf"
    if not path.exists() and net_files.nets_of(path)[1].exists():
        return "caffe2"
    start = head_of(path, 8)
    by_suffix = {".onnx": "onnx", ".tflite": "tflite"}.get(path.suffix.lower())
    found = next(
        (name for name, pattern in _STARTS.items() if re.match(pattern, start, re.DOTALL)), by_suffix or "onnx"
    )
    return by_suffix if by_suffix and found == "caffe2" else found


def parts_of(path: Path) -> list[Path]:
    """The files that hold its graph."""
    if target_of(path) == "caffe2":
        return list(net_files.nets_of(path))
    return [path / "saved_model.pb" if path.is_dir() else path]


def runtime_of(path: Path, provider: str | None = None) -> runtimes.Runtime:
    target = target_of(path)
    if target == "onnx":
        return runtimes.onnx_runtime(provider)
    if provider not in (None, "cpu"):
        raise UsageError(f"A provider is for ONNX files, and {path} is a {target} file.")
    return {"tflite": runtimes.LITERT, "caffe2": runtimes.caffe2_runtime()}.get(target, runtimes.TENSORFLOW)


def describe(path: Path, runner: Runner) -> Interface:
    """An ONNX file is only read. Any other is left open in the runner."""
    if target_of(path) == "onnx":
        return files.interface(files.read(path), path)
    try:
        facts = runner.open(path)
    except RuntimeFailure as failure:
        raise UsageError(f"{path} does not load. {failure.message}") from failure
    interface = read_interface(facts["inputs"], facts["outputs"], facts.get("metadata"), path)
    interface.caveat = facts.get("caveat")
    return interface
