"""Elimination and the factorisations of matrices, in plain arithmetic. They are meant for small matrices."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry.capture.ops.repeating import repeat


def identity(like: Tensor, columns: int | None = None) -> Tensor:
    """With the batch and the rows of `like`."""
    ones = torch.eye(like.shape[-2], like.shape[-2] if columns is None else columns, device=like.device)
    return ones.to(like.dtype).expand(*like.shape[:-2], -1, -1)


def _rows(a: Tensor) -> Tensor:
    return torch.arange(a.shape[-2], device=a.device)[:, None]


def _nonzero(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, x)


def eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss and Jordan's solution of `a x = b`, and the pivots, signed so that their product is the determinant."""
    rows, size = _rows(a), a.shape[-1]

    def clear_column(j: Tensor, m: Tensor, pivots: Tensor) -> list[Tensor]:
        best = torch.where(rows >= j, m.index_select(-1, j).abs(), -1).argmax(-2, True)
        chosen = torch.where(rows == best, m, 0).sum(-2, True)
        m, pivot = torch.where(rows == best, m.index_select(-2, j), m), chosen.index_select(-1, j)
        unit = chosen / _nonzero(pivot)
        return [
            torch.where(rows == j, unit, m - m.index_select(-1, j) * unit),
            torch.where(rows == j, torch.where(best == j, pivot, -pivot), pivots),
        ]

    m, pivots = repeat(size, clear_column, torch.cat([a, b], -1), a.new_ones(*a.shape[:-1], 1))
    return m[..., size:], pivots[..., 0]


def cholesky(a: Tensor) -> Tensor:
    """Reads the lower triangle only."""
    rows = _rows(a)

    def take_column(j: Tensor, rest: Tensor, lower: Tensor) -> list[Tensor]:
        column = rest.index_select(-1, j)
        column = torch.where(rows >= j, column / column.index_select(-2, j).sqrt(), 0)
        return [rest - column * column.mH, torch.where(rows.mT == j, column, lower)]

    return repeat(a.shape[-1], take_column, a, torch.zeros_like(a))[1]


def qr(a: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """By Householder's reflections, with LAPACK's signs. Q has `columns` columns."""
    rows, count, places = _rows(a), torch.sym_min(a.shape[-2], a.shape[-1]), _rows(a.mT).mT

    def reflected(x: Tensor, normal: Tensor) -> Tensor:
        return x - 2 * normal * (normal.mT @ x)

    def reflect(j: Tensor, r: Tensor, normals: Tensor) -> list[Tensor]:
        column = r.index_select(-1, j)
        head, tail = column.index_select(-2, j), torch.where(rows > j, column, 0)
        below = tail.square().sum(-2, True)
        length = (below + head.square()).sqrt()
        head = torch.where(below == 0, 0, torch.where(head < 0, head - length, head + length))
        normal = torch.where(rows == j, head, tail) / _nonzero((below + head.square()).sqrt())
        return [reflected(r, normal), torch.where(places == j, normal, normals)]

    r, normals = repeat(count, reflect, a, torch.zeros_like(a))
    [q] = repeat(count, lambda j, q: [reflected(q, normals.index_select(-1, count - 1 - j))], identity(a, columns))
    return q, r[..., :columns, :].triu()


def orthogonal_columns(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Jacobi's one-sided rotations of a tall matrix: `a V`, the lengths of its columns, falling, and `V`.

    Every turn rotates half as many pairs as there are columns. They change partners as at a round-robin tournament.
    """
    height, width = a.shape[-2], int(a.shape[-1])
    half = (width + 1) // 2
    circle = [*range(1, half), *reversed(range(half, 2 * half))]
    moves = {0: 0} | dict(zip(circle, circle[-1:] + circle))
    seats = torch.tensor([moves[seat] for seat in range(2 * half)], device=a.device)

    def rotate(turn: Tensor, both: Tensor) -> list[Tensor]:
        left, right = both[..., :half], both[..., half:]
        x, y = left[..., :height, :], right[..., :height, :]
        gap, twice = (y.square() - x.square()).sum(-2, True), 2 * (x * y).sum(-2, True)
        tangent = torch.where(gap < 0, -twice, twice) / (gap.abs() + (gap.square() + twice.square()).sqrt() + 1e-18)
        cosine = (1 + tangent.square()).rsqrt()
        turned = torch.cat([(left - tangent * right) * cosine, (right + tangent * left) * cosine], -1)
        return [turned.index_select(-1, seats)]

    scale = _nonzero(a.abs().amax((-2, -1), True))
    both = pad(torch.cat([a / scale, identity(a.mT)], -2), (0, 2 * half - width))
    sweeps = 2 * width.bit_length() + 1
    both = repeat(sweeps * (2 * half - 1), rotate, both)[0][..., :width]
    both = both / both[..., height:, :].norm(dim=-2, keepdim=True)  # rounding lets the lengths drift
    lengths, order = both[..., :height, :].norm(dim=-2, keepdim=True).sort(-1, descending=True)
    both = both.gather(-1, order.expand_as(both))
    return both[..., :height, :] * scale, (lengths * scale)[..., 0, :], both[..., height:, :]
