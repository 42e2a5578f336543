"""Complex tensors, as a real and an imaginary part.

No target has a complex type, but models use one between an FFT and its inverse, or in rotary embeddings. So a complex
value is only a holder of two real values, and the builder expands each operator on it to operators on the parts:

    op.Transpose(a + bi)     Transpose(a) + Transpose(b) i
    op.Mul(a + bi, c + di)   (ac - bd) + (ad + bc) i
    op.Mul(a + bi, c)        ac + bc i

An imaginary part that is known to be zero is None, which is what saves two products in the last line.

No complex value is ever written. Its node is a refusal, and taking a part goes around that node. So the refusal is
raised only if an output of the model is complex itself, or depends on the whole value in some other way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onnx_ir import DataType

from torchferry.capture import refusals
from torchferry.capture.ir.values import REFUSED, Node, Value

if TYPE_CHECKING:
    from torchferry.capture.ir.builder import GraphBuilder

_PART_DTYPES = {DataType.COMPLEX64: DataType.FLOAT, DataType.COMPLEX128: DataType.DOUBLE}
#: The operators that are linear in all their complex inputs together, and so apply to each part separately.
_LINEAR = frozenset(
    """Add Sub Neg Identity Reshape Squeeze Unsqueeze Flatten Transpose Expand Tile Slice Concat Gather GatherElements
    GatherND ScatterElements ScatterND Pad Roll Where Trilu ReduceSum ReduceMean CumSum""".split()  # noqa: SIM905
)
#: The operators that are linear in each of two inputs, and so expand like a product.
_BILINEAR = frozenset({"Mul", "MatMul", "Einsum"})


def is_complex(dtype: Any) -> bool:
    return dtype in _PART_DTYPES


def are_involved(inputs: Sequence[Value | None], attrs: dict[str, Any]) -> bool:
    """Whether a call has a complex input, or casts to a complex dtype."""
    return is_complex(attrs.get("to")) or any(x is not None and is_complex(x.dtype) for x in inputs)


def from_parts(op: GraphBuilder, real: Value, imaginary: Value | None) -> Value:
    """The complex value with these parts. None is an imaginary part of zero."""
    node = Node(REFUSED, (real, imaginary), {"error": refusals.complex_result(op.origin())})
    dtype = DataType.COMPLEX128 if real.dtype == DataType.DOUBLE else DataType.COMPLEX64
    return op.intern_node(("complex", real, imaginary), node, [(dtype, real.dims)])[0]


def sparse_parts(z: Value) -> tuple[Value, Value | None]:
    """The real and the imaginary part of any value, with None for an imaginary part of zero."""
    if not is_complex(z.dtype):
        return z, None
    if not z.node.inputs:  # `z` is the result of an operator that was refused, so its parts are refused too
        refused_part = Value(z.node, _PART_DTYPES[z.dtype], z.dims)
        return refused_part, refused_part
    return z.first_input, z.node.inputs[1]


def dense_parts(op: GraphBuilder, z: Value) -> tuple[Value, Value]:
    """The real and the imaginary part of any value, with a tensor of zeros for an imaginary part of zero."""
    real, imaginary = sparse_parts(z)
    if imaginary is None:
        imaginary = op.full(real.dims, 0, real.dtype)
    return real, imaginary


def map_parts(op: GraphBuilder, z: Value, function: Callable[[Value], Value]) -> Value:
    """Applies a function to each part. It must map zero to zero."""
    real, imaginary = sparse_parts(z)
    if imaginary is None:
        return from_parts(op, function(real), None)
    return from_parts(op, function(real), function(imaginary))


def conjugate(op: GraphBuilder, z: Value) -> Value:
    real, imaginary = sparse_parts(z)
    if imaginary is None:
        return z
    return from_parts(op, real, op.Neg(imaginary))


def squared_magnitude(op: GraphBuilder, z: Value) -> Value:
    real, imaginary = dense_parts(op, z)
    return op.Add(op.Mul(real, real), op.Mul(imaginary, imaginary))


def product(op: GraphBuilder, times: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    """(a + bi)(c + di), where `times` is any bilinear function of real values."""
    a, b = sparse_parts(left)
    c, d = sparse_parts(right)
    if b is not None and d is not None:
        return from_parts(op, op.Sub(times(a, c), times(b, d)), op.Add(times(a, d), times(b, c)))
    if b is not None:
        return from_parts(op, times(a, c), times(b, c))
    if d is not None:
        return from_parts(op, times(a, c), times(a, d))
    return from_parts(op, times(a, c), None)


def call(op: GraphBuilder, op_type: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> Value | None:
    """Expands an ONNX operator on complex values. Returns None for an operator that has no expansion here."""
    z = inputs[0]
    if op_type in _LINEAR and attrs.get("reduction") in (None, "add"):
        return _call_linear(op, op_type, inputs, attrs)
    if op_type in _BILINEAR and len(inputs) == 2:
        return product(op, lambda a, b: op.call(op_type, a, b, **attrs), *inputs)
    match op_type:
        case "Cast" if is_complex(attrs["to"]):
            return map_parts(op, z, lambda part: op.cast(part, _PART_DTYPES[attrs["to"]]))
        case "Cast" if attrs["to"] == DataType.BOOL:
            real, imaginary = dense_parts(op, z)
            return op.Or(op.cast(real, DataType.BOOL), op.cast(imaginary, DataType.BOOL))
        case "Equal":
            a, b = dense_parts(op, z)
            c, d = dense_parts(op, inputs[1])
            return op.And(op.Equal(a, c), op.Equal(b, d))
        case "Reciprocal":
            return op.Div(1, z)
        case "Div":
            return _divide(op, z, inputs[1])
        case "Exp":
            real, angle = dense_parts(op, z)
            magnitude = op.Exp(real)
            return from_parts(op, op.Mul(magnitude, op.Cos(angle)), op.Mul(magnitude, op.Sin(angle)))
    return None


def _call_linear(op: GraphBuilder, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Value:
    """Calls the operator once for each part. An input of integers or bools, such as an index, goes to both calls."""
    real_inputs = list(inputs)
    imaginary_inputs = list(inputs)
    for index, x in enumerate(inputs):
        if x is not None and (is_complex(x.dtype) or x.dtype.is_floating_point()):
            real_inputs[index], imaginary_inputs[index] = dense_parts(op, x)
    real = op.call(op_type, *real_inputs, **attrs)
    imaginary = op.call(op_type, *imaginary_inputs, **attrs)
    if imaginary.dims != real.dims:  # each call has made its own symbols for the unbacked sizes
        imaginary = op.with_dims(imaginary, real.dims)
    return from_parts(op, real, imaginary)


def _divide(op: GraphBuilder, dividend: Value, divisor: Value) -> Value:
    """z / w is z * conj(w) / |w|^2, unless w is real."""
    real_divisor, imaginary = sparse_parts(divisor)
    if imaginary is not None:
        dividend = op.Mul(dividend, conjugate(op, divisor))
        real_divisor = squared_magnitude(op, divisor)
    return map_parts(op, dividend, lambda part: op.Div(part, real_divisor))
