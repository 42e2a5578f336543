"""Applies the rules to a whole model, subgraphs included."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

import onnx
import onnx_ir as ir

from torchferry.core.errors import ConversionError
from torchferry.graph import editing, operators
from torchferry.graph.builder import Made
from torchferry.lower import custom
from torchferry.lower.rules import LOWERINGS, Lowering, NoEquivalent
from torchferry.lower.target import Target


def legalise(model: ir.Model, target: Target, imported: bool = False) -> None:
    """Raises ConversionError for a node that has no equivalent.

    Each node of an `imported` model is made anew, which folds constants and finds the shapes that the rules need.
    """
    source = model.opset_imports[""]
    if refused := rewrite(model, target, imported):
        node, reason = next(iter(refused.items()))
        lowest = [_lowest_opset(each, target, source) for each in refused]
        higher = "" if None in lowest else f"Use --opset {max(filter(None, lowest))} or higher, or cut"
        raise ConversionError(
            f"Cannot convert to {target}: {node.op_type} has no equivalent there, as {reason}.",
            source_line(node) or f"node '{node.name}'",
            f"{higher or 'Cut'} the graph before this node (torchferry edit --cut-outputs).",
        )
    model.opset_imports[""] = target.opset
    editing.tidy(model)


def rewrite(model: ir.Model, target: Target, imported: bool) -> dict[ir.Node, str]:
    """Returns the nodes that are left as they were, each with the reason."""
    refused, source, made = {}, model.opset_imports[""], Made()
    for node in list(model.graph.all_nodes()):
        try:
            if (results := _rewritten(Lowering(node, target, made), source, imported)) is not None:
                editing.replace(node, results)
        except NoEquivalent as reason:
            refused[node] = str(reason)
    return refused


def is_standard(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)


def _rewritten(op: Lowering, source: int, imported: bool) -> list[ir.Value] | None:
    node, target, attrs = op.anchor, op.target, operators.attribute_values(op.anchor)
    inputs, count = operators.given_inputs(node), len(node.outputs)
    if node.domain == operators.OWN_DOMAIN:
        return list(op.emit(node.op_type, inputs, attrs, count))
    if not is_standard(node):
        return custom.expanded(op, node) if imported else None
    if any(isinstance(value, ir.Graph) for value in attrs.values()):
        reason = target.objection(node.op_type, inputs, attrs, count)
        return op.refuse(reason) if reason else None
    has_rule = any(target.opset in opsets for opsets, _ in LOWERINGS.get(node.op_type, []))
    if not imported and not has_rule and target.objection(node.op_type, inputs, attrs, count) is None:
        return None
    results = op.adopt(node.op_type, inputs, attrs, count, source)
    if any(output.uses() or output.is_graph_output() for output in node.outputs[len(results) :]):
        op.refuse("its further outputs are used")
    return list(results)


def _lowest_opset(node: ir.Node, target: Target, source: int) -> int | None:
    for opset in range(target.opset + 1, onnx.defs.onnx_opset_version() + 1):
        try:
            _rewritten(Lowering(node, Target(opset)), source, imported=True)
        except NoEquivalent:
            continue
        return opset
    return None


def source_line(node: ir.Node) -> str | None:
    """From our recorder, from a file of ours, or from the stack trace that a stock exporter left."""
    if origin := node.meta.get("origin"):
        return str(origin)
    trace = node.metadata_props.get("pkg.torch.onnx.stack_trace") or node.doc_string or ""
    frames = [
        (file, line) for file, line in re.findall(r'([^\s"]+\.py)(?:", line |\()(\d+)', trace) if "/torch/" not in file
    ]
    if frames:
        file, line = frames[-1 if 'File "' in trace else 0]
        return f"{PureWindowsPath(file).name}:{line}"
    return trace if re.match(r"\S+:\d+ in ", trace) else None
