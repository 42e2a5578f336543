"""What `bench` runs a folder on. The values are ones, as a step's time depends only on its sizes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.interface import Port
from torchferry.generation import folder
from torchferry.generation.decoding import Decoding

#: The tokens of the prompt, and of an encoder's text.
PROMPT_LENGTH = 32
#: The steps that are timed in each round.
_STEPS = 8
#: The size of any other dynamic axis of an encoder, by the input's rank: a second of sound, or many of its frames.
_SAMPLES = 16000
_FRAMES = 224


def median_step(decoding: Decoding) -> float:
    """Reads a prompt, and returns the median seconds for each token after it."""
    decoding.step(np.ones((1, PROMPT_LENGTH), np.int64))
    times = []
    for _ in range(_STEPS):
        start = time.perf_counter()
        decoding.step(np.ones((1, 1), np.int64))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def encoder_inputs(ports: Sequence[Port]) -> Feed:
    sizes = {folder.BATCH: 1, folder.ENCODER_LENGTH: PROMPT_LENGTH}
    return {port["name"]: _ones(port, sizes, _SAMPLES if len(port["shape"]) == 2 else _FRAMES) for port in ports}


def later_step(ports: Sequence[Port], encoded: Feed) -> Feed:
    """Returns all the inputs of the step after the prompt, for a runtime's profiler."""
    sizes = {folder.PAST_LENGTH: PROMPT_LENGTH, folder.TOTAL_LENGTH: PROMPT_LENGTH + 1}
    if encoded:
        sizes[folder.PAST_ENCODER_LENGTH] = encoded["encoder_hidden_states"].shape[1]
    return {port["name"]: encoded.get(port["name"], _ones(port, sizes, 1)) for port in ports}


def _ones(port: Port, sizes: Mapping[str, int], other_size: int) -> np.ndarray:
    shape = [size if isinstance(size, int) else sizes.get(str(size), other_size) for size in port["shape"]]
    return np.ones(shape, port["dtype"])
