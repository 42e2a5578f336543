"""Opens a file of any target in its runtime."""

from __future__ import annotations

from pathlib import Path

from torchferry.core import contract
from torchferry.core.contract import Interface
from torchferry.core.errors import UsageError
from torchferry.graph import files
from torchferry.runners import runtimes
from torchferry.runners.runner import Runner, RuntimeFailure


def target_of(path: Path) -> str:
    """By its content, as three formats share the suffix .pb."""
    if path.is_dir() and not (path / "saved_model.pb").is_file():
        raise UsageError(f"{path} is a folder, and holds no saved_model.pb.")
    if path.is_dir() or path.name == "saved_model.pb":
        return "tf"
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    if start[4:] == b"TFL3" or path.suffix.lower() == ".tflite":
        return "tflite"
    return "tf-frozen" if start[:1] == b"\n" else "onnx"  # a GraphDef starts with a node, ONNX with a number


def runtime_of(path: Path) -> runtimes.Runtime:
    return {"onnx": runtimes.ONNX_RUNTIME, "tflite": runtimes.LITERT}.get(target_of(path), runtimes.TENSORFLOW)


def describe(path: Path, runner: Runner) -> Interface:
    """An ONNX file is only read. Any other is left open in the runner."""
    if target_of(path) == "onnx":
        return files.interface(files.read(path), path)
    try:
        facts = runner.open(path)
    except RuntimeFailure as failure:
        raise UsageError(f"{path} does not load. {failure.message}") from failure
    return contract.read_interface(facts["inputs"], facts["outputs"], facts.get("metadata"), path)
