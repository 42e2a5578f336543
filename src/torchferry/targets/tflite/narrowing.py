"""Computes in int32 whatever needs no int64, since microcontrollers and most delegates have no kernels for that.

An operator on int64 is narrowed for one of two reasons:

- All its operands and its result are shown to fit (`value_ranges.py`), as for the number of true values in a mask.
- Its result is only ever an index, and it adds, multiplies or moves elements. Those keep the low 32 bits right, and
  an index that is valid has no others.

The inputs and outputs of the file keep their types, so int64 ids are cast once, where they come in. Integers that may
be large, such as a hash of those ids, stay int64.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value
from torchferry.lower import OpsetTarget
from torchferry.lower.indexing import is_never_negative
from torchferry.optimize.patterns import nodes_of
from torchferry.targets.int32 import fits_int32
from torchferry.targets.tflite.value_ranges import ELEMENT_SOURCES, INT32, ValueRanges
from torchferry.targets.translation import EngineBuilder, T, cast_input

#: The low bits of their result depend only on the low bits of their operands. Max and Min reduce, and so compare.
_KEEP_LOW_BITS = {"Add", "Mul", "Neg", "Sub", *ELEMENT_SOURCES} - {"Max", "Min"}
#: All whose int32 kernel computes what the int64 one does.
_HAVE_INT32_KERNELS = {
    *_KEEP_LOW_BITS,
    *("ArgMax", "ArgMin", "Cast", "Cumsum", "FloorMod", "Max", "Maximum", "Min", "Minimum", "Pad", "Range", "Sum"),
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual"),
}


def bound_indices(model: ir.Model) -> None:
    """Before lowering, casts each index that may be anything to int32 and back, which changes no valid one.

    Lowering tests such an index for being negative, and that test can then be narrowed too.
    """
    for node in nodes_of(model, "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"):
        indices = node.inputs[1]
        if indices.dtype == T.INT64 and not fits_int32(indices) and not is_never_negative(indices):
            op = Builder(node)
            node.replace_input_with(1, op.cast(op.cast(indices, T.INT32), T.INT64))


def narrow(model: ir.Model, target: OpsetTarget) -> None:
    """Rewrites a translated graph in place."""
    graph = model.graph
    ranges = ValueRanges(graph)
    indices = _only_used_as_indices(graph)
    nodes = list(graph.all_nodes())
    chosen = {node for node in nodes if _can_narrow(node, ranges, indices)}
    narrowed = {y for node in chosen for y in node.outputs if y.dtype == T.INT64}
    loops = [node for node in nodes if node.op_type == "While"]
    for loop in loops:
        narrowed |= {_body(loop).inputs[1], loop.outputs[1]}
    for value in narrowed:
        value.type = ir.TensorType(T.INT32)

    for node in nodes:
        tf = EngineBuilder(node, target)
        for position, x in enumerate(node.inputs):
            wants_int32 = node in chosen or (node.op_type in ("GatherV2", "While") and position == 1)
            if x is None or node.op_type == "Cast":
                continue
            if wants_int32 and x.dtype == T.INT64:
                node.replace_input_with(position, tf.cast(x, T.INT32))
            elif x in narrowed and not wants_int32:
                node.replace_input_with(position, tf.cast(x, T.INT64))

    counters = {_body(loop).outputs[1] for loop in loops}
    for each in (graph, *graph.subgraphs()):
        for position, y in enumerate(each.outputs):
            if y in narrowed and y not in counters:
                _cast_output(each, position, T.INT64, target)
            elif y in counters and y.dtype == T.INT64:
                _cast_output(each, position, T.INT32, target)
    for cast in [node for node in graph.all_nodes() if node.op_type == "Cast"]:
        source = cast_input(cast.outputs[0])
        if source is not None and source.dtype == cast.outputs[0].dtype:
            editing.replace(cast, [source])
    editing.clean_up(model)


def _body(loop: ir.Node) -> ir.Graph:
    return loop.attributes["body"].as_graph()


def _can_narrow(node: Any, ranges: ValueRanges, indices: set[Value]) -> bool:
    result = node.outputs[0]
    if node.op_type == "Cast":
        x = node.inputs[0]
        return result.dtype == T.INT64 and (ranges[result] in INT32 or (result in indices and x.dtype.is_integer()))
    if result in indices and node.op_type in _KEEP_LOW_BITS:
        return True
    operands = node.inputs[:1] if node.op_type == "GatherV2" else node.inputs
    wide = [x for x in (*operands, result) if x is not None and x.dtype == T.INT64]
    return node.op_type in _HAVE_INT32_KERNELS and bool(wide) and all(ranges[x] in INT32 for x in wide)


def _only_used_as_indices(graph: ir.Graph) -> set[Value]:
    """Returns the int64 values of which only the low 32 bits matter. Readers are visited before what they read."""
    indices: set[Value] = set()

    def takes_low_bits(node: ir.Node, position: int) -> bool:
        if node.op_type == "GatherV2" and position == 1:
            return True
        if node.op_type == "Cast":
            return node.outputs[0].dtype == T.INT32
        return node.op_type in _KEEP_LOW_BITS and node.outputs[0] in indices

    for node in reversed(list(graph.all_nodes())):
        for y in node.outputs:
            if y.dtype == T.INT64 and not y.is_graph_output() and all(takes_low_bits(*use) for use in y.uses()):
                indices.add(y)
    return indices


def _cast_output(graph: ir.Graph, position: int, dtype: ir.DataType, target: OpsetTarget) -> None:
    y = graph.outputs[position]
    cast = EngineBuilder(y.producer() or graph[0], target).Cast(y, dtype=dtype)
    graph.append(cast.producer())
    graph.outputs[position] = cast
    cast.name = y.name
    y.name = f"{y.name}_uncast"
