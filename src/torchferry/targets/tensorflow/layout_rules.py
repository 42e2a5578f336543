"""How each operator follows the layout of its inputs. Vectors of amounts come out with one entry for every axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value, elements, entries
from torchferry.lower import padding, restrictions
from torchferry.lower.convolution import Window
from torchferry.lower.resize import optional_input
from torchferry.lower.rules import T
from torchferry.targets.int32 import fits_int32
from torchferry.targets.tensorflow import layout_reshape
from torchferry.targets.tensorflow.layout import Layout, Perm, Rules, channels_last, dims, weight
from torchferry.targets.tensorflow.supported_ops import LITE, padding_of, resize_flags

RULES: Rules = {
    "Reshape": layout_reshape.reshape,
    "Squeeze": layout_reshape.squeeze,
    "Unsqueeze": layout_reshape.unsqueeze,
}

FAR = 2**31 - 1
_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Clip Cos Cosh Elu Erf Exp Floor Gelu HardSwish
IsNaN LeakyRelu Log Neg Not Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"""


def follows(*op_types: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(rule: Callable[..., None]) -> Callable[..., None]:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _elements(layout: Layout, vector: Value) -> list[Any]:
    found = elements(layout.op, layout.op.cast(layout.need(vector), T.INT64))
    return layout.op.refuse("the length of an input is not known") if found is None else found


def _last(perm: Perm, axis: int) -> Perm:
    return (*(each for each in perm if each != axis % len(perm)), axis % len(perm))


@follows("Identity")
def identity(layout: Layout, x: Value) -> None:
    layout.hold(layout.result, *(layout.held(x) if x.shape is not None else (layout.need(x), None)))


@follows("Transpose")
def transpose(layout: Layout, x: Value, *, perm: Sequence[int] | None = None) -> None:
    tensor, have = layout.held(x)
    layout.hold(layout.result, tensor, tuple(map(list(perm or range(len(have))[::-1]).index, have)))


@follows("Shape")
def shape(layout: Layout, x: Value, *, start: int = 0, end: int | None = None) -> None:
    if x.shape is None and (start, end) == (0, None):
        return layout.put(None, layout.need(x))
    axes = range(layout.op.rank(x))[start:end]
    layout.hold(layout.result, layout.op.shape(*(layout.size(x, axis) for axis in axes)), None)


@follows(*_UNARY.split())
def unary(layout: Layout, x: Value, *scalars: Value | None, **attrs: Any) -> None:
    tensor, perm = layout.held(x) if x.shape is not None else (layout.need(x), None)
    layout.put(perm, tensor, *scalars, **attrs)


def _cheapest(layout: Layout, inputs: Sequence[Value], rank: int) -> Perm:
    """Of the permutations that the inputs have, the one for which least must move."""
    full = sorted(
        (x for x in inputs if len(dims(x)) == rank), key=lambda x: (constant_value(x) is not None, -weight(dims(x)))
    )
    return min((layout.held(x)[1] for x in full), key=lambda perm: sum(layout.cost(x, perm) for x in full))


def _aligned(layout: Layout, x: Value, perm: Perm) -> Value:
    """An operand of a lower rank gets its missing axes, unless they would all be in front anyway."""
    missing = len(perm) - len(dims(x))
    if weight(dims(x)) == 1 and missing:
        return layout.need(x)
    own = tuple(axis - missing for axis in perm if axis >= missing)
    places = [place for place, axis in enumerate(perm) if axis < missing]
    if constant_value(x) is not None:  # so that a value for each channel is a vector
        array = np.expand_dims(np.transpose(constant_value(x), own), places)  # type: ignore[arg-type]
        ones = next((axis for axis, size in enumerate(array.shape) if size != 1), 0) if missing else 0
        return layout.op.Reshape(array, array.shape[ones:], allowzero=1)
    inner = [place for place in places if place > min(set(range(len(perm))) - set(places))]
    tensor = layout.need(x, own)
    return layout_reshape.with_ones(layout, tensor, places) if inner else tensor


@follows(*restrictions.BROADCASTING, "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def broadcasting(layout: Layout, *inputs: Value, **attrs: Any) -> None:
    if any(x.shape is None for x in inputs):
        return layout.put(None, *map(layout.need, inputs), **attrs)
    perm = _cheapest(layout, inputs, max(len(dims(x)) for x in inputs))
    layout.put(perm, *(_aligned(layout, x, perm) for x in inputs), **attrs)


@follows("Concat")
def concat(layout: Layout, *inputs: Value, axis: int) -> None:
    perm = _cheapest(layout, inputs, max(map(layout.op.rank, inputs)))
    layout.put(perm, *(layout.need(x, perm) for x in inputs), axis=perm.index(axis % len(perm)))


@follows("Split")
def split(layout: Layout, x: Value, *_: Value, axis: int = 0, **__: Any) -> None:
    tensor, perm = layout.held(x)
    layout.put(perm, tensor, axis=perm.index(axis % len(perm)))


@follows("CumSum")
def cumsum(layout: Layout, x: Value, axis: Value, **attrs: Any) -> None:
    tensor, perm = layout.held(x)
    layout.put(perm, tensor, perm.index(np.ravel(layout.op.fixed(axis, "axis"))[0] % len(perm)), **attrs)


@follows("Softmax", "LogSoftmax", "TopK")
def along_the_last(layout: Layout, x: Value, *others: Value, axis: int = -1, **_: Any) -> None:
    perm = _last(layout.held(x)[1], axis)
    layout.put(perm, layout.need(x, perm), *map(layout.need, others))


@follows(*restrictions.BASIC_REDUCTIONS)
def reduce(layout: Layout, x: Value, axes: Value, *, keepdims: int = 1, **_: Any) -> None:
    tensor, perm = layout.held(x)
    gone = [axis % len(perm) for axis in np.ravel(layout.op.fixed(axes, "axes")).tolist()]
    layout.put(
        perm if keepdims else layout_reshape.without(perm, gone),
        tensor,
        sorted(map(perm.index, gone)),
        keepdims=keepdims,
    )


@follows("ArgMax", "ArgMin")
def place_of_extreme(layout: Layout, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> None:
    tensor, perm = layout.held(x)
    place, op = perm.index(axis % len(perm)), layout.op
    found = op.native(op.anchor.op_type, tensor, axis=place, keepdims=0)
    if keepdims:
        return layout.hold(layout.result, layout_reshape.with_ones(layout, found, [place]), perm)
    layout.hold(layout.result, found, layout_reshape.without(perm, [axis % len(perm)]))


@follows("Gather")
def gather(layout: Layout, x: Value, indices: Value, *, axis: int = 0) -> None:
    (tensor, perm), count, op = layout.held(x), layout.op.rank(indices), layout.op
    axis, fixed = axis % len(perm), constant_value(indices)
    if fixed is not None and fixed.shape == (1,) and len(perm) == 1 and x.dtype == T.INT64:
        entry = (entries(tensor) or [None] * (fixed.item() + 1))[fixed.item()]
        if entry is not None:
            return layout.hold(layout.result, op.shape(entry), None)
    place = perm.index(axis)
    order = [*perm[:place], *range(axis, axis + count), *perm[place + 1 :]]
    order = [each + (count - 1) * (each > axis and not place <= i < place + count) for i, each in enumerate(order)]
    if fixed is None or count > 0 or not 1 < len(perm) <= 5:
        return layout.put(tuple(order), tensor, layout.need(indices), axis=place)
    # One index is a slice, for which runtimes have the faster kernels.
    starts, ends = (
        [bound if each == place else other for each in range(len(perm))]
        for bound, other in ((int(fixed), 0), (int(fixed) + 1, FAR))
    )
    piece = op.native("Slice", tensor, starts, ends, None, [1] * len(perm))
    layout.hold(layout.result, layout_reshape.without_ones(layout, piece, [place]), tuple(order))


@follows("Slice")
def slice_(
    layout: Layout, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> None:
    (tensor, perm), op = layout.held(x), layout.op
    along = [axis % len(perm) for axis in (op.fixed(axes, "axes") if axes else range(len(perm)))]

    def narrow(bound: Any) -> Any:
        if not isinstance(bound, Value):
            return max(-FAR, min(bound, FAR))
        return bound if fits_int32(bound) else op.Max(op.Min(bound, FAR), -FAR)

    def whole(vector: Value | None, default: int) -> Value:
        listed = dict(zip(along, _elements(layout, vector) if vector else []))
        return op.shape(*(narrow(listed.get(axis, default)) for axis in perm))

    layout.put(perm, tensor, whole(starts, 0), whole(ends, FAR), None, whole(steps, 1))


@follows("Pad")
def pad(
    layout: Layout, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, **attrs: Any
) -> None:
    (tensor, perm), op = layout.held(x), layout.op
    sides = padding.sides_of(op, x, layout.need(pads), axes)
    if all(pair == (0, 0) for pair in sides):
        return layout.hold(layout.result, tensor, perm)
    amounts = op.Reshape(op.shape(*(amount for axis in perm for amount in sides[axis])), [len(perm), 2])
    layout.put(perm, tensor, amounts, value and op.Reshape(layout.need(value), []), **attrs)


@follows("Tile", "Expand")
def repeat(layout: Layout, x: Value, vector: Value) -> None:
    listed = _elements(layout, vector)
    tensor, perm = layout.held(x) if len(dims(x)) == len(listed) else (layout.need(x), tuple(range(len(listed))))
    layout.put(perm, tensor, layout.op.shape(*(listed[axis] for axis in perm)))


@follows("MatMul")
def matmul(layout: Layout, a: Value, b: Value) -> None:
    if (matrix := constant_value(b)) is not None and matrix.ndim == 2:
        perm = _last(layout.held(a)[1], -1)
        rows = a.meta.get(layout_reshape.SHUFFLED)
        return layout.put(perm, layout.need(a, perm), b if rows is None else matrix[rows])

    def as_it_lies(x: Value) -> tuple[Value, int]:
        """Its last two axes may be swapped, where less must move for that, or its rows stay whole."""
        rank, last = layout.op.rank(x), layout.held(x)[1][-1]
        plain, swapped = (*range(rank),), (*range(rank - 2), rank - 1, rank - 2)
        perm = min((plain, swapped), key=lambda each: (layout.cost(x, each), each[-1] != last))
        return layout.need(x, perm), int(perm == swapped)

    (left, adj_x), (right, adj_y) = as_it_lies(a), as_it_lies(b)
    layout.put(None, left, right, adj_x=adj_x, adj_y=adj_y)


def _image(layout: Layout, x: Value) -> tuple[Perm, Value]:
    perm = channels_last(layout.op.rank(x))
    return perm, layout.need(x, perm)


def _window(layout: Layout, x: Value, attrs: dict[str, Any]) -> dict[str, Any]:
    window, name = Window.of(attrs), padding_of(layout.op.anchor.op_type, dims(x)[2:], attrs)
    listed = {"kernel": window.kernel, "strides": window.strides, "dilations": window.dilations}
    return {"padding": name, **{key: array.tolist() for key, array in listed.items()}}


@follows("MaxPool", "AveragePool")
def pool(layout: Layout, x: Value, **attrs: Any) -> None:
    layout.put(*_image(layout, x), **_window(layout, x, attrs))


@follows("DepthToSpace", "SpaceToDepth")
def blocks(layout: Layout, x: Value, *, blocksize: int, **_: Any) -> None:
    layout.put(*_image(layout, x), block_size=blocksize)


@follows("Conv")
def conv(layout: Layout, x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any) -> None:
    """The kernel is laid out as the target keeps it."""
    rank, is_depthwise = layout.op.rank(x), group > 1 and dims(w)[1] == 1
    order = (*range(2, rank), 1, 0)
    if layout.target is LITE and rank == 4:
        order = (1, 2, 3, 0) if is_depthwise else (0, 2, 3, 1)
    window = _window(layout, x, attrs) | {"depthwise": group * is_depthwise}
    layout.put(*_image(layout, x), layout.need(w, order), bias and layout.need(bias), **window)


@follows("ConvTranspose")
def conv_transpose(layout: Layout, x: Value, w: Value, bias: Value | None = None, **attrs: Any) -> None:
    """Its fourth input is the shape of its result."""
    window, op = Window.of(attrs), layout.op
    extra = window.span - window.strides - window.before - window.after + attrs.get("output_padding", 0)
    space = op.Add(op.Mul(op.shape(layout.size(x, 2), layout.size(x, 3)), window.strides), extra)
    kernel = layout.need(w, (1, 2, 3, 0) if layout.target is LITE else (2, 3, 1, 0))
    shape = op.shape(layout.size(x, 0), space, layout.size(w, 1))
    layout.put(*_image(layout, x), kernel, bias and layout.need(bias), shape, **_window(layout, x, attrs))


@follows("Resize")
def resize(
    layout: Layout, x: Value, _: Value | None, scales: Value | None, sizes: Value | None = None, **attrs: Any
) -> None:
    op, fixed = layout.op, dims(layout.result)[2:]
    if len(fixed) == 2 and all(isinstance(size, int) for size in fixed):
        wanted = op.shape(*fixed)
    elif sizes := optional_input(sizes):
        wanted = op.shape(*_elements(layout, sizes)[2:])
    else:
        factors = np.array(constant_value(scales), np.float64)[2:]
        wanted = op.shape(*(_times(layout, x, axis, factor) for axis, factor in enumerate(factors, 2)))
    layout.put(*_image(layout, x), wanted, mode=attrs.get("mode", "nearest"), **resize_flags(attrs) or {})


def _times(layout: Layout, x: Value, axis: int, factor: float) -> Any:
    size = dims(x)[axis]
    return round(size * factor) if isinstance(size, int) else layout.op.Mul(layout.size(x, axis), int(factor))
