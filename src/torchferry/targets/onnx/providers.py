"""ONNX Runtime's execution providers, by the names that `--provider` takes."""

from __future__ import annotations

from dataclasses import dataclass

from torchferry.core.errors import UsageError, suggest

#: ONNX Runtime sends telemetry unless this is in the environment when it is imported.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Provider:
    """One of ONNX Runtime's execution providers, such as CUDA."""

    name: str
    #: Its name in ONNX Runtime, less the ending that all of them share.
    stem: str
    #: The build of ONNX Runtime on PyPI that has it, if there is one.
    package: str | None = None

    @property
    def runtime_name(self) -> str:
        return f"{self.stem}ExecutionProvider"


PROVIDERS = [
    Provider("cpu", "CPU", "onnxruntime"),
    Provider("cuda", "CUDA", "onnxruntime-gpu"),
    Provider("tensorrt", "Tensorrt", "onnxruntime-gpu"),
    Provider("openvino", "OpenVINO", "onnxruntime-openvino"),
    Provider("directml", "Dml", "onnxruntime-directml"),
    Provider("migraphx", "MIGraphX", "onnxruntime-migraphx"),
    Provider("qnn", "QNN", "onnxruntime-qnn"),
    Provider("cann", "CANN", "onnxruntime-cann"),
    Provider("webgpu", "WebGpu", "onnxruntime-webgpu"),
    Provider("coreml", "CoreML"),
    Provider("xnnpack", "Xnnpack"),
    Provider("dnnl", "Dnnl"),
    Provider("nnapi", "Nnapi"),
    Provider("vitisai", "VitisAI"),
    Provider("azure", "Azure", "onnxruntime"),
]


def find_provider(text: str) -> Provider:
    """Takes our name or ONNX Runtime's, in any case."""
    wanted = text.lower().removesuffix("executionprovider")
    for provider in PROVIDERS:
        if wanted in (provider.name, provider.stem.lower()):
            return provider
    hint = suggest(text, [provider.name for provider in PROVIDERS])
    raise UsageError(f"There is no provider '{text}'.", hint=hint)
