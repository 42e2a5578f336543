"""Rewrites an ONNX graph to fp16 or int8. `quantize/quantizer.py` and `quantize/int8.py` explain the scheme."""

from __future__ import annotations

from collections.abc import Collection
from typing import ClassVar

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant, constant_value
from torchferry.quantize import convolutions
from torchferry.quantize.fp16 import LARGEST_FP16, as_fp16
from torchferry.quantize.int8 import Int8Quantizer, QuantizationParameters, parameters_of, set_parameters
from torchferry.quantize.quantizer import Quantizer, Ranges, input_of, new_node, put_before

_FLOAT = ir.DataType.FLOAT
_FLOAT16 = ir.DataType.FLOAT16

_SMALLEST_NORMAL_FP16 = float(np.finfo(np.float16).smallest_normal)
#: A value may be float16 only if calibration saw it stay below this, which leaves room for larger inputs.
_LARGEST_CALIBRATED = LARGEST_FP16 / 4

#: Control flow, and operators that work on positions, ranks or statistics, for which float16 has too few digits.
_ALWAYS_FLOAT32_OPS = {
    "BatchNormalization", "Cast", "CumSum", "GridSample", "If", "Loop", "NonMaxSuppression", "Range", "RoiAlign",
    "TopK",
}  # fmt: skip
#: Their results grow with the number of elements.
_ACCUMULATING_OPS = {"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd"}
#: If float16 is unsafe for an input of one of these, it is so for the result too.
_PROPAGATING_OPS = {"Sqrt", "Reciprocal", "Pow", "Expand", "Reshape", "Unsqueeze", "Floor", "Clip"}


class OnnxFp16(Quantizer):
    """Computes in float16 what depends on the inputs' values, unless it may leave float16's range.

    Positions, such as a grid that is computed from the sizes alone, stay in float32.
    """

    def __init__(self, model: ir.Model, ranges: Ranges) -> None:
        super().__init__(model, ranges)
        self._input_dependent = _input_dependent_values(model.graph)
        #: A node that makes or reads one of these stays in float32.
        self._unsafe = _unsafe_values(model.graph, self._input_dependent)

    def can_quantize(self, node: ir.Node) -> bool:
        is_standard = not node.domain and onnx.defs.has(node.op_type)
        if not is_standard or node.op_type in _ALWAYS_FLOAT32_OPS:
            return False
        y = node.outputs[0]
        if y not in self._input_dependent or y.dtype != _FLOAT:
            return False
        operands = [input_of(node, index) for index in self._data_indices(node)]
        if not operands or self._unsafe.intersection([*operands, y]):
            return False
        return all(self._is_in_range(value) for value in (*operands, y))

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        if not is_chosen:
            return
        for index in self._data_indices(node):
            node.replace_input_with(index, self._fp16_copy(node, input_of(node, index)))
        for y in node.outputs:
            if y.dtype == _FLOAT:
                y.type = ir.TensorType(_FLOAT16)
                cast = new_node(node, "Cast", [y], _FLOAT, to=_FLOAT)
                self.convert_back(y, cast)
                self.quantized_copies[cast.outputs[0]] = y

    def _fp16_copy(self, reader: ir.Node, x: Value) -> Value:
        if x in self.quantized_copies:
            return self.quantized_copies[x]
        is_constant = x.const_value is not None
        copy = as_fp16(x) if is_constant else put_before(reader, "Cast", [x], _FLOAT16, to=_FLOAT16)
        self.quantized_copies[x] = copy
        return copy

    def _data_indices(self, node: ir.Node) -> list[int]:
        """Returns the positions of the inputs that share the result's type variable, if that allows float16."""
        opset = self.model.opset_imports[""]
        result_variable = operators.schema(node.op_type, opset).outputs[0].type_str
        indices = []
        for index, x in enumerate(node.inputs):
            if x is None:
                continue
            variable, allowed = operators.input_type(node.op_type, index, opset)
            if variable == result_variable and _FLOAT16 in allowed:
                indices.append(index)
        return indices

    def _is_in_range(self, value: Value) -> bool:
        """Whether a constant's finite elements, or an activation's calibrated range, fit well into float16."""
        array = constant_value(value)
        extremes = self.range_of(value) if array is None else array[np.isfinite(array)]
        return extremes is not None and bool(np.abs(extremes).max(initial=0) < _LARGEST_CALIBRATED)


def _input_dependent_values(graph: ir.Graph) -> set[Value]:
    """Returns what depends on the values of the inputs, and not only on their sizes."""
    dependent = set(graph.inputs)
    for node in graph:
        reads_dependent = node.op_type != "Shape" and not dependent.isdisjoint(node.inputs)
        # A subgraph can read values that are not among its node's inputs.
        if reads_dependent or node.op_type in ("If", "Loop"):
            dependent.update(node.outputs)
    return dependent


def _unsafe_values(graph: ir.Graph, input_dependent: set[Value]) -> set[Value]:
    """Returns the values that may be too small or too large for float16 on inputs that calibration has not seen."""
    unsafe: set[Value] = set()
    for node in graph:
        y = node.outputs[0]
        is_position = y not in input_dependent and y.dtype == _FLOAT
        inherits = node.op_type in _PROPAGATING_OPS and not unsafe.isdisjoint(node.inputs)
        if is_position or inherits or _has_tiny_constant(node) or _accumulates_dynamic_tensor(node):
            unsafe.update(node.outputs)
    return unsafe


def _has_tiny_constant(node: ir.Node) -> bool:
    """Whether it reads a number, such as the epsilon of a normalization, that would underflow in float16."""
    for x in node.inputs:
        array = constant_value(x)
        if array is not None and array.size == 1 and 0 < abs(array.item()) < _SMALLEST_NORMAL_FP16:
            return True
    return False


def _accumulates_dynamic_tensor(node: ir.Node) -> bool:
    if node.op_type not in _ACCUMULATING_OPS:
        return False
    shape = input_of(node, 0).shape
    return not shape or not shape.is_static()


class OnnxInt8(Int8Quantizer):
    """Puts QuantizeLinear and DequantizeLinear around float operators. Runtimes fuse those into integer operators.

    Unsigned activations with signed weights get the quickest kernels on x86, by a factor of three. But a CPU without
    VNNI adds two such products in 16 bits, and saturates. So no two weights of a channel may add up to more than 128:
    then 255 * 128 fits, whichever two a kernel pairs. That costs the weights up to one bit, which is more than won back
    by how they are rounded, and by correcting the biases.
    """

    WEIGHTED_OPS: ClassVar = {"Conv", "Gemm", "MatMul"}
    SCALE_KEEPING_OPS: ClassVar = {"MaxPool", "Flatten", "Reshape"}
    RESCALING_OPS: ClassVar = {"Add", "GlobalAveragePool"}
    DTYPE = ir.DataType.UINT8

    def can_quantize(self, node: ir.Node) -> bool:
        if not super().can_quantize(node):
            return False
        return node.op_type == "Conv" or len(_weight_shape(node)) == 2

    def quantize(self, chosen: Collection[str]) -> ir.Model:
        convolutions.equalize(self.model.graph, chosen, self.ranges)
        return super().quantize(chosen)

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        if is_chosen and node.op_type == "Conv" and not any(node.inputs[2:]):  # The correction needs a bias.
            node.resize_inputs(3)
            node.replace_input_with(2, constant(np.zeros(_weight_shape(node)[0], np.float32)))
        super().rewrite(node, is_chosen)

    def weight_magnitudes(self, rows: np.ndarray) -> np.ndarray:
        """Rounding adds less than 1 to each weight, so a pair of up to 127 stays within 128."""
        ordered = np.sort(rows, axis=1)
        largest_pairs = np.maximum(ordered[:, -2:].sum(axis=1), -ordered[:, :2].sum(axis=1))
        return np.maximum(super().weight_magnitudes(rows), largest_pairs)

    def rounded(self, exact_levels: np.ndarray) -> np.ndarray:
        """Neighboring pixels are alike, so what counts is the sum of the errors in each window of a convolution.

        Where that is a whole level or more, the weights that are nearest to a half are rounded the other way.
        """
        if exact_levels.ndim < 3:
            return super().rounded(exact_levels)
        windows = exact_levels.reshape(*exact_levels.shape[:2], -1)
        levels = np.rint(windows)
        shortfalls = windows - levels
        missing = np.rint(shortfalls.sum(axis=2, keepdims=True))
        direction = np.sign(missing)
        ranks = (-shortfalls * direction).argsort(axis=2).argsort(axis=2)
        levels += direction * (ranks < np.abs(missing))
        return levels.reshape(exact_levels.shape)

    def corrected_biases(self, node: ir.Node, biases: np.ndarray, weight_errors: np.ndarray) -> np.ndarray:
        """An input's mean is seldom zero, so the errors of the weights shift each result. The bias takes that back."""
        shifts = self._mean_shifts(node, weight_errors)
        if shifts is None or not np.isfinite(shifts).all():
            return biases
        if node.op_type == "MatMul":
            _subtract_from_following_bias(node, shifts)
        return biases - shifts

    def _mean_shifts(self, node: ir.Node, weight_errors: np.ndarray) -> np.ndarray | None:
        statistics = self.ranges.get(str(input_of(node, 0).name))
        if statistics is None:
            return None
        means = statistics.feature_means if node.op_type == "MatMul" else statistics.channel_means
        attributes = node.attributes
        is_scaled = attributes.get_float("alpha", 1) != 1 or attributes.get_float("beta", 1) != 1
        if means is None or is_scaled or attributes.get_int("transA"):
            return None
        if node.op_type == "Conv":
            shifts = weight_errors * convolutions.along_input_channels(node, means)
            return shifts.reshape(len(shifts), -1).sum(axis=1)
        return np.moveaxis(weight_errors, self.channel_axis(node), 0) @ means

    def channel_axis(self, node: ir.Node) -> int:
        if node.op_type == "Conv" or node.attributes.get_int("transB"):
            return 0
        return len(_weight_shape(node)) - 1

    def quantize_input(self, node: ir.Node, x: Value, parameters: QuantizationParameters) -> Value:
        quantize = _conversion(node, "QuantizeLinear", x, parameters, self.DTYPE)
        node.prepend(quantize)
        return quantize.outputs[0]

    def as_operand(self, node: ir.Node, quantized: Value) -> Value:
        dequantize = _conversion(node, "DequantizeLinear", quantized, parameters_of(quantized), _FLOAT)
        node.prepend(dequantize)
        return dequantize.outputs[0]

    def quantize_result(self, node: ir.Node, parameters: QuantizationParameters | None) -> None:
        y = node.outputs[0]
        # The integer kernels for products of matrices can give floats, so those results need no rounding.
        if node.op_type in ("Gemm", "MatMul") or y.is_graph_output():
            return
        activated = _after_activation(y)
        if self.range_of(activated) is not None:
            y = activated
        if parameters is None:
            parameters = self.calibrated_parameters(y)
        quantize = _conversion(node, "QuantizeLinear", y, parameters, self.DTYPE)
        dequantize = _conversion(node, "DequantizeLinear", quantize.outputs[0], parameters, _FLOAT)
        self.convert_back(y, quantize, dequantize)
        self.quantized_copies[dequantize.outputs[0]] = quantize.outputs[0]


class OnnxRuntimeInt8(OnnxInt8):
    """Also rewrites the first layer of an image model for ONNX Runtime's kernels. The operators stay standard ones."""

    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        if is_chosen and node.op_type == "Conv":
            convolutions.move_stride_into_depth(node, self.ranges)
        super().rewrite(node, is_chosen)


def _weight_shape(node: ir.Node) -> tuple[int, ...]:
    weight = input_of(node, 1).const_value
    assert weight is not None
    return tuple(weight.shape.numpy())


def _subtract_from_following_bias(node: ir.Node, shifts: np.ndarray) -> None:
    """A MatMul has no bias of its own, but an Add of a constant vector that alone reads its result is one."""
    y = node.outputs[0]
    readers = y.consumers()
    if y.is_graph_output() or len(readers) != 1 or readers[0].op_type != "Add":
        return
    for index, operand in enumerate(readers[0].inputs):
        biases = constant_value(operand)
        if biases is not None and biases.shape == shifts.shape:
            convolutions.replace_constant(readers[0], index, biases - shifts)


def _after_activation(y: Value) -> Value:
    """Returns the result of a Relu or Clip that alone reads `y`, and else `y`.

    Quantization clamps to its range, which after a Relu starts at 0. So the runtime can fuse the activation too.
    """
    readers = y.consumers()
    if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip") and readers[0].graph is y.graph:
        return readers[0].outputs[0]
    return y


def _conversion(
    anchor: ir.Node, op_type: str, x: Value, parameters: QuantizationParameters, dtype: ir.DataType
) -> ir.Node:
    """Returns a QuantizeLinear or a DequantizeLinear that is in no graph yet."""
    operands = [x, constant(np.asarray(parameters.scale)), constant(parameters.zero_point)]
    attrs = {}
    if np.ndim(parameters.scale) > 0:
        attrs["axis"] = parameters.axis
    node = new_node(anchor, op_type, operands, dtype, **attrs)
    set_parameters(node.outputs[0], parameters)
    return node
