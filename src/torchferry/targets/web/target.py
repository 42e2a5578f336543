"""The registry's entries for `--for web` and `check --for webgpu`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.job_results import Review
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.target import OnnxProfile
from torchferry.targets.web.runtime import install_web, require_package, web_runtime

if TYPE_CHECKING:
    import onnx_ir as ir

    from torchferry.targets.backend import Backend


class WebProfile(OnnxProfile):
    """`--for web`: an ONNX file that is verified in onnxruntime-web, under Node.js."""

    name = "web"
    is_installable = True

    def backend(self, argument: str, runtime: Runtime) -> Backend:
        from torchferry.targets.web.backend import WebBackend

        return WebBackend(runtime)

    def own_runtime(self) -> Runtime:
        return web_runtime()

    def install(self, diagnostics: Diagnostics) -> None:
        install_web(diagnostics)


class WebGpuProfile(OnnxProfile):
    """Only `check` takes it, since Node.js has no WebGPU in which a file could be verified."""

    name = "webgpu"
    is_check_only = True

    def backend(self, argument: str, runtime: Runtime) -> Backend:
        raise UsageError(
            "No file can be verified on WebGPU here.",
            hint="Convert with --for web. Then `torchferry check FILE --for webgpu` lists what stays on the CPU.",
        )

    def review(self, argument: str, model: ir.Model, review: Review) -> None:
        from torchferry.targets.web import webgpu

        webgpu.review_fallbacks(model, require_package(), review)
