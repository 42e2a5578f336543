"""Tells the user where a pass proves little: a constant output, an axis that never varied, a wide tolerance.

A weakness on an ordinary probe gets a warning. At an edge, most models are ill-conditioned somewhere, so that is only
put into the probe's record, unless the file is further off than the reference itself ever moved.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from torchferry.core.arrays import Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError
from torchferry.verification.comparison import Comparison
from torchferry.verification.prober import Prober
from torchferry.verification.probes import Probe
from torchferry.verification.reference import Reference
from torchferry.verification.tolerance import ABSOLUTE, LOOSE, ROUNDING_FACTOR, distance

#: An error of this share of an output's scale would matter to anyone, however small the output is.
_GROSS_ERROR = 0.01
#: A quantization step of this share of an output's scale could hide a real fault.
_COARSE = 0.25


class WeakEvidence:
    """Collects the weaknesses of one verification. The `Verifier` owns it."""

    def __init__(self, reference: Reference, diagnostics: Diagnostics) -> None:
        self._reference = reference
        self._diagnostics = diagnostics
        #: The outputs whose expected values have differed from the example's in some probe.
        self._varying: set[str] = set()
        #: The outputs that ties left open on some ordinary probe, and those that one compared in full.
        self._open: set[str] = set()
        self._fully_compared: set[str] = set()
        #: For each output, its largest error and its largest magnitude over the ordinary probes.
        self._errors: dict[str, float] = {}
        self._scales: dict[str, float] = {}
        #: For each output, the largest tolerance that the model's own quantization gave it on an ordinary probe.
        self._steps: dict[str, float] = {}
        #: For each output that was compared one rounding at a time, whether that always showed it to be right.
        self._followed: dict[str, bool] = {}

    def note_pass(self, probe: Probe, got: Outputs, comparison: Comparison) -> list[str]:
        """Warns of what is weak in a comparison that passed. Returns the sentences for the probe's record."""
        if probe.is_edge:
            return self._note_edge(probe, got, comparison)
        for name, verdict in (comparison.verdicts or {}).items():
            self._steps[name] = max(self._steps.get(name, 0.0), verdict.quantization)
            if verdict.loose:
                self._diagnostics.warn(
                    f"The model's own rounding in '{name}' is large, so its tolerance is above {LOOSE:g} of its scale."
                )
            has_other_shape = got[name].shape != probe.tensors()[name].shape
            if verdict.excused or has_other_shape:
                self._diagnostics.warn(
                    f"Some of '{name}' differs where the model's scores tie, or lie on a threshold, "
                    "within the tolerance."
                )
            if name in comparison.skipped:
                self._open.add(name)
                self._diagnostics.warn(f"So many of the model's scores tie that some of '{name}' was not compared.")
            elif got[name].size:
                self._fully_compared.add(name)
            if verdict.largest.relative:
                error = verdict.largest.absolute
                self._errors[name] = max(self._errors.get(name, 0.0), error)
                self._scales[name] = max(self._scales.get(name, 0.0), error / verdict.largest.relative)
        return list(comparison.skipped.values())

    def note_following(self, outputs: Iterable[str], is_proved: bool) -> None:
        """Notes the outcome of `followed_roundings` on one probe."""
        for name in outputs:
            self._followed[name] = self._followed.get(name, True) and is_proved

    def note_variation(self, probe: Probe) -> None:
        """Notes which outputs this probe changed, and warns if an input seems to have no effect."""
        any_changed = False
        for name, array in probe.expected.items():
            in_example = self._reference.expected[name]
            if np.array_equal(array, in_example, equal_nan=array.dtype.kind == "f"):
                continue
            any_changed = True
            # An output that is filled with one value does not count as varying just because its shape changed.
            if probe.is_typical and (array.shape == in_example.shape or len(np.unique(array)) > 1):
                self._varying.add(name)
        if probe.changed and not any_changed:
            self._diagnostics.warn(f"No output changed with the values of the input '{probe.changed}'.")

    def conclude(self, prober: Prober, outputs: Iterable[str]) -> None:
        """Call it after the last probe. Raises MismatchError for an output that no probe could compare in full."""
        for name in sorted(self._open - self._fully_compared):
            raise MismatchError(
                f"The file's '{name}' differs from the model's on every probe, and so many scores tie that it cannot "
                "be shown to be as right.",
                hint="Untrained weights do that. Load trained ones, give a sample without ties, or pass "
                "--keep-unverified.",
            )
        self.warn_of_unverified_sizes(prober)
        for name in outputs:
            self._warn_if_trivial(name)
        if self._reference.is_quantized:
            self._report_quantization()

    def _report_quantization(self) -> None:
        self._diagnostics.note(
            "The model is quantized, so the file is verified to a quantization step: an output may be off by about "
            "as much as it moves in PyTorch when a few roundings go to the next level of the model's own scales."
        )
        for name, step in self._steps.items():
            if not step:
                continue
            error = self._errors.get(name, 0.0)
            self._diagnostics.note(f"That gave '{name}' a tolerance of {step:.2g}. Its largest error is {error:.2g}.")
            if self._followed.get(name):
                self._diagnostics.note(
                    f"So '{name}' was also compared one rounding at a time. None is more than a step from PyTorch's, "
                    "and those steps explain the error."
                )
            elif step > _COARSE * self._scales.get(name, np.inf):
                self._diagnostics.warn(f"The model's quantization of '{name}' is so coarse that a match proves little.")

    def _note_edge(self, probe: Probe, got: Outputs, comparison: Comparison) -> list[str]:
        record = dict(comparison.skipped)
        for name, verdict in (comparison.verdicts or {}).items():
            if name in comparison.skipped and comparison.perturbed_runs:
                self._warn_if_beyond_rounding(probe, name, got[name], comparison.largest_movement(name))
            if verdict.loose or verdict.excused or comparison.has_other_shapes:
                record.setdefault(name, f"'{name}' proves little, as the model is ill-conditioned here.")
        return list(record.values())

    def _warn_if_beyond_rounding(self, probe: Probe, name: str, got: np.ndarray, movement: float) -> None:
        expected = probe.tensors()[name]
        if got.shape != expected.shape:
            return
        error = distance(got, expected)[np.isfinite(expected)].max(initial=0)
        if error > max(ROUNDING_FACTOR * movement, LOOSE * np.abs(expected[np.isfinite(expected)]).max(initial=1)):
            self._diagnostics.warn(
                f"On {probe.label}, rounding moves the model's own '{name}' by {movement:.2g}, so the file could not "
                f"be verified there. It differs by {error:.2g}."
            )

    def warn_of_unverified_sizes(self, prober: Prober) -> None:
        if prober.dropped_limits:
            texts = "; ".join(limit["text"] for limit in prober.dropped_limits)
            self._diagnostics.warn(f"The original rejects some sizes, so the probes kept to these: {texts}.")
        for name in prober.unvaried_axes():
            self._diagnostics.warn(
                f"No probe could vary the axis '{name}', so it is not verified. Give a sample of another size."
            )

    def _warn_if_trivial(self, name: str) -> None:
        array = (self._reference.example | self._reference.expected).get(name, np.zeros(0))
        is_nan = array != array
        error = self._errors.get(name, 0.0)
        scale = self._scales.get(name, 0.0)
        if array.size and is_nan.all():
            self._diagnostics.warn(f"The output '{name}' is all NaN, so matching it proves little.")
        elif name not in self._varying:
            self._diagnostics.warn(f"The output '{name}' is constant over all probes, so matching it proves little.")
        elif _GROSS_ERROR * scale < error <= ABSOLUTE:
            self._diagnostics.warn(
                f"The output '{name}' is no larger than {scale:.2g}, and the file's differs by {error:.2g}. "
                f"That passes only because no tolerance is below {ABSOLUTE:g}."
            )
