"""Keeps OpenVINO from losing a result of an If or a Loop whose shape is dynamic.

The CPU plugin lets tensors share buffers. When a later tensor outgrows the buffer that it shares with such a result,
the buffer is replaced before the result has been read. So a run is wrong if it is the first at its size, and right if
it is repeated. Swin's mask showed this in OpenVINO 2026.5.

    mask = If(...)        becomes        result = If(...)
    Add(scores, mask)                    mask = Expand(result, Shape(result))
                                         Add(scores, mask)

The plugin keeps the buffers around a node whose shape depends on an input's values, as that of Expand does. It costs
one copy.
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder


def copy_dynamic_results(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type not in ("If", "Loop"):
            continue
        for result in node.outputs:
            if result.uses() and (result.shape is None or result.shape.is_dynamic()):
                _copy_for_readers(node, result)
    editing.clean_up(model)


def _copy_for_readers(node: ir.Node, result: ir.Value) -> None:
    readers = list(result.uses())
    builder = Builder(node)
    shape = builder.like_anchor("Shape", [result])
    copy = builder.like_anchor("Expand", [result, shape.outputs[0]])
    [copied] = copy.outputs
    copied.type = result.type
    copied.shape = result.shape
    node.append([shape, copy])
    for reader, position in readers:
        reader.replace_input_with(position, copied)
