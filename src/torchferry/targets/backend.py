"""What the pipeline asks of a target."""

from __future__ import annotations

import abc
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.interface import Interface
from torchferry.graph import files
from torchferry.lower import OpsetTarget, legalise, loops
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime


class Backend(abc.ABC):
    #: What a graph is lowered to. Without one, it keeps its opset.
    target: OpsetTarget | None
    runtime: Runtime
    channels_last = False
    #: For a format that has one suffix, that.
    suffix: str | None = None
    #: Whether OUT names a folder.
    is_folder = False
    #: For files that cannot run here: what is verified in their place, and what that leaves open.
    twin: Backend | None = None
    caveat: str | None = None

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """It may rename inputs and outputs, but not reorder them."""
        assert self.target is not None
        if narrowed := self.target.floats_without_kernels(model):
            diagnostics.repair(
                f"Where {self.target} has no kernel for {' and '.join(narrowed)}, it computes in float32."
            )
        legalise(model, self.target, imported)

    @abc.abstractmethod
    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        """The model stays as it is, so that it can be written again."""

    def final(self, model: ir.Model) -> ir.Model:
        """For a format with a `suffix`: a copy of the graph in the very operators that `save` writes."""
        raise NotImplementedError

    def save(self, final: ir.Model, path: Path, interface: Interface) -> None:
        raise NotImplementedError

    def check(self, path: Path, model: ir.Model) -> None:  # noqa: B027  Most formats have no checker but their runtime.
        """Raises ConversionError for a file that is not valid."""

    def locate(self, error: MismatchError) -> None:  # noqa: B027  Most runtimes name the node themselves.
        """Adds the node that a failure of the runtime is about."""

    def advice(self, path: Path, interface: Interface) -> list[str]:
        """What to tell the user about a file that has been written."""
        return []


class Translating(Backend):
    """For a format of its own, which is written from a copy of the lowered graph."""

    target: OpsetTarget

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        super().lower(model, imported, diagnostics)
        loops.as_whiles(model, self.target)
        if files.weight_bytes(model) > files.LARGEST_FILE:
            raise ConversionError(
                f"The weights are over 2 GB, more than a file of {self.target} holds.", hint="Write ONNX."
            )
