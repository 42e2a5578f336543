"""Chooses values for unbacked sizes: sizes that the data decides, such as the number of detections.

No choice of input sizes leads to the other side of `if len(boxes) == 0:`. `sizes_for_outcome` finds that a size of 0
does. The explorer then traces with the size forced to 0, so that the other side sees tensors that really are empty.

Only a few values are tried. If none serves, no size is forced, and the explorer traces the side with a forced outcome.
"""

from __future__ import annotations

from collections.abc import Mapping

from torchferry.core.interface import Sizes
from torchferry.shapes import expr
from torchferry.shapes.expr import Evaluator, Expr

# Models test for "none", "one" or "several", and a small forced size needs few made-up elements.
_SMALL_SIZES = (0, 1, 2)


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


def _is_unbacked_size(atom: Expr) -> bool:
    return atom.op == "dim"
