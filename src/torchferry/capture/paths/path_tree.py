"""All the recordings as one tree, and which sizes take which way through it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchferry.capture.paths import unbacked
from torchferry.capture.symbolic.guards import RAISED, CallExit, CallFrame, Guard, ShapeConstraint
from torchferry.capture.trace_session import Trace
from torchferry.core.errors import ConversionError
from torchferry.core.origin import Origin
from torchferry.shapes import algebra as sym
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Expr, Sym

FAILURES = 3  # runs that an operator ends, for no reason that we know, before a way counts as closed


@dataclass(eq=False)
class PathSegment:
    """A stretch without branches. With no `end`, nothing has got through it yet."""

    requirements: dict[Expr, Origin | None] = field(default_factory=dict)
    end: Branch | ModuleCall | CallExit | RaisesHere | None = None
    failures: int = 0
    #: Whether a real input came here, and not only a run whose tests on data were forced.
    reached: bool = False


@dataclass(eq=False)
class Branch:
    choice: Guard
    #: The first recording that came here.
    trace: Trace
    ways: dict[Any, PathSegment] = field(default_factory=dict)
    attempts: int = 0


@dataclass(eq=False)
class ModuleCall:
    inside: PathSegment = field(default_factory=PathSegment)
    after: dict[Hashable, PathSegment] = field(default_factory=dict)


@dataclass
class RaisesHere:
    """PyTorch, or the model itself, raises here."""

    origin: Origin | None


def insert(way: PathSegment, frame: CallFrame, trace: Trace, last: bool = True) -> PathSegment:
    """Adds a recording. Returns the way on which it ended."""
    failed = last and trace.error is not None
    for index, step in enumerate(frame.steps):
        if isinstance(step, ShapeConstraint):
            way.requirements.setdefault(step.test, step.origin)
        elif isinstance(step, Guard):
            if not isinstance(way.end, Branch | None | RaisesHere) or (
                isinstance(way.end, Branch) and way.end.choice.expression is not step.expression
            ):
                raise _unsteady(step.origin)
            fork = way.end = way.end if isinstance(way.end, Branch) else Branch(step, trace)
            way = fork.ways.setdefault(step.value, PathSegment())
            way.reached |= not trace.was_forced
        else:
            if not isinstance(way.end, ModuleCall | None | RaisesHere):
                raise _unsteady(next(part.origin for part in step.flat() if isinstance(part, Guard)))
            call = way.end = way.end if isinstance(way.end, ModuleCall) else ModuleCall()
            is_last = failed and index == len(frame.steps) - 1 and step.call_exit.signature == RAISED
            inner = insert(call.inside, step, trace, is_last)
            if is_last:
                return inner
            way = call.after.setdefault(step.call_exit.signature, PathSegment())
    if not failed and isinstance(way.end, None | RaisesHere):
        way.end = frame.call_exit
    return way


def _unsteady(where: Origin | None) -> ConversionError:
    hint = "It may keep state outside its modules, or use Python's or NumPy's random numbers. Make it repeatable."
    return ConversionError("The model takes different ways for the same reasons in different runs.", where, hint)


@dataclass
class Decision:
    """A test with valid sizes on both of its sides."""

    test: Expr
    fork: Branch
    masks: tuple[Mask, Mask]
    sides: tuple[Tree, Tree]


Tree = Decision | CallExit | None


@dataclass
class UnexploredPath:
    """Sizes that go where no recording has been: over a fork's other side, or on past where a run failed."""

    fork: Branch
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
    fork: Branch | None = None
    #: The outcomes that tests on data have had for all of it.
    given: unbacked.Outcomes = ()


class Coverage:
    """Sends every point of the domain down the tree."""

    def __init__(self, root: PathSegment, domain: Domain) -> None:
        self.domain = domain
        self.gaps: list[UnexploredPath] = []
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
        self, way: PathSegment, flow: _Flow, fork: Branch | None, route: dict[Expr, bool], exits: dict[Hashable, _Flow]
    ) -> Tree:
        while True:
            for test, where in way.requirements.items():
                if not (holds := self.domain.values(test))[flow.mask].all():
                    self._demands.append((flow.condition, test, where))
                    flow = replace(flow, mask=flow.mask & holds)
            if not flow.mask.any():
                return None
            if isinstance(way.end, Branch):
                fork, sides = way.end, self._sides(way.end, flow, route)
                if len(sides) != 1:
                    trees = [
                        (test, side.mask, self._walk(ahead, side, fork, onward, exits))
                        for test, ahead, side, onward in sides
                    ]
                    return _chain(fork, trees)
                [(_, way, flow, route)] = sides
            elif isinstance(way.end, ModuleCall):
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
        self, fork: Branch, flow: _Flow, route: dict[Expr, bool]
    ) -> list[tuple[Sym, PathSegment, _Flow, dict[Expr, bool]]]:
        expression, sides = fork.choice.expression, []
        tests = {
            value: (expression if value else sym.negate(expression))
            if expression.kind is bool
            else sym.eq(expression, value)
            for value in fork.ways
        }
        if expression.data_dependent:
            route = route | fork.choice.route
            other = (*flow.given, (expression, not fork.choice.value))
            if expression.kind is not bool or (len(fork.ways) == 1 and unbacked.are_possible(other)):
                self.gaps.append(
                    UnexploredPath(fork, flow.mask, route | {expression: not fork.choice.value}, flow.condition)
                )
            return [
                (
                    tests[value],
                    way,
                    replace(flow, given=(*flow.given, (expression, value))),
                    route | {expression: value},
                )
                for value, way in fork.ways.items()
            ]
        values, rest = self.domain.values(expression), flow.mask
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
                UnexploredPath(
                    fork, rest, route | fork.choice.route, sym.all_of(flow.condition, *map(sym.negate, tests.values()))
                )
            )
        return sides

    def _finish(
        self, way: PathSegment, flow: _Flow, fork: Branch | None, route: dict[Expr, bool], exits: dict[Hashable, _Flow]
    ) -> Tree:
        if isinstance(way.end, CallExit):
            if (other := exits.get(way.end.signature)) is not None:
                flow = _Flow(flow.mask | other.mask, sym.any_of(flow.condition, other.condition))
            exits[way.end.signature] = _Flow(flow.mask, flow.condition, fork)
            return way.end
        assert fork is not None, "the example itself gets through"
        if not isinstance(way.end, RaisesHere):
            self.gaps.append(UnexploredPath(fork, flow.mask, route, flow.condition))
        elif fork.choice.expression.data_dependent:
            self.closed_on_data.append(fork.choice.origin)
        else:
            *earlier, last = (
                flow.condition.args
                if isinstance(flow.condition, Expr) and flow.condition.op == "and"
                else [flow.condition]
            )
            self._demands.append((sym.all_of(*earlier), sym.negate(last), way.end.origin))
        return None


def _chain(fork: Branch, sides: Sequence[tuple[Sym, Mask, Tree]]) -> Tree:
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
