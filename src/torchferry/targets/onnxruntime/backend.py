"""Writes ONNX for ONNX Runtime alone, with that runtime's own fused operators."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import Interface
from torchferry.runtimes.runner import Runner
from torchferry.targets.onnx.backend import OnnxBackend
from torchferry.targets.onnxruntime import fusions
from torchferry.targets.onnxruntime.far_scores import raise_far_scores
from torchferry.targets.onnxruntime.heads import DOMAIN
from torchferry.targets.onnxruntime.mlps import convolve_mlps
from torchferry.targets.onnxruntime.weight_forms import OnnxRuntimeWeights


class OnnxRuntimeBackend(OnnxBackend):
    """The backend of `--for onnxruntime`. It applies `fusions`, and then lowers as for any ONNX file."""

    weight_writer = OnnxRuntimeWeights

    def fuse(self, model: ir.Model, is_tuned: bool) -> None:
        fusions.fuse(model, in_float32=is_tuned)
        fusions.drop_round_trips(model)
        if is_tuned:
            raise_far_scores(model)

    def tune(self, model: ir.Model) -> None:
        convolve_mlps(model)

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        # Lowering removes this import again if no node uses it.
        model.opset_imports[DOMAIN] = 1
        super().lower(model, imported, diagnostics)
        if DOMAIN in model.opset_imports:
            diagnostics.note(f"It holds operators of {DOMAIN}, which only ONNX Runtime has.")
        elif imported:
            diagnostics.note("Only a PyTorch model gets ONNX Runtime's own operators, so this file has standard ones.")

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        """Tied weights are fused only in the file, as quantization needs the graph with its plain products."""
        if DOMAIN in model.opset_imports:
            model = fusions.with_tied_products(model)
        super().write(model, path, interface, runner)
