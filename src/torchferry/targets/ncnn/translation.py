"""Runs a lowered graph on symbolic tensors, and so records the layers of ncnn that compute it.

Each value of the graph is either known now, as an array of numbers or sizes, or it is a `Tensor`:

    x                        Tensor [1, 8, height, width]     Input
    s = Shape(x)             array  [batch, 8, height, width]
    t = Concat(s[:2], [-1])  array  [batch, 8, -1]
    r = Reshape(x, t)        Tensor [1, 8, height * width]    no layer yet
    y = Softmax(r)           Tensor [1, 8, height * width]    Reshape, Softmax

A node on known values is computed by `known_values.py`, and any other goes to its rule. What stays true:

- Axis 0 of every input and output is the batch, and each element's outputs follow from its own inputs (`batch.py`).
- No blob is empty, and none has more than four axes.
- A blob holds float32. Only an input of integers or bools holds int32, which Dequantize or Embed reads.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value, may_be_empty
from torchferry.lower import engine_forms
from torchferry.lower.builder import NoEquivalent
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn import (  # noqa: F401  Importing them registers their rules.
    batch,
    convolution,
    images,
    indexing,
    known_values,
    recurrent,
    size_values,
    tensors,
)
from torchferry.targets.ncnn.network import MAX_RANK, Network, rules
from torchferry.targets.ncnn.refusals import MixesBatch, NeedsFixedSizes, Refusal
from torchferry.targets.ncnn.tensors import BatchPosition, Operand, Tensor

T = ir.DataType

_INTEGER_INPUTS = (T.INT32, T.INT64, T.BOOL)
#: For operators that also take sizes: the positions of the inputs that are data. In all others, every input is.
_DATA_INPUTS = {
    **dict.fromkeys(["Expand", "Gather", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile"], (0,)),
    **dict.fromkeys(["ConstantOfShape", "Range", "Shape"], ()),
}
#: The operators whose integers may be larger than those of their inputs, or that make integers of floats.
_INTEGER_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "CumSum", "ReduceSum", "ReduceProd", "Equal"}
_ORDERINGS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
#: A float32 holds every integer up to this.
_LARGEST_EXACT_INTEGER = 2**24
_INTEGERS_AS_FLOATS = f"it holds integers as float32, which is exact only up to {_LARGEST_EXACT_INTEGER:,}"

_NODE_WAY_OUT = "Cut the graph before this node (torchferry edit --cut-outputs), and do the rest in your program."
_OUTPUT_WAY_OUT = "Leave it out with --keep-outputs, or cut the graph before it (torchferry edit --cut-outputs)."


def translate(model: ir.Model) -> Network:
    """Raises Refusal for the first node, input or output that ncnn cannot hold."""
    return _Interpreter(model.graph).run()


class _Interpreter:
    """Translates one graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._operands: dict[Value, Operand] = {}
        #: The size that each name in the graph's shapes stands for.
        self._named_sizes: dict[str, Sym] = {}
        #: The values that depend on those of the inputs, and not just on their sizes.
        self._from_data: set[Value] = set(graph.inputs)
        self._net = Network(_batch_size(graph.inputs))

    def run(self) -> Network:
        for x in self._graph.inputs:
            self._operands[x] = self._declare(x)
        self._run_nodes(self._graph)
        for y in self._graph.outputs:
            self._net.node = y.producer() or _stand_in_node(y)
            try:
                self._net.graph.outputs.append(self._output(y))
            except NoEquivalent as reason:
                raise Refusal(reason, y.producer(), f"The output '{y.name}'", _OUTPUT_WAY_OUT) from None
        return self._net

    def _operand(self, x: Value | None) -> Any:
        return self._operands[x] if x in self._operands else constant_value(x)

    # Inputs and outputs

    def _declare(self, x: Value) -> Tensor:
        net = self._net
        net.node = _stand_in_node(x)
        _check_input(x)
        assert x.shape is not None
        batch_name = x.shape[0]
        if not isinstance(batch_name, int) and batch_name.value:
            self._named_sizes[str(batch_name)] = net.batch_size
        sizes = tuple(self._input_size(x, axis) for axis in range(1, len(x.shape)))
        if batch.depends_on_batch(net, *sizes):
            raise _input_refusal(x, MixesBatch("another of its axes has the size of the batch"))
        blob = net.add_input(str(x.name), sizes or (1,))
        if x.dtype in _INTEGER_INPUTS:
            integers = blob
            blob = net.add("Dequantize", [integers], integers.shape, [np.ones(1)], scale_data_size=1)
            blob.integers = integers
        return Tensor(blob, (1, *sizes), None if net.batch_size == 1 else BatchPosition(0))

    def _input_size(self, x: Value, axis: int) -> Sym:
        assert x.shape is not None
        dim = x.shape[axis]
        if isinstance(dim, int):
            return dim
        name = str(dim.value or f"{x.name}[{axis}]")
        return self._named_sizes.setdefault(name, expr.axis(name))

    def _output(self, y: Value) -> Value:
        net = self._net
        if y.dtype not in (T.FLOAT, T.DOUBLE, T.BOOL):
            raise NoEquivalent(f"it is {y.dtype.name.lower() if y.dtype else 'no tensor'}, and every blob is float32")
        operand = size_values.as_data(net, self._operand(y))
        _require_elements(operand)
        position = None if net.batch_size == 1 else BatchPosition(0)
        is_elsewhere = isinstance(operand, Tensor) and operand.batch not in (None, position)
        if batch.full_shape(net, operand)[:1] != (net.batch_size,):
            raise NoEquivalent("its axis 0 must be the batch, like that of every input and output")
        if is_elsewhere:
            raise MixesBatch("it has the batch elsewhere than on axis 0")
        if operand.ndim > MAX_RANK + 1:
            raise NoEquivalent(f"it has more than {MAX_RANK} axes beside the batch")
        tensor = batch.for_one_element(net, operand, position)
        return tensors.view(net, tensor.blob, tensor.shape[1:] or (1,)).value

    # Nodes

    def _run_nodes(self, graph: ir.Graph) -> None:
        for node in graph:
            self._net.node = node
            if node.op_type != "Shape" and (node.op_type == "If" or self._from_data.intersection(node.inputs)):
                self._from_data.update(node.outputs)
            try:
                results = self._run_node(node)
            except NoEquivalent as reason:
                raise Refusal(reason, node, node.op_type, _NODE_WAY_OUT) from None
            for value, result in zip(node.outputs, results):
                self._operands[value] = self._with_declared_sizes(result, value)

    def _run_node(self, node: ir.Node) -> Sequence[Operand]:
        inputs = [self._operand(x) for x in operators.given_inputs(node)]
        attrs = operators.attribute_values(node)
        if node.op_type == "If":
            return self._run_branch(inputs[0], **attrs)
        if not any(isinstance(x, Tensor) for x in inputs):
            known = known_values.evaluate(node.op_type, inputs, attrs)
            if known is not None:
                return [known]

        for index in _DATA_INPUTS.get(node.op_type, range(len(inputs))):
            if inputs[index] is not None:
                inputs[index] = size_values.as_data(self._net, inputs[index])
                if node.op_type != "Concat":
                    _require_elements(inputs[index])
        if any(may_be_empty(dim) for y in node.outputs for dim in y.shape or ()):
            raise NeedsFixedSizes("its result is empty at some sizes, and no blob can be")
        self._warn_of_integers(node)
        results = rules[node.op_type](self._net, *inputs, **attrs)
        return results if isinstance(results, Sequence) else [results]

    def _run_branch(self, condition: Operand, *, then_branch: ir.Graph, else_branch: ir.Graph) -> list[Operand]:
        if isinstance(condition, Tensor):
            raise NoEquivalent("it has no branches")
        if condition.dtype == object:
            raise NeedsFixedSizes("it has no branches, and this one depends on a dynamic size")
        branch = then_branch if condition.item() else else_branch
        self._run_nodes(branch)
        return [self._operand(y) for y in branch.outputs]

    def _warn_of_integers(self, node: ir.Node) -> None:
        """Sums of positions stay near the sizes of tensors. Their products do not, and the inputs may hold anything."""
        is_comparison = node.op_type in ("Equal", *_ORDERINGS)
        x = node.inputs[-1] if is_comparison else node.outputs[0]
        if node.op_type not in _INTEGER_ARITHMETIC | _ORDERINGS or x is None or not (x.dtype and x.dtype.is_integer()):
            return
        constants = [array for array in map(constant_value, node.inputs) if array is not None]
        has_large_constant = any((np.abs(array) >= _LARGEST_EXACT_INTEGER).any() for array in constants)
        if has_large_constant and node.op_type not in _ORDERINGS:
            raise NoEquivalent(_INTEGERS_AS_FLOATS)
        if is_comparison and constants and not has_large_constant:  # A large integer does not round to a small one.
            return
        if node.outputs[0] in self._from_data or engine_forms.may_give_large_integers(node):
            self._net.warn(f"ncnn has no integer arithmetic, so {_INTEGERS_AS_FLOATS}")

    def _with_declared_sizes(self, result: Operand, value: Value) -> Operand:
        """Spells equal sizes alike. Capture knows more than we can derive, such as that a height is even.

        The names on a graph's outputs are not used, since those of an existing file are often stale.
        """
        if not isinstance(result, Tensor) or value.is_graph_output() or len(value.shape or ()) != result.ndim:
            return result
        respelled = {}
        for axis, (size, dim) in enumerate(zip(result.shape, value.shape or ())):
            if not isinstance(size, Expr) or (result.batch is not None and result.batch.axis == axis):
                continue
            if isinstance(dim, int):
                respelled[size] = dim
            elif dim.value:
                respelled[size] = self._named_sizes.setdefault(str(dim.value), size)
        if all(old == new or batch.depends_on_batch(self._net, new) for old, new in respelled.items()):
            return result
        blob = self._net.respelled(result.blob, respelled)
        return dataclasses.replace(result, blob=blob, shape=tuple(respelled.get(size, size) for size in result.shape))


def _stand_in_node(port: Value) -> ir.Node:
    """Names the layers of an input or output that no node makes."""
    return ir.Node("", "Identity", [], name=port.name)


def _require_elements(operand: Operand) -> None:
    if 0 in operand.shape:
        raise NoEquivalent("it has a tensor with no elements, and no blob can be empty")


def _input_refusal(x: Value, reason: NoEquivalent) -> Refusal:
    way_out = "Convert a function that takes such inputs and calls the model, or choose another target."
    if x.dtype in (T.FLOAT16, T.BFLOAT16):
        way_out = "Use --dtype float32, and --precision fp16 for the weights."
    return Refusal(reason, None, f"The input '{x.name}'", way_out)


def _check_input(x: Value) -> None:
    reason = None
    if x.dtype not in (T.FLOAT, T.DOUBLE, *_INTEGER_INPUTS):
        reason = f"it is {x.dtype.name.lower() if x.dtype else 'no tensor'}, and a blob is float32 or int32"
    elif x.shape is None or not 1 <= len(x.shape) <= MAX_RANK + 1 or 0 in x.shape:
        reason = f"it needs a batch axis and at most {MAX_RANK} others, none of them empty"
    if reason is not None:
        raise _input_refusal(x, NoEquivalent(reason))


def _batch_size(inputs: Sequence[Value]) -> Sym:
    """Dynamic sizes of axis 0 count as one, whatever their names. The worker refuses inputs that differ in it."""
    sizes: dict[Sym, Value] = {}
    for x in inputs:
        if x.shape:
            sizes.setdefault(x.shape[0] if isinstance(x.shape[0], int) else expr.axis("the batch"), x)
    if len(sizes) > 1:
        first, second, *_ = sizes.values()
        reason = f"its axis 0 is not that of '{first.name}', and that of every input must be the batch"
        raise _input_refusal(second, NoEquivalent(reason))
    return next(iter(sizes), 1)
