"""Fourier transforms, and the short-time Fourier transform with its inverse.

Every operator of `torch.fft` comes down to `_dft`, a complex transform along the last axis. Few targets have ONNX's DFT
operator, but the transform is linear, so a short one of fixed length is written as a product with a constant matrix.
For a length of 4:

    fft(x) = x @ [[1,  1,  1,  1],
                  [1, -i, -1,  i],
                  [1, -1,  1, -1],
                  [1,  i, -1, -i]]

`rfft` keeps only the first 3 columns. A long or dynamic length uses DFT. A transform of several axes takes them one by
one. The STFT applies the same matrix to each frame, which makes it a strided convolution with the columns as kernels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv_transpose1d, pad

from torchferry.capture.ir import complex_values
from torchferry.capture.ir.builder import DOUBLE, FLOAT, GraphBuilder, Untranslatable
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.complex_numbers import real_part, view_as_complex, view_as_real
from torchferry.capture.ops.registry import as_list, decomposition, translates
from torchferry.capture.ops.views import transpose
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym

_MAX_MATRIX_LENGTH = 512  # Up to this length a product with a matrix is quick, and every target has that.
#: For each `norm`, the power of the length by which the forward transform is divided.
_NORM_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
#: For each `norm`, the one that scales the transform in the other direction by as much.
_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _dft_matrix(rows: int, columns: int, length: int) -> np.ndarray:
    """Returns the top left of the DFT matrix. Its zeros are made exact, or the angle of a real bin could be -pi."""
    phases = np.outer(np.arange(rows), np.arange(columns)) % length
    return np.exp(-2j * np.pi * phases / length).round(15)


def _dft(op: GraphBuilder, z: Value, length: Sym, bins: Sym, norm: str | None, inverse: bool) -> Value:
    """Transforms the last axis, after it is cut or padded with zeros to `length`. Returns the first `bins` results."""
    samples = sym.minimum(z.dims[-1], length)
    z = op.slice(z, z.rank - 1, 0, samples)
    forward_norm = _OPPOSITE_NORMS[norm] if inverse else norm
    norm_power = _NORM_POWERS[forward_norm]
    op.require(sym.ge(length, 1))
    is_static = all(isinstance(size, int) for size in (length, samples, bins))
    if is_static and length <= _MAX_MATRIX_LENGTH:
        matrix = _dft_matrix(samples, bins, length) / length**norm_power
        if inverse:
            matrix = matrix.conj()
        return op.MatMul(z, op.literal(matrix, z.dtype))

    # ONNX's DFT takes [batch, length, 2], with the real and imaginary parts on the last axis.
    signals = op.reshape(view_as_real(op, z), [sym.product(z.dims[:-1]), samples, 2])
    signals = op.Pad(signals, [0, 0, 0, 0, sym.sub(length, samples), 0])
    dtype = signals.dtype
    is_power_of_two = isinstance(length, int) and length.bit_count() == 1
    if not is_power_of_two:  # In float32, ONNX Runtime loses digits at such a length.
        signals = op.cast(signals, DOUBLE)
    spectrum = op.with_dims(op.DFT(signals, axis=1, inverse=inverse), signals.dims)
    spectrum = op.cast(op.slice(spectrum, 1, 0, bins), dtype)
    applied_power = 1.0 if inverse else 0.0  # ONNX's inverse has already divided by the length.
    scale = op.Pow(op.cast(length, dtype), applied_power - norm_power)
    return view_as_complex(op, op.reshape(op.Mul(spectrum, scale), [*z.dims[:-1], bins, 2]))


def _along_any_axis(transform: Callable[..., Value]) -> Callable[..., Value]:
    """Makes a rule for any input and any `dim` from a transform of the last axis of a complex value."""

    def rule(op: GraphBuilder, x: Value, length: Sym | None, dim: int, norm: str | None) -> Value:
        if not complex_values.is_complex(x.dtype):
            real = x if x.dtype.is_floating_point() else op.cast(x, FLOAT)
            x = complex_values.from_parts(op, real, None)
        result = transform(op, transpose(op, x, dim, -1), length, norm)
        return transpose(op, result, dim, -1)

    return rule


def _onesided_bins(length: Sym) -> Sym:
    return sym.add(sym.floordiv(length, 2), 1)


@translates("fft_fft")
@_along_any_axis
def fft(op: GraphBuilder, z: Value, length: Sym | None, norm: str | None) -> Value:
    if length is None:
        length = z.dims[-1]
    return _dft(op, z, length, length, norm, inverse=False)


@translates("fft_ifft")
@_along_any_axis
def ifft(op: GraphBuilder, z: Value, length: Sym | None, norm: str | None) -> Value:
    if length is None:
        length = z.dims[-1]
    return _dft(op, z, length, length, norm, inverse=True)


@translates("fft_rfft")
@_along_any_axis
def rfft(op: GraphBuilder, z: Value, length: Sym | None, norm: str | None) -> Value:
    if length is None:
        length = z.dims[-1]
    return _dft(op, z, length, _onesided_bins(length), norm, inverse=False)


@translates("fft_irfft")
@_along_any_axis
def irfft(op: GraphBuilder, z: Value, length: Sym | None, norm: str | None) -> Value:
    """The half of the spectrum that is left out mirrors the other, so each bin that has a mirror image counts twice."""
    if length is None:
        length = sym.mul(2, sym.sub(z.dims[-1], 1))
    z = op.slice(z, -1, 0, sym.minimum(z.dims[-1], _onesided_bins(length)))
    is_own_mirror = op.Equal(op.Mod(op.Mul(op.arange(z.dims[-1]), 2), length), 0)
    weighted = op.Mul(z, op.cast(op.Where(is_own_mirror, op.literal(1), 2), z.dtype))
    return real_part(op, _dft(op, weighted, length, length, norm, inverse=True))


@decomposition("fft_hfft")
def hfft(x: Tensor, length: int | None, dim: int, norm: str | None) -> Tensor:
    return torch.fft.irfft(x.conj(), length, dim, _OPPOSITE_NORMS[norm])


@decomposition("fft_ihfft")
def ihfft(x: Tensor, length: int | None, dim: int, norm: str | None) -> Tensor:
    return torch.fft.rfft(x, length, dim, _OPPOSITE_NORMS[norm]).conj_physical()


def _transform_axes(name: str, x: Tensor, sizes: Sequence[int] | None, dims: Any, norm: str | None) -> Tensor:
    """Applies the 1-d transform `name` to the last of `dims`, and a complex one of the same direction to the others."""
    if dims is not None:
        axes = as_list(dims)
    elif sizes:
        axes = list(range(x.dim()))[-len(sizes) :]
    else:
        axes = list(range(x.dim()))
    if not sizes:
        sizes = [-1] * len(axes)
    lengths = [None if type(size) is int and size == -1 else size for size in sizes]
    complex_name = "ifft" if name.startswith("i") else "fft"
    names = [complex_name] * (len(axes) - 1) + [name]
    steps = list(zip(names, lengths, axes))
    # A transform that gives a real result must come last, and one that takes a real input must come first.
    if name not in ("irfft", "hfft"):
        steps.reverse()
    for step_name, length, axis in steps:
        x = getattr(torch.fft, step_name)(x, length, axis, norm)
    return x


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    decomposition(f"fft_{_name}2", f"fft_{_name}n")(functools.partial(_transform_axes, _name))


def _shift(inverse: bool, x: Tensor, dims: Sequence[int] | None) -> Tensor:
    """Rolls each axis by half its size, rounded down for `fftshift` and up for its inverse."""
    axes = list(range(x.dim())) if dims is None else as_list(dims)
    if not axes:
        return x.clone()
    return x.roll([(x.shape[axis] + inverse) // 2 for axis in axes], axes)


decomposition("fft_fftshift")(functools.partial(_shift, False))
decomposition("fft_ifftshift")(functools.partial(_shift, True))


def fft_frequencies(onesided: bool, n: Any, d: Any = 1.0, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    """Computes `fftfreq`, or `rfftfreq` if `onesided`. The function mode calls this, so that `n` stays symbolic."""
    if onesided:
        bins = torch.arange(n // 2 + 1, device=device)
    else:
        bins = torch.arange(n, device=device)
        bins = torch.where(bins < (n + 1) // 2, bins, bins - n)
    return bins.to(dtype or torch.get_default_dtype()) / (n * d)


def _as_kernels(matrix: np.ndarray) -> np.ndarray:
    """Turns a complex [bins, n_fft] matrix into real kernels of [2 * bins, 1, n_fft], with the real parts first."""
    return np.concatenate([matrix.real, matrix.imag])[:, None]


@translates("stft")
def stft(
    op: GraphBuilder,
    x: Value,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Value | None,
    *options: Any,
) -> Value:
    """Writes a strided convolution, which every opset and runtime has."""
    is_centering_overload = len(options) > 4  # `torch.stft` pads the signal itself, and calls the other overload.
    if not x.dtype.is_floating_point() or is_centering_overload:
        raise Untranslatable("complex numbers")
    normalized, onesided, return_complex = options[:3]
    win_length = win_length or n_fft
    bins = n_fft if onesided is False else n_fft // 2 + 1
    divisor = np.sqrt(n_fft) if normalized else 1
    kernels = _as_kernels(_dft_matrix(bins, n_fft, n_fft) / divisor)

    if window is None:
        window = op.full([win_length], 1, x.dtype)
    margin = (n_fft - win_length) // 2
    padded_window = op.Concat(np.zeros(margin), window, np.zeros(n_fft - win_length - margin), axis=0)

    batched_dims = x.dims if x.rank == 2 else (1, *x.dims)
    signal = op.Unsqueeze(op.reshape(x, batched_dims), [1])
    windowed_kernels = op.Mul(op.literal(kernels, x.dtype), padded_window)
    spectrum = op.Conv(signal, windowed_kernels, kernel_shape=[n_fft], strides=[hop_length or n_fft // 4])
    real = op.slice(spectrum, 1, 0, bins)
    imaginary = op.slice(spectrum, 1, bins, 2 * bins)
    real = op.reshape(real, real.dims[2 - x.rank :])
    imaginary = op.reshape(imaginary, imaginary.dims[2 - x.rank :])
    result = complex_values.from_parts(op, real, imaginary)
    return result if return_complex else view_as_real(op, result)


def _inverse_stft_kernels(n_fft: int, normalized: bool) -> np.ndarray:
    """Returns the kernels that compute `irfft` of one frame. As there, a bin that has a mirror image counts twice."""
    bins = n_fft // 2 + 1
    counts = np.where(2 * np.arange(bins) % n_fft, 2, 1)[:, None]
    divisor = math.sqrt(n_fft) if normalized else n_fft
    return _as_kernels(_dft_matrix(bins, n_fft, n_fft) * counts / divisor)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """The function mode calls this in place of `torch.istft`, whose signature it has.

    One transposed convolution inverts the frames and adds them where they overlap. Another adds up the squared window
    in the same way, which gives the envelope that the signal is divided by.
    """
    if return_complex or not input.is_complex():
        return NotImplemented
    hop_length = hop_length or n_fft // 4
    win_length = win_length or n_fft
    is_batched = input.dim() == 3
    spectrum = input if is_batched else input[None]
    spectrum = spectrum[:, : n_fft // 2 + 1]
    frames = torch.cat([spectrum.real, spectrum.imag], 1)
    kernels = torch.from_numpy(_inverse_stft_kernels(n_fft, normalized)).to(frames)

    if window is None:
        window = frames.new_ones(win_length)
    margin = (n_fft - win_length) // 2
    padded_window = pad(window, (margin, n_fft - win_length - margin))

    signal = conv_transpose1d(frames, kernels * padded_window, stride=hop_length)[:, 0]
    ones = frames.new_ones(1, 1, frames.shape[2])
    envelope = conv_transpose1d(ones, padded_window.square()[None, None], stride=hop_length)[:, 0]

    start = n_fft // 2 if center else 0
    end = signal.shape[1] - start if length is None else start + length
    signal = signal[:, start:end] / envelope[:, start:end]
    if length is not None:
        signal = pad(signal, (0, length - signal.shape[1]))
    return signal if is_batched else signal[0]
