"""The way of a graph: make, lower, write, verify, publish; and what is tried when it does not match."""

from __future__ import annotations

import copy
from collections.abc import Callable

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError
from torchferry.core.evidence import Evidence
from torchferry.core.result import Result
from torchferry.delivery import stages
from torchferry.delivery.order import Delivery
from torchferry.verification.captured_graph import CapturedGraph

#: Records a model, or reads a file.
Attempt = Callable[[], CapturedGraph]


def deliver(
    job: Delivery, attempt: Attempt, retries: Callable[[MismatchError], list[Attempt]] = lambda _: []
) -> Result:
    """Publishes the first candidate that passes. `retries` gives further attempts, once the first has failed."""
    attempts, failures = [attempt], list[tuple[MismatchError, CapturedGraph | None, Evidence]]()
    for make in attempts:
        candidate = None
        try:
            candidate = make()
            stages.lower(job, candidate)
            verifier = stages.write_and_verify(job, candidate)
            interface = stages.finish(job, candidate, verifier)
            return stages.publish(job, candidate, verifier, interface)
        except MismatchError as error:
            job.order.backend.locate(error)
            attempts += [] if failures else retries(error)
            failures.append((error, candidate, copy.copy(job.diagnostics.evidence)))

    failure, candidate, job.diagnostics.evidence = failures[0]
    if candidate is not None and job.order.keep_unverified:
        candidate.diagnostics.warn(f"NOT VERIFIED. {failure.message}")
        return stages.publish(job, candidate, None, stages.finish(job, candidate, None))
    job.diagnostics.merge(candidate.diagnostics if candidate else Diagnostics())
    if candidate is not None and job.order.backend.target is not None:
        failure.hint = failure.hint or "Nothing was written. To look into the file, pass --keep-unverified."
    raise failure
