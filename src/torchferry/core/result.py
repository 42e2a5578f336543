"""What a conversion or a verification reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypedDict

from torchferry.core.evidence import Check
from torchferry.core.interface import GuardOutcome, Limit, Port, QuantizationError, StatePair


class DiscoveredArgument(TypedDict):
    """One argument of a constructor that was found for a checkpoint."""

    #: A field of a config object has a dotted name.
    name: str
    #: As Python text.
    value: str
    #: One of `weights`, `checkpoint`, `repo`, `default`, `user` and `guess`.
    source: str
    #: The file and line that state it.
    where: str | None
    #: Whether another value that fits the weights too gave other outputs. None if no other was run.
    changes_outputs: bool | None


class Discovered(TypedDict):
    """What the user left out, and torchferry found."""

    #: The command that says all of it. It is None for a model that was passed as a Python object.
    command: str | None
    #: The MODEL. It is None, and there are no arguments, if only the inputs were left out.
    model: str | None
    arguments: list[DiscoveredArgument]
    #: The values of `--input`. There are none if the user or the model brought an example.
    inputs: list[str]


@dataclass
class Result:
    """The outcome of a job. Its attributes are the fields of `--json`, with the same plain values."""

    #: The paths that were written, or for `verify` the one that was checked.
    files: list[str]
    #: Whether the file was shown to match its reference.
    verified: bool
    inputs: list[Port]
    outputs: list[Port]
    #: The conditions that the sizes of the dynamic axes must meet.
    valid_for: list[Limit] = field(default_factory=list)
    #: What was in the way, and was dealt with.
    repairs: list[str] = field(default_factory=list)
    #: What the user should look at.
    warnings: list[str] = field(default_factory=list)
    #: One summary for each probe.
    checks: list[Check] = field(default_factory=list)
    #: Facts that need no action.
    notes: list[str] = field(default_factory=list)
    #: The time that the job took.
    seconds: float = 0.0
    #: For a quantized file: the error that quantization added, and what it gained.
    precision: QuantizationError | None = None
    #: Each guard of the model, and how the file accounts for it. Only a conversion knows that, so `verify` lists none.
    guards: list[GuardOutcome] = field(default_factory=list)
    #: For a file with state: each input that is fed one of the outputs of the call before.
    state: list[StatePair] = field(default_factory=list)
    #: For a bare checkpoint, or with no example input: the model, arguments and inputs that were found.
    discovered: Discovered | None = None


@dataclass
class Part:
    """One of several files that were published together."""

    name: str
    result: Result


@dataclass
class Results(Result):
    """The outcome of a job with several files. The inherited fields cover all of them, and `parts` has each one's."""

    parts: list[Part] = field(default_factory=list)
