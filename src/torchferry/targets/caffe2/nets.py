"""Serializes a translated graph as Caffe2's two nets: `init` fills the weights, and `predict` computes the outputs.

Writing needs no Caffe2, as the part of its schema that is used is declared here. A net's operators read and write named
blobs, so each value becomes the blob of its name.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from torchferry.core.interface import METADATA_KEY
from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value

T = ir.DataType

# The classes of these messages are made at run time.
NetDef = Any
OperatorDef = Any


class _Field(NamedTuple):
    """A field of a message in caffe2.proto."""

    name: str
    number: int
    #: A scalar type of protobuf, or the name of a message.
    type: str
    repeated: bool = False


_MESSAGES = {
    "DeviceOption": [_Field("device_type", 1, "int32")],
    "Argument": [
        _Field("name", 1, "string"),
        _Field("f", 2, "float"),
        _Field("i", 3, "int64"),
        _Field("s", 4, "bytes"),
        # This is a repeated float. Packed, that is the same on the wire as bytes, which an array gives directly.
        _Field("floats", 5, "bytes"),
        _Field("ints", 6, "int64", repeated=True),
        _Field("n", 8, "NetDef"),
    ],
    "OperatorDef": [
        _Field("input", 1, "string", repeated=True),
        _Field("output", 2, "string", repeated=True),
        _Field("name", 3, "string"),
        _Field("type", 4, "string"),
        _Field("arg", 5, "Argument", repeated=True),
        _Field("device_option", 6, "DeviceOption"),
        _Field("debug_info", 10, "string"),
    ],
    "NetDef": [
        _Field("name", 1, "string"),
        _Field("op", 2, "OperatorDef", repeated=True),
        _Field("device_option", 5, "DeviceOption"),
        _Field("arg", 6, "Argument", repeated=True),
        _Field("external_input", 7, "string", repeated=True),
        _Field("external_output", 8, "string", repeated=True),
    ],
}

#: Caffe2's enum TensorProto.DataType.
_DATA_TYPES = {
    T.FLOAT: 1, T.INT32: 2, T.BOOL: 5, T.UINT8: 6, T.INT8: 7, T.UINT16: 8, T.INT16: 9, T.INT64: 10, T.DOUBLE: 13,
}  # fmt: skip

#: PROTO_CUDA in Caffe2's enum DeviceTypeProto.
_CUDA_DEVICE = 1

#: The operator that fills a weight of each type. Other types are filled as one of these, and then cast.
_FILL_OPERATORS = {
    T.FLOAT: "GivenTensorFill",
    T.DOUBLE: "GivenTensorDoubleFill",
    T.INT32: "GivenTensorIntFill",
    T.INT64: "GivenTensorInt64Fill",
    T.BOOL: "GivenTensorBoolFill",
}

#: The output of these must be the same blob as their first input.
_IN_PLACE_OPERATORS = ("ScatterAssign", "ScatterWeightedSum")


@functools.cache
def _net_class() -> type[NetDef]:
    descriptor = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe2.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field in fields:
            label = descriptor.LABEL_REPEATED if field.repeated else descriptor.LABEL_OPTIONAL
            declared = message.field.add(name=field.name, number=field.number, label=label)
            if field.type in _MESSAGES:
                declared.type_name = field.type
            else:
                declared.type = getattr(descriptor, f"TYPE_{field.type.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("NetDef"))


def serialize(graph: ir.Graph, metadata: str, on_cuda: bool) -> tuple[bytes, bytes]:
    """Returns the init net and the predict net."""
    init = _net_class()(name="init")
    for weight in graph.initializers.values():
        _add_fill(init, weight)
    init.external_output.extend(graph.initializers)

    predict = _net_class()(name="predict")
    _add_graph(predict, graph)
    # Caffe2's Predictor wants the inputs listed before the weights.
    predict.external_input.extend([*_blobs(graph.inputs), *graph.initializers])
    predict.external_output.extend(_blobs(graph.outputs))
    predict.arg.add(name=METADATA_KEY, s=metadata.encode())

    if on_cuda:
        for net_or_operator in (init, predict, *init.op, *predict.op):
            net_or_operator.device_option.device_type = _CUDA_DEVICE
    return init.SerializeToString(), predict.SerializeToString()


def _blobs(values: Iterable[Value | None]) -> list[str]:
    return [str(value.name) for value in values if value is not None]


def _add_operator(
    net: NetDef, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any
) -> OperatorDef:
    operator = net.op.add(type=op_type, input=inputs, output=outputs)
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            with np.errstate(over="ignore"):  # Caffe2 stores even doubles as float32
                operator.arg.add(name=name, floats=value.astype("<f4").tobytes())
        elif isinstance(value, np.ndarray | list):
            operator.arg.add(name=name, ints=np.ravel(value).astype(np.int64).tolist())
        elif isinstance(value, str):
            operator.arg.add(name=name, s=value.encode())
        elif isinstance(value, float):
            operator.arg.add(name=name, f=value)
        else:
            operator.arg.add(name=name, i=value)
    return operator


def _add_fill(net: NetDef, weight: Value) -> None:
    array = constant_value(weight)
    assert array is not None
    dtype = weight.dtype or T.FLOAT
    blob = str(weight.name)
    wide_blob = f"{blob}/wide"

    def fill(output: str, fill_type: ir.DataType) -> None:
        _add_operator(net, _FILL_OPERATORS[fill_type], [], [output], shape=list(array.shape), values=array)

    if dtype in _FILL_OPERATORS:
        fill(blob, dtype)
    elif dtype == T.FLOAT16:
        fill(wide_blob, T.FLOAT)
        _add_operator(net, "FloatToHalf", [wide_blob], [blob])
    else:
        fill(wide_blob, T.INT32)
        _add_operator(net, "Cast", [wide_blob], [blob], to=_DATA_TYPES[dtype])


def _add_copies(net: NetDef, sources: Iterable[Value | None], destinations: Iterable[Value]) -> None:
    for source, destination in zip(_blobs(sources), _blobs(destinations)):
        _add_operator(net, "Copy", [source], [destination])


def _add_graph(net: NetDef, graph: ir.Graph) -> None:
    for node in graph:
        match node.op_type:
            case "Identity":
                _add_copies(net, node.inputs, node.outputs)
            case "If":
                _add_if(net, node)
            case "While":
                _add_while(net, node)
            case _:
                _add_node(net, node)


def _add_if(net: NetDef, node: ir.Node) -> None:
    """A branch shares the blobs of the net around it, so it returns its results by copying them to the outputs."""
    operator = _add_operator(net, "If", _blobs(node.inputs), _blobs(node.outputs))
    for side in ("then", "else"):
        branch = node.attributes[f"{side}_branch"].as_graph()
        branch_net = operator.arg.add(name=f"{side}_net").n
        _add_graph(branch_net, branch)
        _add_copies(branch_net, branch.outputs, node.outputs)


def _add_while(net: NetDef, node: ir.Node) -> None:
    """The blobs of the body's inputs are the loop's variables, and the first of them is its condition."""
    body = node.attributes["body"].as_graph()
    _add_copies(net, node.inputs, body.inputs)
    operator = _add_operator(net, "While", _blobs(body.inputs[:1]), [])
    body_net = operator.arg.add(name="loop_net").n
    _add_graph(body_net, body)
    _add_copies(body_net, body.outputs, body.inputs)
    _add_copies(net, body.inputs, node.outputs)


def _add_node(net: NetDef, node: ir.Node) -> None:
    if node.op_type in _IN_PLACE_OPERATORS:
        node.outputs[0].name = _blobs(node.inputs)[0]
    arguments = operators.attribute_values(node)
    if "sizes" in arguments:  # the rule for Reshape cannot call it `shape`, which is a keyword of the builder
        arguments["shape"] = arguments.pop("sizes")
    if node.op_type == "Cast":
        arguments["to"] = _DATA_TYPES[node.outputs[0].dtype or T.FLOAT]
    operator = _add_operator(net, node.op_type, _blobs(node.inputs), _blobs(node.outputs), **arguments)
    # PadImage takes itself for a pool or a convolution if its name has such a word in it.
    operator.name = "" if node.op_type == "PadImage" else node.name
    operator.debug_info = node.doc_string or ""
