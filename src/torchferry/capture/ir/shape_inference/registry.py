"""The table of shape rules, and the decorator that fills it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchferry.shapes.expr import Sym

Shape = Sequence[Sym] | None
Rule = Callable[..., Shape]

#: The rule for each ONNX operator that has one.
RULES: dict[str, Rule] = {}


def infers_shape(*op_types: str) -> Callable[[Rule], Rule]:
    """Registers the decorated function as the rule for these operators."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register
