"""Reads a WAV file as the mono sound that a feature extractor takes."""

from __future__ import annotations

import math
import warnings
from pathlib import Path

import numpy as np

from torchferry.core.errors import UsageError, describe_exception
from torchferry.core.packages import require_package

#: Sound cards record at rates within these. Another is a damaged header, and resampling from it could fill the memory.
_RATES = range(1_000, 768_001)


def read_wav(path: Path, rate: int) -> np.ndarray:
    """Returns float32 samples from -1 to 1, at this rate. The channels are averaged."""
    own_rate, stored = _read_stored(path)
    samples = _from_minus_one_to_one(stored).reshape(len(stored), -1).mean(axis=1)
    if own_rate != rate:
        from scipy.signal import resample_poly

        common = math.gcd(rate, own_rate)
        samples = resample_poly(samples, rate // common, own_rate // common)
    return np.asarray(samples, np.float32)


def rate_of(path: Path) -> int:
    rate, _ = _read_stored(path)
    return rate


def _read_stored(path: Path) -> tuple[int, np.ndarray]:
    require_package("scipy", "scipy", extra="transformers")
    from scipy.io import wavfile

    try:
        # A recorder that writes to a pipe leaves a wrong length in the header, and SciPy warns of that.
        with warnings.catch_warnings(action="ignore"):
            own_rate, stored = wavfile.read(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # a damaged header raises whatever the arithmetic on it does
        message = f"{path} is not a WAV file of plain samples. {describe_exception(error)}"
        raise UsageError(message, hint="Convert it, as with: ffmpeg -i FILE sound.wav") from error
    if not stored.size or own_rate not in _RATES:
        raise UsageError(f"{path} holds no sound: it has {len(stored)} samples, at {own_rate} a second.")
    return own_rate, stored


def _from_minus_one_to_one(stored: np.ndarray) -> np.ndarray:
    """SciPy puts 24 bits at the top of 32. Samples of 8 bits have no sign."""
    samples = stored.astype(np.float32)
    if stored.dtype.kind == "f":
        return samples
    half_range = 2.0 ** (8 * stored.itemsize - 1)
    if stored.dtype.kind == "u":
        samples -= half_range
    return samples / half_range
