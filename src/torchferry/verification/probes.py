"""A probe, which is an input on which a file is compared with its reference, and the plan from which `prober` works."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import MismatchError
from torchferry.core.interface import Limit
from torchferry.shapes import expr
from torchferry.shapes.domain import Domain

WIDER_VALUES = "wider values"


@dataclass
class Probe:
    """An input with the reference's outputs for it, both under the reference's names."""

    #: Describes it in messages, such as "the example" or "sample 2".
    label: str
    feed: Feed
    expected: Outputs
    #: The name of the input, if the probe was made by changing only that one in the example.
    changed: str | None = None
    #: Whether it is real data from the user, other than the example.
    is_given: bool = False
    #: Whether its values are ours and unlike the example's, so that the reference may be ill-conditioned on them.
    is_edge: bool = False
    #: Whether they are far outside the example's range, too.
    is_far: bool = False

    @property
    def is_typical(self) -> bool:
        """Whether its errors say something about those on real data."""
        return not self.is_edge or self.label == WIDER_VALUES

    def tensors(self) -> Outputs:
        """Returns its inputs and expected outputs together.

        A file's input can be an output of the reference, as in a stand-in graph or a file that was cut, and the
        other way around.
        """
        return self.feed | self.expected


@dataclass
class ProbePlan:
    """What is known about the valid inputs when verification starts. The `Baseline` owns it."""

    domain: Domain
    #: The sizes for which the file is valid. The `Prober` adds the limits that it learns.
    limits: list[Limit]
    #: Inputs on the other sides of the guards, which capture found.
    guard_probes: list[Probe]
    #: Whether learned limits are kept for the file. Otherwise they only guide the later probes.
    keeps_learned_limits: bool = True
    #: The inputs that the model gets as Python numbers.
    variables: Sequence[str] = ()
    #: Whether to leave out the probes of single inputs, single axes and edges, since another check follows.
    is_brief: bool = False

    def add_stored_limits(self, stored: list[Limit]) -> None:
        """Adds the limits that a file stores, so that it is probed only where it claims to be valid."""
        for limit in stored:
            try:
                holds = expr.evaluate_json(limit["condition"], self.domain.axes.example)
            except KeyError:  # its axes have since been fixed or renamed
                continue
            if not holds:
                raise MismatchError(f"The example is outside what the file is valid for: {limit['text']}.")
            if all(limit["text"] != known["text"] for known in self.limits):
                self.limits.append(limit)
