"""Finds the fewest layers to keep in float for the error to stay within its bound, and writes that file."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core import staging
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, list_briefly
from torchferry.core.interface import Interface, QuantizationError
from torchferry.quantize import calibration
from torchferry.quantize.quantizer import Ranges, name_of
from torchferry.quantize.settings import QuantizationSettings
from torchferry.runtimes.runner import RuntimeFailure
from torchferry.verification.verifier import Verifier

_GROUPS = 24  # runs of neighbouring layers, each of which is tried alone
_RANKING = 8  # inputs on which that is done


def error_of(got: Sequence[Outputs], expected: Sequence[Outputs]) -> float:
    """For the worst output: the root mean square of the error over the deviation, or the share of wrong integers."""
    errors = [0.0]
    for name in expected[0]:
        if any(a[name].shape != b[name].shape for a, b in zip(got, expected)):
            return math.inf
        a, b = (np.concatenate([each[name].reshape(-1) for each in side]) for side in (got, expected))
        if b.dtype.kind != "f":
            errors.append(float((a != b).sum()) / max(b.size, 1))
        elif (finite := np.isfinite(b)).any():
            a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
            errors.append(
                float(np.nan_to_num(np.sqrt(np.mean((a - b) ** 2)) / (b.std() or abs(b[0]) or 1), nan=math.inf))
            )
    return max(errors)


class PrecisionSearch:
    """`path` holds the verified float file, and is written over."""

    def __init__(self, wanted: QuantizationSettings, model: ir.Model, path: Path, verifier: Verifier) -> None:
        self.wanted, self.model, self.path = wanted, model, path
        self.verifier, self.runner, self.form = verifier, verifier.runner, wanted.quantization.quantizer
        self.probes = [verifier.file_feed(trial.probe) for trial in verifier.probe_results]

    def run(self, diagnostics: Diagnostics) -> Interface:
        self.runner.open(self.path)
        self.calibration, self.held_out = calibration.gather(self.wanted, self.verifier, diagnostics)
        size, seconds = staging.size_of(self.path.parent), self._seconds()
        self._truths = {id(feed): self.runner.run(feed) for feed in (*self.calibration[:_RANKING], *self.held_out)}
        self._ranges = self._calibrated(diagnostics)
        nodes = {
            name_of(node): node.name
            for node in self.form(self.wanted.quantization.final_graph(self.model), self._ranges).layers()
        }
        chosen = self._choose(list(nodes), diagnostics)
        error, kept = self._error(chosen, self.held_out), [str(nodes[name]) for name in nodes if name not in chosen]
        facts = QuantizationError(kind=self.wanted.kind, error=error, max_error=self.wanted.max_error)
        interface = replace(self.verifier.interface, precision=facts)
        self._write(chosen, interface)
        for feed in self.probes:
            self.runner.run(feed)
        diagnostics.note(
            f"{self.wanted.kind}: the error is {error:.3g} of a permitted {self.wanted.max_error:g}, on "
            f"inputs that calibration did not use ({len(self.held_out)}). Against the float file, it has "
            f"{staging.size_of(self.path.parent) / size:.2f} of the size and takes {self._seconds() / seconds:.2f} "
            "of the time here."
        )
        floats = [name for name, array in self.probes[0].items() if array.dtype.kind == "f"]
        if spans := [f"{name} {calibration.span(name, self.calibration)}" for name in floats]:
            diagnostics.note(f"That holds for values like calibration's: {list_briefly(spans)}.")
        if kept:
            diagnostics.note(f"Kept {len(kept)} of {len(nodes)} layers in float32: {list_briefly(kept)}.")
        return interface

    def _choose(self, layers: list[str], diagnostics: Diagnostics) -> set[str]:
        kind, bound = self.wanted.kind, self.wanted.max_error
        if not layers:
            raise ConversionError(f"The file has no layer that can be {kind}.", hint="Leave out --precision.")
        if self._error(layers, self.held_out) <= bound:
            return set(layers)
        groups, errors = [each.tolist() for each in np.array_split(layers, _GROUPS) if each.size], []
        for done, group in enumerate(groups):
            diagnostics.stage("Trying layers", done, len(groups))
            errors.append(self._error(group, self.calibration[:_RANKING]))
        ranked = [groups[index] for index in np.argsort(errors, kind="stable")]

        def mildest(count: int) -> set[str]:
            return {name for group in ranked[:count] for name in group}

        count = bisect.bisect(range(1, len(groups)), bound, key=lambda n: self._error(mildest(n), self.held_out))
        if not count:
            least, whole = (self._error(each, self.held_out) for each in (mildest(1), layers))
            raise ConversionError(
                f"The file cannot be narrowed: no layer can be {kind} within an error of {bound:g}. "
                f"The mildest gives {least:.3g}, and all together {whole:.3g}.",
                hint="Nothing was written. Raise --max-error, give more typical inputs, or leave out --precision.",
            )
        return mildest(count)

    def _calibrated(self, diagnostics: Diagnostics) -> Ranges:
        found: dict[str, tuple[float, float]] = {}
        with self.runner.runtime.instrumented(self.path) as file:
            for done, feed in enumerate(self.calibration):
                diagnostics.stage("Calibrating", done, len(self.calibration))
                for name, array in (self.runner.trace(file, feed) | feed).items():
                    if array.dtype == np.float32:
                        low, high, finite = *found.get(name, (0.0, 0.0)), array[np.isfinite(array)]
                        found[name] = float(finite.min(initial=low)), float(finite.max(initial=high))
        return found

    def _write(self, chosen: Collection[str], interface: Interface) -> None:
        for file in self.path.parent.iterdir():
            file.unlink()
        self.wanted.quantization.save(
            self.form(self.wanted.quantization.final_graph(self.model), self._ranges).applied(chosen),
            self.path,
            interface,
        )
        self.runner.open(self.path)

    def _error(self, chosen: Collection[str], feeds: Sequence[Feed]) -> float:
        try:
            self._write(chosen, self.verifier.interface)
            return error_of([self.runner.run(feed) for feed in feeds], [self._truths[id(feed)] for feed in feeds])
        except RuntimeFailure:  # the runtime lacks a kernel for one of them
            return math.inf

    def _seconds(self) -> float:
        return statistics.median(self.runner.time(self.probes[0], 0.05) for _ in range(5))
