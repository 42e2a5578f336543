"""int8, for ONNX and for TFLite."""

from __future__ import annotations

import abc
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant
from torchferry.quantize.quantizer import Quantizer, T, new_node, put_before


class Int8(Quantizer):
    """Weights are scaled by channel, and activations by tensor. Pooling and sums between such layers follow."""

    WEIGHTED: ClassVar[set[str]]
    #: These keep their input's scale; those need one of their own.
    MOVING: ClassVar[set[str]]
    MIXING: ClassVar[set[str]]
    dtype: ClassVar[T]

    @abc.abstractmethod
    def axis(self, node: Any) -> int:
        """That of the weight which the result's channels follow."""

    @abc.abstractmethod
    def quantised(self, node: ir.Node, x: Value, scale: Any) -> Value: ...

    @abc.abstractmethod
    def read(self, node: ir.Node, x: Value) -> Value:
        """What a narrow layer takes for a narrow value."""

    @abc.abstractmethod
    def finish(self, node: Any, scale: Any) -> None:
        """Makes the result narrow: with this scale and zero point, or else with those of its range."""

    def can_narrow(self, node: Any) -> bool:
        if node.op_type not in self.WEIGHTED or node.inputs[0].dtype != T.FLOAT:
            return False
        x, weight, *bias = node.inputs
        is_fixed = all(each is None or each.const_value is not None for each in (weight, *bias))
        is_plain = is_fixed and len(weight.shape) > 1 and all(each is None or len(each.shape) == 1 for each in bias)
        return is_plain and None not in (self.range_of(x), self.range_of(node.outputs[0]))

    def scale_of(self, x: Value) -> tuple[Any, Any, int]:
        low, high = self.range_of(x) or (0, 0)
        step, limits = max(max(high, 0) - min(low, 0), 1e-6) / 255, np.iinfo(self.dtype.numpy())
        return np.float32(step), np.asarray(limits.min + round(-min(low, 0) / step), limits.dtype), 0

    def rewrite(self, node: Any, is_chosen: bool) -> None:
        data = [x for x in node.inputs if x and x.dtype == T.FLOAT]
        follows = node.op_type in self.MOVING | self.MIXING and data and all(x in self.narrow for x in data)
        if not (is_chosen or (follows and self.range_of(node.outputs[0]) and node.outputs[0].dtype == T.FLOAT)):
            return
        if data[0] not in self.narrow:
            self.narrow[data[0]] = self.quantised(node, data[0], self.scale_of(data[0]))
        given = self.narrow[data[0]].meta["scale"]
        twins = dict(zip(data[1:], self._weights(node, given[0], *data[1:]))) if is_chosen else {}
        for index, x in enumerate(node.inputs):
            if x in data:
                node.replace_input_with(index, self.read(node, twins.get(x) or self.narrow[x]))
        self.finish(node, given if node.op_type in self.MOVING else None)

    def _weights(self, node: Any, step: float, weight: Any, bias: Any = None) -> list[Value]:
        array, axis = weight.const_value.numpy(), self.axis(node)
        others = tuple(each for each in range(array.ndim) if each != axis)
        offsets = np.zeros(array.shape[axis]) if bias is None else bias.const_value.numpy()
        steps = np.maximum(np.abs(array).max(others) / 127, np.abs(offsets) / step / 2**30)  # so that the bias fits
        steps = np.maximum(steps, 1e-12).astype(np.float32)
        middle = np.iinfo(self.dtype.numpy()).min + 128
        wholes = [
            (np.rint(array / np.expand_dims(steps, others)) + middle).astype(self.dtype.numpy()),
            np.rint(offsets / (steps * step)).astype(np.int32),
        ]
        twins = list(map(constant, wholes))
        twins[0].meta["scale"] = steps, np.full(len(steps), middle, wholes[0].dtype), axis
        twins[1].meta["scale"] = steps * np.float32(step), np.zeros(len(steps), np.int32), 0
        twins[0].name = weight.name and f"{weight.name}_int8"
        return twins


class Int8Onnx(Int8):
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


class Int8Lite(Int8):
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
