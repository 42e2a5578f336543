"""Reads an ONNX file's graph, and leaves its weights where they are.

To parse a file is to copy all its weights, and the file's own bytes are a second copy while that lasts. But ONNX can
also refer to a weight by a file, an offset and a length. So each large weight is cut out of the message, and is given
a reference to the place in this same file where its bytes lie:

    initializer { name: "w"  raw_data: <64 MB> }
    initializer { name: "w"  external_data: { location: "model.onnx"  offset: 1042  length: 67108864 } }

All other bytes stay as they are. The worker of ONNX Runtime imports this too, so it needs no onnx_ir.
"""

from __future__ import annotations

import math
import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, StringStringEntryProto, TensorProto, helper

from torchferry.core import protobuf_wire

#: Smaller weights are not worth a map, and shape inference may need their values.
SMALLEST_REFERRED_BYTES = 2**16
#: Protobuf cannot parse a message of more bytes than this.
_LONGEST_MESSAGE = 2**31 - 1


class GraphWithReferences(NamedTuple):
    """A model whose large weights have been replaced by references into its own file."""

    #: A serialized ModelProto. The references are relative to the folder of the file, with links resolved.
    serialized: bytes
    #: The offset of each weight that was cut out, by its name.
    offsets: dict[str, int]
    #: The files in which the original keeps weights of its own accord.
    data_files: set[str]


def cut_out_weights(path: Path, content: mmap.mmap) -> GraphWithReferences:
    """`content` is the mapped file. Raises ValueError if that is no message which protobuf would parse."""
    if len(content) > _LONGEST_MESSAGE:
        raise ValueError("the file is too long")
    offsets = {}
    data_files: set[str] = set()

    def rewrite_tensor(encoded: memoryview) -> bytes:
        raw_data = protobuf_wire.parse(encoded)[TensorProto.RAW_DATA_FIELD_NUMBER]
        tensor = TensorProto.FromString(protobuf_wire.rewrite(encoded, {TensorProto.RAW_DATA_FIELD_NUMBER: None}))
        if tensor.data_location == TensorProto.EXTERNAL:
            data_files.update(entry.value for entry in tensor.external_data if entry.key == "location")
            return bytes(encoded)
        if len(raw_data) != 1 or len(raw_data[0]) < SMALLEST_REFERRED_BYTES or not _fills(raw_data[0], tensor):
            return bytes(encoded)
        offsets[tensor.name] = _address_of(raw_data[0]) - _address_of(memoryview(content))
        reference = {"location": path.resolve().name, "offset": offsets[tensor.name], "length": len(raw_data[0])}
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.extend(StringStringEntryProto(key=key, value=str(item)) for key, item in reference.items())
        return tensor.SerializeToString()

    def rewrite_graph(encoded: memoryview) -> bytes:
        return protobuf_wire.rewrite(encoded, {GraphProto.INITIALIZER_FIELD_NUMBER: rewrite_tensor})

    try:
        serialized = protobuf_wire.rewrite(memoryview(content), {ModelProto.GRAPH_FIELD_NUMBER: rewrite_graph})
    except (IndexError, TypeError, DecodeError) as error:
        raise ValueError("the file is no ONNX model") from error
    return GraphWithReferences(serialized, offsets, data_files)


def _fills(raw_data: memoryview, tensor: TensorProto) -> bool:
    """Whether these are just the bytes of the tensor's elements. Packed and truncated ones are left to the reader."""
    if tensor.data_type not in helper.get_all_tensor_dtypes() or tensor.data_type == TensorProto.STRING:
        return False
    return len(raw_data) == math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _address_of(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)
