"""Writes ncnn's two files: lower, translate, fuse, and serialize."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.interface import Interface, Limit, write_metadata
from torchferry.core.job_results import Finding, Place
from torchferry.graph import files
from torchferry.graph.builder import Value, constant_value
from torchferry.graph.origins import source_line
from torchferry.quantize.fp16 import LARGEST_FP16, as_fp16
from torchferry.quantize.quantizer import Quantization, Quantizer, input_of
from torchferry.runtimes.runner import Runner
from torchferry.targets.backend import NativeBackend
from torchferry.targets.ncnn import fusions, rounding, runtime, supported_ops, translation, writer
from torchferry.targets.ncnn.layer_types import FLAGGED_WEIGHTS
from torchferry.targets.ncnn.network import blobs_of, legal_name, place_of
from torchferry.targets.ncnn.refusals import MixesBatch, NeedsFixedSizes, Refusal


class NcnnBackend(NativeBackend):
    """Writes a graph as ncnn's `.param` and `.bin`. It translates while it lowers, and keeps the layers for `write`."""

    lowering_target = supported_ops.NCNN
    runtime = runtime.NCNN
    suffix = ".param"
    can_fail = False

    def __init__(self) -> None:
        #: The layers of each graph that has been lowered.
        self._layers: dict[ir.Model, ir.Model] = {}
        self._limits: dict[ir.Model, list[Limit]] = {}

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        super().lower(model, imported, diagnostics)
        _rename_ports(model.graph, diagnostics)
        try:
            net = translation.translate(model)
        except Refusal as refusal:
            raise _as_error(refusal, model.graph) from None
        for text, place in net.warnings.items():
            diagnostics.warn(f"{text}. The first such place is {place}")
        for text, place in net.notes.items():
            diagnostics.note(f"{text}: {place}")
        self._layers[model] = fusions.finish(net.graph, [str(y.name) for y in model.graph.outputs])
        self._limits[model] = net.limits

    def size_limits(self, model: ir.Model) -> list[Limit]:
        return self._limits[model]

    def findings(self, model: ir.Model) -> list[Finding]:
        """If the table of operators lets all nodes through, this reports the first that the translation refuses."""
        found = super().findings(model.clone())
        if found:
            return found
        model = files.normalize(model)
        super().lower(model, imported=True, diagnostics=Diagnostics())
        try:
            translation.translate(model)
        except Refusal as refusal:
            node = refusal.node
            places = [] if node is None else [Place(name=node.name or "", where=source_line(node))]
            return [Finding(op_type=refusal.subject, reason=str(refusal.reason), repairable=False, nodes=places)]
        return []

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        _save(self._layers[model], path, interface)

    def trade_speed_for_precision(self, model: ir.Model) -> str | None:
        """The remedy that costs least is tried first."""
        layers = self._layers[model]
        return rounding.average_rows_first(layers) or rounding.turn_winograd_off(layers)

    def advice(self, path: Path, interface: Interface) -> list[str]:
        return [
            "The file takes one element of the batch, without axis 0. It is verified in float32, while on ARM and on "
            "a GPU ncnn computes in float16 unless the options use_fp16_* are turned off."
        ]

    def quantization(self, precision: str) -> Quantization:
        if precision != "fp16":
            hint = "Use --precision fp16, or give the float32 files to ncnn's own ncnn2int8."
            raise UsageError(f"There is no --precision {precision} for ncnn.", hint=hint)
        return Quantization(Fp16Weights, lambda model: self._layers[model].clone(), _save)


class Fp16Weights(Quantizer):
    """Stores a layer's main weight in float16. ncnn widens it on loading, so only the file is smaller."""

    def can_quantize(self, node: ir.Node) -> bool:
        return bool(_main_weights(node))

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        if is_chosen:
            for index in _main_weights(node):
                node.replace_input_with(index, as_fp16(input_of(node, index)))


def _main_weights(layer: ir.Node) -> list[int]:
    """Returns the positions of the weights that have a flag and fit into float16, but for the bias, which is second."""
    first = len(blobs_of(layer))
    flagged = range(first, len(layer.inputs))[: FLAGGED_WEIGHTS.get(layer.op_type, 0)]
    return [index for index in flagged[::2] if _fits_fp16(input_of(layer, index))]


def _fits_fp16(weight: Value) -> bool:
    array = constant_value(weight)
    return array is not None and bool(np.abs(array).max() < LARGEST_FP16)


def _save(layers: ir.Model, path: Path, interface: Interface) -> None:
    writer.write(layers.graph, path, write_metadata(interface, with_ports=True))


def _rename_ports(graph: ir.Graph, diagnostics: Diagnostics) -> None:
    ports = [*graph.inputs, *graph.outputs]
    for port in ports:
        name = legal_name(str(port.name))
        if name == port.name:
            continue
        while any(name == other.name for other in ports):
            name += "_"
        diagnostics.repair(f"'{port.name}' is called '{name}', as a name in ncnn is one short word.")
        port.name = name


def _as_error(refusal: Refusal, graph: ir.Graph) -> ConversionError:
    where = None if refusal.node is None else place_of(refusal.node)
    error = ConversionError(f"Cannot convert to ncnn: {refusal}.", where, refusal.way_out)
    dynamic_axes = [dim for x in graph.inputs for dim in (x.shape or ())[1:] if not isinstance(dim, int)]
    if isinstance(refusal.reason, MixesBatch):
        error.blamed_axes = _axis_names([x.shape[0] for x in graph.inputs if x.shape])
        error.hint = "If one element at a time is what you want, give an example with a batch of 1, and keep it fixed."
    elif isinstance(refusal.reason, NeedsFixedSizes) and dynamic_axes:
        error.blamed_axes = _axis_names(dynamic_axes)
        error.hint = "Fix the sizes that it depends on, by leaving them out of --dynamic."
    return error


def _axis_names(dims: Sequence[int | ir.SymbolicDim]) -> list[str]:
    return list(dict.fromkeys(str(dim) for dim in dims if not isinstance(dim, int)))
