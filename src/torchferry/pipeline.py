"""The way of a graph: optimise, lower, write, verify, publish."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from torchferry.core import contract, staging
from torchferry.core.contract import Interface
from torchferry.core.errors import MismatchError
from torchferry.core.result import Check, Journal, Result
from torchferry.graph import files
from torchferry.lower.legaliser import source_line
from torchferry.optimize import optimize
from torchferry.runners.runner import Runner
from torchferry.targets.backend import Backend
from torchferry.verification.candidate import Candidate, Standard
from torchferry.verification.verifier import Verifier

Attempt = Callable[[], Candidate]


@dataclass
class Order:
    """What to write, and what the user is willing to take."""

    path: Path
    backend: Backend
    accept_limits: bool = False
    keep_unverified: bool = False


@dataclass
class Delivery:
    order: Order
    stage: Path
    runner: Runner
    journal: Journal

    def deliver(self, attempt: Attempt, retries: Callable[[MismatchError], list[Attempt]] = lambda _: []) -> Result:
        """Publishes the first candidate that passes. `retries` gives further attempts, once the first has failed."""
        attempts, failures = [attempt], list[tuple[MismatchError, Candidate | None]]()
        for make in attempts:
            candidate = None
            try:
                self._lower(candidate := make())
                checks = self._write_and_verify(candidate)
                return self._publish(candidate, checks, verified=bool(checks) and candidate.twin is None)
            except MismatchError as error:
                self._locate(error)
                attempts += [] if failures else retries(error)
                failures.append((error, candidate))
        failure, candidate = failures[0]
        if candidate is None or not self.order.keep_unverified:
            if candidate is not None and self.order.backend.target is not None:
                failure.hint = failure.hint or "Nothing was written. To look into the file, pass --keep-unverified."
            raise failure
        candidate.journal.warn(f"NOT VERIFIED. {failure.message}")
        return self._publish(candidate, [], verified=False)

    def _lower(self, candidate: Candidate) -> None:
        for model in filter(None, [candidate.model, candidate.twin] if self.order.backend.target else []):
            self.journal.stage("Lowering")
            if not candidate.imported:
                optimize(model)
            names = [str(port.name) for port in (*model.graph.inputs, *model.graph.outputs)]
            self.order.backend.lower(model, candidate.imported, candidate.journal)
            for port, name in zip((*model.graph.inputs, *model.graph.outputs), names):
                candidate.aliases[str(port.name)] = candidate.aliases.get(name, name)

    def _write_and_verify(self, candidate: Candidate) -> list[Check]:
        while True:  # a probe may teach a limit, and it is the bytes that hold it that must pass
            limits, runnable = list(candidate.plan.limits), candidate.twin or candidate.model
            interface = self._write(runnable, candidate, verified=True)
            self.order.backend.check(self.stage, runnable)
            if candidate.reference is None:
                return []
            self.journal.stage("Verifying")
            checks = Verifier(candidate, interface, self.runner).verify(self.stage)
            if limits == candidate.plan.limits:
                return checks

    def _interface(self, model: ir.Model, candidate: Candidate, verified: bool) -> Interface:
        last, plan = self.order.backend.channels_last, candidate.plan
        inputs, outputs = (
            contract.permuted(ports(model), contract.TO_NHWC if last else range(4))
            for ports in (files.inputs, files.outputs)
        )
        return Interface(inputs, outputs, plan.limits, verified, last, plan.domain.axes.example)

    def _write(self, model: ir.Model, candidate: Candidate, verified: bool) -> Interface:
        interface = self._interface(model, candidate, verified)
        with staging.writing(self.order.path):
            self.order.backend.write(model, self.stage, interface, self.runner)
        return interface

    def _locate(self, error: MismatchError) -> None:
        if node := self.order.backend.culprit(error.message):
            error.where = f"{source_line(node) or ''} (node '{node.name}')".strip()
            if error.changed_axes:
                axes = " and ".join(map(repr, error.changed_axes))
                error.hint = f"That node cannot follow {axes}. Leave that out of --dynamic, to fix its size."

    def _publish(self, candidate: Candidate, checks: list[Check], verified: bool) -> Result:
        interface = (self._interface if verified else self._write)(candidate.model, candidate, verified)
        return _result(candidate, interface, staging.publish(self.stage, self.order.path), checks, self.journal)


@contextlib.contextmanager
def delivery(order: Order, journal: Journal) -> Iterator[Delivery]:
    """The runtime starts now, and loads while the caller records."""
    with staging.staged(order.path, order.backend.is_folder) as stage, Runner(order.backend.runtime) as runner:
        yield Delivery(order, stage, runner, journal)


def verify(standard: Standard, interface: Interface, path: Path, runner: Runner, journal: Journal) -> Result:
    journal.stage("Verifying")
    checks = Verifier(standard, interface, runner).verify(path)
    return _result(standard, dataclasses.replace(interface, verified=True), [str(path)], checks, journal)


def _result(
    standard: Standard, interface: Interface, paths: list[str], checks: list[Check], journal: Journal
) -> Result:
    own = standard.journal
    result = Result(paths, bool(interface.verified), interface.inputs, interface.outputs, standard.plan.limits)
    result.repairs, result.warnings = journal.repairs + own.repairs, journal.warnings + own.warnings
    result.checks, result.notes, result.seconds = checks, journal.notes + own.notes, journal.seconds
    return result
