"""Rewrites a whole model, subgraphs included, into nodes that its target accepts.

A captured graph is canonical: opset 18, plus the few operators of our own in `graph/operators.py`. An imported graph,
one that was read from an existing file, may have any opset. The target may be an older or a newer opset, or an engine
that has only some operators. For opset 11, say,

    y = HardSwish(x)            becomes    y = Mul(x, HardSigmoid(x, alpha=1/6, beta=0.5))
    z = ReduceSum(y, [1])       becomes    z = ReduceSum(y, axes=[1])

One pass over the nodes is enough, because `LoweringBuilder` lowers whatever a rule writes before inserting it.

What stays true:

- The replacement of a node computes the same outputs, up to rounding, and inherits the node's name and source line.
- A node is replaced entirely or not at all. If it has no equivalent, it stays, and whatever its rule had written so far
  is left unused.
- A custom node that has no expansion stays in an ONNX file, and is refused for an engine.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from torchferry.core.errors import ConversionError
from torchferry.graph import editing, operators
from torchferry.graph.builder import NodeCache, is_size, shape_source
from torchferry.graph.origins import source_line
from torchferry.lower import custom_nodes, empty_tensors, scan
from torchferry.lower.builder import LoweringBuilder, NoEquivalent
from torchferry.lower.float32_fallback import with_float32_fallback
from torchferry.lower.registry import LOWERINGS, find_rules
from torchferry.lower.restrictions import no_remedy
from torchferry.lower.target import EngineTarget, Inputs, OpsetTarget, PendingNode

#: The reason that is given for a custom node.
NOT_STANDARD = "it is no standard operator"


def legalise(model: ir.Model, target: OpsetTarget, imported: bool = False) -> None:
    """Lowers the model in place, or raises ConversionError for the first node that has no equivalent.

    Every node of an `imported` model is rebuilt, even a legal one, unless the optimizer has seen it. That folds
    constants, and infers the shapes that the rules for later nodes need.
    """
    source_opset = model.opset_imports[""]
    refused = rewrite_nodes(model, target, imported)
    if refused:
        node, reason = next(iter(refused.items()))
        raise no_equivalent_error(node, target, reason, _suggest_way_out(list(refused), target, source_opset))
    model.opset_imports[""] = target.opset
    editing.clean_up(model)


def rewrite_nodes(model: ir.Model, target: OpsetTarget, imported: bool) -> dict[ir.Node, str]:
    """Replaces every node that can be lowered, and returns those that cannot, each with the reason."""
    source_opset = model.opset_imports[""]
    refused = {}
    written = NodeCache()  # All builders share this, so that a common subexpression is written once.
    for node in _lowering_order(model.graph, target, source_opset):
        try:
            results = _lower_node(LoweringBuilder(node, target, written), source_opset, imported)
        except NoEquivalent as reason:
            refused[node] = str(reason)
            continue
        if results is not None:
            editing.replace(node, results)
    return refused


def _lowering_order(graph: ir.Graph, target: OpsetTarget, source_opset: int) -> Iterator[ir.Node]:
    """Yields each node before those of its subgraphs. A Scan that becomes a Loop comes after them, for their ranks."""
    for node in list(graph):
        subgraphs = [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
        becomes_loop = scan.needs_loop(node, target, source_opset)
        if becomes_loop:
            scan.infer_body_inputs(node)
        else:
            yield node
        for subgraph in subgraphs:
            yield from _lowering_order(subgraph, target, source_opset)
        if becomes_loop:
            yield node
        elif node.op_type == "If" and is_standard(node):
            _infer_from_branches(node, subgraphs)


def _infer_from_branches(node: ir.Node, branches: list[ir.Graph]) -> None:
    """Lowering may have found the shapes in an If's branches, where ONNX's inference found not even a rank."""
    for output, first, second in zip(node.outputs, *(branch.outputs for branch in branches)):
        if output.shape is not None or first.shape is None or second.shape is None:
            continue
        if len(first.shape) == len(second.shape):
            output.shape = ir.Shape([one if one == other else None for one, other in zip(first.shape, second.shape)])


def is_standard(node: ir.Node) -> bool:
    """Whether ONNX defines the node's operator in its default domain, at any opset."""
    return node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)


def _lower_node(op: LoweringBuilder, source_opset: int, imported: bool) -> list[ir.Value] | None:
    """Writes the replacement of the builder's anchor and returns its outputs, or None if the node may stay."""
    node = op.anchor
    source_opset = node.meta.get(operators.SOURCE_OPSET, source_opset)
    attrs = operators.attribute_values(node)
    pending = PendingNode(node.op_type, operators.given_inputs(node), attrs, len(node.outputs))

    def emit(inputs: Inputs) -> list[ir.Value]:
        return list(op.emit(node.op_type, inputs, attrs, pending.output_count))

    def adopt(inputs: Inputs) -> list[ir.Value]:
        return list(op.call_at_opset(node.op_type, inputs, attrs, pending.output_count, source_opset))

    if node.domain == operators.OWN_DOMAIN:
        return with_float32_fallback(op, pending.inputs, emit)
    if not is_standard(node):
        return _lower_custom_node(op, imported)
    if scan.is_batched(node, source_opset):
        op.refuse("it has the batched form of opset 8")
    if scan.needs_loop(node, op.target, source_opset):
        return scan.as_loop(op, *filter(None, pending.inputs), **attrs)
    if any(isinstance(value, ir.Graph | ir.TypeAndShape) for value in attrs.values()):
        _keep_if_legal(op, pending)
        return None
    needs_rebuilding = imported and not node.meta.get(operators.IS_OPTIMIZED)
    if not needs_rebuilding and _can_stay(pending, op.target):
        return None
    results = with_float32_fallback(op, pending.inputs, adopt)
    if any(output.uses() or output.is_graph_output() for output in node.outputs[len(results) :]):
        op.refuse("its further outputs are used")
    return results


def _can_stay(node: PendingNode, target: OpsetTarget) -> bool:
    """Whether a canonical node is right as it stands. For an engine, only the builder can tell."""
    if isinstance(target, EngineTarget) or find_rules(LOWERINGS, node.op_type, target.opset):
        return False
    return target.why_illegal(node) is None and not empty_tensors.needs_spare_rows(node, target)


def _lower_custom_node(op: LoweringBuilder, imported: bool) -> list[ir.Value] | None:
    results = custom_nodes.expand_node(op, op.anchor) if imported else None
    if results is None and isinstance(op.target, EngineTarget):
        op.refuse(NOT_STANDARD)
    return results


def _keep_if_legal(op: LoweringBuilder, node: PendingNode) -> None:
    """For a node with a subgraph or a type as an attribute. The nodes of a subgraph are lowered in their turn."""
    if node.op_type == "Loop" and isinstance(op.target, EngineTarget):
        # The rules for the body need ranks. A carried value is taken to keep the rank of its initial value.
        for initial, carried in zip(node.inputs[2:], node.attrs["body"].inputs[2:]):
            if carried.shape is None and initial is not None and initial.shape is not None:
                carried.shape = ir.Shape([None] * len(initial.shape))
    reason = op.target.why_illegal(node)
    if reason is not None:
        op.refuse(reason)
    restriction = op.target.violated_restriction(node)
    if restriction is not None and restriction.remedy is no_remedy:
        op.refuse(restriction.reason)


def no_equivalent_error(node: ir.Node, target: OpsetTarget, reason: str, way_out: str | None = None) -> ConversionError:
    """Builds the error for a node that has no equivalent. `way_out` is advice to put before that of cutting it off."""
    cut = "the graph before this node (torchferry edit --cut-outputs)."
    return ConversionError(
        f"Cannot convert to {target}: {node.op_type} has no equivalent there, as {reason}.",
        source_line(node) or f"node '{node.name}'",
        f"{way_out}, or cut {cut}" if way_out else f"Cut {cut}",
    )


def _suggest_way_out(refused: list[ir.Node], target: OpsetTarget, source_opset: int) -> str | None:
    """Suggests an opset that takes all the refused nodes, or else the dynamic axes to fix for the first of them."""
    if not isinstance(target, EngineTarget):
        lowest = [_lowest_working_opset(node, target, source_opset) for node in refused]
        found = [opset for opset in lowest if opset is not None]
        if len(found) == len(refused):
            return f"Use --opset {max(found)} or higher"
    axes = _dynamic_axes_behind(refused[0])
    if not axes:
        return None
    return f"Fix {' and '.join(map(repr, axes))}, by leaving that out of --dynamic"


def _lowest_working_opset(node: ir.Node, target: OpsetTarget, source_opset: int) -> int | None:
    """Tries to lower the node to each later opset. The attempts leave unused nodes in the graph."""
    for opset in range(target.opset + 1, onnx.defs.onnx_opset_version() + 1):
        try:
            _lower_node(LoweringBuilder(node, OpsetTarget(opset)), source_opset, imported=True)
        except NoEquivalent:
            continue
        return opset
    return None


def _dynamic_axes_behind(node: ir.Node) -> list[str]:
    """Names the dynamic axes of the graph's inputs from which the node's size inputs are computed."""
    symbols = _size_symbols_behind(node)
    if not node.graph:
        return []
    axes = []
    for graph_input in node.graph.inputs:
        for dim in graph_input.shape or ():
            name = str(dim)
            if not isinstance(dim, int) and name in symbols and name not in axes:
                axes.append(name)
    return axes


def _size_symbols_behind(node: ir.Node) -> set[str]:
    """Follows the node's size inputs back to the axes that they were read from, and collects the symbols in those."""
    symbols: set[str] = set()
    seen = set()
    worklist = _size_inputs(node)
    while worklist:
        value = worklist.pop()
        producer = value.producer()
        if value in seen or producer is None:
            continue
        seen.add(value)
        source = shape_source(value) if value.shape == (1,) else None
        if source is not None:
            tensor, axis = source
            if tensor.shape:
                # The size of an axis may be an expression, such as "2*height".
                symbols.update(re.findall(r"\w+", str(tensor.shape[axis])))
                continue
        worklist += _size_inputs(producer)
    return symbols


def _size_inputs(node: ir.Node) -> list[ir.Value]:
    return [x for x in node.inputs if x is not None and is_size(x)]
