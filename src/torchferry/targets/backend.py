"""What the pipeline asks of a target, to lower a graph and write it."""

from __future__ import annotations

import abc
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError, UsageError
from torchferry.core.interface import Interface, Limit
from torchferry.core.job_results import Finding
from torchferry.graph import files
from torchferry.graph.origins import source_line
from torchferry.lower import EngineTarget, OpsetTarget, legalise, legality, loops, non_finite, scaled_sizes
from torchferry.lower.builder import LOSES_FLOAT64
from torchferry.lower.restrictions import ROUNDED_SIZE
from torchferry.quantize.quantizer import Quantization
from torchferry.quantize.weights import WeightQuantization
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.verifier import Verifier


class Backend(abc.ABC):
    """Lowers and writes the graph of one conversion. `Target.backend` makes a new one for each."""

    #: The operators that a graph is lowered to. Without any, the graph keeps its opset, as in `edit`.
    lowering_target: OpsetTarget | None
    runtime: Runtime
    channels_last = False
    #: The suffix of its files, if the format has one of its own.
    suffix: str | None = None
    #: Whether OUT names a folder.
    is_folder = False
    #: Whether an index that is out of bounds is an error in its runtime. That is how a graph tests a guard.
    can_fail = True
    #: Whether `confirm` needs all the probes, which the verifier otherwise lets go of.
    replays_probes = False
    #: For files that cannot run here, such as CUDA nets: the backend whose files are verified in their place.
    stand_in: Backend | None = None
    #: What verifying that stand-in leaves open.
    caveat: str | None = None
    #: For ONNX that has a runtime of its own: the profile's name. The file stores it, so that it is run there later.
    written_for: str | None = None

    @property
    def is_for_onnxruntime_cpu(self) -> bool:
        """Whether its files are best tuned to ONNX Runtime on a CPU, as the user has named nothing else."""
        return False

    def fuse(self, model: ir.Model, is_tuned: bool) -> None:  # noqa: B027  Most runtimes have no operators of their own.
        """Writes the runtime's own operators into a canonical graph. `is_tuned` says that `tune` will follow."""

    def tune(self, model: ir.Model) -> None:  # noqa: B027  Most need nothing beyond `optimize/tuning`.
        """The last rewrites of a float32 graph that `is_for_onnxruntime_cpu`, before it is lowered."""

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """Rewrites the graph in place. It may rename inputs and outputs, but not reorder them.

        `imported` says that the graph comes from a file, and so is not in canonical form.
        """
        target = self.lowering_target
        assert target is not None
        dtypes = target.floats_without_kernels(model)
        if dtypes:
            diagnostics.repair(f"Where {target} has no kernel for {' and '.join(dtypes)}, it computes in float32.")
        for warning in non_finite.warnings(model, target):
            diagnostics.warn(warning)
        nodes = list(model.graph.all_nodes())
        legalise(model, target, imported)
        _warn_of_lost_float64([node for node in nodes if node.meta.get(LOSES_FLOAT64)], target, diagnostics)

    def size_limits(self, model: ir.Model) -> list[Limit]:
        """Returns the conditions on the dynamic axes that the runtime adds to those of a lowered graph."""
        return []

    @abc.abstractmethod
    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        """Writes a lowered graph. The graph stays as it is, so that it can be written again."""

    def findings(self, model: ir.Model) -> list[Finding]:
        """For `check --for`: returns the nodes of an existing file that cannot be converted. It uses up the model."""
        assert self.lowering_target is not None
        return legality.find_illegal_nodes(model, self.lowering_target, as_it_stands=False)

    def check(self, path: Path, model: ir.Model) -> None:  # noqa: B027  Most formats have no checker but their runtime.
        """Raises ConversionError for a written file that is not valid."""

    def locate(self, error: MismatchError) -> None:  # noqa: B027  Most runtimes name the node themselves.
        """Adds to a failure of the runtime the node and the source line that it is about."""

    def trade_speed_for_precision(self, model: ir.Model) -> str | None:
        """After an output was off: makes the next file of this graph more precise, and says how. None if it cannot."""
        return None

    def confirm(  # noqa: B027  Most files are verified in the runtime that they are for.
        self, path: Path, graph: CapturedGraph, interface: Interface, verifier: Verifier | None
    ) -> None:
        """Tries the finished file in its consumer, if it was verified elsewhere. Raises MismatchError if that fails."""

    def advice(self, path: Path, interface: Interface) -> list[str]:
        """Returns notes for the user on a file that has been written."""
        return []

    def quantization(self, precision: str) -> Quantization:
        """Returns how this backend writes fp16 or int8. Raises UsageError if it cannot."""
        raise UsageError(f"--precision {precision} is not for {self.lowering_target}.")

    def weight_quantization(self, precision: str) -> WeightQuantization:
        """The same for a precision that needs no calibration. It comes before lowering, and may raise the opset."""
        hint = "int8-dynamic is for plain ONNX, --for onnxruntime, --for web and TFLite, and int4 for the first three."
        raise UsageError(f"--precision {precision} is not for {self.lowering_target}.", hint=hint)


class NativeBackend(Backend):
    """A backend for a format other than ONNX. Those have plain while loops, and no separate file for weights."""

    lowering_target: OpsetTarget

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        target = self.lowering_target
        if not imported and isinstance(target, EngineTarget) and ROUNDED_SIZE in target.restrictions:
            scaled_sizes.compute_in_integers(model)
        super().lower(model, imported, diagnostics)
        loops.replace_loops_with_whiles(model, self.lowering_target)
        if files.weight_bytes(model) > files.LARGEST_FILE:
            message = f"The weights are over 2 GB, more than a file of {self.lowering_target} holds."
            raise ConversionError(message, hint="Write ONNX.")


def _warn_of_lost_float64(nodes: list[ir.Node], target: OpsetTarget, diagnostics: Diagnostics) -> None:
    if not nodes:
        return
    op_types = ", ".join(sorted({node.op_type for node in nodes}))
    first = source_line(nodes[0]) or f"node '{nodes[0].name}'"
    diagnostics.warn(
        f"Where {target} has no kernel for float64 ({op_types}), it computes in float32, which keeps 7 digits and "
        f"overflows at 3e38. The first such place is {first}"
    )
