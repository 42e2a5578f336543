"""Rules for the operators that read or change a shape, and for those that make a tensor from sizes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant, constant_value, elements, is_size, shape_of
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.slicing import END_INT32

_UNKNOWN_LENGTH = "the length of its shape is not known"


def zeros_of_type(x: Value, shape: Sequence[int]) -> Value:
    """Returns a constant of zeros with the element type of x."""
    dtype = x.dtype.numpy() if x.dtype else None
    return constant(np.zeros(shape, dtype))


# Reading shapes


@lowers("Shape", before=15)
def shape_(op: LoweringBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    """The attributes `start` and `end` came with opset 15."""
    whole = op.native("Shape", x)
    if start == 0 and end is None:
        return whole
    return op.Slice(whole, [start], [END_INT32 if end is None else end], [0])


@decomposes("Size")
def size_(op: LoweringBuilder, x: Value) -> Value:
    return op.Squeeze(op.product(op.sizes(x)), [0])


# Reshaping


@lowers("Squeeze", "Unsqueeze", before=13)
def squeeze_or_unsqueeze(op: LoweringBuilder, x: Value, axes: Value | None = None) -> Value:
    """Before opset 13, the axes are an attribute."""
    if axes is None:
        return op.native(op.op_type, x)
    return op.native(op.op_type, x, axes=sorted(np.ravel(op.require_constant(axes, "axes")).tolist()))


@decomposes("Flatten")
def flatten(op: LoweringBuilder, x: Value, *, axis: int = 1) -> Value:
    sizes = op.sizes(x)
    return op.Reshape(x, op.shape(op.product(sizes[:axis]), op.product(sizes[axis:])), allowzero=1)


@lowers("Reshape", before=14)
def reshape_without_allowzero(op: LoweringBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    """Before opset 14, a zero in the shape always copies the input's size, and cannot ask for an empty axis.

    An empty tensor still takes a -1 as zero. So the first zero becomes -1, any further zeros become 1, and an Expand
    empties those axes afterwards: [0, 3, 0] is reached by way of [-1, 3, 1].
    """
    is_constant = constant_value(shape) is not None
    if not allowzero or (is_constant and 0 not in op.require_constant(shape, "shape")):
        return op.native("Reshape", x, shape)
    sizes = elements(op, shape)
    if not sizes:
        op.refuse(_UNKNOWN_LENGTH)
    if is_constant:  # The result is known to be empty, so x is not needed.
        return op.Expand(zeros_of_type(x, shape=[1] * len(sizes)), shape)

    is_zero = op.Equal(shape, 0)
    zeros_so_far = op.CumSum(op.cast(is_zero, DataType.INT64), 0)
    is_first_zero = op.And(is_zero, op.Equal(zeros_so_far, 1))
    reshaped = op.native("Reshape", x, op.Where(is_first_zero, -1, op.Where(is_zero, 1, shape)))
    dynamic_sizes = [size for size in sizes if isinstance(size, Value)]
    if len(dynamic_sizes) == 1 or -1 in sizes:
        return reshaped
    return op.Expand(reshaped, shape)


@decomposes("Reshape")
def reshape_without_copied_sizes(op: LoweringBuilder, x: Value, shape: Value, **_: int) -> Value:
    """For engines in which a zero always means an empty axis: spells out the size that each zero would copy."""
    input_sizes = op.sizes(x)
    sizes = elements(op, shape)
    if sizes is None:
        op.refuse(_UNKNOWN_LENGTH)
    for axis, (input_size, size) in enumerate(zip(input_sizes, sizes)):
        if isinstance(size, Value) and not is_size(size):
            sizes[axis] = op.Where(op.Equal(size, 0), input_size, size)
        elif size == 0:
            sizes[axis] = input_size
    return op.native("Reshape", x, op.shape(*sizes), allowzero=1)


# Repeating


@decomposes("Expand")
def expand_to_full_shape(op: LoweringBuilder, x: Value, shape: Value) -> Value:
    """For engines that want the full shape of the result. ONNX broadcasts, so a 1 stands for the input's size."""
    requested = elements(op, shape)
    if requested is None:
        op.refuse(_UNKNOWN_LENGTH)
    input_sizes = op.sizes(x)
    input_dims = list(x.shape or [])
    rank = len(input_dims)
    result_names = _result_size_names(op, x)
    sizes = [1] * (rank - len(requested)) + requested

    for axis in range(-rank, 0):  # Broadcasting aligns the axes at the end.
        dim = input_dims[axis]
        if dim == 1:
            continue
        if isinstance(dim, int) or sizes[axis] == 1 or dim == result_names[axis]:
            sizes[axis] = input_sizes[axis]
        elif isinstance(sizes[axis], Value):
            sizes[axis] = op.Where(op.Equal(sizes[axis], 1), input_sizes[axis], sizes[axis])

    keeps_sizes = all(
        size is input_size or size == dim for size, input_size, dim in zip(sizes, input_sizes, input_dims)
    )
    if len(sizes) == rank and keeps_sizes:
        return x
    return op.native("Expand", x, op.shape(*sizes))


def _result_size_names(op: LoweringBuilder, x: Value) -> list[Any]:
    """Returns the name of each symbolic size in the result of expanding x, and 0, which matches no name, elsewhere.

    Names are known only if this Expand is the anchor itself. They show which dynamic axes keep their size.
    """
    dims = None
    if op.anchor.op_type == "Expand" and x in op.anchor.inputs:
        dims = shape_of(op.anchor.outputs[0])
    if not dims:
        return [0] * op.rank(x)
    return [dim if isinstance(dim, str) else 0 for dim in dims]


@decomposes("Tile")
def tile_as_expands(op: LoweringBuilder, x: Value, repeats: Value) -> Value:
    """Repeats one axis at a time: expands a new axis in front of it, and merges the two."""
    counts = elements(op, repeats)
    if not counts:
        op.refuse("the length of its repeats is not known")
    for axis, count in enumerate(counts):
        if count == 1:
            continue
        sizes = op.sizes(x)
        copies = op.Expand(op.Unsqueeze(x, [axis]), op.shape(*sizes[:axis], count, *sizes[axis:]))
        sizes[axis] = op.Mul(sizes[axis], count)
        x = op.Reshape(copies, op.shape(*sizes), allowzero=1)
    return x


# Making tensors


@decomposes("ConstantOfShape")
def constant_of_shape(op: LoweringBuilder, shape: Value, *, value: np.ndarray | None = None) -> Value:
    scalar = np.zeros((), np.float32) if value is None else value.reshape(())
    return op.Expand(scalar, shape)


@lowers("Range", before=11)
def range_as_non_zero(op: LoweringBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """Range came with opset 11. Before that, 0, 1, 2, ... are the indices of the non-zeros in a vector of ones."""
    length = op.Max(_range_length(op, start, limit, delta), 0)
    ones = op.ConstantOfShape(op.Reshape(length, [1]), value=np.ones(1, np.float32))
    result = op.cast(op.Reshape(op.NonZero(ones), [-1]), start.dtype)
    if not _is_constant(delta, 1):
        result = op.Mul(result, delta)
    if not _is_constant(start, 0):
        result = op.Add(result, start)
    return result


@decomposes("Range")
def range_by_unit_steps(op: LoweringBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """For engines whose Range is good only for counting 0, 1, 2, ... in integers."""
    length = op.Max(_range_length(op, start, limit, delta), 0)
    indices = op.cast(op.Range(0, length, 1), start.dtype)
    return op.Add(op.Mul(indices, delta), start)


def _range_length(op: LoweringBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """Returns ceil((limit - start) / delta) as int64. For an empty range, it may be negative."""
    span = limit if _is_constant(start, 0) else op.Sub(limit, start)
    if is_float(start):
        length = op.Ceil(op.Div(span, delta))
    elif _is_constant(delta, 1):
        length = span
    else:
        length = op.Div(op.Sub(op.Add(span, delta), op.Sign(delta)), delta)
    return op.cast(length, DataType.INT64)


def _is_constant(scalar: Value, number: int) -> bool:
    known = constant_value(scalar)
    return known is not None and bool(known == number)
