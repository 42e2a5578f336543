"""Traces the other sides of many branches on data at once.

The iterations of a joined loop (see `loops.joined_iterations`) do not depend on the paths that earlier ones took. So
where the example gives tokens to experts 0 and 3, one more trace can skip those two and run all the others. A trace for
each expert would take time quadratic in their number.

Such a trace may well fail after the loop, since the tokens of a skipped expert are missing. That shows nothing about
the model. The iterations that it got through are kept, and whatever is left open is traced in the usual way.

The same holds for the blocks of a deep model that each have a branch, as paths join where a module returns (see
`tracer.join_points`). One trace takes the other side in every block. It is kept only if it succeeds.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from torchferry.capture.paths import unbacked
from torchferry.capture.paths.coverage import UnexploredPath
from torchferry.capture.symbolic.guards import Guard
from torchferry.capture.trace import Trace
from torchferry.capture.trace_session import TraceSession
from torchferry.shapes import intervals
from torchferry.shapes.expr import Evaluator, Expr

#: With fewer blocks, a trace for each costs little, and departs less from the real data.
_FEWEST_BLOCKS = 4


def trace_flipped(session: TraceSession, open_paths: Collection[UnexploredPath]) -> Trace | None:
    """Traces an input that is made to take as many of the paths as it can. None if they are best traced one by one."""
    paths = list(filter(_can_flip, open_paths))
    in_iterations = [path for path in paths if path.branch.guard.joined_iteration is not None]
    if in_iterations:
        return _flip_iterations(session, in_iterations)
    return _flip_blocks(session, [path for path in paths if not path.branch.failed_in_joint_flip])


def _can_flip(path: UnexploredPath) -> bool:
    """Whether the path is the untraced side of a test on data."""
    branch = path.branch
    test = branch.guard.expression
    return test.data_dependent and test.kind is bool and len(branch.sides) == 1 and not branch.was_flipped_first


def _flip_blocks(session: TraceSession, paths: Sequence[UnexploredPath]) -> Trace | None:
    """Takes the first path just as a trace for it alone would, and each other one that does not contradict those."""
    if len({path.branch.guard.origin for path in paths}) < _FEWEST_BLOCKS:
        return None
    first = paths[0].branch.first_trace
    outcomes = dict(paths[0].forced_outcomes)
    sizes: dict[Expr, int] = {}
    flipped: dict[Expr, Guard] = {}
    used_atoms: set[Expr] = set()
    for path in paths:
        guard = path.branch.guard
        wanted = {**dict(path.known_outcomes), guard.expression: not guard.value}
        atoms = {atom for atom in unbacked.atoms(guard.expression) if atom.data_dependent}
        # Two tests on one number, such as `n == 0` and `n > 5`, may exclude each other.
        if atoms & used_atoms or any(outcomes.get(test, outcome) != outcome for test, outcome in wanted.items()):
            continue
        outcomes |= wanted
        used_atoms |= atoms
        flipped[guard.expression] = guard
        seen_in = path.branch.first_trace
        sizes |= unbacked.sizes_for_outcome(guard.expression, not guard.value, seen_in.sizes, seen_in.hints)
    if len({guard.origin.module for guard in flipped.values() if guard.origin}) < _FEWEST_BLOCKS:
        return None
    paths[0].branch.was_flipped_first = True
    outcomes = unbacked.outcomes_beside(sizes, outcomes)
    trace = session.trace(first.feed, outcomes, {**first.forced_sizes, **sizes}, runs_untraced=True)
    if trace.error is None:
        return trace
    reached = [guard for guard in trace.guards() if guard.expression in flipped]
    _leave_out_line(reached[-1] if reached else paths[0].branch.guard, paths)
    return None


def _leave_out_line(blamed: Guard, paths: Sequence[UnexploredPath]) -> None:
    """The line may be an `assert`, which would end the next such trace too, in the next block."""
    for path in paths:
        if _place(path.branch.guard) == _place(blamed):
            path.branch.failed_in_joint_flip = True


def _place(guard: Guard) -> str | None:
    return None if guard.origin is None else guard.origin.place


def _flip_iterations(session: TraceSession, paths: Sequence[UnexploredPath]) -> Trace:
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
