"""Rules for gathers, scatters and other operators that work with indices.

Old opsets and engines have few indexing operators, so the others are reduced to two: Gather along one axis, and a
scatter of whole rows into a matrix. The indexed axes are flattened into one, and each tuple of coordinates becomes one
index into that. For x of shape [2, 3, 4] and the coordinates (1, 2):

    GatherND(x, [[1, 2]])    becomes    Gather(Reshape(x, [6, 4]), [1 * 3 + 2])

ONNX lets an index count from the end of its axis. Each coordinate is made non-negative before it is combined with
others, so the flat index is never negative, which opsets before 11 and most engines require.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.target import EngineTarget

#: For each `reduction` of a scatter: the operator that combines two values, and the one that reduces an axis.
_SCATTER_REDUCTIONS = {
    "add": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "max": ("Max", "ReduceMax"),
    "min": ("Min", "ReduceMin"),
}

#: Runtimes may reduce integers as float64, which is exact up to here.
_LARGEST_EXACT_INTEGER = 2**53

#: The key in a value's `meta` under which `is_never_negative` caches its answer.
_NEVER_NEGATIVE = "never_negative"


# Computing with indices


def is_never_negative(value: Value) -> bool:
    """Whether the nodes that compute a value prove that none of its elements is negative."""
    known = constant_value(value)
    if known is not None:
        return bool((known >= 0).all())
    node = value.producer()
    if node is None:
        return False
    if _NEVER_NEGATIVE not in value.meta:
        is_top_k_indices = node.op_type == "TopK" and value.index() == 1
        value.meta[_NEVER_NEGATIVE] = is_top_k_indices or _gives_no_negatives(node)
    return bool(value.meta[_NEVER_NEGATIVE])


def _gives_no_negatives(node: ir.Node) -> bool:
    inputs = [x for x in node.inputs if x is not None]
    match node.op_type:
        case "Shape" | "NonZero" | "ArgMax" | "ArgMin" | "Abs" | "NonMaxSuppression":
            return True
        case "Max":  # The last input is usually a constant bound, which settles it at once.
            return any(is_never_negative(x) for x in reversed(inputs))
        case "Mod" if not node.attributes.get_int("fmod"):  # The result has the divisor's sign.
            return is_never_negative(inputs[1])
        case "Range":
            start, _, delta = inputs
            return is_never_negative(start) and is_never_negative(delta)
        case "Where":
            return all(is_never_negative(x) for x in inputs[1:])
        case "Concat" | "Add" | "Mul" | "Div" | "Min":
            return all(is_never_negative(x) for x in inputs)
        case "Reshape" | "Squeeze" | "Unsqueeze" | "Transpose" | "Gather" | "Slice" | "Expand" | "Identity":
            return is_never_negative(inputs[0])
    return False


def _wrap_negative(op: LoweringBuilder, indices: Value, size: Value) -> Value:
    """Returns the indices as int64, with the size of their axis added to the negative ones."""
    indices = op.cast(indices, DataType.INT64)
    if is_never_negative(indices):
        return indices
    is_negative = op.cast(op.Less(indices, 0), DataType.INT64)
    return op.Add(indices, op.Mul(is_negative, op.Squeeze(size, [0])))


def _flat_index(op: LoweringBuilder, x: Value, coordinates: Sequence[Value]) -> Value:
    """Combines coordinates on the leading axes of x into one index, for those axes flattened in row-major order."""
    sizes = [op.Squeeze(op.size(x, axis), [0]) for axis in range(len(coordinates))]
    index = coordinates[0]
    for size, coordinate in zip(sizes[1:], coordinates[1:]):
        index = op.Add(op.Mul(index, size), coordinate)
    return index


def _nd_coordinates(op: LoweringBuilder, x: Value, indices: Value, first_axis: int) -> list[Value]:
    """Splits the indices of a GatherND or ScatterND into a coordinate for each axis of x from `first_axis` on."""
    tuple_axis = op.rank(indices) - 1
    [tuple_length] = op.require_constant(op.size(indices, tuple_axis), "number of coordinates")
    coordinates = []
    for position in range(tuple_length):
        coordinate = op.take(indices, position, tuple_axis)
        coordinates.append(_wrap_negative(op, coordinate, op.size(x, first_axis + position)))
    return coordinates


def _flat_element_indices(op: LoweringBuilder, x: Value, indices: Value, axis: int) -> Value:
    """Turns the indices of a GatherElements or ScatterElements into indices into the flattened x."""
    rank = op.rank(x)
    # On every axis but one, the coordinate of an element is the position of its index.
    coordinates = [op.arange_along_axis(op.size(indices, other), other, rank) for other in range(rank)]
    coordinates[axis] = _wrap_negative(op, indices, op.size(x, axis))
    return _flat_index(op, x, coordinates)


# Gathers


@decomposes("Gather", before=11)
def gather(op: LoweringBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    """For targets whose Gather takes no negative index."""
    return op.native("Gather", x, _wrap_negative(op, indices, op.size(x, axis)), axis=axis)


@decomposes("GatherElements", before=11)
def gather_elements(op: LoweringBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return op.take(op.Reshape(x, [-1]), _flat_element_indices(op, x, indices, axis))


@decomposes("GatherND", before=12)
def gather_nd(op: LoweringBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value | None:
    """The operator came with opset 11, and `batch_dims` with 12."""
    if op.target.has("GatherND") and not batch_dims:
        return None
    coordinates = [op.arange_along_axis(op.size(x, axis), axis, op.rank(indices) - 1) for axis in range(batch_dims)]
    coordinates += _nd_coordinates(op, x, indices, batch_dims)
    trailing_sizes = [op.size(x, axis) for axis in range(len(coordinates), op.rank(x))]
    rows = op.Reshape(x, op.shape(-1, *trailing_sizes))
    return op.take(rows, _flat_index(op, x, coordinates))


# Scatters for old opsets


def _opset_has_scatter(op: LoweringBuilder, reduction: str) -> bool:
    first_opset = {"none": 11, "add": 16, "mul": 16}.get(reduction, 18)
    return op.target.opset >= first_opset


@lowers("ScatterElements", before=18)
def scatter_elements(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value | None:
    if _opset_has_scatter(op, reduction):
        return None
    if reduction != "none":
        return scatter_by_comparing(op, x, indices, updates, axis=axis, reduction=reduction)
    indices = _wrap_negative(op, indices, op.size(x, axis))
    return op.native("Scatter", x, indices, updates, axis=axis % op.rank(x))


def scatter_by_comparing(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str
) -> Value:
    """Writes a ScatterElements with a reduction by means of one without, in which repeated indices would overwrite.

    Every position along the axis is compared with every index, and reduces the updates that are meant for it. To add
    the updates [a, b, c] at the indices [2, 0, 2]:

        position 0:  0 + b + 0
        position 1:  0 + 0 + 0
        position 2:  a + 0 + c

    Each position then gets one total. This takes memory for all the updates times the length of the axis.
    """
    rank = op.rank(x)
    size = op.size(x, axis)
    axis %= rank
    indices = _wrap_negative(op, indices, size)
    if reduction not in _SCATTER_REDUCTIONS:
        op.refuse(f"it has no reduction '{reduction}'")
    combine, reduce = _SCATTER_REDUCTIONS[reduction]
    is_meant = op.Equal(op.Unsqueeze(indices, [axis]), op.arange_along_axis(size, axis, rank + 1))
    contributions = op.Where(is_meant, op.Unsqueeze(updates, [axis]), _neutral_element(reduction, x))
    totals = op.call(reduce, contributions, [axis + 1], keepdims=0)
    # On the other axes the updates may be smaller than x, so the totals are gathered and scattered, not just combined.
    positions = op.Expand(op.arange_along_axis(size, axis, rank), op.Shape(totals))
    combined = op.call(combine, op.GatherElements(x, positions, axis=axis), totals)
    return op.ScatterElements(x, positions, combined, axis=axis)


def _neutral_element(reduction: str, x: Value) -> float:
    assert x.dtype is not None
    lowest: Any = -np.inf
    highest: Any = np.inf
    if not is_float(x):
        lowest = max(x.dtype.min, -_LARGEST_EXACT_INTEGER)
        highest = min(x.dtype.max, _LARGEST_EXACT_INTEGER)
    return {"add": 0, "mul": 1, "max": lowest, "min": highest}[reduction]


@lowers("ScatterND")
def scatter_nd_as_elements(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value | None:
    """In ONNX files, a reduction takes this route even where the opset has it.

    That is because the threads of ONNX Runtime's ScatterND lose updates that go to the same row.
    """
    is_safe = reduction == "none" or isinstance(op.target, EngineTarget)
    if is_safe and _opset_has_scatter(op, reduction):
        return None
    return scatter_nd_by_rows(op, x, indices, updates, reduction=reduction)


def scatter_nd_by_rows(op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, reduction: str) -> Value:
    """Writes a ScatterND as a ScatterElements on the rows of a matrix."""
    coordinates = _nd_coordinates(op, x, indices, 0)
    width = op.product(op.sizes(x)[len(coordinates) :])
    rows = op.Reshape(x, op.shape(-1, width))
    new_rows = op.Reshape(updates, op.shape(-1, width))
    row_indices = op.Reshape(_flat_index(op, x, coordinates), [-1, 1])
    element_indices = op.Expand(row_indices, op.shape(1, width))
    scattered = op.ScatterElements(rows, element_indices, new_rows, axis=0, reduction=reduction)
    return op.Reshape(scattered, op.Shape(x))


# Scatters for engines


@decomposes("ScatterElements")
def scatter_elements_as_rows(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    """Treats each element as a row of length one."""
    return _scatter_rows(op, x, _flat_element_indices(op, x, indices, axis), updates, op.rank(x), reduction)


@decomposes("ScatterND")
def scatter_nd_as_rows(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    coordinates = _nd_coordinates(op, x, indices, 0)
    return _scatter_rows(op, x, _flat_index(op, x, coordinates), updates, len(coordinates), reduction)


def _scatter_rows(
    op: LoweringBuilder, x: Value, row_indices: Value, updates: Value, indexed_axes: int, reduction: str
) -> Value:
    """Writes the only scatter that engines are asked for: whole rows of a matrix, at indices that are not negative.

    The first `indexed_axes` axes of x number the rows, and the others make up each row.
    """
    sizes = op.sizes(x)
    row_indices = op.Reshape(row_indices, [-1, 1])
    row_count = op.product(sizes[:indexed_axes])
    update_count = op.size(row_indices, 0)
    width = op.product(sizes[indexed_axes:])
    rows = op.Reshape(x, op.shape(row_count, width), allowzero=1)
    new_rows = op.Reshape(updates, op.shape(update_count, width), allowzero=1)
    attrs = {} if reduction == "none" else {"reduction": reduction}
    scattered = op.native("ScatterND", rows, row_indices, new_rows, outputs=1, **attrs)
    return op.Reshape(scattered, op.shape(*sizes), allowzero=1)


# Other operators that are written with indices


@decomposes("Compress")
def compress(op: LoweringBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        x = op.Reshape(x, [-1])
        axis = 0
    return op.take(x, op.Reshape(op.NonZero(condition), [-1]), axis)


@decomposes("OneHot", before=11)
def one_hot(op: LoweringBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """`values` is [off, on], so the result of the comparison is an index into it."""
    rank = op.rank(indices) + 1
    axis %= rank
    size = op.Reshape(op.cast(depth, DataType.INT64), [1])
    indices = op.Unsqueeze(_wrap_negative(op, indices, size), [axis])
    is_hot = op.Equal(indices, op.arange_along_axis(size, axis, rank))
    return op.take(values, op.cast(is_hot, DataType.INT64))


@decomposes("ReverseSequence", before=10)
def reverse_sequence(
    op: LoweringBuilder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    rank = op.rank(x)
    time = op.arange_along_axis(op.size(x, time_axis), time_axis, rank)
    length = op.along_axis(lengths, batch_axis, rank)
    source_time = op.Where(op.Less(time, length), op.Sub(op.Sub(length, 1), time), time)
    return op.GatherElements(x, op.Expand(source_time, op.Shape(x)), axis=time_axis)


@decomposes("Where")
def where_as_gather(op: LoweringBuilder, condition: Value, if_true: Value, if_false: Value) -> Value:
    """Gathers from both inputs, laid end to end. A product with the condition would turn infinities into NaN."""
    choices = op.cast(condition, DataType.INT64)
    for x in (if_true, if_false):
        choices = op.Expand(choices, op.Shape(x))
    flattened = [op.Reshape(op.Expand(x, op.Shape(choices)), [-1]) for x in (if_false, if_true)]
    both = op.Concat(*flattened, axis=0)
    count = op.product(op.sizes(choices))
    offsets = op.Mul(choices, op.Squeeze(count, [0]))
    positions = op.Reshape(op.arange(count), op.Shape(choices))
    return op.take(both, op.Add(offsets, positions))


def without_broadcasting(op: LoweringBuilder, *inputs: Value) -> Value:
    """Expands all inputs to their common shape, for an engine whose operator does not broadcast."""
    # The common shape is found by expanding one input by the others. A bool input would need casts for that.
    broadcast, *others = sorted(inputs, key=lambda x: x.dtype == DataType.BOOL)
    for other in others:
        broadcast = op.Expand(broadcast, op.Shape(other))
    expanded = [op.Expand(x, op.Shape(broadcast)) for x in inputs]
    return op.native(op.op_type, *expanded)


@decomposes("NonZero")
def non_zero_of_flattened(op: LoweringBuilder, x: Value) -> Value | None:
    """For an engine whose NonZero takes only a vector of bools. The flat indices are split into coordinates."""
    if not op.target.has("NonZero"):
        return None
    sizes = op.sizes(x)
    flat_indices = op.native("NonZero", op.Reshape(op.cast(x, DataType.BOOL), [-1]))
    coordinates = []
    for axis, size in enumerate(sizes):
        stride = op.product(sizes[axis + 1 :])
        coordinates.append(op.Mod(op.Div(flat_indices, stride), size))
    return op.Concat(*coordinates, axis=0)
