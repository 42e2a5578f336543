"""Makes other inputs from the example that are as valid as the example is.

Plain random numbers would not do. A token id past the vocabulary makes the model fail, and a mask of floats tests
something that never happens. Nothing declares what an input means, so we guess that from its values in the example:

    example                          taken to be        other values are
    ids     [[101, 7592, 102]]       integers           between 101 and 7592
    mask    [[1, 1, 0]]              a mask             zeros and ones, and each row still starts with 1
    lengths [3]                      lengths of an axis scaled with that axis
    edges   [[0, 4, 2], [3, 1, 4]]   indices            wrapped around where their axis shrinks
    offsets [0, 2, 2, 5]             the starts of rows stretched to end where their axis does
    times   [0., 0.3, 1.]            a grid             interpolated, so that they stay sorted
    boxes   [[0., 1.5, 2.5], ...]    a table            within the range of their own column
    image   [[0.3, -1.2, ...]]       floats             within the example's range

A guess can be wrong, and then the model rejects the input. So most functions yield several inputs, the boldest first,
and the caller takes the first that the model accepts. Every input has the names and dtypes of the example, which is
never modified. All randomness comes from the caller's generator, so that probes can be reproduced.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.interface import Sizes
from torchferry.shapes.axes import Axes
from torchferry.verification import partitions

Random = np.random.Generator

#: A matrix with up to this many columns is taken to be a table, such as one of boxes, whose columns differ in meaning.
_MAX_TABLE_COLUMNS = 8
#: Integers that stay within a dynamic axis, and reach this share of its size, are taken to index it.
_INDEXED_SHARE = 0.5
#: Large arrays repeat a random pattern, which is cheap. These lengths are prime, so that it lines up with no axis.
_PERTURBATION_PERIOD = 4099
_SAMPLE_PERIOD = 8191
#: This many floats fit in the processor's cache, with what is computed from them.
_BLOCK_LENGTH = 8 * _PERTURBATION_PERIOD


class _Extreme(NamedTuple):
    """A kind of input in which each float `x` of the example becomes `abs(x) * factor + shift`."""

    name: str
    factor: float
    shift: float


_EXTREMES = (
    _Extreme("large", 255, 0),
    _Extreme("negative", -1, -0.5),
    _Extreme("positive", 1, 0.5),
    _Extreme("small", 1e-3, 0),
    _Extreme("zero", 0, 0),
)


def repeated(example: Feed, axes: Axes, sizes: Sizes) -> Feed:
    """Returns the example's own values, repeated or cut to these sizes."""
    return {name: _tile(array, axes.shape(name, array.shape, sizes)) for name, array in example.items()}


def resized(example: Feed, axes: Axes, sizes: Sizes, random: Random) -> Iterator[Feed]:
    """Yields several inputs of these sizes. Each is more cautious, for a model that rejects the one before."""
    tiled = repeated(example, axes, sizes)
    randomized = {name: _random_like(example[name], array, random) for name, array in tiled.items()}

    # New values in every input.
    bold = {name: _fit(example[name], array, axes, sizes, clip_indices=False) for name, array in randomized.items()}
    partitioned = partitions.refitted(example, bold, random)
    if partitioned:
        yield _cast_like(example, bold | partitioned)
    yield _cast_like(example, bold)

    # New values only in continuous inputs, and integers are clipped in case they index an axis that has shrunk.
    cautious = {}
    for name, array in tiled.items():
        if is_continuous(array):
            array = randomized[name]
        cautious[name] = _fit(example[name], array, axes, sizes, clip_indices=True)
    yield _cast_like(example, cautious)

    # No new values at all.
    yield _cast_like(example, tiled)

    # All integers are taken to be offsets or indices, even zeros and ones, or those that look like lengths.
    wrapped = {name: _fit_as_indices(example[name], array, axes, sizes) for name, array in tiled.items()}
    if not all(np.array_equal(array, tiled[name]) for name, array in wrapped.items()):
        yield _cast_like(example, wrapped)

    # A sorted vector may be a grid, such as the times for an ODE solver, which has to stay sorted.
    grids = {name: _regridded(array, tiled[name].size) for name, array in example.items() if _is_grid(array)}
    if grids:
        yield _cast_like(example, cautious | grids)


def _is_grid(array: np.ndarray) -> bool:
    if array.dtype.kind != "f" or array.ndim != 1 or array.size < 2:
        return False
    return bool((array[1:] > array[:-1]).all() or (array[1:] < array[:-1]).all())


def _regridded(grid: np.ndarray, size: int) -> np.ndarray:
    return np.interp(np.linspace(0, grid.size - 1, size), np.arange(grid.size), grid)


def with_other_values(example: Feed, name: str, random: Random) -> Iterator[Feed]:
    """Yields the example with other values in the input `name`: random ones first, and then ones close to its own."""
    array = example[name]
    candidates = [_random_like(array, array, random) for _ in range(4)]
    if array.dtype.kind in "iu" and array.size:
        partitioned = partitions.refitted(example, example, random)
        if name in partitioned:
            candidates.insert(0, partitioned[name])
        candidates += [np.maximum(array - 1, 0), array + 1]
    candidates += [np.flip(array), array * 0.9]
    if _are_offsets(array):
        candidates += [array[-1] - np.flip(array), np.append(np.zeros_like(array[1:]), array[-1])]

    for candidate in candidates:
        values = np.asarray(candidate).astype(array.dtype)
        if not np.array_equal(values, array):
            yield example | _cast_like(example, {name: values})


def wider(example: Feed, random: Random) -> Feed | None:
    """Returns an input with larger floats of both signs, which reach clamps and the tails of activation functions.

    Returns None if the example has no continuous input.
    """
    widened = {}
    for name, array in example.items():
        if not is_continuous(array) or not np.isfinite(array).any():
            continue
        root_mean_square = np.sqrt(np.mean(np.square(array[np.isfinite(array)], dtype=np.float64)))
        values = random.normal(0, 3 * root_mean_square, array.shape)
        widened[name] = keeping_index_columns(array, values)
    if not widened:
        return None
    return example | _cast_like(example, widened)


def keeping_index_columns(array: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns new values for a float array. If that is a table, its columns of whole numbers stay as they are."""
    if _is_table(array, array) and array.min() < array.max():
        return np.where(_whole_columns(array), array, values)
    return values


def extremes(example: Feed, random: Random) -> Iterator[tuple[str, Feed]]:
    """Yields inputs of quite different kinds, each with a label, to reach both sides of data-dependent branches."""
    for extreme in _EXTREMES:
        feed = {name: _extreme_values(array, extreme, random) for name, array in example.items()}
        yield f"{extreme.name} values", _cast_like(example, feed)


def ulp_perturbed(array: np.ndarray, random: Random) -> np.ndarray:
    """Moves each float up or down by about one unit in the last place (ULP), or leaves it, at random.

    Whole numbers stay as they are, since they may be labels or masks. So do types that are not NumPy's own floats.
    """
    perturbed = np.array(array, order="C")
    perturb_in_place(perturbed, random)
    return perturbed


def perturb_in_place(array: np.ndarray, random: Random) -> None:
    """Does the same to a contiguous array itself. It goes block by block, as the array may be a large weight."""
    if array.dtype.kind != "f" or array.dtype.isbuiltin != 1:
        return
    directions = random.integers(-1, 2, _PERTURBATION_PERIOD).astype(array.dtype)
    relative_change = np.resize(directions * np.finfo(array.dtype).eps, min(array.size, _BLOCK_LENGTH))
    elements = array.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, array.size, _BLOCK_LENGTH):
            block = elements[start : start + _BLOCK_LENGTH]
            np.copyto(block, block + block * relative_change[: block.size], where=block != np.rint(block))


def ulp_perturbed_feed(feed: Feed, random: Random) -> Feed:
    return {name: ulp_perturbed(array, random) for name, array in feed.items()}


def has_floats(feed: Feed) -> bool:
    return any(array.dtype.kind == "f" and array.size for array in feed.values())


def _cast_like(example: Feed, arrays: Feed) -> Feed:
    """Returns contiguous copies of the arrays, with the example's dtypes."""
    return {name: np.array(array, example[name].dtype, order="C") for name, array in arrays.items()}


def _tile(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size <= array.shape[axis]:
            array = array[(slice(None),) * axis + (slice(size),)]
    for axis, size in enumerate(shape):
        if size > array.shape[axis]:
            array = np.take(array, np.arange(size) % array.shape[axis], axis)
    return np.array(array, order="C")


def is_continuous(array: np.ndarray) -> bool:
    """Whether the array holds floats that do not look like a mask or labels.

    Whole numbers do look like those, unless all are equal: an example of `torch.zeros` is more likely a placeholder.
    """
    if array.dtype.kind != "f":
        return False
    if array.size and array.flat[0] != np.round(array.flat[0]):  # this mostly settles it
        return True
    looks_discrete = array.size and (array == np.round(array)).all() and array.min() != array.max()
    return not looks_discrete


def _is_table(example: np.ndarray, resized_array: np.ndarray) -> bool:
    """Whether the example is a matrix with a few columns, of which the resized array has as many."""
    if not example.size or example.ndim != 2:
        return False
    return example.shape[1] == resized_array.shape[1] <= _MAX_TABLE_COLUMNS


def _whole_columns(table: np.ndarray) -> np.ndarray:
    """Returns whether each column holds only whole numbers, which may be labels or indices."""
    return (table == np.round(table)).all(axis=0)


def _extreme_values(array: np.ndarray, extreme: _Extreme, random: Random) -> np.ndarray:
    if array.dtype.kind == "f":
        return np.abs(array) * extreme.factor + extreme.shift
    values = _random_like(array, array, random)
    if extreme.name == "large":
        return np.full_like(values, array.max(initial=0))
    if extreme.name == "zero":
        return np.zeros_like(values)
    return values


def _random_like(example: np.ndarray, tiled: np.ndarray, random: Random) -> np.ndarray:
    """Returns random values of the example's kind. `tiled` is the example, repeated or cut to the wanted shape."""
    if not tiled.size:
        return tiled
    if not example.size:
        return random.random(tiled.shape).astype(tiled.dtype)
    if is_continuous(example):
        return _random_continuous(example, tiled, random)
    return _random_discrete(example, tiled, random)


def _random_discrete(example: np.ndarray, tiled: np.ndarray, random: Random) -> np.ndarray:
    if example.min() >= 0 and example.max() == 1:
        return _random_mask(tiled, random)
    if example.dtype.kind == "f":  # labels, of which only those in the example are known to be valid
        return random.choice(example.ravel(), tiled.shape)

    low = int(example.min())
    high = int(example.max())
    if low == high:  # one value gives no range, so the range is extended to 1
        low = min(low, 1)
        high = max(high, 1)
    return random.integers(low, high, tiled.shape, endpoint=True).astype(tiled.dtype)


def _random_continuous(example: np.ndarray, tiled: np.ndarray, random: Random) -> np.ndarray:
    lowest = example.min()
    highest = example.max()
    if lowest == highest:
        if lowest == 0:
            return random.random(tiled.shape).astype(tiled.dtype)
        return (random.uniform(0.5, 1.5, tiled.shape) * lowest).astype(tiled.dtype)

    finite = example
    if not (np.isfinite(lowest) and np.isfinite(highest)):
        finite = np.where(np.isfinite(example), example, 0)
    if _is_table(example, tiled) and len(example) > 1:
        # Each column keeps its own range, as the columns of a table often mean different things.
        uniform = _random_between(finite.min(axis=0), finite.max(axis=0), tiled.shape, random)
        return np.where(_whole_columns(finite), tiled, (tiled + uniform) / 2).astype(tiled.dtype)

    # The blend keeps some of the example's structure and distribution, and stays within its range.
    uniform = _random_between(finite.min(), finite.max(), tiled.shape, random)
    sampled = np.resize(random.choice(finite.ravel(), _SAMPLE_PERIOD), tiled.shape)
    return np.asarray(tiled / 2 + uniform / 4 + sampled / 4, tiled.dtype)


def _random_between(low: np.ndarray, high: np.ndarray, shape: tuple[int, ...], random: Random) -> np.ndarray:
    return low + (high - low) * random.random(shape, np.float32)


def _random_mask(tiled: np.ndarray, random: Random) -> np.ndarray:
    """Returns a mask that hides the end of each row, or scattered elements of it.

    We do not know whether 1 means "keep" or "hide". So the first element of each row is taken to mean "keep", and
    stays as it is in the example. That way no row is hidden entirely.
    """
    if not tiled.ndim:
        return np.asarray(random.integers(0, 2), tiled.dtype)
    row_length = tiled.shape[-1]
    prefix_lengths = random.integers(1, row_length, (*tiled.shape[:-1], 1), endpoint=True)
    prefixes = np.arange(row_length) < prefix_lengths
    scattered = random.random(tiled.shape) < 0.7
    scattered[..., 0] = True

    is_kept = prefixes if random.random() < 0.5 else scattered
    one_means_keep = tiled[..., :1] != 0
    return (is_kept == one_means_keep).astype(tiled.dtype)


def _fit(example: np.ndarray, array: np.ndarray, axes: Axes, sizes: Sizes, clip_indices: bool) -> np.ndarray:
    """Adapts values that may be lengths of a dynamic axis, or indices into one, to the new size of that axis."""
    if example.dtype.kind == "f" and _is_table(example, array):
        return _clip_index_columns(example, array, axes, sizes)
    if array.dtype.kind not in "iu" or not example.size or example.min() < 0 or example.max() <= 1:
        return array

    if _are_offsets(example) and example[-1] in axes.example.values():
        return _fit_as_indices(example, array, axes, sizes)

    # A vector whose largest value is the size of an axis is taken to hold the lengths of padded sequences.
    for name, old_size in axes.example.items():
        if example.max() == old_size and example.ndim <= 1 and sizes[name] != old_size:
            return _rescale_lengths(array, old_size, sizes[name])
    if not clip_indices:
        return _wrap_indices(example, array, axes, sizes, share=_INDEXED_SHARE)

    shrunk_sizes = [
        sizes[name] for name, old_size in axes.example.items() if example.max() <= old_size and sizes[name] < old_size
    ]
    if not shrunk_sizes:
        return array
    highest = max(min(shrunk_sizes) - 1, 0)
    if example.min() > 0:  # then 0 may not be valid
        highest = max(highest, 1)
    return np.minimum(array, highest)


def _fit_as_indices(example: np.ndarray, array: np.ndarray, axes: Axes, sizes: Sizes) -> np.ndarray:
    if _are_offsets(example):
        for name, old_size in axes.example.items():
            if example[-1] == old_size:
                return _stretch_offsets(example, len(array), sizes[name])
    return _wrap_indices(example, array, axes, sizes, share=0)


def _wrap_indices(example: np.ndarray, array: np.ndarray, axes: Axes, sizes: Sizes, share: float) -> np.ndarray:
    """Keeps integers within each axis that they could index in the example, if they reach this share of it there."""
    if array.dtype.kind not in "iu" or not example.size or example.min() < 0:
        return array
    for name, old_size in axes.example.items():
        if share * old_size <= example.max() < old_size and 0 < sizes[name] <= example.max():
            array = array % sizes[name]
    return array


def _are_offsets(example: np.ndarray) -> bool:
    """Whether the integers rise from 0, like the places at which the rows of a sparse matrix start."""
    if example.dtype.kind not in "iu" or example.ndim != 1 or not example.size:
        return False
    return bool(example[0] == 0 and example[-1] > 1 and (example[1:] >= example[:-1]).all())


def _stretch_offsets(offsets: np.ndarray, count: int, end: int) -> np.ndarray:
    """Returns `count` offsets from 0 to `end`, which divide it about as the given ones divide their range."""
    shares = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(offsets)), offsets / offsets[-1])
    return np.round(shares * end).astype(offsets.dtype)


def _rescale_lengths(lengths: np.ndarray, old_size: int, new_size: int) -> np.ndarray:
    """The longest sequence fills the axis, as in any padded batch."""
    scaled = np.clip(lengths.astype(np.int64) * new_size // old_size, 1, new_size)
    return np.where(lengths == lengths.max(initial=0), new_size, scaled)


def _clip_index_columns(example: np.ndarray, table: np.ndarray, axes: Axes, sizes: Sizes) -> np.ndarray:
    """Clips the whole-numbered columns of a float table to each axis that they could index in the example.

    One such column is the index of the image in front of each box for `roi_align`. Compiled operators do not check
    it, and would read out of bounds. If all columns are whole, nothing marks any of them as an index.
    """
    highest_per_column = []
    for column_maximum in example.max(axis=0):
        last_indices = [sizes[name] - 1 for name, old_size in axes.example.items() if column_maximum < old_size]
        highest_per_column.append(min(last_indices, default=np.inf))
    is_whole = _whole_columns(example)
    is_index = is_whole & ~is_whole.all()
    return np.where(is_index, np.minimum(table, highest_per_column), table)
