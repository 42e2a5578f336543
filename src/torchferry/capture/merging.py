"""Makes one graph of the ways through a model: a branch vanishes, or becomes an If around what really differs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from torchferry.capture import refusals
from torchferry.capture.likeness import Region, covers
from torchferry.capture.tape import BOOL, Tape
from torchferry.capture.terms import CONSTANT, DRAW, RESHAPES, SIZES, Node, Term, nested, resolved
from torchferry.capture.trail import Ending
from torchferry.capture.ways import Census, Decision, Fork, Tree
from torchferry.core import algebra as sym
from torchferry.core.expr import Expr, is_opaque
from torchferry.graph.operators import frozen

Pair = tuple[Term, Term]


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
        return _Zipper(self.tape, tree.test, tree.fork).merge(list(zip(first, second)))


def _endings(tree: Tree) -> list[Ending]:
    if isinstance(tree, Decision):
        return [ending for side in tree.sides for ending in _endings(side)]
    return [tree] if tree else []


class _Zipper:
    """Walks up both sides together for as long as they do the same, so that only the rest goes into the If."""

    def __init__(self, tape: Tape, test: Expr, fork: Fork) -> None:
        self.tape, self.test, self.fork = tape, test, fork

    def merge(self, pairs: Sequence[Pair]) -> list[Term]:
        pairs = [(resolved(a), resolved(b)) for a, b in pairs]
        shared, differing = self._sort(pairs)
        tests = {
            (a, b): self.tape.literal(self.test if a.fixed else sym.negate(self.test))
            for a, b in differing
            if all(x.fixed is not None and x.dtype == BOOL and not x.rank for x in (a, b))
        }
        differing = [pair for pair in differing if pair not in tests]
        node = Node("If", (self.tape.literal(self.test),), origin=self.fork.choice.origin)
        node.attrs = {"then": [a for a, _ in differing], "else": [b for _, b in differing]}
        node.shaped = all(a.rank == b.rank for a, b in differing)
        merged = dict(zip(differing, self._results(node, differing))) | tests

        def lookup(a: Term, b: Term) -> Term:
            a, b = resolved(a), resolved(b)
            return a if a is b else merged[a, b]

        copies: dict[tuple[Node, Node], list[Term]] = {}
        for a, b in shared:
            if a.content is not None:
                either = np.frompyfunc(lambda x, y: sym.where(self.test, x, y), 2, 1)
                merged[a, b] = self.tape.literal(either(a.content.astype(object), b.content.astype(object)), a.dtype)  # type: ignore[union-attr]
                continue
            if (a.node, b.node) not in copies:
                inputs = tuple(x and y and lookup(x, y) for x, y in zip(a.node.inputs, b.node.inputs))
                copy = Node(a.node.op, inputs, a.node.attrs, a.node.origin, a.node.domain)
                copies[a.node, b.node] = self._results(copy, list(zip(a.node.outputs, b.node.outputs)))
            merged[a, b] = copies[a.node, b.node][a.node.outputs.index(a)]
        return [lookup(a, b) for a, b in pairs]

    def _results(self, node: Node, pairs: Sequence[Pair]) -> list[Term]:
        def size(x: object, y: object) -> object:
            return x if x == y else None if any(map(is_opaque, (x, y, self.test))) else sym.where(self.test, x, y)

        types = [(a.dtype, list(map(size, a.dims, b.dims)) if a.rank == b.rank else [None] * a.rank) for a, b in pairs]
        return self.tape.special(node, node, types)

    def _sort(self, roots: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
        """The pairs that one node can compute, operands first; and those that the If has to choose between."""
        shared, differing, seen = [], [], set()
        pending = [(pair, False) for pair in roots]
        while pending:
            (a, b), ready = pending.pop()
            if ready:
                shared.append((a, b))
            elif a is not b and (a, b) not in seen:
                seen.add((a, b))
                if not self._alike(a, b):
                    differing.append((a, b))
                    continue
                pending.append(((a, b), True))
                pending += [
                    ((resolved(x), resolved(y)), False) for x, y in zip(a.node.inputs, b.node.inputs) if x and y
                ]
        return shared, differing

    def _alike(self, a: Term, b: Term) -> bool:
        if a.dtype != b.dtype or a.rank != b.rank:
            return False
        if a.content is not None or b.content is not None:
            return _are_sizes(a, b)
        x, y = a.node, b.node
        if not x.inputs or nested(x) or x.op == DRAW or not (x.shaped and y.shaped):
            return False
        if (x.op, x.domain, frozen(x.attrs), x.outputs.index(a)) != (
            y.op,
            y.domain,
            frozen(y.attrs),
            y.outputs.index(b),
        ):
            return False
        return len(x.inputs) == len(y.inputs) and all(
            _can_share(x.op, first, second) for first, second in zip(x.inputs, y.inputs)
        )


def _are_sizes(a: Term, b: Term) -> bool:
    known = a.content is not None and b.content is not None and a.dims == b.dims and SIZES in (a.node.op, b.node.op)
    return known and not any(map(is_opaque, [*(a.listed() or []), *(b.listed() or [])]))


def _can_share(op_type: str, a: Term | None, b: Term | None) -> bool:
    """Weights and settings must stay constants, and shapes must stay known."""
    if a is None or b is None or (a := resolved(a)) is (b := resolved(b)):
        return a is b
    if a.content is not None or b.content is not None:
        return _are_sizes(a, b) and (op_type in RESHAPES or CONSTANT not in (a.node.op, b.node.op))
    return a.dtype == b.dtype and a.rank == b.rank
