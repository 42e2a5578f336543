"""Lists the contents of an ONNX file without loading its weights.

The elements of large tensors are dropped from the message on the wire, and what is left is parsed as usual.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from torchferry.core import protobuf_wire
from torchferry.core.interface import METADATA_KEY
from torchferry.core.job_results import Node
from torchferry.graph import files
from torchferry.graph.origins import source_line
from torchferry.targets.listing import Listing

#: A tensor or node up to this size is kept whole. It may hold a shape, which shape inference needs.
_SMALL_BYTES = 1024

#: The fields of a TensorProto that hold its elements.
_DATA_FIELDS = (
    onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER,
    onnx.TensorProto.INT32_DATA_FIELD_NUMBER,
    onnx.TensorProto.STRING_DATA_FIELD_NUMBER,
    onnx.TensorProto.INT64_DATA_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
    onnx.TensorProto.DOUBLE_DATA_FIELD_NUMBER,
    onnx.TensorProto.UINT64_DATA_FIELD_NUMBER,
)


def read(view: memoryview, with_shapes: bool) -> Listing:
    """Lists a serialized ModelProto. `with_shapes` also infers the shapes of the values between nodes."""
    stripped = protobuf_wire.rewrite(view, {onnx.ModelProto.GRAPH_FIELD_NUMBER: _strip_graph})
    proto = onnx.ModelProto.FromString(stripped)
    if not proto.graph.output:
        raise ValueError("it holds no graph with outputs")
    if with_shapes:
        proto = onnx.shape_inference.infer_shapes(proto)
    model = ir.from_proto(proto)
    weights = _weights(model.graph)
    return Listing(
        inputs=files.inputs(model),
        outputs=files.outputs(model),
        nodes=[_describe(node) for node in model.graph.all_nodes()],
        parameters=sum(tensor.size for tensor in weights),
        metadata=model.metadata_props.get(METADATA_KEY),
        opset=model.opset_imports.get(""),
        bytes_beside=sum(tensor.nbytes for tensor in weights if isinstance(tensor, ir.ExternalTensor)),
    )


def _describe(node: ir.Node) -> Node:
    return Node(
        name=node.name or "",
        op_type=node.op_type,
        inputs=files.ports(x for x in node.inputs if x is not None),
        outputs=files.ports(node.outputs),
        where=source_line(node),
    )


def _weights(main: ir.Graph) -> list[ir.TensorProtocol]:
    """Returns the tensors of all initializers and Constant nodes, in subgraphs too."""
    tensors = [x.const_value for graph in (main, *main.subgraphs()) for x in graph.initializers.values()]
    tensors += [node.attributes.get_tensor("value") for node in main.all_nodes() if node.op_type == "Constant"]
    return [tensor for tensor in tensors if tensor is not None]


def _strip_graph(view: memoryview) -> bytes:
    changes = {
        onnx.GraphProto.NODE_FIELD_NUMBER: _strip_node,
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER: _strip_tensor,
    }
    return protobuf_wire.rewrite(view, changes)


def _strip_node(view: memoryview) -> bytes:
    if len(view) <= _SMALL_BYTES:
        return bytes(view)
    return protobuf_wire.rewrite(view, {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: _strip_attribute})


def _strip_attribute(view: memoryview) -> bytes:
    changes = {
        onnx.AttributeProto.T_FIELD_NUMBER: _strip_tensor,
        onnx.AttributeProto.G_FIELD_NUMBER: _strip_graph,
        onnx.AttributeProto.TENSORS_FIELD_NUMBER: _strip_tensor,
        onnx.AttributeProto.GRAPHS_FIELD_NUMBER: _strip_graph,
    }
    return protobuf_wire.rewrite(view, changes)


def _strip_tensor(view: memoryview) -> bytes:
    if len(view) <= _SMALL_BYTES:
        return bytes(view)
    return protobuf_wire.rewrite(view, dict.fromkeys(_DATA_FIELDS, None))
