"""Simplifies a canonical graph in sweeps from its inputs to its outputs, until it stops shrinking.

A sweep infers each node's shapes, and then replaces the node by the first of these that it has: a constant, an earlier
node that computes the same, a cheaper way to the same sizes, or what a rule for its operator writes. An If whose
condition is known gives way to its branch.

Nodes that are not canonical, such as custom ones, are left as they are. Nothing is known of a custom node's results,
nor of the values that a Loop or a Scan carries, as their shapes may change from one iteration to the next.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from torchferry.graph import editing, operators
from torchferry.graph.builder import RANDOM_PREFIXES, Value, operand_key
from torchferry.optimize.cleanup.constants import ConstantFolder
from torchferry.optimize.cleanup.rewriter import IS_ASSERTION, RULES, Rewriter, producer
from torchferry.optimize.cleanup.size_vectors import SizeVectors
from torchferry.optimize.cleanup.symbolic_shapes import SymbolicShapes
from torchferry.optimize.patterns import number

#: Quantizers give each reader of a tensor its own pair of these, so that every layer can become an integer kernel.
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_COMMUTATIVE = ("Add", "And", "Equal", "Mul", "Or", "Xor")
#: The operators that take the shape in which an assertion ends.
_ENDING_ASSERTIONS = ("Reshape", "Expand")


def simplify(model: ir.Model) -> None:
    """Afterwards, the `shape` of each value holds at every size. `SymbolicShapes` says what it means."""
    folder = ConstantFolder(model)
    count = editing.count_nodes(model.graph)
    while True:
        _Sweep(SymbolicShapes(model.graph), folder).run(model.graph)
        common.RemoveUnusedNodesPass()(model)
        folder.fold_regions(model.graph)
        common.IdentityEliminationPass()(model)
        count_before = count
        count = editing.count_nodes(model.graph)
        if count >= count_before:
            break
    editing.clean_up(model)


class _Sweep:
    """One sweep over one graph. That over a subgraph may use what the graph around it has computed so far."""

    def __init__(self, shapes: SymbolicShapes, folder: ConstantFolder, outer: _Sweep | None = None) -> None:
        self._shapes = shapes
        self._folder = folder
        self._sizes: SizeVectors = SizeVectors(outer._sizes if outer else None)
        self._nodes: collections.ChainMap[Hashable, ir.Node] = collections.ChainMap()
        if outer is not None:
            self._nodes = outer._nodes.new_child()

    def run(self, graph: ir.Graph) -> None:
        for node in list(graph):
            branch = self._branch_taken(node)
            if branch is None:
                self._visit(node)
            else:
                self._run_inner(branch)
                for output in node.outputs:
                    output.shape = None
                self._replace(node, _inline(node, branch))

    def _run_inner(self, subgraph: ir.Graph) -> None:
        for value in subgraph.inputs:
            value.shape = None
        _Sweep(self._shapes, self._folder, self).run(subgraph)

    def _branch_taken(self, node: ir.Node) -> ir.Graph | None:
        if node.op_type != "If" or not operators.is_canonical(node):
            return None
        condition = self._shapes.elements(node.inputs[0])
        if not condition or not isinstance(condition[0], bool):
            return None
        return node.attributes["then_branch" if condition[0] else "else_branch"].as_graph()

    def _visit(self, node: ir.Node) -> None:
        subgraphs = _subgraphs(node)
        for subgraph in subgraphs:
            self._run_inner(subgraph)
        self._shapes.infer(node)
        if _is_part_of_assertion(node):
            node.meta[IS_ASSERTION] = True
            return
        # The output of a graph needs a node of its own. Where it does not, IdentityEliminationPass sees to it.
        is_needed_copy = node.op_type == "Identity" and node.outputs[0].is_graph_output()
        if subgraphs or is_needed_copy or not operators.is_canonical(node):
            return
        op = Rewriter(node, self._shapes)
        key = _key(node)
        results = self._replacement(op, key)
        if results is not None:
            self._replace(node, results)
        elif key is not None:
            self._nodes[key] = node
        self._sizes.remember(op, (results or node.outputs)[0])

    def _replacement(self, op: Rewriter, key: Hashable | None) -> Sequence[Value] | None:
        node = op.anchor
        constants = self._folder.fold(node)
        if constants is not None:
            return constants
        if key in self._nodes:
            return self._nodes[key].outputs
        sizes = self._sizes.replacement(op)
        if sizes is not None:
            return [sizes]
        if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
            return None
        for rule in RULES.get(node.op_type, ()):
            result = rule(op, *operators.given_inputs(node), **operators.attribute_values(node))
            if result is not None:
                return [result]
        return None

    def _replace(self, node: ir.Node, results: Sequence[Value]) -> None:
        """A result that stands for a graph's output may be given an Identity, whose shape must be known too."""
        graph = node.graph
        assert graph is not None
        positions = [index for index, output in enumerate(graph.outputs) if output in node.outputs]
        editing.replace(node, results)
        for position in positions:
            copy = producer(graph.outputs[position], "Identity")
            if copy is not None:
                self._shapes.infer(copy)


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def _is_part_of_assertion(node: ir.Node) -> bool:
    """Whether the node may be there to fail, or passes on the result of one that may. Earlier nodes have been marked.

    ONNX has no assertion. So a file tests a limit on its sizes by looking up a zero with an index that may be out of
    bounds, and by adding that to a shape. The Reshape changes nothing, but without it the limit would go untested.
    """
    if _looks_up_zero(node):
        return True
    return any(IS_ASSERTION in each.meta and each.op_type not in _ENDING_ASSERTIONS for each in node.predecessors())


def _looks_up_zero(node: Any) -> bool:
    if node.op_type != "Gather" or node.inputs[0].dtype != ir.DataType.INT64:
        return False
    table, index = node.inputs
    return number(table) == 0 and index.const_value is None


def _key(node: ir.Node) -> Hashable | None:
    """Nodes with one key give the same results. None for a node that is never merged with another."""
    has_type_attribute = any(each.type == ir.AttributeType.TYPE_PROTO for each in node.attributes.values())
    if not node.inputs or has_type_attribute or node.op_type.startswith(RANDOM_PREFIXES + _QUANTIZING):
        return None
    operands = [operand_key(x) for x in node.inputs]
    if node.op_type in _COMMUTATIVE:
        operands.sort(key=hash)
    attrs = operators.hashable_attributes(operators.attribute_values(node))
    return node.op_type, tuple(operands), attrs, len(node.outputs)


def _inline(node: ir.Node, branch: ir.Graph) -> list[Value]:
    """Moves the nodes of one branch in front of their If, and returns its results."""
    results = list(branch.outputs)
    branch.outputs.clear()
    branch.initializers.clear()  # They are constants in no graph now, which `editing.clean_up` stores.
    moved = list(branch)
    branch.remove(moved)
    node.prepend(moved)
    for subgraph in _subgraphs(node):
        for unused in list(subgraph.all_nodes()):
            unused.resize_inputs(0)
    return results
