"""Into complex numbers and out of them, and the functions that are not arithmetic on the two parts."""

from __future__ import annotations

from typing import Any

from torchferry.capture import pairs
from torchferry.capture.operators import elementwise
from torchferry.capture.operators.registry import inverts, translates, translates_complex
from torchferry.capture.pairs import pair, parts
from torchferry.capture.shapes import broadcast
from torchferry.capture.tape import BOOL, Tape
from torchferry.capture.terms import Term
from torchferry.core.patching import patched

translates("real")(lambda op, z: pairs.held(z)[0])
translates("imag")(lambda op, z: parts(op, z)[1])
inverts("real")(lambda op, old, new: pair(op, new, pairs.held(old)[1]) if pairs.is_complex(old.dtype) else new)
inverts("imag")(lambda op, old, new: pair(op, pairs.held(old)[0], new))
translates("conj", "_conj", "conj_physical", "_conj_physical")(pairs.conjugate)
inverts("conj", "_conj")(lambda op, old, new: pairs.conjugate(op, new))
translates("resolve_conj", "resolve_neg")(lambda op, z: z)


@translates("complex")
def complex_(op: Tape, real: Term, imaginary: Term) -> Term:
    dims = broadcast(op.need, real.dims, imaginary.dims)
    return pair(op, op.expand(real, dims), op.expand(imaginary, dims))


@translates("polar")
def polar(op: Tape, length: Term, turn: Term) -> Term:
    return pair(op, op.Mul(length, op.Cos(turn)), op.Mul(length, op.Sin(turn)))


@translates("view_as_real")
def view_as_real(op: Tape, z: Term) -> Term:
    return op.Concat(*(op.Unsqueeze(part, [z.rank]) for part in parts(op, z)), axis=z.rank)


@translates("view_as_complex")
def view_as_complex(op: Tape, x: Term) -> Term:
    return pair(op, op.Gather(x, 0, axis=x.rank - 1), op.Gather(x, 1, axis=x.rank - 1))


inverts("view_as_real")(lambda op, old, new: view_as_complex(op, new))
inverts("view_as_complex")(lambda op, old, new: view_as_real(op, new))


@translates_complex("abs", "absolute")
def magnitude(op: Tape, z: Term) -> Term:
    return op.Sqrt(pairs.squared_length(op, z))


@translates_complex("angle")
def angle(op: Tape, z: Term) -> Term:
    real, imaginary = parts(op, z)
    with patched(op, "dtype", real.dtype):
        return elementwise.atan2(op, imaginary, real)


@translates_complex("log")
def log(op: Tape, z: Term) -> Term:
    return pair(op, op.Log(magnitude(op, z)), angle(op, z))


@translates_complex("pow")
def power(op: Tape, base: Any, exponent: Any) -> Term:
    z = op.cast(base)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return z if exponent == 1 else op.Mul(z, power(op, z, exponent - 1))
    at_zero = op.cast(op.Equal(op.cast(exponent), 0))
    return op.Where(op.cast(z, BOOL), op.Exp(op.Mul(log(op, z), op.cast(exponent))), at_zero)


translates_complex("sqrt")(lambda op, z: power(op, z, 0.5))
translates_complex("isnan")(lambda op, z: op.Or(*map(op.IsNaN, parts(op, z))))


@translates_complex("to", "_to_copy", "type_as")
def convert(op: Tape, z: Term, *_: Any, **__: Any) -> Term:
    """PyTorch drops the imaginary part."""
    return op.cast(z if pairs.is_complex(op.dtype) or op.dtype == BOOL else pairs.held(z)[0])
