"""Chooses which unexplored path to trace next, and at which sizes.

Any point of the path would do, but each trace costs a run of the model. Take a U-Net that pads at each of five levels
if the size there is odd. A height of 65 takes all five padded sides in one trace, where a poor choice would need five
traces. So these heuristics prefer small inputs that give many guards a new outcome at once.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from torchferry.capture.paths.coverage import Coverage, UnexploredPath
from torchferry.capture.trace import Trace
from torchferry.core.interface import Sizes
from torchferry.shapes import algebra as sym
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Sym

_SMALLEST_SPATIAL_SIZE = 8  # a smaller axis, such as a batch, is unlikely to be halved again and again
_TRACES_BEFORE_ODD_SIZES = 3  # most models are covered by then, with sizes closer to the example's
_AMBITIOUS_ATTEMPTS = 2  # attempts at a branch that also aim at other guards; later ones take the nearest point
_MAX_GROWTH = 4  # how many times the example's elements an input may have in order to reach other guards as well
_MANY_OUTCOMES = 16  # an input that gives more guards than this a new outcome may be larger still


def odd_sizes(domain: Domain) -> list[Sizes]:
    """Two cheap points whose sizes are one more, and one less, than a power of two.

    Such a size stays odd however often it is halved (rounding up, or down), so it takes every "pad if odd".
    """
    points = []
    for offset in (1, -1):
        sizes = domain.cheap_sizes()
        for name, size in sizes.items():
            if size >= _SMALLEST_SPATIAL_SIZE:
                sizes[name] = 2 ** round(math.log2(size)) + offset
        points.append(sizes)
    return points


def choose_path(
    domain: Domain, open_paths: Mapping[UnexploredPath, Mask], odd_points: Sequence[Sizes], trace_count: int
) -> tuple[UnexploredPath, Mask]:
    """The path to trace next, and the points from which to pick its sizes. Branches on sizes go before those on data.

    `open_paths` gives the untried points of each path.
    """
    on_sizes = [path for path in open_paths if not path.branch.guard.expression.data_dependent]
    if trace_count >= _TRACES_BEFORE_ODD_SIZES:
        for path in reversed(on_sizes):
            for sizes in reversed(odd_points):
                point = domain.at(sizes)
                if (open_paths[path] & point).any():
                    return path, point
    path = next(iter(on_sizes or open_paths))
    return path, open_paths[path] & domain.affordable()


def choose_sizes(
    domain: Domain, candidates: Mask, open_paths: Mapping[UnexploredPath, Mask], traces: Sequence[Trace], attempt: int
) -> Sizes:
    """The candidate to trace. `attempt` counts the traces aimed at its branch, this one included.

    A trace that gives many guards a new outcome saves other traces, and the most general graph is likely among those.
    """
    new_outcomes = np.zeros(len(domain))
    for mask in (*open_paths.values(), *_unseen_outcomes(domain, traces)):
        new_outcomes += mask
    example_elements = domain.elements[0]
    small_enough = candidates & (domain.elements <= _MAX_GROWTH * example_elements)
    # If each of n layers has a threshold of its own, one long input passes them all, and costs less than n short ones.
    cost_apart = new_outcomes * domain.elements[candidates].min()
    small_enough |= candidates & (new_outcomes > _MANY_OUTCOMES) & (domain.elements <= cost_apart)
    if attempt <= _AMBITIOUS_ATTEMPTS and small_enough.any():
        candidates = small_enough & (new_outcomes == new_outcomes[small_enough].max())
    sizes = domain.nearest(candidates, domain.cheap_sizes())
    assert sizes is not None
    return sizes


def _unseen_outcomes(domain: Domain, traces: Sequence[Trace]) -> Iterator[Mask]:
    """For each guard on sizes that has had only one outcome so far, the points at which it has another."""
    seen = collections.defaultdict(set)
    for trace in traces:
        for guard in trace.guards():
            seen[guard.expression].add(guard.value)
    for expression, outcomes in seen.items():
        if not expression.data_dependent and len(outcomes) == 1:
            [outcome] = outcomes
            yield domain.values(expression) != outcome


def open_paths(
    coverage: Coverage, failed_sizes: Iterable[Sizes], accepted_limits: Collection[Sym]
) -> dict[UnexploredPath, Mask]:
    """The unexplored paths that are still worth a trace, each with its points that have not been tried."""
    domain = coverage.domain
    failed = ~domain.everywhere()
    for sizes in failed_sizes:
        failed |= domain.at(sizes)
    found = {}
    for path in coverage.unexplored:
        untried = path.mask & ~failed
        if sym.negate(path.condition) not in accepted_limits and untried.any():
            found[path] = untried
    return found


def typical_sizes(domain: Domain, paths: Mapping[UnexploredPath, Mask]) -> list[Sizes]:
    """For each path, its affordable sizes that are nearest to the example's, and its smallest."""
    goals = (domain.axes.example, dict.fromkeys(domain.names, 1))
    found = [domain.nearest(mask & domain.affordable(), goal) for mask in paths.values() for goal in goals]
    return [sizes for sizes in found if sizes is not None]
