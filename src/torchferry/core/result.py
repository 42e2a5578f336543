"""What a conversion or a verification reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchferry.core.evidence import Check
from torchferry.core.interface import GuardOutcome, Limit, Port, QuantizationError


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
    precision: QuantizationError | None = None
    guards: list[GuardOutcome] = field(default_factory=list)
