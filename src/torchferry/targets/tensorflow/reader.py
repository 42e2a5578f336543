"""The contents of a frozen graph and of a SavedModel, by the field numbers of their .proto files."""

from __future__ import annotations

import math
from typing import Any

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.targets import protobuf_wire
from torchferry.targets.listing import Listing, named

_DTYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 9: "int64"}
_DTYPES |= {10: "bool", 14: "bfloat16", 17: "uint16", 19: "float16", 22: "uint32", 23: "uint64"}


def _map(entries: list[memoryview]) -> dict[str, dict[int, list[Any]]]:
    return {
        protobuf_wire.text(entry[1]): protobuf_wire.message(*entry[2][:1])
        for entry in map(protobuf_wire.message, entries)
    }


def _port(name: str, dtype: list[int], shape: list[memoryview]) -> Port:
    sizes = [protobuf_wire.signed(sum(protobuf_wire.message(axis)[1])) for axis in protobuf_wire.message(*shape[:1])[2]]
    return Port(name=name, shape=[None if size < 0 else size for size in sizes], dtype=_DTYPES.get(sum(dtype), "other"))


def read_frozen(view: memoryview) -> Listing:
    graph, listing, known = protobuf_wire.message(view), Listing([], [], [], 0, None), dict[str, Port]()
    functions = [function for library in graph[2] for function in protobuf_wire.message(library)[1]]
    for node in map(
        protobuf_wire.message, [*graph[1], *(inner for each in functions for inner in protobuf_wire.message(each)[3])]
    ):
        name, op_type, attrs = protobuf_wire.text(node[1]), protobuf_wire.text(node[2]), _map(node[5])
        if op_type == "Const":
            tensor = protobuf_wire.message(attrs["value"][8][0])
            known[name] = _port(name, tensor[1], tensor[2])
            if name == f"{METADATA_KEY}/metadata":
                listing.metadata = protobuf_wire.text(tensor[8])
            else:
                listing.parameters += math.prod(size for size in known[name]["shape"] if isinstance(size, int))
        elif op_type in ("Placeholder", "VarHandleOp", "VariableV2"):
            known[name] = _port(name, attrs["dtype"][6], attrs["shape"][7] if "shape" in attrs else [])
            if op_type == "Placeholder":
                listing.inputs.append(known[name])
            else:
                listing.parameters += math.prod(size for size in known[name]["shape"] if isinstance(size, int))
        else:
            inputs = named((protobuf_wire.text([each]) for each in node[3]), known)
            listing.nodes.append(Node(name=name, op_type=op_type, inputs=inputs, outputs=named([name]), where=None))
    read = {port["name"].lstrip("^").partition(":")[0] for node in listing.nodes for port in node["inputs"]}
    listing.outputs = named(node["name"] for node in listing.nodes if node["name"] not in read)
    return listing


def read_saved(view: memoryview) -> Listing:
    meta = protobuf_wire.message(protobuf_wire.message(view)[2][0])
    listing, signature = read_frozen(meta[2][0]), _map(meta[5]).get("serving_default")
    if signature is not None:
        listing.inputs, listing.outputs = (
            [_port(name, info[2], info[3]) for name, info in sorted(_map(signature[end]).items())] for end in (1, 2)
        )
    return listing
