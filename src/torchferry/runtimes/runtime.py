"""The real runtimes, and how the worker of each is started."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from torchferry.core.errors import ConversionError, UsageError, suggest

#: Runs one module of ours without the package's `__init__`, which the old Python of an old runtime cannot read.
_BOOTSTRAP = """import runpy, sys, types
sys.path[:] = filter(None, sys.path)
package = sys.modules["torchferry"] = types.ModuleType("torchferry")
package.__path__ = [sys.argv[1]]
runpy.run_module("torchferry.targets." + sys.argv[2] + ".worker", run_name="__main__")"""


@dataclass(frozen=True)
class Runtime:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    #: Raises ConversionError if it is not there.
    require: Callable[[], None] = lambda: None


def worker(module: str, *arguments: str, python: str = sys.executable) -> list[str]:
    return [python, "-c", _BOOTSTRAP, str(Path(__file__).parents[1]), module, *arguments]


def _extra(module: str, package: str) -> Callable[[], None]:
    def require() -> None:
        if importlib.util.find_spec(module) is None:
            hint = f"Install it: pip install {package}"
            raise UsageError(f"This needs the package {package}, a part of the extra 'tensorflow'.", hint=hint)

    return require


ONNX_RUNTIME = Runtime("ONNX Runtime", worker("onnx"), {"ORT_DISABLE_TELEMETRY": "1"})
LITERT = Runtime("LiteRT", worker("tflite"), require=_extra("ai_edge_litert", "ai-edge-litert"))
TENSORFLOW = Runtime(
    "TensorFlow",
    worker("tensorflow"),
    # oneDNN and GPUs run graphs that plain TensorFlow rejects.
    {"TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "2"},
    _extra("tensorflow", "tensorflow"),
)

#: For each provider: its name in ONNX Runtime, and the package that brings it.
PROVIDERS = {
    "cpu": ("CPU", "onnxruntime"),
    "cuda": ("CUDA", "onnxruntime-gpu"),
    "tensorrt": ("Tensorrt", "onnxruntime-gpu"),
    "openvino": ("OpenVINO", "onnxruntime-openvino"),
    "directml": ("Dml", "onnxruntime-directml"),
    "migraphx": ("MIGraphX", "onnxruntime-migraphx"),
    "qnn": ("QNN", "onnxruntime-qnn"),
    "cann": ("CANN", "onnxruntime-cann"),
    "webgpu": ("WebGpu", "onnxruntime-webgpu"),
    "coreml": ("CoreML", None),
    "xnnpack": ("Xnnpack", None),
    "dnnl": ("Dnnl", None),
    "nnapi": ("Nnapi", None),
    "vitisai": ("VitisAI", None),
    "azure": ("Azure", "onnxruntime"),
}


def onnx_runtime(provider: str | None) -> Runtime:
    """Asked for a provider that it lacks, ONNX Runtime only warns, and runs on the CPU."""
    names = {own.lower(): name for name, (own, _) in PROVIDERS.items()} | {name: name for name in PROVIDERS}
    if (name := names.get((provider or "cpu").lower().removesuffix("executionprovider"))) is None:
        raise UsageError(f"There is no provider '{provider}'.", hint=suggest(str(provider), PROVIDERS))
    if name == "cpu":
        return ONNX_RUNTIME
    own, package = f"{PROVIDERS[name][0]}ExecutionProvider", PROVIDERS[name][1]

    def require() -> None:
        program = "import onnxruntime; print(*onnxruntime.get_available_providers())"
        environment = {**os.environ, **ONNX_RUNTIME.environment}
        found = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, env=environment)
        if own not in found.stdout.split():
            hint = f"The package {package} brings it: pip uninstall onnxruntime, then pip install {package}"
            raise UsageError(
                f"This ONNX Runtime has no provider '{name}'.",
                hint=hint if package else "It is only in builds of ONNX Runtime for its platform.",
            )

    return Runtime(f"ONNX Runtime ({name})", worker("onnx", own), ONNX_RUNTIME.environment, require)


CAFFE2_VARIABLE = "TORCHFERRY_CAFFE2_PYTHON"


def caffe2_home() -> Path:
    return platformdirs.user_cache_path("torchferry", appauthor=False) / "caffe2"


def python_in(environment: Path) -> Path | None:
    places = (environment / name for name in ("bin/python", "python.exe", "Scripts/python.exe"))
    return next(filter(Path.exists, places), None)


def caffe2_runtime() -> Runtime:
    """An environment of our own counts once its last step has left the file `ready`."""
    named = os.environ.get(CAFFE2_VARIABLE)
    python = shutil.which(named) if named else (caffe2_home() / "ready").exists() and python_in(caffe2_home())

    def require() -> None:
        if not python:
            raise ConversionError(
                f"{CAFFE2_VARIABLE} names {named}, which is no program."
                if named
                else "There is no Caffe2 runtime here, so nothing can be run or verified in it.",
                hint=f"Run `torchferry doctor --install caffe2`, or set {CAFFE2_VARIABLE} to a Python that has Caffe2.",
            )

    # Our own Python's packages would shadow those of the old one.
    return Runtime("Caffe2", worker("caffe2", python=str(python)), {"PYTHONPATH": ""}, require)
