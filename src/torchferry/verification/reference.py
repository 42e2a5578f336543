"""The interface of what a file is verified against: a PyTorch model, or another file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.evidence import Activation
from torchferry.shapes.axes import Axes


class Reference(Protocol):
    """The source of the expected outputs. `ModelReference` and `FileReference` implement it."""

    #: The example input, and the reference's outputs for it.
    example: Feed
    expected: Outputs
    axes: Axes
    #: Further inputs that the user gave.
    samples: list[Feed]
    #: Inputs on which the user's own script ran the model, with the outputs that it got.
    observed_calls: list[tuple[Feed, Outputs]]

    def run(self, feed: Feed) -> Outputs:
        """Raises InputRejected if the reference itself fails on this input."""

    def ulp_perturbed(self, feed: Feed) -> Iterator[Outputs]:
        """Yields the outputs of runs that round differently, the cheapest first. They show its own rounding error."""

    def with_ties_broken(self, feed: Feed) -> Iterator[Outputs]:
        """Yields the outputs of runs in which ties between scores, as in `topk`, are broken in other ways."""

    def activations(self, feed: Feed) -> list[Activation]:
        """Returns every tensor that a run computes from the inputs, in the order of computation."""
