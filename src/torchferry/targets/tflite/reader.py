"""The contents of a TFLite file. Its format is made to be read in place."""

from __future__ import annotations

import math
from typing import Any

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.runtimes import runtime as runtimes
from torchferry.targets.listing import Listing


def _all(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def read(view: memoryview) -> Listing:
    runtimes.LITERT.require()
    from ai_edge_litert import schema_py_generated as schema

    model, listing = schema.Model.GetRootAs(view), Listing([], [], [], 0, None)
    builtins, dtypes = (
        {n: name for name, n in vars(each).items()} for each in (schema.BuiltinOperator, schema.TensorType)
    )
    codes = [
        (code.CustomCode() or b"").decode() or builtins[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        for code in _all(model, "OperatorCodes")
    ]
    for number, graph in enumerate(_all(model, "Subgraphs")):
        ports = []
        for tensor in _all(graph, "Tensors"):
            shape = [None if size < 0 else size for size in _all(tensor, "ShapeSignature") or _all(tensor, "Shape")]
            ports.append(Port(name=(tensor.Name() or b"").decode(), shape=shape, dtype=dtypes[tensor.Type()].lower()))
            stored = model.Buffers(tensor.Buffer())
            listing.parameters += math.prod(_all(tensor, "Shape")) if stored.DataLength() or stored.Size() else 0
        for op in _all(graph, "Operators"):
            inputs, outputs = ([ports[i] for i in _all(op, end) if i >= 0] for end in ("Inputs", "Outputs"))
            name = outputs[0]["name"] if outputs else ""
            listing.nodes.append(
                Node(name=name, op_type=codes[op.OpcodeIndex()], inputs=inputs, outputs=outputs, where=None)
            )
        if number == 0:
            listing.inputs, listing.outputs = ([ports[i] for i in _all(graph, end)] for end in ("Inputs", "Outputs"))
    for entry in _all(model, "Metadata"):
        if entry.Name() == METADATA_KEY.encode():
            listing.metadata = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().decode()
    return listing
