"""The short-time Fourier transform, and the ways from its complex result back to real numbers.

A complex term is a node that is never written: it only holds the real and the imaginary part.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.capture import refusals
from torchferry.capture.operators import elementwise
from torchferry.capture.operators.registry import translates, translates_complex
from torchferry.capture.tape import Tape, Untranslatable
from torchferry.capture.terms import REFUSED, Node, Term


def _complex(op: Tape, real: Term, imaginary: Term) -> Term:
    error = refusals.missing("a complex output", "", op.origin())
    dtype = ir.DataType.COMPLEX128 if real.dtype == ir.DataType.DOUBLE else ir.DataType.COMPLEX64
    return op.special(
        ("complex", real, imaginary), Node(REFUSED, (real, imaginary), {"error": error}), [(dtype, real.dims)]
    )[0]


def _parts(z: Term) -> tuple[Term, Term]:
    if z.node.op != REFUSED or len(z.node.inputs) != 2:
        raise Untranslatable("complex numbers")
    return z.source, z.node.inputs[1] or z.source


@translates_complex("view_as_real")
def view_as_real(op: Tape, z: Term) -> Term:
    return op.Concat(*(op.Unsqueeze(part, [z.rank]) for part in _parts(z)), axis=z.rank)


translates_complex("real")(lambda op, z: _parts(z)[0])
translates_complex("imag")(lambda op, z: _parts(z)[1])
translates_complex("abs")(lambda op, z: op.Sqrt(op.Add(*(op.Mul(part, part) for part in _parts(z)))))
translates_complex("angle")(lambda op, z: elementwise.atan2(op, *reversed(_parts(z))))


@translates("stft")
@translates_complex("stft")
def stft(op: Tape, x: Term, size: int, hop: int | None, length: int | None, window: Term | None, *options: Any) -> Term:
    """A strided convolution, which every opset and runtime has."""
    if not x.dtype.is_floating_point() or len(options) > 4:
        raise Untranslatable("complex numbers")
    normalized, onesided, as_complex = options[:3]
    length, bins = length or size, size if onesided is False else size // 2 + 1
    angle = -2 * np.pi * (np.outer(np.arange(bins), np.arange(size)) % size) / size
    basis = np.concatenate([np.cos(angle), np.sin(angle)])[:, None] / (np.sqrt(size) if normalized else 1)
    margin = (size - length) // 2
    shaped = op.Concat(
        np.zeros(margin), window or op.full([length], 1, x.dtype), np.zeros(size - length - margin), axis=0
    )
    signal = op.Unsqueeze(op.reshape(x, [1, *x.dims][-2:]), [1])
    both = op.Conv(signal, op.Mul(op.literal(basis, x.dtype), shaped), kernel_shape=[size], strides=[hop or size // 4])
    halves = [op.slice(both, 1, start, start + bins) for start in (0, bins)]
    result = _complex(op, *(op.reshape(half, half.dims[2 - x.rank :]) for half in halves))
    return result if as_complex else view_as_real(op, result)
