"""Makes one graph of the ways through a model: a branch vanishes, or becomes an If around what really differs."""

from __future__ import annotations

from collections.abc import Callable

from torchferry.capture import refusals
from torchferry.capture.likeness import Region, covers
from torchferry.capture.tape import Tape
from torchferry.capture.terms import Term
from torchferry.capture.trail import Ending
from torchferry.capture.ways import Census, Decision, Fork, Tree
from torchferry.capture.zipping import Zipper


class Merger:
    def __init__(self, tape: Tape, census: Census) -> None:
        self.tape, self.census = tape, census
        #: The forks that became an If.
        self.kept: list[Fork] = []

    def outputs(self) -> list[Term]:
        for tree in self.census.calls:
            for signature, joins in {ending.signature: ending.joins for ending in _endings(tree)}.items():
                results = self._combine(tree, lambda ending, wanted=signature: ending.signature == wanted)  # type: ignore[misc]
                for join, result in zip(
                    joins, results or next(e for e in _endings(tree) if e.signature == signature).results
                ):
                    join.target = result
        outputs = self._combine(self.census.tree, lambda ending: True)
        assert outputs is not None
        return outputs

    def _combine(self, tree: Tree, wanted: Callable[[Ending], bool]) -> list[Term] | None:
        if not isinstance(tree, Decision):
            return tree.results if tree and wanted(tree) else None
        masks = [mask & self.census.covered for mask in tree.masks]
        first, second = (self._combine(side, wanted) if mask.any() else None for side, mask in zip(tree.sides, masks))
        if first is None or second is None:
            return second if first is None else first
        for general, special, mask in (first, second, masks[1]), (second, first, masks[0]):
            if covers(general, special, Region(self.census.domain, mask)):
                return general
        if [a.dtype for a in first] != [b.dtype for b in second]:
            raise refusals.unexplored(
                tree.fork.choice.subject, tree.fork.choice.origin, "its sides give different dtypes"
            )
        self.kept.append(tree.fork)
        regions = [Region(self.census.domain, mask) for mask in masks]
        return Zipper(self.tape, tree.test, tree.fork, regions).merge(list(zip(first, second)))


def _endings(tree: Tree) -> list[Ending]:
    if isinstance(tree, Decision):
        return [ending for side in tree.sides for ending in _endings(side)]
    return [tree] if tree else []
