"""Sizes that follow the data, such as the number of detections: which ones would send a test the other way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchferry.core.interface import Sizes
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.expr import Evaluator, Expr, Sym

Outcomes = tuple[tuple[Expr, bool], ...]
_EVERY = np.concatenate([np.arange(2**16), 2 ** np.arange(16, 40)])


def atoms(test: Expr) -> list[Expr]:
    return sorted(
        (x for x in expr.subexpressions(test) if isinstance(x, Expr) and x.op in expr.ATOMS), key=lambda x: x.serial
    )


def turning(test: Expr, outcome: bool, sizes: Sizes, known: Mapping[Expr, object]) -> dict[Expr, int]:
    """Small counts for which the test has this outcome. Empty if there are none, or it is not about counts."""
    counts = [atom for atom in atoms(test) if atom.op == "dim"]
    for value in (0, 1, 2):
        for chosen in (*([count] for count in counts), counts):
            evaluate = Evaluator(sizes)
            evaluate.known = {atom: known.get(atom, 0) for atom in atoms(test) if atom.data_dependent}
            evaluate.known |= dict.fromkeys(chosen, value)
            if chosen and evaluate(test) == outcome:
                return dict.fromkeys(chosen, value)
    return {}


def are_possible(outcomes: Outcomes) -> bool:
    """False if the last of these tests is on one count alone, and no count gives them all their outcomes."""
    subjects = atoms(outcomes[-1][0])
    return len(subjects) != 1 or (values := _possible(subjects[0], outcomes)) is None or bool(values.size)


def _possible(count: Expr, outcomes: Outcomes) -> np.ndarray | None:
    """None where trying numbers cannot tell."""
    related = [(test, outcome) for test, outcome in outcomes if atoms(test) == [count]]
    numbers = [abs(x) for test, _ in related for x in expr.subexpressions(test) if not isinstance(x, Expr)]
    if count.op != "dim" or max(numbers, default=0) > 2**15:
        return None
    values = _EVERY[: int(min(_most(_room(count), outcomes), len(_EVERY))) + 1] if _room(count) is not None else _EVERY
    for test, outcome in related:
        values = values[_at(test, count, values) == outcome]
    return values


def _at(value: Sym, count: Expr, values: np.ndarray) -> Any:
    evaluate = Evaluator({})
    evaluate.known[count] = values
    return evaluate(value)


def _room(count: Expr) -> Sym:
    """The number of elements or boxes among which the count was taken."""
    term = count.args[0]
    if term.node.op == "NonZero":
        return sym.product(term.first_input.dims)
    return (
        term.first_input.dims[1]
        if term.node.op == "NonMaxSuppression" and term.node.inputs[1].dims[:2] == (1, 1)
        else None
    )


def _most(size: Sym, outcomes: Outcomes) -> float:
    if not isinstance(size, Expr):
        return float(size)
    inner = atoms(size)
    values = _possible(inner[0], outcomes) if len(inner) == 1 else None
    return np.inf if values is None else float(np.max(_at(size, inner[0], values), initial=0))
