"""The registry's entry for `--for onnxruntime`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchferry.runtimes.runtime import Runtime
from torchferry.targets.target import OnnxProfile

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend


class OnnxRuntimeProfile(OnnxProfile):
    """The target of `--for onnxruntime`: an ONNX file that may hold that runtime's own operators."""

    name = "onnxruntime"

    def backend(self, argument: str, runtime: Runtime) -> Backend:
        from torchferry.targets.onnx.backend import at_opset
        from torchferry.targets.onnxruntime.backend import OnnxRuntimeBackend

        return OnnxRuntimeBackend(at_opset(None), runtime)
