"""Which nodes a target cannot take as a file stands, and which of those the legaliser mends."""

from __future__ import annotations

import dataclasses
from typing import Any

import onnx_ir as ir

from torchferry.core.job_results import Finding, Place
from torchferry.graph import files, operators
from torchferry.graph.origins import source_line
from torchferry.lower import legaliser
from torchferry.lower.reductions import SOFTMAXES
from torchferry.lower.target import EngineTarget, OpsetTarget, PendingNode

#: The opsets at which an operator kept its signature and changed its meaning.
_NEW_MEANING = {"GroupNormalization": 21, "GridSample": 20, "RoiAlign": 16, "Resize": 11, "DFT": 20} | dict.fromkeys(
    SOFTMAXES, 13
)


def findings(model: ir.Model, target: OpsetTarget, as_it_stands: bool) -> list[Finding]:
    """Grouped by operator and reason. The model is used up.

    A target that reads no ONNX never takes the file as it stands, so only what cannot be converted counts there.
    """
    source = model.opset_imports.get("", 1)
    calls = {
        node: "it calls a function of the file's own"
        for node in model.graph.all_nodes()
        if node.op_identifier() in model.functions
    }
    files.infer_shapes(model)
    _note_constants(model)
    # An engine reads any opset up to its own, each by the signatures of that opset.
    standing = (
        dataclasses.replace(target, opset=min(source, target.opset)) if isinstance(target, EngineTarget) else target
    )
    reasons = {node: calls.get(node) or why_illegal(node, source, standing) for node in model.graph.all_nodes()}
    places = {node: Place(name=node.name or node.outputs[0].name or "", where=source_line(node)) for node in reasons}
    model = files.normalize(model)
    refused = legaliser.rewrite(model, target, imported=True)
    stuck = {*refused, *(node for node in model.graph.all_nodes() if not legaliser.is_standard(node))}
    inner = {node: refused.get(node, "it is no standard operator") for node in stuck if node not in reasons}
    groups: dict[tuple[str, str, bool], Finding] = {}
    if as_it_stands and isinstance(target, EngineTarget) and source > target.opset:
        newer = f"the file has {source}, and it reads up to {target.opset}"
        groups["opset", newer, True] = Finding(op_type="opset", reason=newer, repairable=True, nodes=[])
    for node, why in (reasons | inner if as_it_stands else refused).items():
        if why:
            key = (node.op_type, why, node not in stuck)
            finding = groups.setdefault(key, Finding(op_type=key[0], reason=key[1], repairable=key[2], nodes=[]))
            finding["nodes"].append(places.get(node) or Place(name=node.name or "", where=source_line(node)))
    return sorted(groups.values(), key=lambda finding: finding["repairable"])


def _note_constants(model: ir.Model) -> None:
    """A parser takes the result of a Constant node wherever it wants a constant."""
    for node in model.graph.all_nodes():
        if node.op_type == "Constant":
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])


def why_illegal(node: ir.Node, source: int, target: OpsetTarget) -> str | None:
    if not legaliser.is_standard(node):
        return "it is no standard operator"
    attrs = operators.attribute_values(node)
    change = _NEW_MEANING.get(node.op_type)
    if (
        change
        and (source < change) != (target.opset < change)
        and not _means_the_same(node, attrs)
        and target.has(node.op_type)
    ):
        return f"its meaning changes at opset {change}"
    call = PendingNode(node.op_type, operators.given_inputs(node), attrs, len(node.outputs))
    if objection := target.why_illegal(call.op_type, call.inputs, attrs, call.count):
        return objection
    restriction = target.restriction(call)
    return restriction.reason if restriction and restriction.is_certain else None


def _means_the_same(node: ir.Node, attrs: dict[str, Any]) -> bool:
    shape = node.inputs[0].shape if node.inputs[0] else None
    if node.op_type in SOFTMAXES and shape is not None:
        return attrs["axis"] % len(shape) == len(shape) - 1 if "axis" in attrs else len(shape) == 2
    return node.op_type == "GridSample" and attrs.get("mode", "nearest") == "nearest"
