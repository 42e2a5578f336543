"""The registry's entry for Caffe2."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core.diagnostics import Diagnostics
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.caffe2.install import install_caffe2
from torchferry.targets.caffe2.net_files import nets_of
from torchferry.targets.caffe2.runtime import caffe2_runtime
from torchferry.targets.listing import Listing
from torchferry.targets.target import Target, memory_mapped

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend


class Caffe2Target(Target):
    """A pair of nets, which may be named by either of them or by the OUT that they were written for."""

    name = "caffe2"
    options = ("device",)
    is_installable = True

    def backend(self, options: TargetOptions) -> Backend:
        from torchferry.targets.caffe2.backend import cpu_backend, cuda_backend

        if options.device == "cuda":
            return cuda_backend(self.runtime())
        return cpu_backend(self.runtime())

    def runtime(self, provider: str | None = None) -> Runtime:
        return caffe2_runtime()

    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        from torchferry.targets.caffe2 import reader

        init_net, predict_net = nets_of(path)
        return reader.read(memory_mapped(init_net), memory_mapped(predict_net))

    def recognizes(self, path: Path, head: bytes) -> bool:
        if path.exists():
            return False
        _, predict_net = nets_of(path)
        return predict_net.exists()

    def resembles(self, head: bytes) -> bool:
        """A NetDef starts with field 1 (its name) or field 2 (an operator), where ONNX starts with a number."""
        return head.startswith((b"\n", b"\x12"))

    def graph_files(self, path: Path) -> list[Path]:
        return list(nets_of(path))

    def install(self, diagnostics: Diagnostics) -> None:
        install_caffe2(diagnostics)
