"""Arithmetic, comparisons and activations, with PyTorch's type promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from torchferry.capture.ir.builder import BOOL, DOUBLE, FLOAT, INT64, GraphBuilder, RandomOperator
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes.expr import kind_of

INT32 = ir.DataType.INT32
_TORCH_DTYPES = {dtype: kind for kind, dtype in DTYPES.items()}


def _direct(op_type: str) -> Callable[..., Value]:
    return lambda op, *operands: op.call(op_type, *map(op.cast, operands))


_SAME_NAME = """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mish Neg Reciprocal Selu Sigmoid Sign Sin Sinh
Sqrt Tan Tanh"""
for _op_type in _SAME_NAME.split():
    translates(_op_type.lower())(_direct(_op_type))
translates("abs", "absolute")(_direct("Abs"))
translates("hardswish")(_direct("HardSwish"))
translates("sgn")(_direct("Sign"))


def _rounding(op_type: str) -> Callable[..., Value | None]:
    return lambda op, x, **decimals: None if decimals else op.call(op_type, x) if x.dtype.is_floating_point() else x


for _op_type in ("Floor", "Ceil", "Round"):
    translates(_op_type.lower())(_rounding(_op_type))


def promoted(op: GraphBuilder, *operands: Any) -> list[Value]:
    """In their common type, in which numbers and 0-d tensors count for less."""
    samples = [
        torch.empty([1] * min(x.rank, 1), dtype=_TORCH_DTYPES[x.dtype]) if isinstance(x, Value) else kind_of(x)(1)
        for x in operands
    ]
    return [op.cast(x, DTYPES[torch.result_type(*samples)]) for x in operands]


def select(op: GraphBuilder, test: Any, a: Any, b: Any) -> Value:
    """`Where` in the result's type. Runtimes have no kernel for it on bools and narrow integers."""
    test = op.cast(test, BOOL)
    if op.dtype == BOOL:
        return op.Or(op.And(test, op.cast(a)), op.And(op.Not(test), op.cast(b)))
    wide = INT32 if op.dtype in (ir.DataType.INT8, ir.DataType.INT16) else op.dtype
    return op.cast(op.Where(test, op.cast(a, wide), op.cast(b, wide)))


@translates("add")
def add(op: GraphBuilder, a: Any, b: Any, alpha: Any = 1) -> Value:
    if op.dtype == BOOL:
        return op.Or(op.cast(a), op.And(op.cast(b), op.cast(alpha)) if alpha != 1 else op.cast(b))
    return op.Add(op.cast(a), op.Mul(op.cast(b), op.cast(alpha)))


@translates("sub", "subtract")
def sub(op: GraphBuilder, a: Any, b: Any, alpha: Any = 1) -> Value:
    return op.Sub(op.cast(a), op.Mul(op.cast(b), op.cast(alpha)))


@translates("rsub")
def rsub(op: GraphBuilder, a: Any, b: Any, alpha: Any = 1) -> Value:
    return sub(op, b, a, alpha)


@translates("mul", "multiply")
def mul(op: GraphBuilder, a: Any, b: Any) -> Value:
    return op.call("And" if op.dtype == BOOL else "Mul", op.cast(a), op.cast(b))


@translates("div", "divide", "true_divide")
def div(op: GraphBuilder, a: Any, b: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(op, a, b)
    quotient = op.Div(op.cast(a), op.cast(b))
    return trunc(op, quotient) if rounding_mode else quotient


@translates("trunc", "fix")
def trunc(op: GraphBuilder, x: Value) -> Value:
    return op.Mul(op.Sign(x), op.Floor(op.Abs(x))) if x.dtype.is_floating_point() else x


@translates("remainder")
def remainder(op: GraphBuilder, a: Any, b: Any) -> Value:
    a, b = op.cast(a), op.cast(b)
    if not op.dtype.is_floating_point():
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Less(op.Mul(op.Sign(rest), op.Sign(b)), 0), op.Add(rest, b), rest)


@translates("floor_divide")
def floor_divide(op: GraphBuilder, a: Any, b: Any) -> Value:
    a, b = op.cast(a), op.cast(b)
    whole = op.Div(op.Sub(a, remainder(op, a, b)), b)
    return op.Round(whole) if op.dtype.is_floating_point() else whole


@translates("pow")
def power(op: GraphBuilder, base: Any, exponent: Any) -> Value:
    return op.Pow(op.cast(base), op.cast(exponent))


@translates("square")
def square(op: GraphBuilder, x: Value) -> Value:
    return op.Mul(op.cast(x), op.cast(x))


@translates("rsqrt")
def rsqrt(op: GraphBuilder, x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(op.cast(x)))


@translates("log1p")
def log1p(op: GraphBuilder, x: Value) -> Value:
    """The second term gives back what rounding 1 + x took away."""
    x = op.cast(x)
    rounded = op.Add(x, 1)
    lost = op.Div(op.Sub(x, op.Sub(rounded, 1)), rounded)
    return op.Add(op.Log(rounded), op.Where(op.Less(op.Abs(x), 0.5), lost, 0))


@translates("expm1")
def expm1(op: GraphBuilder, x: Value) -> Value:
    x = op.cast(x)
    series = op.Mul(x, op.Add(op.Mul(x, op.Add(op.Mul(x, op.Add(op.Div(x, 24), 1 / 6)), 0.5)), 1))
    return op.Where(op.Less(op.Abs(x), 0.05 if op.dtype != DOUBLE else 1e-3), series, op.Sub(op.Exp(x), 1))


@translates("maximum")
def maximum(op: GraphBuilder, a: Any, b: Any) -> Value:
    return op.call("Or" if op.dtype == BOOL else "Max", op.cast(a), op.cast(b))


@translates("minimum")
def minimum(op: GraphBuilder, a: Any, b: Any) -> Value:
    return op.call("And" if op.dtype == BOOL else "Min", op.cast(a), op.cast(b))


@translates("clamp", "clip", "hardtanh")
def clamp(op: GraphBuilder, x: Value, low: Any = None, high: Any = None) -> Value:
    x = op.cast(x)
    if all(isinstance(bound, int | float | None) for bound in (low, high)) and op.dtype.is_floating_point():
        return op.Clip(x, low, high)
    x = x if low is None else maximum(op, x, low)
    return x if high is None else minimum(op, x, high)


translates("clamp_min")(lambda op, x, low: clamp(op, x, low))
translates("clamp_max")(lambda op, x, high: clamp(op, x, None, high))
translates("relu6")(lambda op, x: clamp(op, x, 0, 6))


def _comparison(op_type: str, negated: bool = False) -> Callable[..., Value]:
    def compare(op: GraphBuilder, a: Any, b: Any) -> Value:
        a, b = promoted(op, a, b)
        if a.dtype == BOOL and op_type != "Equal":
            a, b = op.cast(a, INT32), op.cast(b, INT32)
        return op.Not(op.call(op_type, a, b)) if negated else op.call(op_type, a, b)

    return compare


translates("eq")(_comparison("Equal"))
translates("ne", "not_equal")(_comparison("Equal", negated=True))
translates("lt", "less")(_comparison("Less"))
translates("le", "less_equal")(_comparison("LessOrEqual"))
translates("gt", "greater")(_comparison("Greater"))
translates("ge", "greater_equal")(_comparison("GreaterOrEqual"))


def _logical(op_type: str) -> Callable[..., Value]:
    return lambda op, *operands: op.call(op_type, *(op.cast(x, BOOL) for x in operands))


def _bitwise(op_type: str) -> Callable[..., Value]:
    return lambda op, *operands: op.call(op_type if op.dtype == BOOL else f"Bitwise{op_type}", *map(op.cast, operands))


for _op_type in ("And", "Or", "Xor", "Not"):
    translates(f"logical_{_op_type.lower()}")(_logical(_op_type))
    translates(f"bitwise_{_op_type.lower()}", f"__{_op_type.lower()}__")(_bitwise(_op_type))


@translates("where")
def where(op: GraphBuilder, test: Value, *values: Any) -> Value | list[Value]:
    if values:
        return select(op, test, *values)
    places = op.NonZero(test)
    return [op.Gather(places, axis) for axis in range(test.rank)]


@translates("masked_fill")
def masked_fill(op: GraphBuilder, x: Value, mask: Value, value: Any) -> Value:
    return select(op, mask, value, x)


@translates("isnan")
def isnan(op: GraphBuilder, x: Value) -> Value:
    return op.IsNaN(x) if x.dtype.is_floating_point() else op.full(x.dims, False)


@translates("relu")
def relu(op: GraphBuilder, x: Value) -> Value:
    return op.Relu(x) if x.dtype.is_floating_point() else maximum(op, x, 0)


@translates("leaky_relu")
def leaky_relu(op: GraphBuilder, x: Value, slope: float) -> Value:
    return op.LeakyRelu(x, alpha=float(op.specialize(slope)))


@translates("prelu")
def prelu(op: GraphBuilder, x: Value, slope: Value) -> Value:
    return op.PRelu(x, op.reshape(slope, [-1, *[1] * (x.rank - 2)] if x.rank else []))


@translates("elu")
def elu(op: GraphBuilder, x: Value, alpha: float, scale: float, input_scale: float) -> Value | None:
    return op.Mul(op.Elu(x, alpha=float(alpha)), scale) if input_scale == 1 else None


@translates("silu")
def silu(op: GraphBuilder, x: Value) -> Value:
    return op.Mul(x, op.Sigmoid(x))


@translates("hardsigmoid")
def hardsigmoid(op: GraphBuilder, x: Value) -> Value:
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@translates("gelu")
def gelu(op: GraphBuilder, x: Value, *, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@translates("softplus")
def softplus(op: GraphBuilder, x: Value, beta: float, threshold: float) -> Value:
    scaled = op.Mul(x, beta)
    smooth = op.Div(op.Softplus(scaled), beta)
    return smooth if threshold >= 20 else op.Where(op.Greater(scaled, threshold), x, smooth)


@translates("log_sigmoid")
def log_sigmoid(op: GraphBuilder, x: Value) -> Value:
    return op.Neg(op.Softplus(op.Neg(x)))


@translates("atan2", "arctan2")
def atan2(op: GraphBuilder, y: Value, x: Value) -> Value:
    y, x = op.cast(y), op.cast(x)
    origin = op.And(op.Equal(x, 0), op.Equal(y, 0))
    half_turn = op.Where(op.Less(y, 0), op.cast(-math.pi), op.cast(math.pi))
    return op.Where(origin, 0, op.Add(op.Atan(op.Div(y, x)), op.Where(op.Less(x, 0), half_turn, 0)))


@translates(
    "to", "_to_copy", "type_as", "clone", "contiguous", "positive", "resolve_conj", "resolve_neg", "lift_fresh_copy"
)
def convert(op: GraphBuilder, x: Value, *_: Any, **__: Any) -> Value:
    # ONNX leaves a float that is out of an integer type's range undefined; PyTorch wraps it around.
    narrows = x.dtype in (FLOAT, DOUBLE) and op.dtype.is_integer() and op.dtype.bitwidth < 32
    return op.cast(op.cast(x, INT64) if narrows else x)


@translates("copy")
def copy(op: GraphBuilder, x: Value, source: Any, *_: Any) -> Value:
    return op.expand(op.cast(source), x.dims)


@translates("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(op: GraphBuilder, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise RandomOperator
    return x


@decomposition("rrelu")
def rrelu(x: Tensor, lower: float, upper: float, training: bool, generator: Any) -> Tensor:
    if training:
        return torch.where(x >= 0, x, x * torch.empty_like(x).uniform_(lower, upper, generator=generator))
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


decomposition("fmax")(lambda a, b: torch.where((a > b) | b.isnan(), a, b))
decomposition("fmin")(lambda a, b: torch.where((a < b) | b.isnan(), a, b))


@decomposition("logit", "special_logit")
def logit(x: Tensor, eps: float | None) -> Tensor:
    x = x if eps is None else torch.where(x < eps, eps, x.clamp_max(1 - eps))
    return (x / (1 - x)).log()


@decomposition("glu")
def glu(x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@decomposition("is_nonzero")
def is_nonzero(x: Tensor) -> bool:
    return bool(x.item())


@decomposition("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@decomposition("allclose")
def allclose(a: Tensor, b: Tensor, *options: Any) -> bool:
    return bool(torch.isclose(a, b, *options).all())


decomposition("is_same_size")(lambda a, b: a.shape == b.shape)
decomposition("_has_compatible_shallow_copy_type")(lambda a, b: True)
