"""Finds real inputs for the branches on a `--variable`, whose other sides the explorer has only forced.

For `if ratio != 1:`, traced at 0.25, the values to try are the constants of the test and their neighbours: 1, 0 and 2.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from torchferry.capture.ir.values import INPUT, RESHAPES
from torchferry.capture.symbolic.guards import ShapeConstraint
from torchferry.capture.trace import Trace
from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import probe_values, variable_values


def candidate_feeds(
    bound_model: BoundModel, traces: Sequence[Trace], random: probe_values.Random
) -> list[tuple[str, Feed]]:
    """Labelled inputs that may take other sides of branches on data: extreme tensors, and then other settings."""
    example = bound_model.example
    feeds = [
        (label, variable_values.with_settings_of(example, bound_model.variables, feed))
        for label, feed in probe_values.extremes(example, random)
    ]
    return [*feeds, *_feeds_near_guards(example, bound_model.variables, traces)]


def _feeds_near_guards(example: Feed, variables: Sequence[str], traces: Sequence[Trace]) -> Iterator[tuple[str, Feed]]:
    tests = dict.fromkeys(guard.expression for trace in traces for guard in trace.guards())
    for name in variables:
        if example[name].ndim:  # a number in a model's state, which is empty while it is None
            continue
        values: list[float] = []
        for test in tests:
            if name in _inputs_read_by(test):
                constants = [part for part in expr.subexpressions(test) if isinstance(part, int | float)]
                # The algebra may have moved a constant to the other side of the comparison.
                values += [sign * constant + step for constant in constants for step in (0, 1, -1) for sign in (1, -1)]
                values.append(not example[name])
        yield from variable_values.feeds_with(example, name, values)


def needs_other_sizes(trace: Trace, variables: Sequence[str]) -> bool:
    """Whether a trace that was forced past a test on a variable failed only because the sizes do not fit that side.

    A recurrent state has the size of the scaled image, say, so it cannot also fit the side that does not scale. The
    broken shape constraint then leads the explorer to sizes that do.
    """
    if trace.error is None or not trace.was_forced or trace.forced_sizes:
        return False
    tests = [guard.expression for guard in trace.guards() if guard.expression.data_dependent]
    if not tests or any(_inputs_read_by(test).isdisjoint(variables) for test in tests):
        return False
    evaluate = expr.Evaluator(trace.sizes)
    last_constraints = itertools.takewhile(lambda check: isinstance(check, ShapeConstraint), reversed(trace.checks()))
    return any(isinstance(check, ShapeConstraint) and not evaluate(check.test) for check in last_constraints)


def add_remedy(refusal: ConversionError, expression: Expr, variables: Sequence[str]) -> None:
    """Where the refused guard is on a variable, the way out is to let that be a constant."""
    names = [name for name in variables if name in _inputs_read_by(expression)]
    if names:
        refusal.blamed_variables = names
        refusal.hint = f"Leave out --variable {','.join(names)}, and convert a file for each value that you need."


def _inputs_read_by(expression: Expr) -> set[str | None]:
    """The names of the inputs whose own `item()` occurs in an expression."""
    names = set()
    for part in expr.subexpressions(expression):
        if isinstance(part, Expr) and part.op == "item":
            value = part.args[0]
            while value.node.op in ("Cast", *RESHAPES):
                value = value.first_input
            if value.node.op == INPUT:
                names.add(value.name)
    return names
