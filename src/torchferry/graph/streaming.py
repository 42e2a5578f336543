"""Writes an ONNX file without copying its weights into protobuf's messages, which would hold them twice more."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.internal.encoder import _VarintBytes

_LARGE = 4096  # bytes; no operator's result has a shape that depends on so large a constant


def _weights(model: ir.Model) -> list[ir.Value]:
    def is_large(value: ir.Value) -> bool:
        tensor = value.const_value
        return tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes > _LARGE

    return [value for value in model.graph.initializers.values() if is_large(value)]


def _without(model: ir.Model, weights: list[ir.Value]) -> onnx.ModelProto:
    tensors = [value.const_value for value in weights]
    try:
        for value in weights:
            value.const_value = ir.Tensor(np.zeros(0, np.uint8))
        proto = ir.to_proto(model)
    finally:
        for value, tensor in zip(weights, tensors):
            value.const_value = tensor
    names = {value.name for value in weights}
    for field in proto.graph.initializer, proto.graph.value_info:
        kept = [each for each in field if each.name not in names]
        del field[:]
        field.extend(kept)
    return proto


def without_weights(model: ir.Model) -> onnx.ModelProto:
    """With its large weights as inputs, which is all that the checker needs."""
    proto, declared = _without(model, weights := _weights(model)), set(model.graph.inputs)
    for value in (value for value in weights if value not in declared):
        assert value.const_value is not None
        dtype, shape = value.const_value.dtype, value.const_value.shape.numpy()
        proto.graph.input.append(onnx.helper.make_tensor_value_info(str(value.name), dtype, shape))
    return proto


def _head(field: int, length: int) -> bytes:
    """What stands before a message or a run of bytes."""
    return bytes(_VarintBytes(field << 3 | 2) + _VarintBytes(length))


def save(model: ir.Model, path: Path) -> None:
    proto, entries = _without(model, weights := _weights(model)), []
    for value in weights:
        tensor = value.const_value
        assert tensor is not None
        facts = onnx.TensorProto(name=value.name, dims=tensor.shape.numpy(), data_type=tensor.dtype).SerializeToString()
        facts += _head(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        entries.append((_head(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(facts) + tensor.nbytes) + facts, tensor))
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    with path.open("wb") as file:
        length = len(graph) + sum(len(head) + tensor.nbytes for head, tensor in entries)
        file.write(proto.SerializeToString() + _head(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
        for head, tensor in entries:
            file.write(head)
            is_plain = tensor.dtype.bitwidth >= 8
            file.write(np.ascontiguousarray(tensor.numpy()).view(np.uint8).data if is_plain else tensor.tobytes())
