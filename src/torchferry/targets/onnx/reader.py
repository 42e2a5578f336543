"""The contents of an ONNX file."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from torchferry.core.interface import METADATA_KEY
from torchferry.core.job_results import Node
from torchferry.graph import files
from torchferry.graph.origins import source_line
from torchferry.targets import protobuf_wire
from torchferry.targets.listing import Listing

_SMALL = 1024  # bytes; such a tensor may be a shape, which inference needs
_DATA = (4, 5, 6, 7, 9, 10, 11)  # the fields of a TensorProto that hold its elements


def _tensor(view: memoryview) -> bytes:
    return bytes(view) if len(view) <= _SMALL else protobuf_wire.rewritten(view, dict.fromkeys(_DATA))


def _node(view: memoryview) -> bytes:
    def attribute(inner: memoryview) -> bytes:
        return protobuf_wire.rewritten(inner, {5: _tensor, 6: _graph, 10: _tensor, 11: _graph})

    return bytes(view) if len(view) <= _SMALL else protobuf_wire.rewritten(view, {5: attribute})


def _graph(view: memoryview) -> bytes:
    return protobuf_wire.rewritten(view, {1: _node, 5: _tensor})


def read(view: memoryview, with_shapes: bool) -> Listing:
    proto = onnx.ModelProto.FromString(protobuf_wire.rewritten(view, {7: _graph}))
    if not proto.graph.output:
        raise ValueError("it holds no graph with outputs")
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto) if with_shapes else proto)
    nodes = [
        Node(
            name=node.name or "",
            op_type=node.op_type,
            inputs=files.ports(filter(None, node.inputs)),
            outputs=files.ports(node.outputs),
            where=source_line(node),
        )
        for node in model.graph.all_nodes()
    ]
    stored = [x.const_value for graph in (model.graph, *model.graph.subgraphs()) for x in graph.initializers.values()]
    stored += [node.attributes.get_tensor("value") for node in model.graph.all_nodes() if node.op_type == "Constant"]
    parameters = sum(tensor.size for tensor in stored if tensor is not None)
    metadata, opset = model.metadata_props.get(METADATA_KEY), model.opset_imports.get("")
    beside = sum(tensor.nbytes for tensor in stored if isinstance(tensor, ir.ExternalTensor))
    return Listing(files.inputs(model), files.outputs(model), nodes, parameters, metadata, opset, beside)
