"""Makes other values for an input that says how to cut another input into pieces.

A ragged batch arrives as all its rows in one tensor, and a second input that describes the pieces. For 10 rows:

    lengths    [3, 5, 2]            add up to 10
    offsets    [0, 3, 8, 10]        rise from 0 to 10
    grids      [[2, 3], [2, 2]]     the products of the rows add up to 10

The model rejects nearly all random values for these, so no other size would be verified. Like everything in
`probe_values`, the kind is a guess from the example, which only decides what is tried first.
"""

from __future__ import annotations

import math

import numpy as np

from torchferry.core.arrays import Feed

Random = np.random.Generator


def refitted(example: Feed, feed: Feed, random: Random) -> Feed:
    """New values for each input that partitions an axis of another input in the example, which do so in `feed`."""
    found = {}
    for name, array in example.items():
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or array.size < 2:
            continue
        if array.min() < 0 or array.max() <= 1 or feed[name].shape[1:] != array.shape[1:]:
            continue
        total = _new_size(example, feed, name, _total(array))
        values = None if total is None else _partition_like(array, len(feed[name]), total, random)
        if values is not None:
            found[name] = values.astype(array.dtype)
    return found


def _are_offsets(array: np.ndarray) -> bool:
    return array.ndim == 1 and array[0] == 0 and bool((array[1:] >= array[:-1]).all())


def _total(array: np.ndarray) -> int:
    """The number of rows that the array describes."""
    if _are_offsets(array):
        return int(array[-1])
    return int(array.reshape(len(array), -1).prod(1).sum())


def _new_size(example: Feed, feed: Feed, name: str, old_size: int) -> int | None:
    """The size in `feed` of the first axis of another input that has `old_size` in the example."""
    for other, array in example.items():
        if other != name and old_size in array.shape:
            return feed[other].shape[array.shape.index(old_size)]
    return None


def _partition_like(array: np.ndarray, length: int, total: int, random: Random) -> np.ndarray | None:
    if length == 0:
        return None
    if array.ndim == 2:
        return _grids(array, length, total, random)
    if not _are_offsets(array):
        return _lengths(length, total, random)
    if length == 1:
        return None
    return np.concatenate([[0], _lengths(length - 1, total, random).cumsum()])


def _lengths(count: int, total: int, random: Random) -> np.ndarray:
    """No piece is empty, if there are enough rows."""
    least = min(total // count, 1)
    return least + random.multinomial(total - least * count, random.dirichlet(np.ones(count)))


def _grids(example: np.ndarray, count: int, total: int, random: Random) -> np.ndarray | None:
    """A column stays a multiple of what its numbers have in common, as a model may merge patches two by two."""
    steps = np.gcd.reduce(example, axis=0).astype(np.int64)
    if len(example) == 1:
        steps = np.gcd(steps, 2)
    unit = int(steps.prod())
    if unit == 0 or total % unit or example.shape[1] < 2:
        return None
    grids = np.tile(steps, (count, 1))
    for grid, area in zip(grids, _lengths(count, total // unit, random)):
        height = max((size for size in range(1, math.isqrt(area) + 1) if area % size == 0), default=1)
        grid[-2] *= height
        grid[-1] *= area // height
    return grids
