"""What the reader of each format gives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torchferry.core.interface import Port
from torchferry.core.job_results import Node


@dataclass
class Listing:
    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    parameters: int
    metadata: str | None
    opset: int | None = None
    #: Of weights in files of their own.
    bytes_beside: int = 0


def named(names: Iterable[str], known: dict[str, Port] | None = None) -> list[Port]:
    """A tensor of which a file says nothing but its name has no dtype."""
    return [(known or {}).get(name) or Port(name=name, shape=[], dtype="") for name in names]
