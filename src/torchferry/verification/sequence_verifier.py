"""Verifies a file with state over sequences of calls, in each of which the file is fed its own state.

    state = first state
    for each call:
        outputs, next state = file(input, state)        compared with reference(input, state)
        state = next state

The reference gets the file's state too. So each call is judged with the tolerance for one call, on its outputs and on
its next state, and a model that amplifies rounding over time is not mistaken for a fault. How far the outputs do drift
from those of the model running by itself is measured besides, and the user is told where that is far.

The sequences are those that were planned for the model's state, and one of two calls for each of the usual probes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected, UsageError
from torchferry.core.evidence import Activation, Check
from torchferry.core.interface import Interface
from torchferry.runtimes.runner import Runner
from torchferry.shapes.axes import Axes, substitute_axis
from torchferry.shapes.domain import Domain
from torchferry.verification.call_sequences import CallSequence, PlannedCall
from torchferry.verification.captured_graph import Baseline
from torchferry.verification.prober import Prober
from torchferry.verification.probes import Probe, ProbePlan
from torchferry.verification.reference import Reference
from torchferry.verification.tolerance import LOOSE, distance
from torchferry.verification.verifier import Verifier


def verifier_for(baseline: Baseline, interface: Interface, runner: Runner, keeps_all_results: bool) -> Verifier:
    kind = SequenceVerifier if baseline.sequences else Verifier
    return kind(baseline, interface, runner, keeps_all_results)


class _FirstCalls:
    """The reference in its first call, as a function of the model's own inputs. It has what a `Prober` needs."""

    def __init__(self, reference: Reference, first_state: Feed) -> None:
        self._reference = reference
        self._first_state = first_state
        self.example = {name: array for name, array in reference.example.items() if name not in first_state}
        self.expected = self.run(self.example)
        self.samples: list[Feed] = []
        self.observed_calls: list[tuple[Feed, Outputs]] = []

    def run(self, feed: Feed) -> Outputs:
        return self._reference.run(feed | self._first_state)

    def activations(self, feed: Feed) -> list[Activation]:
        return self._reference.activations(feed | self._first_state)


class SequenceVerifier(Verifier):
    """A `Verifier` for a file with state. Each of its probes is one call."""

    def __init__(self, baseline: Baseline, interface: Interface, runner: Runner, keeps_all_results: bool) -> None:
        super().__init__(baseline, interface, runner, keeps_all_results)
        assert baseline.state is not None
        self._state = baseline.state
        self._sequences = baseline.sequences
        #: The largest error against the model running by itself, as a share of the output's scale, and its call.
        self._drift = (0.0, "")

    def verify(self, path: Path) -> list[Check]:
        reference = self.reference
        example = Probe("the example", reference.example, reference.expected)
        self.check_probes(path, [example, *self.plan.guard_probes])
        for sequence in self._sequences:
            self._check_sequence(path, sequence)

        first_calls = _FirstCalls(reference, self._state.first)
        prober = Prober(cast(Reference, first_calls), self._plan_for(first_calls), self.diagnostics, self.may_select)
        for probe in prober:
            first = replace(probe, label=f"a first call on {probe.label}", feed=probe.feed | self._state.first)
            state = self._check_call(path, first)
            with contextlib.suppress(InputRejected):
                feed = probe.feed | state
                second = replace(probe, label=f"a second call on {probe.label}", feed=feed)
                if state and _is_finite(state) >= _is_finite(reference.example):
                    self._check_call(path, replace(second, expected=reference.run(feed)))

        state_outputs = {pair["output"] for pair in self._state.pairs}
        self.weak_evidence.conclude(prober, [name for name in self.outputs.values() if name not in state_outputs])
        self._warn_of_drift()
        return self.checks

    def _check_sequence(self, path: Path, sequence: CallSequence) -> None:
        state = self._state.first
        for call in sequence:
            feed = call.feed | state | call.jump
            try:
                expected = self.reference.run(feed)
            except InputRejected as rejection:  # Rounding has taken the file's state down another path.
                self.diagnostics.warn(f"The model rejects the file's own state on {call.label}. {rejection}")
                return
            probe = Probe(call.label, feed, expected, is_given=call.is_given, is_edge=call.is_far, is_far=call.is_far)
            state = self._check_call(path, probe)
            if not call.is_far:
                self._drift = max([self._drift, *self._drifts(call)])

    def _check_call(self, path: Path, probe: Probe) -> Feed:
        """Returns the file's next state, which is empty if it failed on a probe that shows nothing."""
        self.check_probes(path, [probe], is_open=True)
        got = self.all_results[-1].got
        return {pair["input"]: got[pair["output"]] for pair in self._state.pairs if got}

    def _drifts(self, call: PlannedCall) -> Iterator[tuple[float, str]]:
        got = self.all_results[-1].got
        for name, expected in call.continuing_outputs.items():
            if got[name].shape != expected.shape:
                yield np.inf, call.label
            elif expected.dtype.kind == "f" and expected.dtype.itemsize >= 4:
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                yield float(distance(got[name], expected).max(initial=0) / scale), call.label

    def _warn_of_drift(self) -> None:
        share, label = self._drift
        if share > LOOSE:
            self.diagnostics.warn(
                f"Each call matches, but the model amplifies rounding over time: by {label}, the file's outputs are "
                f"off those of the model by {share:.2g} of their scale."
            )

    def _plan_for(self, first_calls: _FirstCalls) -> ProbePlan:
        """The plan for the model's own inputs, with the limits that hold while the state is the first."""
        example = first_calls.example
        all_axes = self.plan.domain.axes
        axes = Axes({name: labels for name, labels in all_axes.labels.items() if name in example})
        axes.example = axes.sizes(example)
        axes.ranges = {label: bounds for label, bounds in all_axes.ranges.items() if label in axes.example}
        limits = self.plan.limits
        for label, size in all_axes.sizes(example | self._state.first).items():
            if label not in axes.example:
                with contextlib.suppress(UsageError):
                    limits = substitute_axis(limits, label, size)
        domain = Domain(axes, {name: array.shape for name, array in example.items()})
        variables = [name for name in self.plan.variables if name in example]
        return ProbePlan(domain, list(limits), [], keeps_learned_limits=False, variables=variables)


def _is_finite(feed: Feed) -> bool:
    return all(np.isfinite(array).all() for array in feed.values())
