"""Arithmetic, comparisons, logic and casts, with PyTorch's type promotion.

ONNX wants the operands of an operator to have one type. PyTorch has already run the operator when its rule is called,
so most rules get the promotion for free: `op.cast(x)` casts a tensor or a Python number to the dtype of the real
result. Only a comparison, whose result is bool, has to work out the common type itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from torchferry.capture.ir.builder import BOOL, DOUBLE, FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes.expr import Sym, kind_of

#: An argument that may be a tensor or a number.
Operand = Value | Sym

INT32 = ir.DataType.INT32
_TORCH_DTYPES = {onnx_dtype: torch_dtype for torch_dtype, onnx_dtype in DTYPES.items()}


def _direct_rule(op_type: str) -> Callable[..., Value]:
    """Makes the rule of an operator that is one ONNX operator, applied in the result's dtype."""

    def rule(op: GraphBuilder, *operands: Operand) -> Value:
        return op.call(op_type, *map(op.cast, operands))

    return rule


#: The ONNX operators whose aten name is the same in lower case.
_SAME_NAME = """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mish Neg Reciprocal Selu Sigmoid Sign Sin Sinh
Sqrt Tan Tanh"""
for _op_type in _SAME_NAME.split():
    translates(_op_type.lower())(_direct_rule(_op_type))
translates("abs", "absolute")(_direct_rule("Abs"))
translates("hardswish")(_direct_rule("HardSwish"))
translates("sgn")(_direct_rule("Sign"))


def _rounding_rule(op_type: str) -> Callable[..., Value | None]:
    def rule(op: GraphBuilder, x: Value, *, decimals: int | None = None) -> Value | None:
        if decimals is not None:
            return None
        return op.call(op_type, x) if x.dtype.is_floating_point() else x

    return rule


translates("floor")(_rounding_rule("Floor"))
translates("ceil")(_rounding_rule("Ceil"))
translates("round")(_rounding_rule("Round"))


@translates("trunc", "fix")
def trunc(op: GraphBuilder, x: Value) -> Value:
    if not x.dtype.is_floating_point():
        return x
    return op.Where(op.Greater(x, 0), op.Floor(x), op.Ceil(x))


@translates("add")
def add(op: GraphBuilder, a: Operand, b: Operand, alpha: Sym = 1) -> Value:
    if op.dtype != BOOL:
        return op.Add(op.cast(a), op.Mul(op.cast(b), op.cast(alpha)))
    if alpha == 1:
        return op.Or(op.cast(a), op.cast(b))
    return op.Or(op.cast(a), op.And(op.cast(b), op.cast(alpha)))


@translates("sub", "subtract")
def sub(op: GraphBuilder, a: Operand, b: Operand, alpha: Sym = 1) -> Value:
    return op.Sub(op.cast(a), op.Mul(op.cast(b), op.cast(alpha)))


@translates("rsub")
def rsub(op: GraphBuilder, a: Operand, b: Operand, alpha: Sym = 1) -> Value:
    return sub(op, b, a, alpha)


@translates("mul", "multiply")
def mul(op: GraphBuilder, a: Operand, b: Operand) -> Value:
    return op.call("And" if op.dtype == BOOL else "Mul", op.cast(a), op.cast(b))


@translates("div", "divide", "true_divide")
def div(op: GraphBuilder, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(op, a, b)
    quotient = op.Div(op.cast(a), op.cast(b))
    return trunc(op, quotient) if rounding_mode else quotient


@translates("remainder")
def remainder(op: GraphBuilder, a: Operand, b: Operand) -> Value:
    """The result has the sign of the divisor. For floats, ONNX has only C's `fmod`, which has that of the dividend."""
    a = op.cast(a)
    b = op.cast(b)
    if not op.dtype.is_floating_point():
        return op.Mod(a, b)
    fmod = op.Mod(a, b, fmod=1)
    return op.Where(_have_opposite_signs(op, fmod, b), op.Add(fmod, b), fmod)


def _have_opposite_signs(op: GraphBuilder, a: Value, b: Value) -> Value:
    return op.Less(op.Mul(op.Sign(a), op.Sign(b)), 0)


@translates("floor_divide")
def floor_divide(op: GraphBuilder, a: Operand, b: Operand) -> Value:
    """Takes the remainder off first. The division is then exact, so it does not matter which way Div rounds."""
    a = op.cast(a)
    b = op.cast(b)
    if not op.dtype.is_floating_point():
        return op.Div(op.Sub(a, remainder(op, a, b)), b)
    fmod = op.Mod(a, b, fmod=1)
    truncated = op.Round(op.Div(op.Sub(a, fmod), b))
    floored = op.Sub(truncated, op.cast(_have_opposite_signs(op, fmod, b)))
    if b.const_value is not None and b.const_value.all():
        return floored
    return op.Where(op.Equal(b, 0), op.Div(a, b), floored)


@translates("pow")
def power(op: GraphBuilder, base: Operand, exponent: Operand) -> Value:
    """PyTorch takes a root for the number 0.5, which differs from a power at -0.0 and at minus infinity."""
    if isinstance(exponent, float) and exponent == 0.5:
        return op.Sqrt(op.cast(base))
    return op.Pow(op.cast(base), op.cast(exponent))


@translates("square")
def square(op: GraphBuilder, x: Value) -> Value:
    return op.Mul(op.cast(x), op.cast(x))


@translates("rsqrt")
def rsqrt(op: GraphBuilder, x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(op.cast(x)))


@translates("log1p")
def log1p(op: GraphBuilder, x: Value) -> Value:
    """Near zero, a first-order correction gives back the digits that were lost in rounding 1 + x."""
    x = op.cast(x)
    rounded = op.Add(x, 1)
    correction = op.Div(op.Sub(x, op.Sub(rounded, 1)), rounded)
    return op.Add(op.Log(rounded), op.Where(op.Less(op.Abs(x), 0.5), correction, 0))


@translates("expm1")
def expm1(op: GraphBuilder, x: Value) -> Value:
    """Near zero, where exp(x) - 1 cancels, this is the Taylor series x + x^2/2 + x^3/6 + x^4/24."""
    x = op.cast(x)
    series = op.Div(x, 24)
    for coefficient in (1 / 6, 0.5, 1):
        series = op.Mul(x, op.Add(series, coefficient))
    series_radius = 1e-3 if op.dtype == DOUBLE else 0.05
    return op.Where(op.Greater(op.Abs(x), series_radius), op.Sub(op.Exp(x), 1), series)


def _has_sign_bit(op: GraphBuilder, x: Value) -> Value:
    """The reciprocal shows the sign of -0.0, and `x` itself that of an infinity."""
    return op.Less(op.Add(x, op.Reciprocal(x)), 0)


@translates("signbit")
def signbit(op: GraphBuilder, x: Value) -> Value:
    if x.dtype.is_floating_point():
        return _has_sign_bit(op, x)
    return op.Less(op.cast(x, INT64), 0)


@translates("copysign")
def copysign(op: GraphBuilder, x: Value, sign: Operand) -> Value:
    """This is a product, because a Where between the two results would lose the sign of a zero in ONNX Runtime."""
    is_negative = _has_sign_bit(op, op.cast(sign))
    return op.Mul(op.Abs(op.cast(x)), op.Where(is_negative, op.cast(-1), op.cast(1)))


@translates("atan2", "arctan2")
def atan2(op: GraphBuilder, y: Value, x: Value) -> Value:
    """Finds the angle in the first quadrant, and mirrors it by the signs of x and y. Those of zeros count too."""
    y = op.cast(y)
    x = op.cast(x)
    rise = op.Abs(y)
    run = op.Abs(x)
    slope = op.Where(op.Equal(rise, run), op.Sign(rise), op.Div(rise, run))  # 0 / 0 is 0 here, and inf / inf is 1.
    acute = op.Atan(slope)
    angle = op.Where(_has_sign_bit(op, x), op.Sub(math.pi, acute), acute)
    return op.Mul(angle, op.Where(_has_sign_bit(op, y), op.cast(-1), op.cast(1)))


@decomposition("hypot")
def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Squares only the ratio of the two sides, which cannot overflow."""
    longer = torch.maximum(a.abs(), b.abs())
    shorter = torch.minimum(a.abs(), b.abs())
    ratio = torch.where(shorter == longer, 1, shorter / longer)
    length = longer * (1 + ratio.square()).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length)  # even beside NaN


@translates("maximum")
def maximum(op: GraphBuilder, a: Operand, b: Operand) -> Value:
    return op.call("Or" if op.dtype == BOOL else "Max", op.cast(a), op.cast(b))


@translates("minimum")
def minimum(op: GraphBuilder, a: Operand, b: Operand) -> Value:
    return op.call("And" if op.dtype == BOOL else "Min", op.cast(a), op.cast(b))


@decomposition("fmax")
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | b.isnan(), a, b)


@decomposition("fmin")
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | b.isnan(), a, b)


@translates("clamp", "clip", "hardtanh")
def clamp(op: GraphBuilder, x: Value, low: Operand = None, high: Operand = None) -> Value:
    x = op.cast(x)
    has_constant_bounds = all(isinstance(bound, int | float | None) for bound in (low, high))
    if has_constant_bounds and op.dtype.is_floating_point():
        return op.Clip(x, low, high)
    if low is not None:
        x = maximum(op, x, low)
    if high is not None:
        x = minimum(op, x, high)
    return x


@translates("clamp_min")
def clamp_min(op: GraphBuilder, x: Value, low: Operand) -> Value:
    return clamp(op, x, low=low)


@translates("clamp_max")
def clamp_max(op: GraphBuilder, x: Value, high: Operand) -> Value:
    return clamp(op, x, high=high)


def _promotion_sample(x: Operand) -> Tensor | float:
    """Makes what `torch.result_type` treats as it would `x`. Numbers and 0-d tensors count for less than others."""
    if isinstance(x, Value):
        return torch.empty([1] * min(x.rank, 1), dtype=_TORCH_DTYPES[x.dtype])
    return kind_of(x)(1)


def _comparison_rule(op_type: str, negated: bool = False) -> Callable[..., Value]:
    def rule(op: GraphBuilder, a: Operand, b: Operand) -> Value:
        dtype = DTYPES[torch.result_type(_promotion_sample(a), _promotion_sample(b))]
        a = op.cast(a, dtype)
        b = op.cast(b, dtype)
        if dtype == BOOL and op_type != "Equal":  # ONNX does not order bools.
            a = op.cast(a, INT32)
            b = op.cast(b, INT32)
        result = op.call(op_type, a, b)
        return op.Not(result) if negated else result

    return rule


translates("eq")(_comparison_rule("Equal"))
translates("ne", "not_equal")(_comparison_rule("Equal", negated=True))
translates("lt", "less")(_comparison_rule("Less"))
translates("le", "less_equal")(_comparison_rule("LessOrEqual"))
translates("gt", "greater")(_comparison_rule("Greater"))
translates("ge", "greater_equal")(_comparison_rule("GreaterOrEqual"))


@translates("isnan")
def isnan(op: GraphBuilder, x: Value) -> Value:
    if not x.dtype.is_floating_point():
        return op.full(x.dims, False)
    return op.IsNaN(x)


def _logical_rule(op_type: str) -> Callable[..., Value]:
    def rule(op: GraphBuilder, *operands: Value) -> Value:
        return op.call(op_type, *(op.cast(x, BOOL) for x in operands))

    return rule


def _bitwise_rule(logical_op_type: str) -> Callable[..., Value]:
    def rule(op: GraphBuilder, *operands: Operand) -> Value:
        op_type = logical_op_type if op.dtype == BOOL else f"Bitwise{logical_op_type}"
        return op.call(op_type, *map(op.cast, operands))

    return rule


for _op_type in ("And", "Or", "Xor", "Not"):
    translates(f"logical_{_op_type.lower()}")(_logical_rule(_op_type))
    translates(f"bitwise_{_op_type.lower()}", f"__{_op_type.lower()}__")(_bitwise_rule(_op_type))


def choose(op: GraphBuilder, condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Writes a Where in the result's dtype. Runtimes have no kernel for it on bools, int8 or int16."""
    condition = op.cast(condition, BOOL)
    if op.dtype == BOOL:
        return op.Or(op.And(condition, op.cast(if_true)), op.And(op.Not(condition), op.cast(if_false)))
    dtype = INT32 if op.dtype in (ir.DataType.INT8, ir.DataType.INT16) else op.dtype
    return op.cast(op.Where(condition, op.cast(if_true, dtype), op.cast(if_false, dtype)))


@translates("where")
def where(op: GraphBuilder, condition: Value, *choices: Operand) -> Value | list[Value]:
    """With a condition alone, `where` is `nonzero(as_tuple=True)`."""
    if choices:
        return choose(op, condition, *choices)
    indices = op.NonZero(condition)
    return [op.Gather(indices, axis) for axis in range(condition.rank)]


@translates("masked_fill")
def masked_fill(op: GraphBuilder, x: Value, mask: Value, value: Operand) -> Value:
    return choose(op, mask, value, x)


@translates("to", "_to_copy", "type_as", "clone", "contiguous", "positive", "lift_fresh_copy")
def convert(op: GraphBuilder, x: Value, *_: Any, **__: Any) -> Value:
    # ONNX leaves a float that is out of an integer type's range undefined; PyTorch wraps it around.
    if x.dtype in (FLOAT, DOUBLE) and op.dtype.is_integer() and op.dtype.bitwidth < 32:
        x = op.cast(x, INT64)
    return op.cast(x)


@translates("copy")
def copy(op: GraphBuilder, x: Value, source: Operand, *_: Any) -> Value:
    return op.expand(op.cast(source), x.dims)


# The operators below return a Python bool. Where `bool()` reads a tensor, the tracer sees a data-dependent branch.


@decomposition("is_nonzero")
def is_nonzero(x: Tensor) -> bool:
    return bool(x.item())


@decomposition("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@decomposition("allclose")
def allclose(a: Tensor, b: Tensor, *options: Any) -> bool:
    return bool(torch.isclose(a, b, *options).all())


@decomposition("is_same_size")
def is_same_size(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


@decomposition("_has_compatible_shallow_copy_type")
def has_compatible_shallow_copy_type(a: Tensor, b: Tensor) -> bool:
    return True
