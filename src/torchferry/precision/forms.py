"""Rewrites chosen layers of a target's final graph to compute on narrower numbers."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.graph import editing, operators
from torchferry.graph.builder import Builder, Value, constant, known

T = ir.DataType
#: The least and the greatest value of each tensor, by its name, over the calibration inputs.
Ranges = Mapping[str, tuple[float, float]]
_HALF = float(np.finfo(np.float16).max)


def name_of(node: ir.Node) -> str:
    return str(node.outputs[0].name)


def _node(anchor: ir.Node, op_type: str, inputs: list[Any], dtype: T, **attrs: Any) -> ir.Node:
    node = Builder(anchor).like_anchor(op_type, inputs, attrs)
    node.outputs[0].type, node.outputs[0].shape = ir.TensorType(dtype), inputs[0].shape
    return node


def _before(anchor: ir.Node, op_type: str, inputs: list[Any], dtype: T, **attrs: Any) -> Value:
    anchor.prepend(node := _node(anchor, op_type, inputs, dtype, **attrs))
    return node.outputs[0]


class Form(abc.ABC):
    """Each narrow result is also converted back for its other readers. Most of those conversions end up unused."""

    def __init__(self, model: ir.Model, ranges: Ranges) -> None:
        self.model, self.ranges = model, ranges
        #: The narrow twin of each float value that has one.
        self.narrow: dict[Value, Value] = {}

    @abc.abstractmethod
    def can_narrow(self, node: Any) -> bool: ...

    @abc.abstractmethod
    def rewrite(self, node: Any, is_chosen: bool) -> None: ...

    def layers(self) -> list[ir.Node]:
        return [node for node in self.model.graph if self.can_narrow(node)]

    def applied(self, chosen: Collection[str]) -> ir.Model:
        for node, name in [(node, name_of(node)) for node in self.model.graph]:
            if node.graph is not None:
                self.rewrite(node, name in chosen)
        editing.tidy(self.model)
        return self.model

    def range_of(self, value: Value) -> tuple[float, float] | None:
        """TFLite's last tensors bear the names of the outputs."""
        copies = [use.node.outputs[0] for use in value.uses() if use.node.op_type == "Identity"]
        return next((self.ranges[str(x.name)] for x in (value, *copies) if x.name in self.ranges), None)

    def restore(self, old: Value, *chain: ir.Node) -> None:
        """`chain` follows the node that makes `old`, and ends in a float that takes its place and its name."""
        new, readers, graph = (
            chain[-1].outputs[0],
            [use for use in old.uses() if use.node not in chain],
            self.model.graph,
        )
        graph.insert_after(old.producer(), chain)  # type: ignore[arg-type]
        for node, index in readers:
            node.replace_input_with(index, new)
        for index in [index for index, output in enumerate(graph.outputs) if output is old]:
            graph.outputs[index] = new
        new.name, old.name = old.name, f"{old.name}_narrow"


class HalfOnnx(Form):
    """All that is computed from the inputs' values, unless it comes near float16's limit. Positions stay float32."""

    _EXACT: ClassVar = {"Cast", "CumSum", "GridSample", "If", "Loop", "NonMaxSuppression", "Range", "RoiAlign", "TopK"}

    def __init__(self, model: ir.Model, ranges: Ranges) -> None:
        super().__init__(model, ranges)
        self._live = set(model.graph.inputs)
        for node in model.graph:
            if node.op_type in ("If", "Loop") or (node.op_type != "Shape" and self._live.intersection(node.inputs)):
                self._live.update(node.outputs)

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
        bounds = [self.range_of(x) if (array := known(x)) is None else array[np.isfinite(array)] for x in (*data, y)]
        fits = all(each is not None and np.abs(each).max(initial=0) < _HALF / 4 for each in bounds)
        return bool(data) and fits and node.op_type != "BatchNormalization"

    def rewrite(self, node: Any, is_chosen: bool) -> None:
        for index in self._data(node) if is_chosen else ():
            if (x := node.inputs[index]) not in self.narrow:
                is_fixed = x.const_value is not None
                self.narrow[x] = _halved(x) if is_fixed else _before(node, "Cast", [x], T.FLOAT16, to=T.FLOAT16)
            node.replace_input_with(index, self.narrow[x])
        for y in [y for y in node.outputs if is_chosen and y.dtype == T.FLOAT]:
            y.type = ir.TensorType(T.FLOAT16)
            self.restore(y, back := _node(node, "Cast", [y], T.FLOAT, to=T.FLOAT))
            self.narrow[back.outputs[0]] = y


def _halved(x: Any) -> Value:
    half = constant(x.const_value.numpy().astype(np.float16))
    half.name = x.name and f"{x.name}_fp16"
    return half


class HalfLite(Form):
    """Weights alone, which is what fp16 means in TFLite. A delegate that has the arithmetic then uses it."""

    def _weights(self, node: Any) -> list[int]:
        arrays = {index: known(x) for index, x in enumerate(node.inputs) if x and x.dtype == T.FLOAT}
        return [index for index, x in arrays.items() if x is not None and x.size > 64 and np.abs(x).max() < _HALF]

    def can_narrow(self, node: Any) -> bool:
        return bool(self._weights(node))

    def rewrite(self, node: Any, is_chosen: bool) -> None:
        for index in self._weights(node) if is_chosen else ():
            if (x := node.inputs[index]) not in self.narrow:
                self.narrow[x] = _before(node, "Dequantize", [_halved(x)], T.FLOAT)
            node.replace_input_with(index, self.narrow[x])


class Whole(Form):
    """int8 weights by channel, and 8-bit activations by tensor. Pooling and sums between such layers follow."""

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
        wholes = [
            np.rint(array / np.expand_dims(steps, others)).astype(np.int8),
            np.rint(offsets / (steps * step)).astype(np.int32),
        ]
        twins = list(map(constant, wholes))
        for twin, whole, scales, along in zip(twins, wholes, (steps, steps * np.float32(step)), (axis, 0)):
            twin.meta["scale"] = scales, np.zeros(len(scales), whole.dtype), along
        twins[0].name = weight.name and f"{weight.name}_int8"
        return twins


class WholeOnnx(Whole):
    """QuantizeLinear and DequantizeLinear around float operators, which runtimes fuse into integer ones."""

    WEIGHTED: ClassVar = {"Conv", "Gemm", "MatMul"}
    MOVING: ClassVar = {"MaxPool", "Flatten", "Reshape"}
    MIXING: ClassVar = {"Add", "GlobalAveragePool"}
    dtype = T.UINT8

    def axis(self, node: Any) -> int:
        return 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else len(node.inputs[1].shape) - 1

    def can_narrow(self, node: Any) -> bool:
        return super().can_narrow(node) and (node.op_type == "Conv" or len(node.inputs[1].shape) == 2)

    def _step(self, node: ir.Node, op_type: str, x: Value, scale: Any, dtype: T) -> ir.Node:
        step, zero, axis = scale
        operands, attrs = [x, constant(np.asarray(step)), constant(zero)], {"axis": axis} if np.ndim(step) else {}
        made = _node(node, op_type, operands, dtype, **attrs)
        made.outputs[0].meta["scale"] = scale
        return made

    def quantised(self, node: ir.Node, x: Value, scale: Any) -> Value:
        node.prepend(made := self._step(node, "QuantizeLinear", x, scale, self.dtype))
        return made.outputs[0]

    def read(self, node: ir.Node, x: Value) -> Value:
        node.prepend(made := self._step(node, "DequantizeLinear", x, x.meta["scale"], T.FLOAT))
        return made.outputs[0]

    def finish(self, node: Any, scale: Any) -> None:
        """Products of matrices can give floats. A ReLU that follows is part of the rounding, whose range starts at 0."""
        y, readers = node.outputs[0], node.outputs[0].consumers()
        if node.op_type in ("Gemm", "MatMul") or y.is_graph_output():
            return
        if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip") and readers[0].graph is node.graph:
            y = readers[0].outputs[0]
        down = self._step(node, "QuantizeLinear", y, scale := scale or self.scale_of(y), self.dtype)
        self.restore(y, down, up := self._step(node, "DequantizeLinear", down.outputs[0], scale, T.FLOAT))
        self.narrow[up.outputs[0]] = down.outputs[0]


class WholeLite(Whole):
    WEIGHTED: ClassVar = {"Conv2D", "DepthwiseConv2D", "FullyConnected"}
    MOVING: ClassVar = {"MaxPool2D", "Pad", "Reshape"}
    MIXING: ClassVar = {"Add", "Mean"}
    dtype = T.INT8

    def axis(self, node: Any) -> int:
        return 3 if node.op_type == "DepthwiseConv2D" else 0

    def quantised(self, node: ir.Node, x: Value, scale: Any) -> Value:
        y = _before(node, "Quantize", [x], self.dtype)
        y.meta["scale"] = scale
        return y

    def read(self, node: ir.Node, x: Value) -> Value:
        return x

    def finish(self, node: Any, scale: Any) -> None:
        y = node.outputs[0]
        y.type, y.meta["scale"] = ir.TensorType(self.dtype), scale or self.scale_of(y)
        self.restore(y, up := _node(node, "Dequantize", [y], T.FLOAT))
        self.narrow[up.outputs[0]] = y


FORMS: dict[tuple[str | None, str], type[Form]] = {
    (".onnx", "fp16"): HalfOnnx, (".onnx", "int8"): WholeOnnx, (".tflite", "fp16"): HalfLite, (".tflite", "int8"): WholeLite,
}  # fmt: skip
