"""Compares a file's outputs on one probe with the reference's, and runs the reference again as often as that takes.

A mismatch is the file's fault only if the reference itself has one answer. So a comparison goes through these steps,
and stops as soon as all outputs pass:

1. The smallest tolerance, which costs no further run.
2. Variants of the reference that round differently or break ties differently, one at a time (see `tolerance`).
3. Elements on which those variants disagree with each other are *skipped*. On ordinary probes that is only where many
   scores tie. At an edge it is wherever the reference is ill-conditioned: a normalization of a flat frame divides
   rounding noise by rounding noise, and PyTorch's answer is then no better than any other.

At an edge, elements for which the reference gives no finite number are skipped from the start. Nothing is skipped
without a record in `Comparison.skipped`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from torchferry.core.arrays import Outputs
from torchferry.verification import tolerance
from torchferry.verification.probes import Probe
from torchferry.verification.reference import Reference
from torchferry.verification.tolerance import Tolerance, Verdict

_ILL_CONDITIONED = "where the model is ill-conditioned"


class Comparison:
    """The judgement of one probe. The `Verifier` makes one for each. All outputs have the reference's names."""

    def __init__(self, reference: Reference, probe: Probe, got: Outputs, tolerances: Mapping[str, Tolerance]) -> None:
        self._reference = reference
        self._probe = probe
        self._got = got
        self._tolerances = tolerances
        self._in_example = reference.example | reference.expected
        #: What the file is held against: the probe's outputs, or a variant that has the file's shapes.
        self._expected = probe.tensors()
        #: The outputs of the variants that have been run.
        self.perturbed_runs: list[Outputs] = []
        self._tie_broken: list[Outputs] = []
        self._noisy_runs: list[Outputs] = []
        #: For each output, the elements that are not compared.
        self._masks: dict[str, np.ndarray] = {}
        #: For each output of which something was skipped, a sentence that says what and why.
        self.skipped: dict[str, str] = {}
        #: The verdict for each output that was compared, or None if a shape is wrong.
        self.verdicts: dict[str, Verdict] | None = None
        #: Whether the file has the shapes of a variant only, as when a score on a threshold adds a result.
        self.has_other_shapes = False

    @property
    def passed(self) -> bool:
        return _all_passed(self.verdicts)

    def run(self, before_variants: Callable[[], None]) -> None:
        """Sets `verdicts`. `before_variants` is called if the first step does not settle it."""
        if self._probe.is_edge:
            self._skip_non_finite()
        self.verdicts = self._judge(self._got, self._expected)
        if self.passed:
            return
        before_variants()
        self._run_variants()
        if self.passed:
            return
        if self._probe.is_edge:
            self._skip_ill_conditioned()
        else:
            self._skip_open_ties()

    def accepts(self, outputs: Outputs) -> bool:
        """Whether other outputs pass in place of the file's, with the variants that have been run."""
        return _all_passed(self._judge(outputs, self._expected))

    def largest_movement(self, name: str) -> float:
        """Returns how far any element of an output moved in the variants. A change of its shape is infinite."""
        expected = self._expected[name]
        largest = 0.0
        for variant in self._variants(name):
            if variant.shape != expected.shape:
                return np.inf
            largest = max(largest, float(tolerance.distance(variant, expected).max(initial=0)))
        return largest

    def _run_variants(self) -> None:
        """Stops at the first variant with which all outputs pass."""
        feed = self._probe.feed
        reference = self._reference
        sources = [(reference.ulp_perturbed, self.perturbed_runs), (reference.with_ties_broken, self._tie_broken)]
        if self._probe.is_edge:
            sources.insert(0, (reference.with_rounding_noise, self.perturbed_runs))
        sources.insert(0, (reference.with_quantization_noise, self._noisy_runs))
        for run_variants, collected in sources:
            for outputs in run_variants(feed):
                variant = feed | outputs
                collected.append(variant)
                self.verdicts = self._judge(self._got, self._expected)
                if self.verdicts is None:
                    against_variant = self._judge(self._got, variant)
                    if _all_passed(against_variant):
                        self.verdicts = against_variant
                        self.has_other_shapes = True
                if self._probe.is_edge and not self.passed:
                    self._skip_within_movement()
                if self.passed:
                    return

    def _judge(self, got: Outputs, expected: Outputs) -> dict[str, Verdict] | None:
        if any(array.shape != expected[name].shape for name, array in got.items()):
            return None
        verdicts = {}
        for name, array in got.items():
            mask = self._masks.get(name)
            if mask is not None and mask.shape == array.shape:
                array = np.where(mask, expected[name], array)
            verdicts[name] = self._tolerances[name].judge(
                array,
                expected[name],
                perturbed=[outputs[name] for outputs in self.perturbed_runs],
                tie_broken=[outputs[name] for outputs in self._tie_broken],
                noisy=[outputs[name] for outputs in self._noisy_runs],
            )
        return verdicts

    def _variants(self, name: str) -> list[np.ndarray]:
        return [outputs[name] for outputs in (*self.perturbed_runs, *self._tie_broken)]

    def _failing_outputs(self) -> list[str]:
        return [name for name, verdict in (self.verdicts or {}).items() if not verdict.passed]

    def _skip(self, name: str, mask: np.ndarray, reason: str) -> None:
        if not mask.any():
            return
        self._masks[name] = mask | self._masks.get(name, False)
        self.skipped[name] = f"{self._masks[name].sum()} of {mask.size} elements of '{name}', {reason}."

    def _skip_non_finite(self) -> None:
        """An output that has infinities or NaNs for the example too may have them on purpose, and keeps them."""
        for name in self._got:
            if np.isfinite(self._in_example[name]).all():
                self._skip(name, ~np.isfinite(self._expected[name]), "where the model's are not finite")

    def _skip_open_ties(self) -> None:
        for name in self._failing_outputs():
            tie_broken = [outputs[name] for outputs in self._tie_broken]
            mask = tolerance.open_by_ties(self._got[name], self._expected[name], tie_broken)
            self._skip(name, mask, "which depend on how the ties among many scores are broken")
        self.verdicts = self._judge(self._got, self._expected)

    def _skip_within_movement(self) -> None:
        """Skips the failing outputs that are no further off than the reference's own rounding takes them."""
        for name in self._failing_outputs():
            expected = self._expected[name]
            perturbed = [outputs[name] for outputs in self.perturbed_runs]
            movement = tolerance.common_movement(expected, perturbed, self._in_example[name])
            error = tolerance.distance(self._got[name], expected)[np.isfinite(expected)].max(initial=0)
            if movement and error <= tolerance.ROUNDING_FACTOR * movement:
                self._skip(name, np.ones(expected.shape, bool), _ILL_CONDITIONED)
                self.verdicts = self._judge(self._got, self._expected)

    def _skip_ill_conditioned(self) -> None:
        reshaped = [
            name
            for name in self._got
            if any(variant.shape != self._expected[name].shape for variant in self._variants(name))
        ]
        if reshaped:
            self.skipped = {
                reshaped[0]: f"All outputs, as the shape of the model's '{reshaped[0]}' depends on rounding."
            }
            self.verdicts = {}
            return
        for name in self._failing_outputs():
            mask = tolerance.ill_conditioned(self._expected[name], self._variants(name), self._in_example[name])
            self._skip(name, mask, _ILL_CONDITIONED)
        self.verdicts = self._judge(self._got, self._expected)


def _all_passed(verdicts: Mapping[str, Verdict] | None) -> bool:
    return verdicts is not None and all(verdict.passed for verdict in verdicts.values())
