"""The real runtimes, and how the worker of each is started."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchferry.core.errors import UsageError

#: Runs one module of ours without the package's `__init__`, which the old Python of an old runtime cannot read.
_BOOTSTRAP = """import runpy, sys, types
sys.path[:] = filter(None, sys.path)
package = sys.modules["torchferry"] = types.ModuleType("torchferry")
package.__path__ = [sys.argv[1]]
runpy.run_module("torchferry.runners." + sys.argv[2], run_name="__main__")"""


@dataclass(frozen=True)
class Runtime:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    #: The module that it needs beyond our own dependencies, and the package that brings that.
    extra: tuple[str, str] | None = None

    def require(self) -> None:
        if self.extra and importlib.util.find_spec(self.extra[0]) is None:
            hint = f"Install it: pip install {self.extra[1]}"
            raise UsageError(f"This needs {self.name}, which is part of the extra 'tensorflow'.", hint=hint)


def worker(module: str, *arguments: str, python: str = sys.executable) -> list[str]:
    return [python, "-c", _BOOTSTRAP, str(Path(__file__).parents[1]), module, *arguments]


ONNX_RUNTIME = Runtime("ONNX Runtime", worker("onnx_worker"), {"ORT_DISABLE_TELEMETRY": "1"})
LITERT = Runtime("LiteRT", worker("litert_worker"), extra=("ai_edge_litert", "ai-edge-litert"))
TENSORFLOW = Runtime(
    "TensorFlow",
    worker("tensorflow_worker"),
    # oneDNN and GPUs run graphs that plain TensorFlow rejects.
    {"TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "2"},
    ("tensorflow", "tensorflow"),
)
