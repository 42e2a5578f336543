"""Translates an operator that has no rule of ours through onnxscript's torch_lib, which torch's own exporter uses.

torch_lib's functions work on `onnx_ir` values, and not on ours. So a function is first run on placeholders, which gives
a small ONNX graph. That graph is then replayed node by node on our graph builder, which infers the symbolic sizes and
folds constants as it does for a rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from torchferry.capture.ir.builder import INT64, GraphBuilder, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import Value
from torchferry.compat import torch_private
from torchferry.graph.operators import attribute_values, literal
from torchferry.shapes.expr import Expr, kind_of

#: Our value for each value of torch_lib's graph that has been replayed so far, beginning with the placeholders.
ValueMap = dict[ir.Value, Value]

#: How torch_lib spells `dtype=None`.
_NO_DTYPE = -1


def translate(op: GraphBuilder, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> list[Value]:
    """Applies a function of torch_lib to our values and expressions. Raises Untranslatable if that does not work."""
    import onnxscript  # It is slow to import, and most models never need it.

    recorder_class, placeholder_class = torch_private.torch_lib_builders()
    node_recorder = recorder_class(onnxscript.opset18, {})
    values: ValueMap = {}

    def convert(arg: Any) -> Any:
        """Returns an argument as torch_lib takes it, with a new placeholder for each value and expression."""
        if isinstance(arg, list | tuple):
            return [convert(item) for item in arg]
        if isinstance(arg, Expr):
            arg = op.literal(arg, INT64 if kind_of(arg) is int else None)
        if not isinstance(arg, Value):
            return _convert_option(arg)
        placeholder = placeholder_class(onnxscript.opset18, f"in{len(values)}", _shape(arg), ir.TensorType(arg.dtype))
        values[placeholder] = arg
        return placeholder

    options = {name: convert(arg) for name, arg in kwargs.items()}
    if "dtype" in options and options["dtype"] is None:
        options["dtype"] = _NO_DTYPE
    try:
        with onnxscript.evaluator.default_as(node_recorder):
            results = function(*convert(args), **options)
    except Exception as error:  # torch_lib declines with exceptions of any type.
        raise Untranslatable(str(error)) from error

    if not isinstance(results, list | tuple):
        results = [results]
    if not all(isinstance(result, ir.Value) for result in results):
        raise Untranslatable("torch_lib gives no tensor")
    return _replay_graph(op, _inlined_graph(node_recorder, list(values), list(results)), values)


def _shape(value: Value) -> ir.Shape:
    return ir.Shape([f"s{size.serial}" if isinstance(size, Expr) else size for size in value.dims])


def _convert_option(arg: Any) -> Any:
    if isinstance(arg, torch.device | torch.memory_format | torch.layout):
        return str(arg)
    if isinstance(arg, torch.dtype):
        return DTYPES[arg]
    return arg


def _inlined_graph(node_recorder: Any, inputs: list[ir.Value], results: list[ir.Value]) -> ir.Graph:
    """Returns the nodes that torch_lib wrote as a graph, with its calls to other functions of torch_lib inlined."""
    functions = [
        ir.serde.deserialize_function(function.to_function_proto()) for function in node_recorder.functions.values()
    ]
    opset_imports = {"": 18} | {function.domain: 1 for function in functions}
    # A result may be an input or occur twice. With these nodes, each output of the graph is a value of its own.
    identities = [ir.Node("", "Identity", [result]) for result in results]
    outputs = [identity.outputs[0] for identity in identities]
    graph = ir.Graph(inputs, outputs, nodes=[*node_recorder.nodes, *identities], opset_imports=opset_imports)
    if functions:
        common.InlinePass()(ir.Model(graph, ir_version=10, functions=functions))
    return graph


def _replay_graph(op: GraphBuilder, graph: ir.Graph, values: ValueMap) -> list[Value]:
    for node in graph:
        inputs = [None if value is None else values[value] for value in node.inputs]
        values.update(zip(node.outputs, _replay_node(op, node, inputs, values)))
    return [values[output] for output in graph.outputs]


def _replay_node(op: GraphBuilder, node: ir.Node, inputs: list[Any], values: ValueMap) -> list[Value]:
    attrs = attribute_values(node)
    if node.op_type == "Constant":
        content = next(iter(attrs.values()))  # Its one attribute is `value`, `value_int`, `value_floats` or the like.
        return [op.constant(literal(content, None))]
    if node.op_type == "CastLike":
        return [op.cast(inputs[0], inputs[1].dtype)]
    if node.op_type == "If" and inputs[0].const_value is not None:
        branch = "then_branch" if inputs[0].const_value.item() else "else_branch"
        return _replay_graph(op, attrs[branch], values)

    is_random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    has_subgraph = any(isinstance(value, ir.Graph) for value in attrs.values())
    if node.domain or is_random or has_subgraph:
        raise Untranslatable(f"torch_lib uses {node.op_type}")
    try:
        results = op.call(node.op_type, *inputs, outputs=len(node.outputs), **attrs)
    except (TypeError, ValueError, IndexError) as error:  # Shape inference cannot make sense of the node.
        raise Untranslatable(f"torch_lib writes an invalid {node.op_type}") from error
    if len(node.outputs) == 1:
        return [results]
    return list(results)
