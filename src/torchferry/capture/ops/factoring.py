"""Gaussian elimination and matrix factorizations, in plain tensor arithmetic.

ONNX has no operator to solve or factor a matrix, so the textbook algorithms are traced instead. They are meant for
small matrices, such as camera poses and covariances, and `linear_algebra.py` builds `torch.linalg` on them.

Each algorithm is a `repeat` loop over a batch of matrices. A loop's state must keep its shape, and one graph must serve
every matrix of the batch, so nothing here slices by the loop's index or branches on a value. Masks do both jobs. For
example, where a textbook takes `a[j:, j]`, iteration j takes the whole column and clears its top:

    a = [[1, 2, 3],      j = 1:  torch.where(rows >= j, a.index_select(-1, j), 0) = [[0],
         [4, 5, 6],                                                                  [5],
         [7, 8, 9]]                                                                  [8]]
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry.capture.ops.repeating import repeat

_TINY = 1e-18  # This keeps 0 / 0 out of the rotation of two columns that are orthogonal and equally long.


def identity(like: Tensor, columns: int | None = None) -> Tensor:
    """Returns identity matrices with the batch, dtype and number of rows of `like`. They are square by default."""
    rows = like.shape[-2]
    eye = torch.eye(rows, rows if columns is None else columns, device=like.device)
    return eye.to(like.dtype).expand(*like.shape[:-2], -1, -1)


def _row_indices(a: Tensor) -> Tensor:
    """Returns 0, 1, 2, ... as a column, from which masks of rows are made."""
    return torch.arange(a.shape[-2], device=a.device)[:, None]


def _safe_divisor(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, x)


class Elimination(NamedTuple):
    """What `eliminate` finds."""

    solution: Tensor
    #: They are signed so that their product is the determinant. A zero means that the matrix is singular.
    pivots: Tensor


def eliminate(a: Tensor, b: Tensor) -> Elimination:
    """Solves `a x = b` by Gauss-Jordan elimination with partial pivoting, which turns `[a | b]` into `[I | x]`.

    [[1, 1 | 3],   column 0   [[1, 2 |  5],   column 1   [[1, 0 | 1],
     [2, 4 | 10]]  ------->    [0, -1 | -2]]  ------->    [0, 1 | 2]]

    The pivots are 2, which is negated because its row was swapped up, and -1. So the determinant is 2.
    """
    rows = _row_indices(a)
    size = a.shape[-1]

    def clear_column(j: Tensor, augmented: Tensor, pivots: Tensor) -> list[Tensor]:
        pivot_index = torch.where(rows >= j, augmented.index_select(-1, j).abs(), -1).argmax(-2, keepdim=True)
        pivot_row = torch.where(rows == pivot_index, augmented, 0).sum(-2, keepdim=True)
        # This is one half of the swap. The other half is the write to row j below.
        augmented = torch.where(rows == pivot_index, augmented.index_select(-2, j), augmented)
        pivot = pivot_row.index_select(-1, j)
        unit_row = pivot_row / _safe_divisor(pivot)
        is_row_j = rows == j
        augmented = torch.where(is_row_j, unit_row, augmented - augmented.index_select(-1, j) * unit_row)
        signed_pivot = torch.where(pivot_index == j, pivot, -pivot)
        return [augmented, torch.where(is_row_j, signed_pivot, pivots)]

    augmented, pivots = repeat(size, clear_column, torch.cat([a, b], -1), a.new_ones(*a.shape[:-1], 1))
    return Elimination(augmented[..., size:], pivots[..., 0])


def cholesky(a: Tensor) -> Tensor:
    """Returns the lower triangular L with `a = L L^H`. Only the lower triangle of `a` is read.

    Iteration j takes column j of L from what is left of `a`, and subtracts that column's outer product.
    """
    rows = _row_indices(a)

    def take_column(j: Tensor, residual: Tensor, lower: Tensor) -> list[Tensor]:
        column = residual.index_select(-1, j)
        column = torch.where(rows >= j, column / column.index_select(-2, j).sqrt(), 0)
        return [residual - column * column.mH, torch.where(rows.mT == j, column, lower)]

    _, lower = repeat(a.shape[-1], take_column, a, torch.zeros_like(a))
    return lower


def _reflect(x: Tensor, normal: Tensor) -> Tensor:
    """Reflects the columns of `x` in the plane with the given unit normal. A normal of zero changes nothing."""
    return x - 2 * normal * (normal.mT @ x)


def qr(a: Tensor, q_columns: int) -> tuple[Tensor, Tensor]:
    """Factors `a = Q R` by Householder reflections, with LAPACK's signs. Q has `q_columns` columns.

    Reflection j clears column j below the diagonal, which leaves R in the end. Q is the identity with the same
    reflections applied in reverse order.
    """
    rows = _row_indices(a)
    count = torch.sym_min(a.shape[-2], a.shape[-1])
    columns = _row_indices(a.mT).mT

    def clear_column(j: Tensor, r: Tensor, normals: Tensor) -> list[Tensor]:
        column = r.index_select(-1, j)
        head = column.index_select(-2, j)
        tail = torch.where(rows > j, column, 0)
        tail_squared = tail.square().sum(-2, keepdim=True)
        length = (tail_squared + head.square()).sqrt()
        # The head moves away from zero, so that nothing cancels. A column that is already clear is not reflected.
        head = torch.where(tail_squared == 0, 0, torch.where(head < 0, head - length, head + length))
        normal = torch.where(rows == j, head, tail) / _safe_divisor((tail_squared + head.square()).sqrt())
        return [_reflect(r, normal), torch.where(columns == j, normal, normals)]

    r, normals = repeat(count, clear_column, a, torch.zeros_like(a))

    def apply_reflection(j: Tensor, q: Tensor) -> list[Tensor]:
        return [_reflect(q, normals.index_select(-1, count - 1 - j))]

    [q] = repeat(count, apply_reflection, identity(a, q_columns))
    return q, r[..., :q_columns, :].triu()


class OrthogonalColumns(NamedTuple):
    """What `orthogonalize_columns` finds. In terms of the SVD `a = U S V^T`, the fields are `U S`, `S` and `V`."""

    columns: Tensor
    #: In descending order.
    lengths: Tensor
    rotation: Tensor


def _round_robin(pairs: int) -> list[int]:
    """Returns the permutation of columns that leads from one round of a round-robin tournament to the next.

    Column i is paired with column `pairs + i`. Column 0 stays, and the others move one seat around a circle, so that
    after `2 * pairs - 1` rounds every two columns have met once, and all are back in their seats.
    """
    circle = [*range(1, pairs), *reversed(range(pairs, 2 * pairs))]
    sources = [0] * (2 * pairs)
    for position, seat in enumerate(circle):
        sources[seat] = circle[position - 1]
    return sources


def orthogonalize_columns(a: Tensor) -> OrthogonalColumns:
    """Finds the orthogonal V for which the columns of `a V` are orthogonal, by one-sided Jacobi rotations.

    `a` has at least as many rows as columns, and its number of columns is specialized. A rotation makes two columns
    orthogonal to each other, and each iteration rotates all the columns at once, in disjoint pairs. An identity matrix
    is stacked under `a` and rotated with it, and so becomes V. The number of sweeps over all pairs is fixed: there is
    no test of convergence. It was measured, up to 127 columns, on the matrices that converge slowest: those whose
    singular values repeat, or fall off over many orders of magnitude.
    """
    height = a.shape[-2]
    width = int(a.shape[-1])
    pairs = (width + 1) // 2
    next_round = torch.tensor(_round_robin(pairs), device=a.device)

    def rotate_pairs(_: Tensor, stacked: Tensor) -> list[Tensor]:
        left = stacked[..., :pairs]
        right = stacked[..., pairs:]
        x = left[..., :height, :]
        y = right[..., :height, :]
        gap = (y.square() - x.square()).sum(-2, keepdim=True)
        twice_dot = 2 * (x * y).sum(-2, keepdim=True)
        # The angle has tan(2 angle) = twice_dot / gap. This is the smaller solution for tan(angle).
        numerator = torch.where(gap < 0, -twice_dot, twice_dot)
        tangent = numerator / (gap.abs() + (gap.square() + twice_dot.square()).sqrt() + _TINY)
        cosine = (1 + tangent.square()).rsqrt()
        rotated = torch.cat([(left - tangent * right) * cosine, (right + tangent * left) * cosine], -1)
        return [rotated.index_select(-1, next_round)]

    scale = _safe_divisor(a.abs().amax((-2, -1), keepdim=True))  # Scaled to 1, no square overflows.
    stacked = torch.cat([a / scale, identity(a.mT)], -2)
    stacked = pad(stacked, (0, 2 * pairs - width))  # With an odd width, a column of zeros makes up the last pair.
    sweeps_per_doubling = 4 if a.dtype == torch.float64 else 3
    sweeps = sweeps_per_doubling * (width - 1).bit_length() + 2
    [stacked] = repeat(sweeps * (2 * pairs - 1), rotate_pairs, stacked)
    stacked = stacked[..., :width]
    stacked = stacked / stacked[..., height:, :].norm(dim=-2, keepdim=True)  # Rounding lets V's columns drift from 1.
    lengths, order = stacked[..., :height, :].norm(dim=-2, keepdim=True).sort(-1, descending=True)
    stacked = stacked.gather(-1, order.expand_as(stacked))
    return OrthogonalColumns(
        columns=stacked[..., :height, :] * scale,
        lengths=(lengths * scale)[..., 0, :],
        rotation=stacked[..., height:, :],
    )
