"""Writes quantized weights in ONNX's standard operators. `quantize/weights.py` explains forms and readers.

    reader                in 8 bits, with integer arithmetic        in 8 or 4 bits, with float inputs
    MatMul, Gemm          DynamicQuantizeLinear, MatMulInteger      MatMul(x, DequantizeLinear(levels))
    Gather                the rows of the levels are gathered, and only those become floats
    Conv, LSTM, others    Cast and Mul restore the weight

A weight's levels are stored once. Whatever is computed from constants alone, such as a second layout or a restored
weight, goes to the start of the main graph, and a runtime computes it as it loads the file. That is why a weight is not
restored by DequantizeLinear, which ONNX Runtime would repeat at every call. Convolutions thus keep their float kernels,
which are quicker than ConvInteger.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant
from torchferry.optimize.patterns import made_by
from torchferry.quantize.quantizer import input_of
from torchferry.quantize.rounding import BLOCK_SIZE
from torchferry.quantize.weights import Form, Reader, Reading, Role, Weight, WeightWriter
from torchferry.targets.onnx import weight_readers

#: The first opsets with DynamicQuantizeLinear, and with 4-bit types.
LOWEST_OPSETS = {"int8-dynamic": 11, "int4": 21}
#: The first opset whose DequantizeLinear has a scale for each channel.
_OPSET_WITH_CHANNEL_SCALES = 13
#: The same for the form of ReduceMax.
_OPSET_WITH_AXES_AS_INPUT = 18
#: It keeps a row of zeros from being divided by zero.
_SMALLEST_MAGNITUDE = np.array(1e-30, np.float32)

_FLOAT = ir.DataType.FLOAT
_UINT8 = ir.DataType.UINT8


class Stored(NamedTuple):
    """A weight in one layout. In 8 bits, the scales are a vector and there are no zero points."""

    levels: Value
    scales: Value
    zero_points: Value | None = None


class OnnxWeights(WeightWriter):
    """The writer for any consumer of ONNX. A subclass may override `product` and `lookup` with its own operators."""

    FORMS: ClassVar = {
        "fp16": (Form.FP16,),
        "int8-dynamic": (Form.INT8, Form.DYNAMIC_ROWS, Form.DYNAMIC),
        "int4": (Form.INT8, Form.INT4),
    }

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        #: The node that is being rewritten. New nodes take its name and source line.
        self._anchor = model.graph[0]
        #: The last of the nodes that read constants alone.
        self._last_at_load: ir.Node | None = None
        self._made: dict[Hashable, Any] = {}

    def readings(self) -> Iterator[Reading]:
        return weight_readers.readings(self.model.graph)

    def quantize(self, forms: Mapping[Weight, Form]) -> ir.Model:
        model = super().quantize(forms)
        for graph in model.graph.subgraphs():
            for name, value in list(graph.initializers.items()):
                if not value.uses() and not value.is_graph_output():
                    del graph.initializers[name]
        return model

    def rewrite(self, node: ir.Node, reader: Reader, weight: Weight, form: Form) -> None:
        self._anchor = node
        if reader.role is Role.PRODUCT:
            self._rewrite_product(node, weight, form)
        elif reader.role is Role.LOOKUP and form is not Form.FP16:
            editing.replace(node, [self.lookup(input_of(node, 1), weight, form)])
        else:
            restored = self.reshaped(self._restored(weight, form), reader.shape)
            node.replace_input_with(reader.position, restored)

    # Readers

    def _rewrite_product(self, node: ir.Node, weight: Weight, form: Form) -> None:
        x = input_of(node, 0)
        product = self.product(x, weight, form)
        y = product
        for bias in filter(None, node.inputs[2:]):
            y = self.at_call("Add", y, bias)
        editing.replace(node, [y])
        if x.shape is None or len(x.shape) == 2:
            _keep_from_becoming_gemm(product)

    def product(self, x: Value, weight: Weight, form: Form) -> Value:
        """Returns `x @ weight.matrix.T`."""
        if form is Form.DYNAMIC:
            return self._integer_product(x, weight)
        if form is Form.DYNAMIC_ROWS:
            scaled, magnitudes = self.once((x, self._anchor.graph, form), lambda: self._with_equal_rows(x))
            return self.at_call("Mul", self._integer_product(scaled, weight), magnitudes)
        # ONNX Runtime fuses DequantizeLinear with the MatMul. Inside an If or a Loop, it fails to load the file then.
        is_in_main_graph = self._anchor.graph is self.model.graph
        if form is Form.FP16 or not is_in_main_graph or self.model.opset_imports[""] < _OPSET_WITH_CHANNEL_SCALES:
            transposed = self.once((weight, "float"), lambda: self._transposed(self._restored(weight, form)))
            return self.at_call("MatMul", x, transposed)
        stored = filter(None, self._by_columns(weight, form))
        if form is Form.INT4:
            restored = self.at_call("DequantizeLinear", *stored, axis=0, block_size=BLOCK_SIZE)
        else:
            restored = self.at_call("DequantizeLinear", *stored, axis=1)
        return self.at_call("MatMul", x, restored)

    def _integer_product(self, x: Value, weight: Weight) -> Value:
        """These are the very nodes that ONNX Runtime fuses into one. Products of one input share its rounding."""
        rounding = self.once((x, self._anchor.graph), lambda: self._insert("DynamicQuantizeLinear", [x], {}, count=3))
        levels, scale, zero_point = rounding.outputs
        stored = self._by_columns(weight, Form.DYNAMIC)
        sums = self.at_call("MatMulInteger", levels, stored.levels, zero_point, np.zeros((), np.int8))
        return self.at_call("Mul", self.at_call("Cast", sums, to=_FLOAT), self.at_call("Mul", scale, stored.scales))

    def _with_equal_rows(self, x: Value) -> tuple[Value, Value]:
        """Divides each row by its largest magnitude, and returns those too.

        DynamicQuantizeLinear has one scale. Without this, one token's outliers leave all others only a few levels.
        """
        absolute = self.at_call("Abs", x)
        if self.model.opset_imports[""] >= _OPSET_WITH_AXES_AS_INPUT:
            largest = self.at_call("ReduceMax", absolute, np.array([-1], np.int64))
        else:
            largest = self.at_call("ReduceMax", absolute, axes=[-1])
        magnitudes = self.at_call("Add", largest, _SMALLEST_MAGNITUDE)
        return self.at_call("Div", x, magnitudes), magnitudes

    def lookup(self, indices: Value, weight: Weight, form: Form) -> Value:
        """Returns `weight.matrix[indices]`."""
        rows = [self.at_call("Gather", table, indices) for table in filter(None, self.by_rows(weight, form))]
        if form is Form.INT4 and weight.matrix.shape[1] > BLOCK_SIZE:
            return self.at_call("DequantizeLinear", *rows, axis=-1, block_size=BLOCK_SIZE)
        # A row has one scale here. For a scalar index, ONNX Runtime would reject that beside a block size.
        levels, scales, zero_points = Stored(*rows)
        levels = self.at_call("Cast", levels, to=_FLOAT)
        if zero_points is not None:
            levels = self.at_call("Sub", levels, self.at_call("Cast", zero_points, to=_FLOAT))
        return self.at_call("Mul", levels, scales)

    # Layouts

    def _stored(self, weight: Weight, form: Form, transposed: bool) -> Stored:
        """Returns new constants."""
        if form is Form.INT4:
            uint4 = ir.DataType.UINT4.numpy()
            blocks = weight.blocks
            arrays = [blocks.levels.view(uint4), blocks.scales, blocks.zero_points.view(uint4)]
        else:
            # An x86 CPU without VNNI adds two products of a uint8 and an int8 in 16 bits, where 255 * 128 just fits.
            # Unsigned weights would not saturate either, but ONNX Runtime takes three times as long with them.
            arrays = list(weight.rows(bounds_pairs=form.is_dynamic))
        if transposed:
            arrays = [array.T for array in arrays]
        return named_constants(weight, arrays)

    def _by_columns(self, weight: Weight, form: Form) -> Stored:
        """Returns the weight as a MatMul takes it. If any product reads it, this is what the file holds."""
        return self.once((weight, "columns"), lambda: self._stored(weight, form, transposed=True))

    def by_rows(self, weight: Weight, form: Form) -> Stored:
        """Returns three matrices, or two in 8 bits, with the rows of the weight, and in types of whole bytes."""
        return self.once((weight, "rows"), lambda: self._new_by_rows(weight, form))

    def _new_by_rows(self, weight: Weight, form: Form) -> Stored:
        is_transposed = weight.has_reader(Role.PRODUCT)
        if is_transposed:
            levels, scales, zero_points = self._by_columns(weight, form)
        else:
            levels, scales, zero_points = self._stored(weight, form, transposed=False)
        if zero_points is None:
            if is_transposed:
                levels = self._transposed(levels)
            return Stored(levels, self.reshaped(scales, (-1, 1)))
        levels = self.at_load("Cast", levels, to=_UINT8)
        zero_points = self.at_load("Cast", zero_points, to=_UINT8)
        if is_transposed:
            return Stored(self._transposed(levels), self._transposed(scales), self._transposed(zero_points))
        return Stored(levels, scales, zero_points)

    def _restored(self, weight: Weight, form: Form) -> Value:
        """Returns the matrix in float32."""
        return self.once((weight, "restored"), lambda: self._new_restored(weight, form))

    def _new_restored(self, weight: Weight, form: Form) -> Value:
        if form is Form.FP16:
            half = constant(weight.matrix.astype(np.float16))
            half.name = f"{weight.name}_fp16"
            return self.at_load("Cast", half, to=_FLOAT)
        levels, scales, zero_points = self.by_rows(weight, form)
        levels = self.at_load("Cast", levels, to=_FLOAT)
        if zero_points is None:
            return self.at_load("Mul", levels, scales)
        columns = weight.matrix.shape[1]
        block_of_column = self.once(columns, lambda: constant(np.arange(columns, dtype=np.int32) // BLOCK_SIZE))
        zero_points = self.at_load("Gather", self.at_load("Cast", zero_points, to=_FLOAT), block_of_column, axis=1)
        scales = self.at_load("Gather", scales, block_of_column, axis=1)
        return self.at_load("Mul", self.at_load("Sub", levels, zero_points), scales)

    def _transposed(self, matrix: Value) -> Value:
        return self.at_load("Transpose", matrix, perm=[1, 0])

    def reshaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        return self.once((x, shape), lambda: self.at_load("Reshape", x, np.array(shape, np.int64)))

    # Nodes. `Builder` would fold those that read constants alone, and so undo the quantization.

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def at_call(self, op_type: str, *inputs: Value | np.ndarray | None, domain: str = "", **attrs: Any) -> Value:
        """Adds a node in front of the one that is being rewritten."""
        node = self._insert(op_type, _operands(inputs), attrs)
        if domain:
            node.domain = domain
            self.model.opset_imports[domain] = 1
        return node.outputs[0]

    def at_load(self, op_type: str, *inputs: Value | np.ndarray, **attrs: Any) -> Value:
        """Adds a node that reads constants alone, after the others of its kind at the start of the main graph."""
        node = ir.node(op_type, _operands(inputs), attrs, name=f"weights/{op_type}")
        if self._last_at_load is None:
            self.model.graph[0].prepend(node)
        else:
            self._last_at_load.append(node)
        self._last_at_load = node
        return node.outputs[0]

    def _insert(self, op_type: str, inputs: list[Value | None], attrs: dict[str, Any], count: int = 1) -> ir.Node:
        node = Builder(self._anchor).like_anchor(op_type, inputs, attrs, count)
        self._anchor.prepend(node)
        return node


def _keep_from_becoming_gemm(product: Value) -> None:
    """ONNX Runtime merges a MatMul, an Add and an activation, and then dequantizes the whole weight at every call.

    It leaves a Sum alone.
    """
    matmul = made_by(product, "MatMul")
    if matmul and made_by(matmul.inputs[1], "DequantizeLinear"):
        for reader in product.consumers():
            if reader.op_type == "Add":
                reader.op_type = "Sum"


def named_constants(weight: Weight, arrays: list[np.ndarray]) -> Stored:
    values = [constant(array) for array in arrays]
    for value, part in zip(values, Stored._fields):
        value.name = f"{weight.name}_{part}"
    return Stored(*values)


def _operands(inputs: tuple[Value | np.ndarray | None, ...]) -> list[Value | None]:
    return [constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
