"""The three tables of rewrite rules, and the decorators that fill them.

A rule is a function with the signature of its operator: a `LoweringBuilder`, then the node's inputs in order, then its
attributes as keywords.

    @decomposes("HardSwish", before=14)
    def hard_swish(op, x):
        return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))

It returns the values that replace the node's outputs, or None to pass the node on to the next rule. The rules of one
operator are tried in the order of their registration, so those whose order matters are kept in one file.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchferry.lower.target import BEYOND_ANY_OPSET

Rule = Callable[..., Any]


class Registration(NamedTuple):
    """A rule, and the opsets at which it applies."""

    opsets: range
    rule: Rule


#: The rules for each operator type.
RuleTable = dict[str, list[Registration]]

#: Rules that write a canonical node for the opset of the target.
LOWERINGS: RuleTable = collections.defaultdict(list)
#: Rules that write a canonical node with other operators, for an engine that lacks or restricts its operator.
ONNX_DECOMPOSITIONS: RuleTable = collections.defaultdict(list)
#: Rules that make a node of an existing file canonical. They are chosen by the opset of the file, not of the target.
UPGRADES: RuleTable = collections.defaultdict(list)


def lowers(*op_types: str, since: int = 0, before: int = BEYOND_ANY_OPSET) -> Callable[[Rule], Rule]:
    """Registers a rule for targets whose opset is at least `since` and less than `before`."""
    return _register_in(LOWERINGS, op_types, range(since, before))


def decomposes(*op_types: str, before: int = 0) -> Callable[[Rule], Rule]:
    """Registers a rule that writes an operator in terms of others.

    It is used for engines that lack or restrict the operator, and for every target whose opset is less than `before`.
    """
    register_for_engines = _register_in(ONNX_DECOMPOSITIONS, op_types, range(BEYOND_ANY_OPSET))
    register_for_old_opsets = lowers(*op_types, before=before)

    def register(rule: Rule) -> Rule:
        register_for_engines(rule)
        return register_for_old_opsets(rule)

    return register


def upgrades(*op_types: str, since: int = 0, before: int = BEYOND_ANY_OPSET) -> Callable[[Rule], Rule]:
    """Registers a rule for the nodes of files whose opset is at least `since` and less than `before`.

    The rule has the operator's signature at those opsets, and writes canonical nodes.
    """
    return _register_in(UPGRADES, op_types, range(since, before))


def find_rules(table: RuleTable, op_type: str, opset: int) -> list[Rule]:
    """Returns the rules that apply to an operator at an opset, in the order in which to try them."""
    return [rule for opsets, rule in table.get(op_type, []) if opset in opsets]


def _register_in(table: RuleTable, op_types: Sequence[str], opsets: range) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            table[op_type].append(Registration(opsets, rule))
        return rule

    return register
