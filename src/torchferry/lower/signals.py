"""Fourier transforms as matrix products."""

from __future__ import annotations

import math

from torchferry.graph.builder import Value
from torchferry.lower.reductions import on_last_axis
from torchferry.lower.rules import LoweringBuilder, decomposes, lowers


@lowers("DFT", since=20)
def later_dft(
    op: LoweringBuilder, x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return op.native("DFT", x, length, axis, inverse=inverse, onesided=onesided)


@decomposes("DFT", before=17)
def dft(
    op: LoweringBuilder, x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    rank = op.rank(x)
    axis, have = axis % rank, op.size(x, axis)
    to_real = inverse and onesided
    count = op.Reshape(op.cast(length, have.dtype), [1]) if length else op.Mul(op.Sub(have, 1), 2) if to_real else have
    half = op.Add(op.Div(count, 2), 1)
    source = op.Unsqueeze(op.arange(have), [1])
    turns = op.Mod(op.Mul(source, op.arange(half if onesided and not inverse else count)), count)
    angle = op.Mul(op.Div(op.cast(turns, x.dtype), op.cast(count, x.dtype)), 2 * math.pi if inverse else -2 * math.pi)
    # What lies past the length is cut off. Half a spectrum counts twice, but for the bins that are their own mirror.
    weight = op.cast(op.Less(source, half if to_real else count), x.dtype)
    if to_real:
        weight = op.Mul(weight, op.Add(op.cast(op.Greater(op.Mod(op.Mul(source, 2), count), 0), x.dtype), 1.0))
    weight = op.Div(weight, op.cast(count, x.dtype)) if inverse else weight
    cosine, sine = op.Mul(op.Cos(angle), weight), op.Mul(op.Sin(angle), weight)

    def times(part: int, matrix: Value) -> Value:
        return on_last_axis(op, op.take(x, part, rank - 1), axis, lambda signal: op.MatMul(signal, matrix))

    real, imaginary = times(0, cosine), times(0, sine)
    if op.fixed(op.size(x, rank - 1), "last size") == [2]:
        real, imaginary = op.Sub(real, times(1, sine)), op.Add(imaginary, times(1, cosine))
    return op.Concat(
        *(op.Unsqueeze(part, [rank - 1]) for part in ([real] if to_real else [real, imaginary])), axis=rank - 1
    )


@decomposes("STFT", before=17)
def stft(
    op: LoweringBuilder,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    size = op.size(window, 0) if window else op.Reshape(length, [1]) if length else op.size(signal, 1)
    size, step = op.cast(size, op.size(signal, 1).dtype), op.cast(op.Reshape(step, [1]), op.size(signal, 1).dtype)
    starts = op.Mul(op.arange(op.Add(op.Div(op.Sub(op.size(signal, 1), size), step), 1)), step)
    signal = signal if op.rank(signal) == 3 else op.Unsqueeze(signal, [2])
    frames = op.take(signal, op.Add(op.Unsqueeze(starts, [1]), op.arange(size)), 1)
    return op.DFT(
        op.Mul(frames, op.Unsqueeze(window, [1])) if window else frames,
        op.Squeeze(size, [0]),
        axis=2,
        onesided=onesided,
    )
