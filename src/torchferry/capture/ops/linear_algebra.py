"""Inverses, solutions, determinants and decompositions.

Singular vectors and eigenvectors have no sign of their own. Ours may differ from LAPACK's, and verification refuses a
model whose result shows that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg

from torchferry.capture.ops import factoring
from torchferry.capture.ops.factoring import eliminate, identity
from torchferry.capture.ops.registry import decomposition
from torchferry.capture.ops.repeating import repeat


def _real_recipe(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        decomposition(*names, checked=True)(
            lambda a, *given, **options: NotImplemented if a.is_complex() else function(a, *given, **options)
        )
        return function

    return register


def _first_fault(is_good: Tensor) -> Tensor:
    """LAPACK's `info`."""
    return torch.where(is_good.all(-1), 0, is_good.int().argmin(-1) + 1).int()


@decomposition("linalg_solve_ex", checked=True)
def solve_ex(a: Tensor, b: Tensor, *, left: bool = True, **_: Any) -> tuple[Tensor, Tensor]:
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    x, info = _solved(a if left else a.mT, b[..., None] if is_vector else b if left else b.mT)
    return x[..., 0] if is_vector else x if left else x.mT, info


def _solved(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape
    x, pivots = eliminate(a.expand(*batch, -1, -1), b.expand(*batch, -1, -1))
    return x, _first_fault((pivots if batch == a.shape[:-2] else _pivots(a)) != 0)


def _pivots(a: Tensor) -> Tensor:
    return eliminate(a, a[..., :1])[1]


decomposition("linalg_solve", checked=True)(lambda a, b, *, left: solve_ex(a, b, left=left)[0])
decomposition("linalg_inv_ex", checked=True)(lambda a, **_: _solved(a, identity(a)))
decomposition("linalg_inv", "inverse", checked=True)(lambda a: eliminate(a, identity(a))[0])
_real_recipe("linalg_det", "det")(lambda a: _pivots(a).prod(-1))


@_real_recipe("linalg_slogdet", "slogdet")
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _pivots(a)
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@_real_recipe("logdet")
def logdet(a: Tensor) -> Tensor:
    sign, size = slogdet(a)
    return size.masked_fill(sign < 0, math.nan)


def _triangle(a: Tensor, upper: bool, has_ones: bool = False) -> Tensor:
    part = a.triu(int(has_ones)) if upper else a.tril(-int(has_ones))
    return part + identity(a) if has_ones else part


def _substituted(a: Tensor, b: Tensor, upper: bool) -> Tensor:
    """An upper triangle leaves no pivot to choose, so a lower one is turned into that."""
    return _solved(a, b)[0] if upper else _solved(a.flip(-2, -1), b.flip(-2))[0].flip(-2)


@decomposition("linalg_solve_triangular", checked=True)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    a = _triangle(a, upper, unitriangular)
    return _substituted(a, b, upper) if left else _substituted(a.mT, b.mT, not upper).mT


@decomposition("triangular_solve", checked=True)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transposed: bool, has_ones: bool) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transposed else a, b, upper=upper != transposed, unitriangular=has_ones)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@decomposition("linalg_cholesky", "cholesky", checked=True)
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return factoring.cholesky(a.mH).mH if upper else factoring.cholesky(a)


@_real_recipe("linalg_cholesky_ex")
def cholesky_ex(a: Tensor, *, upper: bool, **_: Any) -> tuple[Tensor, Tensor]:
    factor = cholesky(a, upper)
    return factor, _first_fault(factor.diagonal(0, -2, -1) > 0)


@decomposition("cholesky_solve", checked=True)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mH if upper else factor
    return solve_triangular(lower.mH, solve_triangular(lower, b, upper=False), upper=True)


decomposition("cholesky_inverse", checked=True)(lambda factor, upper: cholesky_solve(identity(factor), factor, upper))


@_real_recipe("linalg_qr")
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q, r = factoring.qr(a, a.shape[-2] if mode == "complete" else torch.sym_min(*a.shape[-2:]))
    return q.new_empty(0) if mode == "r" else q, r


@_real_recipe("linalg_svd")
def svd(a: Tensor, full: bool = False, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A QR of the orthogonal columns gives a whole basis, even where some of them have no length."""
    if a.shape[-2] < a.shape[-1]:
        u, s, vh = svd(a.mT, full)
        return vh.mT, s, u.mT
    columns, s, v = factoring.orthogonal_columns(a)
    q, r = factoring.qr(columns, a.shape[-2] if full else a.shape[-1])
    is_flipped = (r * identity(r, r.shape[-1])).sum(-1)[..., None, :] < 0
    return torch.where(is_flipped, -q, q), s, v.mT


_real_recipe("linalg_svdvals")(lambda a, **_: svd(a)[1])


@_real_recipe("svd")
def older_svd(a: Tensor, some: bool, with_vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vh = svd(a, not (some and with_vectors))
    return (u, s, vh.mT) if with_vectors else (torch.zeros_like(u), s, torch.zeros_like(vh))


def _symmetric(a: Tensor, triangle: str = "L") -> Tensor:
    lower = a if triangle.upper() == "L" else a.mT
    return lower.tril() + lower.tril(-1).mT


@_real_recipe("linalg_eigh")
def eigh(a: Tensor, triangle: str) -> tuple[Tensor, Tensor]:
    """With its eigenvalues shifted above zero, a symmetric matrix has its eigenvectors for singular vectors."""
    a = _symmetric(a, triangle)
    vectors = factoring.orthogonal_columns(a + a.norm(dim=(-2, -1), keepdim=True) * identity(a))[2].flip(-1)
    return (vectors * (a @ vectors)).sum(-2), vectors


_real_recipe("linalg_eigvalsh")(lambda a, triangle: eigh(a, triangle)[0])


def _significant(a: Tensor, s: Tensor, atol: Any, rtol: Any) -> Tensor:
    atol = torch.as_tensor(0.0 if atol is None else atol).to(s)
    if rtol is None:
        rtol = (atol <= 0).to(s) * torch.finfo(a.dtype).eps * torch.sym_max(*a.shape[-2:])
    return s > torch.maximum(atol[..., None], torch.as_tensor(rtol).to(s)[..., None] * s[..., :1])


@_real_recipe("linalg_pinv", "pinverse")
def pinv(a: Tensor, *older: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    rtol, hermitian = (*older, hermitian)[:2] if older else (rtol, hermitian)
    u, s, vh = svd(_symmetric(a) if hermitian else a)
    return (vh.mT * torch.where(_significant(a, s, atol, rtol), s.reciprocal(), 0)[..., None, :]) @ u.mT


@_real_recipe("linalg_lstsq")
def lstsq(a: Tensor, b: Tensor, rtol: Any, *, driver: str | None) -> Any:
    """PyTorch's usual driver gives neither residuals nor singular values."""
    if driver not in (None, "gelsy") or b.dim() != a.dim():
        return NotImplemented
    return pinv(a, rtol=rtol) @ b, a.new_empty(0), matrix_rank(a, rtol=rtol), a.new_empty(0)


@_real_recipe("linalg_matrix_rank")
def matrix_rank(a: Tensor, *older: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    atol, rtol, hermitian = (older[0], 0.0, older[1]) if len(older) == 2 else (atol, rtol, any(older) or hermitian)
    return _significant(a, linalg.svdvals(_symmetric(a) if hermitian else a), atol, rtol).sum(-1)


@_real_recipe("linalg_polar")
def polar(a: Tensor) -> tuple[Tensor, Tensor]:
    u, s, vh = svd(a)
    return u @ vh, (vh.mT * s[..., None, :]) @ vh


@decomposition("linalg_matrix_exp", "matrix_exp", checked=True)
def matrix_exp(a: Tensor) -> Tensor:
    """Taylor's series of the matrix halved until it is small, which is then squared as often."""
    halved = a.abs().sum(-1, True).amax(-2, True).log2().ceil().clamp(0, 64)
    small, one = a / 2**halved, identity(a)
    series = functools.reduce(lambda total, power: one + small @ total / power, range(10, 0, -1), one)
    return repeat(halved.max().long(), lambda turn, x: [torch.where(turn < halved, x @ x, x)], series)[0]
