"""Measures how far a language model's quantized logits are from the float file's.

The plain error of `error.py` says little here. Adding a number to all logits changes nothing, and most belong to
tokens that are never chosen. What counts is the distribution of the next token, so the error is the square root of its
mean Kullback-Leibler divergence. That divergence is also what the logarithm of the perplexity grows by, on text that
the float file predicts well. So an error of 0.1 costs about 1% in perplexity, and 0.25 about 6%.

An untrained model predicts almost nothing, so that even wrong weights would hardly move its distribution. Where that is
less than one nat from the uniform one, the divergence is therefore taken as a share of that distance. For nearly equal
logits, the error then becomes the plain one: the root mean square of the difference over the standard deviation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np


def token_error(got: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The last axis of each array runs over the vocabulary. A wrong shape or a new NaN counts as an infinite error."""
    divergences = []
    distances = []
    for got_logits, expected_logits in zip(got, expected, strict=True):
        if got_logits.shape != expected_logits.shape:
            return math.inf
        vocabulary_size = expected_logits.shape[-1]
        for got_row, row in zip(got_logits.reshape(-1, vocabulary_size), expected_logits.reshape(-1, vocabulary_size)):
            is_possible = np.isfinite(row)
            if not np.array_equal(is_possible, np.isfinite(got_row)):
                return math.inf
            if not is_possible.any():
                continue
            log_probabilities = _log_softmax(row[is_possible])
            probabilities = np.exp(log_probabilities)
            divergences.append(probabilities @ (log_probabilities - _log_softmax(got_row[is_possible])))
            distances.append(probabilities @ log_probabilities + math.log(len(probabilities)))
    if not divergences:
        return 0.0
    unit = np.clip(np.mean(distances), np.finfo(np.float32).tiny, 1)
    return math.sqrt(max(np.mean(divergences), 0) / unit)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())
