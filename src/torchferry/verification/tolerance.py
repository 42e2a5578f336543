"""How far a file may be from its model: as far as the model's own rounding, judged slice by slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchferry.core.arrays import Outputs

ROUNDINGS = 8  # times the model's own rounding error
RELATIVE = 1e-5  # of the scale
ABSOLUTE = 1e-6
LOOSE = 1e-4  # of max(1, scale); a limit beyond this gets a warning
_JUMP = 1e-3  # of the scale; a larger change under a nudge is a threshold that was crossed, and no rounding
_WIDESPREAD = 0.01  # of the elements; more jumps than that are rounding after all, in a very sensitive model
_FEW = 8  # elements, below which one slice tells too little about its rounding


@dataclass
class Verdict:
    """The element that is worst against its limit."""

    error: float
    limit: float
    index: tuple[int, ...]
    got: float
    expected: float
    loose: bool = False
    excused: bool = False

    @classmethod
    def of(cls, got: np.ndarray, expected: np.ndarray, error: np.ndarray, limit: np.ndarray) -> Verdict:
        if not expected.size:
            return cls(0.0, 0.0, (), 0.0, 0.0)
        with np.errstate(all="ignore"):
            share = np.where(error == 0, 0.0, error / limit)
        index = tuple(map(int, np.unravel_index(share.argmax(), share.shape)))
        return cls(float(error[index]), float(limit[index]), index, got[index].item(), expected[index].item())

    def __str__(self) -> str:
        return (
            f"is {self.got:.6g} at {list(self.index)}, where the model gives {self.expected:.6g}. "
            f"The error is {self.error:.3g}, and its limit {self.limit:.3g}."
        )

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    @property
    def share(self) -> float:
        return self.error / self.limit if self.limit else np.inf if self.error else 0.0


class Tolerance:
    """For one output. Slices of very few elements also draw on what earlier probes showed of their rounding."""

    def __init__(self) -> None:
        self._earlier: dict[tuple[int, int], np.ndarray] = {}

    def judge(
        self, got: np.ndarray, expected: np.ndarray, nudged: Sequence[np.ndarray], tied: Sequence[np.ndarray]
    ) -> Verdict:
        """`ulp_perturbed` and `with_ties_broken` are the model's outputs under other roundings, and with its
        ties broken otherwise."""
        if not expected.size:
            return Verdict.of(got, expected, got, got)
        nudged, tied = ([each for each in variants if each.shape == expected.shape] for variants in (nudged, tied))
        error = distance(got, expected)
        limit = self._limit(expected, nudged) if expected.dtype.kind in "fc" else np.zeros(expected.shape)
        failing = error > limit
        if failing.any():
            # An element is excused where the model itself gives that value, or where its ties leave it quite open.
            excused = np.any(
                [
                    np.zeros_like(failing),
                    *(
                        distance(got, each) <= limit
                        for each in (*nudged, *tied)
                        if (distance(each, expected) > _jump(expected)).any()
                    ),
                ],
                0,
            )
            if tied:
                differ = [
                    distance(a, b) > np.maximum(limit, _jump(expected)) for a, b in zip(tied, [*tied[1:], expected])
                ]
                spread = np.sort(np.stack([each.real.astype(np.float64) for each in (expected, *tied)]), 0)
                excused |= np.any(differ, 0) & ((np.diff(spread, axis=0) > _jump(expected)).sum(0) >= 2)
            error = np.where(failing & excused, 0.0, error)
        verdict = Verdict.of(got, expected, error, limit)
        verdict.loose = bool(limit.max() > max(LOOSE, 4 * _epsilon(expected)) * max(1.0, _magnitude(expected).max()))
        verdict.excused = bool((failing & (error == 0)).any())
        return verdict

    def allowance(self, expected: np.ndarray, variants: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each element's limit, and those of the model's other outputs that jump, and so are as right."""
        variants = [each for each in variants if each.shape == expected.shape]
        is_real = expected.dtype.kind in "fc" and expected.size
        others = [each for each in variants if expected.size and (distance(each, expected) > _jump(expected)).any()]
        return self._limit(expected, variants) if is_real else np.zeros(expected.shape), others

    def _limit(self, expected: np.ndarray, nudged: Sequence[np.ndarray]) -> np.ndarray:
        magnitude = _magnitude(expected)
        rounding = np.zeros(expected.shape)
        for each in nudged:
            change = distance(each, expected)
            jumps = change > _jump(expected)
            is_sensitive = jumps.sum() > max(_FEW, _WIDESPREAD * jumps.size)
            rounding = np.maximum(rounding, np.where(~jumps | (is_sensitive & np.isfinite(change)), change, 0.0))
        relative, limit = max(RELATIVE, 2 * _epsilon(expected)), np.full(expected.shape, np.inf)
        for axis in range(max(expected.ndim, 1)):
            others = tuple(other for other in range(expected.ndim) if other != axis)
            noise = rounding.max(others, keepdims=True)
            if expected.size < _FEW * noise.size:
                key = (axis - expected.ndim, noise.size)
                noise = np.maximum(noise, self._earlier.get(key, np.zeros(noise.size)).reshape(noise.shape))
                self._earlier[key] = noise.reshape(-1)
            limit = np.minimum(limit, np.maximum(ROUNDINGS * noise, relative * magnitude.max(others, keepdims=True)))
        return np.asarray(np.maximum(limit, ABSOLUTE))


def differing_outputs(outputs: Outputs, expected: Outputs) -> list[str]:
    return [
        name
        for name, array in outputs.items()
        if (array.shape, array.dtype) != (expected[name].shape, expected[name].dtype)
        or not Tolerance().judge(array, expected[name], [], []).passed
    ]


def _epsilon(array: np.ndarray) -> float:
    return float(np.finfo(array.dtype).eps) if array.dtype.kind in "fc" else 0.0


def _magnitude(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), np.abs(array.astype(np.result_type(array.dtype, np.float64))), 0.0)


def _jump(expected: np.ndarray) -> float:
    return (
        max(_JUMP, 16 * _epsilon(expected)) * float(_magnitude(expected).max()) if expected.dtype.kind in "fc" else 0.0
    )


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Zero between equal infinities and between NaNs; infinite between one of those and a number."""
    with np.errstate(all="ignore"):
        apart = np.abs(a.astype(np.result_type(a.dtype, np.float64)) - b)
    same = (a == b) | ((a != a) & (b != b))
    return np.where(
        same, 0.0, np.where(np.isnan(apart), np.inf, np.maximum(apart, 1.0 if b.dtype.kind in "iu" else 0.0))
    )
