"""Chooses which layers to quantize so that the error stays within `--max-error`, and writes that file.

Quantizing every layer often adds too much error, and a few sensitive layers cause most of it. Each choice of layers
costs a file that is written, loaded and run, so only a few dozen choices can be tried:

1. Quantize all layers. If that is within the tolerance, the search is over.
2. Split the layers into groups of neighbors, quantize each group alone, and rank the groups by their error.
3. Bisect for the largest number of groups, least sensitive first, that is within the tolerance.

Say the tolerance is 0.1, and the groups A, B, C and D alone give 0.02, 0.4, 0.01 and 0.05. The ranking is C, A, D, B.
If C + A gives 0.03 and C + A + D gives 0.07, those three are quantized, and B stays in float32.

This module keeps these things true:

- Errors are measured and never estimated: the written file runs in the real runtime, and is compared with the
  verified float file.
- Steps 1 and 3 use the held-out inputs, and calibration and step 2 use the others. `calibration.py` splits them.
- The chosen layers have been measured together to be within the tolerance. The error need not grow with each added
  group, so a larger choice may exist that the bisection misses.
- The final file has run on every probe, and so at every size at which the float file was verified.
"""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.core import staging
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, list_briefly
from torchferry.core.interface import Interface, QuantizationError
from torchferry.quantize import calibration
from torchferry.quantize.calibration import CalibrationData
from torchferry.quantize.quantizer import Quantizer, Ranges, layer_key
from torchferry.quantize.settings import QuantizationSettings
from torchferry.runtimes.runner import RuntimeFailure
from torchferry.verification.verifier import Verifier

#: Ranking costs one file for each group, and one run of that file for each ranking input.
_MAX_GROUPS = 24
_RANKING_INPUTS = 8
#: A file's speed is the median of this many rounds, each of this many seconds.
_TIMING_ROUNDS = 5
_SECONDS_PER_ROUND = 0.05


def quantization_error(got: Sequence[Outputs], expected: Sequence[Outputs]) -> float:
    """Returns the error of the worst output, each taken over all runs together. A wrong shape counts as infinite."""
    errors = [0.0]
    for name in expected[0]:
        got_arrays = [outputs[name] for outputs in got]
        expected_arrays = [outputs[name] for outputs in expected]
        if any(x.shape != y.shape for x, y in zip(got_arrays, expected_arrays)):
            return math.inf
        errors.append(_output_error(_flattened(got_arrays), _flattened(expected_arrays)))
    return max(errors)


def _flattened(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1) for array in arrays])


def _output_error(got: np.ndarray, expected: np.ndarray) -> float:
    """For floats, the root mean square of the error over the standard deviation. Else, the share of wrong elements."""
    if expected.dtype.kind != "f":
        return float((got != expected).sum()) / max(expected.size, 1)
    is_finite = np.isfinite(expected)
    if not is_finite.any():
        return 0.0
    got = got[is_finite].astype(np.float64)
    expected = expected[is_finite].astype(np.float64)
    root_mean_square = np.sqrt(np.mean((got - expected) ** 2))
    scale = expected.std() or abs(expected[0]) or 1  # a constant output has no deviation
    return float(np.nan_to_num(root_mean_square / scale, nan=math.inf))


class _TestSet(NamedTuple):
    """Inputs, with the float file's outputs for each."""

    feeds: list[Feed]
    expected: list[Outputs]


class _Cost(NamedTuple):
    """A file's size in bytes, and the time of one run."""

    size: int
    seconds: float


class PrecisionSearch:
    """Replaces the verified float file at `path` by a quantized one. The pipeline makes one, and calls `run` once.

    The file must have a folder to itself, which is emptied for each choice that is tried. `model` is the lowered
    graph that the file was written from, and stays as it is.
    """

    def __init__(self, settings: QuantizationSettings, model: ir.Model, path: Path, verifier: Verifier) -> None:
        self._settings = settings
        self._model = model
        self._path = path
        self._verifier = verifier
        self._runner = verifier.runner
        #: The inputs on which the float file was verified. The first is the example.
        self._probes = [verifier.file_feed(result.probe) for result in verifier.probe_results]
        #: Filled in by calibration.
        self._ranges: Ranges = {}

    def run(self, diagnostics: Diagnostics) -> Interface:
        """Writes the quantized file, and returns its interface. Raises ConversionError if no layer can be quantized."""
        # All that is needed of the float file is taken first, as the search writes over it.
        self._runner.open(self._path)
        data = calibration.gather(self._settings, self._verifier, diagnostics)
        float_cost = self._measure_cost()
        ranking_set = self._test_set(data.calibration[:_RANKING_INPUTS])
        held_out = self._test_set(data.held_out)
        self._ranges = self._calibrate(data.calibration, diagnostics)

        node_names = {layer_key(node): str(node.name) for node in self._new_quantizer().layers()}
        chosen = self._choose(list(node_names), ranking_set, held_out, diagnostics)
        error = self._error_with(chosen, held_out)

        precision = QuantizationError(kind=self._settings.kind, error=error, max_error=self._settings.max_error)
        interface = replace(self._verifier.interface, precision=precision)
        self._write_and_open(chosen, interface)
        for feed in self._probes:
            self._runner.run(feed)

        self._note_outcome(error, float_cost, data, diagnostics)
        kept = [name for key, name in node_names.items() if key not in chosen]
        if kept:
            diagnostics.note(f"Kept {len(kept)} of {len(node_names)} layers in float32: {list_briefly(kept)}.")
        return interface

    # Running the float file

    def _test_set(self, feeds: list[Feed]) -> _TestSet:
        return _TestSet(feeds, [self._runner.run(feed) for feed in feeds])

    def _calibrate(self, feeds: Sequence[Feed], diagnostics: Diagnostics) -> Ranges:
        """Returns the range of each float32 tensor's finite values, widened to include zero."""
        ranges: dict[str, tuple[float, float]] = {}
        with self._runner.runtime.instrumented(self._path) as instrumented:
            for done, feed in enumerate(feeds):
                diagnostics.stage("Calibrating", done, len(feeds))
                tensors = self._runner.trace(instrumented, feed) | feed
                for name, array in tensors.items():
                    if array.dtype != np.float32:
                        continue
                    low, high = ranges.get(name, (0.0, 0.0))
                    finite = array[np.isfinite(array)]
                    ranges[name] = (float(finite.min(initial=low)), float(finite.max(initial=high)))
        return ranges

    # The search

    def _choose(
        self, layers: list[str], ranking_set: _TestSet, held_out: _TestSet, diagnostics: Diagnostics
    ) -> set[str]:
        """Returns the keys of the layers to quantize."""
        kind = self._settings.kind
        tolerance = self._settings.max_error
        if not layers:
            raise ConversionError(f"The file has no layer that can be {kind}.", hint="Leave out --precision.")
        if self._error_with(layers, held_out) <= tolerance:
            return set(layers)

        groups = self._ranked_groups(layers, ranking_set, diagnostics)

        def least_sensitive(count: int) -> set[str]:
            return {layer for group in groups[:count] for layer in group}

        def error_with_groups(count: int) -> float:
            return self._error_with(least_sensitive(count), held_out)

        # The counts start at 1, so the number of those that pass is also the largest that does.
        count = bisect.bisect(range(1, len(groups)), tolerance, key=error_with_groups)
        if count == 0:
            raise ConversionError(
                f"The file cannot be quantized: no layer can be {kind} within an error of {tolerance:g}. "
                f"The least sensitive gives {error_with_groups(1):.3g}, "
                f"and all together {self._error_with(layers, held_out):.3g}.",
                hint="Nothing was written. Raise --max-error, give more typical inputs, or leave out --precision.",
            )
        return least_sensitive(count)

    def _ranked_groups(self, layers: list[str], ranking_set: _TestSet, diagnostics: Diagnostics) -> list[list[str]]:
        """Splits the layers into groups of neighbors, and sorts those by the error that each adds alone."""
        groups = [group.tolist() for group in np.array_split(layers, _MAX_GROUPS) if group.size]
        errors = []
        for done, group in enumerate(groups):
            diagnostics.stage("Trying layers", done, len(groups))
            errors.append(self._error_with(group, ranking_set))
        return [groups[index] for index in np.argsort(errors, kind="stable")]

    def _error_with(self, chosen: Collection[str], test_set: _TestSet) -> float:
        """Writes the file with these layers quantized, and measures its error."""
        try:
            self._write_and_open(chosen, self._verifier.interface)
            got = [self._runner.run(feed) for feed in test_set.feeds]
        except RuntimeFailure:  # the runtime lacks a kernel for one of the layers
            return math.inf
        return quantization_error(got, test_set.expected)

    def _write_and_open(self, chosen: Collection[str], interface: Interface) -> None:
        for file in self._path.parent.iterdir():
            file.unlink()
        self._settings.quantization.save(self._new_quantizer().quantize(chosen), self._path, interface)
        self._runner.open(self._path)

    def _new_quantizer(self) -> Quantizer:
        """Returns a quantizer on a copy of the float graph."""
        quantization = self._settings.quantization
        return quantization.quantizer(quantization.final_graph(self._model), self._ranges)

    # Reporting

    def _measure_cost(self) -> _Cost:
        """Measures the file that is open, on the example."""
        size = staging.size_of(self._path.parent)
        times = [self._runner.time(self._probes[0], _SECONDS_PER_ROUND) for _ in range(_TIMING_ROUNDS)]
        return _Cost(size, statistics.median(times))

    def _note_outcome(self, error: float, float_cost: _Cost, data: CalibrationData, diagnostics: Diagnostics) -> None:
        cost = self._measure_cost()
        diagnostics.note(
            f"{self._settings.kind}: the error is {error:.3g} of a permitted {self._settings.max_error:g}, on "
            f"inputs that calibration did not use ({len(data.held_out)}). Against the float file, it has "
            f"{cost.size / float_cost.size:.2f} of the size and takes {cost.seconds / float_cost.seconds:.2f} "
            "of the time here."
        )
        ranges = [
            f"{name} {calibration.describe_range(name, data.calibration)}"
            for name in calibration.float_inputs(self._probes[0])
        ]
        if ranges:
            diagnostics.note(f"That holds for values like calibration's: {list_briefly(ranges)}.")
