"""The registry's entry for ncnn."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.listing import Listing
from torchferry.targets.ncnn import model_files, reader
from torchferry.targets.ncnn.runtime import NCNN
from torchferry.targets.target import Package, Target

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend


class NcnnTarget(Target):
    """A model is named by its `.param`, and has a `.bin` beside that."""

    name = "ncnn"
    suffix = ".param"
    weights_suffix = ".bin"
    package = Package("ncnn", "ncnn")

    def backend(self, options: TargetOptions) -> Backend:
        from torchferry.targets.ncnn.backend import NcnnBackend

        return NcnnBackend()

    def runtime(self, provider: str | None = None) -> Runtime:
        return NCNN

    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        return reader.read(path)

    def recognizes(self, path: Path, head: bytes) -> bool:
        return head.startswith(model_files.MAGIC.encode())

    def graph_files(self, path: Path) -> list[Path]:
        return [model_files.weights_file(path), path]
