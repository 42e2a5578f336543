"""Runs a written file on every probe, and compares each of its outputs with the reference's.

Every stage before this one can have bugs, and so can the runtime. So no file is trusted until its own bytes have run
in the real runtime and given the reference's outputs:

    verifier = Verifier(baseline, interface, runner)
    verifier.verify(path)       # raises MismatchError at the first probe that fails
    verifier.checks             # for each probe, the error that came closest to its tolerance
    verifier.largest_error      # the largest error over all probes

`prober` chooses the inputs, and `comparison` judges the outputs. This module keeps these things true:

- A probe passes only if every output has the right dtype, the right shape, and values within the tolerance.
  What was not compared is in the field `skipped` of its check. Each output is compared in full on some probe.
- The tolerance starts at its smallest. The reference's rounding error costs more runs to measure, so that is done
  only for a probe that would fail otherwise, and only until it passes.
- Randomness in the reference is never taken for rounding error.
- Where a pass proves little, as for a constant output or an axis that never varied, the user gets a warning.
"""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, InputRejected, MismatchError
from torchferry.core.evidence import Check, LargestError
from torchferry.core.interface import Interface, Port, Sizes, describe_shape
from torchferry.graph import files
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.verification import edge_mismatch, followed_run, specification
from torchferry.verification.captured_graph import Baseline, CapturedGraph
from torchferry.verification.comparison import Comparison
from torchferry.verification.prober import Prober
from torchferry.verification.probes import Probe
from torchferry.verification.reference import refusal_for_second_run
from torchferry.verification.tolerance import Tolerance, differing_outputs
from torchferry.verification.weak_evidence import WeakEvidence

#: The reference runs ahead of the comparisons until its probes hold this many bytes, but always by one probe.
_MAX_PENDING_BYTES = 2**26
#: Operators whose result has no rows for some values of their inputs.
_SELECTING_OPERATORS = {"NonZero", "Compress", "NonMaxSuppression"}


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
    #: Sentences on what was not compared.
    skipped: list[str] = field(default_factory=list)


class _PendingRun(NamedTuple):
    """A probe that has been sent to the runtime, with the file's outputs to come."""

    probe: Probe
    outputs: Future[Outputs]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.probe.tensors().values())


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
        self.state = baseline.state
        self.preprocessors = baseline.preprocessors
        self.diagnostics = baseline.diagnostics
        self.runner = runner
        self.interface = interface
        #: These map the file's name for each input and output to the reference's.
        self.inputs = _reference_names(interface.inputs, baseline.aliases)
        self.outputs = _reference_names(interface.outputs, baseline.aliases)
        #: The results of all probes, or only those of the first and the latest.
        self.all_results: list[ProbeResult] = []
        #: One summary for each probe that was compared.
        self.checks: list[Check] = []
        #: Over the float outputs of the typical probes, leaving out excused elements.
        self.largest_error = LargestError()
        self._keeps_all_results = keeps_all_results
        self._tolerances: dict[str, Tolerance] = collections.defaultdict(Tolerance)
        self.weak_evidence = WeakEvidence(self.reference, self.diagnostics)
        #: The graph that the file was written from, if we wrote it.
        self._graph = (baseline.stand_in or baseline.model) if isinstance(baseline, CapturedGraph) else None
        #: The latest probe on which the reference was seen to give the same outputs twice.
        self._repeated_probe: Probe | None = None

    @property
    def probe_results(self) -> list[ProbeResult]:
        """The kept results but for those at the edges, on which a quantized file is not to be judged."""
        return [result for result in self.all_results if result.probe.is_typical]

    def verify(self, path: Path) -> list[Check]:
        """Runs all probes. Raises MismatchError at the first that fails."""
        prober = Prober(self.reference, self.plan, self.diagnostics, self.may_select)
        self.check_probes(path, prober)
        self.weak_evidence.conclude(prober, self.outputs.values())
        return self.checks

    @property
    def may_select(self) -> bool:
        """Whether the number of rows in some tensor may depend on the values. Without the graph, it may."""
        graph = self._graph
        return graph is None or any(node.op_type in _SELECTING_OPERATORS for node in graph.graph.all_nodes())

    def check_probes(self, path: Path, probes: Iterable[Probe], is_open: bool = False) -> None:
        """Runs and judges these probes. `is_open` says that the runner has the file open already."""
        axes = self.plan.domain.axes
        for run in self._run_file(path, probes, is_open):
            result = ProbeResult(run.probe, axes.sizes(run.probe.feed))
            self.diagnostics.working_on(functools.partial("Verifying on {}".format, run.probe.label))
            if not self._keeps_all_results:
                del self.all_results[1:]
            self.all_results.append(result)
            try:
                if self._await_outputs(run, result):
                    self._check(result, path)
            except MismatchError as error:
                error.sizes = result.sizes
                error.changed_axes = [name for name, size in result.sizes.items() if size != axes.example[name]]
                raise
            self.weak_evidence.note_variation(run.probe)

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

    def first_state(self) -> Feed:
        """Returns the state that a first call gets, with the file's names and layout. It is empty without state."""
        first = {} if self.state is None else self.state.first
        return {file_name: self.to_file_layout(first[name]) for file_name, name in self.inputs.items() if name in first}

    def file_feed(self, probe: Probe) -> Feed:
        """Returns the probe's inputs with the file's names and layout."""
        tensors = probe.tensors()
        return {file_name: self.to_file_layout(tensors[name]) for file_name, name in self.inputs.items()}

    # Running the file

    def _run_file(self, path: Path, probes: Iterable[Probe], is_open: bool) -> Iterator[_PendingRun]:
        """Sends the probes to the runtime, and yields them in the same order.

        The runtime is another process. It loads the file and runs the probes while the reference runs the next ones.
        How far the reference gets ahead does not depend on the runtime's speed, so neither do warnings or errors.
        """
        pending: collections.deque[_PendingRun] = collections.deque()
        loading = self.runner.run_in_background(lambda: is_open or self.runner.open(path))
        try:
            for probe in probes:
                outputs = self.runner.run_in_background(self.runner.run, self.file_feed(probe))
                pending.append(_PendingRun(probe, outputs))
                while len(pending) > 1 and sum(run.nbytes for run in pending) > _MAX_PENDING_BYTES:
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

    def _await_outputs(self, run: _PendingRun, result: ProbeResult) -> bool:
        """Stores the file's outputs in the result. Returns False if it failed on a probe that shows nothing."""
        probe = run.probe
        try:
            result.got = self._as_reference(run.outputs.result())
        except RuntimeFailure as failure:
            warning = None
            if probe.is_edge and self.runner.is_alive:
                warning = edge_mismatch.warning_for_nan(self.reference, probe, failure.message)
            if warning is None:
                message = f"The file fails on {probe.label}, where the model runs. {failure.message}"
                raise MismatchError(message) from failure
            self._skip_probe(result, warning)
            return False
        return True

    def _as_reference(self, outputs: Outputs) -> Outputs:
        """Gives the file's outputs the reference's names and layout."""
        order = self.interface.to_model
        return {name: permute_4d(outputs[file_name], order) for file_name, name in self.outputs.items()}

    # Comparing the outputs

    def _check(self, result: ProbeResult, path: Path) -> None:
        """Compares the outputs of one probe, and records how close they were. Raises MismatchError if one is wrong."""
        probe = result.probe
        expected = probe.tensors()
        for name, array in result.got.items():
            if array.dtype != expected[name].dtype:
                message = f"The file gives '{name}' as {array.dtype}, and the model as {expected[name].dtype}."
                raise MismatchError(message)

        # The rounding error at an edge must not widen the tolerance of later probes.
        tolerances = copy.deepcopy(self._tolerances) if probe.is_edge else self._tolerances
        comparison = Comparison(self.reference, probe, result.got, tolerances)
        comparison.run(before_variants=lambda: None if self._repeated_probe else self._require_deterministic(probe))
        result.perturbed_runs = comparison.perturbed_runs
        if comparison.passed:
            self._follow_roundings(result, comparison, path)
            self._accept(result, comparison)
            return

        output, problem = _describe_mismatch(result, comparison)
        warning = self._excuse_edge(result, comparison, path, output, problem) if probe.is_edge else None
        if warning is not None:
            self._skip_probe(result, warning)
            return
        if comparison.verdicts is not None:
            self._record(result, comparison)
        self._require_deterministic(probe)
        error = MismatchError(f"The file does not match the model on {probe.label}: {problem}")
        error.output = output
        raise error

    def _follow_roundings(self, result: ProbeResult, comparison: Comparison, path: Path) -> None:
        """Looks closer at the outputs that passed only by a wide tolerance for the model's own quantization."""
        probe = result.probe
        names = followed_run.widely_tolerated(comparison.verdicts or {}, result.got)
        if probe.is_edge or not names:
            return
        try:
            with self.runner.runtime.instrumented_for_levels(path) as instrumented:
                tensors = self.runner.trace(instrumented, self.file_feed(probe))
            followed = self.reference.following(probe.feed, tensors.values())
        except (RuntimeFailure, InputRejected):
            self.weak_evidence.note_following(names, is_proved=False)
            return
        # A runtime may use other kernels when it shows its tensors, so the outputs are from that run if it names them.
        got = self._as_reference(tensors) if set(self.outputs) <= set(tensors) else result.got
        wrong = followed.first_differing_output(got, names)
        self.weak_evidence.note_following(names, is_proved=wrong is None)
        if wrong is not None and followed.saw_all and _shows_all_tensors(self._graph):
            raise followed.mismatch(probe.label, wrong)

    def _accept(self, result: ProbeResult, comparison: Comparison) -> None:
        assert comparison.verdicts is not None
        is_lenient = any(verdict.loose or verdict.excused for verdict in comparison.verdicts.values())
        if comparison.perturbed_runs and (is_lenient or comparison.skipped or comparison.has_other_shapes):
            self._require_deterministic(result.probe)  # only some inputs may lead to a random number
        result.skipped = self.weak_evidence.note_pass(result.probe, result.got, comparison)
        self._record(result, comparison)

    def _record(self, result: ProbeResult, comparison: Comparison) -> None:
        verdicts = comparison.verdicts or {}
        for name, verdict in verdicts.items():
            result.worst_tolerances[name] = verdict.tolerance
            if verdict.excused or name in comparison.skipped:
                result.excused.add(name)
            if result.probe.is_typical and not (result.probe.is_edge and result.skipped):
                self.largest_error = self.largest_error.combined(verdict.largest)
        if not verdicts:
            self._add_check(result, next(iter(self.outputs.values())), error=0.0, limit=0.0)
            return
        worst = max(verdicts, key=lambda name: verdicts[name].share_of_tolerance)
        self._add_check(result, worst, verdicts[worst].error, verdicts[worst].tolerance)

    def _skip_probe(self, result: ProbeResult, warning: str) -> None:
        self.diagnostics.warn(warning)
        result.skipped = [f"All outputs. {warning}"]
        self._add_check(result, next(iter(self.outputs.values())), error=0.0, limit=0.0)

    def _add_check(self, result: ProbeResult, output: str, error: float, limit: float) -> None:
        check = Check(probe=result.probe.label, sizes=result.sizes, output=output, error=error, limit=limit)
        if result.skipped:
            check["skipped"] = " ".join(result.skipped)
        self.checks.append(check)

    def _excuse_edge(
        self, result: ProbeResult, comparison: Comparison, path: Path, output: str, problem: str
    ) -> str | None:
        """Returns the warning that a mismatch at an edge gets, or None if it is a refusal."""
        probe = result.probe
        warning = edge_mismatch.warning_for_nan(self.reference, probe, problem)
        if warning is not None or not probe.is_far:
            return warning
        start = edge_mismatch.warning_for_runtime(
            comparison, lambda: self._run_by_specification(probe, path), self.runner.name, probe.label
        )
        if start is None:
            return None
        feed = self.file_feed(probe)
        operator = edge_mismatch.describe_operator(self.reference, probe, self.runner, path, feed, result.got, output)
        return f"{start}: {problem} {operator}".strip()

    def _run_by_specification(self, probe: Probe, path: Path) -> Outputs:
        """Raises RuntimeFailure if that is not possible."""
        if self._graph is not None:  # it has the file's names, but the reference's layout
            tensors = probe.tensors()
            feed = {file_name: tensors[name] for file_name, name in self.inputs.items()}
            outputs = specification.evaluate(self._graph, feed)
            return {name: outputs[file_name] for file_name, name in self.outputs.items()}
        if not files.is_onnx(path):
            raise RuntimeFailure("The file is not an ONNX file.")
        return self._as_reference(specification.evaluate(path, self.file_feed(probe)))

    def _require_deterministic(self, probe: Probe) -> None:
        """Raises if the reference is random on this probe, since that would pass for its rounding error."""
        if probe is self._repeated_probe:
            return
        try:
            repeated = self.reference.run(probe.feed)
        except InputRejected as rejection:
            raise refusal_for_second_run(rejection) from rejection.__cause__
        if differing_outputs(repeated, probe.tensors()):
            raise ConversionError(
                "The model gives different outputs for the same input, so no file can be shown to match it.",
                hint="It may draw random numbers, read memory that it never set, or keep state outside its modules.",
            )
        self._repeated_probe = probe


def permute_4d(array: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """Puts the axes of a 4-D array in this order. Arrays of other ranks have only one layout, and stay as they are."""
    if array.ndim != 4:
        return array
    return np.ascontiguousarray(array.transpose(order))


def _reference_names(ports: Sequence[Port], aliases: Mapping[str, str]) -> dict[str, str]:
    return {port["name"]: aliases.get(port["name"], port["name"]) for port in ports}


def _shows_all_tensors(graph: ir.Model | None) -> bool:
    """No runtime shows those inside an If or a Loop. Without the graph, there may be such."""
    return graph is not None and not any(True for _ in graph.graph.subgraphs())


def _describe_mismatch(result: ProbeResult, comparison: Comparison) -> tuple[str, str]:
    """Returns the name of the worst output, and a sentence on what is wrong with it."""
    verdicts = comparison.verdicts
    if verdicts is not None:
        name = max(verdicts, key=lambda name: verdicts[name].share_of_tolerance)
        return name, f"'{name}' {verdicts[name]}"
    expected = result.probe.tensors()
    name = next(name for name, array in result.got.items() if array.shape != expected[name].shape)
    shapes = f"{describe_shape(result.got[name].shape)}, not {describe_shape(expected[name].shape)}"
    return name, f"'{name}' has the shape {shapes}."
