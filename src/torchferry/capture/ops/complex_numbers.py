"""Into complex numbers and out of them, and the functions that are not arithmetic on the two parts."""

from __future__ import annotations

from typing import Any

from torchferry.capture.ir import complex_values
from torchferry.capture.ir.builder import BOOL, GraphBuilder
from torchferry.capture.ir.complex_values import pair, parts
from torchferry.capture.ir.shape_inference import broadcast
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import elementwise
from torchferry.capture.ops.registry import inverts, translates, translates_complex
from torchferry.core.patching import patched

translates("real")(lambda op, z: complex_values.held(z)[0])
translates("imag")(lambda op, z: parts(op, z)[1])
inverts("real")(
    lambda op, old, new: pair(op, new, complex_values.held(old)[1]) if complex_values.is_complex(old.dtype) else new
)
inverts("imag")(lambda op, old, new: pair(op, complex_values.held(old)[0], new))
translates("conj", "_conj", "conj_physical", "_conj_physical")(complex_values.conjugate)
inverts("conj", "_conj")(lambda op, old, new: complex_values.conjugate(op, new))
translates("resolve_conj", "resolve_neg")(lambda op, z: z)


@translates("complex")
def complex_(op: GraphBuilder, real: Value, imaginary: Value) -> Value:
    dims = broadcast(op.require, real.dims, imaginary.dims)
    return pair(op, op.expand(real, dims), op.expand(imaginary, dims))


@translates("polar")
def polar(op: GraphBuilder, length: Value, turn: Value) -> Value:
    return pair(op, op.Mul(length, op.Cos(turn)), op.Mul(length, op.Sin(turn)))


@translates("view_as_real")
def view_as_real(op: GraphBuilder, z: Value) -> Value:
    return op.Concat(*(op.Unsqueeze(part, [z.rank]) for part in parts(op, z)), axis=z.rank)


@translates("view_as_complex")
def view_as_complex(op: GraphBuilder, x: Value) -> Value:
    return pair(op, op.Gather(x, 0, axis=x.rank - 1), op.Gather(x, 1, axis=x.rank - 1))


inverts("view_as_real")(lambda op, old, new: view_as_complex(op, new))
inverts("view_as_complex")(lambda op, old, new: view_as_real(op, new))


@translates_complex("abs", "absolute")
def magnitude(op: GraphBuilder, z: Value) -> Value:
    return op.Sqrt(complex_values.squared_length(op, z))


@translates_complex("angle")
def angle(op: GraphBuilder, z: Value) -> Value:
    real, imaginary = parts(op, z)
    with patched(op, "dtype", real.dtype):
        return elementwise.atan2(op, imaginary, real)


@translates_complex("log")
def log(op: GraphBuilder, z: Value) -> Value:
    return pair(op, op.Log(magnitude(op, z)), angle(op, z))


@translates_complex("pow")
def power(op: GraphBuilder, base: Any, exponent: Any) -> Value:
    z = op.cast(base)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return z if exponent == 1 else op.Mul(z, power(op, z, exponent - 1))
    at_zero = op.cast(op.Equal(op.cast(exponent), 0))
    return op.Where(op.cast(z, BOOL), op.Exp(op.Mul(log(op, z), op.cast(exponent))), at_zero)


translates_complex("sqrt")(lambda op, z: power(op, z, 0.5))
translates_complex("isnan")(lambda op, z: op.Or(*map(op.IsNaN, parts(op, z))))


@translates_complex("to", "_to_copy", "type_as")
def convert(op: GraphBuilder, z: Value, *_: Any, **__: Any) -> Value:
    """PyTorch drops the imaginary part."""
    return op.cast(z if complex_values.is_complex(op.dtype) or op.dtype == BOOL else complex_values.held(z)[0])
