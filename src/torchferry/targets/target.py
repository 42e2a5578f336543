"""What an entry in the registry provides. To add a target, subclass `Target` and list it in `registry.py`.

`--help` and `doctor` read the registry, and must work quickly and where packages are broken. So a module that
defines an entry imports nothing heavy at its top: its methods import what they need.
"""

from __future__ import annotations

import abc
import mmap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.interface import Interface, read_interface
from torchferry.core.staging import size_of
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.listing import Listing

if TYPE_CHECKING:
    import onnx_ir as ir

    from torchferry.core.job_results import Review
    from torchferry.runtimes.runner import Runner
    from torchferry.targets.backend import Backend


@dataclass(frozen=True)
class Package:
    """A package that a target needs: its name for pip, and a module whose import shows that it works."""

    name: str
    module: str


class Entry:
    """What `doctor` needs to know of a target or a profile."""

    name: str
    #: What `doctor` tells the user to install if it does not work.
    package: Package | None = None
    #: Whether `doctor --install NAME` builds its runtime, by calling `install`.
    is_installable = False

    def install(self, diagnostics: Diagnostics) -> None:
        """Builds the runtime's environment."""
        raise NotImplementedError


class Target(Entry, abc.ABC):
    """A format that `--to` names. The registry owns one instance of each."""

    #: The suffix that only files of this format have.
    suffix: str | None = None
    #: For a format that keeps its weights beside OUT: the suffix that their file has in place of OUT's.
    weights_suffix: str | None = None
    #: Further endings of OUT that choose this target where `--to` is left out.
    output_endings: Sequence[str] = ()
    #: The fields of `TargetOptions` that it takes, of `opset`, `provider`, `channels_last` and `device`.
    options: Collection[str] = ()

    @abc.abstractmethod
    def backend(self, options: TargetOptions) -> Backend:
        """Returns what lowers a graph and writes it in this format."""

    @abc.abstractmethod
    def runtime(self, provider: str | None = None) -> Runtime:
        """Returns the runtime that runs its files. Only a target that takes the option gets a provider."""

    @abc.abstractmethod
    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        """Reads a file for `inspect`, without its weights. Raises ValueError or the like for a damaged one."""

    def recognizes(self, path: Path, head: bytes) -> bool:
        """Whether the path is of this format, whatever its suffix. `head` is its first bytes, if it is a file."""
        return False

    def resembles(self, head: bytes) -> bool:
        """For a format with no sure mark: whether a file that nothing else claims may be of it."""
        return False

    def graph_files(self, path: Path) -> list[Path]:
        """Returns the files that hold the graph, with the one that a viewer opens last."""
        return [path]

    def size(self, path: Path) -> int:
        """Returns the bytes of a model, less those that `Listing.bytes_beside` counts."""
        return sum(size_of(file) for file in self.graph_files(path))

    def open(self, path: Path, runner: Runner) -> Interface:
        """Loads a file in the runner, and returns what it takes and gives."""
        from torchferry.runtimes.runner import RuntimeFailure

        try:
            facts = runner.open(path)
        except RuntimeFailure as failure:
            raise UsageError(f"{path} does not load. {failure.message}") from failure
        interface = read_interface(facts["inputs"], facts["outputs"], facts.get("metadata"), path)
        interface.caveat = facts.get("caveat")
        return interface

    def describe(self, path: Path, runner: Runner) -> Interface:
        """Returns what a file takes and gives. A target that can read that itself leaves the runner alone."""
        return self.open(path, runner)


class OnnxProfile(Entry, abc.ABC):
    """ONNX for one consumer, which `--for NAME` or `--for NAME:ARGUMENT` names."""

    #: How the help shows its argument, if it takes one.
    argument: str | None = None
    #: Whether only `check` takes it, because no file can be written for it.
    is_check_only = False

    @abc.abstractmethod
    def backend(self, argument: str, runtime: Runtime) -> Backend:
        """Returns what writes such a file. `runtime` is its own, or else ONNX Runtime with the user's provider."""

    def own_runtime(self) -> Runtime | None:
        """Returns the runtime in which its files are verified and run, unless that is ONNX Runtime."""
        return None

    def review(self, argument: str, model: ir.Model, review: Review) -> None:
        """Adds to the outcome of `check --for` what its consumer cannot take. The model may be rewritten on the way."""
        from torchferry.lower import legality
        from torchferry.targets.onnx.runtime import ONNX_RUNTIME

        lowering_target = self.backend(argument, self.own_runtime() or ONNX_RUNTIME).lowering_target
        assert lowering_target is not None
        review.target = str(lowering_target)
        review.findings = legality.find_illegal_nodes(model, lowering_target, as_it_stands=True)

    @property
    def usage(self) -> str:
        """As in `opset:N`."""
        if self.argument is None:
            return self.name
        return f"{self.name}:{self.argument}"


def memory_mapped(path: Path) -> memoryview:
    """Returns a file's bytes, of which only those that are looked at are read."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
