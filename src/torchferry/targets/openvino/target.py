"""The registry's entry for OpenVINO."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core.packages import require_package
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runtime import Runtime, worker_command
from torchferry.targets.listing import Listing
from torchferry.targets.target import Package, Target

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend

OPENVINO = Runtime(
    name="OpenVINO",
    command=worker_command(Path(__file__).with_name("worker.py")),
    require=functools.partial(require_package, "openvino", "openvino", extra="openvino"),
)


class OpenVinoTarget(Target):
    """`--to openvino`: an `.xml` with its weights in a `.bin`."""

    name = "openvino"
    suffix = ".xml"
    weights_suffix = ".bin"
    package = Package("openvino", "torchferry.targets.openvino.library")

    def backend(self, options: TargetOptions) -> Backend:
        from torchferry.targets.openvino.backend import OpenVinoBackend

        return OpenVinoBackend(OPENVINO)

    def runtime(self, provider: str | None = None) -> Runtime:
        return OPENVINO

    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        from torchferry.targets.openvino import reader

        return reader.read(path)

    def recognizes(self, path: Path, head: bytes) -> bool:
        return head.startswith(b"<?xml")
