"""Writes ONNX for `cv2.dnn`. It is verified in the installed OpenCV, and lowered to what both 4 and 5 compute rightly.

`supported_ops.py` has the tables, `barriers.py` keeps OpenCV from fusing the wrong nodes, and `versions.py` finds what
only OpenCV 5 can do.
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.graph.builder import Builder
from torchferry.lower import EngineTarget, scaled_sizes
from torchferry.optimize.patterns import nodes_of
from torchferry.quantize.quantizer import Quantization
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.onnx.backend import OnnxBackend
from torchferry.targets.opencv import barriers, constants, supported_ops, versions


class OpenCvBackend(OnnxBackend):
    """The backend of `--for opencv`."""

    written_for = "opencv"
    #: OpenCV does not check every index.
    can_fail = False
    weight_writer = None

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(supported_ops.OPENCV, runtime)

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        self.lowering_target = lowering_target_for(model)
        if not imported:
            scaled_sizes.compute_in_integers(model)
        super().lower(model, imported, diagnostics)
        if self.lowering_target is supported_ops.OPENCV:
            constants.fold_constants(model)
            constants.store_booleans_as_floats(model)
        _make_counters_scalar(model)
        barriers.break_chains(model)
        warning = versions.warning_for_4(model)
        if warning is not None:
            diagnostics.warn(warning)

    def quantization(self, precision: str) -> Quantization:
        hint = "To compute in fp16, call net.setPreferableTarget with one of OpenCV's FP16 targets."
        raise UsageError("--precision is not for OpenCV, whose releases 4 and 5 read no such file alike.", hint=hint)


def lowering_target_for(model: ir.Model) -> EngineTarget:
    return supported_ops.OPENCV_5 if versions.is_for_5_alone(model) else supported_ops.OPENCV


def _make_counters_scalar(model: ir.Model) -> None:
    """OpenCV gives the body of a Loop the number of the iteration as a 1x1 matrix."""
    for loop in nodes_of(model, "Loop"):
        body = loop.attributes.get_graph("body")
        counter = body.inputs[0]
        uses = list(counter.uses())
        if uses:
            op = Builder(body[0])
            scalar = op.Reshape(counter, op.shape())
            for reader, index in uses:
                reader.replace_input_with(index, scalar)
