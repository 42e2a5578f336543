"""The tests and the rewrites for the restrictions that are OpenCV's alone. `supported_ops.py` pairs them up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.resize import optional_input
from torchferry.lower.target import PendingNode

#: A running sum of up to this many float32s is about as exact as PyTorch's.
_LONGEST_EXACT_SUM = 512

# Activations


def softplus(op: LoweringBuilder, x: Value) -> Value:
    """OpenCV computes log(1 + exp(x)) as it stands. This form never takes the exponential of a positive number."""
    return op.Add(op.Relu(x), op.native("Softplus", op.Neg(op.Abs(x))))


def mish(op: LoweringBuilder, x: Value) -> Value:
    """OpenCV makes one layer of these three. An infinite Softplus does no harm under the Tanh."""
    return op.Mul(x, op.Tanh(op.native("Softplus", x)))


# Pooling and resizing


def averages_large_image(node: PendingNode) -> bool:
    if node.rank != 4 or node.x.shape is None:
        return False
    if node.op_type == "ReduceMean":
        axes = constant_value(node.input(1))
        if axes is None or set(axes % 4) != {2, 3}:
            return False
    height, width = node.x.shape[2:]
    return isinstance(height, int) and isinstance(width, int) and width > 1 and height * width > _LONGEST_EXACT_SUM


def mean_of_row_means(op: LoweringBuilder, x: Value, *inputs: Value, **attrs: Any) -> Value:
    """OpenCV adds one element after the other, and on a flat image each addition rounds the same way."""
    assert x.shape is not None
    row_means = op.AveragePool(x, kernel_shape=[1, x.shape[3]])
    return op.call(op.op_type, row_means, *inputs, **attrs)


def is_unsupported_resize(node: PendingNode) -> bool:
    """OpenCV resizes only height and width, and derives the scale from the old and the new size."""
    attrs = node.attrs
    if node.rank != 4 or attrs.get("antialias") or attrs.keys() & {"axes", "keep_aspect_ratio_policy"}:
        return True
    mode = attrs.get("mode", "nearest")
    transform = attrs.get("coordinate_transformation_mode", "half_pixel")
    is_nearest = mode == "nearest" and transform == "asymmetric" and attrs.get("nearest_mode") == "floor"
    is_linear = mode == "linear" and transform in ("half_pixel", "align_corners")
    if optional_input(node.input(3)) is not None:
        return not is_linear or not _keeps_batch_and_channels(node)
    scales = constant_value(optional_input(node.input(2)))
    if scales is None or (scales[:2] != 1).any() or (scales % 1).any():
        return True
    # Nearest picks its pixel by a product with the reciprocal, which is exact for a power of two.
    return not is_linear and not (is_nearest and (np.log2(scales) % 1 == 0).all())


def with_explicit_transform(op: LoweringBuilder, *inputs: Value | None, **attrs: Any) -> Value:
    return op.Resize(*inputs, coordinate_transformation_mode="half_pixel", **attrs)


def _keeps_batch_and_channels(node: PendingNode) -> bool:
    """Sizes that are computed are taken to keep them, as PyTorch's do. Verification shows if they do not."""
    sizes = constant_value(node.input(3))
    return sizes is None or (node.x.shape is not None and list(node.x.shape[:2]) == list(sizes[:2]))


# Booleans and integers, which OpenCV 4 holds as floats


def logic_as_arithmetic(op: LoweringBuilder, a: Value, b: Value) -> Value:
    count = op.Add(op.cast(a, DataType.FLOAT), op.cast(b, DataType.FLOAT))
    if op.op_type == "Or":
        return op.Greater(count, 0.0)
    return op.Equal(count, 2.0 if op.op_type == "And" else 1.0)


def is_nan(op: LoweringBuilder, x: Value) -> Value:
    return op.Not(op.Equal(x, x))


def is_integer(node: PendingNode) -> bool:
    return node.x.dtype is not None and node.x.dtype.is_integer()


def changes_values(cast: PendingNode) -> bool:
    to = DataType(cast.attrs["to"])
    if to == DataType.BOOL:
        return cast.x.dtype != DataType.BOOL
    return to.is_integer() and is_float(cast.x)


def explicit_cast(op: LoweringBuilder, x: Value, *, to: int, **_: Any) -> Value:
    if to == DataType.BOOL:
        return op.Not(op.Equal(x, 0))
    return op.native("Cast", _truncated(op, op.cast(x, DataType.FLOAT)), to=to)


def _truncated(op: LoweringBuilder, x: Value) -> Value:
    return op.Mul(op.Sign(x), op.Floor(op.Abs(x)))


def integer_division(op: LoweringBuilder, a: Value, b: Value) -> Value:
    """Takes the fraction off the quotient. In OpenCV 5 there is none, and a large quotient stays exact."""
    quotient = op.native("Div", *_with_equal_ranks(op, [a, b]))
    as_float = op.cast(quotient, DataType.FLOAT)
    fraction = op.Sub(as_float, _truncated(op, as_float))
    return op.Sub(quotient, op.native("Cast", fraction, to=a.dtype))


# Ranks


def adds_several_axes(node: PendingNode) -> bool:
    axes = constant_value(node.input(1))
    return axes is not None and axes.size > 1


def unsqueeze_by_axes(op: LoweringBuilder, x: Value, axes: Value) -> Value:
    listed = op.require_constant(axes, "axes")
    rank = op.rank(x) + len(listed)
    for axis in sorted(axis % rank for axis in listed):
        x = op.Unsqueeze(x, [axis])
    return x


def has_lower_rank_operand(node: PendingNode) -> bool:
    return node.op_type != "PRelu" and any(_lacks_axes(x, node.rank) for x in node.inputs)


def _lacks_axes(x: Value | None, rank: int) -> bool:
    """OpenCV 4 remembers the true rank of a constant."""
    return x is not None and x.const_value is None and x.shape is not None and len(x.shape) < rank


def broadcast_explicitly(op: LoweringBuilder, *inputs: Value, **attrs: Any) -> Value:
    return op.call(op.op_type, *_with_equal_ranks(op, inputs), **attrs)


def _with_equal_ranks(op: LoweringBuilder, inputs: Sequence[Value]) -> list[Value]:
    rank = max(op.rank(x) for x in inputs)
    widened = []
    for x in inputs:
        if _lacks_axes(x, rank):
            x = op.Unsqueeze(x, list(range(rank - op.rank(x))))
        widened.append(x)
    return widened


def has_fixed_sizes(expand: PendingNode) -> bool:
    is_static = expand.x.shape is not None and expand.x.shape.is_static()
    return is_static and expand.has_non_constant(0) and not expand.has_non_constant(1)


def expand_as_tile(op: LoweringBuilder, x: Value, shape: Value) -> Value:
    assert x.shape is not None
    result_shape = np.broadcast_shapes(x.shape.numpy(), op.require_constant(shape, "shape"))
    padded_shape = [1] * (len(result_shape) - len(x.shape)) + list(x.shape.numpy())
    if len(padded_shape) > len(x.shape):
        x = op.Reshape(x, padded_shape)
    repeats = [new if old == 1 else 1 for old, new in zip(padded_shape, result_shape)]
    if set(repeats) <= {1}:
        return x
    return op.Tile(x, repeats)
