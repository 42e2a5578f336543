"""Applies the rules to a whole model, subgraphs included."""

from __future__ import annotations

import re

import onnx
import onnx_ir as ir

from torchferry.core.errors import ConversionError
from torchferry.graph import editing, operators
from torchferry.graph.builder import Made, is_size, shape_source
from torchferry.graph.origins import source_line
from torchferry.lower import custom_nodes
from torchferry.lower.float32_fallback import in_single_precision
from torchferry.lower.rules import LOWERINGS, LoweringBuilder, NoEquivalent
from torchferry.lower.target import EngineTarget, OpsetTarget


def legalise(model: ir.Model, target: OpsetTarget, imported: bool = False) -> None:
    """Raises ConversionError for a node that has no equivalent.

    Each node of an `imported` model is made anew, which folds constants and finds the shapes that the rules need.
    """
    source = model.opset_imports[""]
    if refused := rewrite(model, target, imported):
        node, reason = next(iter(refused.items()))
        lowest = [None if isinstance(target, EngineTarget) else _lowest_opset(each, target, source) for each in refused]
        way_out = _fixing(node) if None in lowest else f"Use --opset {max(filter(None, lowest))} or higher"
        raise refusal(node, target, reason, way_out)
    model.opset_imports[""] = target.opset
    editing.clean_up(model)


def refusal(node: ir.Node, target: OpsetTarget, reason: str, way_out: str | None = None) -> ConversionError:
    return ConversionError(
        f"Cannot convert to {target}: {node.op_type} has no equivalent there, as {reason}.",
        source_line(node) or f"node '{node.name}'",
        f"{f'{way_out}, or cut' if way_out else 'Cut'} the graph before this node (torchferry edit --cut-outputs).",
    )


def _fixing(node: ir.Node) -> str | None:
    """The dynamic axes from which the node's inputs are computed, if any are."""
    pending, seen, sizes = [x for x in node.inputs if x and is_size(x)], set(), set()
    while pending:
        if (value := pending.pop()) not in seen and (producer := value.producer()) is not None:
            seen.add(value)
            if value.shape == (1,) and (found := shape_source(value)) and found[0].shape:
                sizes |= set(re.findall(r"\w+", str(found[0].shape[found[1]])))
            else:
                pending += filter(is_size, filter(None, producer.inputs))
    inputs = node.graph.inputs if node.graph else []
    axes = dict.fromkeys(
        str(size) for x in inputs for size in x.shape or () if str(size) in sizes and not isinstance(size, int)
    )
    return f"Fix {' and '.join(map(repr, axes))}, by leaving that out of --dynamic" if axes else None


def rewrite(model: ir.Model, target: OpsetTarget, imported: bool) -> dict[ir.Node, str]:
    """Returns the nodes that are left as they were, each with the reason."""
    refused, source, made = {}, model.opset_imports[""], Made()
    for node in list(model.graph.all_nodes()):
        try:
            if (results := _rewritten(LoweringBuilder(node, target, made), source, imported)) is not None:
                editing.replace(node, results)
        except NoEquivalent as reason:
            refused[node] = str(reason)
    return refused


def is_standard(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)


def _rewritten(op: LoweringBuilder, source: int, imported: bool) -> list[ir.Value] | None:
    node, target, attrs = op.anchor, op.target, operators.attribute_values(op.anchor)
    inputs, count = operators.given_inputs(node), len(node.outputs)
    if node.domain == operators.OWN_DOMAIN:
        return in_single_precision(op, inputs, lambda wide: op.emit(node.op_type, wide, attrs, count))
    if not is_standard(node):
        results = custom_nodes.expanded(op, node) if imported else None
        return (
            op.refuse("it is no standard operator") if results is None and isinstance(target, EngineTarget) else results
        )
    if any(isinstance(value, ir.Graph) for value in attrs.values()):
        for start, carried in zip(inputs[2:], attrs["body"].inputs[2:]) if node.op_type == "Loop" else ():
            if carried.shape is None and start and start.shape is not None and isinstance(target, EngineTarget):
                carried.shape = ir.Shape([None] * len(start.shape))
        reason = target.why_illegal(node.op_type, inputs, attrs, count)
        return op.refuse(reason) if reason else None
    has_rule = any(target.opset in opsets for opsets, _ in LOWERINGS.get(node.op_type, []))
    if (
        not (imported or has_rule or isinstance(target, EngineTarget))
        and target.why_illegal(node.op_type, inputs, attrs, count) is None
    ):
        return None
    adopted = in_single_precision(op, inputs, lambda wide: op.adopt(node.op_type, wide, attrs, count, source))
    if any(output.uses() or output.is_graph_output() for output in node.outputs[len(adopted) :]):
        op.refuse("its further outputs are used")
    return adopted


def _lowest_opset(node: ir.Node, target: OpsetTarget, source: int) -> int | None:
    for opset in range(target.opset + 1, onnx.defs.onnx_opset_version() + 1):
        try:
            _rewritten(LoweringBuilder(node, OpsetTarget(opset)), source, imported=True)
        except NoEquivalent:
            continue
        return opset
    return None
