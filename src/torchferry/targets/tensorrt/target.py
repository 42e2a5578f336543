"""The registry's entry for `--for tensorrt:VERSION`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchferry.runtimes.runtime import Runtime
from torchferry.targets.target import OnnxProfile

if TYPE_CHECKING:
    import onnx_ir as ir

    from torchferry.core.job_results import Review
    from torchferry.targets.backend import Backend


class TensorRtProfile(OnnxProfile):
    """`--for tensorrt:VERSION`: an ONNX file with only the operators which that version's parser takes."""

    name = "tensorrt"
    argument = "VERSION"

    def backend(self, argument: str, runtime: Runtime) -> Backend:
        from torchferry.targets.tensorrt.backend import TensorRtBackend

        return TensorRtBackend(argument, runtime)

    def review(self, argument: str, model: ir.Model, review: Review) -> None:
        from torchferry.targets.tensorrt.review import add_findings

        add_findings(argument, model, review)
