"""fp16 for OpenVINO, where it means smaller weights. The device chooses the type that it computes in."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.quantize.fp16 import LARGEST_FP16, as_fp16
from torchferry.quantize.quantizer import Quantizer, put_before

#: The layers whose constants are weights. Those of others are often positions or limits, which need all their digits.
_WEIGHTED_OPS = {"Conv", "ConvTranspose", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}


class Fp16Weights(Quantizer):
    """Stores weights in float16, each followed by a Cast, which is the form of OpenVINO's own compressed files."""

    def can_quantize(self, node: ir.Node) -> bool:
        return node.op_type in _WEIGHTED_OPS and any(map(_fits_fp16, node.inputs))

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        if not is_chosen:
            return
        for index, weight in enumerate(node.inputs):
            if weight is None or not _fits_fp16(weight):
                continue
            if weight not in self.quantized_copies:
                float32 = ir.DataType.FLOAT
                self.quantized_copies[weight] = put_before(node, "Cast", [as_fp16(weight)], float32, to=float32)
            node.replace_input_with(index, self.quantized_copies[weight])


def _fits_fp16(value: Value | None) -> bool:
    array = constant_value(value)
    return array is not None and array.dtype == np.float32 and bool(np.abs(array).max(initial=0) <= LARGEST_FP16)
