"""The way of a graph: optimise, lower, write, verify, publish."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from torchferry.core import staging
from torchferry.core.errors import ConversionError, MismatchError, UsageError
from torchferry.core.evidence import Evidence
from torchferry.core.interface import TO_NHWC, Interface, permuted
from torchferry.core.result import Journal, Result, conclude
from torchferry.graph import files
from torchferry.optimize import optimize
from torchferry.precision.request import Precision
from torchferry.precision.search import Search
from torchferry.runners.runner import Runner
from torchferry.targets.backend import Backend
from torchferry.verification import cases
from torchferry.verification.candidate import Candidate
from torchferry.verification.examination import examine
from torchferry.verification.verifier import Verifier

Attempt = Callable[[], Candidate]


@dataclass
class Order:
    """What to write, and what the user is willing to take."""

    path: Path
    backend: Backend
    accept_limits: bool = False
    keep_unverified: bool = False
    cases: Path | None = None
    precision: Precision | None = None

    def __post_init__(self) -> None:
        if self.precision and (self.cases or self.keep_unverified):
            raise UsageError("--save-cases and --keep-unverified are for float files, and not for --precision.")


@dataclass
class Delivery:
    order: Order
    stage: Path
    runner: Runner
    journal: Journal
    keep_cases: Callable[[Verifier | None], None]

    def deliver(self, attempt: Attempt, retries: Callable[[MismatchError], list[Attempt]] = lambda _: []) -> Result:
        """Publishes the first candidate that passes. `retries` gives further attempts, once the first has failed."""
        attempts, failures = [attempt], list[tuple[MismatchError, Candidate | None, Evidence]]()
        for make in attempts:
            candidate = None
            try:
                self._lower(candidate := make())
                return self._publish(candidate, self._write_and_verify(candidate))
            except MismatchError as error:
                self.order.backend.locate(error)
                attempts += [] if failures else retries(error)
                failures.append((error, candidate, copy.copy(self.journal.evidence)))
        failure, candidate, self.journal.evidence = failures[0]
        if candidate is None or not self.order.keep_unverified:
            self.journal.take_in(candidate.journal if candidate else Journal())
            if candidate is not None and self.order.backend.target is not None:
                failure.hint = failure.hint or "Nothing was written. To look into the file, pass --keep-unverified."
            raise failure
        candidate.journal.warn(f"NOT VERIFIED. {failure.message}")
        return self._publish(candidate, None)

    def _lower(self, candidate: Candidate) -> None:
        for model in filter(None, [candidate.model, candidate.twin] if self.order.backend.target else []):
            self.journal.stage("Lowering")
            if not candidate.imported:
                optimize(model)
            names = [str(port.name) for port in (*model.graph.inputs, *model.graph.outputs)]
            self.order.backend.lower(model, candidate.imported, candidate.journal)
            for port, name in zip((*model.graph.inputs, *model.graph.outputs), names):
                candidate.aliases[str(port.name)] = candidate.aliases.get(name, name)

    def _write_and_verify(self, candidate: Candidate) -> Verifier | None:
        backend, runnable = self.order.backend.twin or self.order.backend, candidate.twin or candidate.model
        while True:  # a probe may teach a limit, and it is the bytes that hold it that must pass
            limits, interface = list(candidate.plan.limits), self._interface(runnable, candidate, verified=True)
            with staging.writing(self.order.path):
                backend.write(runnable, self.stage, interface, self.runner)
            backend.check(self.stage, runnable)
            if candidate.reference is None:
                return None
            self.journal.stage("Verifying")
            verifier = Verifier(
                candidate, interface, self.runner, keeps_trials=bool(self.order.cases or self.order.precision)
            )
            examine(verifier, self.stage, self.journal.evidence)
            if limits == candidate.plan.limits:
                return verifier

    def _interface(self, model: ir.Model, candidate: Candidate, verified: bool) -> Interface:
        last, axes = self.order.backend.channels_last, candidate.plan.domain.axes
        inputs, outputs = (permuted(end(model), TO_NHWC if last else range(4)) for end in (files.inputs, files.outputs))
        hints = candidate.image, candidate.labels, axes.example, axes.ranges
        return Interface(inputs, outputs, candidate.plan.limits, verified, last, *hints, self.order.backend.caveat)

    def _publish(self, candidate: Candidate, verifier: Verifier | None) -> Result:
        backend, path = self.order.backend, self.order.path
        is_whole = not backend.twin and (not candidate.twin or candidate.twin_is_whole)
        interface = self._interface(candidate.model, candidate, bool(verifier and is_whole))
        if candidate.twin or not interface.verified:
            with staging.writing(path):
                backend.write(candidate.model, self.stage, interface, self.runner)
        if verifier and candidate.twin and is_whole:
            verifier.try_once(self.stage)
        if self.order.precision:
            if verifier is None or candidate.twin:
                raise ConversionError("Only a file that is itself verified in float32 can be narrowed.")
            with staging.writing(path):
                interface = Search(self.order.precision, backend, candidate.model, self.stage, verifier).run(
                    self.journal
                )
        self.keep_cases(None if candidate.twin else verifier)
        self.journal.take_in(candidate.journal)
        self.journal.notes += backend.advice(path, interface)
        if backend.suffix not in (None, *map(str.lower, path.suffixes)):
            self.journal.warn(
                f"Whatever its name says, {path.name} is a {backend.suffix} file. --to chooses the format."
            )
        return conclude(self.journal, interface, staging.publish(self.stage, path), verifier.checks if verifier else [])


@contextlib.contextmanager
def delivery(order: Order, journal: Journal) -> Iterator[Delivery]:
    """The runtime starts now, and loads while the caller records."""
    with (
        cases.keeping(order.cases, journal) as keep_cases,
        staging.staged(order.path, order.backend.is_folder) as stage,
        Runner(order.backend.runtime) as runner,
    ):
        yield Delivery(order, stage, runner, journal, keep_cases)
