"""What the pipeline asks of a target."""

from __future__ import annotations

import abc
from pathlib import Path

import onnx_ir as ir

from torchferry.core.contract import Interface
from torchferry.core.result import Journal
from torchferry.lower import Target, legalise
from torchferry.runners.runner import Runner
from torchferry.runners.runtimes import Runtime


class Backend(abc.ABC):
    #: What a graph is lowered to. Without one, it keeps its opset.
    target: Target | None
    runtime: Runtime
    channels_last = False
    #: Whether OUT names a folder.
    is_folder = False

    def lower(self, model: ir.Model, imported: bool, journal: Journal) -> None:
        """It may rename inputs and outputs, but not reorder them."""
        assert self.target is not None
        legalise(model, self.target, imported)

    @abc.abstractmethod
    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        """The model stays as it is, so that it can be written again."""

    def check(self, path: Path, model: ir.Model) -> None:  # noqa: B027  Most formats have no checker but their runtime.
        """Raises ConversionError for a file that is not valid."""

    def culprit(self, message: str) -> ir.Node | None:
        """The node that an error of the runtime is about."""
        return None
