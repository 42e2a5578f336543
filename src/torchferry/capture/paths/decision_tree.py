"""The branches of a model that the graph has to make. `coverage` builds this tree, and `merge` turns it into Ifs.

The path tree has every guard of every trace. Most of those come out the same way for all valid inputs, or raise on
their other side. The decision tree keeps only the tests that have valid inputs on both sides.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from torchferry.capture.paths.path_tree import Branch
from torchferry.capture.symbolic.guards import CallExit
from torchferry.shapes.domain import Mask
from torchferry.shapes.expr import Expr, Sym

#: Conditions on sizes that all hold.
Facts = tuple[Sym, ...]


@dataclass
class Decision:
    """A test that has valid inputs on both sides. A branch with n outcomes becomes a chain of n - 1 decisions."""

    test: Expr
    branch: Branch
    #: The points at which the test is true, and those at which it is false.
    masks: tuple[Mask, Mask]
    #: What all the sizes on each of those sides meet.
    facts: tuple[Facts, Facts]
    #: What follows if it is true, and if it is false.
    subtrees: tuple[DecisionTree, DecisionTree]


#: A leaf is the return of a call. None means that no valid input is known to get through.
DecisionTree = Decision | CallExit | None


def graft(inside: DecisionTree, continuations: Mapping[Hashable, DecisionTree]) -> DecisionTree:
    """Replaces each return in a call's tree with the rest of its caller, for paths that do not join at the return."""
    if inside is None:
        return None
    if not isinstance(inside, Decision):
        return continuations[inside.signature]
    if_true = graft(inside.subtrees[0], continuations)
    if_false = graft(inside.subtrees[1], continuations)
    if if_true is None:
        return if_false
    if if_false is None or if_false is if_true:
        return if_true
    return Decision(inside.test, inside.branch, inside.masks, inside.facts, (if_true, if_false))
