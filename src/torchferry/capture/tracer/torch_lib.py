"""Translates an operator for which we have no rule through onnxscript's torch_lib."""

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


def translate(op: GraphBuilder, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> list[Value]:
    import onnxscript

    recorder_class, value_class = torch_private.torch_lib_builders()
    recorder, terms = recorder_class(onnxscript.opset18, {}), dict[ir.Value, Value]()

    def lend(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [lend(item) for item in arg]
        if isinstance(arg, Expr):
            arg = op.literal(arg, INT64 if kind_of(arg) is int else None)
        if isinstance(arg, Value):
            shape = ir.Shape([f"s{size.serial}" if isinstance(size, Expr) else size for size in arg.dims])
            terms[value := value_class(onnxscript.opset18, f"in{len(terms)}", shape, ir.TensorType(arg.dtype))] = arg
            return value
        if isinstance(arg, torch.device | torch.memory_format | torch.layout):
            return str(arg)
        return DTYPES[arg] if isinstance(arg, torch.dtype) else arg

    options = {name: -1 if name == "dtype" and arg is None else lend(arg) for name, arg in kwargs.items()}
    try:
        with onnxscript.evaluator.default_as(recorder):
            results = function(*lend(args), **options)
    except Exception as error:  # it declines with whatever exception comes to hand
        raise Untranslatable(str(error)) from error
    results = list(results) if isinstance(results, list | tuple) else [results]
    if not all(isinstance(result, ir.Value) for result in results):
        raise Untranslatable("torch_lib gives no tensor")
    functions = [ir.serde.deserialize_function(each.to_function_proto()) for each in recorder.functions.values()]
    imports = {"": 18} | {each.domain: 1 for each in functions}
    copies = [ir.Node("", "Identity", [result]) for result in results]
    graph = ir.Graph(
        list(terms), [copy.outputs[0] for copy in copies], nodes=[*recorder.nodes, *copies], opset_imports=imports
    )
    if functions:
        common.InlinePass()(ir.Model(graph, ir_version=10, functions=functions))
    return _replay(op, graph, terms)


def _replay(op: GraphBuilder, graph: ir.Graph, terms: dict[ir.Value, Value]) -> list[Value]:
    for node in graph:
        inputs = [None if value is None else terms[value] for value in node.inputs]
        terms.update(zip(node.outputs, _node(op, node, inputs, terms)))
    return [terms[output] for output in graph.outputs]


def _node(op: GraphBuilder, node: ir.Node, inputs: list[Any], terms: dict[ir.Value, Value]) -> list[Value]:
    attrs = attribute_values(node)
    if node.op_type == "Constant":
        return [op.constant(literal(next(iter(attrs.values())), None))]
    if node.op_type == "CastLike":
        return [op.cast(inputs[0], inputs[1].dtype)]
    if node.op_type == "If" and inputs[0].const_value is not None:
        return _replay(op, attrs["then_branch" if inputs[0].const_value.item() else "else_branch"], terms)
    is_random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    if node.domain or is_random or any(isinstance(value, ir.Graph) for value in attrs.values()):
        raise Untranslatable(f"torch_lib uses {node.op_type}")
    try:
        results = op.call(node.op_type, *inputs, outputs=len(node.outputs), **attrs)
    except (TypeError, ValueError, IndexError) as error:  # a node that its operator's rule cannot make sense of
        raise Untranslatable(f"torch_lib writes an invalid {node.op_type}") from error
    return [results] if len(node.outputs) == 1 else list(results)
