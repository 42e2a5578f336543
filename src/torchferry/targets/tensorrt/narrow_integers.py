"""Holds integers of 8 and 16 bits as int32 inside a graph, since TensorRT has no such tensors between layers.

The graph is first lowered as if it had them. Each is then widened, and what may leave its range is wrapped around:

    y = Add(Transpose(x), b)      in uint8

becomes

    y = Cast(Cast(Mod(Add(Transpose(Cast(Cast(x, float), int32)), b), 256), float), uint8)

The inputs and outputs of the graph keep their types. They go by way of float32, the one conversion of uint8 that
every release has. The levels of QuantizeLinear and DequantizeLinear stay as they are.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from torchferry.core.errors import ConversionError
from torchferry.graph import editing
from torchferry.graph.builder import Value, constant, constant_value
from torchferry.lower import EngineTarget
from torchferry.lower.builder import LoweringBuilder
from torchferry.targets.tensorrt import rewiring

_NARROW = {T.UINT8, T.INT8, T.UINT16, T.INT16}
_QDQ = ("QuantizeLinear", "DequantizeLinear")

#: These only move or select elements, so their results need no wrapping.
_STAY_IN_RANGE = {
    *("Clip", "Concat", "ConstantOfShape", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "If", "Loop", "Max", "Min", "Mod", "Pad", "ReduceMax", "ReduceMin", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze", "Where"),
}


def allowed_in(target: EngineTarget) -> EngineTarget:
    """Returns the target with narrow integers wherever it takes int32. A graph lowered to that needs `widen`."""
    kernels = dict(target.kernels)
    for op_type, dtypes in target.kernels.items():
        if T.INT32 in dtypes:
            kernels[op_type] = {*dtypes, *_NARROW}
    return dataclasses.replace(target, kernels=kernels)


def widen(model: ir.Model, target: EngineTarget) -> None:
    """Raises ConversionError for an input or output of a type that the release does not have."""
    graph = model.graph
    results = {y: y.dtype for node in graph.all_nodes() for y in node.outputs if _is_held_narrow(y)}
    carried = [x for subgraph in graph.subgraphs() for x in subgraph.inputs if x.dtype in _NARROW]
    for node in graph.all_nodes():
        _widen_constants(node)
    for x in graph.inputs:
        if x.dtype in _NARROW:
            _widen_input(x, graph, target)
    outputs = [(y, _room_at_output(graph, index, target)) for index, y in enumerate(graph.outputs) if y in results]

    for value in (*results, *carried):
        value.type = ir.TensorType(T.INT32)
    for y, op in outputs:
        editing.replace(op.anchor, [op.cast(op.cast(y, T.FLOAT), results[y])])
    for y, dtype in results.items():
        assert dtype is not None
        _keep_in_range(y, dtype, target)


def _is_held_narrow(value: Value) -> bool:
    producer = value.producer()
    return value.dtype in _NARROW and producer is not None and producer.op_type not in _QDQ


def _widen_constants(node: ir.Node) -> None:
    if node.op_type == "ConstantOfShape" and node.outputs[0].dtype in _NARROW:
        fill = node.attributes["value"].as_tensor().numpy()
        node.attributes.add(ir.AttrTensor("value", ir.tensor(fill.astype(np.int32))))
    for index, x in enumerate(node.inputs):
        array = constant_value(x) if x is not None and x.dtype in _NARROW else None
        if array is not None and node.op_type not in _QDQ:
            node.replace_input_with(index, constant(array.astype(np.int32)))


def _widen_input(x: Value, graph: ir.Graph, target: EngineTarget) -> None:
    uses = [use for use in x.uses() if use.node.op_type not in _QDQ]
    if not uses:
        return
    _require_port_type(x, target)
    uses = [use for use in uses if use.node.op_type != "Cast" or use.node.outputs[0].dtype != T.FLOAT]
    op = LoweringBuilder(graph[0], target)
    wide = op.cast(op.cast(x, T.FLOAT), T.INT32)
    for node, index in uses:
        node.replace_input_with(index, wide)


def _room_at_output(graph: ir.Graph, index: int, target: EngineTarget) -> LoweringBuilder:
    y = graph.outputs[index]
    _require_port_type(y, target)
    producer = y.producer()
    assert producer is not None
    return rewiring.at_output(graph, index, producer, target)


def _require_port_type(port: Value, target: EngineTarget) -> None:
    assert port.dtype is not None
    if port.dtype not in target.kernels["Cast"]:
        hint = "Let the model take or give int32 or float32 there."
        if port.dtype == T.UINT8:
            hint = "Use --for tensorrt:8.5 or newer, or let the model take or give int32 or float32 there."
        message = f"Cannot convert to {target}: '{port.name}' is {port.dtype.numpy()}, which no input or output may be."
        raise ConversionError(message, hint=hint)


def _keep_in_range(y: Value, dtype: ir.DataType, target: EngineTarget) -> None:
    """`y` is int32 by now, and stands for a value of type `dtype`."""
    node = y.producer()
    assert node is not None
    if node.op_type == "Cast":
        op = LoweringBuilder(node, target)
        x = node.inputs[0]
        assert x is not None
        if x.dtype == T.BOOL:
            result = op.cast(x, T.INT32)
        elif x.dtype == T.INT64:
            result = op.cast(_wrapped(op, x, dtype), T.INT32)
        else:
            result = _wrapped(op, op.cast(x, T.INT32), dtype)
        editing.replace(node, [result])
    elif node.op_type not in _STAY_IN_RANGE:
        op = rewiring.behind(y, target)
        editing.replace(op.anchor, [_wrapped(op, y, dtype)])


def _wrapped(op: LoweringBuilder, x: Value, dtype: ir.DataType) -> Value:
    """Mod gives the sign of its divisor, so this keeps the low bits of a negative number too."""
    count = 2**dtype.bitwidth
    if dtype.min == 0:
        return op.Mod(x, count)
    return op.Add(op.Mod(op.Sub(x, dtype.min), count), dtype.min)
