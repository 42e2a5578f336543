"""A loop for recipes, which is recorded as one Loop however many turns it takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

Step = Callable[..., Sequence[Tensor]]


def repeat(count: Any, step: Step, *state: Tensor) -> Sequence[Tensor]:
    """`state = step(turn, *state)`, `count` times. The turn is a 0-d tensor, and the state keeps its shapes."""
    if has_torch_function(state):
        return handle_torch_function(repeat, state, count, step, *state)
    return unrolled(range(count), step, state)


def unrolled(turns: range, step: Step, state: Sequence[Tensor]) -> Sequence[Tensor]:
    for turn in turns:
        state = step(torch.tensor(turn), *state)
    return state


def halvings(size: Any) -> Any:
    """How often a size can be halved before nothing is left."""
    return size.bit_length() if type(size) is int else (2 ** torch.arange(40) <= size).sum()
