"""Writes a graph of Caffe2's operators as its two nets."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from torchferry.core.interface import METADATA_KEY
from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value

T = ir.DataType

#: The fields of caffe2.proto that are written. `floats` are given as bytes, which is how protobuf packs them.
_MESSAGES = {
    "DeviceOption": {"device_type": (1, "int32")},
    "Argument": {
        "name": (1, "string"), "f": (2, "float"), "i": (3, "int64"), "s": (4, "bytes"), "floats": (5, "bytes"),
        "ints": (6, "int64*"), "n": (8, "NetDef"),
    },
    "OperatorDef": {
        "input": (1, "string*"), "output": (2, "string*"), "name": (3, "string"), "type": (4, "string"),
        "arg": (5, "Argument*"), "device_option": (6, "DeviceOption"), "debug_info": (10, "string"),
    },
    "NetDef": {
        "name": (1, "string"), "op": (2, "OperatorDef*"), "device_option": (5, "DeviceOption"),
        "arg": (6, "Argument*"), "external_input": (7, "string*"), "external_output": (8, "string*"),
    },
}  # fmt: skip
_TYPES = {T.FLOAT: 1, T.INT32: 2, T.BOOL: 5, T.UINT8: 6, T.INT8: 7, T.UINT16: 8, T.INT16: 9, T.INT64: 10, T.DOUBLE: 13}
_FILLS = {T.FLOAT: "", T.DOUBLE: "Double", T.INT64: "Int64", T.BOOL: "Bool"}
_IN_PLACE = ("ScatterAssign", "ScatterWeightedSum")
_CUDA = 1


@functools.cache
def _net_class() -> Any:
    file, field = descriptor_pb2.FileDescriptorProto(name="caffe2.proto"), descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, spelled) in fields.items():
            kind, label = spelled.rstrip("*"), field.LABEL_REPEATED if "*" in spelled else field.LABEL_OPTIONAL
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": getattr(field, f"TYPE_{kind.upper()}")}
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("NetDef"))


def serialised(graph: ir.Graph, metadata: str, on_cuda: bool) -> tuple[bytes, bytes]:
    """The net that fills the weights, and the one that predicts. A Predictor wants the inputs listed first."""
    init, predict = (_net_class()(name=name) for name in ("init", "predict"))
    for weight in graph.initializers.values():
        _fill(init, weight)
    _write(predict, graph)
    init.external_output.extend(graph.initializers)
    predict.external_input.extend([*_names(graph.inputs), *graph.initializers])
    predict.external_output.extend(_names(graph.outputs))
    predict.arg.add(name=METADATA_KEY, s=metadata.encode())
    for net in (init, predict) if on_cuda else ():
        for each in (net, *net.op):
            each.device_option.device_type = _CUDA
    return init.SerializeToString(), predict.SerializeToString()


def _names(values: Iterable[Value | None]) -> list[str]:
    return [str(value.name) for value in values if value]


def _operator(net: Any, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> Any:
    operator = net.op.add(type=op_type, input=inputs, output=outputs)
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            with np.errstate(over="ignore"):  # Caffe2 keeps even doubles as floats
                operator.arg.add(name=name, floats=value.astype("<f4").tobytes())
        elif isinstance(value, np.ndarray | list):
            operator.arg.add(name=name, ints=np.ravel(value).astype(np.int64).tolist())
        elif isinstance(value, str):
            operator.arg.add(name=name, s=value.encode())
        else:
            operator.arg.add(name=name, **{"f" if isinstance(value, float) else "i": value})
    return operator


def _fill(net: Any, weight: Value) -> None:
    array, dtype, name = constant_value(weight), weight.dtype or T.FLOAT, str(weight.name)
    assert array is not None
    is_cast = dtype not in (*_FILLS, T.INT32)
    filled = f"{name}/wide" if is_cast else name
    kind = "" if dtype == T.FLOAT16 else _FILLS.get(dtype, "Int")
    _operator(net, f"GivenTensor{kind}Fill", [], [filled], shape=list(array.shape), values=array)
    if dtype == T.FLOAT16:
        _operator(net, "FloatToHalf", [filled], [name])
    elif is_cast:
        _operator(net, "Cast", [filled], [name], to=_TYPES[dtype])


def _copy(net: Any, sources: Iterable[Value | None], targets: Iterable[Value]) -> None:
    for source, target in zip(_names(sources), _names(targets)):
        _operator(net, "Copy", [source], [target])


def _write(net: Any, graph: ir.Graph) -> None:
    """The nets inside a node share the blobs of the net around it."""
    for node in graph:
        attrs = operators.attribute_values(node)
        match node.op_type:
            case "Identity":
                _copy(net, node.inputs, node.outputs)
            case "If":
                operator = _operator(net, "If", _names(node.inputs), _names(node.outputs))
                for side in ("then", "else"):
                    _write(inner := operator.arg.add(name=f"{side}_net").n, attrs[f"{side}_branch"])
                    _copy(inner, attrs[f"{side}_branch"].outputs, node.outputs)
            case "While":
                _copy(net, node.inputs, (body := attrs["body"]).inputs)
                _write(inner := _operator(net, "While", _names(body.inputs[:1]), []).arg.add(name="loop_net").n, body)
                _copy(inner, body.outputs, body.inputs)
                _copy(net, body.inputs, node.outputs)
            case _:
                if node.op_type in _IN_PLACE:
                    node.outputs[0].name = _names(node.inputs)[0]
                attrs = {"shape" if name == "sizes" else name: value for name, value in attrs.items()}
                attrs |= {"to": _TYPES[node.outputs[0].dtype or T.FLOAT]} if node.op_type == "Cast" else {}
                operator = _operator(net, node.op_type, _names(node.inputs), _names(node.outputs), **attrs)
                # PadImage takes itself for a pool or a convolution if its name has such a word in it.
                operator.name = "" if node.op_type == "PadImage" else node.name
                operator.debug_info = node.doc_string or ""
