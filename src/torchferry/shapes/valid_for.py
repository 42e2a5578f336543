"""Turns the many conditions under which a model runs into the few that a person would write."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from torchferry.core.interface import Limit
from torchferry.core.origin import Origin
from torchferry.shapes import algebra, expr
from torchferry.shapes.axes import range_limits
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Sym


def summarise(domain: Domain, conditions: Mapping[Sym, Origin | None]) -> list[Limit]:
    """Limits that admit exactly the points at which all the conditions hold."""
    holds = {condition: domain.values(condition) for condition in conditions}
    valid = np.all([domain.everywhere(), *holds.values()], 0)
    raw = sorted((c for c in conditions if not holds[c].all()), key=lambda c: sum(1 for _ in expr.subexpressions(c)))
    candidates = [*_plain_facts(domain, valid), *((expr.to_text(condition), condition) for condition in raw)]

    chosen, admitted = [], domain.everywhere()
    for text, condition in candidates:
        if (admitted & ~domain.values(condition)).any():
            chosen.append((text, condition))
            admitted = admitted & domain.values(condition)
    for entry in list(chosen):
        others = np.all([domain.everywhere(), *(domain.values(c) for _, c in chosen if c is not entry[1])], 0)
        if not (others & ~valid).any():
            chosen.remove(entry)

    limits = range_limits(domain.axes)
    for text, condition in chosen:
        limits.append(Limit(text=text, condition=expr.to_json(condition)))
        broken = ~domain.values(condition)
        cause = max(raw, key=lambda c: (broken & ~holds[c]).sum())
        if origin := conditions[cause]:
            limits[-1]["where"] = origin.place
    return limits


def _plain_facts(domain: Domain, valid: Mask) -> Iterator[tuple[str, Sym]]:
    """Simple statements that are true at every valid point."""
    for name in domain.names:
        symbol, sizes = domain.axes.symbol(name), np.unique(domain.column(name)[valid])
        lowest, highest, step = int(sizes[0]), int(sizes[-1]), int(np.gcd.reduce(np.diff(sizes), initial=0))
        if step > 1 and len(sizes) > 3:
            rest = lowest % step
            text = f"{name} is {rest} more than a multiple of {step}" if rest else f"{name} is a multiple of {step}"
            yield text, algebra.eq(algebra.mod(symbol, step), rest)
        for period, sign in itertools.product((128, 64, 32, 16, 8, 4), (-1, 1)):
            rests = np.unique(sign * sizes % period)
            if 1 < len(rests) == rests[-1] + 1 < period and len(sizes) > 4 * period:
                text = f"{name} is a multiple of {period}, or up to {rests[-1]} {'less' if sign < 0 else 'more'}"
                yield text, algebra.le(algebra.mod(algebra.mul(sign, symbol), period), int(rests[-1]))
        yield f"{name} is at least {lowest}", algebra.ge(symbol, lowest)
        # Where valid sizes are rare, the largest one found says nothing of those beyond it.
        if len(sizes) == (highest - lowest) // max(step, 1) + 1:
            yield f"{name} is at most {highest}", algebra.le(symbol, highest)
    for first, second in itertools.combinations(domain.names, 2):
        if (domain.column(first) == domain.column(second))[valid].all():
            yield f"{first} equals {second}", algebra.eq(domain.axes.symbol(first), domain.axes.symbol(second))
