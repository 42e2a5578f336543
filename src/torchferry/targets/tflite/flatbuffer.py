"""Writes a graph of TFLite's operators as a .tflite file, with LiteRT's own schema."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from torchferry.core.interface import METADATA_KEY
from torchferry.graph import operators
from torchferry.graph.builder import Value, constant, constant_value, shape_of

#: Built-ins whose name does not follow from that of the node.
_BUILTINS = {
    "BatchMatMulV2": "BATCH_MATMUL", "ConcatV2": "CONCATENATION", "GatherV2": "GATHER", "PadV2": "PADV2",
    "Max": "REDUCE_MAX", "Min": "REDUCE_MIN", "Prod": "REDUCE_PROD", "RealDiv": "DIV", "Sigmoid": "LOGISTIC",
    "TopKV2": "TOPK_V2", "Relu6": "RELU6", "Atan2": "ATAN2",
}  # fmt: skip

#: Tables of options whose name does not follow from that of the node.
_OPTIONS = {
    **dict.fromkeys(["Max", "Min", "Prod", "Sum", "Mean"], "Reducer"),
    **dict.fromkeys(["MaxPool2D", "AveragePool2D"], "Pool2D"),
    "BatchMatMulV2": "BatchMatMul", "ConcatV2": "Concatenation", "GatherV2": "Gather", "RealDiv": "Div",
}  # fmt: skip


_INT8_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 12, "RESHAPE": 1}


class _Aligned(schema.BufferT):
    """Kernels read weights where they lie in the file, so the schema wants them at multiples of 16."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, self.data.nbytes)
        return int(super().Pack(builder))


def _version(name: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> int:
    """An older runtime must reject a node whose option or form it does not know, and not run it without."""
    if name == "DEQUANTIZE":
        return 3 if inputs[0].dtype == ir.DataType.FLOAT16 else 2
    if "scale" in inputs[0].meta:
        is_grouped = name == "CONV_2D" and inputs[0].shape[3] != inputs[1].shape[3]
        return 6 if is_grouped else _INT8_VERSIONS.get(name, 2)
    if name == "DEPTHWISE_CONV_2D":
        return 1 + (max(attrs["dilation_w_factor"], attrs["dilation_h_factor"]) > 1)
    if name == "CONV_2D":
        return 1 if inputs[0].shape[3] == inputs[1].shape[3] else 6
    if name == "FULLY_CONNECTED":
        return 6 if not any(inputs[2:]) else 5 if attrs["keep_num_dims"] else 1
    has_more = attrs.get("half_pixel_centers") or (name == "TRANSPOSE_CONV" and len(inputs) > 3)
    return 3 if has_more else 2 if name == "BROADCAST_TO" else 1


class File:
    def __init__(self, graph: ir.Graph, example: Mapping[str, int]) -> None:
        """Until it is resized, a dynamic axis has its size in the `example`."""
        self.model = schema.ModelT(version=3, description="torchferry", buffers=[schema.BufferT()], subgraphs=[])
        self.example, self._codes, self._buffers = example, dict[tuple[int, int], int](), dict[Value, int]()
        self.main = _Subgraph(self, graph.inputs, graph, graph.outputs)
        self.model.operatorCodes = [
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=version)
            for code, version in self._codes
        ]
        ends = zip((graph.inputs, graph.outputs), (self.main.table.inputs, self.main.table.outputs))
        inputs, outputs = ([schema.TensorMapT(x.name, index) for x, index in zip(*end)] for end in ends)
        self.model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default")]

    def code(self, name: str, version: int) -> int:
        return self._codes.setdefault((getattr(schema.BuiltinOperator, name), version), len(self._codes))

    def buffer(self, value: Value) -> int:
        if (array := constant_value(value)) is not None and value not in self._buffers:
            self._buffers[value] = len(self.model.buffers)
            self.model.buffers.append(_Aligned(data=np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
        return self._buffers.get(value, 0)

    def save(self, path: Path, metadata: str) -> None:
        stored = self.buffer(constant(np.frombuffer(metadata.encode(), np.uint8)))
        self.model.metadata = [schema.MetadataT(METADATA_KEY, stored)]
        weights = sum(buffer.data.nbytes for buffer in self.model.buffers[1:])
        builder = flatbuffers.Builder(weights + 2**20)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(memoryview(builder.Bytes)[builder.Head() :])


class _Subgraph:
    def __init__(self, file: File, inputs: Sequence[Value], nodes: Any, outputs: Sequence[Value]) -> None:
        self.file, self.index, self._tensors = file, len(file.model.subgraphs), dict[Value, int]()
        self.table = schema.SubGraphT(tensors=[], operators=[], name=f"graph_{self.index}" if self.index else "main")
        file.model.subgraphs.append(self.table)
        #: The node of each operator, by the number that LiteRT's errors give it.
        self.nodes: list[ir.Node] = []
        self.table.inputs, self._results = [self.tensor(x) for x in inputs], set[int]()
        for node in nodes:
            self._write(node)
        self.table.outputs = [self.tensor(x) for x in outputs]

    def tensor(self, value: Value | None) -> int:
        if value is not None and value not in self._tensors:
            assert value.dtype is not None
            sizes, dtype = shape_of(value) or [], getattr(schema.TensorType, value.dtype.numpy().name.upper())
            shape = [size if isinstance(size, int) else self.file.example.get(str(size), 1) for size in sizes]
            tensor = schema.TensorT(shape, dtype, self.file.buffer(value), value.name, hasRank=value.shape is not None)
            if "scale" in value.meta:
                steps, zeros, axis = value.meta["scale"]
                tensor.quantization = schema.QuantizationParametersT(
                    scale=np.ravel(steps).tolist(), zeroPoint=np.ravel(zeros).tolist(), quantizedDimension=axis
                )
            if shape != sizes:
                tensor.shapeSignature = [size if isinstance(size, int) else -1 for size in sizes]
            self._tensors[value] = len(self.table.tensors)
            self.table.tensors.append(tensor)
        return -1 if value is None else self._tensors[value]

    def _write(self, node: ir.Node) -> None:
        op_type, inputs, attrs = node.op_type, list(node.inputs), operators.attribute_values(node)
        outputs = list(node.outputs)
        match op_type:
            case "Identity":
                return self._copy(node)
            case "ConcatV2" | "GatherV2":
                attrs["axis"] = int(constant_value(inputs.pop()))  # type: ignore[arg-type]
            case "Split":
                attrs = {"num_splits": len(outputs)}
            case "Shape" | "ArgMax" | "ArgMin":
                attrs = (
                    {"out_type": schema.TensorType.INT32}
                    if op_type == "Shape"
                    else {"output_type": schema.TensorType.INT64}
                )
            case "MirrorPad":
                attrs = {"mode": schema.MirrorPadMode.REFLECT}
            case "FullyConnected":
                inputs = [*inputs, None][:3]
            case "If":
                inputs += (read := _outer_values(node))
                attrs = {
                    f"{side}_subgraph_index": _Subgraph(self.file, read, branch, branch.outputs).index
                    for side in ("then", "else")
                    for branch in [attrs[f"{side}_branch"]]
                }
            case "While":  # what the body reads from outside goes round with the rest
                body, read = attrs["body"], _outer_values(node)
                inputs, outputs = (
                    inputs + read,
                    outputs + [Value(name=x.name, type=x.type, shape=x.shape) for x in read],
                )
                attrs = {
                    "cond_subgraph_index": _Subgraph(self.file, [*body.inputs, *read], [], body.inputs[:1]).index,
                    "body_subgraph_index": _Subgraph(
                        self.file, [*body.inputs, *read], body, [*body.outputs, *read]
                    ).index,
                }
        self._operator(node, op_type, inputs, outputs, attrs)

    def _copy(self, node: ir.Node) -> None:
        """An output is the result of an operator, and of its own."""
        (x,), (y,) = node.inputs, node.outputs
        assert x is not None
        source = x.producer()
        if source is not None and source.graph is node.graph and self.tensor(x) not in self._results:
            self._tensors[y], self.table.tensors[self.tensor(x)].name = self.tensor(x), y.name
            return self._results.add(self.tensor(x))
        shape = Value(
            name=f"{y.name}_shape", type=ir.TensorType(ir.DataType.INT32), shape=ir.Shape([len(x.shape or ())])
        )
        self._operator(node, "Shape", [x], [shape], {"out_type": schema.TensorType.INT32})
        self._operator(node, "Reshape", [x, shape], [y], {})

    def _operator(
        self, node: ir.Node, op_type: str, inputs: Sequence[Any], outputs: Sequence[Value], attrs: dict[str, Any]
    ) -> None:
        name = _BUILTINS.get(op_type) or re.sub(r"(?<=[a-z])(?=[A-Z\d])", "_", op_type).upper()
        code = self.file.code(name, _version(name, inputs, attrs))
        operator = schema.OperatorT(code, [self.tensor(x) for x in inputs], [self.tensor(x) for x in outputs])
        if hasattr(schema.BuiltinOptions, kind := f"{_OPTIONS.get(op_type, op_type)}Options") and op_type != "Cast":
            fields = {re.sub("_(.)", lambda match: match[1].upper(), key): value for key, value in attrs.items()}
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operator.builtinOptions = getattr(schema, f"{kind}T")(**fields)
        self.table.operators.append(operator)
        self.nodes.append(node)


def _outer_values(node: ir.Node) -> list[Value]:
    """What the graphs inside a node read from outside it, but for constants."""
    graphs = [value for value in operators.attribute_values(node).values() if isinstance(value, ir.Graph)]
    inside = {each for graph in graphs for each in (graph, *graph.subgraphs())}
    read = (x for graph in graphs for inner in graph.all_nodes() for x in inner.inputs)
    return list(dict.fromkeys(x for x in read if x and x.const_value is None and x.graph not in inside))
