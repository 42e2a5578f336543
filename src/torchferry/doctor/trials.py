"""Runs tiny models, as a child process of `doctor`. The last line that it prints is its answer, in JSON."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import torchferry
from torchferry.runtimes import runtime as runtimes
from torchferry.runtimes.runner import Runner


def _tiny(folder: Path, opset: int = 13, ir_version: int = 4) -> Path:
    text = f'<ir_version: {ir_version}, opset_import: ["": {opset}]> main (float[2, 2] x) => (float[2, 2] y) '
    onnx.save(onnx.parser.parse_model(text + "{ z = MatMul(x, x)  y = Relu(z) }"), folder / "tiny.onnx")
    return folder / "tiny.onnx"


def _complaint(runner: Runner, path: Path) -> str | None:
    try:
        runner.open(path)
        return None if (runner.run({"x": np.ones((2, 2), np.float32)})["y"] == 2).all() else "It gives wrong values."
    except torchferry.ConversionError as error:
        return error.message


def _runtime(folder: Path) -> dict[str, Any]:
    import onnxruntime

    with Runner() as runner:
        opsets = [n for n in range(9, onnx.defs.onnx_opset_version() + 1) if not _complaint(runner, _tiny(folder, n))]
        versions = [n for n in range(4, 30) if not _complaint(runner, _tiny(folder, ir_version=n))]
    providers = {}
    for name, (own, _) in runtimes.PROVIDERS.items():
        if (
            f"{own}ExecutionProvider" in onnxruntime.get_available_providers() and name != "azure"
        ):  # which computes nothing
            with Runner(runtimes.onnx_runtime(name)) as runner:
                providers[name] = _complaint(runner, _tiny(folder))
    return {"opsets": opsets, "ir_version": max(versions, default=0), "providers": providers}


def _target(folder: Path, name: str) -> dict[str, Any]:
    """ONNX is made from a PyTorch model, and the rest from ONNX."""
    model: Any = _tiny(folder)
    if name == "onnx":
        import torch

        model = torch.nn.Linear(2, 2)
    try:
        return {"works": torchferry.convert(model, np.eye(2, dtype=np.float32), folder / "out", name).verified}
    except torchferry.ConversionError as error:
        return {"error": error.message}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(_runtime(Path(scratch)) if sys.argv[1] == "runtime" else _target(Path(scratch), sys.argv[1])))
