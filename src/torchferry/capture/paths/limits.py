"""Checks each limit on the sizes against PyTorch itself.

A limit comes from the shape constraints of a trace, and says that PyTorch raises outside it. But a constraint can also
be our own: where the tracer loses a symbolic size, as inside compiled code, the trace holds for `batch == 2` only. To
report "the model takes batch=2 only" would then be false. So for each limit, the model is run once just outside it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from torchferry.core.interface import Limit, Sizes
from torchferry.core.origin import Origin
from torchferry.shapes import expr, valid_for
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Evaluator, Expr, Sym


def find_false_constraint(
    domain: Domain, conditions: Mapping[Sym, Origin | None], runs_at: Callable[[Sizes], bool], tries_ones: bool
) -> tuple[Expr, Sizes] | None:
    """Returns one of the conditions, with sizes that break it and at which the model runs all the same.

    With `tries_ones`, it also looks where each axis is 1. Autograd assumes that no symbolic size broadcasts.
    """
    regions = [domain.affordable()]
    if tries_ones:
        regions += [domain.affordable() & (domain.column(name) == 1) for name in domain.names]
    limits = valid_for.summarize(domain, conditions)
    within = [_points_within(domain, limit) for limit in limits]
    for region, index in itertools.product(regions, range(len(limits))):
        within_others = np.all([domain.everywhere(), *within[:index], *within[index + 1 :]], axis=0)
        sizes = domain.nearest(within_others & ~within[index] & region, domain.cheap_sizes())
        if sizes is None or not runs_at(sizes):
            continue
        evaluate = Evaluator(sizes)
        for condition in conditions:
            if not evaluate(condition):
                return condition, sizes
    return None


def _points_within(domain: Domain, limit: Limit) -> Mask:
    columns = {name: domain.column(name) for name in domain.names}
    return np.broadcast_to(expr.evaluate_json(limit["condition"], columns), len(domain))
