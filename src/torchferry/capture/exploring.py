"""Records again and again, until every valid size takes a way that some recording took."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from torchferry.capture import counts, refusals, ways
from torchferry.capture.likeness import Follow, Region, covers
from torchferry.capture.loops.plans import Replan
from torchferry.capture.recording import Manner, Recording, Studio
from torchferry.capture.terms import REFUSED, Term, ordered
from torchferry.capture.trail import Choice, Frame, Requirement
from torchferry.capture.ways import Census, Closed, Gap, Way
from torchferry.core import algebra as sym
from torchferry.core import origin
from torchferry.core.contract import Axes
from torchferry.core.domain import Domain, Mask
from torchferry.core.errors import ConversionError, MismatchError, describe
from torchferry.core.expr import Expr, Sym
from torchferry.core.interface import Sizes
from torchferry.core.reference import Feed, Rejected
from torchferry.sources.calls import Calls
from torchferry.sources.subject import Subject
from torchferry.verification import values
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
    def __init__(self, subject: Subject, axes: Axes, manner: Manner, accept_limits: bool) -> None:
        self.subject, self.accept_limits = subject, accept_limits
        self.studio = Studio(subject, axes, manner)
        self.domain = Domain(axes, {name: tensor.shape for name, tensor in subject.example.items()})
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
        self.root = Way()
        self.recordings: list[Recording] = []
        #: The inputs that were made to cross a guard, with PyTorch's outputs.
        self.probes: list[Probe] = []
        #: Guards that stay as limits because the user accepts them, with the refusal that each would have been.
        self.accepted: dict[Sym, ConversionError] = {}
        self._failed: list[Sizes] = []

    def explore(self) -> Census:
        for _ in range(_REPLANS):
            with contextlib.suppress(Replan):
                return self._explore()
            self._forget()
        raise ConversionError(f"The state of the model's loops is still not known after {_REPLANS} recordings.")

    def _explore(self) -> Census:
        self._rewrite(self.subject.called)
        first = self.studio.record(self.subject.example, {}, True)
        if first.error is not None:
            self._check_failure(first)
        self._add(first)
        while True:
            census = Census(self.root, self.domain)
            gaps = [gap for gap in census.gaps if self._open(gap).any()]
            if not gaps or (len(self.recordings) >= _PATIENCE and self._settle(gaps)):
                return Census(self.root, self.domain)
            self._cross(gaps)

    def reach(self) -> None:
        """Tries the samples, and other kinds of values, for the branches on data that were only forced so far."""
        samples = [(f"sample {number}", feed) for number, feed in enumerate(self.subject.samples, 1)]
        for label, feed in [*samples, *values.extremes(self.subject.example, self._random)]:
            if (probe := self._plain_run(feed, label)) is not None:
                try:
                    recording = self.studio.record(feed, {}, True)
                except Replan:  # these values do to a loop what its graph has no place for; verification will tell
                    self.probes.append(probe)
                    continue
                if (
                    recording.error is None
                    and self._add(recording)
                    and not any(feed is each for each in self.subject.samples)
                ):
                    self.probes.append(probe)

    def _open(self, gap: Gap) -> Mask:
        if sym.negate(gap.condition) in self.accepted:
            return ~self.domain.everywhere()
        return gap.mask & ~np.any([~self.domain.everywhere(), *map(self.domain.at, self._failed)], 0)

    def _cross(self, gaps: list[Gap]) -> None:
        for gap in gaps:
            choice, error, rewriter = gap.fork.choice, self._hopeless(gap), self.studio.rewriter
            if (error or self._recurs(gap)) and rewriter.roll(choice.callers, choice.subject.kind is bool):
                raise Replan
            if error is not None:
                for site, reason in rewriter.hooks.plans.given_up.items():
                    error.message += f" The loop at line {site.line} cannot become a Loop, as {reason}."
                if not self.accept_limits or gap.fork.choice.subject.opaque:
                    raise error
                self.accepted[sym.negate(gap.condition)] = error
                return
        gap = next((gap for gap in gaps if not gap.fork.choice.subject.opaque), gaps[0])
        mask = self._open(gap) & self.domain.affordable()
        for other, sizes in itertools.product(gaps, self._oddest) if len(self.recordings) > 2 else ():
            if not other.fork.choice.subject.opaque and (self._open(other) & self.domain.at(sizes)).any():
                gap, mask = other, self.domain.at(sizes)
        gap.fork.attempts += 1
        first = gap.fork.recording
        if gap.fork.choice.subject.opaque and (self.domain.at(first.sizes) & mask).any():
            subject = gap.fork.choice.subject
            wanted = gap.route.get(subject, gap.fork.choice.value)
            turning = counts.turning(subject, wanted, first.sizes, first.known) if gap.fork.attempts == 1 else {}
            route = {test: value for test, value in gap.route.items() if turning.keys().isdisjoint(counts.atoms(test))}
            self._record([first.feed], route, "", {**first.counts, **turning}, subject if turning else None)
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
        feeds = values.resized(self.subject.example, self.domain.axes, sizes, self._random)
        self._record(list(feeds), gap.route, f"the other side of {place}")

    def _news(self) -> Iterator[Mask]:
        """For each test on sizes that has only had one outcome so far, where it has the other."""
        seen = collections.defaultdict(set)
        for choice in (step for recording in self.recordings for step in _choices(recording)):
            seen[choice.subject].add(choice.value)
        for subject, outcomes in seen.items():
            if not subject.opaque and len(outcomes) == 1:
                yield self.domain.values(subject) != next(iter(outcomes))

    def _recurs(self, gap: Gap) -> bool:
        """Of tests on sizes only a `while` counts, as each layer of a model may well make one at the same line."""
        choice = gap.fork.choice
        if choice.subject.opaque:
            return sum(other.origin == choice.origin for other in _choices(gap.fork.recording)) > _TURNS
        is_while = choice.origin is not None and choice.origin.source.startswith("while ")
        return is_while and sum(other.origin == choice.origin for other in _choices(gap.fork.recording)) > _TURNS

    def _hopeless(self, gap: Gap) -> ConversionError | None:
        subject, where = gap.fork.choice.subject, gap.fork.choice.origin
        if subject.kind is not bool and (
            subject.opaque or len(np.unique(self.domain.values(subject)[gap.mask])) > _VALUES
        ):
            return refusals.plain_number(subject, where)
        if subject.opaque and self._recurs(gap):
            return refusals.unexplored(subject, where, "does so again and again, as a loop does")
        if not (self._open(gap) & self.domain.affordable()).any():
            return refusals.unexplored(subject, where, "only inputs too large to try take the other side")
        if gap.fork.attempts >= _ATTEMPTS + len(gap.fork.ways):
            return refusals.unexplored(subject, where, "no input that we tried gets through the other side")
        if len(self.recordings) >= RECORDINGS:
            return refusals.unexplored(subject, where, f"there are more than {RECORDINGS} ways through the model")
        return None

    def _plain_run(self, feed: Feed, label: str) -> Probe | None:
        called = Calls()
        try:
            with self.subject.fresh(), called.watched():
                return Probe(label, feed, self.subject.evaluate(feed))
        except Rejected:
            return None
        finally:
            self._rewrite(called)

    def _rewrite(self, called: Calls) -> None:
        suspects = {code for code in called.python if self.domain.names and not _TELLTALES.isdisjoint(code.co_names)}
        self.studio.rewriter.add(x for x in suspects | called.compiled if origin.is_users(x.co_filename))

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
        recording = self.studio.record(probe.feed if probe else feeds[0], forced, probe is not None, pretended)
        is_there = any(choice.subject is turned for choice in _choices(recording))
        if turned is not None and recording.error is not None and not (is_there and recording.failed_on_purpose):
            return  # the made-up elements may be to blame, so the next attempt forces the answer instead
        if recording.error is None and probe is None and not recording.diverted:
            self._failed.append(recording.sizes)
            return
        if recording.error is not None and (recording.diverted or probe is not None):
            self._check_failure(recording)
        self._add(recording)
        if probe is not None and self.recordings[1:] and not recording.diverted:
            self.probes.append(probe)

    def _check_failure(self, recording: Recording) -> None:
        """A plain run would have got through. That is in order only where a forced side raises on purpose."""
        assert recording.error is not None
        where, cause = origin.raising(recording.error), describe(recording.error)
        if not recording.diverted:
            error = MismatchError(f"The model runs, but not while it is recorded. {cause}", where)
            error.sizes = recording.sizes
            raise error from recording.error
        if not recording.failed_on_purpose:
            choice = [each for each in _choices(recording) if each.subject.opaque][-1]
            raise refusals.unexplored(choice.subject, choice.origin, f"the other side cannot be recorded ({cause})")

    def _add(self, recording: Recording) -> bool:
        """Whether it took a way that no real input took before."""
        steps = recording.root.flat()
        self.domain.visit(recording.sizes)
        tests = [
            step.test if isinstance(step, Requirement) else step.subject
            for step in steps
            if not isinstance(step, Frame)
        ]
        self.domain.study(tests, recording.sizes)
        way = ways.insert(self.root, recording.root, recording)
        if recording.error is None:
            for node in ordered(recording.outputs, _own_results(recording)):
                if node.op == REFUSED:
                    raise node.attrs["error"]
            outcomes = [(choice.subject, choice.value) for choice in _choices(recording)]
            known = [[(c.subject, c.value) for c in _choices(other)] for other in self.recordings if not other.diverted]
            self.recordings.append(recording)
            return outcomes not in known
        explained = not all(
            self.domain.values(test)[self.domain.at(recording.sizes)].all() for test in way.requirements
        )
        way.failures += not explained
        if (
            way.end is None
            and not explained
            and (recording.failed_in_python or recording.diverted or way.failures >= ways.FAILURES)
        ):
            way.end = Closed(origin.raising(recording.error))
        elif not explained:
            self._failed.append(recording.sizes)
        return False

    def _settle(self, gaps: list[Gap]) -> bool:
        """Branches in a row multiply the ways. If one graph covers all that were tried, it stands for the rest.

        That needs each open fork to have been seen from both of its sides already, on some other way.
        """
        seen = collections.defaultdict(set)
        for recording in self.recordings:
            for site, choice in _sites(recording):
                seen[site].add(choice.value)
        both = {site for site, outcomes in seen.items() if len(outcomes) > 1}
        for gap in gaps:
            site = next(site for site, choice in _sites(gap.fork.recording) if choice is gap.fork.choice)
            if site not in both or gap.fork.choice.subject.kind is not bool or gap.fork.choice.subject.opaque:
                return False
        general = max(self.recordings, key=lambda recording: len(ordered(recording.outputs, _own_results(recording))))
        if not all(self._covers(general, other) for other in self.recordings if other is not general):
            return False
        follow, waived = _own_results(general), {id(choice) for site, choice in _sites(general) if site in both}
        steps = [step for step in general.root.flat() if not isinstance(step, Frame) and id(step) not in waived]
        for frame in (step for step in general.root.flat() if isinstance(step, Frame)):
            for join in frame.ending.joins:
                join.target = follow(join)
        general.root = Frame("", 0, [*steps], general.root.ending)
        closed = self._closed_sides(self.root)
        self.root, self.recordings = Way(), [general]
        ways.insert(self.root, general.root, general)
        for gap in Census(self.root, self.domain).gaps:
            subject, value = gap.fork.choice.subject, not gap.fork.choice.value
            if (subject, value) in closed:
                gap.fork.ways[value] = closed[subject, value]
        return not any(self._open(gap).any() for gap in Census(self.root, self.domain).gaps)

    def _closed_sides(self, root: Way) -> dict[tuple[Expr, object], Way]:
        closed, pending = dict[tuple[Expr, object], Way](), [root]
        while pending:
            end = pending.pop().end
            if isinstance(end, ways.Fork):
                closed |= {
                    (end.choice.subject, value): way for value, way in end.ways.items() if isinstance(way.end, Closed)
                }
                pending += end.ways.values()
            elif isinstance(end, ways.Call):
                pending += [end.inside, *end.after.values()]
        return closed

    def _covers(self, general: Recording, special: Recording) -> bool:
        steps = [step for step in special.root.flat() if not isinstance(step, Frame)]
        if any(isinstance(step, Choice) and step.subject.opaque for step in steps):
            return False
        holds = [
            self.domain.values(s.test) if isinstance(s, Requirement) else self.domain.values(s.subject) == s.value
            for s in steps
        ]
        region = Region(self.domain, np.all([self.domain.everywhere(), *holds], 0))
        return covers(general.outputs, special.outputs, region, (_own_results(general), _own_results(special)))


def _choices(recording: Recording) -> list[Choice]:
    return [step for step in recording.root.flat() if isinstance(step, Choice)]


def _sites(recording: Recording) -> Iterator[tuple[object, Choice]]:
    """Each choice, under a name for its place that does not depend on the way taken so far."""
    counts: collections.Counter[object] = collections.Counter()
    for choice in _choices(recording):
        counts[choice.origin] += 1
        yield (choice.origin, counts[choice.origin]), choice


def _own_results(recording: Recording) -> Follow:
    """Resolves joins to what this one recording computed."""
    frames = [step for step in recording.root.flat() if isinstance(step, Frame)]
    targets = {join: result for frame in frames for join, result in zip(frame.ending.joins, frame.ending.results)}

    def follow(term: Term) -> Term:
        while (target := targets.get(term) or term.target) is not None:
            term = target
        return term

    return follow
