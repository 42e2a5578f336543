"""Makes one graph of the ways through a model: a branch vanishes, or becomes an If around what really differs."""

from __future__ import annotations

from collections.abc import Callable

from torchferry.capture import refusals
from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.paths.equivalence import Region, covers
from torchferry.capture.paths.path_tree import Branch, Coverage, Decision, Tree
from torchferry.capture.paths.tail_merge import TailMerger
from torchferry.capture.symbolic.guards import CallExit


class Merger:
    def __init__(self, builder: GraphBuilder, coverage: Coverage) -> None:
        self.builder, self.coverage = builder, coverage
        #: The forks that became an If.
        self.kept: list[Branch] = []

    def outputs(self) -> list[Value]:
        for tree in self.coverage.calls:
            for signature, joins in {ending.signature: ending.joins for ending in _endings(tree)}.items():
                results = self._combine(tree, lambda ending, wanted=signature: ending.signature == wanted)  # type: ignore[misc]
                for join, result in zip(
                    joins, results or next(e for e in _endings(tree) if e.signature == signature).results
                ):
                    join.target = result
        outputs = self._combine(self.coverage.tree, lambda ending: True)
        assert outputs is not None
        return outputs

    def _combine(self, tree: Tree, wanted: Callable[[CallExit], bool]) -> list[Value] | None:
        if not isinstance(tree, Decision):
            return tree.results if tree and wanted(tree) else None
        masks = [mask & self.coverage.covered for mask in tree.masks]
        first, second = (self._combine(side, wanted) if mask.any() else None for side, mask in zip(tree.sides, masks))
        if first is None or second is None:
            return second if first is None else first
        for general, special, mask in (first, second, masks[1]), (second, first, masks[0]):
            if covers(general, special, Region(self.coverage.domain, mask)):
                return general
        if [a.dtype for a in first] != [b.dtype for b in second]:
            raise refusals.unexplored_branch(
                tree.fork.choice.expression, tree.fork.choice.origin, "its sides give different dtypes"
            )
        self.kept.append(tree.fork)
        regions = [Region(self.coverage.domain, mask) for mask in masks]
        return TailMerger(self.builder, tree.test, tree.fork, regions).merge(list(zip(first, second)))


def _endings(tree: Tree) -> list[CallExit]:
    if isinstance(tree, Decision):
        return [ending for side in tree.sides for ending in _endings(side)]
    return [tree] if tree else []
