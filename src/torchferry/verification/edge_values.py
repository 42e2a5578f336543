"""Makes inputs at the edges of what a model meets, where an operator's rule or a runtime is most often wrong.

Random values near the example never give a variance of zero, a saturated activation or a row of attention that is
wholly masked. Real data does: a black frame, a picture that was not normalized, a padded batch. So for the inputs

    x [[0.3, -1.2, 2.0, 0.1]]     mask [[1, 1, 1, 1]]

the edges are

    zeros                        x [[0, 0, 0, 0]]
    flat values                  x [[1.4, 1.4, 1.4, 1.4]]
    100 times the values         x [[30, -120, 200, 10]]
    masks padded on the right    mask [[1, 1, 0, 0]]
    masks padded on the left     mask [[0, 0, 1, 1]]

As in `probe_values`, what an input means is guessed from its values. A wrong guess costs only a probe that the model
rejects. Ids, lengths and the index columns of tables stay as they are, as compiled operators do not check them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.verification import probe_values

#: The factor by which the far edge is larger than the example.
_FAR_SCALE = 100
#: A flat input has this share of the largest magnitude. It is no power of two, so that sums of it have to round.
_FLAT_SHARE = 0.7


class Edge(NamedTuple):
    """An input at an edge, with the label of its probe."""

    label: str
    feed: Feed
    #: Whether its values are far outside the example's range, where runtimes approximate.
    is_far: bool = False


def edges(base: Feed) -> Iterator[Edge]:
    """Yields the edges that differ from `base`, an input of the sizes that they are to have."""
    candidates = [
        Edge("zeros", _with_signals(base, np.zeros_like)),
        Edge("flat values", _with_signals(base, _flat)),
        Edge("masks padded on the right", _with_padded_masks(base, on_left=False)),
        Edge("masks padded on the left", _with_padded_masks(base, on_left=True)),
        Edge(f"{_FAR_SCALE} times the values", _scaled(base, _FAR_SCALE), is_far=True),
    ]
    return (edge for edge in candidates if _differs(edge.feed, base))


def that_may_select_nothing(base: Feed) -> Iterator[Edge]:
    """Yields inputs on which a threshold may let nothing through, the most ordinary first."""
    label = "values that select nothing"
    empty_masks = {name: np.zeros_like(array) for name, array in base.items() if _is_mask(array)}
    candidates = [
        Edge(label, _with_signals(base, np.zeros_like)),
        Edge(label, base | empty_masks),
        Edge(label, _with_signals(base, _flat)),
        Edge(label, _scaled(_with_signals(base, _flat), -1)),
        Edge(label, _scaled(_with_signals(base, _flat), _FAR_SCALE), is_far=True),
        Edge(label, _scaled(_with_signals(base, _flat), -_FAR_SCALE), is_far=True),
    ]
    return (edge for edge in candidates if _differs(edge.feed, base))


def _differs(feed: Feed, base: Feed) -> bool:
    return any(not np.array_equal(array, base[name]) for name, array in feed.items() if array is not base[name])


def _with_signals(base: Feed, change: Callable[[np.ndarray], np.ndarray]) -> Feed:
    """Applies `change` to the inputs that are measurements: continuous floats, and bytes that are no mask."""
    feed = dict(base)
    for name, array in base.items():
        is_pixels = array.dtype == np.uint8 and not _is_mask(array)
        if not array.size or not (is_pixels or probe_values.is_continuous(array)):
            continue
        with np.errstate(over="ignore"):
            values = change(array)
            if not is_pixels:
                values = probe_values.keeping_index_columns(array, values)
            feed[name] = np.array(values, array.dtype, order="C")
    return feed


def _scaled(base: Feed, factor: float) -> Feed:
    return _with_signals(base, lambda array: array * factor if array.dtype.kind == "f" else array)


def _flat(array: np.ndarray) -> np.ndarray:
    largest = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1.0
    return np.full(array.shape, _FLAT_SHARE * largest)


def _is_mask(array: np.ndarray) -> bool:
    if not array.ndim or not array.size or probe_values.is_continuous(array):
        return False
    return array.dtype.kind == "b" or bool(array.min() >= 0 and array.max() == 1)


def _with_padded_masks(base: Feed, on_left: bool) -> Feed:
    """Hides half of the first row of each mask, and all but one element of the others.

    The value that is more common at the start of a row is taken to mean "keep".
    """
    feed = dict(base)
    for name, array in base.items():
        if not _is_mask(array):
            continue
        length = array.shape[-1]
        kept_lengths = np.ones((*array.shape[:-1], 1), np.int64)
        kept_lengths[:1] = (length + 1) // 2
        is_kept = np.arange(length) < kept_lengths
        if on_left:
            is_kept = np.flip(is_kept, axis=-1)
        one_means_keep = array[..., 0].mean() >= 0.5
        feed[name] = np.array(is_kept == one_means_keep, array.dtype, order="C")
    return feed
