"""Writes terms as an ONNX graph.

What only one side of an If needs goes inside that side. What every turn of a Loop computes alike goes before the Loop.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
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
    operands,
    resolved,
    subgraph_results,
    topological_order,
)
from torchferry.capture.ops import random_ops
from torchferry.capture.paths.equivalence import Region
from torchferry.capture.size_nodes import SizeEmitter
from torchferry.graph import builder, editing, operators
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym


def to_onnx(inputs: Sequence[Value], outputs: Mapping[str, Value], valid: Region, replayed: bool = False) -> ir.Model:
    """If `replayed`, noise is read from the table that the model's verification uses."""
    shared = _Shared(valid, replayed)
    scope = _Scope(shared, None)
    for term in inputs:
        scope.declare(term, ir.Value(name=term.name))
    results = scope.finish(list(outputs.values()))
    for name, value, term in zip(outputs, results, outputs.values()):
        value.name = name
        value.shape = shared.shape(
            [valid.simplest(size) if resolved(term).node.has_static_rank else None for size in term.dims]
        )
    graph = ir.Graph([scope.values[term] for term in inputs], results, nodes=scope.nodes, name="main")
    domains = {node.domain for node in graph.all_nodes()}
    graph.opset_imports.update(dict.fromkeys(domains, 1) | {"": operators.CANONICAL_OPSET})
    model = ir.Model(graph, ir_version=8)
    editing.clean_up(model)
    return model


class _Shared:
    def __init__(self, valid: Region, replayed: bool) -> None:
        self.valid, self.replayed = valid, replayed
        self.seeds = np.random.default_rng(0)
        self.constants: dict[Value, ir.Value] = {}
        self._names: dict[Expr, str] = {}
        self._certain: dict[Node, set[Node]] = {}
        self._turns: dict[Node, frozenset[Node]] = {}

    def shape(self, dims: Sequence[Sym]) -> ir.Shape:
        """Runtimes take equal names for equal sizes, so each expression has a name of its own."""
        for size in dims:
            if isinstance(size, Expr) and size not in self._names:
                text = expr.to_text(size)
                is_plain = size.op == "axis" or (not size.data_dependent and len(text) < 60 and "..." not in text)
                self._names[size] = text if is_plain else f"size_{len(self._names)}"
        return ir.Shape([self._names.get(size, size) for size in dims])

    def certain(self, roots: Sequence[Value]) -> set[Node]:
        """The nodes that are computed whichever way the Ifs go."""
        found: set[Node] = set()
        pending = [resolved(term).node for term in roots]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [resolved(term).node for term in operands(node)]
                if node.op == "If" and not node.domain:
                    if node not in self._certain:
                        self._certain[node] = self.certain(node.attrs["then"]) & self.certain(node.attrs["else"])
                    found |= self._certain[node]
                elif subgraph_results(node):
                    own = node.attrs["carried"][0].node
                    found |= {inner for inner in self.certain(subgraph_results(node)) if own not in self.turns(inner)}
        return found

    def turns(self, node: Node) -> frozenset[Node]:
        """The states of the Loops around a node that it depends on."""
        for each in [] if node in self._turns else topological_order(node.outputs[:1]):
            if each not in self._turns:
                read = [self._turns[resolved(term).node] for term in (*operands(each), *subgraph_results(each))]
                own = {term.node for term in each.attrs.get("carried", ())}
                self._turns[each] = frozenset([each] if each.op == CARRIED else ()).union(*read) - own
        return self._turns[node]


class _Scope:
    """The main graph, one side of an If, or the body of a Loop."""

    def __init__(self, shared: _Shared, outer: _Scope | None) -> None:
        self.shared, self._is_nested = shared, outer is not None
        self.nodes: list[ir.Node] = []
        self.values: dict[Value, ir.Value] = dict(outer.values) if outer else {}
        self.sizer: SizeEmitter = SizeEmitter(self.add, self.value, outer.sizer if outer else None)
        self._current: Node | None = None

    def finish(self, results: Sequence[Value]) -> list[ir.Value]:
        needed = self.shared.certain(results)
        for node in topological_order(results):
            if node in needed and node.op not in (CONSTANT, SIZES) and node.outputs[0] not in self.values:
                self._emit(node)
        outputs: list[ir.Value] = []
        own = set(self.nodes)
        for term in results:
            value = self.value(term)
            if value.producer() not in own or value in outputs:
                value = self.add("Identity", value)
                self._describe(value, resolved(term))
            outputs.append(value)
        return outputs

    def declare(self, term: Value, value: ir.Value) -> None:
        self._describe(value, term)
        self.values[term] = value
        if term.node.has_static_rank:
            self.sizer.offer(value, term.dims)

    def value(self, term: Value) -> ir.Value:
        term = resolved(term)
        if term.node.op == CONSTANT:
            if term not in self.shared.constants:
                assert term.content is not None
                self.shared.constants[term] = builder.constant(term.content)
                self.shared.constants[term].name = term.name
            return self.shared.constants[term]
        if term not in self.values:
            assert term.content is not None, term
            self.values[term] = self.sizer.tensor(term.content, term.dtype)
            self._describe(self.values[term], term)
        return self.values[term]

    def add(self, op_type: str, *inputs: Any, domain: str = "", count: int = 1, **attrs: Any) -> Any:
        values = [
            each if each is None or isinstance(each, ir.Value) else builder.constant(np.asarray(each))
            for each in inputs
        ]
        where = self._current.origin if self._current else None
        name = f"{where.module}/{op_type}" if where and where.module else op_type
        node = ir.Node(domain, op_type, values, operators.attributes(attrs), num_outputs=count, name=name)
        node.doc_string = where.place if where else None
        node.meta["origin"] = where
        self.nodes.append(node)
        return node.outputs[0] if count == 1 else node.outputs

    def _describe(self, value: ir.Value, term: Value) -> None:
        if term.dtype != ir.DataType.UNDEFINED:
            value.type = ir.TensorType(term.dtype)
        if term.node.has_static_rank:
            value.shape = self.shared.shape(term.dims)

    def _emit(self, node: Node) -> None:
        if node.op == REFUSED:
            raise node.attrs["error"]
        if node.op == CARRIED:
            raise refusals.escaped_loop_value(node.origin)
        assert node.op != INPUT
        self._current = node
        if node.op == "Identity" and not node.domain:  # which only gives its sizes other names
            self.values[node.outputs[0]] = self.value(node.outputs[0].first_input)
            self.sizer.offer(self.values[node.outputs[0]], node.outputs[0].dims)
            return
        if node.op == RANDOM:
            self.declare(node.outputs[0], self._noise(node.outputs[0], **node.attrs))
            return
        attrs: dict[str, Any] = node.attrs
        inputs: list[ir.Value | None]
        if node.op == "Reshape" and not node.domain and (plain := self._plain_shape(node.outputs[0])) is not None:
            inputs, attrs = (
                [
                    self.value(node.outputs[0].first_input),
                    self.sizer.tensor(np.array(plain, object), ir.DataType.INT64),
                ],
                {},
            )
        else:
            inputs = [self.value(term) if term else None for term in node.inputs]
        if node.op == "If" and not node.domain:
            attrs = {f"{side}_branch": self._branch(side, attrs[side]) for side in ("then", "else")}
        elif subgraph_results(node):
            attrs = {"body": self._body(attrs["carried"], attrs["body"])}
        made = functools.partial(self.add, domain=node.domain, count=len(node.outputs))(node.op, *inputs, **attrs)
        for term, value in zip(node.outputs, [made] if len(node.outputs) == 1 else made):
            self.declare(term, value)

    def _noise(self, term: Value, kind: str, offset: int) -> Any:
        shape, table = self.value(term.first_input), random_ops.noise_table(kind)
        if self.shared.replayed:
            end = self.add("Add", self.add("ReduceProd", shape, keepdims=0) if term.rank else np.int64(1), offset)
            places = self.add("Mod", self.add("Range", offset, end, 1), len(table))
            return self.add("Reshape", self.add("Gather", table, places), shape, allowzero=1)
        # ONNX Runtime seeds a node by its place in its own graph, so one in a subgraph might repeat another's numbers.
        seed: dict[str, Any] = {"seed": float(self.shared.seeds.integers(2**24))} if self._is_nested else {}
        if term.rank and term.first_input.const_value is not None:
            return self.add(f"Random{kind}", shape=list(term.dims), **seed)
        return self.add(f"Random{kind}Like", self.add("ConstantOfShape", shape), **seed)

    def _branch(self, name: str, results: Sequence[Value]) -> ir.Graph:
        inner = _Scope(self.shared, self)
        inner._current = self._current
        return ir.Graph([], inner.finish(results), nodes=inner.nodes, name=name)

    def _body(self, carried: Sequence[Value], results: Sequence[Value]) -> ir.Graph:
        inner = _Scope(self.shared, self)
        inner._current = self._current
        for term in carried:
            inner.declare(term, ir.Value())
        turn, *state = (inner.values[term] for term in carried)
        going = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
        return ir.Graph([turn, going, *state], inner.finish(results), nodes=inner.nodes, name="body")

    def _plain_shape(self, result: Value) -> list[Sym] | None:
        """A shape that uses 0 and -1 where it can, as a constant needs no nodes. None where a size may be zero."""
        wanted, source = result.node.inputs[1], resolved(result.first_input)
        if wanted is None or wanted.content is None or not source.node.has_static_rank:
            return None
        unsure = [axis for axis, size in enumerate(result.dims) if not self.shared.valid.is_positive(size)]
        if unsure and (
            len(unsure) > 1
            or any(isinstance(size, Expr) for axis, size in enumerate(result.dims) if axis not in unsure)
        ):
            return None
        shape = [
            0 if isinstance(size, Expr) and source.dims[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(result.dims)
        ]
        open_axes = unsure or [axis for axis, size in enumerate(shape) if isinstance(size, Expr)]
        if open_axes:
            shape[max(open_axes, key=lambda axis: not self.sizer.has(shape[axis]))] = -1
        return shape
