"""Traces the model again and again, until every valid input takes a path that some trace took.

One trace holds only for the inputs that pass its guards. So the explorer repeats three steps: add the latest trace to
the path tree, ask `Coverage` for the paths that are still unexplored, and trace one of them.

- For `if h > 64:`, traced at h=32, it resizes the example to a height above 64 and traces that. The input is kept as a
  probe, with PyTorch's outputs, so that the written file is later verified on this side too.
- For `if x.sum() > 0:`, it cannot make an input that takes the other side. It traces the same input again and forces
  the test to have the other outcome.
- For a `while` that keeps branching, or a `range(h)` that specializes h, it asks the rewriter to turn the loop into a
  Loop, and starts over.

When no path is left, the solver looks for sizes that the sample has missed (`proofs`), and each limit on the sizes is
tried on PyTorch itself (`limits`).

Invariant: when `explore` returns, each valid size is covered by a trace, or makes PyTorch raise, or breaks one of the
`run_time_checks`. Otherwise the model is refused, with the line of the branch. The one shortcut is `generalization`,
which lets a single trace stand for paths that were never run.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from torchferry.capture import refusals
from torchferry.capture.ir.values import REFUSED
from torchferry.capture.loops.plans import Replan
from torchferry.capture.paths import (
    budgets,
    failed_traces,
    generalization,
    joint_flips,
    limits,
    loop_remedies,
    path_tree,
    proofs,
    size_choice,
    unbacked,
    untraced_runs,
    variable_guards,
)
from torchferry.capture.paths.coverage import Coverage, UnexploredPath
from torchferry.capture.paths.path_tree import Branch, PathSegment
from torchferry.capture.symbolic.guards import Guard
from torchferry.capture.trace import Trace
from torchferry.capture.trace_session import TraceOptions, TraceSession
from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError, ResourcesExhausted
from torchferry.core.interface import Sizes, describe_sizes
from torchferry.shapes import algebra as sym
from torchferry.shapes.axes import Axes
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Expr, Sym
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import probe_values
from torchferry.verification.probes import Probe

_MAX_REPLANS = 256  # restarts, each after learning something about a loop
_TRACES_BEFORE_GENERALIZING = 6  # successful traces, after which we look for one that covers all the others


class Explorer:
    """Owns the trace session, the domain and the path tree of one attempt to capture a model.

    With `accept_limits`, a branch on sizes that cannot be explored becomes a limit on the sizes, and not a refusal.
    """

    def __init__(self, bound_model: BoundModel, axes: Axes, trace_options: TraceOptions, accept_limits: bool) -> None:
        self.bound_model = bound_model
        self.accept_limits = accept_limits
        self.session = TraceSession(bound_model, axes, trace_options)
        self.domain = Domain(axes, {name: tensor.shape for name, tensor in bound_model.example.items()})
        self._random = np.random.default_rng(1)
        self._odd_sizes = size_choice.odd_sizes(self.domain)
        for sizes in self._odd_sizes:
            self.domain.add_point(sizes, neighbours=False)
        self._may_generalize = True
        self._is_short_of_memory = False
        self._reset()

    def _reset(self) -> None:
        """Forgets all traces. The domain, and what the session has learnt about functions and loops, are kept."""
        self.root = PathSegment()
        #: The traces that ran to the end of the model.
        self.traces: list[Trace] = []
        #: The inputs that were made to take the other side of a branch, with PyTorch's outputs.
        self.probes: list[Probe] = []
        #: The conditions that the user accepts as limits, with the refusal that each would have been.
        self.accepted_limits: dict[Sym, ConversionError] = {}
        #: Sizes at which the model failed for no known reason. They are not tried again.
        self._failed_sizes: list[Sizes] = []
        #: The branches whose other side was neither traced nor ruled out, by the condition that keeps sizes off it.
        self.run_time_checks: dict[Sym, Branch | None] = {}
        #: The guards that no longer matter, since one trace stands for all paths.
        self.dropped_guards: list[Guard] = []

    def coverage(self) -> Coverage:
        """The coverage of the traces so far."""
        return Coverage(self.root, self.domain)

    def explore(self) -> Coverage:
        """Traces until no path is left to try. It starts over whenever the plan for a loop changes."""
        plans = self.session.rewriter.interceptors.plans
        try:
            return self._explore_and_replan()
        except ConversionError as error:
            if not plans.joined:
                raise
            # A joined list allows less than a plain one, and the paths may be few enough to trace them all.
            plans.stop_joining()
            self._reset()
            try:
                return self._explore_and_replan()
            except ConversionError:
                raise error from None

    def _explore_and_replan(self) -> Coverage:
        for _ in range(_MAX_REPLANS):
            with contextlib.suppress(Replan):
                return self._explore_once()
            self._reset()
        raise ConversionError(f"The state of the model's loops is still not known after {_MAX_REPLANS} traces.")

    def probe_data_branches(self) -> None:
        """Looks for real inputs that take the sides of branches on data, which so far may only have been forced.

        It traces the user's samples and some extreme values. An extreme input that takes a new path becomes a probe.
        """
        samples = self.bound_model.samples
        candidates = [(f"sample {number}", feed) for number, feed in enumerate(samples, 1)]
        candidates += variable_guards.candidate_feeds(self.bound_model, self.traces, self._random)
        for label, feed in candidates:
            try:
                probe = untraced_runs.run(self.session, feed, label)
            except ResourcesExhausted:
                continue
            if probe is None:
                continue
            try:
                trace = self.session.trace(feed, runs_untraced=True)
            except Replan:  # these values do to a loop what its graph has no place for; verification will tell
                self.probes.append(probe)
                continue
            if trace.error is not None:
                continue
            real_paths = [other.outcomes() for other in self.traces if not other.was_forced]
            self._add(trace)
            is_sample = any(feed is sample for sample in samples)
            if not is_sample and trace.outcomes() not in real_paths:
                self.probes.append(probe)

    # The main loop.

    def _explore_once(self) -> Coverage:
        untraced_runs.rewrite_called_functions(self.session, self.bound_model.call_log)
        first = self.session.trace(self.bound_model.example, runs_untraced=True)
        if first.error is not None:
            failed_traces.refuse_unless_deliberate(first)
        self._add(first)
        tried_labels: set[str] = set()
        while True:
            coverage = self.coverage()
            open_paths = size_choice.open_paths(coverage, self._failed_sizes, self.accepted_limits)
            self.session.between_traces(len(self.traces), len(open_paths))
            if open_paths and self._trace_real_inputs(open_paths, tried_labels):
                continue
            if open_paths:
                self._advance(open_paths)
            elif not self._add_counterexamples(coverage):
                self._check_limits(coverage)
                return coverage

    def _trace_real_inputs(self, open_paths: Mapping[UnexploredPath, Mask], tried_labels: set[str]) -> bool:
        """Traces the next of the caller's inputs, which is better than forcing. Returns whether there was one."""
        real_inputs = self.session.trace_options.real_inputs
        if real_inputs is None or self.dropped_guards:
            return False
        for label, feed in real_inputs(self.traces, size_choice.typical_sizes(self.domain, open_paths)).items():
            if label not in tried_labels:
                tried_labels.add(label)
                trace, probe = self._trace_first_accepted([feed], label, {}, {})
                is_new = all(trace.outcomes() != other.outcomes() for other in self.traces)
                # An operator's error says nothing about the other inputs on this path.
                if is_new and (probe is not None or trace.error is None or trace.failed_in_python):
                    self._learn_from(trace, probe)
                return True
        return False

    def _advance(self, open_paths: Mapping[UnexploredPath, Mask]) -> None:
        if self.dropped_guards:  # That trace lacks guards, so no other fits into its tree.
            self._may_generalize = False
            raise Replan
        for path in open_paths:
            is_too_large = not (path.mask & self.domain.affordable()).any()
            if is_too_large and proofs.add_affordable_point(self.domain, path):
                return
            if is_too_large and self._may_force_size_test(path.branch):
                self._force_size_test(path)
                return
        if self._generalize(open_paths) or self._give_up_on_one(open_paths):
            return
        trace = joint_flips.trace_flipped(self.session, open_paths)
        if trace is None:
            self._trace_one(open_paths)
        elif trace.error is None:
            self._add(trace)
        else:
            path_tree.insert(self.root, trace)

    def _generalize(self, open_paths: Iterable[UnexploredPath]) -> bool:
        """Replaces all traces with one that covers them. Returns whether there is such a trace."""
        if not self._may_generalize or len(self.traces) < _TRACES_BEFORE_GENERALIZING:
            return False
        general = generalization.generalize(self.root, self.traces, open_paths, self.domain)
        if general is None:
            return False
        self.root = general.root
        self.traces = [general.trace]
        self.dropped_guards = general.dropped_guards
        return True

    # From the sample to all sizes.

    def _add_counterexamples(self, coverage: Coverage) -> bool:
        """Adds to the domain the sizes that go where none of its points does. Returns whether there are any."""
        failed_paths = [path for path in coverage.unexplored if sym.negate(path.condition) not in self.accepted_limits]
        obligations = coverage.obligations + proofs.other_sizes_on(failed_paths, self._failed_sizes, self.domain)
        attempt = proofs.attempt_proofs(coverage, obligations)
        for sizes in attempt.counterexamples:
            self.domain.add_counterexample(sizes)
        if attempt.counterexamples:
            return True
        for obligation in (*attempt.undecided, *coverage.presumed_invalid):
            self.run_time_checks[proofs.run_time_check(obligation, coverage)] = obligation.branch
        return False

    def _check_limits(self, coverage: Coverage) -> None:
        """Refuses a limit that is not PyTorch's own, unless the user accepts limits."""
        conditions = coverage.conditions()
        runs_at = functools.partial(untraced_runs.runs_at, self.session)
        uses_autograd = self.session.derivative_order > 0
        found = limits.find_false_constraint(self.domain, conditions, runs_at, uses_autograd)
        if found is None:
            return
        condition, sizes = found
        refusal = refusals.false_constraint(condition, describe_sizes(sizes), conditions[condition])
        if not self.accept_limits:
            raise refusal
        self.accepted_limits[sym.all_of(*conditions)] = refusal
        self.run_time_checks[sym.all_of(*conditions)] = None

    # Paths that more traces would not finish.

    def _give_up_on_one(self, open_paths: Mapping[UnexploredPath, Mask]) -> bool:
        """Deals with the first path that more traces would not finish, and returns whether there was one.

        The remedies, in order: join or capture a loop around the branch (raises `Replan`), accept a limit, or refuse.
        """
        rewriter = self.session.rewriter
        loop_remedies.capture_branching_while(rewriter, [path.branch for path in open_paths])
        for path, untried in open_paths.items():
            guard = path.branch.guard
            refusal = budgets.refusal_for(path, untried, self.domain, len(self.traces))
            loop_remedies.join_or_capture(rewriter, path.branch, is_over_budget=refusal is not None)
            if refusal is None:
                continue
            if len(self.traces) >= budgets.MAX_TRACES and rewriter.join_functions(path.branch.first_trace.guards()):
                raise Replan
            for site, reason in rewriter.interceptors.plans.unrolled_reasons.items():
                refusal.message += f" The loop at line {site.line} cannot become a Loop, as {reason}."
                refusal.hint = f"{site.remedy} {refusal.hint}".lstrip()
            variable_guards.add_remedy(refusal, guard.expression, self.bound_model.variables)
            if not self.accept_limits or guard.expression.data_dependent:
                raise refusal
            self.accepted_limits[sym.negate(path.condition)] = refusal
            self.run_time_checks[sym.negate(path.condition)] = path.branch
            return True
        return False

    # Tracing a path.

    def _trace_one(self, open_paths: Mapping[UnexploredPath, Mask]) -> None:
        """Makes one attempt at one of the open paths."""
        path, candidates = size_choice.choose_path(self.domain, open_paths, self._odd_sizes, len(self.traces))
        branch = path.branch
        branch.attempts += 1
        place = branch.guard.origin.place if branch.guard.origin else "a branch"
        self.session.purpose = f"for the other side of {place}"
        can_reuse_input = (self.domain.at(branch.first_trace.sizes) & candidates).any()
        if branch.guard.expression.data_dependent and can_reuse_input:
            self._force_other_side(path)
            return
        sizes = size_choice.choose_sizes(self.domain, candidates, open_paths, self.traces, branch.attempts)
        if self.traces and budgets.may_exhaust_memory(self.traces[0], sizes):
            self._avoid_sizes_near(sizes)
            return
        feeds = list(probe_values.resized(self.bound_model.example, self.domain.axes, sizes, self._random))
        try:
            trace, probe = self._trace_first_accepted(feeds, f"the other side of {place}", path.forced_outcomes, {})
        except ResourcesExhausted:
            self._avoid_sizes_near(sizes)
            return
        self._learn_from(trace, probe)

    def _avoid_sizes_near(self, sizes: Sizes) -> None:
        self.domain.limit_cost_below(sizes)
        self._is_short_of_memory = True

    def _may_force_size_test(self, branch: Branch) -> bool:
        is_test = branch.guard.expression.kind is bool and not branch.guard.expression.data_dependent
        has_budget = branch.attempts < budgets.MAX_FAILED_ATTEMPTS and len(self.traces) < budgets.MAX_TRACES
        return self._is_short_of_memory and is_test and len(branch.sides) == 1 and has_budget

    def _force_size_test(self, path: UnexploredPath) -> None:
        """Traces a side whose inputs do not fit in memory, by making a small input take it.

        No probe verifies that side, and the user is warned of it. If the small input fails there, that shows nothing.
        """
        branch = path.branch
        first = branch.first_trace
        earlier = itertools.takewhile(lambda guard: guard is not branch.guard, first.guards())
        outcomes = {guard.expression: guard.value for guard in earlier if guard.expression.kind is bool}
        outcomes[branch.guard.expression] = not branch.guard.value
        branch.attempts = budgets.MAX_FAILED_ATTEMPTS
        trace = self.session.trace(first.feed, outcomes, first.forced_sizes, runs_untraced=True)
        if trace.error is None:
            self._add(trace)

    def _force_other_side(self, path: UnexploredPath) -> None:
        """Traces the input that first reached a branch on data again, and makes it take `path`.

        For a test such as `len(boxes) == 0`, the first attempt forces the unbacked size and not the outcome, so that
        the other side sees tensors of the sizes that it expects.
        """
        guard = path.branch.guard
        first = path.branch.first_trace
        flipping_sizes: dict[Expr, int] = {}
        if path.branch.attempts == 1:
            wanted = path.forced_outcomes.get(guard.expression, guard.value)
            flipping_sizes = unbacked.sizes_for_outcome(guard.expression, wanted, first.sizes, first.hints)
        forced_outcomes = unbacked.outcomes_beside(flipping_sizes, path.forced_outcomes)
        forced_sizes = {**first.forced_sizes, **flipping_sizes}
        trace, probe = self._trace_first_accepted([first.feed], "", forced_outcomes, forced_sizes)
        if flipping_sizes and trace.error is not None:
            reached_branch = any(other.expression is guard.expression for other in trace.guards())
            if not (reached_branch and trace.failed_deliberately):
                return  # the made-up elements may be to blame, so the next attempt forces the outcome instead
        self._learn_from(trace, probe)

    def _trace_first_accepted(
        self, feeds: Sequence[Feed], label: str, forced_outcomes: Mapping[Expr, bool], forced_sizes: Mapping[Expr, int]
    ) -> tuple[Trace, Probe | None]:
        """Traces the first of the inputs that the model accepts untraced, and returns that input as a probe too.

        If it accepts none, there is no probe. The first input is traced all the same, since the trace shows why.
        """
        for feed in feeds:
            probe = untraced_runs.run(self.session, feed, label)
            if probe is not None:
                trace = self.session.trace(probe.feed, forced_outcomes, forced_sizes, runs_untraced=True)
                return unbacked.retry_with_forced_sizes(self.session, trace, forced_outcomes), probe
        return self.session.trace(feeds[0], forced_outcomes, forced_sizes, runs_untraced=False), None

    # Adding a trace to what is known.

    def _learn_from(self, trace: Trace, probe: Probe | None) -> None:
        """Adds a trace of a path. `probe` is None if the model rejected the same input untraced."""
        if trace.error is None and probe is None and not trace.was_forced:
            self._failed_sizes.append(trace.sizes)  # it ran only while traced, and plain PyTorch is the reference
            return
        needs_other_sizes = variable_guards.needs_other_sizes(trace, self.bound_model.variables)
        if trace.error is not None and (trace.was_forced or probe is not None) and not needs_other_sizes:
            failed_traces.refuse_unless_deliberate(trace)
        self._add(trace)
        if probe is not None and len(self.traces) > 1 and not trace.was_forced:
            self.probes.append(probe)

    def _add(self, trace: Trace) -> None:
        """Adds a trace to the tree, and adds points to the domain around its sizes and wherever its tests flip."""
        self.domain.add_point(trace.sizes)
        self.domain.add_points_around(trace.tested_expressions(), trace.sizes)
        last_segment = path_tree.insert(self.root, trace)
        if trace.error is not None:
            if not failed_traces.account_for(trace, last_segment, self.domain):
                self._failed_sizes.append(trace.sizes)
            return
        for node in trace.nodes():
            if node.op == REFUSED:
                raise node.attrs["error"]
        self.traces.append(trace)
