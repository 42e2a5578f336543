"""Finds the opsets, IR versions and providers that work in this ONNX Runtime, by running a tiny model on each.

`doctor` runs this in a child process. The last line that it prints is its answer, in JSON.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx

from torchferry.core.errors import ConversionError
from torchferry.runtimes.runner import Runner
from torchferry.targets.onnx.providers import PROVIDERS
from torchferry.targets.onnx.runtime import onnx_runtime


def write_tiny_model(folder: Path, opset: int = 13, ir_version: int = 4) -> Path:
    """Writes a model that takes a 2x2 matrix, and gives 2 in every element for a matrix of ones.

    It keeps the rows apart, since ncnn takes them for a batch.
    """
    text = f"""
        <ir_version: {ir_version}, opset_import: ["": {opset}]>
        main (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {{1, 1, 1, 1}}> {{ z = MatMul(x, w)  y = Relu(z) }}
    """
    path = folder / "tiny.onnx"
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def _failure(runner: Runner, path: Path) -> str | None:
    """Returns why the tiny model does not work, or None if it does."""
    try:
        runner.open(path)
        outputs = runner.run({"x": np.ones((2, 2), np.float32)})
    except ConversionError as error:
        return error.message
    if not (outputs["y"] == 2).all():
        return "It gives wrong values."
    return None


def _try_providers(folder: Path) -> dict[str, str | None]:
    import onnxruntime

    failures = {}
    for provider in PROVIDERS:
        # Every build has the provider for Azure, which computes nothing here.
        if provider.runtime_name in onnxruntime.get_available_providers() and provider.name != "azure":
            with Runner(onnx_runtime(provider.name)) as runner:
                failures[provider.name] = _failure(runner, write_tiny_model(folder))
    return failures


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Runner(onnx_runtime()) as runner:
        folder = Path(name)
        known_opsets = range(9, onnx.defs.onnx_opset_version() + 1)
        opsets = [opset for opset in known_opsets if not _failure(runner, write_tiny_model(folder, opset))]
        # The runtime may read IR versions that the onnx package has not heard of.
        versions = [each for each in range(4, 30) if not _failure(runner, write_tiny_model(folder, ir_version=each))]
        answer = {"opsets": opsets, "ir_version": max(versions, default=0), "providers": _try_providers(folder)}
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
