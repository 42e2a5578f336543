"""Inverses, solvers, determinants and factorizations, built on the algorithms in `factoring.py`.

Singular vectors and eigenvectors are defined only up to their sign. Ours may differ from LAPACK's, and verification
refuses a model whose result shows that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg

from torchferry.capture.ops import factoring
from torchferry.capture.ops.factoring import eliminate, identity
from torchferry.capture.ops.registry import Function, decomposition
from torchferry.capture.ops.repeating import repeat

_TAYLOR_DEGREE = 10  # For a matrix of norm 1 or less, the first term left out is under 1 / 11!, or 3e-8.
_MAX_SQUARINGS = 64  # This bounds the loop of `matrix_exp` for a matrix that holds an infinity.


def _real_decomposition(*names: str) -> Callable[[Function], Function]:
    """Registers a checked decomposition that declines if its first argument is complex."""

    def register(function: Function) -> Function:
        @decomposition(*names, checked=True)
        def unless_complex(a: Tensor, *args: Any, **kwargs: Any) -> Any:
            if a.is_complex():
                return NotImplemented
            return function(a, *args, **kwargs)

        return function

    return register


def _lapack_info(is_good: Tensor) -> Tensor:
    """Returns LAPACK's `info`: zero if all of the last axis is good, or else the first bad position, counted from 1."""
    return torch.where(is_good.all(-1), 0, is_good.int().argmin(-1) + 1).int()


def _pivots(a: Tensor) -> Tensor:
    return eliminate(a, a[..., :1]).pivots  # Any right-hand side will do.


def _solve_broadcast(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Solves `a x = b`, broadcasting their batches. Returns x, and the `info` of each matrix in the batch of `a`."""
    batch = torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape
    x, pivots = eliminate(a.expand(*batch, -1, -1), b.expand(*batch, -1, -1))
    keeps_batch = batch == a.shape[:-2]
    if not keeps_batch:
        pivots = _pivots(a)
    return x, _lapack_info(pivots != 0)


@decomposition("linalg_solve_ex", checked=True)
def solve_ex(a: Tensor, b: Tensor, *, left: bool = True, **_: Any) -> tuple[Tensor, Tensor]:
    """Solves `a x = b`, or, if not `left`, `x a = b` by way of its transpose."""
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    if not left:
        a = a.mT
    if is_vector:
        x, info = _solve_broadcast(a, b[..., None])
        return x[..., 0], info
    if left:
        return _solve_broadcast(a, b)
    x, info = _solve_broadcast(a, b.mT)
    return x.mT, info


@decomposition("linalg_solve", checked=True)
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    x, _ = solve_ex(a, b, left=left)
    return x


@decomposition("linalg_inv_ex", checked=True)
def inverse_ex(a: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return _solve_broadcast(a, identity(a))


@decomposition("linalg_inv", "inverse", checked=True)
def inverse(a: Tensor) -> Tensor:
    return eliminate(a, identity(a)).solution


@_real_decomposition("linalg_det", "det")
def det(a: Tensor) -> Tensor:
    return _pivots(a).prod(-1)


@_real_decomposition("linalg_slogdet", "slogdet")
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _pivots(a)
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@_real_decomposition("logdet")
def logdet(a: Tensor) -> Tensor:
    sign, log_magnitude = slogdet(a)
    return log_magnitude.masked_fill(sign < 0, math.nan)


def _triangle(a: Tensor, upper: bool, unit_diagonal: bool) -> Tensor:
    offset = int(unit_diagonal)
    triangle = a.triu(offset) if upper else a.tril(-offset)
    if unit_diagonal:
        return triangle + identity(a)
    return triangle


def _substitute(a: Tensor, b: Tensor, upper: bool) -> Tensor:
    """Solves a triangular system. An upper triangle leaves no pivot to choose, so a lower one is flipped into that."""
    if upper:
        x, _ = _solve_broadcast(a, b)
        return x
    x, _ = _solve_broadcast(a.flip(-2, -1), b.flip(-2))
    return x.flip(-2)


@decomposition("linalg_solve_triangular", checked=True)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    a = _triangle(a, upper, unitriangular)
    if left:
        return _substitute(a, b, upper)
    return _substitute(a.mT, b.mT, not upper).mT


@decomposition("triangular_solve", checked=True)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transposed: bool, unitriangular: bool) -> tuple[Tensor, Tensor]:
    """Returns the solution, and a copy of `a` with the solution's batch."""
    x = solve_triangular(a.mT if transposed else a, b, upper=upper != transposed, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@decomposition("linalg_cholesky", "cholesky", checked=True)
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    if upper:
        return factoring.cholesky(a.mH).mH
    return factoring.cholesky(a)


@_real_decomposition("linalg_cholesky_ex")
def cholesky_ex(a: Tensor, *, upper: bool, **_: Any) -> tuple[Tensor, Tensor]:
    """Stops at a pivot that is not positive, as LAPACK does. It stores the pivot, and leaves the rest of `a`."""
    if upper:
        lower, info = cholesky_ex(a.mT, upper=False)
        return lower.mT, info
    factor = factoring.cholesky(a)
    is_good = factor.diagonal(0, -2, -1) > 0
    failures = (~is_good).long().cumsum(-1)
    is_done = (failures == 0)[..., None, :]
    is_first_failure = ~is_good & (failures == 1)
    pivots = a.diagonal(0, -2, -1) - torch.where(is_done, factor, 0).square().sum(-1)
    holds_pivot = is_first_failure[..., None, :] & (identity(a) == 1)
    remainder = torch.where(holds_pivot, pivots[..., None, :], a.tril())
    return torch.where(is_done, factor, remainder), _lapack_info(is_good)


@decomposition("cholesky_solve", checked=True)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mH if upper else factor
    return solve_triangular(lower.mH, solve_triangular(lower, b, upper=False), upper=True)


@decomposition("cholesky_inverse", checked=True)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    return cholesky_solve(identity(factor), factor, upper)


@_real_decomposition("linalg_qr")
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q_columns = a.shape[-2] if mode == "complete" else torch.sym_min(*a.shape[-2:])
    q, r = factoring.qr(a, q_columns)
    if mode == "r":
        q = q.new_empty(0)
    return q, r


@_real_decomposition("linalg_svd")
def svd(a: Tensor, full_matrices: bool = False, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns U, S and V^T.

    Jacobi's method gives `U S`. To divide that by S would fail for a singular value of zero, so U is taken from a QR
    factorization of `U S`, which gives a whole basis even where some columns have no length.
    """
    if a.shape[-2] < a.shape[-1]:
        u, s, vh = svd(a.mT, full_matrices)
        return vh.mT, s, u.mT
    scaled_u, s, v = factoring.orthogonalize_columns(a)
    q, r = factoring.qr(scaled_u, a.shape[-2] if full_matrices else a.shape[-1])
    r_diagonal = (r * identity(r, r.shape[-1])).sum(-1)[..., None, :]
    return torch.where(r_diagonal < 0, -q, q), s, v.mT


@_real_decomposition("linalg_svdvals")
def svdvals(a: Tensor, **_: Any) -> Tensor:
    return svd(a)[1]


@_real_decomposition("svd")
def legacy_svd(a: Tensor, reduced: bool, with_vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.svd` returns V and not its transpose. Without vectors, it returns square matrices of zeros for them."""
    u, s, vh = svd(a, full_matrices=not (reduced and with_vectors))
    if with_vectors:
        return u, s, vh.mT
    return torch.zeros_like(u), s, torch.zeros_like(vh)


def _symmetrize(a: Tensor, triangle: str = "L") -> Tensor:
    """Returns the symmetric matrix that has the lower ("L") or upper ("U") triangle of `a`."""
    lower = a if triangle.upper() == "L" else a.mT
    return lower.tril() + lower.tril(-1).mT


@_real_decomposition("linalg_eigh")
def eigh(a: Tensor, triangle: str) -> tuple[Tensor, Tensor]:
    """Shifts the eigenvalues so that none is negative. The singular vectors are then the eigenvectors."""
    a = _symmetrize(a, triangle)
    shifted = a + a.norm(dim=(-2, -1), keepdim=True) * identity(a)
    vectors = factoring.orthogonalize_columns(shifted).rotation.flip(-1)
    values = (vectors * (a @ vectors)).sum(-2)
    return values, vectors


@_real_decomposition("linalg_eigvalsh")
def eigvalsh(a: Tensor, triangle: str) -> Tensor:
    values, _ = eigh(a, triangle)
    return values


def _is_significant(a: Tensor, s: Tensor, atol: Tensor | float | None, rtol: Tensor | float | None) -> Tensor:
    """Marks the singular values `s` of `a` that count as nonzero, with PyTorch's defaults for the tolerances."""
    absolute = torch.as_tensor(0.0 if atol is None else atol).to(s)
    if rtol is None:
        rtol = (absolute <= 0).to(s) * torch.finfo(a.dtype).eps * torch.sym_max(*a.shape[-2:])
    return s > torch.maximum(absolute[..., None], torch.as_tensor(rtol).to(s)[..., None] * s[..., :1])


@_real_decomposition("linalg_pinv", "pinverse")
def pinv(a: Tensor, *legacy: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    """The legacy overloads pass (rtol) or (rtol, hermitian) by position."""
    if len(legacy) == 1:
        [rtol] = legacy
    elif legacy:
        rtol, hermitian = legacy
    u, s, vh = svd(_symmetrize(a) if hermitian else a)
    v = vh.mT
    inverse_s = torch.where(_is_significant(a, s, atol, rtol), s.reciprocal(), 0)
    return (v * inverse_s[..., None, :]) @ u.mT


@_real_decomposition("linalg_matrix_rank")
def matrix_rank(a: Tensor, *legacy: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    """The legacy overloads pass (hermitian) or (atol, hermitian) by position."""
    if len(legacy) == 2:
        atol, hermitian = legacy
        rtol = 0.0
    elif any(legacy):
        hermitian = True
    s = linalg.svdvals(_symmetrize(a) if hermitian else a)
    return _is_significant(a, s, atol, rtol).sum(-1)


@_real_decomposition("linalg_lstsq")
def lstsq(a: Tensor, b: Tensor, rtol: float | None, *, driver: str | None) -> Any:
    """Covers PyTorch's default driver, which gives the solution and the rank, but no residuals or singular values."""
    if driver not in (None, "gelsy") or b.dim() != a.dim():
        return NotImplemented
    return pinv(a, rtol=rtol) @ b, a.new_empty(0), matrix_rank(a, rtol=rtol), a.new_empty(0)


@_real_decomposition("linalg_polar")
def polar(a: Tensor) -> tuple[Tensor, Tensor]:
    u, s, vh = svd(a)
    return u @ vh, (vh.mT * s[..., None, :]) @ vh


@decomposition("linalg_matrix_exp", "matrix_exp", checked=True)
def matrix_exp(a: Tensor) -> Tensor:
    """Scaling and squaring: `exp(a)` is `exp(a / 2^n)` squared n times, and the latter is a Taylor series."""
    norm = a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    squarings = norm.log2().ceil().clamp(0, _MAX_SQUARINGS)
    scaled = a / 2**squarings
    one = identity(a)
    series = one
    for power in range(_TAYLOR_DEGREE, 0, -1):
        series = one + scaled @ series / power

    def square(iteration: Tensor, x: Tensor) -> list[Tensor]:
        return [torch.where(iteration < squarings, x @ x, x)]  # Each matrix of a batch has its own n.

    [result] = repeat(squarings.max().long(), square, series)
    return result


@decomposition("cov", checked=True)
def covariance(x: Tensor, *, correction: int, fweights: Tensor | None, aweights: Tensor | None) -> Tensor:
    """Rows are variables and columns observations. torch's own definition tests the weights' values in C++."""
    if x.dim() < 2:
        x = x.reshape(1, -1)
    if not x.is_floating_point() and not x.is_complex():
        x = x.to(torch.get_default_dtype())
    weights = torch.ones(x.shape[1], dtype=x.real.dtype, device=x.device)
    for factor in (fweights, aweights):
        if factor is not None:
            weights = weights * factor
    total = weights.sum()
    shares = weights / total  # A lone observation has a share of exactly 1, and so is exactly the mean.

    lost_degrees = correction if aweights is None else correction * (shares * aweights).sum()
    degrees_of_freedom = (total - lost_degrees).clamp(min=0)
    centered = x - (x * shares).sum(1, keepdim=True)
    return (centered @ (centered * weights).mH / degrees_of_freedom).squeeze()
