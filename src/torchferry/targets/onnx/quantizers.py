"""fp16 and int8 for ONNX."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant, constant_value
from torchferry.quantize.fp16 import LARGEST_FP16, as_fp16
from torchferry.quantize.int8 import Int8
from torchferry.quantize.quantizer import Quantizer, Ranges, T, new_node, put_before

_TINY = float(np.finfo(np.float16).smallest_normal)
_SUMS = {"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd"}
_PASSING = {"Sqrt", "Reciprocal", "Pow", "Expand", "Reshape", "Unsqueeze", "Floor", "Clip"}


class OnnxFp16(Quantizer):
    """All that is computed from the inputs' values, unless it comes near float16's limit. Positions stay float32."""

    _EXACT: ClassVar = {"Cast", "CumSum", "GridSample", "If", "Loop", "NonMaxSuppression", "Range", "RoiAlign", "TopK"}

    def __init__(self, model: ir.Model, ranges: Ranges) -> None:
        super().__init__(model, ranges)
        self._live = set(model.graph.inputs)
        for node in model.graph:
            if node.op_type in ("If", "Loop") or (node.op_type != "Shape" and self._live.intersection(node.inputs)):
                self._live.update(node.outputs)
        #: Values that may be too small or too large for float16 at other inputs. What makes or reads one stays float32.
        self._delicate: set[Value] = set()
        for node in model.graph:
            tiny = any(
                x.size == 1 and 0 < abs(x.item()) < _TINY for x in map(constant_value, node.inputs) if x is not None
            )
            is_open = node.op_type in _SUMS and not (node.inputs[0].shape and node.inputs[0].shape.is_static())  # type: ignore[union-attr]
            is_position = node.outputs[0] not in self._live and node.outputs[0].dtype == T.FLOAT
            if (
                tiny
                or is_open
                or is_position
                or (node.op_type in _PASSING and self._delicate.intersection(node.inputs))
            ):
                self._delicate.update(node.outputs)

    def _data(self, node: Any) -> list[int]:
        """The inputs that have the type of the result."""
        opset = self.model.opset_imports[""]
        variable = operators.schema(node.op_type, opset).outputs[0].type_str
        types = {index: operators.input_type(node.op_type, index, opset) for index, x in enumerate(node.inputs) if x}
        return [index for index, (name, allowed) in types.items() if name == variable and T.FLOAT16 in allowed]

    def can_narrow(self, node: Any) -> bool:
        y, is_standard = node.outputs[0], not node.domain and onnx.defs.has(node.op_type)
        if not is_standard or node.op_type in self._EXACT or y not in self._live or y.dtype != T.FLOAT:
            return False
        data = [node.inputs[index] for index in self._data(node)]
        if self._delicate.intersection([*data, y]):
            return False
        bounds = [
            self.range_of(x) if (array := constant_value(x)) is None else array[np.isfinite(array)] for x in (*data, y)
        ]
        fits = all(each is not None and np.abs(each).max(initial=0) < LARGEST_FP16 / 4 for each in bounds)
        return bool(data) and fits and node.op_type != "BatchNormalization"

    def rewrite(self, node: Any, is_chosen: bool) -> None:
        for index in self._data(node) if is_chosen else ():
            if (x := node.inputs[index]) not in self.narrow:
                is_fixed = x.const_value is not None
                self.narrow[x] = as_fp16(x) if is_fixed else put_before(node, "Cast", [x], T.FLOAT16, to=T.FLOAT16)
            node.replace_input_with(index, self.narrow[x])
        for y in [y for y in node.outputs if is_chosen and y.dtype == T.FLOAT]:
            y.type = ir.TensorType(T.FLOAT16)
            self.restore(y, back := new_node(node, "Cast", [y], T.FLOAT, to=T.FLOAT))
            self.narrow[back.outputs[0]] = y


class OnnxInt8(Int8):
    """QuantizeLinear and DequantizeLinear around float operators, which runtimes fuse into integer ones."""

    WEIGHTED: ClassVar = {"Conv", "Gemm", "MatMul"}
    MOVING: ClassVar = {"MaxPool", "Flatten", "Reshape"}
    MIXING: ClassVar = {"Add", "GlobalAveragePool"}
    dtype = T.UINT8  # for the weights too: with signed ones, sums saturate on x86 without VNNI, and only there

    def axis(self, node: Any) -> int:
        return 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else len(node.inputs[1].shape) - 1

    def can_narrow(self, node: Any) -> bool:
        return super().can_narrow(node) and (node.op_type == "Conv" or len(node.inputs[1].shape) == 2)

    def _step(self, node: ir.Node, op_type: str, x: Value, scale: Any, dtype: T) -> ir.Node:
        step, zero, axis = scale
        operands, attrs = [x, constant(np.asarray(step)), constant(zero)], {"axis": axis} if np.ndim(step) else {}
        made = new_node(node, op_type, operands, dtype, **attrs)
        made.outputs[0].meta["scale"] = scale
        return made

    def quantised(self, node: ir.Node, x: Value, scale: Any) -> Value:
        node.prepend(made := self._step(node, "QuantizeLinear", x, scale, self.dtype))
        return made.outputs[0]

    def read(self, node: ir.Node, x: Value) -> Value:
        node.prepend(made := self._step(node, "DequantizeLinear", x, x.meta["scale"], T.FLOAT))
        return made.outputs[0]

    def finish(self, node: Any, scale: Any) -> None:
        """Products of matrices can give floats. A ReLU that follows is part of the rounding, which starts at 0."""
        y, readers = node.outputs[0], node.outputs[0].consumers()
        if node.op_type in ("Gemm", "MatMul") or y.is_graph_output():
            return
        if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip") and readers[0].graph is node.graph:
            y = readers[0].outputs[0]
        down = self._step(node, "QuantizeLinear", y, scale := scale or self.scale_of(y), self.dtype)
        self.restore(y, down, up := self._step(node, "DequantizeLinear", down.outputs[0], scale, T.FLOAT))
        self.narrow[up.outputs[0]] = down.outputs[0]
