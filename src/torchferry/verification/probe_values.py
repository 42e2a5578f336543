"""Other inputs that are as valid as the example: ids stay in range, masks stay masks, lengths stay lengths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.interface import Sizes
from torchferry.shapes.axes import Axes

Random = np.random.Generator


def repeated(example: Feed, axes: Axes, sizes: Sizes) -> Feed:
    """The example's own values, repeated or cut to these sizes."""
    return {name: _tiled(array, axes.shape(name, array.shape, sizes)) for name, array in example.items()}


def resized(example: Feed, axes: Axes, sizes: Sizes, random: Random) -> Iterator[Feed]:
    """Inputs of these sizes, the boldest first. Each is for a model that rejects the one before."""
    tiled = repeated(example, axes, sizes)
    fresh = {name: _like(example[name], array, random) for name, array in tiled.items()}
    yield _feed(
        {name: _within(example[name], array, axes, sizes, lengths_only=True) for name, array in fresh.items()}, example
    )
    careful = {
        name: fresh[name] if array.dtype.kind == "f" and not _is_whole(array) else array
        for name, array in tiled.items()
    }
    yield _feed(
        {name: _within(example[name], array, axes, sizes, lengths_only=False) for name, array in careful.items()},
        example,
    )
    yield _feed(tiled, example)


def changed(example: Feed, name: str, random: Random) -> Iterator[Feed]:
    """The example with other values in one input."""
    array = example[name]
    options = [_like(array, array, random) for _ in range(4)]
    if array.dtype.kind in "iu" and array.size:
        options += [np.maximum(array - 1, 0), array + 1]
    for option in (*options, np.flip(array), array * 0.9):
        if not np.array_equal(option := np.asarray(option).astype(array.dtype), array):
            yield example | _feed({name: option}, example)


def wider(example: Feed, random: Random) -> Feed | None:
    """Larger numbers of both signs, which reach the clamps and the far ends of the activations."""
    changed = {}
    for name, array in example.items():
        if array.dtype.kind == "f" and np.isfinite(array).any() and not _is_whole(array):
            spread = 3 * np.sqrt(np.mean(np.square(array[np.isfinite(array)], dtype=np.float64)))
            labels = (
                (array == np.round(array)).all(0) & (array.min() < array.max()) if _is_table(array, array) else False
            )
            changed[name] = np.where(labels, array, random.normal(0, spread, array.shape))
    return example | _feed(changed, example) if changed else None


def extremes(example: Feed, random: Random) -> Iterator[tuple[str, Feed]]:
    """Inputs of quite different kinds, for branches on data."""
    for label, factor, shift in (
        ("large", 255, 0),
        ("negative", -1, -0.5),
        ("positive", 1, 0.5),
        ("small", 1e-3, 0),
        ("zero", 0, 0),
    ):
        floats = {name: np.abs(array) * factor + shift for name, array in example.items() if array.dtype.kind == "f"}
        whole = {name: _like(array, array, random) for name, array in example.items() if name not in floats}
        if label in ("large", "zero"):
            whole = {
                name: np.full_like(array, example[name].max(initial=0) * bool(factor)) for name, array in whole.items()
            }
        yield f"{label} values", _feed(example | floats | whole, example)


def ulp_perturbed(array: np.ndarray, random: Random) -> np.ndarray:
    """By about its last bit. Whole numbers stay, as they may be labels or masks."""
    if array.dtype.kind != "f" or array.dtype.isbuiltin != 1:
        return array
    steps = np.resize(random.integers(-1, 2, 4099).astype(array.dtype) * np.finfo(array.dtype).eps, array.shape)
    with np.errstate(all="ignore"):
        return np.where(array == np.round(array), array, array + array * steps)


def _feed(arrays: dict[str, np.ndarray], example: Feed) -> Feed:
    return {name: np.array(array, example[name].dtype, order="C") for name, array in arrays.items()}


def _tiled(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        array = np.take(array, np.arange(size), axis, mode="wrap")
    return array


def _is_whole(array: np.ndarray) -> bool:
    """Whether a float array looks like a mask or labels. One of a single value is more likely a placeholder."""
    return bool(array.size and (array == np.round(array)).all() and array.min() != array.max())


def _is_table(example: np.ndarray, other: np.ndarray) -> bool:
    return bool(example.size and example.ndim == 2 and example.shape[1] == other.shape[1] <= 8)


def _like(example: np.ndarray, tiled: np.ndarray, random: Random) -> np.ndarray:
    if not tiled.size:
        return tiled
    if not example.size:
        return random.random(tiled.shape).astype(tiled.dtype)
    low, high = example.min(), example.max()
    if example.dtype.kind != "f" or _is_whole(example):
        if low >= 0 and high == 1:
            return _mask(tiled, random)
        if example.dtype.kind == "f":
            return random.choice(example.ravel(), tiled.shape)
        lowest, highest = (min(int(low), 1), max(int(high), 1)) if low == high else (int(low), int(high))
        return random.integers(lowest, highest, tiled.shape, endpoint=True).astype(tiled.dtype)
    if low == high:
        return (random.uniform(0.5, 1.5, tiled.shape) * low if low else random.random(tiled.shape)).astype(tiled.dtype)
    # Each column keeps its own range, as the columns of a table often mean different things.
    finite = np.where(np.isfinite(example), example, 0)
    by_column = _is_table(example, tiled) and len(example) > 1
    low, high = (extreme(finite, 0 if by_column else None) for extreme in (np.min, np.max))
    others = low + (high - low) * random.random(tiled.shape, np.float32)
    if by_column:
        return np.where((finite == np.round(finite)).all(0), tiled, (tiled + others) / 2).astype(tiled.dtype)
    drawn = np.resize(random.choice(finite.ravel(), 8191), tiled.shape)
    return np.asarray(tiled / 2 + others / 4 + drawn / 4, tiled.dtype)


def _mask(tiled: np.ndarray, random: Random) -> np.ndarray:
    """Some of each row is hidden, but never the part that the example's row starts with."""
    if not tiled.ndim:
        return np.asarray(random.integers(0, 2), tiled.dtype)
    length = tiled.shape[-1]
    start = np.arange(length) < random.integers(1, length, (*tiled.shape[:-1], 1), endpoint=True)
    scattered = random.random(tiled.shape) < 0.7
    scattered[..., 0] = True
    kept = start if random.random() < 0.5 else scattered
    return (kept == (tiled[..., :1] != 0)).astype(tiled.dtype)


def _within(example: np.ndarray, array: np.ndarray, axes: Axes, sizes: Sizes, lengths_only: bool) -> np.ndarray:
    """Integers that fitted an axis of the example, as its lengths or its indices, are made to fit its new size."""
    if example.dtype.kind == "f" and _is_table(example, array):
        # Such as the image's index in front of a box. Compiled operators do not check it, and would read out of bounds.
        whole = (example == np.round(example)).all(0)
        tops = [
            min([np.inf, *(sizes[n] - 1 for n, size in axes.example.items() if top < size)]) for top in example.max(0)
        ]
        return np.where(whole & ~whole.all(), np.minimum(array, tops), array)
    if array.dtype.kind not in "iu" or not example.size or example.min() < 0 or example.max() <= 1:
        return array
    for name, size in axes.example.items():
        if example.max() == size and example.ndim <= 1 and sizes[name] != size:
            lengths = np.clip(array.astype(np.int64) * sizes[name] // size, 1, sizes[name])
            return np.where(array == array.max(initial=0), sizes[name], lengths)
    shrunk = [sizes[name] for name, size in axes.example.items() if example.max() <= size and sizes[name] < size]
    return array if lengths_only or not shrunk else np.minimum(array, max(min(shrunk) - 1, int(example.min() > 0)))
