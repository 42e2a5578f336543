"""Conversions to and from complex numbers, and the complex functions that need a rule of their own.

A complex value is held as two real ones (see `ir/complex_values.py`). The builder does sums, products and data movement
on those parts by itself, so the ordinary rules serve for them.
"""

from __future__ import annotations

from typing import Any

from torchferry.capture.ir import complex_values
from torchferry.capture.ir.builder import BOOL, GraphBuilder
from torchferry.capture.ir.complex_values import dense_parts, from_parts
from torchferry.capture.ir.shape_arithmetic import broadcast
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import elementwise
from torchferry.capture.ops.registry import inverts, translates, translates_complex
from torchferry.core.patching import patched


@translates("real")
def real_part(op: GraphBuilder, z: Value) -> Value:
    real, _ = complex_values.sparse_parts(z)
    return real


@inverts("real")
def real_part_back(op: GraphBuilder, old: Value, new: Value) -> Value:
    if not complex_values.is_complex(old.dtype):
        return new
    _, imaginary = complex_values.sparse_parts(old)
    return from_parts(op, new, imaginary)


@translates("imag")
def imaginary_part(op: GraphBuilder, z: Value) -> Value:
    _, imaginary = dense_parts(op, z)
    return imaginary


@inverts("imag")
def imaginary_part_back(op: GraphBuilder, old: Value, new: Value) -> Value:
    return from_parts(op, real_part(op, old), new)


@translates("conj", "_conj", "conj_physical", "_conj_physical")
def conj(op: GraphBuilder, z: Value) -> Value:
    return complex_values.conjugate(op, z)


@inverts("conj", "_conj")
def conj_back(op: GraphBuilder, old: Value, new: Value) -> Value:
    return conj(op, new)


@translates("resolve_conj", "resolve_neg")
def resolve(op: GraphBuilder, z: Value) -> Value:
    """PyTorch conjugates and negates lazily. The graph does so at once, which leaves nothing to resolve."""
    return z


@translates("complex")
def complex_(op: GraphBuilder, real: Value, imaginary: Value) -> Value:
    dims = broadcast(op.require, real.dims, imaginary.dims)
    return from_parts(op, op.expand(real, dims), op.expand(imaginary, dims))


@translates("polar")
def polar(op: GraphBuilder, radius: Value, phase: Value) -> Value:
    return from_parts(op, op.Mul(radius, op.Cos(phase)), op.Mul(radius, op.Sin(phase)))


@translates("view_as_real")
def view_as_real(op: GraphBuilder, z: Value) -> Value:
    columns = [op.Unsqueeze(part, [z.rank]) for part in dense_parts(op, z)]
    return op.Concat(*columns, axis=z.rank)


@inverts("view_as_real")
def view_as_real_back(op: GraphBuilder, old: Value, new: Value) -> Value:
    return view_as_complex(op, new)


@translates("view_as_complex")
def view_as_complex(op: GraphBuilder, x: Value) -> Value:
    return from_parts(op, op.Gather(x, 0, axis=x.rank - 1), op.Gather(x, 1, axis=x.rank - 1))


@inverts("view_as_complex")
def view_as_complex_back(op: GraphBuilder, old: Value, new: Value) -> Value:
    return view_as_real(op, new)


@translates_complex("abs", "absolute")
def magnitude(op: GraphBuilder, z: Value) -> Value:
    return op.Sqrt(complex_values.squared_magnitude(op, z))


@translates_complex("angle")
def angle(op: GraphBuilder, z: Value) -> Value:
    real, imaginary = dense_parts(op, z)
    # `atan2` computes in the result's dtype, which is complex when `log` is the caller.
    with patched(op, "dtype", real.dtype):
        return elementwise.atan2(op, imaginary, real)


@translates_complex("log")
def log(op: GraphBuilder, z: Value) -> Value:
    return from_parts(op, op.Log(magnitude(op, z)), angle(op, z))


@translates_complex("pow")
def power(op: GraphBuilder, base: Any, exponent: Any) -> Value:
    """Small whole powers are products. Any other is `exp(exponent * log(z))`, except for a z of zero."""
    z = op.cast(base)
    if isinstance(exponent, int | float):
        if exponent == 1:
            return z
        if exponent in (2, 3):
            return op.Mul(z, power(op, z, exponent - 1))
    power_of_zero = op.cast(op.Equal(op.cast(exponent), 0))
    is_nonzero = op.cast(z, BOOL)
    return op.Where(is_nonzero, op.Exp(op.Mul(log(op, z), op.cast(exponent))), power_of_zero)


@translates_complex("sqrt")
def sqrt(op: GraphBuilder, z: Value) -> Value:
    return power(op, z, 0.5)


@translates_complex("isnan")
def isnan(op: GraphBuilder, z: Value) -> Value:
    real, imaginary = dense_parts(op, z)
    return op.Or(op.IsNaN(real), op.IsNaN(imaginary))


@translates_complex("to", "_to_copy", "type_as")
def convert(op: GraphBuilder, z: Value, *_: Any, **__: Any) -> Value:
    """PyTorch drops the imaginary part in a cast to any real type but bool."""
    if complex_values.is_complex(op.dtype) or op.dtype == BOOL:
        return op.cast(z)
    return op.cast(real_part(op, z))
