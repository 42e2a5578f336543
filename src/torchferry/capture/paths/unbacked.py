"""Chooses values for unbacked sizes: sizes that the data decides, such as the number of detections.

No choice of input sizes leads to the other side of `if len(boxes) == 0:`. `sizes_for_outcome` finds that a size of 0
does. The explorer then traces with the size forced to 0, so that the other side sees tensors that really are empty.

Only a few values are tried. If none serves, no size is forced, and the explorer traces the side with a forced outcome.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torchferry.capture.trace import Trace
from torchferry.capture.trace_session import TraceSession
from torchferry.core.interface import Sizes
from torchferry.shapes import expr
from torchferry.shapes.expr import Evaluator, Expr

# Models test for "none", "one" or "several", and a small forced size needs few made-up elements.
_SMALL_SIZES = (0, 1, 2)
# Detectors keep up to some thousands of boxes. A table of all pairs of this many still fits in memory.
_LARGEST_FORCED_SIZE = 8192


def atoms(expression: Expr) -> list[Expr]:
    """The axes, unbacked sizes and tensor values that occur in an expression, oldest first."""
    found = [part for part in expr.subexpressions(expression) if isinstance(part, Expr) and part.op in expr.ATOMS]
    return sorted(found, key=lambda atom: atom.serial)


def sizes_for_outcome(
    test: Expr, outcome: bool, sizes: Sizes, hints: Mapping[Expr, object], candidates: Sequence[int] = _SMALL_SIZES
) -> dict[Expr, int]:
    """Values for unbacked sizes that give the test this outcome. Empty if none are found.

    It changes one unbacked size of the test at a time, and then all together. Everything else keeps the value that it
    had in an earlier trace, whose input sizes are `sizes` and whose data-dependent values are `hints`.
    """
    unbacked_sizes = [atom for atom in atoms(test) if _is_unbacked_size(atom)]
    if not unbacked_sizes:
        return {}
    groups = [[size] for size in unbacked_sizes] + [unbacked_sizes]
    for value in candidates:
        for group in groups:
            forced_sizes = dict.fromkeys(group, value)
            if _evaluate(test, sizes, {**hints, **forced_sizes}) == outcome:
                return forced_sizes
    return {}


def outcomes_beside(forced_sizes: Mapping[Expr, int], outcomes: Mapping[Expr, bool]) -> dict[Expr, bool]:
    """The outcomes that still have to be forced. A test on a forced size gets its outcome from that size."""
    return {test: outcome for test, outcome in outcomes.items() if forced_sizes.keys().isdisjoint(atoms(test))}


def retry_with_forced_sizes(session: TraceSession, trace: Trace, outcomes: Mapping[Expr, bool]) -> Trace:
    """Repeats a failed trace with unbacked sizes that agree with its forced outcomes. Returns it if that fails too.

    With only the outcome of `len(scores) > 100` forced, `scores.topk(100)` fails on the few scores that there are.
    """
    if trace.error is None or not trace.was_forced:
        return trace
    forced_sizes = dict(trace.forced_sizes)
    for guard in trace.guards():
        test = guard.expression
        hints = {**trace.hints, **forced_sizes}
        if test in outcomes and _evaluate(test, trace.sizes, hints) != guard.value:
            candidates = (*_SMALL_SIZES, *_sizes_near_constants(test))
            forced_sizes |= sizes_for_outcome(test, guard.value, trace.sizes, hints, candidates)
    if forced_sizes == trace.forced_sizes:
        return trace
    retried = session.trace(trace.feed, outcomes_beside(forced_sizes, outcomes), forced_sizes, runs_untraced=True)
    return retried if retried.error is None else trace


def _sizes_near_constants(test: Expr) -> list[int]:
    constants = [abs(part) for part in expr.subexpressions(test) if type(part) is int]
    near = {constant + step for constant in constants for step in (0, 1)}
    return sorted(size for size in near if size <= _LARGEST_FORCED_SIZE)


def _evaluate(test: Expr, sizes: Sizes, hints: Mapping[Expr, object]) -> object:
    evaluate = Evaluator(sizes)
    evaluate.known = {atom: hints.get(atom, 0) for atom in atoms(test) if atom.data_dependent}
    return evaluate(test)


def _is_unbacked_size(atom: Expr) -> bool:
    return atom.op == "dim"
