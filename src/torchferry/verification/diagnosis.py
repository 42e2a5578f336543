"""Verifies a file, and then compares it layer by layer: to explain a mismatch, or to fill a report."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from torchferry.core.errors import ConversionError, InputRejected, MismatchError
from torchferry.core.evidence import Divergence, Evidence
from torchferry.runtimes import tracing
from torchferry.verification import divergence, probe_values
from torchferry.verification.verifier import ProbeResult, Verifier


def verify_and_diagnose(verifier: Verifier, path: Path, evidence: Evidence) -> None:
    """Verifies the file and fills `evidence`. A MismatchError then also says where the values first diverge."""
    evidence.interface = verifier.interface
    evidence.runtime = verifier.runner.name
    evidence.checks = verifier.checks  # the same list, which grows with each probe
    try:
        verifier.verify(path)
    except MismatchError as error:
        _explain(error, verifier, path, evidence)
        raise
    finally:
        evidence.largest_error = verifier.largest_error

    if evidence.is_wanted:
        example_result = verifier.probe_results[0]
        _compare_layers(verifier, example_result, path, None, evidence)


def _explain(error: MismatchError, verifier: Verifier, path: Path, evidence: Evidence) -> None:
    """Adds what can be found out about the cause to the error."""
    verifier.runner.run_in_background(lambda: None).result()  # waits for a later probe, which may still be running
    if error.output is None:  # the file failed in another way than by a wrong output
        return

    failed_result = verifier.all_results[-1]
    found = _compare_layers(verifier, failed_result, path, error.output, evidence)
    error.first_wrong = found
    error.message = f"{error.message} {divergence.describe(found, evidence.layers)}".strip()
    error.where = found["where"] if found else None


def _compare_layers(
    verifier: Verifier, result: ProbeResult, path: Path, output: str | None, evidence: Evidence
) -> Divergence | None:
    """Compares the activations of one probe that lead to `output`, or to any output, and stores them as evidence."""
    probe = result.probe
    expected = probe.tensors()
    evidence.probe = probe.label
    evidence.layers = []
    evidence.outputs = {name: (expected[name], got) for name, got in result.got.items()}

    perturbed_feed = probe_values.ulp_perturbed_feed(probe.feed, np.random.default_rng(7))
    try:
        perturbed = verifier.reference.activations(perturbed_feed)
        in_file = tracing.activations(path, verifier.runner, verifier.file_feed(probe))
        activations = verifier.reference.activations(probe.feed)
    except (ConversionError, InputRejected):  # the verdict stands without a diagnosis
        return None
    evidence.layers, found = divergence.compare(activations, perturbed, in_file, result.got, output)
    return found
