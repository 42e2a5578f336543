"""Writes TFLite files: lower, lay out as NHWC, translate, fuse, and serialize."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError
from torchferry.core.interface import Interface, write_metadata
from torchferry.graph.origins import source_line
from torchferry.quantize.quantizer import Quantization
from torchferry.quantize.weights import WeightQuantization
from torchferry.runtimes.runner import Runner
from torchferry.targets.tensorflow.backend import ChannelsLastBackend
from torchferry.targets.tflite import branch_inputs, narrowing, operators, own_scales, supported_ops
from torchferry.targets.tflite.quantizers import TFLiteFp16, TFLiteInt8
from torchferry.targets.tflite.weight_forms import TFLiteWeights


class TFLiteBackend(ChannelsLastBackend):
    """Writes a graph as a TFLite flatbuffer, with no need of TensorFlow."""

    lowering_target = supported_ops.LITE
    suffix = ".tflite"

    #: The nodes of the file that was written last, in the order in which LiteRT numbers them.
    _nodes: list[ir.Node]
    #: The inputs of that file that hold state.
    _state_inputs: Sequence[str] = ()
    #: The scales of the weights, if the model was quantized in PyTorch.
    _weight_scales: list[np.ndarray] | None = None

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """The QDQ nodes of an existing file become float arithmetic, since it is verified with float tolerances."""
        if not imported and any(node.op_type in own_scales.QUANTIZED_OPS for node in model.graph.all_nodes()):
            self._weight_scales = own_scales.keep_roundings(model)
            self.lowering_target = supported_ops.LITE_WITH_ROUNDINGS
        narrowing.bound_indices(model)
        super().lower(model, imported, diagnostics)

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        self._state_inputs = [pair["input"] for pair in interface.state]
        self._save(self._final_graph(model), path, interface)

    def quantization(self, precision: str) -> Quantization:
        quantizer = TFLiteFp16 if precision == "fp16" else TFLiteInt8
        return Quantization(quantizer, self._final_graph, self._save)

    def weight_quantization(self, precision: str) -> WeightQuantization:
        if precision != "int8-dynamic":
            return super().weight_quantization(precision)
        return WeightQuantization(TFLiteWeights, self._final_graph, self._save)

    def locate(self, error: MismatchError) -> None:
        """LiteRT gives only a node's number. A delegate's own node is numbered after all of ours."""
        numbers = re.findall(r"Node number (\d+)", error.message)
        if not numbers:
            return
        number = int(numbers[-1])
        if number < len(self._nodes):
            node = self._nodes[number]
            error.where = f"{source_line(node) or ''} (node '{node.name}')".strip()
        if error.changed_axes:
            axes = " and ".join(repr(axis) for axis in error.changed_axes)
            error.hint = f"TFLite cannot follow {axes} there. Leave that out of --dynamic, to fix its size."

    def _final_graph(self, model: ir.Model) -> ir.Model:
        translated = self.translated(model, operators.rules)
        narrowing.narrow(translated, self.lowering_target)
        operators.fuse(translated)
        if self._weight_scales is not None:
            own_scales.compute_in_int8(translated, self._weight_scales)
            own_scales.store_weights_in_int8(translated, self._weight_scales)
        branch_inputs.defer_shape_checks(translated, self._state_inputs, self.lowering_target)
        operators.keep_branches_dynamic(translated)
        operators.keep_loops_dynamic(translated, self.lowering_target)
        operators.copy_empty_outputs(translated, model, self.lowering_target)
        return translated

    def _save(self, model: ir.Model, path: Path, interface: Interface) -> None:
        # It imports LiteRT's schema, which is an extra. `check --for tflite` works without that.
        from torchferry.targets.tflite import flatbuffer

        file = flatbuffer.TFLiteFile(model.graph, interface.example)
        file.save(path, write_metadata(interface, with_ports=True))
        self._nodes = file.main.nodes
