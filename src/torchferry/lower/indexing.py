"""Gathers and scatters."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers
from torchferry.lower.target import EngineTarget

#: For each reduction: how two values combine, and how an axis is reduced.
_REDUCTIONS = {
    "add": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "max": ("Max", "ReduceMax"),
    "min": ("Min", "ReduceMin"),
}


def never_negative(value: Value) -> bool:
    """As far as the nodes that it comes from show."""
    if (fixed := constant_value(value)) is not None or (node := value.producer()) is None:
        return fixed is not None and bool((fixed >= 0).all())
    if "never_negative" not in value.meta:
        value.meta["never_negative"] = (node.op_type, value.index()) == ("TopK", 1) or _never_negative(node)
    return bool(value.meta["never_negative"])


def _never_negative(node: ir.Node) -> bool:
    inputs = [x for x in node.inputs if x]
    match node.op_type:
        case "Shape" | "NonZero" | "ArgMax" | "ArgMin" | "Abs" | "NonMaxSuppression":
            return True
        case "Max":
            return any(map(never_negative, inputs[::-1]))
        case "Mod" if not node.attributes.get_int("fmod"):
            return never_negative(inputs[1])
        case "Range":
            return never_negative(inputs[0]) and never_negative(inputs[2])
        case "Concat" | "Add" | "Mul" | "Div" | "Min" | "Where":
            return all(map(never_negative, inputs[node.op_type == "Where" :]))
        case "Reshape" | "Squeeze" | "Unsqueeze" | "Transpose" | "Gather" | "Slice" | "Expand" | "Identity":
            return never_negative(inputs[0])
    return False


def _from_the_front(op: LoweringBuilder, indices: Value, size: Value) -> Value:
    indices = op.cast(indices, T.INT64)
    if never_negative(indices):
        return indices
    return op.Add(indices, op.Mul(op.cast(op.Less(indices, 0), T.INT64), op.Squeeze(size, [0])))


def _along(op: LoweringBuilder, count: Value, axis: int, rank: int) -> Value:
    """0, 1, 2 and so on, along one of `rank` axes."""
    return op.along(op.arange(count), axis, rank)


def _flat(op: LoweringBuilder, x: Value, coordinates: list[Value]) -> Value:
    """One index into the leading axes of x, taken as a single axis."""
    sizes = [op.Squeeze(op.size(x, axis), [0]) for axis in range(len(coordinates))]
    return functools.reduce(
        lambda index, pair: op.Add(op.Mul(index, pair[0]), pair[1]), zip(sizes[1:], coordinates[1:]), coordinates[0]
    )


def _coordinates(op: LoweringBuilder, x: Value, indices: Value, first: int) -> list[Value]:
    last = op.rank(indices) - 1
    depth = op.fixed(op.size(indices, last), "number of coordinates")[0]
    return [_from_the_front(op, op.take(indices, column, last), op.size(x, first + column)) for column in range(depth)]


@decomposes("Gather", before=11)
def gather(op: LoweringBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return op.native("Gather", x, _from_the_front(op, indices, op.size(x, axis)), axis=axis)


def _elements(op: LoweringBuilder, x: Value, indices: Value, axis: int) -> Value:
    """The places in the flattened x that indices along one axis mean."""
    rank = op.rank(x)
    coordinates = [_along(op, op.size(indices, each), each, rank) for each in range(rank)]
    coordinates[axis] = _from_the_front(op, indices, op.size(x, axis))
    return _flat(op, x, coordinates)


@decomposes("GatherElements", before=11)
def gather_elements(op: LoweringBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return op.take(op.Reshape(x, [-1]), _elements(op, x, indices, axis))


@decomposes("GatherND", before=12)
def gather_nd(op: LoweringBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value | None:
    if op.target.has("GatherND") and not batch_dims:
        return None
    batch = [_along(op, op.size(x, axis), axis, op.rank(indices) - 1) for axis in range(batch_dims)]
    coordinates = [*batch, *_coordinates(op, x, indices, batch_dims)]
    rows = op.Reshape(x, op.shape(-1, *(op.size(x, axis) for axis in range(len(coordinates), op.rank(x)))))
    return op.take(rows, _flat(op, x, coordinates))


def _is_native(op: LoweringBuilder, reduction: str) -> bool:
    return op.target.opset >= {"none": 11, "add": 16, "mul": 16}.get(reduction, 18)


@lowers("ScatterElements", before=18)
def scatter_elements(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value | None:
    if _is_native(op, reduction):
        return None
    rank, size = op.rank(x), op.size(x, axis)
    axis, indices = axis % rank, _from_the_front(op, indices, size)
    if reduction == "none":
        return op.native("Scatter", x, indices, updates, axis=axis)
    # Repeated indices would overwrite each other. So each place first reduces all the updates that are meant for it.
    combine, reduce = _REDUCTIONS[reduction]
    assert x.dtype is not None
    lowest, highest = (-np.inf, np.inf) if is_float(x) else (max(x.dtype.min, -(2**53)), min(x.dtype.max, 2**53))
    neutral = {"add": 0, "mul": 1, "max": lowest, "min": highest}[reduction]
    meant = op.Equal(op.Unsqueeze(indices, [axis]), _along(op, size, axis, rank + 1))
    totals = op.call(reduce, op.Where(meant, op.Unsqueeze(updates, [axis]), neutral), [axis + 1], keepdims=0)
    places = op.Expand(_along(op, size, axis, rank), op.Shape(totals))
    return op.ScatterElements(x, places, op.call(combine, op.GatherElements(x, places, axis=axis), totals), axis=axis)


@lowers("ScatterND")
def scatter_nd(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value | None:
    """Also where the opset has the reduction, as ONNX Runtime's threads then lose updates to one row."""
    if _is_native(op, reduction) and (reduction == "none" or isinstance(op.target, EngineTarget)):
        return None
    coordinates = _coordinates(op, x, indices, 0)
    width = op.product(op.sizes(x)[len(coordinates) :])
    rows, news = (op.Reshape(each, op.shape(-1, width)) for each in (x, updates))
    places = op.Expand(op.Reshape(_flat(op, x, coordinates), [-1, 1]), op.shape(1, width))
    return op.Reshape(op.ScatterElements(rows, places, news, axis=0, reduction=reduction), op.Shape(x))


@decomposes("ScatterElements")
def scatter_elements_as_rows(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scattered_rows(op, x, _elements(op, x, indices, axis), updates, op.rank(x), reduction)


@decomposes("ScatterND")
def scatter_nd_as_rows(
    op: LoweringBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    coordinates = _coordinates(op, x, indices, 0)
    return _scattered_rows(op, x, _flat(op, x, coordinates), updates, len(coordinates), reduction)


def _scattered_rows(op: LoweringBuilder, x: Value, places: Value, updates: Value, depth: int, reduction: str) -> Value:
    """The one scatter that engines are asked for: whole rows of a matrix, at places that are not negative."""
    sizes, places = op.sizes(x), op.Reshape(places, [-1, 1])
    rows, news = (
        op.Reshape(each, op.shape(count, op.product(sizes[depth:])), allowzero=1)
        for each, count in ((x, op.product(sizes[:depth])), (updates, op.size(places, 0)))
    )
    written = op.native("ScatterND", rows, places, news, reduction=None if reduction == "none" else reduction)
    return op.Reshape(written, op.shape(*sizes), allowzero=1)


@decomposes("Compress")
def compress(op: LoweringBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return op.take(op.Reshape(x, [-1]) if axis is None else x, op.Reshape(op.NonZero(condition), [-1]), axis or 0)


@decomposes("OneHot", before=11)
def one_hot(op: LoweringBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    rank, count = op.rank(indices) + 1, op.Reshape(op.cast(depth, T.INT64), [1])
    hot = op.Equal(
        op.Unsqueeze(_from_the_front(op, indices, count), [axis % rank]), _along(op, count, axis % rank, rank)
    )
    return op.take(values, op.cast(hot, T.INT64))


@decomposes("ReverseSequence", before=10)
def reverse_sequence(
    op: LoweringBuilder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    rank = op.rank(x)
    time, length = (
        _along(op, op.size(x, time_axis), time_axis, rank),
        op.along(lengths, batch_axis, rank),
    )
    source = op.Where(op.Less(time, length), op.Sub(op.Sub(length, 1), time), time)
    return op.GatherElements(x, op.Expand(source, op.Shape(x)), axis=time_axis)


def without_broadcasting(op: LoweringBuilder, *inputs: Value) -> Value:
    """For engines whose operator takes tensors of one shape."""
    widest = functools.reduce(lambda a, b: op.Expand(a, op.Shape(b)), sorted(inputs, key=lambda x: x.dtype == T.BOOL))
    return op.native(op.op_type, *(op.Expand(x, op.Shape(widest)) for x in inputs))


@decomposes("Where")
def where(op: LoweringBuilder, condition: Value, a: Value, b: Value) -> Value:
    """A gather from both, since a product with the condition would let infinities through."""
    picks = op.Expand(op.Expand(op.cast(condition, T.INT64), op.Shape(a)), op.Shape(b))
    both = op.Concat(*(op.Reshape(op.Expand(x, op.Shape(picks)), [-1]) for x in (b, a)), axis=0)
    count = op.product(op.sizes(picks))
    return op.take(both, op.Add(op.Mul(picks, op.Squeeze(count, [0])), op.Reshape(op.arange(count), op.Shape(picks))))


@decomposes("NonZero")
def non_zero(op: LoweringBuilder, x: Value) -> Value | None:
    """From that of a vector."""
    if not op.target.has("NonZero"):
        return None
    sizes, places = op.sizes(x), op.native("NonZero", op.Reshape(op.cast(x, T.BOOL), [-1]))
    return op.Concat(
        *(op.Mod(op.Div(places, op.product(sizes[i + 1 :])), size) for i, size in enumerate(sizes)), axis=0
    )
