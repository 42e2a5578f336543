"""What a conversion or a verification reports."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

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
    notes: list[str] = field(default_factory=list)


class Summary(TypedDict):
    """One output of a run. `classes` has the best of each row of scores, with `index`, `label` and `score`."""

    name: str
    shape: list[int]
    dtype: str
    lowest: float | None
    highest: float | None
    classes: list[list[dict[str, Any]]]


class Run(TypedDict):
    input: str | None
    outputs: list[Summary]
    files: list[str]
    error: str | None


@dataclass
class Runs:
    """The outcome of `run`: one entry, or one for each file in a folder."""

    runs: list[Run]
    notes: list[str]


class Node(TypedDict):
    name: str
    op_type: str
    inputs: list[Port]
    outputs: list[Port]
    where: str | None


@dataclass
class Contents:
    """The outcome of `inspect`."""

    file: str
    target: str
    size: int
    inputs: list[Port]
    outputs: list[Port]
    parameters: int
    opset: int | None = None
    operators: dict[str, int] = field(default_factory=dict)
    #: What we stored in it.
    metadata: dict[str, Any] | None = None
    nodes: list[Node] = field(default_factory=list)


class Item(TypedDict):
    name: str
    works: bool
    detail: str
    fix: str | None


@dataclass
class Diagnosis:
    """The outcome of `doctor`."""

    python: str
    packages: list[Item]
    targets: list[Item]
    providers: list[Item]
    opsets: list[int]
    #: What is wrong, as opposed to absent.
    problems: list[Item]


class Timing(TypedDict):
    """In seconds and bytes. `spread` is the range of the rounds' middle half, over their median."""

    name: str
    runtime: str
    median: float
    spread: float
    ratio: float
    peak_memory: int | None
    #: The costliest types of operator, each with its share of the time.
    operators: dict[str, float]


@dataclass
class Timings:
    """The outcome of `bench`."""

    timings: list[Timing]
    inputs: list[Port]
    threads: int
