"""Rules for arithmetic, comparisons and activations.

ncnn broadcasts between blobs of different ranks by guessing from their sizes, so both operands get one rank.
Integers are held as floats, and bools as 0 and 1:

    a > b      Threshold(a - b)
    a and b    a * b
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.lower.builder import NoEquivalent
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn import batch, known_values, movement, tensors
from torchferry.targets.ncnn.layer_types import BINARY_OPERATIONS, UNARY_OPERATIONS
from torchferry.targets.ncnn.movement import as_tensor
from torchferry.targets.ncnn.network import MAX_RANK, Blob, Network, Shape, rules
from torchferry.targets.ncnn.tensors import Operand, Tensor, apply_layer

_SWAPPED = {"Sub": "RSub", "Div": "RDiv"}
#: Operators that are a layer with no parameters. Exp and Log as a UnaryOp are wrong at 0 and at infinity.
_PLAIN_LAYERS = {"Erf": "Erf", "Exp": "Exp", "Log": "Log", "Relu": "ReLU", "Sigmoid": "Sigmoid", "Tanh": "TanH"}


# Two operands


def binary(net: Network, operation: str, a: Operand | float, b: Operand | float) -> Any:
    """Broadcasts as ONNX does. The result is an array if both operands are constants, and otherwise a Tensor."""
    first, second = (np.array(x, np.float32) if isinstance(x, int | float) else x for x in (a, b))
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return known_values.evaluate(operation, [first.astype(np.float32), second.astype(np.float32)], {})
    if isinstance(first, np.ndarray):
        return _broadcasting(net, _SWAPPED.get(operation, operation), second, first)
    return _broadcasting(net, operation, first, second)


def _broadcasting(net: Network, operation: str, a: Operand, b: Operand) -> Tensor:
    b = _without_repeats(net, b, a)
    a = _without_repeats(net, a, b)
    first, second = aligned(net, [a, b])
    position = batch.common_position([first, second])
    shape = tensors.broadcast_shapes(first.shape, second.shape)
    code = BINARY_OPERATIONS[operation]
    content = second.blob.content
    if content is not None and content.size == 1 and np.isfinite(content).all():
        result = apply_layer(net, first, "BinaryOp", operation=code, with_scalar=1, scalar=float(content.item()))
        return Tensor(result.blob, shape, position)

    leader = first if first.shape == shape else second
    groups = tensors.group_axes(shape, broadcast_labels(first.shape, second.shape), leader.blob.shape)
    if len(groups) > MAX_RANK:
        first = movement.broadcast_to(net, first, shape)
        second = movement.broadcast_to(net, second, shape)
        groups = [list(range(len(shape)))]
    blobs = [_as_operand(net, first, second, groups), _as_operand(net, second, first, groups)]
    return Tensor(net.add("BinaryOp", blobs, tensors.grouped_shape(shape, groups), operation=code), shape, position)


def _as_operand(net: Network, x: Tensor, other: Tensor, groups: tensors.Groups) -> Blob:
    """A vector with an image's number of channels needs no Reshape, as ncnn's first guess is that it is for those."""
    shape = tensors.grouped_shape(x.shape, groups)
    image_shape = tensors.grouped_shape(other.shape, groups)
    is_per_channel = shape == (image_shape[0], 1, 1) and shape != image_shape
    if is_per_channel and shape[0] != 1 and x.blob.shape == shape[:1] and x.blob.content is None:
        return x.blob
    return tensors.view(net, x.blob, shape)


def aligned(net: Network, operands: Sequence[Operand]) -> list[Tensor]:
    """Returns operands that broadcast with one rank, each for one element of the batch."""
    ranked = with_one_rank(operands)
    position = batch.common_position(ranked)
    return [batch.for_one_element(net, x, position) for x in ranked]


def with_one_rank(operands: Sequence[Operand]) -> list[Operand]:
    rank = max(x.ndim for x in operands)
    return [x.with_rank(rank) if isinstance(x, Tensor) else x[(None,) * (rank - x.ndim) + (...,)] for x in operands]


def broadcast_labels(first: Shape, second: Shape) -> list[Hashable]:
    """Neighboring axes can be merged if the same operand is repeated along both, or neither is."""
    labels: list[Hashable] = []
    for axis, (one, other) in enumerate(zip(first, second)):
        if one == other:
            labels.append(None if one == 1 else "neither")
        elif 1 in (one, other):
            labels.append("first" if one == 1 else "second")
        else:
            labels.append(axis)  # Only the run shows whether a dynamic size is 1.
    return labels


def _without_repeats(net: Network, x: Operand, other: Operand) -> Operand:
    """Undoes an Expand, if broadcasting with the other operand gives the same shape."""
    if isinstance(x, Tensor):
        smaller: Operand = x.unexpanded or x
    else:
        smaller = x[(*(slice(None if stride else 1) for stride in x.strides), ...)]
    shapes = [tensors.broadcast_shapes(batch.full_shape(net, y), batch.full_shape(net, other)) for y in (x, smaller)]
    return smaller if shapes[0] == shapes[1] else x


@rules("Add", "Sub", "Mul", "Max", "Min")
def arithmetic(net: Network, *operands: Operand) -> Operand:
    return functools.reduce(functools.partial(binary, net, net.op_type), operands)


def _has_integers(net: Network) -> bool:
    dtype = net.node.outputs[0].dtype
    return dtype is not None and dtype.is_integer()


@rules("Div")
def divide(net: Network, a: Operand, b: Operand) -> Operand:
    if not _has_integers(net):
        return binary(net, "Div", a, b)
    nearest, excess = _nearest_quotient(net, a, b)
    is_too_far_from_zero = is_positive(net, binary(net, "Mul", excess, a))
    return binary(net, "Sub", nearest, binary(net, "Mul", is_too_far_from_zero, sign(net, nearest)))


def _nearest_quotient(net: Network, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Divides integers, and returns `quotient * b - a` too.

    The division may be off in its last bit, so only that exact excess shows which way the quotient was rounded.
    """
    quotient = unary(net, "Round", binary(net, "Div", a, b))
    return quotient, binary(net, "Sub", binary(net, "Mul", quotient, b), a)


@rules("Mod")
def remainder(net: Network, a: Operand, b: Operand, *, fmod: int = 0) -> Operand:
    if not _has_integers(net):
        raise NoEquivalent("its remainder of floats is not exact")
    if fmod:
        return binary(net, "Sub", a, binary(net, "Mul", divide(net, a, b), b))
    _, excess = _nearest_quotient(net, a, b)
    was_rounded_up = is_positive(net, binary(net, "Mul", excess, b))
    return binary(net, "Sub", binary(net, "Mul", was_rounded_up, b), excess)


@rules("Pow")
def power(net: Network, base: Operand, exponent: Operand) -> Operand:
    """BinaryOp computes a power through the logarithm, which fails for a base of 0 or less."""
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and np.isfinite(exponent).all():
        x = as_tensor(net, base).with_rank(max(base.ndim, exponent.ndim))
        if exponent.item() == 2:
            return unary(net, "Square", x)
        if exponent.item() == 3:
            return binary(net, "Mul", unary(net, "Square", x), x)
        return apply_layer(net, x, "Power", power=float(exponent.item()))
    if isinstance(base, np.ndarray) and (base > 0).all():
        return apply_layer(net, binary(net, "Mul", exponent, np.asarray(np.log(base))), "Exp")
    raise NoEquivalent("it needs one constant exponent, or a positive constant base")


# Comparisons and logic


def is_positive(net: Network, x: Tensor) -> Tensor:
    return apply_layer(net, x, "Threshold", threshold=0.0)


@rules("Greater")
def greater(net: Network, a: Operand, b: Operand) -> Tensor:
    return is_positive(net, binary(net, "Sub", a, b))


@rules("Less")
def less(net: Network, a: Operand, b: Operand) -> Tensor:
    return greater(net, b, a)


@rules("GreaterOrEqual")
def greater_or_equal(net: Network, a: Operand, b: Operand) -> Tensor:
    return _unless_nan(net, negation(net, less(net, a, b)), a, b)


@rules("LessOrEqual")
def less_or_equal(net: Network, a: Operand, b: Operand) -> Tensor:
    return greater_or_equal(net, b, a)


@rules("Equal")
def equal(net: Network, a: Operand, b: Operand) -> Tensor:
    if a is b:
        return _is_number(net, a)
    return _unless_nan(net, negation(net, differs(net, a, b)), a, b)


def _is_number(net: Network, x: Operand) -> Any:
    """Only NaN is neither above -1 nor below 1."""
    if isinstance(x, np.ndarray):
        return np.asarray(~np.isnan(x))
    return binary(net, "Max", greater(net, x, np.array(-1.0)), less(net, x, np.array(1.0)))


def _unless_nan(net: Network, result: Tensor, *operands: Operand) -> Tensor:
    """A comparison with NaN is false, so one that is the negation of another must be corrected."""
    source = net.node.inputs[0]
    if source is not None and source.dtype is not None and not source.dtype.is_floating_point():
        return result
    for x in operands:
        if isinstance(x, Tensor) or np.isnan(x).any():
            result = binary(net, "Mul", result, _is_number(net, x))
    return result


@rules("Xor")
def differs(net: Network, a: Operand, b: Operand) -> Tensor:
    return is_positive(net, unary(net, "Abs", binary(net, "Sub", a, b)))


@rules("Not")
def negation(net: Network, x: Tensor) -> Tensor:
    return binary(net, "Sub", 1, x)


@rules("And")
def conjunction(net: Network, a: Operand, b: Operand) -> Tensor:
    return binary(net, "Mul", a, b)


@rules("Or")
def disjunction(net: Network, a: Operand, b: Operand) -> Tensor:
    return binary(net, "Max", a, b)


@rules("Cast")
def cast(net: Network, x: Operand, *, to: int, **_: Any) -> Tensor:
    source = net.node.inputs[0]
    assert source is not None and source.dtype is not None
    x = as_tensor(net, x)
    if source.dtype in (to, ir.DataType.BOOL) or to in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return x
    if to == ir.DataType.BOOL:
        is_zero = negation(net, is_positive(net, unary(net, "Abs", x)))
        return negation(net, _unless_nan(net, is_zero, x))
    if to not in (ir.DataType.INT32, ir.DataType.INT64):
        raise NoEquivalent(f"it has no {ir.DataType(to).name.lower()}")
    return x if source.dtype.is_integer() else unary(net, "Trunc", x)


# One operand


def unary(net: Network, operation: str, x: Operand) -> Tensor:
    return apply_layer(net, as_tensor(net, x), "UnaryOp", operation=UNARY_OPERATIONS[operation])


@rules("Abs", "Acos", "Asin", "Atan", "Ceil", "Cos", "Floor", "Neg", "Round", "Sin", "Sqrt", "Tan")
def function(net: Network, x: Operand) -> Tensor:
    return unary(net, net.op_type, x)


@rules(*_PLAIN_LAYERS)
def plain_layer(net: Network, x: Operand) -> Tensor:
    return apply_layer(net, as_tensor(net, x), _PLAIN_LAYERS[net.op_type])


@rules("Reciprocal")
def reciprocal(net: Network, x: Operand) -> Operand:
    return binary(net, "Div", 1, x)


@rules("Sign")
def sign(net: Network, x: Operand) -> Operand:
    if isinstance(x, np.ndarray):
        return np.asarray(np.sign(x))
    return binary(net, "Sub", is_positive(net, x), is_positive(net, unary(net, "Neg", x)))


@rules("Clip")
def clip(net: Network, x: Operand, low: Operand | None = None, high: Operand | None = None) -> Operand:
    if isinstance(low, np.ndarray) and isinstance(high, np.ndarray) and -np.inf < low.item() <= high.item() < np.inf:
        return apply_layer(net, as_tensor(net, x), "Clip", min=float(low.item()), max=float(high.item()))
    if low is not None:
        x = binary(net, "Max", x, low)
    if high is not None:
        x = binary(net, "Min", x, high)
    return x


@rules("LeakyRelu")
def leaky_relu(net: Network, x: Operand, *, alpha: float = 0.01) -> Tensor:
    return apply_layer(net, as_tensor(net, x), "ReLU", slope=alpha)


@rules("PRelu")
def prelu(net: Network, x: Operand, slope: Operand) -> Operand:
    """The layer has one slope for each index of a blob's first axis."""
    data, slopes = aligned(net, [x, slope])
    content = slopes.blob.content
    groups = tensors.group_axes(data.shape, broadcast_labels(data.shape, slopes.shape), data.blob.shape)
    if content is None or len(groups) > 3 or set(tensors.grouped_shape(slopes.shape, groups)[1:]) - {1}:
        below_zero = binary(net, "Mul", binary(net, "Min", x, 0), slope)
        return binary(net, "Add", binary(net, "Max", x, 0), below_zero)
    blob = tensors.grouped(net, data, groups)
    return data.holding(net.add("PReLU", [blob], blob.shape, [content], num_slope=content.size))


@rules("Elu")
def elu(net: Network, x: Operand, *, alpha: float = 1.0) -> Tensor:
    return apply_layer(net, as_tensor(net, x), "ELU", alpha=alpha)


@rules("Selu")
def selu(net: Network, x: Operand, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return binary(net, "Mul", elu(net, x, alpha=alpha), gamma)


@rules("Celu")
def celu(net: Network, x: Operand, *, alpha: float = 1.0) -> Tensor:
    return binary(net, "Mul", elu(net, binary(net, "Div", x, alpha)), alpha)


@rules("Gelu")
def gelu(net: Network, x: Operand, *, approximate: str = "none") -> Tensor:
    return apply_layer(net, as_tensor(net, x), "GELU", fast_gelu=int(approximate == "tanh"))


@rules("Mish")
def mish(net: Network, x: Operand) -> Tensor:
    return apply_layer(net, as_tensor(net, x), "Mish")


@rules("HardSigmoid")
def hard_sigmoid(net: Network, x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if alpha <= 0:
        raise NoEquivalent("its alpha must be positive")
    return apply_layer(net, as_tensor(net, x), "HardSigmoid", alpha=alpha, beta=beta)


@rules("HardSwish")
def hard_swish(net: Network, x: Operand) -> Tensor:
    return apply_layer(net, as_tensor(net, x), "HardSwish", alpha=1 / 6, beta=0.5)


@rules("Softplus")
def softplus(net: Network, x: Operand) -> Tensor:
    """The layer of this name overflows above 88."""
    tail = apply_layer(net, unary(net, "Neg", unary(net, "Abs", x)), "Exp")
    return binary(net, "Add", binary(net, "Max", x, 0), unary(net, "Log1p", tail))


# Ranges


def arange(net: Network, count: Sym) -> Operand:
    """Returns 0, 1, ..., count - 1. For a dynamic count, that is a running sum of ones."""
    if not isinstance(count, Expr):
        return np.arange(count, dtype=np.float32)
    ones = ones_vector(net, count)
    blob = tensors.view(net, ones.blob, ones.shape)
    return binary(net, "Sub", ones.holding(net.add("CumulativeSum", [blob], blob.shape, axis=0)), 1)


def ones_vector(net: Network, count: Sym) -> Tensor:
    batch.require_independent(net, [count])
    return movement.broadcast_to(net, tensors.from_constant(net, np.ones(1)), (count,))
