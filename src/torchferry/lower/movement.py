"""Shapes, slices and ranges."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant, constant_value, elements, is_size, shape_of
from torchferry.lower.arithmetic import is_float
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers

_FAR = 2**31 - 1  # stands for "to the end", in a form that runtimes with 32-bit indices read too


@lowers("Squeeze", "Unsqueeze", before=13)
def squeeze(op: LoweringBuilder, x: Value, axes: Value | None = None) -> Value:
    return op.native(op.op_type, x, axes=axes and sorted(np.ravel(op.fixed(axes, "axes")).tolist()))


@lowers("Shape", before=15)
def shape(op: LoweringBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    whole = op.native("Shape", x)
    return whole if start == 0 and end is None else op.Slice(whole, [start], [_FAR if end is None else end], [0])


@lowers("Reshape", before=14)
def reshape(op: LoweringBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    if not allowzero or (constant_value(shape) is not None and 0 not in op.fixed(shape, "shape")):
        return op.native("Reshape", x, shape)
    # A zero would copy the input's size. An empty tensor is expanded from nothing instead, by way of -1.
    sizes = elements(op, shape) or op.refuse("the length of its shape is not known")
    if constant_value(shape) is not None:
        return op.Expand(constant(np.zeros([1] * len(sizes), x.dtype.numpy() if x.dtype else None)), shape)
    empty = op.Equal(shape, 0)
    first = op.And(empty, op.Equal(op.CumSum(op.cast(empty, T.INT64), 0), 1))
    flat = op.native("Reshape", x, op.Where(first, -1, op.Where(empty, 1, shape)))
    return flat if sum(isinstance(size, Value) for size in sizes) == 1 or -1 in sizes else op.Expand(flat, shape)


@lowers("Split", before=18)
def split(
    op: LoweringBuilder, x: Value, sizes: Value | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> Any:
    count, sizes = op.count, sizes or _equal_pieces(op, x, axis)
    if op.target.opset >= 13:
        return op.native("Split", x, sizes, axis=axis, outputs=count)
    if constant_value(sizes) is not None:
        return op.native("Split", x, split=op.fixed(sizes, "split"), axis=axis, outputs=count)
    return split_as_slices(op, x, sizes, axis=axis)


def _equal_pieces(op: LoweringBuilder, x: Value, axis: int) -> Value:
    piece = op.Div(op.Add(op.size(x, axis), op.count - 1), op.count)
    return op.shape(*[piece] * (op.count - 1), op.Sub(op.size(x, axis), op.Mul(piece, op.count - 1)))


@decomposes("Split")
def split_as_slices(
    op: LoweringBuilder, x: Value, sizes: Value | None = None, *, axis: int = 0, **_: Any
) -> list[Value]:
    sizes = sizes or _equal_pieces(op, x, axis)
    ends = list(itertools.accumulate((op.take(sizes, [index]) for index in range(op.count)), op.Add))
    return [op.Slice(x, start, end, [axis]) for start, end in zip([[0], *ends], ends)]


@decomposes("Flatten")
def flatten(op: LoweringBuilder, x: Value, *, axis: int = 1) -> Value:
    return op.Reshape(x, op.shape(op.product(op.sizes(x)[:axis]), op.product(op.sizes(x)[axis:])), allowzero=1)


@decomposes("Size")
def size(op: LoweringBuilder, x: Value) -> Value:
    return op.Squeeze(op.product(op.sizes(x)), [0])


@decomposes("Reshape")
def reshape_by_sizes(op: LoweringBuilder, x: Value, shape: Value, **_: int) -> Value:
    """With the size itself for each zero that would copy one."""
    olds, sizes = op.sizes(x), elements(op, shape)
    if sizes is None:
        op.refuse("the length of its shape is not known")
    for axis, (old, new) in enumerate(zip(olds, sizes)):
        if isinstance(new, Value) and not is_size(new):
            sizes[axis] = op.Where(op.Equal(new, 0), old, new)
        elif new == 0:
            sizes[axis] = old
    return op.native("Reshape", x, op.shape(*sizes), allowzero=1)


@decomposes("Expand")
def expand_by_sizes(op: LoweringBuilder, x: Value, shape: Value) -> Value:
    """With the whole shape of the result, where ONNX lets a 1 stand for the input's size."""
    sizes = elements(op, shape)
    if sizes is None:
        op.refuse("the length of its shape is not known")
    olds, dims = op.sizes(x), list(x.shape or [])
    named = shape_of(op.anchor.outputs[0]) if op.anchor.op_type == "Expand" and x in op.anchor.inputs else None
    wanted = [size if isinstance(size, str) else 0 for size in named or [0] * len(dims)]
    sizes = [1] * (len(olds) - len(sizes)) + sizes
    for axis, (old, dim) in enumerate(zip(olds, dims), len(sizes) - len(olds)):
        if dim != 1 and (isinstance(dim, int) or sizes[axis] == 1 or dim == wanted[axis - len(sizes)]):
            sizes[axis] = old
        elif dim != 1 and isinstance(sizes[axis], Value):
            sizes[axis] = op.Where(op.Equal(sizes[axis], 1), old, sizes[axis])
    is_same = len(sizes) == len(olds) and all(new is old or new == dim for new, old, dim in zip(sizes, olds, dims))
    return x if is_same else op.native("Expand", x, op.shape(*sizes))


@decomposes("EyeLike")
def eye_like(op: LoweringBuilder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return op.cast(op.Equal(_above_diagonal(op, x), k), T(dtype) if dtype else x.dtype)


def _above_diagonal(op: LoweringBuilder, x: Value) -> Value:
    return op.Sub(op.arange(op.size(x, -1)), op.Unsqueeze(op.arange(op.size(x, -2)), [1]))


@decomposes("Slice", before=11)
def slice_(
    op: LoweringBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = (
        elements(op, op.cast(each, T.INT64)) or op.refuse("the length of its bounds is not known")
        for each in (starts, ends)
    )
    along = (
        [axis if axis >= 0 else axis + op.rank(x) for axis in op.fixed(axes, "axes")]
        if axes
        else list(range(len(firsts)))
    )
    if op.target.opset == 10:
        return op.native("Slice", x, starts, ends, along, steps)
    plain = []
    for axis, start, end, step in zip(
        along, firsts, lasts, (steps and elements(op, op.cast(steps, T.INT64))) or [1] * len(along)
    ):
        start, end = (each if isinstance(each, Value) else max(-_FAR, min(each, _FAR)) for each in (start, end))
        if step == 1 and not isinstance(start, Value) and not isinstance(end, Value):
            plain.append((axis, start, end))
        else:
            x = op.take(x, _sliced_indices(op, op.size(x, axis), start, end, step), axis)
    if not plain:
        return x
    along, firsts, lasts = map(list, zip(*plain))
    if op.target.opset > 10:
        return op.native("Slice", x, firsts, lasts, along)
    return op.native("Slice", x, axes=along, starts=firsts, ends=lasts)


def _sliced_indices(op: LoweringBuilder, size: Value, start: Any, end: Any, step: Any) -> Value:
    """Each bound is a number, or a vector of one."""
    slack = op.cast(op.Less(op.shape(step), 0), T.INT64)  # going backwards, both bounds lie one further down
    top = size if isinstance(step, int) and step > 0 else op.Sub(size, slack)

    def clamped(bound: Any, lowest: Any) -> Value:
        if isinstance(bound, Value):
            return op.Min(op.Max(op.Where(op.Less(bound, 0), op.Add(bound, size), bound), lowest), top)
        if bound < 0:
            return op.Max(op.Add(size, bound), lowest)
        return top if bound == _FAR else op.shape(0) if bound == 0 and top is size else op.Min(top, bound)

    return op.Range(
        *(op.Squeeze(each, [0]) for each in (clamped(start, 0), clamped(end, op.Neg(slack)), op.shape(step)))
    )


def _is(scalar: Value, number: int) -> bool:
    return (fixed := constant_value(scalar)) is not None and bool(fixed == number)


def _count(op: LoweringBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """Of the elements in a range, or a negative number for none."""
    span = limit if _is(start, 0) else op.Sub(limit, start)
    if is_float(start):
        return op.cast(op.Ceil(op.Div(span, delta)), T.INT64)
    return op.cast(span if _is(delta, 1) else op.Div(op.Sub(op.Add(span, delta), op.Sign(delta)), delta), T.INT64)


@lowers("Range", before=11)
def range_(op: LoweringBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """The places of the ones in a vector of ones."""
    from_zero, by_one, count = _is(start, 0), _is(delta, 1), _count(op, start, limit, delta)
    ones = op.ConstantOfShape(op.Reshape(op.Max(count, 0), [1]), value=np.ones(1, np.float32))
    steps = op.cast(op.Reshape(op.NonZero(ones), [-1]), start.dtype)
    steps = steps if by_one else op.Mul(steps, delta)
    return steps if from_zero else op.Add(steps, start)


@decomposes("Trilu", before=14)
def trilu(op: LoweringBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return op.Where(op.call("Less" if upper else "Greater", _above_diagonal(op, x), k or 0), 0, x)


@decomposes("DepthToSpace", before=11)
def depth_to_space(op: LoweringBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value | None:
    """The old operator has the other order of channels."""
    if mode == "DCR":
        return None
    order = op.Transpose(op.Reshape(op.arange(op.size(x, 1)), [-1, blocksize**2]), perm=[1, 0])
    return op.DepthToSpace(op.take(x, op.Reshape(order, [-1]), 1), blocksize=blocksize)


@decomposes("Col2Im", before=18)
def col2im(op: LoweringBuilder, x: Value, image: Value, block: Value, **attrs: Any) -> Value:
    """A transposed convolution in which each channel feeds one place of the kernel."""
    kernel = op.fixed(block, "block_shape")
    rank, taps = len(kernel), int(np.prod(kernel))
    strides, dilations = (np.array(attrs.get(name, [1] * rank)) for name in ("strides", "dilations"))
    before, after = np.array(attrs.get("pads", [0] * 2 * rank)).reshape(2, rank)
    windows = op.Add(op.Div(op.Add(image, before + after - dilations * (np.array(kernel) - 1) - 1), strides), 1)
    weight = op.cast(constant(np.eye(taps, dtype=np.float32).reshape(taps, 1, *kernel)), x.dtype)
    planes = op.Reshape(x, op.shape(-1, taps, windows))
    spread = op.ConvTranspose(
        planes, weight, kernel_shape=kernel, strides=strides.tolist(), dilations=dilations.tolist()
    )
    whole = op.Pad(spread, [0] * (rank + 4) + (strides - 1).tolist())
    cropped = op.Slice(whole, before, op.Add(image, before), list(range(2, rank + 2)))
    return op.Reshape(cropped, op.shape(op.size(x, 0), op.Div(op.size(x, 1), taps), image))


@decomposes("Dropout", before=12)
def dropout(
    op: LoweringBuilder, x: Value, ratio: Value | None = None, training: Value | None = None, **_: Any
) -> list[Value]:
    if training and op.fixed(training, "training_mode") and (ratio is None or op.fixed(ratio, "ratio")):
        op.refuse("it is in training mode")
    return [op.Identity(x), op.Expand(np.array(True), op.Shape(x))]


@decomposes("Tile")
def tile(op: LoweringBuilder, x: Value, repeats: Value) -> Value:
    for axis, times in enumerate(elements(op, repeats) or op.refuse("the length of its repeats is not known")):
        if times != 1:
            sizes = op.sizes(x)
            copies = op.Expand(op.Unsqueeze(x, [axis]), op.shape(*sizes[:axis], times, *sizes[axis:]))
            x = op.Reshape(copies, op.shape(*sizes[:axis], op.Mul(sizes[axis], times), *sizes[axis + 1 :]), allowzero=1)
    return x


@decomposes("Range")
def range_by_count(op: LoweringBuilder, start: Value, limit: Value, delta: Value) -> Value:
    steps = op.cast(op.Range(0, op.Max(_count(op, start, limit, delta), 0), 1), start.dtype)
    return op.Add(op.Mul(steps, delta), start)


def slice_axis_by_axis(
    op: LoweringBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    """For an engine whose Slice has one axis, no step, and fails on a bound outside that axis."""
    bounds = [
        elements(op, op.cast(each, T.INT64)) or op.refuse("the length of its bounds is not known")
        for each in (starts, ends, steps)
        if each
    ]
    for axis, start, end, *rest in zip(op.fixed(axes, "axes") if axes else range(op.rank(x)), *bounds):
        size, step = op.size(x, axis), next(iter(rest), 1)
        start, end = (each if isinstance(each, Value) else max(-_FAR, min(each, _FAR)) for each in (start, end))
        if (
            step == 1
            and constant_value(size) is not None
            and not isinstance(start, Value)
            and not isinstance(end, Value)
        ):
            start, end, _ = slice(start, end).indices(op.fixed(size, "size")[0])
            x = op.native("Slice", x, [start], [max(start, end)], [axis % op.rank(x)])
        elif (start, end, step) != (0, _FAR, 1):
            x = op.take(x, _sliced_indices(op, size, start, end, step), axis % op.rank(x))
    return x


@decomposes("ConstantOfShape")
def constant_of_shape(op: LoweringBuilder, shape: Value, *, value: np.ndarray | None = None) -> Value:
    return op.Expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@decomposes("DepthToSpace", "SpaceToDepth")
def blocks(op: LoweringBuilder, x: Value, *, blocksize: int, **_: Any) -> Value:
    n, c, h, w = op.sizes(x)
    apart: tuple[Any, ...]
    if op.op_type == "DepthToSpace":
        c = op.Div(c, blocksize**2)
        apart, order = (n, blocksize, blocksize, c, h, w), [0, 3, 4, 1, 5, 2]
        merged = (n, c, op.Mul(h, blocksize), op.Mul(w, blocksize))
    else:
        h, w = op.Div(h, blocksize), op.Div(w, blocksize)
        apart, order, merged = (
            (n, c, h, blocksize, w, blocksize),
            [0, 3, 5, 1, 2, 4],
            (n, op.Mul(c, blocksize**2), h, w),
        )
    return op.Reshape(op.Transpose(op.Reshape(x, op.shape(*apart)), perm=order), op.shape(*merged))
