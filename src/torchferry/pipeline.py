"""The way of a graph: optimise, lower, write, verify, publish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from torchferry.core import contract, staging
from torchferry.core.errors import MismatchError
from torchferry.core.result import Check, Journal, Result
from torchferry.graph import files
from torchferry.lower import Target, legalise
from torchferry.optimize import optimize
from torchferry.runners.runner import Runner
from torchferry.targets import onnx
from torchferry.verification.candidate import Candidate
from torchferry.verification.verifier import Verifier

Attempt = Callable[[], Candidate]


@dataclass
class Order:
    """What to write, and what the user is willing to take. Without a target, a graph keeps its opset."""

    path: Path
    target: Target | None
    accept_limits: bool = False
    keep_unverified: bool = False


def deliver(
    attempt: Attempt,
    order: Order,
    stage: Path,
    runner: Runner,
    journal: Journal,
    retries: Callable[[MismatchError], list[Attempt]] = lambda _: [],
) -> Result:
    """Publishes the first candidate that passes. `retries` gives further attempts, once the first has failed."""
    attempts, failures = [attempt], list[tuple[MismatchError, Candidate | None]]()
    for make in attempts:
        candidate = None
        try:
            candidate = make()
            _lower(candidate, order.target, journal)
            checks = _write_and_verify(candidate, stage, runner, journal)
            return _publish(candidate, order, stage, journal, checks, verified=bool(checks) and candidate.twin is None)
        except MismatchError as error:
            attempts += [] if failures else retries(error)
            failures.append((error, candidate))
    failure, candidate = failures[0]
    if candidate is None or not order.keep_unverified:
        if candidate is not None and order.target is not None:
            failure.hint = "Nothing was written. To look into the file, pass --keep-unverified."
        raise failure
    candidate.journal.warn(f"NOT VERIFIED. {failure.message}")
    return _publish(candidate, order, stage, journal, [], verified=False)


def verify(candidate: Candidate, path: Path, runner: Runner, journal: Journal) -> Result:
    journal.stage("Verifying")
    return _result(candidate, [str(path)], True, Verifier(candidate, runner).verify(path), journal)


def _lower(candidate: Candidate, target: Target | None, journal: Journal) -> None:
    for model in filter(None, [candidate.model, candidate.twin] if target else []):
        journal.stage("Lowering")
        if not candidate.imported:
            optimize(model)
        assert target is not None
        legalise(model, target, candidate.imported)


def _write_and_verify(candidate: Candidate, stage: Path, runner: Runner, journal: Journal) -> list[Check]:
    while True:  # a probe may teach a limit, and it is the bytes that hold it that must pass
        limits, runnable = list(candidate.plan.limits), candidate.twin or candidate.model
        _write(runnable, candidate, stage, verified=True)
        onnx.check(stage, runnable)
        if candidate.reference is None:
            return []
        journal.stage("Verifying")
        checks = Verifier(candidate, runner).verify(stage)
        if limits == candidate.plan.limits:
            return checks


def _write(model: ir.Model, candidate: Candidate, stage: Path, verified: bool) -> None:
    model.metadata_props[contract.METADATA_KEY] = contract.write_metadata(candidate.plan.limits, verified)
    with staging.writing(stage):
        onnx.write(model, stage)


def _publish(
    candidate: Candidate, order: Order, stage: Path, journal: Journal, checks: list[Check], verified: bool
) -> Result:
    if not verified:
        _write(candidate.model, candidate, stage, verified)
    return _result(candidate, staging.publish(stage, order.path), verified, checks, journal)


def _result(candidate: Candidate, paths: list[str], verified: bool, checks: list[Check], journal: Journal) -> Result:
    model, own = candidate.model, candidate.journal
    result = Result(paths, verified, files.inputs(model), files.outputs(model), candidate.plan.limits, checks=checks)
    result.repairs, result.warnings, result.notes = (
        journal.repairs + own.repairs,
        journal.warnings + own.warnings,
        journal.notes,
    )
    result.seconds = journal.seconds
    return result
