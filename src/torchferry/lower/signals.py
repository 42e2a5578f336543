"""Writes Fourier transforms as matrix products.

A DFT of length n multiplies the signal by the matrix exp(-2 pi i * j * k / n), for input j and output k. Its real and
imaginary parts are two real matrices, and ONNX keeps those of a complex signal on a last axis of size 2:

    real      = x.real @ cosines - x.imag @ sines
    imaginary = x.real @ sines   + x.imag @ cosines

The matrices are computed in the graph, so the length may be dynamic. The cost is quadratic in it.
"""

from __future__ import annotations

import math

from torchferry.graph.builder import Value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.reductions import on_last_axis
from torchferry.lower.registry import decomposes, lowers


@lowers("DFT", since=20)
def dft_with_axis_input(
    op: LoweringBuilder, x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return op.native("DFT", x, length, axis, inverse=inverse, onesided=onesided)


@decomposes("DFT", before=17)
def dft(
    op: LoweringBuilder, x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    """With `onesided`, the forward transform gives half a spectrum. The inverse takes one, and gives a real signal."""
    rank = op.rank(x)
    complex_axis = rank - 1
    input_size = op.size(x, axis)
    axis %= rank
    gives_real = inverse and onesided
    if length is not None:
        length = op.Reshape(op.cast(length, input_size.dtype), [1])
    elif gives_real:
        length = op.Mul(op.Sub(input_size, 1), 2)
    else:
        length = input_size
    cosines, sines = _dft_matrices(op, x, input_size, length, bool(inverse), bool(onesided))

    def times(part: int, matrix: Value) -> Value:
        """Multiplies the real part (0) or the imaginary part (1) of x by a matrix."""
        return on_last_axis(op, op.take(x, part, complex_axis), axis, lambda signal: op.MatMul(signal, matrix))

    real = times(0, cosines)
    imaginary = times(0, sines)
    is_complex = op.require_constant(op.size(x, complex_axis), "last size") == [2]
    if is_complex:
        real = op.Sub(real, times(1, sines))
        imaginary = op.Add(imaginary, times(1, cosines))
    parts = [real] if gives_real else [real, imaginary]
    return op.Concat(*(op.Unsqueeze(part, [complex_axis]) for part in parts), axis=complex_axis)


def _dft_matrices(
    op: LoweringBuilder, x: Value, input_size: Value, length: Value, inverse: bool, onesided: bool
) -> tuple[Value, Value]:
    """Returns the real and the imaginary part of the transform's matrix, as [inputs, outputs] in the type of x."""
    half_length = op.Add(op.Div(length, 2), 1)
    inputs = op.Unsqueeze(op.arange(input_size), [1])
    outputs = op.arange(half_length if onesided and not inverse else length)
    # Reducing j * k as integers keeps the angles small, and so accurate.
    phases = op.Mod(op.Mul(inputs, outputs), length)
    revolutions = op.Div(op.cast(phases, x.dtype), op.cast(length, x.dtype))
    angles = op.Mul(revolutions, 2 * math.pi if inverse else -2 * math.pi)

    # Inputs past the length get no weight.
    if inverse and onesided:
        weights = op.cast(op.Less(inputs, half_length), x.dtype)
        # Each bin of half a spectrum also stands for its mirror image, unless it is its own.
        has_mirror = op.Greater(op.Mod(op.Mul(inputs, 2), length), 0)
        weights = op.Mul(weights, op.Add(op.cast(has_mirror, x.dtype), 1.0))
    else:
        weights = op.cast(op.Less(inputs, length), x.dtype)
    if inverse:
        weights = op.Div(weights, op.cast(length, x.dtype))
    return op.Mul(op.Cos(angles), weights), op.Mul(op.Sin(angles), weights)


@decomposes("STFT", before=17)
def stft(
    op: LoweringBuilder,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    """Gathers the overlapping frames of the signal, and takes the DFT of each."""
    if window is not None:
        frame_size = op.size(window, 0)
    elif frame_length is not None:
        frame_size = op.Reshape(frame_length, [1])
    else:
        frame_size = op.size(signal, 1)
    signal_size = op.size(signal, 1)
    frame_size = op.cast(frame_size, signal_size.dtype)
    frame_step = op.cast(op.Reshape(frame_step, [1]), signal_size.dtype)
    frame_count = op.Add(op.Div(op.Sub(signal_size, frame_size), frame_step), 1)
    starts = op.Mul(op.arange(frame_count), frame_step)

    if op.rank(signal) != 3:  # A real signal may come without the axis for complex parts.
        signal = op.Unsqueeze(signal, [2])
    frames = op.take(signal, op.Add(op.Unsqueeze(starts, [1]), op.arange(frame_size)), 1)
    if window is not None:
        frames = op.Mul(frames, op.Unsqueeze(window, [1]))
    return op.DFT(frames, op.Squeeze(frame_size, [0]), axis=2, onesided=onesided)
