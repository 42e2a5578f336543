"""Runs a written file on every probe, and compares each of its outputs with the reference's.

Every stage before this one can have bugs, and so can the runtime. So no file is trusted until its own bytes have run
in the real runtime and given the reference's outputs:

    verifier = Verifier(baseline, interface, runner)
    verifier.verify(path)       # raises MismatchError at the first probe that fails
    verifier.checks             # for each probe, the error that came closest to its tolerance
    verifier.largest_error      # the largest error over all probes

`probes` chooses the inputs, and `tolerance` judges each output. This module keeps these things true:

- A probe passes only if every output has the right dtype, the right shape, and values within the tolerance.
- The tolerance starts at its smallest. The reference's rounding error costs more runs to measure, so that is done
  only for a probe that would fail otherwise, and only until it passes.
- Randomness in the reference is never taken for rounding error.
- Where a pass proves little, as for a constant output or an axis that never varied, the user gets a warning.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.evidence import Check, LargestError
from torchferry.core.interface import Interface, Port, Sizes, describe_shape
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.verification.captured_graph import Baseline
from torchferry.verification.probes import Probe, Prober
from torchferry.verification.tolerance import LOOSE, Tolerance, Verdict, differing_outputs

#: The reference may run this many probes ahead of the runtime. Each holds its inputs and outputs in memory.
_MAX_PENDING = 6


@dataclass
class ProbeResult:
    """A probe and what came of it. All outputs have the reference's names and layout."""

    probe: Probe
    #: The sizes of the dynamic axes in the probe.
    sizes: Sizes
    #: The file's outputs.
    got: Outputs = field(default_factory=dict)
    #: The reference's outputs from as many ULP-perturbed runs as the verdict needed.
    perturbed_runs: list[Outputs] = field(default_factory=list)
    #: For each output, the tolerance of its worst element.
    worst_tolerances: dict[str, float] = field(default_factory=dict)
    #: The outputs in which an element was excused by a tie or a threshold.
    excused: set[str] = field(default_factory=set)


class _PendingRun(NamedTuple):
    """A probe that has been sent to the runtime, with the file's outputs to come."""

    probe: Probe
    outputs: Future[Outputs]


class Verifier:
    """Verifies one file once, and then holds the results for reports, saved cases and quantization.

    Its caller owns the runner. With `keeps_all_results`, the result of every probe is kept, which takes memory.
    """

    def __init__(
        self, baseline: Baseline, interface: Interface, runner: Runner, keeps_all_results: bool = False
    ) -> None:
        assert baseline.reference is not None
        self.reference = baseline.reference
        self.plan = baseline.plan
        self.diagnostics = baseline.diagnostics
        self.runner = runner
        self.interface = interface
        #: These map the file's name for each input and output to the reference's.
        self.inputs = _reference_names(interface.inputs, baseline.aliases)
        self.outputs = _reference_names(interface.outputs, baseline.aliases)
        #: The results of all probes, or only those of the first and the latest.
        self.probe_results: list[ProbeResult] = []
        #: One summary for each probe that was compared.
        self.checks: list[Check] = []
        #: Over the float outputs of all those probes, leaving out excused elements.
        self.largest_error = LargestError()
        self._keeps_all_results = keeps_all_results
        self._tolerances: dict[str, Tolerance] = collections.defaultdict(Tolerance)
        #: The outputs whose expected values have differed from the example's in some probe.
        self._varying_outputs: set[str] = set()
        #: Whether the reference gives the same outputs twice. None until that has mattered.
        self._is_deterministic: bool | None = None

    def verify(self, path: Path) -> list[Check]:
        """Runs all probes. Raises MismatchError at the first that fails."""
        axes = self.plan.domain.axes
        prober = Prober(self.reference, self.plan)
        for run in self._run_file(path, prober):
            result = ProbeResult(run.probe, axes.sizes(run.probe.feed))
            if not self._keeps_all_results:
                del self.probe_results[1:]
            self.probe_results.append(result)
            try:
                result.got = self._await_outputs(run)
                self._check(result)
            except MismatchError as error:
                error.sizes = result.sizes
                error.changed_axes = [name for name, size in result.sizes.items() if size != axes.example[name]]
                raise
            self._note_variation(run.probe)
        self._warn_of_unverified_sizes(prober)
        self._warn_of_trivial_outputs()
        return self.checks

    def check_runs_on_example(self, path: Path) -> None:
        """Checks only that a file runs on the example. This is for a file whose stand-in graph has been verified."""
        example = self.probe_results[0].probe
        try:
            self.runner.open(path)
            self.runner.run(self.file_feed(example))
        except RuntimeFailure as failure:
            raise MismatchError(f"The file fails on the example. {failure.message}") from failure

    def to_file_layout(self, array: np.ndarray) -> np.ndarray:
        """Converts an array from the reference's layout to the file's, which may be channels-last."""
        return permute_4d(array, self.interface.to_file)

    def file_feed(self, probe: Probe) -> Feed:
        """Returns the probe's inputs with the file's names and layout."""
        tensors = probe.tensors()
        return {file_name: self.to_file_layout(tensors[name]) for file_name, name in self.inputs.items()}

    # Running the file

    def _run_file(self, path: Path, probes: Iterable[Probe]) -> Iterator[_PendingRun]:
        """Sends the probes to the runtime, and yields them in the same order.

        The runtime is another process. It loads the file and runs each probe while the reference runs the next.
        """
        pending: collections.deque[_PendingRun] = collections.deque()
        loading = self.runner.run_in_background(self.runner.open, path)
        try:
            for probe in probes:
                pending.append(
                    _PendingRun(probe, self.runner.run_in_background(self.runner.run, self.file_feed(probe)))
                )
                while pending and (len(pending) > _MAX_PENDING or pending[0].outputs.done()):
                    self._await_loading(loading)
                    yield pending.popleft()
            while pending:
                self._await_loading(loading)
                yield pending.popleft()
        finally:
            for run in pending:
                run.outputs.cancel()

    def _await_loading(self, loading: Future[Any]) -> None:
        try:
            loading.result()
        except RuntimeFailure as failure:
            raise MismatchError(f"The file does not load. {failure.message}") from failure
        for note in self.runner.notes:
            self.diagnostics.note(note)

    def _await_outputs(self, run: _PendingRun) -> Outputs:
        """Returns the file's outputs with the reference's names and layout."""
        try:
            outputs = run.outputs.result()
        except RuntimeFailure as failure:
            message = f"The file fails on {run.probe.label}, where the model runs. {failure.message}"
            raise MismatchError(message) from failure
        order = self.interface.to_model
        return {name: permute_4d(outputs[file_name], order) for file_name, name in self.outputs.items()}

    # Comparing the outputs

    def _check(self, result: ProbeResult) -> None:
        """Compares the outputs of one probe, and records how close they were. Raises MismatchError if one is wrong."""
        probe = result.probe
        expected = probe.tensors()
        for name, array in result.got.items():
            if array.dtype != expected[name].dtype:
                message = f"The file gives '{name}' as {array.dtype}, and the model as {expected[name].dtype}."
                raise MismatchError(message)

        verdicts = self._judge(result, expected)
        if verdicts is None:
            raise _wrong_shape(result, expected)
        for name, verdict in verdicts.items():
            result.worst_tolerances[name] = verdict.tolerance
            if verdict.excused:
                result.excused.add(name)
            self.largest_error = self.largest_error.combined(verdict.largest)

        worst_output = max(verdicts, key=lambda name: verdicts[name].share_of_tolerance)
        worst = verdicts[worst_output]
        self.checks.append(
            Check(probe=probe.label, sizes=result.sizes, output=worst_output, error=worst.error, limit=worst.tolerance)
        )
        if not worst.passed:
            raise _wrong_output(probe, worst_output, str(worst))
        self._warn_of_lenient_verdicts(verdicts)

    def _judge(self, result: ProbeResult, expected: Outputs) -> dict[str, Verdict] | None:
        """Returns the verdict for each output, or None if a shape is wrong.

        While the probe fails, it runs more variants of the reference: first perturbed ones, then other tie breaks.
        """
        tie_broken: list[Outputs] = []
        verdicts = self._compare(result, expected, tie_broken)
        if _all_passed(verdicts):
            return verdicts

        self._require_deterministic(result.probe, expected)
        feed = result.probe.feed
        sources = [(self.reference.ulp_perturbed, result.perturbed_runs), (self.reference.with_ties_broken, tie_broken)]
        for run_variants, collected in sources:
            for outputs in run_variants(feed):
                variant = feed | outputs
                collected.append(variant)
                verdicts = self._compare(result, expected, tie_broken)
                if verdicts is None:  # a score on a threshold can change how many results there are
                    verdicts = self._compare(result, variant, tie_broken)
                if _all_passed(verdicts):
                    return verdicts
        return verdicts

    def _compare(
        self, result: ProbeResult, expected: Outputs, tie_broken: Sequence[Outputs]
    ) -> dict[str, Verdict] | None:
        """Judges each output with the variants that have been run so far. Returns None if a shape differs."""
        if any(array.shape != expected[name].shape for name, array in result.got.items()):
            return None
        verdicts = {}
        for name, array in result.got.items():
            verdicts[name] = self._tolerances[name].judge(
                array,
                expected[name],
                perturbed=[outputs[name] for outputs in result.perturbed_runs],
                tie_broken=[outputs[name] for outputs in tie_broken],
            )
        return verdicts

    def _require_deterministic(self, probe: Probe, expected: Outputs) -> None:
        """Raises if the reference is random, since that would pass for its rounding error."""
        if self._is_deterministic is None:
            self._is_deterministic = not differing_outputs(self.reference.run(probe.feed), expected)
        if not self._is_deterministic:
            raise ConversionError(
                "The model gives different outputs for the same input, so no file can be shown to match it.",
                hint="It may draw random numbers, read memory that it never set, or keep state outside its modules.",
            )

    # Warning where a pass proves little

    def _note_variation(self, probe: Probe) -> None:
        """Notes which outputs this probe changed, and warns if an input seems to have no effect."""
        any_changed = False
        for name, array in probe.expected.items():
            in_example = self.reference.expected[name]
            if np.array_equal(array, in_example, equal_nan=array.dtype.kind == "f"):
                continue
            any_changed = True
            # An output that is filled with one value does not count as varying just because its shape changed.
            if array.shape == in_example.shape or len(np.unique(array)) > 1:
                self._varying_outputs.add(name)
        if probe.changed and not any_changed:
            self.diagnostics.warn(f"No output changed with the values of the input '{probe.changed}'.")

    def _warn_of_lenient_verdicts(self, verdicts: Mapping[str, Verdict]) -> None:
        for name, verdict in verdicts.items():
            if verdict.loose:
                self.diagnostics.warn(
                    f"The model's own rounding in '{name}' is large, so its tolerance is above {LOOSE:g} of its scale."
                )
            if verdict.excused:
                self.diagnostics.warn(
                    f"Some of '{name}' differs where the model's scores tie, or lie on a threshold, "
                    "within the tolerance."
                )

    def _warn_of_unverified_sizes(self, prober: Prober) -> None:
        if prober.dropped_limits:
            texts = "; ".join(limit["text"] for limit in prober.dropped_limits)
            self.diagnostics.warn(f"The original rejects some sizes, so the probes kept to these: {texts}.")
        for name in prober.unvaried_axes():
            self.diagnostics.warn(
                f"No probe could vary the axis '{name}', so it is not verified. Give a sample of another size."
            )

    def _warn_of_trivial_outputs(self) -> None:
        in_example = self.reference.example | self.reference.expected
        for name in self.outputs.values():
            array = in_example.get(name, np.zeros(0))
            is_nan = array != array
            if array.size and is_nan.all():
                self.diagnostics.warn(f"The output '{name}' is all NaN, so matching it proves little.")
            elif name not in self._varying_outputs:
                self.diagnostics.warn(f"The output '{name}' is constant over all probes, so matching it proves little.")


def permute_4d(array: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """Puts the axes of a 4-D array in this order. Arrays of other ranks have only one layout, and stay as they are."""
    if array.ndim != 4:
        return array
    return np.ascontiguousarray(array.transpose(order))


def _reference_names(ports: Sequence[Port], aliases: Mapping[str, str]) -> dict[str, str]:
    return {port["name"]: aliases.get(port["name"], port["name"]) for port in ports}


def _all_passed(verdicts: Mapping[str, Verdict] | None) -> bool:
    return verdicts is not None and all(verdict.passed for verdict in verdicts.values())


def _wrong_shape(result: ProbeResult, expected: Outputs) -> MismatchError:
    name = next(name for name, array in result.got.items() if array.shape != expected[name].shape)
    problem = f"has the shape {describe_shape(result.got[name].shape)}, not {describe_shape(expected[name].shape)}."
    return _wrong_output(result.probe, name, problem)


def _wrong_output(probe: Probe, name: str, problem: str) -> MismatchError:
    error = MismatchError(f"The file does not match the model on {probe.label}: '{name}' {problem}")
    error.output = name
    return error
