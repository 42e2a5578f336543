"""What a file with state carries from call to call, and the sequences of calls on which it is verified."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.interface import StatePair


@dataclass
class CarriedState:
    """The state of a graph, under the reference's names and in its layout."""

    pairs: list[StatePair]
    #: What the first call is fed, by input.
    first: Feed

    def pairs_in_file(self, aliases: Mapping[str, str]) -> list[StatePair]:
        """The pairs under the file's names. `aliases` maps those to the reference's, where they differ."""
        names = {name: file_name for file_name, name in aliases.items()}
        return [
            StatePair(input=names.get(pair["input"], pair["input"]), output=names.get(pair["output"], pair["output"]))
            for pair in self.pairs
        ]


@dataclass
class PlannedCall:
    """One call in a sequence. Its state is what the call before has left."""

    label: str
    #: The model's own inputs.
    feed: Feed
    #: New values for counters, which stand for the calls that are skipped before this one.
    jump: Feed = field(default_factory=dict)
    #: Whether the input is real data from the user.
    is_given: bool = False
    #: Whether the counters are far beyond any value that the model tests for.
    is_far: bool = False
    #: The model's own outputs, when it has run through the sequence by itself.
    continuing_outputs: Outputs = field(default_factory=dict)


#: Calls in a row, the first of which gets the first state.
CallSequence = list[PlannedCall]
