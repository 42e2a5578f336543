"""The table of lowering rules, and the driver that applies them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing, operators
from torchferry.graph.builder import Builder, Value

Rule = Callable[..., Any]
_RULES: dict[str, list[tuple[range, Rule]]] = collections.defaultdict(list)


@dataclass(frozen=True)
class Target:
    """What a runtime accepts."""

    opset: int


def lowers(*op_types: str, since: int = 0, before: int = 1000) -> Callable[[Rule], Rule]:
    """Registers a rule for targets whose opset is at least `since` and less than `before`.

    A rule has its operator's canonical signature. It returns the outputs, or None to leave the node to the next rule.
    """

    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            _RULES[op_type].append((range(since, before), rule))
        return rule

    return register


class Lowering(Builder):
    """What a rule writes with. Each canonical node that it makes is lowered in turn."""

    def __init__(self, anchor: ir.Node, target: Target) -> None:
        super().__init__(anchor)
        self.target = target

    def native(self, op_type: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        """A node in the target's own signature, to which no rule is applied."""
        operands = self.operands(op_type, inputs, self.target.opset)
        results = self.insert(op_type, operands, attrs, outputs, self.target.opset)
        return results[0] if outputs == 1 else results

    def emit(self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], count: int) -> Sequence[Value]:
        return self.rewrite(op_type, inputs, attrs) or self.insert(op_type, inputs, attrs, count, self.target.opset)

    def rewrite(self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Sequence[Value] | None:
        for opsets, rule in _RULES.get(op_type, []):
            if self.target.opset in opsets and (results := rule(self, *inputs, **attrs)) is not None:
                return [results] if isinstance(results, Value) else results
        return None


def legalise(model: ir.Model, target: Target) -> None:
    for node in list(model.graph.all_nodes()):
        if node.domain in ("", operators.OWN_DOMAIN) and node.op_type in _RULES:
            results = Lowering(node, target).rewrite(node.op_type, node.inputs, operators.attribute_values(node))
            if results is not None:
                editing.replace(node, results)
    model.opset_imports[""] = target.opset
    editing.tidy(model)
