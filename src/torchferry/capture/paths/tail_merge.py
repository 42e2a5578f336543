"""One graph of a branch's two sides, with an If around no more than what differs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torchferry.capture.ir.builder import BOOL, GraphBuilder
from torchferry.capture.ir.values import CONSTANT, RANDOM, RESHAPES, SIZES, Node, Value, resolved, subgraph_results
from torchferry.capture.paths.equivalence import Region
from torchferry.capture.paths.path_tree import Branch
from torchferry.graph.operators import hashable_attributes
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, is_data_dependent

Pair = tuple[Value, Value]


class TailMerger:
    """Walks up both sides together for as long as they do the same, so that only the rest goes into the If."""

    def __init__(self, builder: GraphBuilder, test: Expr, fork: Branch, regions: Sequence[Region]) -> None:
        self.builder, self.test, self.fork, self.regions = builder, test, fork, regions
        self._lifts: dict[Pair, Pair] = {}

    def merge(self, pairs: Sequence[Pair]) -> list[Value]:
        pairs = [(resolved(a), resolved(b)) for a, b in pairs]
        shared, differing = self._sort(pairs)
        tests = {
            (a, b): self.builder.literal(self.test if a.const_value else sym.negate(self.test))
            for a, b in differing
            if all(x.const_value is not None and x.dtype == BOOL and not x.rank for x in (a, b))
        }
        differing = [pair for pair in differing if pair not in tests]
        node = Node("If", (self.builder.literal(self.test),), origin=self.fork.choice.origin)
        node.attrs = {"then": [a for a, _ in differing], "else": [b for _, b in differing]}
        node.has_static_rank = all(a.rank == b.rank for a, b in differing)
        merged = dict(zip(differing, self._results(node, differing))) | tests

        def lookup(a: Value, b: Value) -> Value:
            a, b = self._lifts.get(pair := (resolved(a), resolved(b)), pair)
            return a if a is b else merged[a, b]

        copies: dict[tuple[Node, Node], list[Value]] = {}
        for a, b in shared:
            if a.content is not None:
                either = np.frompyfunc(lambda x, y: sym.where(self.test, x, y), 2, 1)
                merged[a, b] = self.builder.literal(either(a.content.astype(object), b.content.astype(object)), a.dtype)  # type: ignore[union-attr]
                continue
            if (a.node, b.node) not in copies:
                inputs = tuple(x and y and lookup(x, y) for x, y in zip(a.node.inputs, b.node.inputs))
                copy = Node(a.node.op, inputs, a.node.attrs, a.node.origin, a.node.domain)
                copies[a.node, b.node] = self._results(copy, list(zip(a.node.outputs, b.node.outputs)))
            merged[a, b] = copies[a.node, b.node][a.node.outputs.index(a)]
        return [lookup(a, b) for a, b in pairs]

    def _results(self, node: Node, pairs: Sequence[Pair]) -> list[Value]:
        def size(x: object, y: object) -> object:
            return (
                x if x == y else None if any(map(is_data_dependent, (x, y, self.test))) else sym.where(self.test, x, y)
            )

        types = [(a.dtype, list(map(size, a.dims, b.dims)) if a.rank == b.rank else [None] * a.rank) for a, b in pairs]
        return self.builder.intern_node(node, node, types)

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
                if not self._alike(a, b) and (lifted := self._lift(a, b)):
                    pending.append((self._lifts.setdefault((a, b), lifted), False))
                    continue
                if not self._alike(a, b):
                    differing.append((a, b))
                    continue
                pending.append(((a, b), True))
                pending += [
                    ((resolved(x), resolved(y)), False) for x, y in zip(a.node.inputs, b.node.inputs) if x and y
                ]
        return shared, differing

    def _lift(self, a: Value, b: Value) -> Pair | None:
        """Where one side only rolls or adds in between, the other does so too, by zero, and they stay together."""
        if self.test.data_dependent:
            return None
        if (second := self._with_steps(a, b, self.regions[1])) is not None:
            return a, second
        return (first, b) if (first := self._with_steps(b, a, self.regions[0])) is not None else None

    def _with_steps(self, longer: Value, shorter: Value, region: Region) -> Value | None:
        steps: list[Value] = []
        while not (steps and longer.dims == shorter.dims and self._go_together(longer, shorter, 3)):
            node, is_whole = longer.node, bool(longer.node.inputs) and longer.node.op in ("Roll", "Add")
            if len(steps) == 4 or not (node.op in RESHAPES or (is_whole and longer.dims == longer.first_input.dims)):
                return None
            if node.op in RESHAPES and not region.equal(node.conditions, [True] * len(node.conditions)):
                return None
            steps, longer = [*steps, longer], resolved(longer.first_input)
        kinds = {step.node.op for step in steps}
        if "Roll" not in kinds and ("Add" not in kinds or longer is shorter):
            return None
        for step in reversed(steps):
            node, rest = step.node, step.node.inputs[1:]
            if node.op not in RESHAPES and rest[0]:
                zero = self.builder.constant(np.zeros([1] * rest[0].rank, rest[0].dtype.numpy()))
                rest = (zero if node.op == "Roll" else self.builder.with_dims(zero, zero.dims),)
            copy = Node(node.op, (shorter, *rest), node.attrs, node.origin, node.domain)
            [shorter] = self.builder.intern_node(copy, copy, [(step.dtype, step.dims)])
        return shorter if self._alike(steps[0], shorter) else None

    def _go_together(self, a: Value, b: Value, depth: int) -> bool:
        if a is b or not depth:
            return True
        is_alike = a.content is None and self._alike(a, b)
        return is_alike and self._go_together(resolved(a.first_input), resolved(b.first_input), depth - 1)

    def _alike(self, a: Value, b: Value) -> bool:
        if a.dtype != b.dtype or a.rank != b.rank:
            return False
        if a.content is not None or b.content is not None:
            return _are_sizes(a, b)
        x, y = a.node, b.node
        if not x.inputs or subgraph_results(x) or x.op == RANDOM or not (x.has_static_rank and y.has_static_rank):
            return False
        if (x.op, x.domain, hashable_attributes(x.attrs), x.outputs.index(a)) != (
            y.op,
            y.domain,
            hashable_attributes(y.attrs),
            y.outputs.index(b),
        ):
            return False
        return len(x.inputs) == len(y.inputs) and all(
            _can_share(x.op, first, second) for first, second in zip(x.inputs, y.inputs)
        )


def _are_sizes(a: Value, b: Value) -> bool:
    known = a.content is not None and b.content is not None and a.dims == b.dims and SIZES in (a.node.op, b.node.op)
    return known and not any(map(is_data_dependent, [*(a.as_list() or []), *(b.as_list() or [])]))


def _can_share(op_type: str, a: Value | None, b: Value | None) -> bool:
    """Weights and settings must stay constants, and shapes must stay known."""
    if a is None or b is None or (a := resolved(a)) is (b := resolved(b)):
        return a is b
    if a.content is not None or b.content is not None:
        return _are_sizes(a, b) and (op_type in (*RESHAPES, "Roll") or CONSTANT not in (a.node.op, b.node.op))
    return a.dtype == b.dtype and a.rank == b.rank
