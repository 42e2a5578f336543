"""Writes an ONNX file without copying its weights into protobuf's messages, which would hold them twice more.

On the wire, a protobuf message is a run of fields in any order, and a repeated field may be continued later. So the
model is serialized without its weights, and each weight is then appended to the graph straight from its array:

    model's other fields | graph header | graph without weights | initializer header | name, shape, type | bytes | ...

Only the lengths in the headers have to be known beforehand.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.internal.encoder import _VarintBytes

#: No operator's result has a shape that depends on a constant of more bytes than this.
_LARGEST_INLINE_CONSTANT = 4096
#: Protobuf's wire type for messages and bytes.
_LENGTH_DELIMITED = 2


def save(model: ir.Model, path: Path) -> None:
    weights = _large_weights(model)
    proto = _proto_without(model, weights)
    graph_bytes = proto.graph.SerializeToString()
    proto.ClearField("graph")

    tensors = [_tensor_of(value) for value in weights]
    prefixes = [_initializer_prefix(value) for value in weights]
    graph_length = len(graph_bytes) + sum(map(len, prefixes)) + sum(tensor.nbytes for tensor in tensors)
    with path.open("wb") as file:
        file.write(proto.SerializeToString())
        file.write(_field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph_length))
        file.write(graph_bytes)
        for prefix, tensor in zip(prefixes, tensors):
            file.write(prefix)
            file.write(_raw_data(tensor))


def without_weights(model: ir.Model) -> onnx.ModelProto:
    """The model with its large weights as inputs, which is all that the checker needs."""
    weights = _large_weights(model)
    proto = _proto_without(model, weights)
    for value in weights:
        if not value.is_graph_input():
            tensor = _tensor_of(value)
            declaration = onnx.helper.make_tensor_value_info(str(value.name), tensor.dtype, tensor.shape.numpy())
            proto.graph.input.append(declaration)
    return proto


def _large_weights(model: ir.Model) -> list[ir.Value]:
    def is_large(tensor: ir.TensorProtocol | None) -> bool:
        return tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes > _LARGEST_INLINE_CONSTANT

    return [value for value in model.graph.initializers.values() if is_large(value.const_value)]


def _tensor_of(weight: ir.Value) -> ir.TensorProtocol:
    assert weight.const_value is not None
    return weight.const_value


def _proto_without(model: ir.Model, weights: list[ir.Value]) -> onnx.ModelProto:
    """Serializes the model with empty tensors in place of the weights, and then takes those out."""
    tensors = [value.const_value for value in weights]
    try:
        for value in weights:
            value.const_value = ir.Tensor(np.zeros(0, np.uint8))
        proto = ir.to_proto(model)
    finally:
        for value, tensor in zip(weights, tensors):
            value.const_value = tensor
    names = {value.name for value in weights}
    for field in (proto.graph.initializer, proto.graph.value_info):
        kept = [entry for entry in field if entry.name not in names]
        del field[:]
        field.extend(kept)
    return proto


def _initializer_prefix(weight: ir.Value) -> bytes:
    """All the bytes of an initializer that come before its elements."""
    tensor = _tensor_of(weight)
    description = onnx.TensorProto(name=weight.name, dims=tensor.shape.numpy(), data_type=tensor.dtype)
    fields = description.SerializeToString() + _field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
    return _field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + tensor.nbytes) + fields


def _field_header(field_number: int, length: int) -> bytes:
    return bytes(_VarintBytes(field_number << 3 | _LENGTH_DELIMITED) + _VarintBytes(length))


def _raw_data(tensor: ir.TensorProtocol) -> bytes | memoryview:
    """A view of the elements. Those of less than a byte have to be packed, which makes a copy."""
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).view(np.uint8).data
