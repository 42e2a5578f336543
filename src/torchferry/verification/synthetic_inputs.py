"""Makes up inputs from the shapes and dtypes that a file declares, for when the user gives no example."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.interface import Limit, Port, Sizes
from torchferry.options.inputs import InputOptions
from torchferry.shapes.axes import broken_limit, is_fixed_size

#: The sizes to try for dynamic axes: two cheap ones, the usual sizes of images, and then ever smaller ones.
_SIZES = (32, 64, 224, 256, 416, 512, 640, 16, 8, 3, 1)
#: The sizes to try for batch axes. A batch of 2 comes first, as it shows more faults than a batch of 1.
_BATCH_SIZES = (2, 1)


def dynamic_axis_names(port: Port) -> dict[int, str]:
    """Returns the name of each dynamic axis by its index. Unnamed axes of the same index share a name in all ports."""
    labels = {}
    for index, size in enumerate(port["shape"]):
        if isinstance(size, str) and size != "?":
            labels[index] = size
        elif not is_fixed_size(size):
            labels[index] = f"axis_{index}"
    return labels


def candidate_feeds(
    ports: Sequence[Port], limits: Sequence[Limit], given: InputOptions, known: Mapping[str, int]
) -> Iterator[Feed]:
    """Yields inputs within the limits, for the caller to try until the file takes one.

    `known` gives the sizes of some axes. The others are guessed.
    """
    random = np.random.default_rng(6)
    for sizes in _guess_sizes(ports):
        sizes.update(known)
        for label, (lowest, highest) in (given.ranges or {}).items():
            if label in sizes:
                sizes[label] = min(max(sizes[label], lowest), highest)
        if not broken_limit(limits, sizes):
            yield {port["name"]: _random_array(_shape_at(port, sizes), port["dtype"], random) for port in ports}


def _guess_sizes(ports: Sequence[Port]) -> Iterator[Sizes]:
    """The first of several axes is taken to be the batch. All other dynamic axes get one and the same size."""
    all_labels = {label for port in ports for label in dynamic_axis_names(port).values()}
    batch_labels = {
        dynamic_axis_names(port)[0] for port in ports if len(port["shape"]) > 1 and 0 in dynamic_axis_names(port)
    }
    other_labels = all_labels - batch_labels

    sizes = _SIZES if other_labels else _SIZES[:1]
    batch_sizes = _BATCH_SIZES if batch_labels else _BATCH_SIZES[:1]
    for size, batch_size in itertools.product(sizes, batch_sizes):
        yield dict.fromkeys(other_labels, size) | dict.fromkeys(batch_labels, batch_size)


def _shape_at(port: Port, sizes: Sizes) -> list[Any]:
    shape: list[Any] = list(port["shape"])
    for index, label in dynamic_axis_names(port).items():
        shape[index] = sizes[label]
    return shape


def _random_array(shape: Sequence[int], dtype: str, random: np.random.Generator) -> np.ndarray:
    """Bytes are taken to be pixels. Other integers and bools are all ones, which is a valid id, length and mask."""
    if dtype == "uint8":
        return np.asarray(random.uniform(0, 256, shape)).astype(dtype)
    if dtype.startswith("float"):
        return np.asarray(random.uniform(-0.5, 1, shape)).astype(dtype)
    return np.ones(shape, dtype)
