"""The registry's entry for TFLite."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.listing import Listing
from torchferry.targets.target import Package, Target, memory_mapped
from torchferry.targets.tflite.runtime import LITERT

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend


class TFLiteTarget(Target):
    """`--to tflite`: a flatbuffer that is verified in LiteRT."""

    name = "tflite"
    suffix = ".tflite"
    options = ("channels_last",)
    package = Package("ai-edge-litert", "ai_edge_litert.interpreter")

    def backend(self, options: TargetOptions) -> Backend:
        from torchferry.targets.tflite.backend import TFLiteBackend

        return TFLiteBackend(LITERT, options.channels_last)

    def runtime(self, provider: str | None = None) -> Runtime:
        return LITERT

    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        from torchferry.targets.tflite import reader

        return reader.read(memory_mapped(path))

    def recognizes(self, path: Path, head: bytes) -> bool:
        """A flatbuffer starts with the offset of its root, and then names its schema."""
        return head[4:8] == b"TFL3"
