"""Brings a whole imported graph to canonical form, so that the optimizer can work on it before it is lowered.

This applies the rules of `upgrades.py`, and lowers nothing. Operators and attributes of opsets after 18 stay as they
are. A node that has no canonical form keeps its own, and notes its opset for the legaliser.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import onnx_ir as ir

from torchferry.graph import editing, operators
from torchferry.graph.builder import Value
from torchferry.lower import scan
from torchferry.lower.builder import LoweringBuilder, NoEquivalent
from torchferry.lower.legaliser import is_standard
from torchferry.lower.reductions import SOFTMAXES
from torchferry.lower.registry import UPGRADES, find_rules
from torchferry.lower.target import Inputs, OpsetTarget


def make_canonical(model: ir.Model, target: OpsetTarget) -> None:
    """`target` is what the graph will be lowered to. An old node that it takes as it is does not make the detour.

    A second call tries the nodes that are left, which is of use once `awaits_ranks` is true and those are known.
    """
    for node in list(filter(is_standard, model.graph.all_nodes())):
        opset = node.meta.get(operators.SOURCE_OPSET, model.opset_imports[""])
        if not _upgrade(node, opset, target):
            node.meta[operators.SOURCE_OPSET] = opset
    model.opset_imports[""] = operators.CANONICAL_OPSET


def awaits_ranks(model: ir.Model) -> bool:
    """Whether a node was left as it is, since its upgrade would take more nodes without the rank of its input."""
    return any(operators.SOURCE_OPSET in node.meta and _needs_rank(node) for node in model.graph.all_nodes())


def _needs_rank(node: Any) -> bool:
    return node.op_type in SOFTMAXES and node.inputs[0].shape is None


def _upgrade(node: ir.Node, opset: int, target: OpsetTarget) -> bool:
    """Returns False if the node has to stay in the form of its opset."""
    if scan.is_batched(node, opset) or _is_old_training_batch_norm(node):
        return False
    if node.op_type == "Gelu":  # Ours has the same signature.
        node.domain = operators.OWN_DOMAIN
    if not find_rules(UPGRADES, node.op_type, opset):
        return operators.is_canonical(node)
    if _needs_rank(node):
        return False
    op = _CanonicalBuilder(node, target)
    inputs = operators.given_inputs(node)
    try:
        results = op.call_at_opset(node.op_type, inputs, operators.attribute_values(node), len(node.outputs), opset)
    except NoEquivalent:
        return False
    editing.replace(node, results)
    return True


def _is_old_training_batch_norm(node: ir.Node) -> bool:
    """Before opset 14, only the number of its outputs says that it is training."""
    return node.op_type == "BatchNormalization" and len(node.outputs) > 1 and "training_mode" not in node.attributes


class _CanonicalBuilder(LoweringBuilder):
    """Inserts the canonical nodes that a rule writes, as they are."""

    def emit(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value]:
        if op_type not in operators.OWN_OPERATORS:
            return self.insert(op_type, inputs, attrs, count, operators.defining_opset(op_type, attrs))
        node = self.like_anchor(op_type, inputs, attrs, count)
        node.domain = operators.OWN_DOMAIN
        self.anchor.prepend(node)
        return node.outputs

    def native(self, op_type: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> NoReturn:
        self.refuse("it has no canonical form")
