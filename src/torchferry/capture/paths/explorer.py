"""Records again and again, until every valid size takes a way that some recording took."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from torchferry.capture import refusals
from torchferry.capture.ir.values import REFUSED, Value, topological_order
from torchferry.capture.loops.plans import Replan
from torchferry.capture.paths import path_tree, unbacked
from torchferry.capture.paths.equivalence import Follow, Region, covers
from torchferry.capture.paths.path_tree import Coverage, PathSegment, RaisesHere, UnexploredPath
from torchferry.capture.symbolic.guards import CallFrame, Guard, ShapeConstraint
from torchferry.capture.trace_session import Trace, TraceOptions, TraceSession
from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError, InputRejected, MismatchError, describe_exception
from torchferry.core.interface import Sizes
from torchferry.shapes import algebra as sym
from torchferry.shapes.axes import Axes
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Expr, Sym
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.call_log import CallLog
from torchferry.verification import probe_values
from torchferry.verification.probes import Probe

RECORDINGS = 64  # that get through the model
_PATIENCE = 6  # recordings after which we look for one that covers all the others
_VALUES = 8  # of a plain number, for which each gets its own recording
_TURNS = 8  # tests on data at one line, beyond which it is taken for a loop
_REPLANS = 256
# `type(size)` and a compiled call leave no guard behind, so they have to be found beforehand. For the rest,
# this only saves a recording: `min` and `max` would be branches, and the others would pin their argument.
_TELLTALES = frozenset({"type", "min", "max", "int", "float", "np", "numpy", "from_numpy"})
_ATTEMPTS = 8  # runs that fail before they reach a fork


class Explorer:
    def __init__(self, bound_model: BoundModel, axes: Axes, trace_options: TraceOptions, accept_limits: bool) -> None:
        self.bound_model, self.accept_limits = bound_model, accept_limits
        self.session = TraceSession(bound_model, axes, trace_options)
        self.domain = Domain(axes, {name: tensor.shape for name, tensor in bound_model.example.items()})
        self._forget()
        self._random = np.random.default_rng(1)
        # One more or less than a power of two stays odd however often it is halved, so it takes every "pad if odd".
        self._oddest = [
            {
                name: 2 ** round(math.log2(size)) + step if size > 7 else size
                for name, size in self.domain.modest().items()
            }
            for step in (1, -1)
        ]
        for sizes in self._oddest:
            self.domain.visit(sizes, neighbours=False)

    def _forget(self) -> None:
        self.root = PathSegment()
        self.traces: list[Trace] = []
        #: The inputs that were made to cross a guard, with PyTorch's outputs.
        self.probes: list[Probe] = []
        #: Guards that stay as limits because the user accepts them, with the refusal that each would have been.
        self.accepted: dict[Sym, ConversionError] = {}
        self._failed: list[Sizes] = []

    def explore(self) -> Coverage:
        for _ in range(_REPLANS):
            with contextlib.suppress(Replan):
                return self._explore()
            self._forget()
        raise ConversionError(f"The state of the model's loops is still not known after {_REPLANS} recordings.")

    def _explore(self) -> Coverage:
        self._rewrite(self.bound_model.called)
        first = self.session.record(self.bound_model.example, {}, True)
        if first.error is not None:
            self._check_failure(first)
        self._add(first)
        while True:
            coverage = Coverage(self.root, self.domain)
            gaps = [gap for gap in coverage.gaps if self._open(gap).any()]
            if not gaps or (len(self.traces) >= _PATIENCE and self._settle(gaps)):
                return Coverage(self.root, self.domain)
            self._cross(gaps)

    def reach(self) -> None:
        """Tries the samples, and other kinds of values, for the branches on data that were only forced so far."""
        samples = [(f"sample {number}", feed) for number, feed in enumerate(self.bound_model.samples, 1)]
        for label, feed in [*samples, *probe_values.extremes(self.bound_model.example, self._random)]:
            if (probe := self._plain_run(feed, label)) is not None:
                try:
                    trace = self.session.record(feed, {}, True)
                except Replan:  # these values do to a loop what its graph has no place for; verification will tell
                    self.probes.append(probe)
                    continue
                if (
                    trace.error is None
                    and self._add(trace)
                    and not any(feed is each for each in self.bound_model.samples)
                ):
                    self.probes.append(probe)

    def _open(self, gap: UnexploredPath) -> Mask:
        if sym.negate(gap.condition) in self.accepted:
            return ~self.domain.everywhere()
        return gap.mask & ~np.any([~self.domain.everywhere(), *map(self.domain.at, self._failed)], 0)

    def _cross(self, gaps: list[UnexploredPath]) -> None:
        for gap in gaps:
            choice, error, rewriter = gap.fork.choice, self._hopeless(gap), self.session.rewriter
            if (error or self._recurs(gap)) and rewriter.roll(choice.callers, choice.expression.kind is bool):
                raise Replan
            if error is not None:
                for site, reason in rewriter.interceptors.plans.given_up.items():
                    error.message += f" The loop at line {site.line} cannot become a Loop, as {reason}."
                if not self.accept_limits or gap.fork.choice.expression.data_dependent:
                    raise error
                self.accepted[sym.negate(gap.condition)] = error
                return
        gap = next((gap for gap in gaps if not gap.fork.choice.expression.data_dependent), gaps[0])
        mask = self._open(gap) & self.domain.affordable()
        for other, sizes in itertools.product(gaps, self._oddest) if len(self.traces) > 2 else ():
            if not other.fork.choice.expression.data_dependent and (self._open(other) & self.domain.at(sizes)).any():
                gap, mask = other, self.domain.at(sizes)
        gap.fork.attempts += 1
        first = gap.fork.trace
        if gap.fork.choice.expression.data_dependent and (self.domain.at(first.sizes) & mask).any():
            tested = gap.fork.choice.expression
            wanted = gap.route.get(tested, gap.fork.choice.value)
            turning = unbacked.turning(tested, wanted, first.sizes, first.known) if gap.fork.attempts == 1 else {}
            route = {
                test: value for test, value in gap.route.items() if turning.keys().isdisjoint(unbacked.atoms(test))
            }
            self._record([first.feed], route, "", {**first.forced_sizes, **turning}, tested if turning else None)
            return
        # A run that crosses many guards at once saves others, and the most general graph is likely among those.
        crossed = np.sum([np.zeros(len(mask)), *(self._open(other) for other in gaps), *self._news()], 0) * mask
        plausible = mask & (self.domain.elements <= 4 * self.domain.elements[0])
        best = (
            mask if gap.fork.attempts > 2 or not plausible.any() else plausible & (crossed == crossed[plausible].max())
        )
        sizes = self.domain.nearest(best, self.domain.modest())
        assert sizes is not None
        place = gap.fork.choice.origin.place if gap.fork.choice.origin else "a branch"
        feeds = probe_values.resized(self.bound_model.example, self.domain.axes, sizes, self._random)
        self._record(list(feeds), gap.route, f"the other side of {place}")

    def _news(self) -> Iterator[Mask]:
        """For each test on sizes that has only had one outcome so far, where it has the other."""
        seen = collections.defaultdict(set)
        for choice in (step for trace in self.traces for step in _choices(trace)):
            seen[choice.expression].add(choice.value)
        for tested, outcomes in seen.items():
            if not tested.data_dependent and len(outcomes) == 1:
                yield self.domain.values(tested) != next(iter(outcomes))

    def _recurs(self, gap: UnexploredPath) -> bool:
        """Of tests on sizes only a `while` counts, as each layer of a model may well make one at the same line."""
        choice = gap.fork.choice
        if choice.expression.data_dependent:
            return sum(other.origin == choice.origin for other in _choices(gap.fork.trace)) > _TURNS
        is_while = choice.origin is not None and choice.origin.source.startswith("while ")
        return is_while and sum(other.origin == choice.origin for other in _choices(gap.fork.trace)) > _TURNS

    def _hopeless(self, gap: UnexploredPath) -> ConversionError | None:
        tested, where = gap.fork.choice.expression, gap.fork.choice.origin
        if tested.kind is not bool and (
            tested.data_dependent or len(np.unique(self.domain.values(tested)[gap.mask])) > _VALUES
        ):
            return refusals.specialized_value(tested, where)
        if tested.data_dependent and self._recurs(gap):
            return refusals.unexplored_branch(tested, where, "does so again and again, as a loop does")
        if not (self._open(gap) & self.domain.affordable()).any():
            return refusals.unexplored_branch(tested, where, "only inputs too large to try take the other side")
        if gap.fork.attempts >= _ATTEMPTS + len(gap.fork.ways):
            return refusals.unexplored_branch(tested, where, "no input that we tried gets through the other side")
        if len(self.traces) >= RECORDINGS:
            return refusals.unexplored_branch(tested, where, f"there are more than {RECORDINGS} ways through the model")
        return None

    def _plain_run(self, feed: Feed, label: str) -> Probe | None:
        called = CallLog()
        try:
            with self.bound_model.fresh(), called.watched():
                return Probe(label, feed, self.bound_model.evaluate(feed))
        except InputRejected:
            return None
        finally:
            self._rewrite(called)

    def _rewrite(self, called: CallLog) -> None:
        suspects = {code for code in called.python if self.domain.names and not _TELLTALES.isdisjoint(code.co_names)}
        self.session.rewriter.add(x for x in suspects | called.compiled if origin.is_user_code(x.co_filename))

    def _record(
        self,
        feeds: list[Feed],
        forced: Mapping[Expr, bool],
        label: str,
        pretended: Mapping[Expr, int] | None = None,
        turned: Expr | None = None,
    ) -> None:
        """Takes the first of the inputs that a plain run accepts. If there is none, the recording shows why."""
        probe = next(filter(None, (self._plain_run(feed, label) for feed in feeds)), None)
        trace = self.session.record(probe.feed if probe else feeds[0], forced, probe is not None, pretended)
        is_there = any(choice.expression is turned for choice in _choices(trace))
        if turned is not None and trace.error is not None and not (is_there and trace.failed_on_purpose):
            return  # the made-up elements may be to blame, so the next attempt forces the answer instead
        if trace.error is None and probe is None and not trace.was_forced:
            self._failed.append(trace.sizes)
            return
        if trace.error is not None and (trace.was_forced or probe is not None):
            self._check_failure(trace)
        self._add(trace)
        if probe is not None and self.traces[1:] and not trace.was_forced:
            self.probes.append(probe)

    def _check_failure(self, trace: Trace) -> None:
        """A plain run would have got through. That is in order only where a forced side raises on purpose."""
        assert trace.error is not None
        where, cause = origin.of_exception(trace.error), describe_exception(trace.error)
        if not trace.was_forced:
            error = MismatchError(f"The model runs, but not while it is recorded. {cause}", where)
            error.sizes = trace.sizes
            raise error from trace.error
        if not trace.failed_on_purpose:
            choice = [each for each in _choices(trace) if each.expression.data_dependent][-1]
            raise refusals.unexplored_branch(
                choice.expression, choice.origin, f"the other side cannot be recorded ({cause})"
            )

    def _add(self, trace: Trace) -> bool:
        """Whether it took a way that no real input took before."""
        steps = trace.root.flat()
        self.domain.visit(trace.sizes)
        tests = [
            step.test if isinstance(step, ShapeConstraint) else step.expression
            for step in steps
            if not isinstance(step, CallFrame)
        ]
        self.domain.study(tests, trace.sizes)
        way = path_tree.insert(self.root, trace.root, trace)
        if trace.error is None:
            for node in topological_order(trace.outputs, _own_results(trace)):
                if node.op == REFUSED:
                    raise node.attrs["error"]
            outcomes = [(choice.expression, choice.value) for choice in _choices(trace)]
            known = [
                [(c.expression, c.value) for c in _choices(other)] for other in self.traces if not other.was_forced
            ]
            self.traces.append(trace)
            return outcomes not in known
        explained = not all(self.domain.values(test)[self.domain.at(trace.sizes)].all() for test in way.requirements)
        way.failures += not explained
        if (
            way.end is None
            and not explained
            and (trace.failed_in_python or trace.was_forced or way.failures >= path_tree.FAILURES)
        ):
            way.end = RaisesHere(origin.of_exception(trace.error))
        elif not explained:
            self._failed.append(trace.sizes)
        return False

    def _settle(self, gaps: list[UnexploredPath]) -> bool:
        """Branches in a row multiply the ways. If one graph covers all that were tried, it stands for the rest.

        That needs each open fork to have been seen from both of its sides already, on some other way.
        """
        seen = collections.defaultdict(set)
        for trace in self.traces:
            for site, choice in _sites(trace):
                seen[site].add(choice.value)
        both = {site for site, outcomes in seen.items() if len(outcomes) > 1}
        for gap in gaps:
            site = next(site for site, choice in _sites(gap.fork.trace) if choice is gap.fork.choice)
            if (
                site not in both
                or gap.fork.choice.expression.kind is not bool
                or gap.fork.choice.expression.data_dependent
            ):
                return False
        general = max(self.traces, key=lambda trace: len(topological_order(trace.outputs, _own_results(trace))))
        if not all(self._covers(general, other) for other in self.traces if other is not general):
            return False
        follow, waived = _own_results(general), {id(choice) for site, choice in _sites(general) if site in both}
        steps = [step for step in general.root.flat() if not isinstance(step, CallFrame) and id(step) not in waived]
        for frame in (step for step in general.root.flat() if isinstance(step, CallFrame)):
            for join in frame.call_exit.joins:
                join.target = follow(join)
        general.root = CallFrame("", 0, [*steps], general.root.call_exit)
        closed = self._closed_sides(self.root)
        self.root, self.traces = PathSegment(), [general]
        path_tree.insert(self.root, general.root, general)
        for gap in Coverage(self.root, self.domain).gaps:
            tested, value = gap.fork.choice.expression, not gap.fork.choice.value
            if (tested, value) in closed:
                gap.fork.ways[value] = closed[tested, value]
        return not any(self._open(gap).any() for gap in Coverage(self.root, self.domain).gaps)

    def _closed_sides(self, root: PathSegment) -> dict[tuple[Expr, object], PathSegment]:
        closed, pending = dict[tuple[Expr, object], PathSegment](), [root]
        while pending:
            end = pending.pop().end
            if isinstance(end, path_tree.Branch):
                closed |= {
                    (end.choice.expression, value): way
                    for value, way in end.ways.items()
                    if isinstance(way.end, RaisesHere)
                }
                pending += end.ways.values()
            elif isinstance(end, path_tree.ModuleCall):
                pending += [end.inside, *end.after.values()]
        return closed

    def _covers(self, general: Trace, special: Trace) -> bool:
        steps = [step for step in special.root.flat() if not isinstance(step, CallFrame)]
        if any(isinstance(step, Guard) and step.expression.data_dependent for step in steps):
            return False
        holds = [
            self.domain.values(s.test)
            if isinstance(s, ShapeConstraint)
            else self.domain.values(s.expression) == s.value
            for s in steps
        ]
        region = Region(self.domain, np.all([self.domain.everywhere(), *holds], 0))
        return covers(general.outputs, special.outputs, region, (_own_results(general), _own_results(special)))


def _choices(trace: Trace) -> list[Guard]:
    return [step for step in trace.root.flat() if isinstance(step, Guard)]


def _sites(trace: Trace) -> Iterator[tuple[object, Guard]]:
    """Each choice, under a name for its place that does not depend on the way taken so far."""
    counts: collections.Counter[object] = collections.Counter()
    for choice in _choices(trace):
        counts[choice.origin] += 1
        yield (choice.origin, counts[choice.origin]), choice


def _own_results(trace: Trace) -> Follow:
    """Resolves joins to what this one recording computed."""
    frames = [step for step in trace.root.flat() if isinstance(step, CallFrame)]
    targets = {join: result for frame in frames for join, result in zip(frame.call_exit.joins, frame.call_exit.results)}

    def follow(term: Value) -> Value:
        while (target := targets.get(term) or term.target) is not None:
            term = target
        return term

    return follow
