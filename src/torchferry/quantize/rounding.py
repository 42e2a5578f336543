"""Rounds a matrix of weights to integers, with no data to go by. Its rows are the output channels.

In 8 bits, each row has a scale, and its largest magnitude is the highest level.

In 4 bits there are only 16 levels, so each block of 32 neighbors in a row has a scale and a zero point of its own. A
weight stands for `(level - zero_point) * scale`. Spreading the levels over the block's whole range wastes them on its
one or two outliers, so several narrower ranges are tried too. For each, the weights are rounded, and the scale is then
fitted to those levels by least squares. The block keeps the candidate with the least squared error.

Zero is exact in both forms, and a row or a block of zeros gets a scale that is not zero.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

BLOCK_SIZE = 32
_HIGHEST_8_BIT_LEVEL = 127
_HIGHEST_4_BIT_LEVEL = 15
#: The shares of a block's range that are tried. On normally distributed weights, further ones gain under 1%.
_RANGE_SHARES = (1.04, 1.0, 0.96, 0.92, 0.87)
#: So many weights are rounded at once. They fit the cache, and no large temporary array is needed.
_CHUNK_SIZE = 2**16
_SMALLEST_SCALE = np.float32(1e-30)


class Rows(NamedTuple):
    """Signed levels in the matrix's shape, and a scale for each row."""

    levels: np.ndarray
    scales: np.ndarray


class Blocks(NamedTuple):
    """Levels from 0 to 15 in the matrix's shape. The parameters are `[rows, blocks]`; the last block may be short."""

    levels: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray


def round_rows(matrix: np.ndarray, bounds_pairs: bool) -> Rows:
    """With `bounds_pairs`, the sum of any two levels of a row is from -128 to 128. That costs up to one bit."""
    levels = np.empty(matrix.shape, np.int8)
    scales = np.empty(len(matrix), np.float32)
    for rows in _chunks(matrix):
        weights = np.ascontiguousarray(matrix[rows])
        extents = np.abs(weights).max(axis=1)
        if bounds_pairs:
            extents = np.maximum(_largest_pairs(weights), _largest_pairs(-weights))
        scales[rows] = np.maximum(extents / _HIGHEST_8_BIT_LEVEL, _SMALLEST_SCALE)
        levels[rows] = np.rint(weights / scales[rows, None])
    return Rows(levels, scales)


def _largest_pairs(weights: np.ndarray) -> np.ndarray:
    """Returns the sum of the two largest weights of each row, of which a negative one counts as zero."""
    positive = np.maximum(weights, 0)
    places = (np.arange(len(positive)), positive.argmax(axis=1))
    largest = positive[places]
    positive[places] = 0
    return largest + positive.max(axis=1)


def round_blocks(matrix: np.ndarray) -> Blocks:
    row_count, columns = matrix.shape
    block_count = -(-columns // BLOCK_SIZE)
    levels = np.empty(matrix.shape, np.uint8)
    scales = np.empty((row_count, block_count), np.float32)
    zero_points = np.empty((row_count, block_count), np.uint8)
    for rows in _chunks(matrix):
        padded = padded_to_multiple(matrix[rows], BLOCK_SIZE)
        # NumPy reduces much faster across long rows than along short ones, so each block becomes a column.
        best = _best_rounding(np.ascontiguousarray(padded.reshape(-1, BLOCK_SIZE).T))
        levels[rows] = best.levels.T.reshape(padded.shape)[:, :columns]
        scales[rows] = best.scales.reshape(-1, block_count)
        zero_points[rows] = best.zero_points.reshape(-1, block_count)
    return Blocks(levels, scales, zero_points)


def padded_to_multiple(matrix: np.ndarray, size: int) -> np.ndarray:
    """Appends zeros to each row, until its length is a multiple of `size`."""
    missing = -matrix.shape[1] % size
    if not missing:
        return matrix
    return np.pad(matrix, [(0, 0), (0, missing)])


def _chunks(matrix: np.ndarray) -> list[slice]:
    step = max(_CHUNK_SIZE // matrix.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def _best_rounding(blocks: np.ndarray) -> Blocks:
    """Rounds each column of `blocks`."""
    low = np.minimum(blocks.min(axis=0), 0)
    high = np.maximum(blocks.max(axis=0), 0)
    full_step = np.maximum((high - low) / _HIGHEST_4_BIT_LEVEL, _SMALLEST_SCALE)
    zero_points = np.rint(-low / full_step)
    in_steps = blocks / full_step

    def rounded(share: np.ndarray | float) -> np.ndarray:
        """The levels less the zero point, if they span this share of the range."""
        centered = np.rint(in_steps / share)
        np.maximum(centered, -zero_points, out=centered)
        return np.minimum(centered, _HIGHEST_4_BIT_LEVEL - zero_points, out=centered)

    factors = []
    gains = []
    for share in _RANGE_SHARES:
        centered = rounded(share)
        overlap = np.einsum("ij,ij->j", centered, in_steps)
        factor = overlap / np.maximum(np.einsum("ij,ij->j", centered, centered), 1)
        factors.append(factor)
        # The squared error is the weights' sum of squares, less this.
        gains.append(overlap * factor)
    best = np.argmax(gains, axis=0)
    levels = rounded(np.array(_RANGE_SHARES, np.float32)[best]) + zero_points
    scales = np.maximum(np.choose(best, factors) * full_step, _SMALLEST_SCALE)
    return Blocks(levels.astype(np.uint8), scales, zero_points.astype(np.uint8))
