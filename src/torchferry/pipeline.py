"""The way of a model: capture, optimise, lower, write, verify, publish."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from torchferry.capture.canonical import Captured, capture, study
from torchferry.capture.recording import Manner
from torchferry.core import contract, staging
from torchferry.core.errors import MismatchError
from torchferry.core.result import Check, Journal, Result
from torchferry.graph import files
from torchferry.lower import Target, legalise
from torchferry.optimize import optimize
from torchferry.runners.runner import Runner
from torchferry.sources.subject import Subject
from torchferry.targets import onnx
from torchferry.verification import pairing, state
from torchferry.verification.verifier import Verifier


@dataclass
class Order:
    """What to write, and what the user is willing to take."""

    path: Path
    target: Target
    accept_limits: bool = False
    keep_unverified: bool = False


def convert(subject: Subject, order: Order, stage: Path, runner: Runner) -> Result:
    journal, manners, first_failure = subject.journal, [Manner()], None
    state.settle(subject)
    for manner in manners:
        captured = None
        try:
            journal.stage("Recording")
            captured = capture(subject, manner, order.accept_limits)
            checks = _write_and_verify(subject, captured, order, stage, runner)
            return _publish(captured, order, stage, journal, checks, verified=captured.twin is None)
        except MismatchError as error:
            if first_failure is None:
                first_failure = error, captured
                manners += _other_manners(subject, error)
    assert first_failure is not None
    failure, captured = first_failure
    if not order.keep_unverified or captured is None:
        failure.hint = failure.hint or "Nothing was written. To look into the file anyway, pass --keep-unverified."
        raise failure
    captured.journal.warn(f"NOT VERIFIED. {failure.message}")
    return _publish(captured, order, stage, journal, [], verified=False)


def verify(subject: Subject, samples: Sequence[Any], path: Path, model: ir.Model, runner: Runner) -> Result:
    journal, inputs, outputs = subject.journal, files.inputs(model), files.outputs(model)
    paired = pairing.pair(inputs, list(subject.example), "input")
    subject.axes = pairing.declared_axes(inputs, paired, subject)
    subject.add_samples(samples)
    state.settle(subject)
    journal.stage("Recording")
    plan = study(subject)
    plan.adopt(contract.read_valid_for(model.metadata_props, path))
    journal.stage("Verifying")
    verifier = Verifier(subject, runner, paired, pairing.pair(outputs, subject.output_names, "output"), journal)
    verifier.verify(path, plan)
    return Result(
        [str(path)],
        True,
        inputs,
        outputs,
        plan.limits,
        journal.repairs,
        journal.warnings,
        verifier.checks,
        journal.notes,
    )


def _other_manners(subject: Subject, error: MismatchError) -> list[Manner]:
    """A failed probe first feeds another recording."""
    ones = tuple(name for name, size in (error.sizes or {}).items() if (size == 1) != (subject.axes.example[name] == 1))
    return [Manner(exporting=False), *([Manner(exporting=False, ones=ones)] if ones else [])]


def _write_and_verify(subject: Subject, captured: Captured, order: Order, stage: Path, runner: Runner) -> list[Check]:
    subject.journal.stage("Optimising")
    for model in filter(None, [captured.model, captured.twin]):
        optimize(model)
        legalise(model, order.target)
    runnable, limits = captured.twin or captured.model, None
    while limits != captured.plan.limits:  # a probe may teach a limit, and it is the bytes that hold it that must pass
        limits = list(captured.plan.limits)
        _write(runnable, captured, stage, verified=True)
        onnx.check(stage)
        subject.journal.stage("Verifying")
        inputs, outputs = (
            {port["name"]: port["name"] for port in each(runnable)} for each in (files.inputs, files.outputs)
        )
        verifier = Verifier(subject, runner, inputs, outputs, captured.journal)
        verifier.verify(stage, captured.plan)
    if captured.twin:
        captured.journal.warn(
            "No runtime here has the custom nodes, so only the rest was checked, with PyTorch's results in their place."
        )
    return verifier.checks


def _write(model: ir.Model, captured: Captured, stage: Path, verified: bool) -> None:
    model.metadata_props[contract.METADATA_KEY] = contract.write_metadata(captured.plan.limits, verified)
    with staging.writing(stage):
        onnx.write(model, stage)


def _publish(
    captured: Captured, order: Order, stage: Path, journal: Journal, checks: list[Check], verified: bool
) -> Result:
    if not verified:
        _write(captured.model, captured, stage, verified)
    model, more = captured.model, captured.journal
    return Result(
        staging.publish(stage, order.path), verified, files.inputs(model), files.outputs(model), captured.plan.limits,
        journal.repairs + more.repairs, journal.warnings + more.warnings, checks, journal.notes,
    )  # fmt: skip
