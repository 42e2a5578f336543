"""Lowering, writing, verifying, narrowing and publishing a candidate."""

from __future__ import annotations

import onnx_ir as ir

from torchferry.core import staging
from torchferry.core.diagnostics import make_result
from torchferry.core.errors import ConversionError
from torchferry.core.interface import TO_NHWC, Interface, permute_ports
from torchferry.core.result import Result
from torchferry.delivery.order import Delivery
from torchferry.graph import files
from torchferry.optimize import optimize
from torchferry.quantize.search import PrecisionSearch
from torchferry.targets.backend import Backend
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.diagnosis import verify_and_diagnose
from torchferry.verification.verifier import Verifier


def lower(job: Delivery, candidate: CapturedGraph) -> None:
    for model in filter(None, [candidate.model, candidate.stand_in] if job.order.backend.target else []):
        job.diagnostics.stage("Lowering")
        if not candidate.imported:
            optimize(model)
        names = [str(port.name) for port in (*model.graph.inputs, *model.graph.outputs)]
        job.order.backend.lower(model, candidate.imported, candidate.diagnostics)
        for port, name in zip((*model.graph.inputs, *model.graph.outputs), names):
            candidate.aliases[str(port.name)] = candidate.aliases.get(name, name)


def write_and_verify(job: Delivery, candidate: CapturedGraph) -> Verifier | None:
    """Where the file itself cannot be run or foretold, its twin is. None if there is nothing to hold it against."""
    backend, runnable = job.order.backend.twin or job.order.backend, candidate.stand_in or candidate.model
    while True:  # a probe may teach a limit, and it is the bytes that hold it that must pass
        limits, interface = list(candidate.plan.limits), _write(job, backend, runnable, candidate, verified=True)
        backend.check(job.stage, runnable)
        if candidate.reference is None:
            return None
        job.diagnostics.stage("Verifying")
        verifier = Verifier(candidate, interface, job.runner, keeps_trials=bool(job.order.cases or job.order.precision))
        verify_and_diagnose(verifier, job.stage, job.diagnostics.evidence)
        if limits == candidate.plan.limits:
            return verifier


def finish(job: Delivery, candidate: CapturedGraph, verifier: Verifier | None) -> Interface:
    """Leaves the file to publish on the stage: the verified one, its twin's original, or a narrower one."""
    order, is_itself = job.order, not (candidate.stand_in or job.order.backend.twin)
    if order.precision and not (verifier and is_itself):
        raise ConversionError("Only a file that is itself verified in float32 can be narrowed.")
    if order.precision and verifier:
        with staging.writing(order.path):
            return PrecisionSearch(order.precision, order.backend, candidate.model, job.stage, verifier).run(
                job.diagnostics
            )
    if verifier and is_itself:
        return verifier.interface
    is_whole = verifier is not None and candidate.stand_in_is_complete and not order.backend.twin
    interface = _write(job, order.backend, candidate.model, candidate, is_whole)
    if verifier and is_whole:
        verifier.try_once(job.stage)
    return interface


def publish(job: Delivery, candidate: CapturedGraph, verifier: Verifier | None, interface: Interface) -> Result:
    backend, path, diagnostics = job.order.backend, job.order.path, job.diagnostics
    job.keep_cases(None if candidate.stand_in else verifier)
    job.runner.close()  # Windows renames no file that is open
    diagnostics.merge(candidate.diagnostics)
    diagnostics.notes += backend.advice(path, interface)
    if backend.suffix not in (None, *map(str.lower, path.suffixes)):
        diagnostics.warn(f"Whatever its name says, {path.name} is a {backend.suffix} file. --to chooses the format.")
    return make_result(diagnostics, interface, staging.publish(job.stage, path), verifier.checks if verifier else [])


def _write(job: Delivery, backend: Backend, model: ir.Model, candidate: CapturedGraph, verified: bool) -> Interface:
    last, axes = job.order.backend.channels_last, candidate.plan.domain.axes
    inputs, outputs = (
        permute_ports(end(model), TO_NHWC if last else range(4)) for end in (files.inputs, files.outputs)
    )
    hints = candidate.image, candidate.labels, axes.example, axes.ranges
    interface = Interface(inputs, outputs, candidate.plan.limits, verified, last, *hints, job.order.backend.caveat)
    with staging.writing(job.order.path):
        backend.write(model, job.stage, interface, job.runner)
    return interface
