"""A loop for decompositions, which can be traced as one ONNX Loop however many iterations it takes.

A Python `for` in a decomposition would be unrolled, and would specialize the size that it counts to. `repeat` takes
the body as a function instead. This sums the rows of `x`, for any number of rows:

    def add_row(i: Tensor, total: Tensor) -> list[Tensor]:
        return [total + x.index_select(0, i)]

    [total] = repeat(x.shape[0], add_row, x.new_zeros(1, x.shape[1]))

While a model is traced, `tracer/decomposition_loops.py` takes over the call. Otherwise it is a plain loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

#: The body of a loop. It takes the iteration's index and the state, and returns the next state.
Step = Callable[..., Sequence[Tensor]]

_SIZE_BITS = 40  # A symbolic size is taken to be under 2**40, which is more elements than fit in memory.


def repeat(count: Any, step: Step, *state: Tensor) -> Sequence[Tensor]:
    """Runs `state = step(index, *state)` `count` times, and returns the final state.

    `count` is an int, a symbolic size or a 0-d tensor. `index` is a 0-d tensor. The state must keep its shapes.
    """
    if has_torch_function(state):
        return handle_torch_function(repeat, state, count, step, *state)
    return unrolled(range(count), step, state)


def unrolled(iterations: range, step: Step, state: Sequence[Tensor]) -> Sequence[Tensor]:
    """Runs the given iterations of a `repeat` as a Python loop."""
    for index in iterations:
        state = step(torch.tensor(index), *state)
    return state


def bit_length(size: Any) -> Any:
    """Counts how often a size can be halved before it is zero. For a symbolic size the count is a 0-d tensor."""
    if type(size) is int:
        return size.bit_length()
    return (2 ** torch.arange(_SIZE_BITS) <= size).sum()
