"""Sizes that follow the data, such as the number of detections: which ones would send a test the other way."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from torchferry.core import expr
from torchferry.core.expr import Evaluator, Expr
from torchferry.core.interface import Sizes

_EVERY = np.concatenate([np.arange(2**16), 2 ** np.arange(16, 40)])


def atoms(test: Expr) -> list[Expr]:
    return sorted((x for x in expr.parts(test) if isinstance(x, Expr) and x.op in expr.ATOMS), key=lambda x: x.serial)


def turning(test: Expr, outcome: bool, sizes: Sizes, known: Mapping[Expr, object]) -> dict[Expr, int]:
    """Small counts for which the test has this outcome. Empty if there are none, or it is not about counts."""
    counts = [atom for atom in atoms(test) if atom.op == "dim"]
    for value in (0, 1, 2):
        for chosen in (*([count] for count in counts), counts):
            evaluate = Evaluator(sizes)
            evaluate.known = {atom: known.get(atom, 0) for atom in atoms(test) if atom.opaque}
            evaluate.known |= dict.fromkeys(chosen, value)
            if chosen and evaluate(test) == outcome:
                return dict.fromkeys(chosen, value)
    return {}


def are_possible(outcomes: tuple[tuple[Expr, bool], ...]) -> bool:
    """False if the last of these tests is on one count alone, and no count gives it and those before their outcomes."""
    subjects = atoms(outcomes[-1][0])
    if len(subjects) != 1 or subjects[0].op != "dim":
        return True
    evaluate = Evaluator({})
    evaluate.known[subjects[0]] = _EVERY
    related = [(test, outcome) for test, outcome in outcomes if atoms(test) == subjects]
    numbers = [abs(x) for test, _ in related for x in expr.parts(test) if not isinstance(x, Expr)]
    fits = np.all([evaluate(test) == outcome for test, outcome in related], 0)
    return bool(fits.any()) or max(numbers, default=0) > 2**15
