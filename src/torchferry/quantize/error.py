"""Measures how far a quantized file's outputs are from the float file's. This is the number that `--max-error` bounds.

Scores with a standard deviation of 2 that are typically 0.1 off have the error 0.05. So do class ids of which one in
twenty is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torchferry.core.arrays import Outputs


def quantization_error(got: Sequence[Outputs], expected: Sequence[Outputs]) -> float:
    """Returns the error of the worst output, each taken over all runs together. A wrong shape counts as infinite."""
    errors = [0.0]
    for name in expected[0]:
        got_arrays = [outputs[name] for outputs in got]
        expected_arrays = [outputs[name] for outputs in expected]
        if any(x.shape != y.shape for x, y in zip(got_arrays, expected_arrays)):
            return math.inf
        errors.append(_output_error(_flattened(got_arrays), _flattened(expected_arrays)))
    return max(errors)


def _flattened(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1) for array in arrays])


def _output_error(got: np.ndarray, expected: np.ndarray) -> float:
    """For floats, the root mean square of the error over the standard deviation. Else, the share of wrong elements.

    An infinity or a NaN that appears or disappears counts as an infinite error.
    """
    if expected.dtype.kind != "f":
        return float((got != expected).sum()) / max(expected.size, 1)
    is_finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(got[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    if not is_finite.any():
        return 0.0
    got = got[is_finite].astype(np.float64)
    expected = expected[is_finite].astype(np.float64)
    root_mean_square = np.sqrt(np.mean((got - expected) ** 2))
    scale = expected.std() or abs(expected[0]) or 1  # a constant output has no deviation
    return float(root_mean_square / scale)
