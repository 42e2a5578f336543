"""Traces the other sides of many branches on data at once.

The iterations of a joined loop (see `loops.joined_iterations`) do not depend on the paths that earlier ones took. So
where the example gives tokens to experts 0 and 3, one more trace can skip those two and run all the others. A trace for
each expert would take time quadratic in their number.

Such a trace may well fail after the loop, since the tokens of a skipped expert are missing. That shows nothing about
the model. The iterations that it got through are kept, and whatever is left open is traced in the usual way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from torchferry.capture.paths import unbacked
from torchferry.capture.paths.coverage import UnexploredPath
from torchferry.capture.trace import Trace
from torchferry.capture.trace_session import TraceSession
from torchferry.shapes import intervals
from torchferry.shapes.expr import Evaluator, Expr


def _can_flip(path: UnexploredPath) -> bool:
    """Whether the path is the untraced side of a test on data in a joined iteration."""
    branch = path.branch
    test = branch.guard.expression
    if branch.was_flipped_first or len(branch.sides) != 1 or branch.guard.joined_iteration is None:
        return False
    return test.data_dependent and test.kind is bool


def trace_flipped(session: TraceSession, open_paths: Iterable[UnexploredPath]) -> Trace | None:
    """Traces an input that is made to take as many of the paths as it can. None if no path is of that kind."""
    paths = list(filter(_can_flip, open_paths))
    if not paths:
        return None
    # Each call uses up one branch, so the calls end even if no trace gets anywhere.
    paths[0].branch.was_flipped_first = True
    first = paths[0].branch.first_trace
    outcomes: dict[Expr, bool] = {}
    sizes: dict[Expr, int] = {}
    for path in paths:
        guard = path.branch.guard
        wanted = {**dict(path.known_outcomes), guard.expression: not guard.value}
        if any(outcomes.get(test, outcome) != outcome for test, outcome in wanted.items()):
            continue
        outcomes |= wanted
        seen_in = path.branch.first_trace
        sizes |= unbacked.sizes_for_outcome(guard.expression, not guard.value, seen_in.sizes, seen_in.hints)
        sizes |= _largest_count(guard.expression, not guard.value)
    return session.trace(first.feed, outcomes, sizes, runs_untraced=True)


def _largest_count(test: Expr, outcome: bool) -> dict[Expr, int]:
    """For a test on one bounded number, such as a `bincount`'s length: its upper bound, if that has the outcome."""
    count, *others = unbacked.atoms(test)
    _, largest = intervals.bounds(count)
    if others or math.isinf(largest) or test.op != "lt":
        return {}
    evaluate = Evaluator({})
    evaluate.known[count] = int(largest)
    return {count: int(largest)} if evaluate(test) == outcome else {}
