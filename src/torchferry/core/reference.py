"""The truth that a file is held against: a PyTorch model, or another file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from torchferry.core.contract import Axes
from torchferry.core.evidence import Step

Feed = dict[str, np.ndarray]
Outputs = dict[str, np.ndarray]


class Rejected(Exception):
    """The reference itself fails on an input. Its exception is the cause."""


class Reference(Protocol):
    example: Feed
    expected: Outputs
    axes: Axes
    samples: list[Feed]
    #: Inputs for which somebody else ran it, with the outputs that they got.
    witnessed: list[tuple[Feed, Outputs]]

    def run(self, feed: Feed) -> Outputs: ...

    def nudged(self, feed: Feed) -> Iterator[Outputs]:
        """Its outputs under other roundings, the cheapest first."""

    def tied(self, feed: Feed) -> Iterator[Outputs]:
        """Its outputs with ties between scores broken in other ways."""

    def steps(self, feed: Feed) -> list[Step]:
        """Every tensor on its way from the inputs to the outputs, in order."""
