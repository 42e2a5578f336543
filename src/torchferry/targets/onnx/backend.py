"""Writes ONNX files, and checks them with ONNX's own checker."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.interface import METADATA_KEY, Interface, write_metadata
from torchferry.graph import editing, files, streaming, tied_weights
from torchferry.graph.operators import CANONICAL_OPSET
from torchferry.graph.origins import source_line
from torchferry.lower import EngineTarget, OpsetTarget
from torchferry.optimize.patterns import made_by, nodes_of
from torchferry.optimize.quantized_weights import keep_activations_float, keep_weights_float
from torchferry.quantize.quantizer import Quantization
from torchferry.quantize.weights import WeightQuantization, WeightWriter
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.backend import Backend
from torchferry.targets.onnx.quantizers import OnnxFp16, OnnxRuntimeInt8
from torchferry.targets.onnx.runtime import ONNX_RUNTIME
from torchferry.targets.onnx.weight_forms import LOWEST_OPSETS, OnnxWeights

LOWEST_OPSET = 9
#: Before this IR version, every weight had to be an input of the graph.
_LOWEST_IR_VERSION = 4
#: Before this IR version, only the model itself has metadata.
_IR_VERSION_WITH_NODE_METADATA = 10
#: The first opset whose QuantizeLinear has a scale for each channel.
_LOWEST_OPSET_FOR_INT8 = 13


class OnnxBackend(Backend):
    """Writes a graph as an ONNX file. The profiles of `--for` subclass it, for what their consumers need."""

    suffix = ".onnx"
    #: How quantized weights are written. It is None for a consumer that is not known to compute them rightly.
    weight_writer: type[WeightWriter] | None = OnnxWeights

    def __init__(self, lowering_target: OpsetTarget | None, runtime: Runtime, is_opset_given: bool = False) -> None:
        self.lowering_target = lowering_target
        self._is_opset_given = is_opset_given
        self.runtime = runtime

    @property
    def is_for_onnxruntime_cpu(self) -> bool:
        """An old opset is asked for where another tool is to read the file."""
        target = self.lowering_target
        if target is None or isinstance(target, EngineTarget) or target.opset < CANONICAL_OPSET:
            return False
        return self.written_for is None and self.runtime is ONNX_RUNTIME

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        is_quantized = not imported and bool(nodes_of(model, "DequantizeLinear"))
        if is_quantized:
            keep_activations_float(model)
            editing.clean_up(model)
        super().lower(model, imported, diagnostics)
        if is_quantized:
            keep_weights_float(model)
            editing.clean_up(model)

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        if self.lowering_target is None:  # an edit, which changes only what the user asked for
            _write_with_metadata(model, path, interface)
        else:
            _write_converted(model, path, interface)

    def check(self, path: Path, model: ir.Model) -> None:
        check(path, model)

    def quantization(self, precision: str) -> Quantization:
        assert self.lowering_target is not None
        if precision == "fp16":
            return Quantization(OnnxFp16, ir.Model.clone, _write_converted)
        if self.lowering_target.opset < _LOWEST_OPSET_FOR_INT8:
            raise UsageError("int8 needs opset 13 or higher, which has a scale for each channel.")
        return Quantization(OnnxRuntimeInt8, ir.Model.clone, _write_converted)

    def weight_quantization(self, precision: str) -> WeightQuantization:
        assert self.lowering_target is not None
        if self.weight_writer is None:
            return super().weight_quantization(precision)
        lowest = LOWEST_OPSETS.get(precision, LOWEST_OPSET)
        if self.lowering_target.opset < lowest:
            if self._is_opset_given:
                message = f"{precision} needs opset {lowest} or higher, and not {self.lowering_target.opset}."
                raise UsageError(message, hint="Leave out the opset, or use another --precision.")
            self.lowering_target = dataclasses.replace(self.lowering_target, opset=lowest)
        return WeightQuantization(self.weight_writer, ir.Model.clone, _write_converted)


def at_opset(opset: int | None) -> OpsetTarget:
    """Returns the lowering target for `--opset`."""
    if opset is None:
        return OpsetTarget(CANONICAL_OPSET)
    newest = onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or not LOWEST_OPSET <= opset <= newest:
        raise UsageError(f"The opset must be from {LOWEST_OPSET} to {newest}, not {opset!r}.")
    return OpsetTarget(opset)


def _write_converted(model: ir.Model, path: Path, interface: Interface) -> None:
    ir.external_data.load_to_model(model)
    with tied_weights.stored_once(model.graph):
        _write_with_metadata(model, path, interface)


def _write_with_metadata(model: ir.Model, path: Path, interface: Interface) -> None:
    model.metadata_props[METADATA_KEY] = write_metadata(interface)
    write(model, path)


def write(model: ir.Model, path: Path) -> None:
    """Writes the model with the IR version of its opset's time, as a runtime rejects one that is newer than itself."""
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    model.ir_version = max(onnx.helper.find_min_ir_version_for([opset]), _LOWEST_IR_VERSION)
    model.producer_name = "torchferry"
    model.producer_version = None
    ir.external_data.load_to_model(model)
    if model.ir_version < _IR_VERSION_WITH_NODE_METADATA:
        _drop_node_metadata(model)
    _unname_inner_sizes(model)
    if files.weight_bytes(model) > files.LARGEST_FILE:
        streaming.save_with_data_file(model, path, f"{path.name}.data")
    else:
        streaming.save(model, path)


def _drop_node_metadata(model: ir.Model) -> None:
    """A source line that torch's exporter left in a node's metadata moves to its doc string."""
    for node in model.graph.all_nodes():
        if node.metadata_props:
            node.doc_string = source_line(node) or node.doc_string
            node.metadata_props.clear()
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                value.metadata_props.clear()
    model.graph.metadata_props.clear()


def _unname_inner_sizes(model: ir.Model) -> None:
    """Removes the names of dynamic sizes from all but the graph's inputs and outputs.

    Told which tensors have one size, ONNX Runtime plans to reuse buffers that have left the cache, and is slower.
    One exception is Slice at opset 10, whose shape inference gives a sliced axis the name that it had before,
    unless the file states another. The other is a residual, which a convolution adds only if it is known to fit.
    """
    residual_terms = {term for add in nodes_of(model, "Add") if _adds_to_convolution(add) for term in add.inputs}
    for node in model.graph.all_nodes():
        needs_names = node.op_type == "Slice" and model.opset_imports[""] == 10
        for value in node.outputs:
            if value.shape is None or value.is_graph_output() or value in residual_terms:
                continue
            sizes: list[int | str | None] = []
            for axis, size in enumerate(value.shape):
                if isinstance(size, int):
                    sizes.append(size)
                elif needs_names:
                    sizes.append(f"{value.name}_{axis}")
                else:
                    sizes.append(None)
            value.shape = ir.Shape(sizes)


def _adds_to_convolution(add: Any) -> bool:
    if add.domain:
        return False
    x, y = add.inputs
    return x.shape == y.shape and any(made_by(term, "Conv") for term in add.inputs)


def check(path: Path, model: ir.Model | None = None) -> None:
    """Raises ConversionError for an invalid file. Given the file's `model`, it does not read the weights again."""
    if model is not None and _has_custom_node_without_domain(model):
        return  # The checker rejects any such node, but the user asked for it.
    try:
        checked = path if model is None else streaming.without_weights(model)
        onnx.checker.check_model(checked, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ConversionError(f"The graph is not valid ONNX. {describe_exception(error)}") from error


def _has_custom_node_without_domain(model: ir.Model) -> bool:
    return any(not node.domain and not onnx.defs.has(node.op_type) for node in model.graph.all_nodes())
