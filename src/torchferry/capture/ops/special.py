"""Special functions, and the exact ones of numbers' bits. They reach float32's precision, and no more."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, special

from torchferry.capture.ops.registry import decomposition
from torchferry.capture.ops.repeating import repeat
from torchferry.compat import torch_private

Function = Callable[[Tensor], Tensor]
_FURTHEST = math.log(105)  # log(1 - log(p)) for the least p of float32


def _floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _fitted(exact: Function, degree: int) -> Function:
    """The polynomial that meets a smooth function at Chebyshev's points between -1 and 1."""

    @functools.cache
    def coefficients() -> list[float]:
        with torch_private.no_function_modes(), torch_private.no_dispatch_modes():
            series = np.polynomial.chebyshev.chebinterpolate(lambda t: exact(torch.from_numpy(t)).numpy(), degree)
        return [float(each) for each in np.polynomial.chebyshev.cheb2poly(series)[::-1]]

    return lambda t: functools.reduce(
        lambda total, next_: total * t + next_, coefficients()[2:], t * coefficients()[0] + coefficients()[1]
    )


def _on_half_line(exact: Function, degree: int) -> Function:
    """For a function that levels off on its way from zero to infinity."""
    polynomial = _fitted(lambda t: exact(4 * (1 + t) / (1 - t)), degree)
    return lambda x: polynomial(1 - 8 / (x + 4))


_ERFCX = _on_half_line(lambda x: special.erfcx(x) * (1 + x), 11)
_I0E = _on_half_line(lambda x: special.i0e(x) * (1 + x).sqrt(), 20)
_I1E = _on_half_line(lambda x: special.i1e(x) * (1 + x) ** 1.5 / x, 20)


@decomposition("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    x = _floating(x)
    right = _ERFCX(x.abs()) / (1 + x.abs())
    return torch.where(x < 0, 2 * x.square().exp() - right, right)


@decomposition("special_log_ndtr")
def log_ndtr(x: Tensor) -> Tensor:
    distance = x.abs() / math.sqrt(2)
    tail = _ERFCX(distance) / (2 + 2 * distance)
    return torch.where(x < 0, tail.log() - distance.square(), (-tail * (-distance.square()).exp()).log1p())


decomposition("special_i0e")(lambda x: _I0E(x.abs()) / (1 + x.abs()).sqrt())
decomposition("special_i1e")(lambda x: _I1E(x.abs()) * (x / (1 + x.abs())) / (1 + x.abs()).sqrt())
decomposition("i0", "special_i0")(lambda x: special.i0e(x) * x.abs().exp())
decomposition("special_i1")(lambda x: special.i1e(x) * x.abs().exp())


def _quantile_slope(t: Tensor) -> Tensor:
    depth = ((t + 1) / 2 * _FURTHEST).exp()
    product = (1 - depth).exp()
    x = (1 - product).sqrt()
    return -special.ndtri(product / (2 + 2 * x)) / (x * (2 * depth).sqrt())


_SLOPE = _fitted(_quantile_slope, 18)


def _inverse_erf(x: Tensor, product: Tensor) -> Tensor:
    """`product` is (1 - x) (1 + x), which a caller may know more exactly than x."""
    depth = 1 - product.log()
    return x * depth.sqrt() * _SLOPE((depth.log() * (2 / _FURTHEST) - 1).clamp_max(1))


decomposition("erfinv", "special_erfinv")(lambda x: _inverse_erf(x, (1 - x) * (1 + x)))
decomposition("special_ndtri")(lambda p: math.sqrt(2) * _inverse_erf(2 * p - 1, 4 * p * (1 - p)))


def _lifted(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The argument mirrored to be positive, whether it is too small for Stirling's series, and one that is not."""
    mirrored = torch.where(x < 0, 1 - x, x)
    return mirrored, mirrored < 4, torch.where(mirrored < 4, mirrored + 4, mirrored)


@decomposition("lgamma", "special_gammaln")
def lgamma(x: Tensor) -> Tensor:
    y, is_small, z = _lifted(x := _floating(x))
    w = z.square().reciprocal()
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + (1 / 12 - w * (1 / 360 - w / 1260)) / z
    right = series - torch.where(is_small, y * (y + 1) * (y + 2) * (y + 3), 1).log()
    return torch.where(x < 0, math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - right, right)


@decomposition("digamma", "special_digamma", "special_psi")
def digamma(x: Tensor) -> Tensor:
    y, is_small, z = _lifted(x := _floating(x))
    w = z.square().reciprocal()
    series = z.log() - 0.5 / z - w * (1 / 12 - w * (1 / 120 - w / 252))
    right = series - torch.where(is_small, 1 / y + 1 / (y + 1) + 1 / (y + 2) + 1 / (y + 3), 0)
    mirrored = torch.where(x == x.round(), math.nan, right - math.pi / (math.pi * (x - x.round())).tan())
    return torch.where(x < 0, mirrored, right)


@decomposition("signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposition("copysign")
def copysign(x: Tensor, sign: Tensor | float) -> Tensor:
    size = _floating(x.to(torch.result_type(x, sign))).abs()
    return torch.where(signbit(torch.as_tensor(sign)), -size, size)


@decomposition("frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm may be off by one beside a power of two, which the mantissa then shows."""
    is_plain = x.isfinite() & (x != 0)
    guess = torch.where(is_plain, x.abs().log2().floor(), 0)
    scaled = x / 2**guess
    step = torch.where(is_plain, (scaled.abs() >= 1).to(x.dtype) + (scaled.abs() >= 2), 0)
    return scaled / 2**step, (guess + step).int()


@decomposition("gcd")
def gcd(a: Tensor, b: Tensor) -> Tensor:
    def euclid(turn: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        return [torch.where(y == 0, x, y), x % y.clamp_min(1)]

    dtype = torch.result_type(a, b)
    turns = torch.iinfo(dtype).bits * 3 // 2  # Fibonacci's numbers take the most, and grow by 0.69 bits a turn
    return repeat(turns, euclid, *torch.broadcast_tensors(a.long().abs(), b.long().abs()))[0].to(dtype)


decomposition("lcm")(lambda a, b: (a // gcd(a, b).clamp_min(1) * b).abs())
