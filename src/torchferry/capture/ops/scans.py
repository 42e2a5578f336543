"""Running sums, products and extremes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.repeating import halvings, repeat


@translates("cumsum")
def cumsum(op: GraphBuilder, x: Value, dim: int, **_: Any) -> Value:
    return op.CumSum(op.cast(x), op.literal(dim % x.rank)) if x.rank else op.cast(x)


def _scan(combine: Callable[..., Sequence[Tensor]], dim: int, *state: Tensor) -> list[Tensor]:
    """Each turn doubles how far back an element has looked. `combine` gets the earlier state, then the later."""
    if not state[0].dim():
        return [x.clone() for x in state]
    length = state[0].shape[dim]
    places = torch.arange(length, device=state[0].device)

    def step(turn: Tensor, *later: Tensor) -> list[Tensor]:
        back = places - 2**turn
        combined = combine(*(x.index_select(-1, back.clamp_min(0)) for x in later), *later)
        return [torch.where(back >= 0, new, old) for new, old in zip(combined, later)]

    results = repeat(halvings(length - 1), step, *(x.movedim(dim, -1) for x in state))
    return [x.movedim(-1, dim).clone() for x in results]


@decomposition("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Tensor:
    return _scan(
        lambda a, b: [a * b], dim, x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    )[0]


decomposition("logcumsumexp")(lambda x, dim: _scan(lambda a, b: [torch.logaddexp(a, b)], dim, x)[0])


def _running_extreme(wins: Callable[..., Tensor], x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Of equal values the last counts, and NaN beats all."""

    def combine(a: Tensor, at_a: Tensor, b: Tensor, at_b: Tensor) -> list[Tensor]:
        is_later = wins(b, a) | b.isnan()
        return [torch.where(is_later, b, a), torch.where(is_later, at_b, at_a)]

    return tuple(_scan(combine, dim, x, torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1))


decomposition("cummax")(functools.partial(_running_extreme, torch.ge))
decomposition("cummin")(functools.partial(_running_extreme, torch.le))
