"""Measures how far a quantized file's outputs are from the float file's. This is the number that `--max-error` bounds.

Scores with a standard deviation of 2 that are typically 0.1 off have the error 0.05. So do class ids of which one in
twenty is wrong.

A mask, such as -1e9 in place of some scores, has a deviation beside which any error vanishes. So the values beneath
a mask are also measured on their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torchferry.core.arrays import Outputs
from torchferry.core.diagnostics import Diagnostics

#: The values of a mask are within a factor of ten of the output's largest magnitude, which is at least this.
_SMALLEST_MASK = 1e3
#: And that is more than this multiple of every other value.
_GAP_BELOW_MASK = 100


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


def warn_of_unmeasured_outputs(expected: Sequence[Outputs], diagnostics: Diagnostics) -> None:
    """An output without a finite element has the error 0, whatever quantization did to the layers before it."""
    for name in expected[0]:
        if not any(np.isfinite(outputs[name]).any() for outputs in expected):
            diagnostics.warn(
                f"The error says nothing of '{name}', which is empty or not finite for every input that it was "
                "measured on. Give inputs for which the model has a result."
            )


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
    return _finite_error(got[is_finite].astype(np.float64), expected[is_finite].astype(np.float64))


def _finite_error(got: np.ndarray, expected: np.ndarray) -> float:
    root_mean_square = np.sqrt(np.mean((got - expected) ** 2))
    scale = expected.std() or abs(expected[0]) or 1  # a constant output has no deviation
    error = float(root_mean_square / scale)

    magnitudes = np.abs(expected)
    largest = magnitudes.max()
    is_ordinary = magnitudes < largest / 10
    largest_ordinary = magnitudes.max(initial=0, where=is_ordinary)
    if largest >= _SMALLEST_MASK and 0 < largest_ordinary < largest / _GAP_BELOW_MASK:
        return max(error, _finite_error(got[is_ordinary], expected[is_ordinary]))
    return error
