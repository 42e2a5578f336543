"""Lists the contents of a TFLite file. A flatbuffer is read in place, so its weights are not loaded."""

from __future__ import annotations

import math
from typing import Any

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.targets.listing import Listing
from torchferry.targets.tflite.runtime import LITERT


def read(view: memoryview) -> Listing:
    """Lists the nodes of all subgraphs. The inputs and outputs are those of the first, which is the main graph."""
    LITERT.require()
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(view)
    builtin_names = _enum_names(schema.BuiltinOperator)
    dtype_names = _enum_names(schema.TensorType)
    op_types = [_op_type(code, builtin_names) for code in _vector(model, "OperatorCodes")]

    listing = Listing(inputs=[], outputs=[], nodes=[], parameters=0, metadata=_metadata(model))
    for graph_index, graph in enumerate(_vector(model, "Subgraphs")):
        tensors = _vector(graph, "Tensors")
        ports = [_port(tensor, dtype_names) for tensor in tensors]
        listing.parameters += sum(_parameter_count(model, tensor) for tensor in tensors)
        listing.nodes += [_node(operator, op_types, ports) for operator in _vector(graph, "Operators")]
        if graph_index == 0:
            listing.inputs = [ports[index] for index in _vector(graph, "Inputs")]
            listing.outputs = [ports[index] for index in _vector(graph, "Outputs")]
    return listing


def _vector(table: Any, field: str) -> list[Any]:
    """Returns a vector field as a list. The generated code has only `Field(index)` and `FieldLength()`."""
    entry_at = getattr(table, field)
    length = getattr(table, f"{field}Length")()
    return [entry_at(index) for index in range(length)]


def _enum_names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items()}


def _op_type(code: Any, builtin_names: dict[int, str]) -> str:
    if code.CustomCode():
        return code.CustomCode().decode()
    # Old files set only the deprecated field, which in turn cannot hold the codes of new operators.
    return builtin_names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]


def _port(tensor: Any, dtype_names: dict[int, str]) -> Port:
    sizes = _vector(tensor, "ShapeSignature") or _vector(tensor, "Shape")
    return Port(
        name=(tensor.Name() or b"").decode(),
        shape=[None if size < 0 else size for size in sizes],
        dtype=dtype_names[tensor.Type()].lower(),
    )


def _parameter_count(model: Any, tensor: Any) -> int:
    buffer = model.Buffers(tensor.Buffer())
    is_constant = buffer.DataLength() or buffer.Size()  # Size is set for data that lies behind the flatbuffer
    return math.prod(_vector(tensor, "Shape")) if is_constant else 0


def _node(operator: Any, op_types: list[str], ports: list[Port]) -> Node:
    """An operator has no name, so it gets that of its first output. An index of -1 is a tensor that is left out."""
    inputs = [ports[index] for index in _vector(operator, "Inputs") if index >= 0]
    outputs = [ports[index] for index in _vector(operator, "Outputs") if index >= 0]
    name = outputs[0]["name"] if outputs else ""
    return Node(name=name, op_type=op_types[operator.OpcodeIndex()], inputs=inputs, outputs=outputs, where=None)


def _metadata(model: Any) -> str | None:
    metadata = None
    for entry in _vector(model, "Metadata"):
        if entry.Name() == METADATA_KEY.encode():
            metadata = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().decode()
    return metadata
