"""Merges the traces of all paths into one graph, in which each branch either vanishes or becomes an If.

The traces share one graph builder, so what two of them compute alike is already the same `Value`. What is left is to
combine the results at each `Decision` of the coverage, from the leaves up:

    if h % 2: x = pad(x, h % 2)     The padded side is right for an even h too, so it is used alone (`equivalence`).
    if h > 64: x = pool(x)          Neither side covers the other, so the result is If(h > 64, ...) (`tail_merge`).

The branches inside a module call are merged on their own. While tracing, the caller was given placeholders (joins) for
the call's results. Here each join is pointed at the merged result, which completes the caller's graph.

Invariant: at every covered point, the merged values equal the results of the trace whose path that point takes.
"""

from __future__ import annotations

from collections.abc import Callable

from torchferry.capture import refusals
from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.paths.coverage import Coverage
from torchferry.capture.paths.decision_tree import Decision, DecisionTree
from torchferry.capture.paths.equivalence import covers
from torchferry.capture.paths.path_tree import Branch
from torchferry.capture.paths.tail_merge import TailMerger
from torchferry.capture.symbolic.guards import CallExit


class Merger:
    """Merges the paths of one finished exploration."""

    def __init__(self, builder: GraphBuilder, coverage: Coverage, keeps_first_branch_whole: bool = False) -> None:
        self.builder = builder
        self.coverage = coverage
        self._keeps_first_branch_whole = keeps_first_branch_whole
        #: The branches that did not vanish, once for each decision that was tail-merged.
        self.kept_branches: list[Branch] = []

    def merge(self) -> list[Value]:
        """Resolves the joins of all module calls, and returns the outputs of the model."""
        for tree in self.coverage.call_trees:
            exits = {call_exit.signature: call_exit for call_exit in _exits(tree)}
            for call_exit in exits.values():
                self._resolve_joins(tree, call_exit)
        outputs = self._merge_tree(self.coverage.tree, lambda call_exit: True)
        assert outputs is not None
        return outputs

    def _resolve_joins(self, tree: DecisionTree, call_exit: CallExit) -> None:
        """Points the joins of an exit at the merged results of all the paths that return with its signature."""

        def has_same_signature(other: CallExit) -> bool:
            return other.signature == call_exit.signature

        results = self._merge_tree(tree, has_same_signature)
        if not results:  # every input that returns like this fails later, so any of the results will do
            results = next(filter(has_same_signature, _exits(tree))).results
        for join, result in zip(call_exit.joins, results):
            join.target = result

    def _merge_tree(self, tree: DecisionTree, is_wanted: Callable[[CallExit], bool]) -> list[Value] | None:
        """The merged results of the wanted exits of a tree. None if no valid input reaches one."""
        if tree is None:
            return None
        if not isinstance(tree, Decision):
            return tree.results if is_wanted(tree) else None
        then_region, else_region = self.coverage.regions(tree)
        then_tree, else_tree = tree.subtrees
        then_results = self._merge_tree(then_tree, is_wanted) if then_region.mask.any() else None
        else_results = self._merge_tree(else_tree, is_wanted) if else_region.mask.any() else None
        if then_results is None:
            return else_results
        if else_results is None:
            return then_results

        if covers(then_results, else_results, else_region):
            return then_results
        if covers(else_results, then_results, then_region):
            return else_results

        guard = tree.branch.guard
        if [value.dtype for value in then_results] != [value.dtype for value in else_results]:
            raise refusals.unexplored_branch(guard.expression, guard.origin, "its sides give different dtypes")
        self.kept_branches.append(tree.branch)
        tail_merger = TailMerger(self.builder, tree.test, guard.origin, then_region, else_region)
        if self._keeps_first_branch_whole and tree is self.coverage.tree:
            return tail_merger.select(then_results, else_results)
        return tail_merger.merge(then_results, else_results)


def _exits(tree: DecisionTree) -> list[CallExit]:
    """The leaves of a tree, from left to right."""
    if tree is None:
        return []
    if isinstance(tree, Decision):
        return [call_exit for subtree in tree.subtrees for call_exit in _exits(subtree)]
    return [tree]
