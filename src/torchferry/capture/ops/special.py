"""Special functions that ONNX lacks, and exact functions of a number's exponent and divisors.

The special functions are approximated with the arithmetic that every target has. They reach float32's precision, and no
more, even for float64. The gamma functions use Stirling's series. The others use polynomials, for which there is no
table of coefficients: each is fitted to PyTorch's own function when it is first needed.

A polynomial fits only a function that is smooth and bounded on a finite interval, so each function is first brought
into that form. For example, `erfcx(x)` falls like `1 / x` on the way from 0 to infinity, so:

    multiply out its decay         g(x) = erfcx(x) * (1 + x), which goes from 1 to 1 / sqrt(pi)
    map [0, inf) to [-1, 1)        t = 1 - 8 / (x + 4)
    fit a polynomial p to g        erfcx(x) = p(t) / (1 + x)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, special

from torchferry.capture.ops.registry import decomposition
from torchferry.capture.ops.repeating import repeat
from torchferry.compat import torch_private

UnaryFunction = Callable[[Tensor], Tensor]

#: This is log(1 - log(p)) for the smallest positive float32 p, rounded up. See `_inverse_erf`.
_MAX_LOG_DEPTH = math.log(105)


def _as_floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _fit_polynomial(exact: UnaryFunction, degree: int) -> UnaryFunction:
    """Returns the polynomial that interpolates a smooth function at the Chebyshev points between -1 and 1."""

    @functools.cache
    def coefficients() -> list[float]:
        """The highest power comes first. The first call is made during a trace, which must not see the fitting."""
        with torch_private.no_function_modes(), torch_private.no_dispatch_modes():
            series = np.polynomial.chebyshev.chebinterpolate(lambda t: exact(torch.from_numpy(t)).numpy(), degree)
        return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)[::-1]]

    def polynomial(t: Tensor) -> Tensor:
        first, second, *others = coefficients()
        total = t * first + second
        for coefficient in others:
            total = total * t + coefficient
        return total

    return polynomial


def _fit_on_half_line(exact: UnaryFunction, degree: int) -> UnaryFunction:
    """Approximates a function that levels off on its way from zero to infinity, as a polynomial in 1 - 8 / (x + 4)."""
    polynomial = _fit_polynomial(lambda t: exact(4 * (1 + t) / (1 - t)), degree)
    return lambda x: polynomial(1 - 8 / (x + 4))


_scaled_erfcx = _fit_on_half_line(lambda x: special.erfcx(x) * (1 + x), degree=11)
_scaled_i0e = _fit_on_half_line(lambda x: special.i0e(x) * (1 + x).sqrt(), degree=20)
_scaled_i1e = _fit_on_half_line(lambda x: special.i1e(x) * (1 + x) ** 1.5 / x, degree=20)


@decomposition("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    x = _as_floating(x)
    of_magnitude = _scaled_erfcx(x.abs()) / (1 + x.abs())
    return torch.where(x < 0, 2 * x.square().exp() - of_magnitude, of_magnitude)


@decomposition("erfc", "special_erfc")
def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)` would be zero from x = 4 on, and the tail is what this function is used for."""
    x = _as_floating(x)
    tail = _scaled_erfcx(x.abs()) / (1 + x.abs()) * (-x.square()).exp()
    return torch.where(x < 0, 2 - tail, tail)


@decomposition("special_log_ndtr")
def log_ndtr(x: Tensor) -> Tensor:
    """The normal distribution's tail beyond |x| is `erfcx(z) / 2 * exp(-z^2)`. Its logarithm needs no `exp`."""
    z = x.abs() / math.sqrt(2)
    half_erfcx = _scaled_erfcx(z) / (2 + 2 * z)
    return torch.where(x < 0, half_erfcx.log() - z.square(), (-half_erfcx * (-z.square()).exp()).log1p())


@decomposition("special_i0e")
def i0e(x: Tensor) -> Tensor:
    return _scaled_i0e(x.abs()) / (1 + x.abs()).sqrt()


@decomposition("special_i1e")
def i1e(x: Tensor) -> Tensor:
    return _scaled_i1e(x.abs()) * (x / (1 + x.abs())) / (1 + x.abs()).sqrt()


@decomposition("i0", "special_i0")
def i0(x: Tensor) -> Tensor:
    return special.i0e(x) * x.abs().exp()


@decomposition("special_i1")
def i1(x: Tensor) -> Tensor:
    return special.i1e(x) * x.abs().exp()


def _exact_erfinv_ratio(t: Tensor) -> Tensor:
    """Computes the ratio that `_inverse_erf` needs. It goes through `ndtri`, since x itself rounds to 1 in the tail."""
    depth = ((t + 1) / 2 * _MAX_LOG_DEPTH).exp()
    one_minus_square = (1 - depth).exp()
    x = (1 - one_minus_square).sqrt()
    return -special.ndtri(one_minus_square / (2 + 2 * x)) / (x * (2 * depth).sqrt())


_erfinv_ratio = _fit_polynomial(_exact_erfinv_ratio, degree=18)


def _inverse_erf(x: Tensor, one_minus_square: Tensor) -> Tensor:
    """Computes erfinv(x). The caller gives `1 - x^2` too, as it may know that more exactly than x.

    With `depth = 1 - log(1 - x^2)`, which says how far into the tail x is, erfinv(x) grows like `x * sqrt(depth)`.
    The ratio of the two is a smooth function of log(depth), which is scaled to the polynomial's t in [-1, 1].
    """
    depth = 1 - one_minus_square.log()
    estimate = x * depth.sqrt()
    t = (depth.log() * (2 / _MAX_LOG_DEPTH) - 1).clamp_max(1)
    return estimate * _erfinv_ratio(t)


@decomposition("erfinv", "special_erfinv")
def erfinv(x: Tensor) -> Tensor:
    return _inverse_erf(x, (1 - x) * (1 + x))


@decomposition("special_ndtri")
def ndtri(p: Tensor) -> Tensor:
    return math.sqrt(2) * _inverse_erf(2 * p - 1, 4 * p * (1 - p))


class _StirlingArgument(NamedTuple):
    """The argument x of a gamma function, moved to 4 or more, where three terms of Stirling's series are enough.

    The caller undoes the shift with `gamma(y + 1) = y * gamma(y)`, and the reflection with Euler's formula.
    """

    #: x, or 1 - x where x is negative.
    reflected: Tensor
    is_shifted: Tensor
    #: `reflected`, plus 4 where it is less than 4.
    shifted: Tensor


def _stirling_argument(x: Tensor) -> _StirlingArgument:
    reflected = torch.where(x < 0, 1 - x, x)
    is_shifted = reflected < 4
    return _StirlingArgument(reflected, is_shifted, torch.where(is_shifted, reflected + 4, reflected))


@decomposition("lgamma", "special_gammaln")
def lgamma(x: Tensor) -> Tensor:
    x = _as_floating(x)
    y, is_shifted, z = _stirling_argument(x)
    w = z.square().reciprocal()
    at_z = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + (1 / 12 - w * (1 / 360 - w / 1260)) / z
    at_y = at_z - torch.where(is_shifted, y * (y + 1) * (y + 2) * (y + 3), 1).log()
    # The sine is taken of the distance to the nearest integer, which stays exact for a large x.
    at_negative_x = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - at_y
    is_infinite = (x == math.inf) | ((x < 0) & (x == x.round()))
    return torch.where(x < 0, at_negative_x, at_y).masked_fill(is_infinite, math.inf)


@decomposition("digamma", "special_digamma", "special_psi")
def digamma(x: Tensor) -> Tensor:
    x = _as_floating(x)
    y, is_shifted, z = _stirling_argument(x)
    w = z.square().reciprocal()
    at_z = z.log() - 0.5 / z - w * (1 / 12 - w * (1 / 120 - w / 252))
    at_y = at_z - torch.where(is_shifted, 1 / y + 1 / (y + 1) + 1 / (y + 2) + 1 / (y + 3), 0)
    at_negative_x = torch.where(x == x.round(), math.nan, at_y - math.pi / (math.pi * (x - x.round())).tan())
    return torch.where(x < 0, at_negative_x, at_y)


@decomposition("frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the exponent from the logarithm. Beside a power of two that may be off by one, which the mantissa shows."""
    has_exponent = x.isfinite() & (x != 0)
    estimate = torch.where(has_exponent, x.abs().log2().floor(), 0)
    scaled = x / 2**estimate
    correction = torch.where(has_exponent, (scaled.abs() >= 1).to(x.dtype) + (scaled.abs() >= 2), 0)
    return scaled / 2**correction, (estimate + correction).int()


@decomposition("gcd")
def gcd(a: Tensor, b: Tensor) -> Tensor:
    """Runs Euclid's algorithm for as many iterations as any two numbers of the dtype can need."""

    def euclid(_: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        return [torch.where(y == 0, x, y), x % y.clamp_min(1)]

    dtype = torch.result_type(a, b)
    # Fibonacci numbers take the most iterations, and grow by 0.69 bits with each.
    iterations = torch.iinfo(dtype).bits * 3 // 2
    divisor, _ = repeat(iterations, euclid, *torch.broadcast_tensors(a.long().abs(), b.long().abs()))
    return divisor.to(dtype)


@decomposition("lcm")
def lcm(a: Tensor, b: Tensor) -> Tensor:
    return (a // gcd(a, b).clamp_min(1) * b).abs()


@decomposition("nextafter")
def nextafter(x: Tensor, toward: Tensor) -> Tensor:
    """Adds a little more than half the spacing at `x`, which rounds to its neighbour, and needs no access to its bits.

    See Rump, Zimmermann, Boldo and Melquiond, "Computing predecessor and successor in rounding to nearest" (2009).
    """
    dtype = torch.result_type(x, toward)
    if dtype not in (torch.float32, torch.float64):  # runtimes compute the narrower types in float32
        return NotImplemented
    x = x.to(dtype)
    toward = toward.to(dtype)
    info = torch.finfo(dtype)
    roundoff = info.eps / 2
    sign = (toward > x).to(dtype) - (toward < x).to(dtype)

    def neighbour(start: Tensor) -> Tensor:
        return start + sign * (start.abs() * (roundoff * (1 + info.eps)))

    # Near zero that step would underflow, so `x` is scaled up first. Nearer still, the spacing is constant.
    result = torch.where(x.abs() < info.tiny / roundoff, neighbour(x / roundoff) * roundoff, neighbour(x))
    result = torch.where(x.abs() < 2 * info.tiny, x + sign * (info.tiny * info.eps), result)
    result = torch.where(x.abs() > info.max, x.clamp(-info.max, info.max), result)
    return torch.where(sign == 0, torch.where(x == toward, toward, x + toward), result)
