"""Fourier transforms, and the short-time one with its inverse."""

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
from torchferry.capture.ops.complex_numbers import view_as_complex, view_as_real
from torchferry.capture.ops.movement import transpose
from torchferry.capture.ops.registry import decomposition, spread, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym

_LONGEST_BASIS = 512  # up to this fixed length a product with a matrix is quick, and every target has that
_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _basis(rows: int, columns: int, length: int) -> np.ndarray:
    """Its zeros are exact, or the angle of a bin that is real might be minus pi."""
    return np.exp(-2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % length) / length).round(15)


def _transform(op: GraphBuilder, z: Value, length: Sym, bins: Sym, norm: str | None, inverse: bool) -> Value:
    """Along the last axis, which is cut or filled with zeros to `length`. Only the first `bins` are wanted."""
    last, kept = z.rank - 1, sym.minimum(z.dims[-1], length)
    z, power = (
        op.slice(z, last, 0, kept),
        {"ortho": 0.5, "forward": 1}.get(_OPPOSITE[norm] if inverse else norm or "", 0),
    )
    op.require(sym.ge(length, 1))
    if isinstance(length, int) and isinstance(kept, int) and isinstance(bins, int) and length <= _LONGEST_BASIS:
        basis = _basis(kept, bins, length) / length**power
        return op.MatMul(z, op.literal(basis.conj() if inverse else basis, z.dtype))
    rows = op.reshape(view_as_real(op, z), [sym.product(z.dims[:-1]), kept, 2])
    rows = op.Pad(rows, [0, 0, 0, 0, sym.sub(length, kept), 0])
    # In float32, ONNX Runtime loses digits at lengths that are no power of two.
    wide = rows if isinstance(length, int) and length.bit_count() == 1 else op.cast(rows, DOUBLE)
    spectrum = op.cast(op.slice(op.with_dims(op.DFT(wide, axis=1, inverse=inverse), rows.dims), 1, 0, bins), rows.dtype)
    scale = op.Pow(op.cast(length, rows.dtype), inverse - power * 1.0)  # ONNX's inverse has divided already
    return view_as_complex(op, op.reshape(op.Mul(spectrum, scale), [*z.dims[:-1], bins, 2]))


def _along_axis(rule: Callable[..., Value]) -> Callable[..., Value]:
    def moved(op: GraphBuilder, x: Value, length: Sym, dim: int, norm: str | None) -> Value:
        z = (
            x
            if complex_values.is_complex(x.dtype)
            else complex_values.pair(op, x if x.dtype.is_floating_point() else op.cast(x, FLOAT), None)
        )
        return transpose(op, rule(op, transpose(op, z, dim, -1), length, norm), dim, -1)

    return moved


def _whole(inverse: bool, op: GraphBuilder, z: Value, length: Sym, norm: str | None) -> Value:
    length = z.dims[-1] if length is None else length
    return _transform(op, z, length, length, norm, inverse)


def _half(length: Sym) -> Sym:
    return sym.add(sym.floordiv(length, 2), 1)


def _from_real(op: GraphBuilder, z: Value, length: Sym, norm: str | None) -> Value:
    length = z.dims[-1] if length is None else length
    return _transform(op, z, length, _half(length), norm, False)


def _to_real(op: GraphBuilder, z: Value, length: Sym, norm: str | None) -> Value:
    """The half that is left out mirrors the other, so each bin that has a mirror image counts twice."""
    length = sym.mul(2, sym.sub(z.dims[-1], 1)) if length is None else length
    z = op.slice(z, -1, 0, sym.minimum(z.dims[-1], _half(length)))
    is_alone = op.Equal(op.Mod(op.Mul(op.arange(z.dims[-1]), 2), length), 0)
    weighted = op.Mul(z, op.cast(op.Where(is_alone, op.literal(1), 2), z.dtype))
    return complex_values.held(_transform(op, weighted, length, length, norm, True))[0]


translates("fft_fft")(_along_axis(functools.partial(_whole, False)))
translates("fft_ifft")(_along_axis(functools.partial(_whole, True)))
translates("fft_rfft")(_along_axis(_from_real))
translates("fft_irfft")(_along_axis(_to_real))
decomposition("fft_hfft")(lambda x, n, dim, norm: torch.fft.irfft(x.conj(), n, dim, _OPPOSITE[norm]))
decomposition("fft_ihfft")(lambda x, n, dim, norm: torch.fft.rfft(x, n, dim, _OPPOSITE[norm]).conj_physical())


def _axis_by_axis(last: str, x: Tensor, sizes: Any, dims: Any, norm: str | None) -> Tensor:
    axes = list(range(x.dim()))[-len(sizes) if sizes else 0 :] if dims is None else spread(dims, 1)
    lengths = [None if type(size) is int and size == -1 else size for size in sizes or [-1] * len(axes)]
    steps = list(zip([*["ifft" if last.startswith("i") else "fft"] * (len(axes) - 1), last], lengths, axes))
    for name, length, axis in steps if last in ("irfft", "hfft") else reversed(steps):
        x = getattr(torch.fft, name)(x, length, axis, norm)
    return x


for _last in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    decomposition(f"fft_{_last}2", f"fft_{_last}n")(functools.partial(_axis_by_axis, _last))


def _shift(back: bool, x: Tensor, dims: Sequence[int] | None) -> Tensor:
    axes = list(range(x.dim())) if dims is None else spread(dims, 1)
    return x.roll([(x.shape[axis] + back) // 2 for axis in axes], axes) if axes else x.clone()


decomposition("fft_fftshift")(functools.partial(_shift, False))
decomposition("fft_ifftshift")(functools.partial(_shift, True))


def frequencies(onesided: bool, n: Any, d: Any = 1.0, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    bins = torch.arange(n // 2 + 1 if onesided else n, device=device)
    return (bins if onesided else torch.where(bins < (n + 1) // 2, bins, bins - n)).to(dtype or torch.float32) / (n * d)


@translates("stft")
def stft(
    op: GraphBuilder, x: Value, size: int, hop: int | None, length: int | None, window: Value | None, *options: Any
) -> Value:
    """A strided convolution, which every opset and runtime has."""
    if not x.dtype.is_floating_point() or len(options) > 4:
        raise Untranslatable("complex numbers")
    normalized, onesided, as_complex = options[:3]
    length, bins = length or size, size if onesided is False else size // 2 + 1
    waves = _basis(bins, size, size) / (np.sqrt(size) if normalized else 1)
    basis = np.concatenate([waves.real, waves.imag])[:, None]
    margin = (size - length) // 2
    has_static_rank = op.Concat(
        np.zeros(margin), window or op.full([length], 1, x.dtype), np.zeros(size - length - margin), axis=0
    )
    signal = op.Unsqueeze(op.reshape(x, [1, *x.dims][-2:]), [1])
    both = op.Conv(
        signal, op.Mul(op.literal(basis, x.dtype), has_static_rank), kernel_shape=[size], strides=[hop or size // 4]
    )
    halves = [op.slice(both, 1, start, start + bins) for start in (0, bins)]
    result = complex_values.pair(op, *(op.reshape(half, half.dims[2 - x.rank :]) for half in halves))
    return result if as_complex else view_as_real(op, result)


def istft(
    input: Tensor, n_fft: int, hop_length: int | None = None, win_length: int | None = None,
    window: Tensor | None = None, center: bool = True, normalized: bool = False, onesided: bool | None = None,
    length: Any = None, return_complex: bool = False,
) -> Any:  # fmt: skip
    """A transposed convolution overlaps and adds the frames, and another the squares of the window."""
    if return_complex or not input.is_complex():
        return NotImplemented
    hop, used, bins = hop_length or n_fft // 4, win_length or n_fft, n_fft // 2 + 1
    spectrum = (input if input.dim() == 3 else input[None])[:, :bins]
    both = torch.cat([spectrum.real, spectrum.imag], 1)
    counts = np.where(2 * np.arange(bins) % n_fft, 2, 1)[:, None]
    waves = _basis(bins, n_fft, n_fft) * counts / (math.sqrt(n_fft) if normalized else n_fft)
    basis = torch.from_numpy(np.concatenate([waves.real, waves.imag])[:, None]).to(both)
    margin = (n_fft - used) // 2
    has_static_rank = pad(both.new_ones(used) if window is None else window, (margin, n_fft - used - margin))
    signal = conv_transpose1d(both, basis * has_static_rank, stride=hop)[:, 0]
    envelope = conv_transpose1d(both.new_ones(1, 1, both.shape[2]), has_static_rank.square()[None, None], stride=hop)[
        :, 0
    ]
    start = n_fft // 2 if center else 0
    end = signal.shape[1] - start if length is None else start + length
    signal = signal[:, start:end] / envelope[:, start:end]
    signal = signal if length is None else pad(signal, (0, length - signal.shape[1]))
    return signal if input.dim() == 3 else signal[0]
