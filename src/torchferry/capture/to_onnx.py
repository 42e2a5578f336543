"""Writes the merged graph as an ONNX model.

The captured graph is flat. An If or a Loop only lists the values that its sides or its body return, whereas ONNX wants
each node inside one particular graph. `placement` decides in which:

    a = conv(x)                                 main graph:   a = conv(x)
    y = If(test, then=pool(a), else=relu(a))    then branch:  pool(a)
                                                else branch:  relu(a)

Each graph, from the outermost in, gets the nodes that it needs whichever way its Ifs go, unless an outer graph has them
already. What only one side of an If needs therefore goes inside that side, and what every iteration of a Loop computes
alike goes before the Loop. Sizes are still expressions at this point; `size_nodes` makes nodes for those that are used.

Invariant: a node that only one side of an If needs never runs on the other side, where its shapes may be invalid.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.capture import refusals
from torchferry.capture.ir.values import (
    CARRIED,
    CONSTANT,
    INPUT,
    RANDOM,
    REFUSED,
    SIZES,
    Node,
    Value,
    resolved,
    subgraph_results,
)
from torchferry.capture.ops import random_ops
from torchferry.capture.paths.region import Region
from torchferry.capture.placement import Placement, is_standard
from torchferry.capture.size_names import SizeNames
from torchferry.capture.size_nodes import SizeEmitter
from torchferry.core.origin import Origin
from torchferry.graph import builder, editing, operators
from torchferry.shapes.expr import Expr, Sym

_IR_VERSION = 8  # the one that goes with the canonical opset
_SEED_LIMIT = 2**24  # a seed is a float32 attribute, which holds the integers up to this exactly


def to_onnx(
    inputs: Sequence[Value], outputs: Mapping[str, Value], valid: Region, replay_noise: bool = False
) -> ir.Model:
    """The ONNX model that computes the named outputs. It may rely on its input sizes being in the `valid` region.

    With `replay_noise`, random ops read the fixed noise table that the model reads during verification.
    """
    context = _ModelContext(valid, replay_noise, Placement(outputs.values()))
    output_shapes = {name: context.output_shape(name, value) for name, value in outputs.items()}
    writer = _GraphWriter(context, outer=None)
    graph_inputs = [writer.declare(value, ir.Value(name=value.name)) for value in inputs]
    graph_outputs = writer.write(list(outputs.values()))
    for graph_output, name in zip(graph_outputs, outputs):
        graph_output.name = name
        graph_output.shape = output_shapes[name]
    graph = ir.Graph(graph_inputs, graph_outputs, nodes=writer.nodes, name="main")
    domains = {node.domain for node in graph.all_nodes()}
    graph.opset_imports.update(dict.fromkeys(domains, 1) | {"": operators.CANONICAL_OPSET})
    graph.meta[builder.SIZE_FORMULAS] = context.size_names.formulas()
    model = ir.Model(graph, ir_version=_IR_VERSION)
    editing.clean_up(model)
    return model


class _ModelContext:
    """What the main graph and all the subgraphs of one model share."""

    def __init__(self, valid: Region, replay_noise: bool, placement: Placement) -> None:
        self.valid = valid
        self.replay_noise = replay_noise
        self.placement = placement
        self._seeds = np.random.default_rng(0)
        self._constants: dict[Value, ir.Value] = {}
        self.size_names = SizeNames(valid.domain.axes.example, valid.reaches_zero)

    def next_seed(self) -> float:
        return float(self._seeds.integers(_SEED_LIMIT))

    def constant(self, value: Value) -> ir.Value:
        if value not in self._constants:
            assert value.content is not None
            self._constants[value] = builder.constant(value.content)
            self._constants[value].name = value.name
        return self._constants[value]

    def shape(self, dims: Sequence[Sym]) -> ir.Shape:
        return ir.Shape([self.size_names.inside_graph(size) if isinstance(size, Expr) else size for size in dims])

    def output_shape(self, name: str, output: Value) -> ir.Shape:
        """The shape of a model output. Users read these, so each size is put as simply as the valid sizes allow."""
        if not resolved(output).node.has_static_rank:
            return self.shape([None] * output.rank)
        sizes = [self.valid.simplify(size) for size in output.dims]
        for axis, size in enumerate(sizes):
            if isinstance(size, Expr):
                self.size_names.describe(size, name, axis)
        return ir.Shape([self.size_names.of(size) if isinstance(size, Expr) else size for size in sizes])


class _GraphWriter:
    """Writes the nodes of one ONNX graph: the main graph, one side of an If, or the body of a Loop."""

    def __init__(self, context: _ModelContext, outer: _GraphWriter | None) -> None:
        self.context = context
        self.nodes: list[ir.Node] = []
        self._is_subgraph = outer is not None
        #: The ONNX value for each captured value that is in scope, which includes those of the outer graphs.
        self._in_scope: MutableMapping[Value, ir.Value] = {}
        #: The line of the model to which new nodes are attributed.
        self._origin: Origin | None = None
        self._sizes: SizeEmitter = SizeEmitter(self._add, self._onnx_value)
        if outer is not None:
            self._in_scope = collections.ChainMap({}, outer._in_scope)
            self._origin = outer._origin
            self._sizes.inherit(outer._sizes)

    def declare(self, value: Value, onnx_value: ir.Value) -> ir.Value:
        """Brings a value into scope as `onnx_value`, which gets its type and shape, and is returned."""
        self._annotate(onnx_value, value)
        self._in_scope[value] = onnx_value
        if value.node.has_static_rank:
            self._sizes.register(onnx_value, value.dims)
        return onnx_value

    def write(self, results: Sequence[Value]) -> list[ir.Value]:
        """Writes the nodes that belong in this graph, and returns its outputs."""
        for node in self.context.placement.nodes_for(results, self._in_scope):
            is_made_on_use = node.op in (CONSTANT, SIZES)
            if not is_made_on_use and node.outputs[0] not in self._in_scope:
                self._write_node(node)
        own_nodes = set(self.nodes)
        outputs: list[ir.Value] = []
        for result in results:
            output = self._onnx_value(result)
            # Each output of a graph must be a distinct value that one of the graph's own nodes produces.
            if output.producer() not in own_nodes or output in outputs:
                output = self._add("Identity", output)
                self._annotate(output, resolved(result))
            outputs.append(output)
        return outputs

    def _onnx_value(self, value: Value) -> ir.Value:
        """The ONNX value for an operand. Constants and tensors of sizes are made when they are first used."""
        value = resolved(value)
        if value.node.op == CONSTANT:
            return self.context.constant(value)
        if value not in self._in_scope:
            assert value.content is not None, value
            self._in_scope[value] = self._sizes.tensor(value.content, value.dtype)
            self._annotate(self._in_scope[value], value)
        return self._in_scope[value]

    def _annotate(self, onnx_value: ir.Value, value: Value) -> None:
        if value.dtype != ir.DataType.UNDEFINED:
            onnx_value.type = ir.TensorType(value.dtype)
        if value.node.has_static_rank:
            onnx_value.shape = self.context.shape(value.dims)

    def _add(self, op_type: str, *inputs: Any, **attrs: Any) -> ir.Value:
        """Appends a standard node that has one output. An input that is a number or an array becomes a constant."""
        onnx_inputs = [x if isinstance(x, ir.Value) else builder.constant(np.asarray(x)) for x in inputs]
        return self._append(op_type, onnx_inputs, attrs).outputs[0]

    def _append(
        self, op_type: str, inputs: Sequence[ir.Value | None], attrs: dict[str, Any], domain: str = "", outputs: int = 1
    ) -> ir.Node:
        node = ir.Node(domain, op_type, inputs, operators.attributes(attrs), num_outputs=outputs, name=op_type)
        node.meta["origin"] = self._origin
        if self._origin is not None:
            node.doc_string = self._origin.place
            if self._origin.module:
                node.name = f"{self._origin.module}/{op_type}"
        self.nodes.append(node)
        return node

    def _write_node(self, node: Node) -> None:
        if node.op == REFUSED:
            raise node.attrs["error"]
        if node.op == CARRIED:  # the body of a Loop declares its state, so this use is outside the Loop
            raise refusals.escaped_loop_value(node.origin)
        assert node.op != INPUT
        self._origin = node.origin
        result = node.outputs[0]
        if is_standard(node, "Identity"):  # it only gives the sizes of its operand other expressions
            self._in_scope[result] = self._onnx_value(result.first_input)
            self._sizes.register(self._in_scope[result], result.dims)
        elif node.op == RANDOM:
            self.declare(result, self._noise(result, **node.attrs))
        elif is_standard(node, "Reshape"):
            self._write_reshape(node)
        else:
            self._write_operator(node)

    def _write_operator(self, node: Node) -> None:
        inputs = [self._onnx_value(value) if value else None for value in node.inputs]
        attrs = node.attrs
        if is_standard(node, "If"):
            attrs = {f"{side}_branch": self._if_side(side, node.attrs[side]) for side in ("then", "else")}
        elif subgraph_results(node):
            attrs = {"body": self._loop_body(node.attrs["carried"], node.attrs["body"])}
        onnx_node = self._append(node.op, inputs, attrs, node.domain, len(node.outputs))
        if node.counts_from_end:
            onnx_node.meta[builder.COUNTS_FROM_END] = True
        for value, onnx_value in zip(node.outputs, onnx_node.outputs):
            self.declare(value, onnx_value)

    def _if_side(self, name: str, results: Sequence[Value]) -> ir.Graph:
        writer = _GraphWriter(self.context, outer=self)
        outputs = writer.write(results)
        return ir.Graph([], outputs, nodes=writer.nodes, name=name)

    def _loop_body(self, carried: Sequence[Value], results: Sequence[Value]) -> ir.Graph:
        writer = _GraphWriter(self.context, outer=self)
        iteration, *state = [writer.declare(value, ir.Value()) for value in carried]
        keep_going = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
        outputs = writer.write(results)
        return ir.Graph([iteration, keep_going, *state], outputs, nodes=writer.nodes, name="body")

    def _noise(self, result: Value, kind: str, offset: int) -> ir.Value:
        """Writes a random op. `kind` is "Uniform" or "Normal", and `offset` is where it reads the noise table."""
        shape = self._onnx_value(result.first_input)
        if self.context.replay_noise:
            table = random_ops.noise_table(kind)
            count = self._add("ReduceProd", shape, keepdims=0) if result.rank else np.int64(1)
            end = self._add("Add", count, offset)
            indices = self._add("Mod", self._add("Range", offset, end, 1), len(table))
            return self._add("Reshape", self._add("Gather", table, indices), shape, allowzero=1)
        attrs = {}
        if self._is_subgraph:
            # ONNX Runtime seeds a node by its place in its own graph, so this one might repeat another's numbers.
            attrs["seed"] = self.context.next_seed()
        if result.rank and result.first_input.const_value is not None:
            return self._add(f"Random{kind}", shape=list(result.dims), **attrs)
        return self._add(f"Random{kind}Like", self._add("ConstantOfShape", shape), **attrs)

    def _write_reshape(self, node: Node) -> None:
        result = node.outputs[0]
        shape = self._shape_with_wildcards(result)
        if shape is None:
            self._write_operator(node)
            return
        data = self._onnx_value(result.first_input)
        onnx_shape = self._sizes.tensor(np.array(shape, object), ir.DataType.INT64)
        self.declare(result, self._add("Reshape", data, onnx_shape))

    def _shape_with_wildcards(self, result: Value) -> list[Sym] | None:
        """The shape for a Reshape, with 0 (copy the size) and -1 (infer it) in place of expressions where possible.

        For example, [batch, 512, h * w] becomes [0, 512, -1], a constant that needs no nodes. The result is None if the
        shape is not known, or if a size that may be zero would make the wildcards ambiguous.
        """
        target = result.node.inputs[1]
        source = resolved(result.first_input)
        if target is None or target.content is None or not source.node.has_static_rank:
            return None
        symbolic_axes = [axis for axis, size in enumerate(result.dims) if isinstance(size, Expr)]
        maybe_empty = [axis for axis, size in enumerate(result.dims) if not self.context.valid.is_positive(size)]
        shape = list(result.dims)
        if maybe_empty:
            # A size that may be zero can be inferred, but only from sizes that are all positive constants.
            if len(maybe_empty) > 1 or any(axis not in maybe_empty for axis in symbolic_axes):
                return None
            shape[maybe_empty[0]] = -1
            return shape

        computed_axes = []
        for axis in symbolic_axes:
            if axis < source.rank and source.dims[axis] == shape[axis]:
                shape[axis] = 0
            else:
                computed_axes.append(axis)
        if computed_axes:
            # Only one size can be inferred. It saves most on one that the graph does not have at hand.
            costly_axes = [axis for axis in computed_axes if not self._sizes.is_available(shape[axis])]
            inferred_axis = (costly_axes or computed_axes)[0]
            shape[inferred_axis] = -1
        return shape
