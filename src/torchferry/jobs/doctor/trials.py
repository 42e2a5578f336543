"""Converts a tiny model to one target or profile, as a child process of `doctor`.

The arguments are the target's name and the file that defines it. The last line printed is the answer, in JSON.
"""

from __future__ import annotations

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.errors import ConversionError
from torchferry.jobs.convert import convert
from torchferry.targets import registry
from torchferry.targets.onnx.trial import write_tiny_model


def _try_target(name: str, folder: Path) -> dict[str, Any]:
    """ONNX is made from a PyTorch model. The others are made from ONNX, which saves importing torch for each."""
    model: Any = write_tiny_model(folder)
    if name == registry.ONNX.name:
        import torch

        model = torch.nn.Linear(2, 2)
    try:
        return {"works": convert(model, np.eye(2, dtype=np.float32), folder / "out", for_=name).verified}
    except ConversionError as error:
        return {"error": error.message}


def main(name: str, defining_file: str) -> None:
    if name not in [entry.name for entry in registry.with_runtimes()]:
        runpy.run_path(defining_file)  # A target from outside the package registers itself when its file runs.
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(_try_target(name, Path(folder))))


if __name__ == "__main__":
    main(*sys.argv[1:])
