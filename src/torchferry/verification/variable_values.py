"""Chooses values for the inputs that the model gets as Python numbers (`--variable`).

Such a number is a setting, and no measurement. It may be a scale factor or a count of iterations, so the probes that
make every input 100 times as large would exhaust the machine, and those that make it zero would just be rejected. So
the edges keep the example's settings, and each setting is moved on its own, to values near the example's.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from torchferry.core.arrays import Feed

#: A value is tried if it is at most this many times the example's, or this large.
_REACH = 4


def with_settings_of(example: Feed, variables: Sequence[str], feed: Feed) -> Feed:
    """The feed, with the example's value for each variable."""
    return feed | {name: example[name] for name in variables}


def usual_values(example: np.ndarray) -> list[float]:
    """The values at which a number most often behaves in a way of its own."""
    value = float(example)
    return [0, 1, -value, value / 2, value * 2]


def feeds_with(example: Feed, name: str, values: Iterable[float]) -> Iterator[tuple[str, Feed]]:
    """Yields the example with each of the values for one variable, and a label. Those out of reach are left out."""
    original = example[name]
    largest = _REACH * max(abs(float(original)), 1)
    seen = [original]
    for value in values:
        if not abs(value) <= largest:
            continue
        array = np.asarray(value).astype(original.dtype)
        if array not in seen:
            seen.append(array)
            yield f"{name}={array!s}", example | {name: array}
