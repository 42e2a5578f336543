"""Complex numbers, as pairs of real terms. No target has a complex type, so ONNX's operators are applied to the parts.

A complex term is a node that is never written. It holds the real part, and the imaginary one unless that is zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from torchferry.capture import refusals
from torchferry.capture.ir.values import REFUSED, Node, Value

if TYPE_CHECKING:
    from torchferry.capture.ir.builder import GraphBuilder

T = ir.DataType
_PARTS = {T.COMPLEX64: T.FLOAT, T.COMPLEX128: T.DOUBLE}
#: Linear in all their complex inputs together.
_LINEAR = frozenset(
    """Add Sub Neg Identity Reshape Squeeze Unsqueeze Flatten Transpose Expand Tile Slice Concat Gather GatherElements
    GatherND ScatterElements ScatterND Pad Roll Where Trilu ReduceSum ReduceMean CumSum""".split()  # noqa: SIM905
)
#: Linear in each of two inputs.
_BILINEAR = frozenset({"Mul", "MatMul", "Einsum"})


def is_complex(dtype: Any) -> bool:
    return dtype in _PARTS


def are_involved(inputs: Sequence[Value | None], attrs: dict[str, Any]) -> bool:
    return is_complex(attrs.get("to")) or any(x is not None and is_complex(x.dtype) for x in inputs)


def pair(op: GraphBuilder, real: Value, imaginary: Value | None) -> Value:
    node = Node(REFUSED, (real, imaginary), {"error": refusals.complex_result(op.origin())})
    dtype = T.COMPLEX128 if real.dtype == T.DOUBLE else T.COMPLEX64
    return op.intern_node(("complex", real, imaginary), node, [(dtype, real.dims)])[0]


def held(z: Value) -> tuple[Value, Value | None]:
    """The parts of any term, with None for an imaginary part of zero."""
    if not is_complex(z.dtype):
        return z, None
    if not z.node.inputs:  # the result of what was refused, and so are its parts
        real = Value(z.node, _PARTS[z.dtype], z.dims)
        return real, real
    return z.first_input, z.node.inputs[1]


def parts(op: GraphBuilder, z: Value) -> tuple[Value, Value]:
    real, imaginary = held(z)
    return real, imaginary or op.full(real.dims, 0, real.dtype)


def mapped(op: GraphBuilder, z: Value, function: Callable[[Value], Value]) -> Value:
    real, imaginary = held(z)
    return pair(op, function(real), imaginary and function(imaginary))


def conjugate(op: GraphBuilder, z: Value) -> Value:
    real, imaginary = held(z)
    return pair(op, real, op.Neg(imaginary)) if imaginary else z


def squared_length(op: GraphBuilder, z: Value) -> Value:
    return op.Add(*(op.Mul(part, part) for part in parts(op, z)))


def call(op: GraphBuilder, op_type: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> Value | None:
    """None for an operator that has no form on pairs here."""
    z = inputs[0]
    if op_type in _LINEAR and attrs.get("reduction") in (None, "add"):
        sides = zip(*(parts(op, x) if x and is_complex(x.dtype) else (x, x) for x in inputs))
        real, imaginary = (op.call(op_type, *side, **attrs) for side in sides)
        return pair(op, real, imaginary if real.dims == imaginary.dims else op.with_dims(imaginary, real.dims))
    if op_type in _BILINEAR and len(inputs) == 2:
        return product(op, lambda a, b: op.call(op_type, a, b, **attrs), *inputs)
    match op_type:
        case "Cast" if is_complex(attrs["to"]):
            return mapped(op, z, lambda part: op.cast(part, _PARTS[attrs["to"]]))
        case "Cast" if attrs["to"] == T.BOOL:
            return op.Or(*(op.cast(part, T.BOOL) for part in parts(op, z)))
        case "Equal":
            return op.And(*map(op.Equal, parts(op, z), parts(op, inputs[1])))
        case "Reciprocal":
            return op.Div(1, z)
        case "Div":
            real, imaginary = held(inputs[1])
            above = op.Mul(z, conjugate(op, inputs[1])) if imaginary else z
            return mapped(op, above, lambda part: op.Div(part, squared_length(op, inputs[1]) if imaginary else real))
        case "Exp":
            real, angle = parts(op, z)
            return pair(op, op.Mul(op.Exp(real), op.Cos(angle)), op.Mul(op.Exp(real), op.Sin(angle)))
    return None


def product(op: GraphBuilder, times: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    (a, b), (c, d) = held(left), held(right)
    if b and d:
        return pair(op, op.Sub(times(a, c), times(b, d)), op.Add(times(a, d), times(b, c)))
    return pair(op, times(a, c), times(b, c) if b else d and times(a, d))
