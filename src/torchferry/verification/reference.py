"""The interface of what a file is verified against: a PyTorch model, or another file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from torchferry.core import origin
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, InputRejected, ResourcesExhausted
from torchferry.core.evidence import Activation
from torchferry.shapes.axes import Axes
from torchferry.verification.followed_run import FollowedRun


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
        """Raises InputRejected if the reference fails on this input, and ResourcesExhausted if it cannot tell."""

    def ulp_perturbed(self, feed: Feed) -> Iterator[Outputs]:
        """Yields the outputs of runs that round differently, the cheapest first. They show its own rounding error."""

    def with_rounding_noise(self, feed: Feed) -> Iterator[Outputs]:
        """Yields the outputs of runs in which equal values do not all round alike.

        Zeros and flat values stay flat under perturbed weights, which hides how ill-conditioned a model is on them.
        """

    @property
    def is_quantized(self) -> bool:
        """Whether it rounds activations to quantization scales of its own."""

    def with_quantization_noise(self, feed: Feed) -> Iterator[Outputs]:
        """Yields the outputs of runs in which some of those roundings are one step off, and nothing if it has none."""

    def following(self, feed: Feed, file_tensors: Iterable[np.ndarray]) -> FollowedRun:
        """Runs with each rounding taken from the file's tensors, where those are at most a step off."""

    def with_ties_broken(self, feed: Feed) -> Iterator[Outputs]:
        """Yields the outputs of runs in which ties between scores, as in `topk`, are broken in other ways."""

    def activations(self, feed: Feed) -> list[Activation]:
        """Returns every tensor that a run computes from the inputs, in the order of computation."""


def refusal_for_second_run(rejection: InputRejected) -> ConversionError:
    """Returns the error for a reference that fails on an input which it has accepted before."""
    where = origin.of_exception(rejection.__cause__ or rejection)
    if isinstance(rejection, ResourcesExhausted):
        message = f"The model ran out of memory or time on an input that it has run on before. {rejection}"
        return ConversionError(message, where, "Free some memory, or give a smaller example.")
    message = f"The model fails on an input that it accepted before, so no file can be shown to match it. {rejection}"
    return ConversionError(message, where, "It may draw random numbers, or keep state outside its modules.")
