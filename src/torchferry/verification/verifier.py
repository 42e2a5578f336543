"""Runs the written bytes on every probe, and holds each output against the model's."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.evidence import Check
from torchferry.core.interface import Interface, Sizes, describe_shape
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.verification.captured_graph import Baseline
from torchferry.verification.probes import Probe, Prober
from torchferry.verification.tolerance import LOOSE, Tolerance, Verdict, differing_outputs

_AHEAD = 6  # probes that may wait for the runtime


@dataclass
class ProbeResult:
    """A probe and what came of it, under the reference's names."""

    probe: Probe
    sizes: Sizes
    got: Outputs = field(default_factory=dict)
    #: The reference's other outputs that the verdict needed, the limit of each output's worst element, and ties.
    variants: list[Outputs] = field(default_factory=list)
    limits: dict[str, float] = field(default_factory=dict)
    excused: set[str] = field(default_factory=set)


class Verifier:
    def __init__(self, baseline: Baseline, interface: Interface, runner: Runner, keeps_trials: bool = False) -> None:
        assert baseline.reference is not None
        self.reference, self.plan, self.diagnostics = baseline.reference, baseline.plan, baseline.diagnostics
        self.runner, self.interface = runner, interface
        #: The reference's name for each of the file's inputs and outputs.
        self.inputs, self.outputs = (
            {port["name"]: baseline.aliases.get(port["name"], port["name"]) for port in ports}
            for ports in (interface.inputs, interface.outputs)
        )
        #: Unless all are kept, the first and the latest.
        self.trials: list[ProbeResult] = []
        self.checks: list[Check] = []
        self._keeps_trials = keeps_trials
        self._tolerances: dict[str, Tolerance] = collections.defaultdict(Tolerance)
        self._moving: set[str] = set()
        self._repeats: bool | None = None

    def verify(self, path: Path) -> list[Check]:
        """Raises MismatchError at the first probe that fails."""
        plan, prober = self.plan, Prober(self.reference, self.plan)
        for probe, results in self._results(path, prober):
            sizes = plan.domain.axes.sizes(probe.feed)
            self.trials[len(self.trials) if self._keeps_trials else 1 :] = [trial := ProbeResult(probe, sizes)]
            try:
                self._check(trial, results)
            except MismatchError as error:
                error.sizes = sizes
                error.changed_axes = [name for name, size in sizes.items() if size != plan.domain.axes.example[name]]
                raise
            self._notice(probe)
        if prober.dropped:
            texts = "; ".join(limit["text"] for limit in prober.dropped)
            self.diagnostics.warn(f"The original rejects some sizes, so the probes kept to these: {texts}.")
        for name in prober.unvaried():
            self.diagnostics.warn(
                f"No probe could vary the axis '{name}', so it is not verified. Give a sample of another size."
            )
        for name in self.outputs.values():
            array = self.reference.expected.get(name, self.reference.example.get(name, np.zeros(0)))
            if array.size and (array != array).all():
                self.diagnostics.warn(f"The output '{name}' is all NaN, so matching it proves little.")
            elif name not in self._moving:
                self.diagnostics.warn(f"The output '{name}' is constant over all probes, so matching it proves little.")
        return self.checks

    def _results(self, path: Path, probes: Iterable[Probe]) -> Iterator[tuple[Probe, Future[Outputs]]]:
        """The runtime loads the file and runs each probe while the reference runs the next."""
        pending: collections.deque[tuple[Probe, Future[Outputs]]] = collections.deque()
        opening = self.runner.later(self.runner.open, path)
        try:
            for probe in itertools.chain(probes, [None]):
                if probe is not None:
                    pending.append((probe, self.runner.later(self.runner.run, self.as_fed(probe))))
                while pending and (probe is None or len(pending) > _AHEAD or pending[0][1].done()):
                    try:
                        opening.result()
                    except RuntimeFailure as failure:
                        raise MismatchError(f"The file does not load. {failure.message}") from failure
                    for note in self.runner.notes:
                        self.diagnostics.note(note)
                    yield pending.popleft()
        finally:
            for _, future in pending:
                future.cancel()

    def try_once(self, path: Path) -> None:
        """For a file whose values cannot be foretold."""
        try:
            self.runner.open(path)
            self.runner.run(self.as_fed(self.trials[0].probe))
        except RuntimeFailure as failure:
            raise MismatchError(f"The file fails on the example. {failure.message}") from failure

    def as_in_file(self, array: np.ndarray) -> np.ndarray:
        return permute_4d(array, self.interface.to_file)

    def as_fed(self, probe: Probe) -> Feed:
        return {theirs: self.as_in_file((probe.feed | probe.expected)[ours]) for theirs, ours in self.inputs.items()}

    def _check(self, trial: ProbeResult, future: Future[Outputs]) -> None:
        probe, expected = trial.probe, trial.probe.feed | trial.probe.expected
        try:
            results = future.result()
        except RuntimeFailure as failure:
            raise MismatchError(
                f"The file fails on {probe.label}, where the model runs. {failure.message}"
            ) from failure
        order = self.interface.to_model
        got = trial.got = {ours: permute_4d(results[theirs], order) for theirs, ours in self.outputs.items()}
        for name, array in got.items():
            if array.dtype != expected[name].dtype:
                raise MismatchError(
                    f"The file gives '{name}' as {array.dtype}, and the model as {expected[name].dtype}."
                )
        verdicts = self._judge(trial, expected)
        name, worst = max(verdicts.items(), key=lambda item: item[1].share)
        self.checks.append(
            Check(probe=probe.label, sizes=trial.sizes, output=name, error=worst.error, limit=worst.limit)
        )
        trial.limits = {each: verdict.limit for each, verdict in verdicts.items()}
        trial.excused = {each for each, verdict in verdicts.items() if verdict.excused}
        if not worst.passed:
            raise _about(name, f"The file does not match the model on {probe.label}: '{name}' {worst}")
        for each, verdict in verdicts.items():
            if verdict.loose:
                self.diagnostics.warn(
                    f"The model's own rounding in '{each}' is large, so its limit is above {LOOSE:g} of its scale."
                )
            if verdict.excused:
                self.diagnostics.warn(
                    f"Some of '{each}' differs where the model's scores tie, or lie on a threshold, within the limit."
                )

    def _judge(self, trial: ProbeResult, expected: Outputs) -> dict[str, Verdict]:
        """The limits start at their floors. The model's rounding is measured only as far as that is needed."""
        probe, got, nudged = trial.probe, trial.got, trial.variants
        tied: list[Outputs] = []

        def verdicts(truth: Outputs) -> dict[str, Verdict] | None:
            if any(got[name].shape != truth[name].shape for name in got):
                return None
            return {
                name: self._tolerances[name].judge(
                    array, truth[name], *([run[name] for run in runs] for runs in (nudged, tied))
                )
                for name, array in got.items()
            }

        def passes(found: dict[str, Verdict] | None) -> bool:
            return found is not None and all(verdict.passed for verdict in found.values())

        if not passes(found := verdicts(expected)):
            self._require_repeatable(probe, expected)
            for runs, source in (nudged, self.reference.ulp_perturbed), (tied, self.reference.with_ties_broken):
                for outputs in (probe.feed | each for each in source(probe.feed)):
                    runs.append(outputs)
                    # A score on a threshold can change how many results there are.
                    if passes(found := verdicts(expected) or verdicts(outputs)):
                        return found or {}
        if found is None:
            name = next(name for name in got if got[name].shape != expected[name].shape)
            shapes = describe_shape(got[name].shape), describe_shape(expected[name].shape)
            raise _about(
                name,
                f"The file does not match the model on {probe.label}: '{name}' has the shape {shapes[0]}, "
                f"not {shapes[1]}.",
            )
        return found

    def _require_repeatable(self, probe: Probe, expected: Outputs) -> None:
        """Otherwise the model's randomness would pass for its rounding."""
        if self._repeats is None:
            self._repeats = not differing_outputs(self.reference.run(probe.feed), expected)
        if not self._repeats:
            raise ConversionError(
                "The model gives different outputs for the same input, so no file can be shown to match it.",
                hint="It may draw random numbers, read memory that it never set, or keep state outside its modules.",
            )

    def _notice(self, probe: Probe) -> None:
        example = self.reference.expected
        moved = {
            name
            for name, array in probe.expected.items()
            if not np.array_equal(array, example[name], equal_nan=array.dtype.kind == "f")
        }
        self._moving |= {
            name
            for name in moved
            if probe.expected[name].shape == example[name].shape or len(np.unique(probe.expected[name])) > 1
        }
        if probe.changed and not moved:
            self.diagnostics.warn(f"No output changed with the values of the input '{probe.changed}'.")


def permute_4d(array: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """A tensor of four axes with its axes in this order."""
    return np.ascontiguousarray(array.transpose(order)) if array.ndim == 4 else array


def _about(output: str, message: str) -> MismatchError:
    error = MismatchError(message)
    error.output = output
    return error
