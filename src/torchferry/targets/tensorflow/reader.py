"""Lists the contents of a frozen graph or a SavedModel, without TensorFlow and without loading its weights."""

from __future__ import annotations

import math

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.core.protobuf_wire import Message, integer, parse, submessage, text, texts
from torchferry.targets.listing import Listing, named
from torchferry.targets.tensorflow.names import STORAGE_SCOPE

# Field numbers from TensorFlow's .proto files, each named after its message and its field.
_SAVED_MODEL_META_GRAPHS = 2
_META_GRAPH_GRAPH_DEF = 2
_META_GRAPH_SIGNATURE_DEF = 5
_SIGNATURE_INPUTS = 1
_SIGNATURE_OUTPUTS = 2
_TENSOR_INFO_DTYPE = 2
_TENSOR_INFO_SHAPE = 3
_GRAPH_NODE = 1
_GRAPH_LIBRARY = 2
_LIBRARY_FUNCTION = 1
_FUNCTION_NODE = 3
_NODE_NAME = 1
_NODE_OP = 2
_NODE_INPUT = 3
_NODE_ATTR = 5
_ATTR_TYPE = 6
_ATTR_SHAPE = 7
_ATTR_TENSOR = 8
_TENSOR_DTYPE = 1
_TENSOR_SHAPE = 2
_TENSOR_STRING_VAL = 8
_SHAPE_DIM = 2
_DIM_SIZE = 1
# Protobuf writes a map as a repeated message with these two fields.
_MAP_KEY = 1
_MAP_VALUE = 2

#: TensorFlow's enum DataType.
_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 9: "int64", 10: "bool",
    14: "bfloat16", 17: "uint16", 19: "float16", 22: "uint32", 23: "uint64",
}  # fmt: skip


def read_saved(view: memoryview) -> Listing:
    """Lists a saved_model.pb. Its inputs and outputs are those of the default signature, if it has one."""
    meta_graph = parse(parse(view)[_SAVED_MODEL_META_GRAPHS][0])
    listing = read_frozen(meta_graph[_META_GRAPH_GRAPH_DEF][0])
    signature = _parse_map(meta_graph[_META_GRAPH_SIGNATURE_DEF]).get("serving_default")
    if signature is not None:
        listing.inputs = _signature_ports(signature[_SIGNATURE_INPUTS])
        listing.outputs = _signature_ports(signature[_SIGNATURE_OUTPUTS])
    return listing


def read_frozen(view: memoryview) -> Listing:
    """Lists a GraphDef. Its inputs are the placeholders, and its outputs are the nodes that no other node reads."""
    listing = Listing(inputs=[], outputs=[], nodes=[], parameters=0, metadata=None)
    # The file states a type and a shape only for constants, placeholders and variables.
    typed: dict[str, Port] = {}
    for node in map(parse, _all_nodes(parse(view))):
        name = text(node[_NODE_NAME])
        op_type = text(node[_NODE_OP])
        attrs = _parse_map(node[_NODE_ATTR])
        if name.startswith(f"{STORAGE_SCOPE}/") and op_type != "VarHandleOp":
            continue
        if op_type == "Const":
            tensor = parse(attrs["value"][_ATTR_TENSOR][0])
            typed[name] = _port(name, tensor[_TENSOR_DTYPE], tensor[_TENSOR_SHAPE])
            if name == f"{METADATA_KEY}/metadata":
                listing.metadata = text(tensor[_TENSOR_STRING_VAL])
            else:
                listing.parameters += _element_count(typed[name])
        elif op_type == "Placeholder":
            typed[name] = _declared_port(name, attrs)
            listing.inputs.append(typed[name])
        elif op_type in ("VarHandleOp", "VariableV2"):
            typed[name] = _declared_port(name, attrs)
            listing.parameters += _element_count(typed[name])
        else:
            inputs = named(texts(node[_NODE_INPUT]), typed)
            listing.nodes.append(Node(name=name, op_type=op_type, inputs=inputs, outputs=named([name]), where=None))
    consumed = {_producer_name(port["name"]) for node in listing.nodes for port in node["inputs"]}
    listing.outputs = named(node["name"] for node in listing.nodes if node["name"] not in consumed)
    return listing


def _all_nodes(graph: Message) -> list[memoryview]:
    """Returns the nodes of the graph, and then those of its functions."""
    nodes = list(graph[_GRAPH_NODE])
    for library in graph[_GRAPH_LIBRARY]:
        for function in parse(library)[_LIBRARY_FUNCTION]:
            nodes += parse(function)[_FUNCTION_NODE]
    return nodes


def _producer_name(node_input: str) -> str:
    """A node's input is written "node", "node:1" for a later output, or "^node" for a control dependency."""
    return node_input.lstrip("^").partition(":")[0]


def _parse_map(entries: list[memoryview]) -> dict[str, Message]:
    return {text(entry[_MAP_KEY]): submessage(entry[_MAP_VALUE]) for entry in map(parse, entries)}


def _signature_ports(entries: list[memoryview]) -> list[Port]:
    infos = sorted(_parse_map(entries).items())
    return [_port(name, info[_TENSOR_INFO_DTYPE], info[_TENSOR_INFO_SHAPE]) for name, info in infos]


def _declared_port(name: str, attrs: dict[str, Message]) -> Port:
    shape = attrs["shape"][_ATTR_SHAPE] if "shape" in attrs else []
    return _port(name, attrs["dtype"][_ATTR_TYPE], shape)


def _port(name: str, dtype_field: list[int], shape_field: list[memoryview]) -> Port:
    sizes = [integer(parse(dim)[_DIM_SIZE]) for dim in submessage(shape_field)[_SHAPE_DIM]]
    dtype = _DTYPES.get(integer(dtype_field), "other")
    return Port(name=name, shape=[None if size < 0 else size for size in sizes], dtype=dtype)


def _element_count(port: Port) -> int:
    return math.prod(size for size in port["shape"] if isinstance(size, int))
