"""Decides how far a file's output may be from the reference's.

No fixed tolerance fits all models. One that passes a deep network in which rounding errors add up would also pass a
wrong epsilon in a shallow one. So the tolerance is measured: we run the reference again with ULP-perturbed inputs
and weights, and allow the file a multiple of how far the reference moved. For a float32 output that is

    max(ROUNDING_FACTOR * rounding error, RELATIVE * scale, ABSOLUTE)

where the scale is the largest finite magnitude. Large values must not hide errors in small ones, so rounding error
and scale are taken per *slice*: the elements that share an index on one axis, such as a row or a column. An element
gets the smallest tolerance of the slices that it is in. With a detector's rows of (x, y, score), and before any
rounding error is measured:

    expected   [[600, 400, 0.9],        tolerance   [[6e-3, 4e-3, 9e-6],
                [200, 100, 0.5]]                     [2e-3, 2e-3, 9e-6]]

Some outputs are not continuous: a score on a threshold, or a tie in `topk`, makes them *jump* under the smallest
perturbation. This module keeps these things true:

- A few jumps do not widen the tolerance. Instead an element is *excused* if the reference itself gives the file's
  value in some run.
- Integers and bools have no tolerance. They must be equal or excused.
- A model that is itself quantized also gets about as much as `quantization_noise` moves it. No other does.
- NaN matches only NaN, and an infinity only the same infinity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from torchferry.core.arrays import Outputs
from torchferry.core.evidence import LargestError

#: The file may be off by this many times the reference's own rounding error, of which a few runs see only a sample.
ROUNDING_FACTOR = 8
#: The same for quantization noise. It is less than 2, so an output that moves by one step may not be off by two.
_QUANTIZATION_FACTOR = 1.5
#: The smallest tolerance as a share of the scale, and the smallest tolerance of all.
RELATIVE = 1e-5
ABSOLUTE = 1e-6
#: A tolerance above this share of max(1, scale) could hide a real fault, so the user gets a warning.
LOOSE = 1e-4
#: A perturbation that moves an element by more than this share of the scale made it jump. That is not rounding.
_JUMP = 1e-3
#: If more than this share of the elements jump, and more than a few, it is rounding after all in a sensitive model.
_WIDESPREAD_JUMPS = 0.01
#: Fewer elements than this tell too little about the rounding error.
_FEW_ELEMENTS = 8


@dataclass
class Verdict:
    """The result of comparing one output in one probe. Most fields describe the worst element, by error/tolerance."""

    error: float
    #: The tolerance of that element.
    tolerance: float
    index: tuple[int, ...]
    got: float
    expected: float
    #: Whether any element's tolerance is above `LOOSE`.
    loose: bool = False
    #: Whether any element is beyond its tolerance, but excused.
    excused: bool = False
    #: The largest part of any tolerance that is due to the model's own quantization.
    quantization: float = 0.0
    #: The largest error of any element that is not excused. It is 0 for integers and bools.
    largest: LargestError = field(default_factory=LargestError)

    @classmethod
    def of(cls, got: np.ndarray, expected: np.ndarray, error: np.ndarray, tolerance: np.ndarray) -> Verdict:
        """Finds the worst element. All four arrays have one shape, and `error` is 0 for excused elements."""
        if not expected.size:
            return cls(error=0.0, tolerance=0.0, index=(), got=0.0, expected=0.0)
        with np.errstate(all="ignore"):
            shares = np.where(error == 0, 0.0, error / tolerance)
        index = tuple(map(int, np.unravel_index(shares.argmax(), shares.shape)))
        return cls(
            error=float(error[index]),
            tolerance=float(tolerance[index]),
            index=index,
            got=got[index].item(),
            expected=expected[index].item(),
            largest=_largest_error(expected, error),
        )

    def __str__(self) -> str:
        """Continues a sentence that begins with the name of the output."""
        return (
            f"is {self.got:.6g} at {list(self.index)}, where the model gives {self.expected:.6g}. "
            f"The error is {self.error:.3g}, and its tolerance {self.tolerance:.3g}."
        )

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def share_of_tolerance(self) -> float:
        """The error as a share of the tolerance. Above 1, the output fails."""
        if self.tolerance:
            return self.error / self.tolerance
        return np.inf if self.error else 0.0


class Tolerance:
    """Judges one output over all probes. The `Verifier` owns one for each output.

    It has a memory, because a slice with very few elements shows little of its rounding error in a single probe.
    Such slices also use the largest error that they showed in earlier probes.
    """

    def __init__(self) -> None:
        #: The rounding error of each small slice, keyed by its axis (counted from the last) and that axis's size.
        self._earlier_rounding: dict[tuple[int, int], np.ndarray] = {}

    def judge(
        self,
        got: np.ndarray,
        expected: np.ndarray,
        perturbed: Sequence[np.ndarray],
        tie_broken: Sequence[np.ndarray],
        noisy: Sequence[np.ndarray] = (),
    ) -> Verdict:
        """Compares the file's output with the reference's, which has the same shape.

        `perturbed`, `tie_broken` and `noisy` hold this output from the runs of the reference's `ulp_perturbed`,
        `with_ties_broken` and `with_quantization_noise`. All may be empty, and then the tolerance is at its smallest.
        """
        if not expected.size:
            return Verdict.of(got, expected, got, got)
        perturbed = _with_shape_of(expected, perturbed)
        tie_broken = _with_shape_of(expected, tie_broken)
        error = distance(got, expected)
        tolerance = self._tolerance(expected, perturbed)
        float_tolerance = tolerance
        if noisy and _is_inexact(expected):
            # A perturbed run that changed a level must not count as rounding error, of which a multiple is allowed.
            steps = quantization_tolerance(expected, noisy)
            float_tolerance = np.where(steps > 0, self._tolerance(expected, []), tolerance)
            tolerance = float_tolerance
            if _is_like_noise(np.maximum(error - float_tolerance, 0), expected, noisy):
                tolerance = float_tolerance + steps
        elif noisy:
            tie_broken = [*tie_broken, *_with_shape_of(expected, noisy)]

        failing = error > tolerance
        if failing.any():
            excused = np.zeros(expected.shape, bool)
            for variant in _that_jump(expected, [*perturbed, *tie_broken]):
                excused = excused | (distance(got, variant) <= tolerance)
            error = np.where(failing & excused, 0.0, error)

        verdict = Verdict.of(got, expected, error, tolerance)
        loose_share = max(LOOSE, 4 * _epsilon(expected))  # the smallest tolerance of float16 is above LOOSE
        verdict.loose = bool(float_tolerance.max() > loose_share * max(1.0, _scale(expected)))
        verdict.quantization = float((tolerance - float_tolerance).max())
        verdict.largest = replace(verdict.largest, has_quantization_steps=verdict.quantization > 0)
        verdict.excused = bool((failing & (error == 0)).any())
        return verdict

    def tolerances_and_jumps(
        self, expected: np.ndarray, variants: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns what is needed to judge this output later, without the reference.

        That is the tolerance of each element, and those of the reference's other outputs that jump, whose values are
        as right as the expected ones.
        """
        if not expected.size:
            return np.zeros(expected.shape), []
        variants = _with_shape_of(expected, variants)
        return self._tolerance(expected, variants), _that_jump(expected, variants)

    def _tolerance(self, expected: np.ndarray, perturbed: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the tolerance of each element: the smallest over the slices that it is in."""
        if not _is_inexact(expected):
            return np.zeros(expected.shape)
        magnitude = _magnitude(expected)
        rounding = _rounding_error(expected, perturbed)
        relative = max(RELATIVE, 2 * _epsilon(expected))

        tolerance = np.array(np.inf)  # it gains an axis with each slice
        for axis in range(max(expected.ndim, 1)):  # a scalar is one slice
            other_axes = tuple(other for other in range(expected.ndim) if other != axis)
            slice_rounding = rounding.max(other_axes, keepdims=True)
            slice_scale = magnitude.max(other_axes, keepdims=True)
            elements_per_slice = expected.size // slice_rounding.size
            if elements_per_slice < _FEW_ELEMENTS:
                slice_rounding = self._pool_with_earlier(axis - expected.ndim, slice_rounding)
            slice_tolerance = np.maximum(ROUNDING_FACTOR * slice_rounding, relative * slice_scale)
            tolerance = np.minimum(tolerance, np.maximum(slice_tolerance, ABSOLUTE))
        return np.asarray(tolerance)

    def _pool_with_earlier(self, axis: int, slice_rounding: np.ndarray) -> np.ndarray:
        """Returns the largest rounding error that each slice has shown so far, and remembers it."""
        key = (axis, slice_rounding.size)
        earlier = self._earlier_rounding.get(key, np.zeros(slice_rounding.size))
        pooled = np.maximum(slice_rounding, earlier.reshape(slice_rounding.shape))
        self._earlier_rounding[key] = pooled.reshape(-1)
        return pooled


def differing_outputs(outputs: Outputs, expected: Outputs) -> list[str]:
    """Returns the names of the outputs that differ in shape, in dtype, or by more than the smallest tolerance."""
    differing = []
    for name, array in outputs.items():
        has_same_type = array.shape == expected[name].shape and array.dtype == expected[name].dtype
        if not has_same_type or not Tolerance().judge(array, expected[name], [], []).passed:
            differing.append(name)
    return differing


def distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns `abs(x - y)`. It is 0 between equal infinities and between NaNs, and infinite from those to all else."""
    with np.errstate(all="ignore"):
        difference = np.abs(_widened(x) - y)
    if y.dtype.kind in "iu":  # large integers that differ can be equal in float64
        difference = np.maximum(difference, 1.0)
    elif np.isfinite(difference.max(initial=0)):  # the usual case needs no further pass over the elements
        return np.asarray(difference)
    are_both_nan = (x != x) & (y != y)
    return np.where((x == y) | are_both_nan, 0.0, np.where(np.isnan(difference), np.inf, difference))


def open_by_ties(got: np.ndarray, expected: np.ndarray, tie_broken: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the elements that take at least three clearly different values, depending on how ties are broken.

    Where so many scores tie, a few runs cannot show every right answer, so these elements cannot be compared. But the
    file's value must still be like those that were seen: no further from their range than that is wide.
    """
    threshold = _jump_threshold(expected)
    variants = (expected, *_with_shape_of(expected, tie_broken))
    values = np.stack([variant.real.astype(np.float64) for variant in variants])
    with np.errstate(invalid="ignore"):
        gaps = np.diff(np.sort(values, axis=0), axis=0)
    is_open = (gaps > threshold).sum(axis=0) >= 2
    seen = values[:, is_open]
    seen = seen[np.isfinite(seen)]
    if not seen.size:
        return np.zeros(expected.shape, bool)
    width = np.ptp(seen)
    return np.asarray(is_open & (got.real >= seen.min() - width) & (got.real <= seen.max() + width))


def ill_conditioned(expected: np.ndarray, variants: Sequence[np.ndarray], in_example: np.ndarray) -> np.ndarray:
    """Returns the elements that jump in some variant, or all if that is common.

    A jump is measured by the scale of the example's output too, so that noise around zero is none.
    """
    threshold = max(_jump_threshold(expected), _jump_threshold(in_example) if in_example.size else 0.0)
    jumps = np.zeros(expected.shape, bool)
    for variant in variants:
        jumps |= distance(variant, expected) > threshold
    return np.ones_like(jumps) if _are_widespread(jumps) else jumps


def quantization_tolerance(expected: np.ndarray, noisy: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a tolerance for each element, by how far quantization noise moved the slices that it is in.

    A slice of very few elements may have stood still by chance, so the whole output is taken in its place.
    """
    change = np.zeros(expected.shape)
    for variant in _with_shape_of(expected, noisy):
        change = np.maximum(change, np.nan_to_num(distance(variant, expected), posinf=0))
    movement = np.full(expected.shape, change.max(initial=0))
    for axis, size in enumerate(expected.shape):
        if expected.size >= _FEW_ELEMENTS * size > 0:
            other_axes = tuple(other for other in range(expected.ndim) if other != axis)
            movement = np.minimum(movement, change.max(other_axes, keepdims=True))
    return _QUANTIZATION_FACTOR * movement


def _is_like_noise(error: np.ndarray, expected: np.ndarray, noisy: Sequence[np.ndarray]) -> bool:
    """Whether the mean error is no more than such noise causes. A wrong scale is small too, but shows everywhere."""
    changes = [np.nan_to_num(distance(variant, expected), posinf=0) for variant in _with_shape_of(expected, noisy)]
    return any(error.mean() <= _QUANTIZATION_FACTOR * change.mean() for change in changes)


def common_movement(expected: np.ndarray, variants: Sequence[np.ndarray], in_example: np.ndarray) -> float:
    """Returns how far more than a few elements move in one of the variants, or 0 if that is ordinary rounding.

    A few may have jumped over a threshold. If more move far, the output as a whole is ill-conditioned, even in slices
    that a clamp has held still in every variant.
    """
    if not _is_inexact(expected) or expected.size <= _FEW_ELEMENTS:
        return 0.0
    movement = 0.0
    for variant in _with_shape_of(expected, variants):
        change = np.nan_to_num(distance(variant, expected), posinf=0).ravel()
        movement = max(movement, float(np.partition(change, -1 - _FEW_ELEMENTS)[-1 - _FEW_ELEMENTS]))
    scale = max(_magnitude(expected).max(), _magnitude(in_example).max(initial=0))
    return movement if movement > max(LOOSE, 4 * _epsilon(expected)) * scale else 0.0


def _rounding_error(expected: np.ndarray, perturbed: Sequence[np.ndarray]) -> np.ndarray:
    """Returns how far each element moved at most in the perturbed runs, leaving out jumps unless they are common."""
    rounding = np.zeros(expected.shape)
    for variant in perturbed:
        change = distance(variant, expected)
        jumps = change > _jump_threshold(expected)
        is_rounding = ~jumps
        if _are_widespread(jumps):
            is_rounding = np.isfinite(change)
        rounding = np.maximum(rounding, np.where(is_rounding, change, 0.0))
    return rounding


def _that_jump(expected: np.ndarray, variants: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the variants in which any element jumps."""
    return [variant for variant in variants if (distance(variant, expected) > _jump_threshold(expected)).any()]


def _are_widespread(jumps: np.ndarray) -> bool:
    return bool(jumps.sum() > max(_FEW_ELEMENTS, _WIDESPREAD_JUMPS * jumps.size))


def _jump_threshold(expected: np.ndarray) -> float:
    """Returns the change above which an element has jumped. For integers and bools, any change is a jump."""
    if not _is_inexact(expected):
        return 0.0
    return max(_JUMP, 16 * _epsilon(expected)) * _scale(expected)


def _largest_error(expected: np.ndarray, error: np.ndarray) -> LargestError:
    """Returns the largest error of a float output, also relative to its scale. An all-zero output has no scale."""
    if not _is_inexact(expected):
        return LargestError()
    absolute = float(error.max())
    scale = _scale(expected)
    relative = absolute / scale if scale else 0.0
    return LargestError(absolute, relative)


def _with_shape_of(expected: np.ndarray, variants: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Drops the variants of another shape, which occur where the number of results depends on the data."""
    return [variant for variant in variants if variant.shape == expected.shape]


def _is_inexact(array: np.ndarray) -> bool:
    """Whether the array holds real or complex floats."""
    return array.dtype.kind in "fc"


def _epsilon(array: np.ndarray) -> float:
    return float(np.finfo(array.dtype).eps) if _is_inexact(array) else 0.0


def _widened(array: np.ndarray) -> np.ndarray:
    """Converts to float64, or to complex128."""
    return array.astype(np.result_type(array.dtype, np.float64))


def _scale(array: np.ndarray) -> float:
    """Returns the largest finite magnitude."""
    if array.dtype.kind == "f":
        scale = float(np.abs(array).max())
        if np.isfinite(scale):
            return scale
    return float(_magnitude(array).max())


def _magnitude(array: np.ndarray) -> np.ndarray:
    """Returns the absolute values, with 0 for infinities and NaNs."""
    magnitude = np.asarray(np.abs(_widened(array)))
    if np.isfinite(magnitude.max(initial=0)):
        return magnitude
    return np.where(np.isfinite(array), magnitude, 0.0)
