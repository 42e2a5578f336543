"""The largest inputs and graphs that a job takes. Only a mistake meets them, and it then ends soon."""

from __future__ import annotations

from torchferry.core.errors import ConversionError

#: The elements of one input.
ELEMENTS = 2**31
#: The levels of containers within each other, among a model's arguments or results.
NESTING = 100
#: The nodes of a graph.
NODES = 1_000_000


def check_nodes(count: int, where: object = None) -> None:
    if count > NODES:
        hint = "If a long loop is being unrolled, make its axis dynamic, and it becomes one Loop."
        raise ConversionError(f"The graph has more than {NODES:,} nodes.", where, hint)
