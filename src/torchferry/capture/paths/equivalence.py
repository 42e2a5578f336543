"""Tells when two sides of a branch are one: the general graph, folded at the special sizes, is the special graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchferry.capture.ir.values import (
    CONSTANT,
    INPUT,
    RANDOM,
    RESHAPES,
    SIZES,
    Value,
    resolved,
    subgraph_results,
    topological_order,
)
from torchferry.graph import operators
from torchferry.shapes import algebra as sym
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Expr, Sym, axis_names, is_data_dependent

Follow = Callable[[Value], Value]


class Region:
    """Some of the valid sizes, such as those on the special side of a branch."""

    def __init__(self, domain: Domain, mask: Mask) -> None:
        self.domain, self.mask = domain, mask
        self._equal: dict[tuple[Sym, Sym], bool] = {}
        self._positive: dict[Sym, bool] = {}

    def equal(self, first: Sequence[Sym], second: Sequence[Sym]) -> bool:
        return len(first) == len(second) and all(a == b or self._agree(a, b) for a, b in zip(first, second))

    def _agree(self, a: Sym, b: Sym) -> bool:
        if (a, b) not in self._equal:
            known = not is_data_dependent(a) and not is_data_dependent(b)
            self._equal[a, b] = known and bool((self.domain.values(a) == self.domain.values(b))[self.mask].all())
        return self._equal[a, b]

    def constant(self, value: Sym) -> Sym | None:
        if is_data_dependent(value):
            return None
        first = self.domain.values(value)[self.mask][0].item()
        return first if self.equal([value], [first]) else None

    def is_positive(self, size: Sym) -> bool:
        if size not in self._positive:
            self._positive[size] = not is_data_dependent(size) and bool((self.domain.values(size)[self.mask] > 0).all())
        return self._positive[size]

    def simplest(self, size: Sym) -> Sym:
        """The size as a multiple or a fraction of one axis, if it is that throughout."""
        for name in sorted(axis_names(size)) if not is_data_dependent(size) else ():
            axis, first = self.domain.axes.symbol(name), int(self.mask.argmax())
            have, length = int(self.domain.values(size)[first]), int(self.domain.column(name)[first])
            guess = (
                sym.mul(axis, have // length)
                if have >= length > 0
                else sym.floordiv(axis, max(length // max(have, 1), 1))
            )
            if self.equal([size], [guess]):
                return guess
        return size

    def all_are(self, term: Value | None, number: Sym) -> bool:
        while term is not None and term.node.op == "Cast":
            term = term.first_input
        listed = term and term.content is not None and term.content.size <= 16 and term.as_list()
        return bool(listed) and self.equal(listed, [number] * len(listed))  # type: ignore[arg-type]


def covers(
    general: Sequence[Value],
    special: Sequence[Value],
    region: Region,
    follow: tuple[Follow, Follow] = (resolved, resolved),
) -> bool:
    pending, seen = list(zip(general, special)), set()
    while pending:
        a, b = pending.pop()
        if (a is b and follow[0] is follow[1]) or (a, b) in seen:
            continue
        seen.add((a, b))
        if a.dtype != b.dtype or not region.equal(a.dims, b.dims):
            return False
        a, b = _essence(a, region, follow[0]), _essence(b, region, follow[1])
        if a is b and (follow[0] is follow[1] or not a.node.inputs):
            continue
        if not region.equal(a.node.conditions, [True] * len(a.node.conditions)):
            return False
        if a.content is not None and b.content is not None and SIZES in (a.node.op, b.node.op):
            if not region.equal(a.as_list() or [], b.as_list() or []):
                return False
        elif (pairs := _operand_pairs(a, b, region)) is not None:
            pending += pairs
        elif not _same_numbers(a, b, region, follow):
            return False
    return True


def _operand_pairs(a: Value, b: Value, region: Region) -> list[tuple[Value, Value]] | None:
    x, y = a.node, b.node
    alike = (x.op, x.domain, x.outputs.index(a), len(x.inputs)) == (y.op, y.domain, y.outputs.index(b), len(y.inputs))
    if (
        not alike
        or not x.inputs
        or subgraph_results(x)
        or x.op == RANDOM
        or repr(x.attrs) != repr(y.attrs)
        or not region.equal(a.dims, b.dims)
    ):
        return None
    if any((first is None) != (second is None) for first, second in zip(x.inputs, y.inputs)):
        return None
    if x.op in ("Expand", "Tile"):  # what they do shows in their sizes
        return [(a.first_input, b.first_input)]
    return [(first, second) for first, second in zip(x.inputs, y.inputs) if first and second]


def _essence(term: Value, region: Region, follow: Follow) -> Value:
    """Goes up past reshapes, and past what changes nothing in the region."""
    while (source := _passed_on(term := follow(term), region)) is not None:
        term = source
    return term


def _passed_on(term: Value, region: Region) -> Value | None:
    node = term.node
    if node.domain or not node.inputs or subgraph_results(node):
        return None
    if node.op == "If":
        outcome = region.constant(term.first_input.content.item()) if term.first_input.content is not None else None
        return None if outcome is None else node.attrs["then" if outcome else "else"][node.outputs.index(term)]
    if node.op in RESHAPES or node.op == "Identity":
        return term.first_input if region.equal(node.conditions, [True] * len(node.conditions)) else None
    if not region.equal(term.dims, term.first_input.dims):
        return None
    other = node.inputs[1] if len(node.inputs) > 1 else None
    match node.op:
        case "Expand" | "Tile" | "Concat":
            unchanged = True
        case "Slice":
            unchanged = len(node.inputs) < 5 or region.all_are(node.inputs[4], 1)
        case "Resize":
            unchanged = len(node.inputs) > 3 or region.all_are(node.inputs[2], 1)
        case "Pad" | "Add" | "Sub":
            unchanged = region.all_are(other, 0)
        case "Mul" | "Div":
            unchanged = region.all_are(other, 1)
        case "Gather":
            unchanged = other is not None and _counts_up(other, region)
        case _:
            unchanged = False
    return term.first_input if unchanged else None


def _counts_up(indices: Value, region: Region) -> bool:
    """Whether they are 0, 1, 2 and so on, as those of a nearest resize to the same size are."""
    last = sym.sub(sym.product(indices.dims), 1)
    while indices.node.op != "Range":
        other = indices.node.inputs[1] if len(indices.node.inputs) > 1 else None
        harmless = {"Cast": True, "Mul": region.all_are(other, 1), "Min": region.all_are(other, last)}
        if not harmless.get(indices.node.op):
            return False
        indices = indices.first_input
    return region.all_are(indices.first_input, 0) and region.all_are(indices.node.inputs[2], 1)


def _same_numbers(a: Value, b: Value, region: Region, follow: tuple[Follow, Follow]) -> bool:
    """A cached constant, against the graph that computes it from the sizes."""
    if CONSTANT not in (a.node.op, b.node.op) or a.node.op == b.node.op:
        return False
    first, second = _value(a, region, follow[0]), _value(b, region, follow[1])
    if first is None or second is None or first.size != second.size:
        return False
    return bool(np.allclose(first.ravel(), second.ravel(), rtol=1e-6, atol=1e-6 * (first.dtype.kind == "f")))


def _value(term: Value, region: Region, follow: Follow) -> np.ndarray | None:
    from onnx.reference import ReferenceEvaluator

    nodes = topological_order([term], follow)
    if any(
        node.domain
        or node.op in (INPUT, RANDOM, "If", "Loop")
        or not (node.inputs or node.outputs[0].content is not None)
        for node in nodes
    ):
        return None
    values: dict[Value, np.ndarray] = {}
    for node in nodes:
        first = node.outputs[0]
        if first.content is not None:
            numbers = (
                [region.constant(each) if isinstance(each, Expr) else each for each in first.as_list() or []]
                if node.op == SIZES
                else []
            )
            if None in numbers:
                return None
            values[first] = (
                np.array(numbers, first.dtype.numpy()).reshape(first.content.shape) if numbers else first.content
            )
        else:
            feeds = {f"in{index}": values[follow(x)] for index, x in enumerate(node.inputs) if x}
            proto = operators.node_proto(node.op, [x is not None for x in node.inputs], node.attrs, len(node.outputs))
            results: Any = ReferenceEvaluator(proto, opsets={"": operators.CANONICAL_OPSET}).run(None, feeds)
            values.update(zip(node.outputs, results))
    return np.asarray(values[follow(term)])
