"""Writes a translated graph as a .tflite file, with LiteRT's own schema.

TensorFlow's converter is not used, so writing needs no TensorFlow, and an error of the runtime can be traced to our
node. A node's built-in operator and its options follow from their names: `DepthwiseConv2D` with `stride_w` becomes
`DEPTHWISE_CONV_2D` with `DepthwiseConv2DOptions.strideW`. The tables below have the exceptions.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from torchferry.core.interface import METADATA_KEY
from torchferry.graph import operators
from torchferry.graph.builder import Value, constant, constant_value, shape_of
from torchferry.targets.tflite.versions import lowest_version

#: Built-in operators whose name does not follow from that of the node.
_BUILTIN_NAMES = {
    "BatchMatMulV2": "BATCH_MATMUL", "ConcatV2": "CONCATENATION", "GatherV2": "GATHER", "PadV2": "PADV2",
    "Max": "REDUCE_MAX", "Min": "REDUCE_MIN", "Prod": "REDUCE_PROD", "RealDiv": "DIV", "Sigmoid": "LOGISTIC",
    "TopKV2": "TOPK_V2", "Relu6": "RELU6", "Atan2": "ATAN2",
}  # fmt: skip

#: Tables of options whose name does not follow from that of the node.
_OPTIONS_NAMES = {
    **dict.fromkeys(["Max", "Min", "Prod", "Sum", "Mean"], "Reducer"),
    **dict.fromkeys(["MaxPool2D", "AveragePool2D"], "Pool2D"),
    **dict.fromkeys(["RandomUniform", "RandomStandardNormal"], "Random"),
    "BatchMatMulV2": "BatchMatMul", "ConcatV2": "Concatenation", "GatherV2": "Gather", "RealDiv": "Div",
}  # fmt: skip

#: A key in the `meta` of a quantized value: its scales, its zero points, and the axis that they run along.
_QUANTIZATION = "scale"

#: By the schema's convention, buffer 0 is empty, and serves every tensor that is not a constant.
_EMPTY_BUFFER = 0
#: The tensor index of an optional input that is left out.
_ABSENT_TENSOR = -1
#: The old field for an operator's code is one signed byte. This value tells a runtime to read the new field.
_LARGEST_DEPRECATED_CODE = 127
#: Room in the builder for all but the weights. With too little, it grows by copying itself.
_STRUCTURE_BYTES = 2**20


class _AlignedBuffer(schema.BufferT):
    """Kernels read weights where they lie in the file, so the schema wants them at multiples of 16 bytes."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, self.data.nbytes)
        return int(super().Pack(builder))


class TFLiteFile:
    """A .tflite file in memory, which the backend builds from a graph and then saves.

    It holds what the subgraphs share: the buffers of the constants, and the table of operator codes.
    """

    def __init__(self, graph: ir.Graph, example: Mapping[str, int]) -> None:
        """`example` has a size for each named dynamic axis, which that axis has until the user resizes an input."""
        self.example = example
        self.model = schema.ModelT(version=3, description="torchferry", buffers=[schema.BufferT()], subgraphs=[])
        self._code_indices: dict[tuple[int, int], int] = {}
        self._buffer_indices: dict[Value, int] = {}
        self.main = _Subgraph(self, graph.inputs, graph, graph.outputs)
        self.model.operatorCodes = [_operator_code(code, version) for code, version in self._code_indices]
        inputs = _tensor_maps(graph.inputs, self.main.table.inputs)
        outputs = _tensor_maps(graph.outputs, self.main.table.outputs)
        self.model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default")]

    def code_index(self, builtin: str, version: int) -> int:
        """Returns the index of an operator in the table of operator codes, and adds it if it is new."""
        code = getattr(schema.BuiltinOperator, builtin)
        return self._code_indices.setdefault((code, version), len(self._code_indices))

    def buffer_index(self, value: Value) -> int:
        """Returns the index of the buffer with a value's elements, and adds it if it is new."""
        array = constant_value(value)
        if array is None:
            return _EMPTY_BUFFER
        if value not in self._buffer_indices:
            self._buffer_indices[value] = len(self.model.buffers)
            self.model.buffers.append(_AlignedBuffer(data=np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
        return self._buffer_indices[value]

    def save(self, path: Path, metadata: str) -> None:
        metadata_buffer = self.buffer_index(constant(np.frombuffer(metadata.encode(), np.uint8)))
        self.model.metadata = [schema.MetadataT(METADATA_KEY, metadata_buffer)]
        weight_bytes = sum(buffer.data.nbytes for buffer in self.model.buffers[1:])
        builder = flatbuffers.Builder(weight_bytes + _STRUCTURE_BYTES)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(memoryview(builder.Bytes)[builder.Head() :])


def _operator_code(code: int, version: int) -> schema.OperatorCodeT:
    deprecated_code = min(code, _LARGEST_DEPRECATED_CODE)
    return schema.OperatorCodeT(deprecatedBuiltinCode=deprecated_code, builtinCode=code, version=version)


def _tensor_maps(values: Sequence[Value], indices: Sequence[int]) -> list[schema.TensorMapT]:
    return [schema.TensorMapT(value.name, index) for value, index in zip(values, indices)]


class _Subgraph:
    """The main graph of a `TFLiteFile`, a branch, or the condition or body of a loop. It adds itself to the file."""

    def __init__(
        self, file: TFLiteFile, inputs: Sequence[Value], nodes: Iterable[ir.Node], outputs: Sequence[Value]
    ) -> None:
        self.file = file
        self.index = len(file.model.subgraphs)
        self.table = schema.SubGraphT(tensors=[], operators=[], name=f"graph_{self.index}" if self.index else "main")
        file.model.subgraphs.append(self.table)
        #: The node of each operator, by the number that LiteRT's errors give it.
        self.nodes: list[ir.Node] = []
        self._tensor_indices: dict[Value, int] = {}
        #: The tensors that already stand for the result of an Identity.
        self._renamed_tensors: set[int] = set()

        self.table.inputs = [self._tensor_index(x) for x in inputs]
        for node in nodes:
            self._add_node(node)
        self.table.outputs = [self._tensor_index(x) for x in outputs]

    def _tensor_index(self, value: Value | None) -> int:
        """Returns the index of a value's tensor, and adds it if it is new."""
        if value is None:
            return _ABSENT_TENSOR
        if value not in self._tensor_indices:
            self._tensor_indices[value] = len(self.table.tensors)
            self.table.tensors.append(self._new_tensor(value))
        return self._tensor_indices[value]

    def _new_tensor(self, value: Value) -> schema.TensorT:
        dtype = _tensor_type(value)
        sizes = shape_of(value) or []
        initial_shape = [size if isinstance(size, int) else self.file.example.get(str(size), 1) for size in sizes]
        buffer = self.file.buffer_index(value)
        tensor = schema.TensorT(initial_shape, dtype, buffer, value.name, hasRank=value.shape is not None)
        if initial_shape != sizes:
            tensor.shapeSignature = [size if isinstance(size, int) else -1 for size in sizes]
        if _QUANTIZATION in value.meta:
            scales, zero_points, axis = value.meta[_QUANTIZATION]
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.ravel(scales).tolist(), zeroPoint=np.ravel(zero_points).tolist(), quantizedDimension=axis
            )
        return tensor

    def _add_node(self, node: ir.Node) -> None:
        match node.op_type:
            case "Identity":
                self._add_identity(node)
            case "If":
                self._add_if(node)
            case "While":
                self._add_while(node)
            case _:
                inputs, options = _inputs_and_options(node)
                self._add_operator(node, node.op_type, inputs, node.outputs, options)

    def _add_identity(self, node: ir.Node) -> None:
        """Each output of a subgraph must be a tensor of its own that an operator there computes.

        If the Identity's input is such a tensor, it is renamed. Otherwise a Reshape to the same shape copies it.
        """
        x = node.inputs[0]
        y = node.outputs[0]
        assert x is not None
        producer = x.producer()
        is_computed_here = producer is not None and producer.graph is node.graph
        index = self._tensor_index(x)
        if is_computed_here and index not in self._renamed_tensors:
            self._tensor_indices[y] = index
            self.table.tensors[index].name = y.name
            self._renamed_tensors.add(index)
            return
        if x.shape is not None and x.shape.is_static():
            self._add_operator(node, "Reshape", [x, constant(np.array(x.shape.numpy(), np.int32))], [y], {})
            return
        rank = len(x.shape or ())
        shape = Value(name=f"{y.name}_shape", type=ir.TensorType(ir.DataType.INT32), shape=ir.Shape([rank]))
        self._add_operator(node, "Shape", [x], [shape], {"out_type": schema.TensorType.INT32})
        self._add_operator(node, "Reshape", [x, shape], [y], {})

    def _add_if(self, node: ir.Node) -> None:
        """A subgraph cannot see the values around it, so both branches get those that either reads as inputs."""
        captured = _captured_values(node)
        options = {}
        for side in ("then", "else"):
            branch = node.attributes[f"{side}_branch"].as_graph()
            options[f"{side}_subgraph_index"] = _Subgraph(self.file, captured, branch, branch.outputs).index
        self._add_operator(node, "If", [*node.inputs, *captured], node.outputs, options)

    def _add_while(self, node: ir.Node) -> None:
        """The values that the body reads from outside are carried through the loop unchanged."""
        body = node.attributes["body"].as_graph()
        captured = _captured_values(node)
        carried = [*body.inputs, *captured]
        # The first carried value is the condition, so that subgraph only has to return it.
        condition_graph = _Subgraph(self.file, carried, nodes=[], outputs=carried[:1])
        body_graph = _Subgraph(self.file, carried, nodes=body, outputs=[*body.outputs, *captured])
        unused_outputs = [Value(name=x.name, type=x.type, shape=x.shape) for x in captured]
        options = {"cond_subgraph_index": condition_graph.index, "body_subgraph_index": body_graph.index}
        self._add_operator(node, "While", [*node.inputs, *captured], [*node.outputs, *unused_outputs], options)

    def _add_operator(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        options: Mapping[str, Any],
    ) -> None:
        builtin = _BUILTIN_NAMES.get(op_type) or _upper_snake_case(op_type)
        operator = schema.OperatorT(
            self.file.code_index(builtin, lowest_version(builtin, inputs, outputs, options)),
            [self._tensor_index(x) for x in inputs],
            [self._tensor_index(x) for x in outputs],
        )
        options_name = _OPTIONS_NAMES.get(op_type, op_type) + "Options"
        # Without options, a Cast takes its types from its tensors.
        if hasattr(schema.BuiltinOptions, options_name) and op_type != "Cast":
            fields = {_camel_case(name): value for name, value in options.items()}
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
            operator.builtinOptions = getattr(schema, f"{options_name}T")(**fields)
        self.table.operators.append(operator)
        self.nodes.append(node)


def _tensor_type(value: Value) -> int:
    assert value.dtype is not None
    return int(getattr(schema.TensorType, value.dtype.numpy().name.upper()))


def _upper_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z\d])", "_", name).upper()


def _camel_case(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def _inputs_and_options(node: ir.Node) -> tuple[list[Value | None], dict[str, Any]]:
    """Returns a node's inputs and attributes as TFLite takes them, which for a few is not as TensorFlow does."""
    inputs = list(node.inputs)
    options = operators.attribute_values(node)
    match node.op_type:
        case "ConcatV2" | "GatherV2":
            axis = constant_value(inputs.pop())
            assert axis is not None
            options["axis"] = int(axis)
        case "Split":
            options = {"num_splits": len(node.outputs)}
        case "Shape":
            options = {"out_type": schema.TensorType.INT32}
        case "ArgMax" | "ArgMin":
            options = {"output_type": _tensor_type(node.outputs[0])}
        case "MirrorPad":
            options = {"mode": schema.MirrorPadMode.REFLECT}
        case "FullyConnected" if len(inputs) == 2:
            inputs.append(None)  # the bias
    return inputs, options


def _captured_values(node: ir.Node) -> list[Value]:
    """Returns the values that a node's subgraphs read from outside it, other than constants."""
    graphs = [value for value in operators.attribute_values(node).values() if isinstance(value, ir.Graph)]
    inner_graphs = {inner for graph in graphs for inner in (graph, *graph.subgraphs())}
    read = [x for graph in graphs for inner in graph.all_nodes() for x in inner.inputs if x is not None]
    captured = [x for x in read if x.const_value is None and x.graph not in inner_graphs]
    return list(dict.fromkeys(captured))
