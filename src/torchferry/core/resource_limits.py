"""How much a job may bring. Each is far above what models have, and is there so that a mistake ends soon."""

from __future__ import annotations

from torchferry.core.errors import ConversionError

ELEMENTS = 2**31  # of one input
NESTING = 100  # containers within each other, among a model's arguments or results
NODES = 1_000_000  # of a graph


def check_nodes(count: int, where: object = None) -> None:
    if count > NODES:
        hint = "If a long loop is being unrolled, make its axis dynamic, and it becomes one Loop."
        raise ConversionError(f"The graph has more than {NODES:,} nodes.", where, hint)
