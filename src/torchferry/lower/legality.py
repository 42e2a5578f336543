"""Reports which nodes of a file a target rejects, and which of those a conversion would repair.

This is the analysis behind `torchferry check --for`. For an opset 18 file and the target opset 9, it may find:

    HardSwish            it arrives with opset 14    repairable
    NonMaxSuppression    it arrives with opset 10    not repairable

The reasons come from the same `OpsetTarget` that the legaliser consults. Whether a node is repairable is found by
running the legaliser on it, so the report cannot drift from what `convert` does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from torchferry.core.job_results import Finding, Place
from torchferry.graph import files, operators
from torchferry.graph.origins import source_line
from torchferry.lower import legaliser
from torchferry.lower.reductions import SOFTMAXES
from torchferry.lower.target import EngineTarget, OpsetTarget, PendingNode

#: The opsets at which an operator changed its meaning. A node can fit the schemas on both sides and still be wrong.
_MEANING_CHANGES_AT = {
    "GroupNormalization": 21,
    "GridSample": 20,
    "RoiAlign": 16,
    "Resize": 11,
    "DFT": 20,
    **dict.fromkeys(SOFTMAXES, 13),
}


def find_illegal_nodes(model: ir.Model, target: OpsetTarget, as_it_stands: bool) -> list[Finding]:
    """Returns the nodes that the target rejects, grouped by operator and reason, with the unrepairable ones first.

    With `as_it_stands`, the target is to read this very file, so every illegal node counts. A target that reads no ONNX
    needs a conversion anyway, so only the nodes that cannot be converted count there.

    The model is rewritten on the way, and is of no use afterwards.
    """
    source_opset = model.opset_imports.get("", 1)
    reasons = _reasons_before_conversion(model, source_opset, target)
    places = {node: Place(name=node.name or node.outputs[0].name or "", where=source_line(node)) for node in reasons}

    model = files.normalize(model)
    refused = legaliser.rewrite_nodes(model, target, imported=True)
    custom = [node for node in model.graph.all_nodes() if not legaliser.is_standard(node)]
    unrepairable = {*refused, *custom}
    if not as_it_stands:
        return _group(refused, unrepairable, places)

    for node in unrepairable:
        if node not in reasons:  # It comes from the body of a function that was inlined.
            reasons[node] = refused.get(node, legaliser.NOT_STANDARD)
    found = _group(reasons, unrepairable, places)
    if isinstance(target, EngineTarget) and source_opset > target.opset:
        reason = f"the file has {source_opset}, and it reads up to {target.opset}"
        found.insert(0, Finding(op_type="opset", reason=reason, repairable=True, nodes=[]))
    return sorted(found, key=lambda finding: finding["repairable"])


def why_illegal(node: ir.Node, source_opset: int, target: OpsetTarget) -> str | None:
    """Says why the target cannot take a node of a file at `source_opset` unchanged, or returns None if it can."""
    if not legaliser.is_standard(node):
        return legaliser.NOT_STANDARD
    attrs = operators.attribute_values(node)
    changes_at = _MEANING_CHANGES_AT.get(node.op_type)
    crosses_change = changes_at is not None and (source_opset < changes_at) != (target.opset < changes_at)
    if crosses_change and not _is_unaffected_by_change(node, attrs) and target.has(node.op_type):
        return f"its meaning changes at opset {changes_at}"

    pending = PendingNode(node.op_type, operators.given_inputs(node), attrs, len(node.outputs))
    reason = target.why_illegal(pending)
    if reason is not None:
        return reason
    restriction = target.violated_restriction(pending)
    if restriction is not None and restriction.is_certain:
        return restriction.reason
    return None


def _reasons_before_conversion(model: ir.Model, source_opset: int, target: OpsetTarget) -> dict[ir.Node, str | None]:
    """Maps every node of the file to the reason why it is illegal, or to None."""
    function_calls = {node for node in model.graph.all_nodes() if node.op_identifier() in model.functions}
    files.infer_shapes(model)
    _mark_constant_nodes(model)
    if isinstance(target, EngineTarget):
        # An engine reads any opset up to its own, each by the signatures of that opset.
        target = dataclasses.replace(target, opset=min(source_opset, target.opset))
    reasons: dict[ir.Node, str | None] = {}
    for node in model.graph.all_nodes():
        if node in function_calls:
            reasons[node] = "it calls a function that the file defines"
        else:
            reasons[node] = why_illegal(node, source_opset, target)
    return reasons


def _mark_constant_nodes(model: ir.Model) -> None:
    """Marks the outputs of Constant nodes as constants, since a parser takes them wherever it wants one."""
    for node in model.graph.all_nodes():
        if node.op_type == "Constant":
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])


def _is_unaffected_by_change(node: ir.Node, attrs: dict[str, Any]) -> bool:
    """Whether the node means the same before and after the opset in `_MEANING_CHANGES_AT`."""
    if node.op_type == "GridSample":  # The other modes were renamed.
        return attrs.get("mode", "nearest") == "nearest"
    x = node.inputs[0]
    if node.op_type not in SOFTMAXES or x is None or x.shape is None:
        return False
    # The two kinds of softmax agree on the last axis. The default axis was 1, and has become the last.
    rank = len(x.shape)
    if "axis" in attrs:
        return attrs["axis"] % rank == rank - 1
    return rank == 2


def _group(
    reasons: Mapping[ir.Node, str | None], unrepairable: Collection[ir.Node], places: Mapping[ir.Node, Place]
) -> list[Finding]:
    """Makes one finding of the nodes that agree in operator, reason and whether they can be repaired."""
    groups: dict[tuple[str, str, bool], Finding] = {}
    for node, reason in reasons.items():
        if not reason:
            continue
        repairable = node not in unrepairable
        key = (node.op_type, reason, repairable)
        if key not in groups:
            groups[key] = Finding(op_type=node.op_type, reason=reason, repairable=repairable, nodes=[])
        place = places.get(node) or Place(name=node.name or "", where=source_line(node))
        groups[key]["nodes"].append(place)
    return list(groups.values())
