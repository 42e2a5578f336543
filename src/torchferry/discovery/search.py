"""Drives the search for a checkpoint's model, which runs in a child process.

The child is asked to try one candidate at a time. If it dies or hangs, that candidate is passed over, and a new child
takes up the search.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime

#: The child limits each of its steps itself. This is for one that holds the interpreter, so that it cannot.
_PATIENCE = 300
#: How many candidates of one round are tried. They are in the order of their likeness to the checkpoint.
_MAX_CANDIDATES = 80


@dataclass
class Job:
    """What the child needs to know."""

    FILE_NAME: ClassVar = "job.pickle"

    checkpoint: Path
    #: The folder to search, or None for the zoos.
    repo: Path | None
    #: The MODEL, if the user named it and only its arguments are sought.
    model: str | None
    #: The user's --arg, as a recipe holds them, and their --path, --weights-key, --ignore-key and --input.
    arguments: dict[str, Any]
    paths: Sequence[Path]
    weights_key: str | None
    ignored: Sequence[str]
    example: Any
    #: The most bytes that the child may hold.
    memory: int


@dataclass
class Report:
    """What became of one candidate."""

    label: str
    is_class: bool = False
    fits: bool = False
    #: Whether other arguments might make it fit.
    is_solvable: bool = False
    #: For one that was built and does not fit: by how much, and in which keys.
    distance: float = math.inf
    differences: str | None = None
    #: Why it could not be imported or built.
    problem: str | None = None


@dataclass
class Findings:
    """What a whole search found, from which `opening.py` makes options or an error."""

    reports: list[Report] = field(default_factory=list)
    #: The fields of a `Decision`, or `undecided` and `choices`. It is None if nothing fits.
    verdict: dict[str, Any] | None = None
    #: Whether the repo was too large to read or to try in full.
    is_partial: bool = False
    #: The config files that could not be read, by their real paths, each with the reason.
    unreadable_configs: dict[str, str] = field(default_factory=dict)


def run(job: Job, diagnostics: Diagnostics) -> Findings:
    diagnostics.stage("Reading the checkpoint and the code")
    # `batch` watches what this process reads, and cannot see into the child.
    sys.audit("torchferry.search", job.checkpoint, job.repo)
    findings = Findings()
    with _open_child(job) as child:
        plan = child.ask("plan")
        findings.is_partial = not plan["is_complete"]
        findings.unreadable_configs = plan["unreadable_configs"]
        for round_index, labels in enumerate(plan["rounds"]):
            findings.is_partial |= len(labels) > _MAX_CANDIDATES
            findings.reports += _try_round(child, round_index, labels[:_MAX_CANDIDATES], diagnostics)
            if any(report.fits for report in findings.reports):
                diagnostics.stage("Checking what the weights do not show")
                findings.verdict = child.ask("decide")
                break
    findings.reports += [Report(label, problem=problem) for label, problem in plan["unreadable"].items()]
    return findings


def _try_round(child: _Child, round_index: int, labels: Sequence[str], diagnostics: Diagnostics) -> list[Report]:
    """Screens every candidate, and then solves for the arguments of those that do not fit, the nearest first."""
    reports = []
    for index, label in enumerate(labels):
        diagnostics.stage(f"Trying {label}, candidate", index, len(labels))
        reports.append(child.try_candidate("screen", label, round_index, index))
    unsolved = [index for index, report in enumerate(reports) if report.is_solvable]
    for done, index in enumerate(sorted(unsolved, key=lambda index: reports[index].distance)):
        diagnostics.stage(f"Solving for the arguments of {labels[index]}, candidate", done, len(unsolved))
        reports[index] = child.try_candidate("solve", labels[index], round_index, index)
    return reports


class _Child:
    """The child process, which is started again after a crash."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._runner = Runner(runtime, _PATIENCE)
        #: The candidates that fit. A new child has to find that out again.
        self._fitting: list[dict[str, Any]] = []

    def try_candidate(self, step: str, label: str, round_index: int, index: int) -> Report:
        request: dict[str, Any] = {"step": step, "round_index": round_index, "index": index}
        try:
            report = Report(**self.ask(**request))
        except RuntimeFailure as failure:
            return Report(label, is_class=True, problem=failure.message)
        if report.fits:
            self._fitting.append(request)
        return report

    def ask(self, step: str, **arguments: Any) -> dict[str, Any]:
        if not self._runner.is_alive:
            self._runner = Runner(self._runtime, _PATIENCE)
            for request in self._fitting:
                self._runner.ask(**request)
        reply = self._runner.ask(step=step, **arguments)
        if "usage" in reply:
            raise UsageError(reply["usage"], hint=reply["hint"])
        return reply

    def close(self) -> None:
        self._runner.close()


@contextlib.contextmanager
def _open_child(job: Job) -> Iterator[_Child]:
    with tempfile.TemporaryDirectory(prefix="torchferry-search-") as folder:
        scratch = Path(folder).resolve()
        (scratch / Job.FILE_NAME).write_bytes(pickle.dumps(job))
        environment = {
            "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry),
            "TMPDIR": str(scratch),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch),
            "HF_HUB_OFFLINE": "1",  # so that it fails at once, and does not retry
            "MPLBACKEND": "Agg",
        }
        command = [sys.executable, "-P", "-m", "torchferry.discovery.worker", str(scratch)]
        with contextlib.closing(_Child(Runtime("The search", command, environment))) as child:
            yield child
