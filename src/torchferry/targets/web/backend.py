"""Writes ONNX for onnxruntime-web. Its WebAssembly provider has the kernels of ONNX Runtime, so little differs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.graph import editing
from torchferry.graph.builder import Builder
from torchferry.graph.operators import CANONICAL_OPSET
from torchferry.lower import OpsetTarget
from torchferry.optimize.patterns import made_by, nodes_of
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.onnx.backend import OnnxBackend
from torchferry.targets.onnxruntime.weight_forms import OnnxRuntimeWeights


@dataclass(frozen=True)
class _WebTarget(OpsetTarget):
    """An ordinary opset, which messages call by the runtime's name."""

    def __str__(self) -> str:
        return "onnxruntime-web"


class WebBackend(OnnxBackend):
    """The backend of `--for web`."""

    written_for = "web"
    #: WebGPU has kernels for these operators too.
    weight_writer = OnnxRuntimeWeights

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(_WebTarget(CANONICAL_OPSET), runtime)

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        super().lower(model, imported, diagnostics)
        for pool in nodes_of(model, "MaxPool", "AveragePool"):
            _keep_pad_apart(made_by(pool.inputs[0], "Pad"))
        editing.clean_up(model)


def _keep_pad_apart(pad: Any) -> None:
    """The runtime merges a Pad of zeros into the pool after it, whose own padding is not zeros and does not count.

    It leaves alone a Pad that lists its axes.
    """
    if pad is None or len(pad.inputs) > 3 or pad.inputs[0].shape is None:
        return
    x, pads, *_ = pad.inputs
    value = pad.inputs[2] if len(pad.inputs) > 2 else None
    axes = list(range(len(x.shape)))
    editing.replace(pad, [Builder(pad).Pad(x, pads, value, axes, mode=pad.attributes.get_string("mode"))])
