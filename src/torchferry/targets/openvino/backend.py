"""Writes OpenVINO's IR: lowers to the ONNX that OpenVINO computes rightly, and has its own library translate that."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.interface import Interface, write_metadata
from torchferry.graph import tied_weights
from torchferry.graph.origins import source_line
from torchferry.lower import engine_forms, scaled_sizes
from torchferry.quantize.quantizer import Quantization, Quantizer
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.backend import Backend
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.targets.onnx.quantizers import OnnxInt8
from torchferry.targets.openvino import branch_results, supported_ops
from torchferry.targets.openvino.quantizers import Fp16Weights

_QUANTIZERS: dict[str, type[Quantizer]] = {"fp16": Fp16Weights, "int8": OnnxInt8}


class OpenVinoBackend(Backend):
    """Writes a graph as OpenVINO's `.xml` and `.bin`. The worker does the translation, as only it imports OpenVINO."""

    lowering_target = supported_ops.OPENVINO
    suffix = ".xml"
    #: Its Gather gives zeros for an index that is out of bounds.
    can_fail = False

    #: The runner of the last `write`. Quantized files are written after that, in the same worker.
    _runner: Runner

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        #: The source line of each node that was written last, by the names of it and its results. Layers get those.
        self._source_lines: dict[str, str] = {}

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        if not imported:
            scaled_sizes.compute_in_integers(model)
        super().lower(model, imported, diagnostics)
        branch_results.copy_dynamic_results(model)
        warning = engine_forms.large_integers_warning(model, "OpenVINO")
        if warning is not None:
            diagnostics.warn(warning)

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        self._runner = runner
        self._save(model, path, interface)

    def quantization(self, precision: str) -> Quantization:
        if precision not in _QUANTIZERS:
            return super().quantization(precision)
        return Quantization(_QUANTIZERS[precision], ir.Model.clone, self._save)

    def locate(self, error: MismatchError) -> None:
        error.where = error.where or self._place_in(error.message)

    def advice(self, path: Path, interface: Interface) -> list[str]:
        notes = [
            "It was verified on the CPU in float32. Where a device has 16-bit floats, OpenVINO uses those unless you "
            'compile with {"INFERENCE_PRECISION_HINT": "f32"}.'
        ]
        if any(port["dtype"] == "int64" for port in interface.inputs):
            notes.append("OpenVINO computes int64 in 32 bits, and is exact only for integers up to 16,777,216.")
        return notes

    def _save(self, model: ir.Model, path: Path, interface: Interface) -> None:
        self._source_lines = {}
        for node in model.graph.all_nodes():
            line = source_line(node)
            if line is not None:
                names = [node.name, *(output.name for output in node.outputs)]
                self._source_lines |= dict.fromkeys(filter(None, names), line)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            source = Path(folder, "lowered.onnx").absolute()
            with tied_weights.stored_once(model.graph):
                onnx_backend.write(model, source)
            metadata = write_metadata(interface, with_ports=True)
            try:
                self._runner.write(
                    source=str(source), path=str(path.absolute()), metadata=metadata, source_lines=self._source_lines
                )
            except RuntimeFailure as failure:
                hint = "Cut the graph before this node (torchferry edit --cut-outputs), or write ONNX."
                message = f"Cannot convert to OpenVINO. {failure.message}"
                raise ConversionError(message, self._place_in(failure.message), hint) from failure

    def _place_in(self, message: str) -> str | None:
        """Finds the first of our nodes that an error of OpenVINO names."""
        for word in re.findall(r"[^\s'\"<>():\[\],]+", message):
            name = word.rstrip(".")
            if name in self._source_lines:
                return f"{self._source_lines[name]} (node '{name}')"
        return None
