"""What calibration learns of a tensor's values."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class TensorStatistics:
    """Over some runs. A vector is None if its axis changed in size, or if a value was not finite."""

    #: The range of its finite values, widened to include zero.
    low: float
    high: float
    runs: int = 1
    #: For each index of axis 1, which a convolution or a Gemm sums over.
    channel_highs: np.ndarray | None = None
    channel_means: np.ndarray | None = None
    #: For each index of the last axis, which a MatMul sums over.
    feature_means: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> TensorStatistics | None:
        """Returns None for an array without a finite value."""
        is_finite = np.isfinite(array)
        if not is_finite.any():
            return None
        if array.ndim < 2 or not is_finite.all():
            return cls(float(array.min(initial=0, where=is_finite)), float(array.max(initial=0, where=is_finite)))
        by_channel = array.reshape(*array.shape[:2], -1)
        channel_highs = by_channel.max((0, 2))
        with np.errstate(over="ignore"):  # as for a mask of the lowest float
            channel_means = by_channel.mean((0, 2))
            feature_means = array.reshape(-1, array.shape[-1]).mean(0)
        low = float(array.min(initial=0))
        return cls(low, float(channel_highs.max(initial=0)), 1, channel_highs, channel_means, feature_means)

    def joined(self, other: TensorStatistics) -> TensorStatistics:
        runs = self.runs + other.runs
        return TensorStatistics(
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            runs=runs,
            channel_highs=_higher(self.channel_highs, other.channel_highs),
            channel_means=_blended(self.channel_means, other.channel_means, other.runs / runs),
            feature_means=_blended(self.feature_means, other.feature_means, other.runs / runs),
        )

    def scaled(self, factors: np.ndarray) -> TensorStatistics:
        """Returns those of a tensor without negative values, once each channel is multiplied by its factor."""
        assert self.channel_highs is not None
        assert self.channel_means is not None
        highs = self.channel_highs * factors
        means = self.channel_means * factors
        return replace(self, high=float(highs.max()), channel_highs=highs, channel_means=means, feature_means=None)


def _higher(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None or first.shape != second.shape:
        return None
    return np.maximum(first, second)


def _blended(first: np.ndarray | None, second: np.ndarray | None, share_of_second: float) -> np.ndarray | None:
    if first is None or second is None or first.shape != second.shape:
        return None
    return (1 - share_of_second) * first + share_of_second * second
