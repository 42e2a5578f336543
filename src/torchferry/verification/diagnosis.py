"""Verifies a file, and looks further: into a mismatch, and for a report."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from torchferry.core.errors import ConversionError, InputRejected, MismatchError
from torchferry.core.evidence import Divergence, Evidence
from torchferry.runtimes import tracing
from torchferry.verification import divergence, probe_values
from torchferry.verification.verifier import ProbeResult, Verifier


def verify_and_diagnose(verifier: Verifier, path: Path, evidence: Evidence) -> None:
    """Raises MismatchError, which then says where the values first part."""
    evidence.interface, evidence.runtime, evidence.checks = verifier.interface, verifier.runner.name, verifier.checks
    try:
        verifier.verify(path)
    except MismatchError as error:
        verifier.runner.later(lambda: None).result()  # a later probe may still be running
        if verifier.interface.precision and error.output is not None:
            error.hint = "It was narrowed with --precision, and `verify` holds every file to the limits of float32."
        elif error.output is not None:
            error.first_wrong = found = _look_inside(verifier, verifier.trials[-1], path, error.output, evidence)
            error.message = f"{error.message} {divergence.describe(found, evidence.layers)}".strip()
            error.where = found and found["where"]
        raise
    if evidence.is_wanted:
        _look_inside(verifier, verifier.trials[0], path, None, evidence)


def _look_inside(
    verifier: Verifier, trial: ProbeResult, path: Path, output: str | None, evidence: Evidence
) -> Divergence | None:
    probe, reference, found = trial.probe, verifier.reference, None
    evidence.probe, evidence.layers = probe.label, []
    evidence.outputs = {name: ((probe.feed | probe.expected)[name], got) for name, got in trial.got.items()}
    with contextlib.suppress(ConversionError, InputRejected):  # the verdict stands without it
        random = np.random.default_rng(7)
        nudged = reference.activations(
            {name: probe_values.ulp_perturbed(array, random) for name, array in probe.feed.items()}
        )
        theirs = tracing.activations(path, verifier.runner, verifier.as_fed(probe))
        evidence.layers, found = divergence.compare(
            reference.activations(probe.feed), nudged, theirs, trial.got, output
        )
    return found
