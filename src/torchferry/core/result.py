"""What a conversion or a verification reports."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypedDict

from torchferry.core.contract import Limit, Port


class Check(TypedDict):
    """One probe, and the error in it that came closest to its limit."""

    probe: str
    sizes: dict[str, int]
    output: str
    error: float
    limit: float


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


@dataclass
class Journal:
    """What the stages tell the user while they work. Each thing is said once."""

    stage: Callable[[str], None] = lambda name: None
    repairs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    _start: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def repair(self, text: str) -> None:
        _add(self.repairs, text)

    def warn(self, text: str) -> None:
        _add(self.warnings, text)

    def note(self, text: str) -> None:
        _add(self.notes, text)


def _add(texts: list[str], text: str) -> None:
    if text not in texts:
        texts.append(text)


class Place(TypedDict):
    name: str
    where: str | None


class Finding(TypedDict):
    """Nodes of one type that a target cannot take, for one reason."""

    op_type: str
    reason: str
    repairable: bool
    nodes: list[Place]


@dataclass
class Review:
    """The outcome of `check`."""

    file: str
    opset: int | None
    #: What ONNX's checker and the runtime have against the file.
    problems: list[str]
    target: str | None = None
    findings: list[Finding] = field(default_factory=list)
