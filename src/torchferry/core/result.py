"""What a conversion or a verification reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchferry.core.evidence import Check
from torchferry.core.interface import GuardOutcome, Limit, Port, QuantizationError, StatePair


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
    #: For a file in fp16 or int8, the error that quantization added.
    precision: QuantizationError | None = None
    #: Each guard of the model, and how the file accounts for it. Only a conversion knows that, so `verify` lists none.
    guards: list[GuardOutcome] = field(default_factory=list)
    #: For a file with state: each input that is fed one of the outputs of the call before.
    state: list[StatePair] = field(default_factory=list)


@dataclass
class Part:
    """One of several files that were published together."""

    name: str
    result: Result


@dataclass
class Results(Result):
    """The outcome of a job with several files. The inherited fields cover all of them, and `parts` has each one's."""

    parts: list[Part] = field(default_factory=list)
