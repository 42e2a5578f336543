"""The truth that a file is held against: a PyTorch model, or another file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.evidence import Activation
from torchferry.shapes.axes import Axes


class Reference(Protocol):
    example: Feed
    expected: Outputs
    axes: Axes
    samples: list[Feed]
    #: Inputs for which somebody else ran it, with the outputs that they got.
    observed_calls: list[tuple[Feed, Outputs]]

    def run(self, feed: Feed) -> Outputs: ...

    def ulp_perturbed(self, feed: Feed) -> Iterator[Outputs]:
        """Its outputs under other roundings, the cheapest first."""

    def with_ties_broken(self, feed: Feed) -> Iterator[Outputs]:
        """Its outputs with ties between scores broken in other ways."""

    def activations(self, feed: Feed) -> list[Activation]:
        """Every tensor on its way from the inputs to the outputs, in order."""
