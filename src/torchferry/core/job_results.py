"""What `check`, `run`, `inspect`, `doctor` and `bench` report. The attributes are the fields of `--json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypedDict

from torchferry.core.interface import Port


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
