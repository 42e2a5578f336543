"""What the stages tell the user while they work."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torchferry.core.evidence import Check, Evidence
from torchferry.core.interface import Interface
from torchferry.core.result import Result


@dataclass
class Diagnostics:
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

    def merge(self, other: Diagnostics) -> None:
        for mine, theirs in (self.repairs, other.repairs), (self.warnings, other.warnings), (self.notes, other.notes):
            mine += [text for text in theirs if text not in mine]

    def repair(self, text: str) -> None:
        _add(self.repairs, text)

    def warn(self, text: str) -> None:
        _add(self.warnings, text)

    def note(self, text: str) -> None:
        _add(self.notes, text)


def make_result(diagnostics: Diagnostics, interface: Interface, files: list[str], checks: list[Check]) -> Result:
    """A caveat leaves a file unverified, whatever the checks say."""
    if interface.caveat:
        diagnostics.warn(interface.caveat)
    diagnostics.evidence.interface, verified = interface, bool(interface.verified) and not interface.caveat
    result = Result(files, verified, interface.inputs, interface.outputs, interface.valid_for, checks=checks)
    result.repairs, result.warnings, result.notes = diagnostics.repairs, diagnostics.warnings, diagnostics.notes
    result.seconds, result.precision = diagnostics.seconds, interface.precision
    return result


def _add(texts: list[str], text: str) -> None:
    if text not in texts:
        texts.append(text)
