"""Chooses which layers to quantize so that the error stays within `--max-error`, and writes that file.

Quantizing every layer often adds too much error, and a few sensitive layers cause most of it. Each choice of layers
costs a file that is written, loaded and run, so only a few dozen choices can be tried:

1. Quantize all layers. If that is within the tolerance, the search is over.
2. Split the layers into groups of neighbors, quantize each group alone, and rank the groups by their error.
3. Bisect for the largest number of groups, least sensitive first, that is within the tolerance.
4. Measure that choice on the held-out inputs, one half after the other. If it fails there, the inputs so far have to
   be satisfied too, and the layers are chosen again. Only what is left after that still counts as held out.

Say the tolerance is 0.1, and the groups A, B, C and D alone give 0.02, 0.4, 0.01 and 0.05. The ranking is C, A, D, B.
If C + A gives 0.03 and C + A + D gives 0.07, those three are quantized, and B stays in float32.

This module keeps these things true:

- Errors are measured and never estimated: the written file runs in the real runtime, and is compared with the
  verified float file.
- The reported error is from inputs that neither calibrated nor chose the layers. If none is left, the user is
  warned. `calibration.py` splits the inputs.
- The chosen layers have been measured together to be within the tolerance. The error need not grow with each added
  group, so a larger choice may exist that the bisection misses.
- The final file is compared with the float file at every size at which that was verified. The user is told where
  it is beyond the tolerance.
"""

from __future__ import annotations

import bisect
import math
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, list_briefly
from torchferry.core.interface import Interface, QuantizationError, describe_sizes
from torchferry.quantize import calibration, cost, own_cases, stateful_runs
from torchferry.quantize.calibration import CalibrationData
from torchferry.quantize.error import quantization_error, warn_of_unmeasured_outputs
from torchferry.quantize.quantizer import Quantization, Quantizer, Ranges, layer_key
from torchferry.quantize.settings import QuantizationSettings
from torchferry.quantize.tensor_statistics import TensorStatistics
from torchferry.runtimes.runner import RuntimeFailure, RuntimeTimeout
from torchferry.verification.cases import Case
from torchferry.verification.verifier import Verifier

#: Ranking costs one file for each group, and one run of that file for each ranking input.
_MAX_GROUPS = 24
_RANKING_INPUTS = 8
#: The held-out inputs are measured in halves only if each gets this many. On fewer, the error is mostly chance.
_SMALLEST_HALF = 3
#: The tolerance bounds a mean over inputs. A single input beyond it gets a note, and beyond this multiple a warning.
_WARNING_MULTIPLE = 2


class ReferenceSet(NamedTuple):
    """Inputs, with the float file's outputs for each."""

    feeds: list[Feed]
    expected: list[Outputs]

    def part(self, start: int, stop: int | None = None) -> ReferenceSet:
        return ReferenceSet(self.feeds[start:stop], self.expected[start:stop])


class PrecisionSearch:
    """Replaces the verified float file at `path` by a quantized one. The pipeline makes one, and calls `run` once.

    The file must have a folder to itself, which is emptied for each choice that is tried. `model` is the lowered
    graph that the file was written from, and stays as it is.

    The searches that need no calibration are subclasses. They have their own inputs, layers, choice and measure.
    """

    def __init__(self, settings: QuantizationSettings, model: ir.Model, path: Path, verifier: Verifier) -> None:
        self._settings = settings
        self._model = model
        self._path = path
        self._verifier = verifier
        self._runner = verifier.runner
        #: The inputs on which the float file was verified. The first is the example.
        self._probes = [verifier.file_feed(result.probe) for result in verifier.probe_results]
        #: For a file with state: the inputs that it runs on before each one that is judged.
        self._leading_feeds: list[Feed] = []
        #: Filled in by calibration.
        self._ranges: Ranges = {}
        #: Why the runtime rejected a choice of layers, if it did.
        self._rejection: str | None = None
        #: After `run`: the cases that the file can be held to elsewhere. Held-out inputs are among them if asked for.
        self.cases: list[Case] = []
        self.makes_real_cases = False

    def run(self, diagnostics: Diagnostics) -> Interface:
        """Writes the quantized file, and returns its interface. Raises ConversionError if no layer can be quantized."""
        with tempfile.TemporaryDirectory() as folder:
            # The search writes over the float file, and this copy is timed against the result.
            float_path = Path(shutil.copytree(self._path.parent, Path(folder, "float")), self._path.name)
            return self._quantize(float_path, diagnostics)

    def _quantize(self, float_path: Path, diagnostics: Diagnostics) -> Interface:
        self._runner.open(self._path)
        data = self._gather(diagnostics)
        self._leading_feeds = data.calibration
        selection = self._test_set(data.selection)
        held_out = self._test_set(data.held_out)
        probes = self._test_set(self._probes)
        sized_probes = self._probes_with_values_of(data.calibration[0])
        precision = QuantizationError(kind=self._settings.kind, error=0.0, max_error=self._settings.max_error)
        if self._settings.kind == "int8":
            precision["ranges"] = calibration.input_ranges(data.calibration, self._verifier.interface)
        cases = own_cases.from_probes(self._verifier, precision)
        if self.makes_real_cases and data.is_real:
            cases += own_cases.from_real_inputs(self._verifier, data.held_out, cases)
        self._ranges = self._calibrate(data.calibration, diagnostics)

        node_names = self._layer_names()
        chosen, precision["error"], unused_count = self._search(list(node_names), selection, held_out, diagnostics)

        self.cases, precision = own_cases.measured(cases, self._runner, precision)
        self._write_and_open(chosen, replace(self._verifier.interface, precision=precision))
        precision = cost.with_costs(precision, float_path, self._path, self._runner, self._probes[0])
        self._note_outcome(precision, unused_count, data, diagnostics)
        self._compare_on_probes(probes, sized_probes, diagnostics)
        kept = [name for key, name in node_names.items() if key not in chosen]
        if kept:
            diagnostics.note(f"Kept {len(kept)} of {len(node_names)} layers in float32: {list_briefly(kept)}.")
            if self._rejection is not None:
                diagnostics.note(f"Some choices of layers did not run. {self._rejection}")
        return replace(self._verifier.interface, precision=precision)

    # Running the float file

    def _gather(self, diagnostics: Diagnostics) -> CalibrationData:
        return calibration.gather(self._settings, self._verifier, diagnostics)

    def _test_set(self, feeds: list[Feed]) -> ReferenceSet:
        return ReferenceSet(feeds, [self._run(feed) for feed in feeds])

    def _run(self, feed: Feed) -> Outputs:
        interface = self._verifier.interface
        if interface.state:
            return stateful_runs.run_after_others(self._runner, interface, feed, self._leading_feeds)
        return self._runner.run(feed)

    def _probes_with_values_of(self, values: Feed) -> dict[str, ReferenceSet]:
        """Returns one input for each of the probes' sizes, by a description of those.

        A probe's own values are made up, and may be unlike calibration's. With these, only the sizes are new.
        """
        by_label = {}
        seen_sizes = []
        for result, probe in zip(self._verifier.probe_results, self._probes):
            if result.sizes in seen_sizes:
                continue
            seen_sizes.append(result.sizes)
            label = describe_sizes(result.sizes) or "the example's sizes"
            try:
                by_label[label] = self._test_set([calibration.at_sizes_of(probe, values)])
            except RuntimeFailure:  # an input's values can depend on the sizes
                self._runner.open(self._path)
                by_label[label] = self._test_set([probe])
        return by_label

    def _calibrate(self, feeds: Sequence[Feed], diagnostics: Diagnostics) -> Ranges:
        """Returns the statistics of each float32 tensor's finite values.

        A tensor that never had one, such as an empty selection, gets no range, and so stays in float32.
        """
        ranges: dict[str, TensorStatistics] = {}
        with self._runner.runtime.instrumented(self._path) as instrumented:
            for done, feed in enumerate(feeds):
                diagnostics.stage("Calibrating", done, len(feeds))
                tensors = self._runner.trace(instrumented, feed) | feed
                for name, array in tensors.items():
                    if array.dtype != np.float32:
                        continue
                    seen = TensorStatistics.of(array)
                    if seen is None:
                        continue
                    if name in ranges:
                        seen = ranges[name].joined(seen)
                    ranges[name] = seen
        return ranges

    # The search

    def _search(
        self, layers: list[str], selection: ReferenceSet, held_out: ReferenceSet, diagnostics: Diagnostics
    ) -> tuple[set[str], float, int]:
        """Returns the layers to quantize, their error, and on how many unused inputs that was measured.

        The file with those layers is left open.
        """
        choosing_sets = [selection]
        chosen = self._choose(layers, choosing_sets, diagnostics)
        count = len(held_out.feeds)
        half = count // 2
        stops = [half, count] if half >= _SMALLEST_HALF else [count]
        first_unused = 0
        for stop in stops:
            measured = held_out.part(first_unused, stop)
            if measured.feeds and self._error_with(chosen, [measured]) > self._settings.max_error:
                choosing_sets.append(measured)
                chosen = self._choose(layers, choosing_sets, diagnostics)
                first_unused = stop

        unused = held_out.part(first_unused)
        measuring_sets = [unused] if unused.feeds else choosing_sets
        expected = [outputs for test_set in measuring_sets for outputs in test_set.expected]
        if expected:
            warn_of_unmeasured_outputs(expected, diagnostics)
        return chosen, self._error_with(chosen, measuring_sets), len(unused.feeds)

    def _choose(self, layers: list[str], test_sets: list[ReferenceSet], diagnostics: Diagnostics) -> set[str]:
        """Returns the keys of layers that can be quantized within the tolerance on each of the sets."""
        kind = self._settings.kind
        tolerance = self._settings.max_error
        if not layers:
            raise ConversionError(f"The file has no layer that can be {kind}.", hint="Leave out --precision.")
        if self._error_with(layers, test_sets) <= tolerance:
            return set(layers)

        ranking_sets = [test_set.part(0, _RANKING_INPUTS) for test_set in test_sets]
        groups = self._ranked_groups(layers, ranking_sets, diagnostics)

        def least_sensitive(count: int) -> set[str]:
            return {layer for group in groups[:count] for layer in group}

        def error_with_groups(count: int) -> float:
            return self._error_with(least_sensitive(count), test_sets)

        # The counts start at 1, so the number of those that pass is also the largest that does.
        count = bisect.bisect(range(1, len(groups)), tolerance, key=error_with_groups)
        if count == 0:
            raise ConversionError(
                f"The file cannot be quantized: no layer can be {kind} within an error of {tolerance:g}. "
                f"The least sensitive gives {error_with_groups(1):.3g}, "
                f"and all together {self._error_with(layers, test_sets):.3g}. {self._rejection or ''}".strip(),
                hint="Nothing was written. Raise --max-error, give more typical inputs, or leave out --precision.",
            )
        return least_sensitive(count)

    def _ranked_groups(
        self, layers: list[str], test_sets: list[ReferenceSet], diagnostics: Diagnostics
    ) -> list[list[str]]:
        """Splits the layers into groups of neighbors, and sorts those by the error that each adds alone."""
        groups = [group.tolist() for group in np.array_split(layers, _MAX_GROUPS) if group.size]
        errors = []
        for done, group in enumerate(groups):
            diagnostics.stage("Trying layers", done, len(groups))
            errors.append(self._error_with(group, test_sets))
        return [groups[index] for index in np.argsort(errors, kind="stable")]

    def _error_with(self, chosen: Collection[str], test_sets: Sequence[ReferenceSet]) -> float:
        """Writes the file with these layers quantized, and measures its error on the worst of the sets."""
        try:
            self._write_and_open(chosen, self._verifier.interface)
            return max(self._error_on(test_set) for test_set in test_sets)
        except RuntimeTimeout:
            raise
        except RuntimeFailure as failure:  # such as for a kernel that the runtime lacks
            self._rejection = failure.message
            return math.inf

    def _error_on(self, test_set: ReferenceSet) -> float:
        """Measures the error of the file that is open."""
        got = [self._run(feed) for feed in test_set.feeds]
        return quantization_error(got, test_set.expected)

    def _write_and_open(self, chosen: Collection[str], interface: Interface) -> None:
        for file in self._path.parent.iterdir():
            file.unlink()
        self._settings.quantization.save(self._quantized(chosen), self._path, interface)
        self._runner.open(self._path)

    def _layer_names(self) -> dict[str, str]:
        """Returns what the user knows each layer as, by the key under which it is chosen."""
        return {layer_key(node): str(node.name) for node in self._new_quantizer().layers()}

    def _quantized(self, chosen: Collection[str]) -> ir.Model:
        return self._new_quantizer().quantize(chosen)

    def _new_quantizer(self) -> Quantizer:
        """Returns a quantizer on a copy of the float graph."""
        quantization = self._settings.quantization
        assert isinstance(quantization, Quantization)
        return quantization.quantizer(quantization.final_graph(self._model), self._ranges)

    # Reporting

    def _compare_on_probes(
        self, probes: ReferenceSet, sized_probes: dict[str, ReferenceSet], diagnostics: Diagnostics
    ) -> None:
        """Tells where the open file is beyond the tolerance. A sum over a long axis, say, can outgrow its range."""
        kind = self._settings.kind
        tolerance = self._settings.max_error
        errors = {label: self._error_on(test_set) for label, test_set in sized_probes.items()}
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] > _WARNING_MULTIPLE * tolerance:
            diagnostics.warn(
                f"At {worst}, the error of {kind} is {errors[worst]:.3g}, above the permitted {tolerance:g}. "
                "If you need such sizes, calibrate on inputs that have them."
            )

        for index, result in enumerate(self._verifier.probe_results):
            errors[result.probe.label] = self._error_on(probes.part(index, index + 1))
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] > tolerance:
            diagnostics.note(f"On a single probe, the error is up to {errors[worst]:.3g} ({worst}).")

    def _note_outcome(
        self, precision: QuantizationError, unused_count: int, data: CalibrationData, diagnostics: Diagnostics
    ) -> None:
        kind = self._settings.kind
        inputs = f"inputs that neither calibrated nor chose the layers ({unused_count})"
        if not unused_count:
            inputs = "the inputs that chose the layers"
            diagnostics.warn(
                f"No input was left over to measure the error of {kind}, so it may be larger on new ones. "
                "Give more with --calibration DIR."
            )
        diagnostics.note(
            f"{kind}: the error is {precision['error']:.3g} of a permitted {precision['max_error']:g}, on {inputs}. "
            f"{cost.describe(precision)}"
        )
        cost.warn_unless_quicker(precision, diagnostics)
        ranges = [
            f"{name} {calibration.describe_range(name, data.calibration)}"
            for name in calibration.own_float_inputs(self._probes[0], self._verifier.interface)
        ]
        if ranges:
            diagnostics.note(f"That holds for values like calibration's: {list_briefly(ranges)}.")
