"""What a target's reader finds in a file, for `inspect`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torchferry.core.interface import Port
from torchferry.core.job_results import Node


@dataclass
class Listing:
    """A file's inputs, outputs and nodes, in one form for every target."""

    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    #: The number of elements in the weights.
    parameters: int
    #: Our JSON, if the file holds any.
    metadata: str | None
    opset: int | None = None
    #: The size of the weights that lie in files of their own.
    bytes_beside: int = 0


def named(names: Iterable[str], known: dict[str, Port] | None = None) -> list[Port]:
    """Returns the known port for each name. A tensor of which a file tells only the name gets an empty dtype."""
    known = known or {}
    return [known.get(name) or Port(name=name, shape=[], dtype="") for name in names]
