"""Verifies a file, and looks further: into a mismatch, and for a report."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.evidence import Evidence, Parting
from torchferry.core.reference import Rejected
from torchferry.runners import tracing
from torchferry.verification import parting, values
from torchferry.verification.verifier import Trial, Verifier


def examine(verifier: Verifier, path: Path, evidence: Evidence) -> None:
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
            error.message = f"{error.message} {parting.describe(found, evidence.layers)}".strip()
            error.where = found and found["where"]
        raise
    if evidence.is_wanted:
        _look_inside(verifier, verifier.trials[0], path, None, evidence)


def _look_inside(
    verifier: Verifier, trial: Trial, path: Path, output: str | None, evidence: Evidence
) -> Parting | None:
    probe, reference, found = trial.probe, verifier.reference, None
    evidence.probe, evidence.layers = probe.label, []
    evidence.outputs = {name: ((probe.feed | probe.expected)[name], got) for name, got in trial.got.items()}
    with contextlib.suppress(ConversionError, Rejected):  # the verdict stands without it
        random = np.random.default_rng(7)
        nudged = reference.steps({name: values.nudged(array, random) for name, array in probe.feed.items()})
        theirs = tracing.steps(path, verifier.runner, verifier.as_fed(probe))
        evidence.layers, found = parting.compare(reference.steps(probe.feed), nudged, theirs, trial.got, output)
    return found
