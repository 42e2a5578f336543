"""fp16 and int8 for TFLite."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.quantize.fp16 import LARGEST_FP16, as_fp16
from torchferry.quantize.int8 import Int8
from torchferry.quantize.quantizer import Quantizer, T, new_node, put_before


class TFLiteFp16(Quantizer):
    """Weights alone, which is what fp16 means in TFLite. A delegate that has the arithmetic then uses it."""

    def _weights(self, node: Any) -> list[int]:
        arrays = {index: constant_value(x) for index, x in enumerate(node.inputs) if x and x.dtype == T.FLOAT}
        return [
            index for index, x in arrays.items() if x is not None and x.size > 64 and np.abs(x).max() < LARGEST_FP16
        ]

    def can_narrow(self, node: Any) -> bool:
        return bool(self._weights(node))

    def rewrite(self, node: Any, is_chosen: bool) -> None:
        for index in self._weights(node) if is_chosen else ():
            if (x := node.inputs[index]) not in self.narrow:
                self.narrow[x] = put_before(node, "Dequantize", [as_fp16(x)], T.FLOAT)
            node.replace_input_with(index, self.narrow[x])


class TFLiteInt8(Int8):
    WEIGHTED: ClassVar = {"Conv2D", "DepthwiseConv2D", "FullyConnected"}
    MOVING: ClassVar = {"MaxPool2D", "Pad", "Reshape"}
    MIXING: ClassVar = {"Add", "Mean"}
    dtype = T.INT8

    def axis(self, node: Any) -> int:
        return 3 if node.op_type == "DepthwiseConv2D" else 0

    def quantised(self, node: ir.Node, x: Value, scale: Any) -> Value:
        y = put_before(node, "Quantize", [x], self.dtype)
        y.meta["scale"] = scale
        return y

    def read(self, node: ir.Node, x: Value) -> Value:
        return x

    def finish(self, node: Any, scale: Any) -> None:
        y = node.outputs[0]
        y.type, y.meta["scale"] = ir.TensorType(self.dtype), scale or self.scale_of(y)
        self.restore(y, up := new_node(node, "Dequantize", [y], T.FLOAT))
        self.narrow[up.outputs[0]] = y
