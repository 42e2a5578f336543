"""Writes an ONNX file without copying its weights into protobuf's messages, which would hold them twice more.

On the wire, a protobuf message is a run of fields in any order, and a repeated field may be continued later. So the
model is serialized without its weights, and each weight is then appended to the graph straight from its array:

    model's other fields | graph header | graph without weights | initializer header | name, shape, type | bytes | ...

Only the lengths in the headers have to be known beforehand. A weight that is a transposed view, as that of each
Linear is, gets its order in pieces of a few MB as it is written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.internal.encoder import _VarintBytes

#: No operator's result has a shape that depends on a constant of more bytes than this.
_LARGEST_INLINE_CONSTANT = 4096
#: Protobuf's wire type for messages and bytes.
_LENGTH_DELIMITED = 2
#: About this many bytes of a weight are put in order at a time.
_PIECE_BYTES = 2**22
#: A transposed matrix is copied in strips of this many columns, whose lines stay in the cache until they are used up.
_STRIP_COLUMNS = 64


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
            _write_elements(tensor, file)


def save_with_data_file(model: ir.Model, path: Path, data_name: str) -> None:
    """Writes the weights into a file of that name, beside the graph."""
    with _replaced(_large_weights(model), _streamed):
        ir.save(model, path, format="protobuf", external_data=data_name)


class _StreamedTensor(ir.Tensor[np.ndarray]):
    """onnx_ir would write a transposed view one element at a time."""

    def tofile(self, file: Any) -> None:
        _write_elements(self, file)


def _streamed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.Tensor):
        return tensor
    return _StreamedTensor(tensor.numpy(), tensor.dtype, name=tensor.name, doc_string=tensor.doc_string)


@contextlib.contextmanager
def _replaced(weights: list[ir.Value], replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> Iterator[None]:
    """Gives the weights other tensors for the duration of the block."""
    tensors = [_tensor_of(value) for value in weights]
    try:
        for value, tensor in zip(weights, tensors):
            value.const_value = replace(tensor)
        yield
    finally:
        for value, tensor in zip(weights, tensors):
            value.const_value = tensor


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
    with _replaced(weights, lambda _: ir.Tensor(np.zeros(0, np.uint8))):
        proto = ir.to_proto(model)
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


def _write_elements(tensor: ir.TensorProtocol, file: IO[bytes]) -> None:
    """Elements of less than a byte have to be packed, which makes a copy."""
    if tensor.dtype.bitwidth < 8:
        file.write(tensor.tobytes())
        return
    for piece in _pieces(tensor.numpy()):
        file.write(_in_order(piece).reshape(-1).view(np.uint8).data)


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Splits an array along its first axis."""
    if array.flags.c_contiguous:
        yield array
        return
    rows = max(1, _PIECE_BYTES // array[0].nbytes)
    for start in range(0, len(array), rows):
        yield array[start : start + rows]


def _in_order(array: np.ndarray) -> np.ndarray:
    """The array with its elements in row-major order in memory."""
    if array.flags.c_contiguous or array.ndim != 2:
        return np.ascontiguousarray(array)
    ordered = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _STRIP_COLUMNS):
        ordered[:, start : start + _STRIP_COLUMNS] = array[:, start : start + _STRIP_COLUMNS]
    return ordered
