"""Reads and sets the state of the random generators of Python, NumPy and torch."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np
import torch

#: The generators whose numbers a trace takes for constants. Those of torch become random operators.
UNTRACED_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
GENERATORS = (*UNTRACED_GENERATORS, torch.Generator)


def get_state(generator: Any) -> bytes:
    """The state as bytes, so that two can be compared."""
    if isinstance(generator, random.SystemRandom):  # it has none
        return b""
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def set_state(generator: Any, state: bytes) -> None:
    """Takes what `get_state` gave for this generator."""
    if isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8))
    else:
        getattr(generator, "bit_generator", generator).state = pickle.loads(state)
