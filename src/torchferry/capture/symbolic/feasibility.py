"""Proves that tests on unbacked sizes, which the data decides, cannot have some outcomes together.

Inside `if n > 5:`, the test `n == 0` cannot be true. Nor can `n > 100`, if n counts the nonzero elements among 100.
Trying values of n would not do, since `n // 1000 == 70` is true for few of them. So the solver is asked.

Invariant: without a proof, outcomes count as possible.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchferry.capture.ir.values import INPUT, RESHAPES
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr, intervals, solver
from torchferry.shapes.expr import Expr, Sym

#: Tests with their outcomes, in the order in which a path meets them.
Outcomes = tuple[tuple[Expr, bool], ...]

#: A counter with fewer values than this gets a branch for each, where Python needs it as a plain number.
_MAX_COUNTER_VALUES = 32


def are_possible(outcomes: Outcomes) -> bool:
    """False if the last test is on sizes, and it is proved that no sizes give all such tests their outcomes."""
    last_test, _ = outcomes[-1]
    if not _is_on_sizes(last_test):
        return True
    conditions = [test if outcome else sym.negate(test) for test, outcome in outcomes if _is_on_sizes(test)]
    return not solver.refutes([*conditions, *_upper_bounds(*conditions)])


def must_be_zero(size: Expr, outcomes: Outcomes) -> bool:
    """Whether it is proved that the tests have their outcomes only where this unbacked size is 0."""
    return not are_possible((*outcomes, (sym.eq(size, 0), False)))


def _is_on_sizes(test: Expr) -> bool:
    """Tests on a tensor's values are left out: the solver's numbers do not overflow, and are never NaN.

    So is a size that was specialized, which is a number and no test. An input that is one integer, such as a counter,
    counts as a size: the model computes with that as Python does.
    """
    if test.kind is not bool:
        return False
    return all(map(_is_counter, _items_in(test)))


def is_small_counter(value: Expr) -> bool:
    """Whether an integer is computed from inputs of one integer each, and has few values, as `calls % 4` has."""
    low, high = intervals.bounds(value)
    items = _items_in(value)
    return high - low < _MAX_COUNTER_VALUES and bool(items) and all(map(_is_counter, items))


def _items_in(value: Expr) -> list[Expr]:
    return [part for part in expr.subexpressions(value) if isinstance(part, Expr) and part.op == "item"]


def _is_counter(item: Expr) -> bool:
    scalar = item.args[0]
    while scalar.node.op in RESHAPES:
        scalar = scalar.first_input
    return item.kind is int and scalar.node.op == INPUT


def _upper_bounds(*expressions: Sym) -> Iterator[Sym]:
    """Yields that each unbacked size is within its capacity, which may have unbacked sizes of its own."""
    sizes = [part for part in expr.subexpressions(*expressions) if isinstance(part, Expr) and part.op == "dim"]
    for size in sizes:
        capacity = _capacity(size)
        if capacity is not None:
            yield sym.le(size, capacity)
            yield from _upper_bounds(capacity)


def _capacity(unbacked_size: Expr) -> Sym | None:
    """The number of elements or boxes from which the operator behind an unbacked size selects, if that is known."""
    selection = unbacked_size.args[0]
    node = selection.node
    if node.op == "NonZero":
        return sym.product(selection.first_input.dims)
    if node.op == "NonMaxSuppression":
        boxes, scores = node.inputs[:2]
        if scores.dims[:2] == (1, 1):  # with one image and one class, each box is selected at most once
            return boxes.dims[1]
    return None
