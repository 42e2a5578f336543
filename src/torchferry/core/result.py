"""What a conversion or a verification reports."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torchferry.core.evidence import Check, Evidence
from torchferry.core.interface import Interface, Limit, Narrowing, Port


@dataclass
class Result:
    """The outcome of a job. Its attributes are the fields of `--json`, with the same plain values."""

    files: list[str]
    verified: bool
    inputs: list[Port]
    outputs: list[Port]
    valid_for: list[Limit] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    precision: Narrowing | None = None


@dataclass
class Journal:
    """What the stages tell the user while they work. Each thing is said once."""

    #: It may also be told how much of how much is done.
    stage: Callable[..., None] = lambda *_: None
    repairs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)

    _start: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def take_in(self, other: Journal) -> None:
        for mine, theirs in (self.repairs, other.repairs), (self.warnings, other.warnings), (self.notes, other.notes):
            mine += [text for text in theirs if text not in mine]

    def repair(self, text: str) -> None:
        _add(self.repairs, text)

    def warn(self, text: str) -> None:
        _add(self.warnings, text)

    def note(self, text: str) -> None:
        _add(self.notes, text)


def conclude(journal: Journal, interface: Interface, files: list[str], checks: list[Check]) -> Result:
    """A caveat leaves a file unverified, whatever the checks say."""
    if interface.caveat:
        journal.warn(interface.caveat)
    journal.evidence.interface, verified = interface, bool(interface.verified) and not interface.caveat
    result = Result(files, verified, interface.inputs, interface.outputs, interface.valid_for, checks=checks)
    result.repairs, result.warnings, result.notes = journal.repairs, journal.warnings, journal.notes
    result.seconds, result.precision = journal.seconds, interface.precision
    return result


def _add(texts: list[str], text: str) -> None:
    if text not in texts:
        texts.append(text)
