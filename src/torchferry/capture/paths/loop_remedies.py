"""Gets rid of paths that more traces would not finish, by changing how the loops around their branches are traced.

A loop can become a Loop, whose body is traced once, or the paths can join after each of its iterations. Either makes
the traces so far useless, so these functions raise `Replan` when they act.
"""

from __future__ import annotations

from collections.abc import Iterable

from torchferry.capture.loops.plans import Replan
from torchferry.capture.paths import budgets
from torchferry.capture.paths.path_tree import Branch
from torchferry.capture.rewrite.function_rewriter import Rewriter


def capture_branching_while(rewriter: Rewriter, branches: Iterable[Branch]) -> None:
    """Acts if there is a `while` whose few iterations would use up all the traces."""
    for branch in branches:
        if budgets.is_branching_while(branch) and rewriter.capture_enclosing_loop(branch.guard.callers, True):
            rewriter.join_functions(branch.first_trace.guards())
            raise Replan


def join_or_capture(rewriter: Rewriter, branch: Branch, is_over_budget: bool) -> None:
    """Acts if the branch is met again and again, or would be refused, and a loop around it is left to try."""
    guard = branch.guard
    repeats = budgets.repeats_like_a_loop(branch)
    if budgets.multiplies_paths(branch) and rewriter.join_enclosing_loop(guard.callers, prefers_loop=repeats):
        raise Replan
    if (is_over_budget or repeats) and rewriter.capture_enclosing_loop(guard.callers, guard.expression.kind is bool):
        raise Replan
