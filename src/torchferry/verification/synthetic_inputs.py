"""Makes up inputs from what a file declares, where the user gives no example."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.interface import Limit, Port
from torchferry.core.request import InputOptions
from torchferry.shapes.axes import broken_limit

_GUESSES = (32, 64, 224, 256, 416, 512, 640, 16, 8, 3, 1)  # for dynamic axes


def labels_of(port: Port) -> dict[int, str]:
    """Axes without a name are taken to go together."""
    open_axes = [(index, size) for index, size in enumerate(port["shape"]) if not isinstance(size, int) or size < 0]
    return {index: size if isinstance(size, str) and size != "?" else f"axis_{index}" for index, size in open_axes}


def candidate_feeds(
    ports: Sequence[Port], limits: Sequence[Limit], given: InputOptions, known: Mapping[str, int]
) -> Iterator[Feed]:
    """One input after another, for the caller to try. `known` gives the size of some axes."""
    random = np.random.default_rng(6)
    leading = {
        label for port in ports for index, label in labels_of(port).items() if index == 0 and len(port["shape"]) > 1
    }
    labels = {label for port in ports for label in labels_of(port).values()}
    for size, batch in itertools.product(_GUESSES if labels - leading else _GUESSES[:1], (2, 1) if leading else (1,)):
        sizes = {label: batch if label in leading else size for label in labels} | dict(known)
        sizes |= {
            label: min(max(sizes[label], low), high)
            for label, (low, high) in (given.ranges or {}).items()
            if label in sizes
        }
        if not broken_limit(limits, sizes):
            shapes = [
                [sizes[labels_of(port)[i]] if i in labels_of(port) else n for i, n in enumerate(port["shape"])]
                for port in ports
            ]
            yield {port["name"]: _made_up(shape, port["dtype"], random) for port, shape in zip(ports, shapes)}


def _made_up(shape: list[Any], dtype: str, random: np.random.Generator) -> np.ndarray:
    if dtype.startswith("float") or dtype == "uint8":
        return np.asarray(random.uniform(0, 256, shape) if dtype == "uint8" else random.uniform(-0.5, 1, shape)).astype(
            dtype
        )
    return np.ones(shape, dtype)
