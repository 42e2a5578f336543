"""Turns the many conditions under which a model runs into the few that a person would write.

Each operator in a trace adds its own shape constraints. A U-Net has one for each skip connection:

    h == 2 * (h // 2),   h // 2 == 2 * (h // 4),   h // 4 == 2 * (h // 8),   h // 8 >= 1

The user should read just "h is a multiple of 8". So we find the valid points of the domain, propose simple
statements that hold at all of them, and keep those that are needed to exclude the other points. Where simple
statements do not suffice, the original conditions fill the gap.

Among the points of the domain, the limits admit exactly those at which all the conditions hold. For other sizes,
the solver looks for one that the limits admit and a condition does not, and that condition is then listed too. Where
the solver gives up, the limits may admit sizes at which PyTorch raises.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from torchferry.core.interface import Limit
from torchferry.core.origin import Origin
from torchferry.shapes import algebra, expr
from torchferry.shapes.axes import range_limits
from torchferry.shapes.domain import Domain, Mask, Rows
from torchferry.shapes.expr import Evaluator, Expr, Sym

#: The total strides that convolutional networks commonly have. The largest is tried first, as it says the most.
_COMMON_STRIDES = (128, 64, 32, 16, 8, 4)


class _Statement(NamedTuple):
    """A condition that holds at every valid point, with its wording for the user."""

    text: str
    condition: Sym


def summarize(domain: Domain, conditions: Mapping[Sym, Origin | None]) -> list[Limit]:
    """Returns the limits for a file: the user's ranges, and a summary of the conditions.

    `conditions` maps each condition to the source line that needs it, where that is known.
    """
    valid = _where_all_hold(domain, conditions)
    restrictive = [condition for condition in conditions if not domain.values(condition).all()]
    restrictive.sort(key=_complexity)

    candidates = list(_simple_statements(domain, valid))
    candidates += [_Statement(expr.to_text(condition), condition) for condition in restrictive]
    chosen = _choose_greedily(domain, candidates)
    _remove_redundant(domain, chosen, valid)
    _add_unimplied(domain, chosen, restrictive)

    limits = range_limits(domain.axes)
    for statement in chosen:
        limit = Limit(text=statement.text, condition=expr.to_json(statement.condition))
        origin = conditions[_main_cause(domain, statement, restrictive)]
        if origin is not None:
            limit["where"] = origin.place
        limits.append(limit)
    return limits


def _where_all_hold(domain: Domain, conditions: Iterable[Sym]) -> Mask:
    return np.all([domain.everywhere(), *map(domain.values, conditions)], axis=0)


def _complexity(condition: Sym) -> int:
    return len(list(expr.subexpressions(condition)))


def _choose_greedily(domain: Domain, candidates: Iterable[_Statement]) -> list[_Statement]:
    """Takes each statement that excludes a point which those before it admit."""
    chosen = []
    admitted = domain.everywhere()
    for statement in candidates:
        holds = domain.values(statement.condition)
        if (admitted & ~holds).any():
            chosen.append(statement)
            admitted = admitted & holds
    return chosen


def _remove_redundant(domain: Domain, chosen: list[_Statement], valid: Mask) -> None:
    """Removes each statement without which the others still exclude every invalid point."""
    for statement in list(chosen):
        others = [other.condition for other in chosen if other.condition is not statement.condition]
        admitted = _where_all_hold(domain, others)
        if not (admitted & ~valid).any():
            chosen.remove(statement)


def _add_unimplied(domain: Domain, chosen: list[_Statement], conditions: list[Sym]) -> None:
    """Adds each condition that the statements imply at the points of the domain, but not at all sizes."""
    while True:
        facts = [statement.condition for statement in chosen]
        others = [condition for condition in conditions if condition not in facts]
        sizes = domain.solver.counterexample(algebra.all_of(*others), facts)
        if sizes is None:
            return
        evaluate = Evaluator(sizes)
        broken = next(condition for condition in others if not evaluate(condition))
        chosen.append(_Statement(expr.to_text(broken), broken))


def _main_cause(domain: Domain, statement: _Statement, conditions: Iterable[Sym]) -> Sym:
    """Returns the condition that fails at most of the points which the statement excludes."""
    excluded = ~domain.values(statement.condition)
    return max(conditions, key=lambda condition: (excluded & ~domain.values(condition)).sum())


def _simple_statements(domain: Domain, valid: Mask) -> Iterator[_Statement]:
    for name in domain.names:
        valid_sizes = np.unique(domain.column(name)[valid])
        yield from _statements_on_axis(name, domain.axes.symbol(name), valid_sizes)
    for first, second in itertools.combinations(domain.names, 2):
        are_equal = domain.column(first) == domain.column(second)
        if are_equal[valid].all():
            condition = algebra.eq(domain.axes.symbol(first), domain.axes.symbol(second))
            yield _Statement(f"{first} equals {second}", condition)


def _statements_on_axis(name: str, symbol: Expr, sizes: Rows) -> Iterator[_Statement]:
    """Describes the valid sizes of one axis, which are given sorted and without repeats."""
    lowest = int(sizes[0])
    highest = int(sizes[-1])
    step = int(np.gcd.reduce(np.diff(sizes), initial=0))

    if step > 1 and len(sizes) > 3:  # fewer sizes may share a step by chance
        remainder = lowest % step
        text = f"{name} is a multiple of {step}"
        if remainder:
            text = f"{name} is {remainder} more than a multiple of {step}"
        yield _Statement(text, algebra.eq(algebra.mod(symbol, step), remainder))

    yield from _near_multiples(name, symbol, sizes)
    yield _Statement(f"{name} is at least {lowest}", algebra.ge(symbol, lowest))

    # Where valid sizes are rare, the largest one found says nothing of those beyond it.
    has_no_gaps = len(sizes) == (highest - lowest) // max(step, 1) + 1
    if has_no_gaps:
        yield _Statement(f"{name} is at most {highest}", algebra.le(symbol, highest))


def _near_multiples(name: str, symbol: Expr, sizes: Rows) -> Iterator[_Statement]:
    """Finds statements such as "h is a multiple of 32, or up to 3 less", which come from strides that round."""
    for stride in _COMMON_STRIDES:
        if len(sizes) <= 4 * stride:  # too few to show a pattern
            continue
        for sign, direction in ((-1, "less"), (1, "more")):
            offsets = np.unique((sign * sizes) % stride)
            largest = int(offsets[-1])
            is_run_from_zero = len(offsets) == largest + 1
            if is_run_from_zero and 1 < len(offsets) < stride:
                text = f"{name} is a multiple of {stride}, or up to {largest} {direction}"
                yield _Statement(text, algebra.le(algebra.mod(algebra.mul(sign, symbol), stride), largest))
