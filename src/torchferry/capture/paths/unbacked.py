"""Reasons about tests on unbacked sizes: sizes that the data decides, such as the number of detections.

No choice of input sizes leads to the other side of `if len(boxes) == 0:`. Exploring it raises two questions.

1. Which value of the size takes the other side? `sizes_for_outcome` answers 0 here. The explorer then traces with the
   size forced to 0, so that the other side sees tensors that really are empty.
2. Can the other side be taken at all? Inside `if n > 5:`, the test `n == 0` cannot be true. Nor can `n > 100`, if n
   counts the nonzero elements among 100. `are_possible` finds that out by trying values of n, and the side is skipped.

Invariant: where these functions cannot tell, they give the cautious answer. No size is forced, and a side counts as
possible, so the explorer still traces it with a forced outcome.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchferry.core.interface import Sizes
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.expr import Evaluator, Expr, Sym

#: Tests on data with their outcomes, in the order in which a path meets them.
Outcomes = tuple[tuple[Expr, bool], ...]

# Models test for "none", "one" or "several", and a small forced size needs few made-up elements.
_SMALL_SIZES = (0, 1, 2)
# The values that are tried for an unbacked size: all below 2**16, and then the powers of two.
_TRIAL_VALUES = np.concatenate([np.arange(2**16), 2 ** np.arange(16, 40)])
# A test with a larger constant might flip where the trial values are sparse.
_LARGEST_CONSTANT = 2**15


def atoms(expression: Expr) -> list[Expr]:
    """The axes, unbacked sizes and tensor values that occur in an expression, oldest first."""
    found = [part for part in expr.subexpressions(expression) if isinstance(part, Expr) and part.op in expr.ATOMS]
    return sorted(found, key=lambda atom: atom.serial)


def sizes_for_outcome(test: Expr, outcome: bool, sizes: Sizes, hints: Mapping[Expr, object]) -> dict[Expr, int]:
    """Small values for unbacked sizes that give the test this outcome. Empty if none are found.

    It changes one unbacked size of the test at a time, and then all together. Everything else keeps the value that it
    had in an earlier trace, whose input sizes are `sizes` and whose data-dependent values are `hints`.
    """
    unbacked_sizes = [atom for atom in atoms(test) if _is_unbacked_size(atom)]
    if not unbacked_sizes:
        return {}
    traced_values = {atom: hints.get(atom, 0) for atom in atoms(test) if atom.data_dependent}
    groups = [[size] for size in unbacked_sizes] + [unbacked_sizes]
    for value in _SMALL_SIZES:
        for group in groups:
            forced_sizes = dict.fromkeys(group, value)
            evaluate = Evaluator(sizes)
            evaluate.known = {**traced_values, **forced_sizes}
            if evaluate(test) == outcome:
                return forced_sizes
    return {}


def are_possible(outcomes: Outcomes) -> bool:
    """False if the last test is on one unbacked size alone, and no value gives all tests on that size their outcome."""
    last_test, _ = outcomes[-1]
    tested = atoms(last_test)
    if len(tested) != 1:
        return True
    values = _possible_values(tested[0], outcomes)
    return values is None or values.size > 0


def _is_unbacked_size(atom: Expr) -> bool:
    return atom.op == "dim"


def _possible_values(atom: Expr, outcomes: Outcomes) -> np.ndarray | None:
    """The trial values of an unbacked size that agree with the tests on it alone. None if trying values cannot tell."""
    if not _is_unbacked_size(atom):
        return None
    related = [(test, outcome) for test, outcome in outcomes if atoms(test) == [atom]]
    if any(_has_large_constant(test) for test, _ in related):
        return None
    values = _TRIAL_VALUES
    capacity = _capacity(atom)
    if capacity is not None:
        largest = min(_upper_bound(capacity, outcomes), len(values))
        values = values[: int(largest) + 1]
    for test, outcome in related:
        values = values[_evaluate_at(test, atom, values) == outcome]
    return values


def _has_large_constant(test: Expr) -> bool:
    return any(abs(part) > _LARGEST_CONSTANT for part in expr.subexpressions(test) if not isinstance(part, Expr))


def _evaluate_at(expression: Expr, atom: Expr, values: np.ndarray) -> Any:
    """Evaluates an expression of one atom at each of these values."""
    evaluate = Evaluator({})
    evaluate.known[atom] = values
    return evaluate(expression)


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


def _upper_bound(size: Sym, outcomes: Outcomes) -> float:
    """The largest value of a size, which may itself depend on one unbacked size. Infinite if it is not known."""
    if not isinstance(size, Expr):
        return float(size)
    inner = atoms(size)
    if len(inner) != 1:
        return np.inf
    values = _possible_values(inner[0], outcomes)
    if values is None:
        return np.inf
    return float(np.max(_evaluate_at(size, inner[0], values), initial=0))
