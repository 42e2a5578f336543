"""Phrases that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence

from torchferry.core.evidence import LargestError
from torchferry.core.interface import Limit, Port


def port_text(port: Port) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in port["shape"])
    return f"{port['name']}: {port['dtype']} {f'[{sizes}]' if sizes else 'scalar'}"


def validity(inputs: Sequence[Port], limits: Sequence[Limit]) -> list[str]:
    is_dynamic = any(not isinstance(size, int) for port in inputs for size in port["shape"])
    return [limit["text"] for limit in limits] or [
        "any size on the dynamic axes" if is_dynamic else "these shapes only"
    ]


def largest_error_text(largest: LargestError, probes: int, outputs: Sequence[Port]) -> str:
    """For a file that passed, whose every error is therefore within the tolerance for rounding."""
    if largest.absolute == 0:
        return f"none, over {probes} probes"
    dtypes = {port["dtype"] for port in outputs}
    coarsest = next((dtype for dtype in ("float16", "float32", "float64") if dtype in dtypes), "float32")
    return (
        f"{largest.absolute:.1e} absolute, {largest.relative:.1e} relative, over {probes} probes: {coarsest} rounding"
    )


def size_text(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
