"""Running sums, products and extremes, and the differences that undo a running sum.

ONNX has only CumSum. The others use the Hillis-Steele scan, which needs log2(n) iterations over the whole tensor:
iteration i combines each element with the one 2^i positions before it. For a running product:

    input          [2, 3, 4, 5]
    distance 1     [2, 6, 12, 20]
    distance 2     [2, 6, 24, 120]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.repeating import bit_length, repeat


@translates("cumsum")
def cumsum(op: GraphBuilder, x: Value, dim: int, **_: Any) -> Value:
    x = op.cast(x)
    if x.rank == 0:
        return x
    return op.CumSum(x, op.literal(dim % x.rank))


def _scan(combine: Callable[..., Sequence[Tensor]], dim: int, *state: Tensor) -> list[Tensor]:
    """Scans tensors of one shape along `dim`. `combine(*earlier, *later)` must be associative."""
    if state[0].dim() == 0:
        return [x.clone() for x in state]
    length = state[0].shape[dim]
    positions = torch.arange(length, device=state[0].device)

    def step(iteration: Tensor, *later: Tensor) -> list[Tensor]:
        sources = positions - 2**iteration
        earlier = [x.index_select(-1, sources.clamp_min(0)) for x in later]
        combined = combine(*earlier, *later)
        return [torch.where(sources >= 0, new, old) for new, old in zip(combined, later)]

    results = repeat(bit_length(length - 1), step, *(x.movedim(dim, -1) for x in state))
    return [x.movedim(-1, dim).clone() for x in results]


@decomposition("diff")
def diff(x: Tensor, order: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Tensor:
    """torch's own definition takes the length as a plain number if that is below the order, as for no rows."""
    if order <= 0:
        return NotImplemented
    parts = [part for part in (prepend, x, append) if part is not None]
    if len(parts) > 1:
        x = torch.cat(parts, dim)
    for _ in range(order):
        later = torch.ops.aten.slice(x, dim, 1)
        earlier = torch.ops.aten.slice(x, dim, 0, -1)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@decomposition("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.int64
    [result] = _scan(lambda a, b: [a * b], dim, x.to(dtype))
    return result


@decomposition("logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    [result] = _scan(lambda a, b: [torch.logaddexp(a, b)], dim, x)
    return result


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Returns the values and their indices. As in PyTorch, the last of equal values wins, and NaN beats any value."""

    def combine(earlier: Tensor, earlier_index: Tensor, later: Tensor, later_index: Tensor) -> list[Tensor]:
        later_wins = beats(later, earlier) | later.isnan()
        return [torch.where(later_wins, later, earlier), torch.where(later_wins, later_index, earlier_index)]

    indices = torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1
    return tuple(_scan(combine, dim, x, indices))


decomposition("cummax")(functools.partial(_running_extreme, torch.ge))
decomposition("cummin")(functools.partial(_running_extreme, torch.le))
