"""All the recordings as one tree, and which sizes take which way through it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchferry.capture import counts
from torchferry.capture.recording import Recording
from torchferry.capture.trail import RAISED, Choice, Ending, Frame, Requirement
from torchferry.core import algebra as sym
from torchferry.core.domain import Domain, Mask
from torchferry.core.errors import ConversionError
from torchferry.core.expr import Expr, Sym
from torchferry.core.origin import Origin

FAILURES = 3  # runs that an operator ends, for no reason that we know, before a way counts as closed


@dataclass(eq=False)
class Way:
    """A stretch without branches. With no `end`, nothing has got through it yet."""

    requirements: dict[Expr, Origin | None] = field(default_factory=dict)
    end: Fork | Call | Ending | Closed | None = None
    failures: int = 0
    #: Whether a real input came here, and not only a run whose tests on data were forced.
    reached: bool = False


@dataclass(eq=False)
class Fork:
    choice: Choice
    #: The first recording that came here.
    recording: Recording
    ways: dict[Any, Way] = field(default_factory=dict)
    attempts: int = 0


@dataclass(eq=False)
class Call:
    inside: Way = field(default_factory=Way)
    after: dict[Hashable, Way] = field(default_factory=dict)


@dataclass
class Closed:
    """PyTorch, or the model itself, raises here."""

    origin: Origin | None


def insert(way: Way, frame: Frame, recording: Recording, last: bool = True) -> Way:
    """Adds a recording. Returns the way on which it ended."""
    failed = last and recording.error is not None
    for index, step in enumerate(frame.steps):
        if isinstance(step, Requirement):
            way.requirements.setdefault(step.test, step.origin)
        elif isinstance(step, Choice):
            if not isinstance(way.end, Fork | None | Closed) or (
                isinstance(way.end, Fork) and way.end.choice.subject is not step.subject
            ):
                raise _unsteady(step.origin)
            fork = way.end = way.end if isinstance(way.end, Fork) else Fork(step, recording)
            way = fork.ways.setdefault(step.value, Way())
            way.reached |= not recording.diverted
        else:
            if not isinstance(way.end, Call | None | Closed):
                raise _unsteady(next(part.origin for part in step.flat() if isinstance(part, Choice)))
            call = way.end = way.end if isinstance(way.end, Call) else Call()
            is_last = failed and index == len(frame.steps) - 1 and step.ending.signature == RAISED
            inner = insert(call.inside, step, recording, is_last)
            if is_last:
                return inner
            way = call.after.setdefault(step.ending.signature, Way())
    if not failed and isinstance(way.end, None | Closed):
        way.end = frame.ending
    return way


def _unsteady(where: Origin | None) -> ConversionError:
    hint = "It may keep state outside its modules, or use Python's or NumPy's random numbers. Make it repeatable."
    return ConversionError("The model takes different ways for the same reasons in different runs.", where, hint)


@dataclass
class Decision:
    """A test with valid sizes on both of its sides."""

    test: Expr
    fork: Fork
    masks: tuple[Mask, Mask]
    sides: tuple[Tree, Tree]


Tree = Decision | Ending | None


@dataclass
class Gap:
    """Sizes that go where no recording has been: over a fork's other side, or on past where a run failed."""

    fork: Fork
    mask: Mask
    #: For a test on data, the outcomes that lead there.
    route: dict[Expr, bool]
    condition: Sym


@dataclass
class _Flow:
    """The sizes that get somewhere, as points and as a condition."""

    mask: Mask
    condition: Sym
    #: At the end of a call, the last fork inside it.
    fork: Fork | None = None
    #: The outcomes that tests on data have had for all of it.
    given: counts.Outcomes = ()


class Census:
    """Sends every point of the domain down the tree."""

    def __init__(self, root: Way, domain: Domain) -> None:
        self.domain = domain
        self.gaps: list[Gap] = []
        #: The tree inside each call that has branches, inner and earlier calls first.
        self.calls: list[Tree] = []
        self.closed_on_data: list[Origin | None] = []
        self._demands: list[tuple[Sym, Sym, Origin | None]] = []
        exits: dict[Hashable, _Flow] = {}
        self.tree = self._walk(root, _Flow(domain.everywhere(), True), None, {}, exits)
        self.covered: Mask = np.any([~domain.everywhere(), *(flow.mask for flow in exits.values())], 0)

    def conditions(self) -> dict[Sym, Origin | None]:
        """What sizes must meet for PyTorch to run. One that holds on every way is stated without its way."""
        possible = np.any([self.covered, *(gap.mask for gap in self.gaps)], 0)
        found: dict[Sym, Origin | None] = {}
        for way, test, where in self._demands:
            condition = test if self.domain.values(test)[possible].all() else sym.any_of(sym.negate(way), test)
            if isinstance(condition, Expr) and self.domain.values(condition)[possible].all():
                found.setdefault(condition, where)
        return found

    def _walk(
        self, way: Way, flow: _Flow, fork: Fork | None, route: dict[Expr, bool], exits: dict[Hashable, _Flow]
    ) -> Tree:
        while True:
            for test, where in way.requirements.items():
                if not (holds := self.domain.values(test))[flow.mask].all():
                    self._demands.append((flow.condition, test, where))
                    flow = replace(flow, mask=flow.mask & holds)
            if not flow.mask.any():
                return None
            if isinstance(way.end, Fork):
                fork, sides = way.end, self._sides(way.end, flow, route)
                if len(sides) != 1:
                    trees = [
                        (test, side.mask, self._walk(ahead, side, fork, onward, exits))
                        for test, ahead, side, onward in sides
                    ]
                    return _chain(fork, trees)
                [(_, way, flow, route)] = sides
            elif isinstance(way.end, Call):
                returns: dict[Hashable, _Flow] = {}
                inside = self._walk(way.end.inside, flow, fork, route, returns)
                self.calls.append(inside)
                if len(returns) != 1:
                    after = way.end.after
                    return _grafted(
                        inside,
                        {key: self._walk(after[key], each, each.fork, route, exits) for key, each in returns.items()},
                    )
                [(signature, returned)] = returns.items()
                way, flow, fork = way.end.after[signature], replace(flow, mask=returned.mask), returned.fork
            else:
                return self._finish(way, flow, fork, route, exits)

    def _sides(
        self, fork: Fork, flow: _Flow, route: dict[Expr, bool]
    ) -> list[tuple[Sym, Way, _Flow, dict[Expr, bool]]]:
        subject, sides = fork.choice.subject, []
        tests = {
            value: (subject if value else sym.negate(subject)) if subject.kind is bool else sym.eq(subject, value)
            for value in fork.ways
        }
        if subject.opaque:
            route = route | fork.choice.route
            other = (*flow.given, (subject, not fork.choice.value))
            if subject.kind is not bool or (len(fork.ways) == 1 and counts.are_possible(other)):
                self.gaps.append(Gap(fork, flow.mask, route | {subject: not fork.choice.value}, flow.condition))
            return [
                (tests[value], way, replace(flow, given=(*flow.given, (subject, value))), route | {subject: value})
                for value, way in fork.ways.items()
            ]
        values, rest = self.domain.values(subject), flow.mask
        for value, way in fork.ways.items():
            if (mask := flow.mask & (values == value)).any():
                everyone = mask.sum() == flow.mask.sum()
                sides.append(
                    (
                        tests[value],
                        way,
                        _Flow(
                            mask,
                            flow.condition if everyone else sym.all_of(flow.condition, tests[value]),
                            given=flow.given,
                        ),
                        route,
                    )
                )
                rest = rest & ~mask
        if rest.any():
            self.gaps.append(
                Gap(fork, rest, route | fork.choice.route, sym.all_of(flow.condition, *map(sym.negate, tests.values())))
            )
        return sides

    def _finish(
        self, way: Way, flow: _Flow, fork: Fork | None, route: dict[Expr, bool], exits: dict[Hashable, _Flow]
    ) -> Tree:
        if isinstance(way.end, Ending):
            if (other := exits.get(way.end.signature)) is not None:
                flow = _Flow(flow.mask | other.mask, sym.any_of(flow.condition, other.condition))
            exits[way.end.signature] = _Flow(flow.mask, flow.condition, fork)
            return way.end
        assert fork is not None, "the example itself gets through"
        if not isinstance(way.end, Closed):
            self.gaps.append(Gap(fork, flow.mask, route, flow.condition))
        elif fork.choice.subject.opaque:
            self.closed_on_data.append(fork.choice.origin)
        else:
            *earlier, last = (
                flow.condition.args
                if isinstance(flow.condition, Expr) and flow.condition.op == "and"
                else [flow.condition]
            )
            self._demands.append((sym.all_of(*earlier), sym.negate(last), way.end.origin))
        return None


def _chain(fork: Fork, sides: Sequence[tuple[Sym, Mask, Tree]]) -> Tree:
    alive = [side for side in sides if side[2] is not None]
    if len(alive) < 2:
        return alive[0][2] if alive else None
    (test, mask, tree), others = alive[0], alive[1:]
    return Decision(test, fork, (mask, np.any([side[1] for side in others], 0)), (tree, _chain(fork, others)))


def _grafted(tree: Tree, after: dict[Hashable, Tree]) -> Tree:
    """The ways through a call that do not join at its return, each followed by the rest of its caller."""
    if not isinstance(tree, Decision):
        return tree and after[tree.signature]
    first, second = (_grafted(side, after) for side in tree.sides)
    return (
        first or second
        if first is second or not first or not second
        else Decision(tree.test, tree.fork, tree.masks, (first, second))
    )
