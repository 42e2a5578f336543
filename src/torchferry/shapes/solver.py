"""Decides whether any valid sizes meet a condition. This is how "no sample does" becomes "no size does".

A sample of sizes can find a counterexample, but never show that there is none: no random point has `h == 45 and
w == 77`. So whatever capture concludes from the sample, it then asks here:

    solver.find(eq(h * w, 720 * 1280), facts=[h >= 9, w >= 9])      # {"h": 960, "w": 960}, to be traced next
    solver.find(ne((h + -h % 7) % 7, 0), facts=[])                  # Verdict.IMPOSSIBLE, which is a proof

The *facts* are what the sizes are known to meet, and may be hundreds. Few of them matter to one question, and
products among the others would make it hard. So the solver starts without any, and takes in a fact only once a
candidate breaks it.

This module keeps these things true:

- Sizes that are returned were checked by plain evaluation against the condition and every fact.
- IMPOSSIBLE is a proof for all valid sizes: within the user's ranges, below 2**31 on each axis, and with fewer than
  2**36 elements in the inputs.
- The work is bounded by a count of Z3's steps and not by the clock, so the same question always has the same answer.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchferry.core.interface import Sizes
from torchferry.shapes import algebra, expr
from torchferry.shapes.axes import LARGEST_SIZE, Axes
from torchferry.shapes.expr import Evaluator, Expr, Sym

#: No input with this many elements fits in memory.
MAX_ELEMENTS = 2**36
#: Z3's steps for one check. That is about a third of a second; most guards take a hundredth of it.
_RESOURCE_LIMIT = 1_000_000
#: Candidates that plain evaluation may reject before the solver gives up. They come from floats, which Z3 only bounds.
_MAX_FALSE_CANDIDATES = 12
#: Where a solution is too large to run, a smaller one is sought within each of these in turn.
_BOUNDS_ON_EACH_AXIS = (256, 2048, LARGEST_SIZE)
#: If Z3 gives up, and the ranges of the axes hold at most this many points, each of them is tried.
_MAX_ENUMERATED_POINTS = 2**22
#: Otherwise a solution is still looked for among this many sizes of each axis.
_SCANNED_SIZES = 2048


class Verdict(enum.Enum):
    """The solver's answer where it has found no sizes: a proof that there are none, or that it gave up."""

    IMPOSSIBLE = enum.auto()
    UNDECIDED = enum.auto()


def refutes(conditions: Sequence[Sym]) -> bool:
    """Whether the conditions are proved never to hold together. Unlike a `Solver`'s, they may have unbacked sizes."""
    import z3

    from torchferry.shapes.smt import Encoder

    context = z3.Context()
    encoder = Encoder(context, LARGEST_SIZE)
    formulas = [encoder.encode(condition) for condition in conditions]
    solver = z3.SimpleSolver(ctx=context)
    solver.set("rlimit", _RESOURCE_LIMIT)
    solver.add(*formulas, *encoder.side_conditions)
    return bool(solver.check() == z3.unsat)


class Solver:
    """Answers questions about the sizes of one model's inputs. The domain owns it."""

    def __init__(self, axes: Axes, shapes: Mapping[str, Sequence[int]], affordable_elements: int) -> None:
        """`shapes` holds the shape of each input in the example. Sizes within `affordable_elements` are preferred."""
        self._axes = axes
        self._shapes = shapes
        self.affordable_elements = affordable_elements
        self._context: Any = None
        #: For each condition, the sets of facts under which it was proved impossible.
        self._proofs: dict[Expr, list[frozenset[Sym]]] = {}
        self._scanned: set[tuple[Sym, frozenset[Sym]]] = set()
        self._undecided: set[tuple[Expr, frozenset[Sym]]] = set()
        #: The sets of conditions on which Z3 ran out of steps. A question with other facts often leads to the same.
        self._too_hard: set[frozenset[Sym]] = set()

    def proves(self, claim: Sym, facts: Sequence[Sym]) -> bool:
        """Whether the claim holds at all valid sizes that meet the facts. False if the solver cannot tell."""
        return self._decide(algebra.negate(claim), facts) is Verdict.IMPOSSIBLE

    def find(self, condition: Sym, facts: Sequence[Sym]) -> Sizes | Verdict:
        """Returns valid sizes that meet the condition and the facts, small enough to run if there are such."""
        answer = self._decide(condition, facts)
        if answer is Verdict.UNDECIDED:
            return self._scan_planes(condition, facts) or answer
        if isinstance(answer, Verdict) or self.is_affordable(answer):
            return answer
        is_affordable = algebra.le(self._elements(), self.affordable_elements)
        # The number of elements is a product, on which Z3 may give up. A bound on each axis is easier for it.
        for bound in _BOUNDS_ON_EACH_AXIS:
            in_bounds = [
                algebra.le(self._axes.symbol(name), max(bound, size)) for name, size in self._axes.example.items()
            ]
            smaller = self._decide(condition, [*in_bounds, is_affordable, *facts])
            if not isinstance(smaller, Verdict):
                return smaller
        return self._scan_planes(condition, [is_affordable, *facts]) or answer

    def counterexample(self, claim: Sym, facts: Sequence[Sym]) -> Sizes | None:
        """Returns valid sizes, however large, that meet the facts and break the claim. None proves nothing."""
        answer = self._decide(algebra.negate(claim), facts)
        return None if isinstance(answer, Verdict) else answer

    def is_affordable(self, sizes: Sizes) -> bool:
        return bool(Evaluator(sizes)(self._elements()) <= self.affordable_elements)

    def _decide(self, condition: Sym, facts: Sequence[Sym]) -> Sizes | Verdict:
        known = frozenset(facts)
        if condition is False or False in known or algebra.negate(condition) in known:
            return Verdict.IMPOSSIBLE
        if any(used <= known for used in self._proofs.get(condition, ())):
            return Verdict.IMPOSSIBLE
        if (condition, known) in self._undecided:
            return Verdict.UNDECIDED
        fits_in_memory = algebra.lt(self._elements(), MAX_ELEMENTS)
        used = [condition]
        answer = self._search(used, [*facts, fits_in_memory])
        if answer is Verdict.UNDECIDED:
            used = [condition, *facts]
            answer = self._enumerate(used)
        if answer is Verdict.IMPOSSIBLE:
            self._proofs.setdefault(condition, []).append(known.intersection(used))
        if answer is Verdict.UNDECIDED:
            self._undecided.add((condition, known))
        return answer

    def _search(self, used: list[Sym], facts: Sequence[Sym]) -> Sizes | Verdict:
        """Asks Z3 for sizes that meet all of `used`, and appends to that each fact that a candidate breaks."""
        import z3

        from torchferry.shapes.smt import Encoder

        if self._context is None:
            self._context = z3.Context()
        encoder = Encoder(self._context, LARGEST_SIZE)
        exclusions: list[Any] = []
        while len(exclusions) <= _MAX_FALSE_CANDIDATES and frozenset(used) not in self._too_hard:
            formulas = [encoder.encode(condition) for condition in used]
            solver = z3.SimpleSolver(ctx=self._context)
            solver.set("rlimit", _RESOURCE_LIMIT)
            solver.add(*formulas, *encoder.side_conditions, *exclusions)
            status = solver.check()
            if status == z3.unknown and not exclusions:
                self._too_hard.add(frozenset(used))
            if status == z3.unsat:
                return Verdict.IMPOSSIBLE
            if status != z3.sat:
                return Verdict.UNDECIDED
            model = solver.model()
            chosen = {name: model.eval(size, model_completion=True).as_long() for name, size in encoder.axes.items()}
            candidate = self._axes.example | chosen
            broken = self._first_broken([*facts, *used], candidate)
            if broken is None:
                return candidate
            if broken in used:
                exclusions.append(z3.Or([encoder.axes[name] != chosen[name] for name in expr.axis_names(broken)]))
            else:
                used.append(broken)
        return Verdict.UNDECIDED

    def _first_broken(self, conditions: Sequence[Sym], sizes: Sizes) -> Sym | None:
        # Beyond this many elements, evaluating in int64 could overflow.
        elements = sum(math.prod(self._axes.shape(name, shape, sizes)) for name, shape in self._shapes.items())
        if elements >= MAX_ELEMENTS:
            return algebra.lt(self._elements(), MAX_ELEMENTS)
        evaluate = Evaluator(sizes)
        return next((condition for condition in conditions if not evaluate(condition)), None)

    def _enumerate(self, conditions: Sequence[Sym]) -> Sizes | Verdict:
        """Tries every point, if the user's ranges are narrow enough."""
        names = sorted(expr.axis_names(*conditions))
        ranges = [self._axes.bounds(name) for name in names]
        if math.prod(highest - lowest + 1 for lowest, highest in ranges) > _MAX_ENUMERATED_POINTS:
            return Verdict.UNDECIDED
        sizes = {name: np.arange(lowest, int(highest) + 1) for name, (lowest, highest) in zip(names, ranges)}
        return self._smallest_in_grid(conditions, sizes) or Verdict.IMPOSSIBLE

    def _scan_planes(self, condition: Sym, facts: Sequence[Sym]) -> Sizes | None:
        """Looks for a solution by trying all moderate sizes of two axes at a time. Finding none shows nothing.

        Z3 is poor at factoring, as in `h * w == 36503`, which this finds at once.
        """
        names = sorted(expr.axis_names(condition))
        if (condition, frozenset(facts)) in self._scanned:
            return None
        for scanned in itertools.combinations(names, min(2, len(names))):
            sizes = {}
            for name, example in self._axes.example.items():
                lowest, highest = self._axes.bounds(name)
                if name in scanned:
                    sizes[name] = np.arange(lowest, int(min(highest, lowest + _SCANNED_SIZES - 1)) + 1)
                elif name in names:
                    sizes[name] = np.unique([lowest, example])
                else:
                    sizes[name] = np.array([example])
            found = self._smallest_in_grid([condition, *facts], sizes)
            if found is not None:
                return found
        self._scanned.add((condition, frozenset(facts)))
        return None

    def _smallest_in_grid(self, conditions: Sequence[Sym], sizes: Mapping[str, np.ndarray]) -> Sizes | None:
        """Of all the combinations of these sizes that meet the conditions, returns one with the least sum."""
        grids = np.meshgrid(*sizes.values(), indexing="ij", sparse=True)
        shape = [len(column) for column in sizes.values()]
        first, *others = conditions
        # On a sparse grid, a subexpression of one axis is evaluated only once for each size of that axis.
        holds = np.broadcast_to(Evaluator(dict(zip(sizes, grids)))(first), shape)
        columns = {name: column[indices] for (name, column), indices in zip(sizes.items(), np.nonzero(holds))}
        for condition in others:
            holds = np.asarray(Evaluator(columns)(condition), bool)
            if not holds.all():
                columns = {name: column[np.broadcast_to(holds, column.shape)] for name, column in columns.items()}
        totals = np.sum(list(columns.values()), axis=0)
        if not totals.size:
            return None
        best = totals.argmin()
        return self._axes.example | {name: int(column[best]) for name, column in columns.items()}

    def _elements(self) -> Sym:
        """The number of elements in all the inputs."""
        symbols = {name: self._axes.symbol(name) for name in self._axes.example}
        counts = [algebra.product(self._axes.shape(name, shape, symbols)) for name, shape in self._shapes.items()]
        return algebra.total(*counts)
