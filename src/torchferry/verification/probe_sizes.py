"""The sizes that probes aim for. The `Prober` then takes the nearest that are valid."""

from __future__ import annotations

import numpy as np

from torchferry.core.interface import Sizes
from torchferry.shapes.axes import Axes
from torchferry.shapes.domain import Domain

#: With more elements than this in the example, the edges are probed at smaller sizes.
_COSTLY_ELEMENTS = 2**15
#: An axis of up to this size, such as a batch, is 1 there.
_SHORT_AXIS = 8


def goals_for_all_axes(domain: Domain) -> list[Sizes]:
    """Returns the sizes to aim for with all axes at once."""
    example = domain.axes.example
    lowest = lowest_sizes(domain.axes)
    odd = odd_sizes(example)
    cheap = domain.cheap_sizes()

    if cheap != example:  # the example is costly, so the long axes grow only while the others are at their lowest
        long_axes = [name for name in example if cheap[name] != example[name]]
        shortened = {name: cheap[name] + 2 * index for index, name in enumerate(long_axes)}
        lengthened = {name: odd[name] for name in long_axes}
        return [lowest, odd | shortened, lowest | lengthened]
    if not example:
        return []
    if len(example) == 1:  # the probes of that axis alone have covered the other two
        return [large_sizes(example)]
    return [lowest, odd, large_sizes(example)]


def goal_for_edges(domain: Domain) -> Sizes:
    """Returns sizes that are cheap to run, and at which a mean or a window still has many elements."""
    example = domain.axes.example
    if domain.elements[0] <= _COSTLY_ELEMENTS:
        return example
    return domain.cheap_sizes() | {name: 1 for name, size in example.items() if size <= _SHORT_AXIS}


def lowest_sizes(axes: Axes) -> Sizes:
    return {name: axes.bounds(name)[0] for name in axes.example}


def next_sizes(example: Sizes) -> Sizes:
    """Returns the cheapest sizes that are larger than the example's on every axis."""
    return {name: size + 1 for name, size in example.items()}


def odd_sizes(example: Sizes) -> Sizes:
    """Returns odd sizes about a quarter above the example's. Offsets make axes differ that are equal there."""
    return {name: (size + size // 4 + 2 * index + 1) | 1 for index, (name, size) in enumerate(example.items())}


def large_sizes(example: Sizes) -> Sizes:
    """Returns twice the example's size for a short axis, and one and a half times for a long one, with offsets."""
    sizes = {}
    for index, (name, size) in enumerate(example.items()):
        growth = size if size < 100 else size // 2
        sizes[name] = size + growth + 2 * index
    return sizes


def log_distance(sizes: Sizes, target: Sizes) -> float:
    return sum(abs(np.log((size + 1) / (target[name] + 1))) for name, size in sizes.items())
