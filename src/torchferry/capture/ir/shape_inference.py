"""The sizes of each operator's result as arithmetic on the input's axes, and what the operator demands of them.

A rule has its operator's signature, after `require`, which notes a condition. It returns None, for the whole
result or for one size, where it cannot tell.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torchferry.capture.ir.values import Dims, Value
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, is_data_dependent

Require = Callable[[Sym], None]
Shape = Sequence[Sym] | None
END = 2**63 - 1

RULES: dict[str, Callable[..., Shape]] = {}


def infers_shape(*op_types: str) -> Callable[[Callable[..., Shape]], Callable[..., Shape]]:
    def register(rule: Callable[..., Shape]) -> Callable[..., Shape]:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def broadcast(require: Require, *shapes: Sequence[Sym]) -> Dims:
    result: list[Sym] = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        size = 1
        for other in column:
            size = _broadcast_pair(require, size, other)
        result.append(size)
    return tuple(result[::-1])


def _broadcast_pair(require: Require, a: Sym, b: Sym) -> Sym:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    require(sym.any_of(sym.eq(a, b), sym.eq(a, 1), sym.eq(b, 1)))
    if not isinstance(a, Expr) or not isinstance(b, Expr):
        return b if isinstance(a, Expr) else a
    # A size that depends on data may be zero, which wins against one.
    return sym.where(sym.eq(a, 1), b, a) if is_data_dependent(a) or is_data_dependent(b) else sym.maximum(a, b)


def _agreed(require: Require, *candidates: Sym) -> Sym:
    best = min(candidates, key=lambda size: (isinstance(size, Expr), is_data_dependent(size)))
    for size in candidates:
        require(sym.eq(size, best))
    return best


def _axes(axes: Value | None, rank: int) -> list[int] | None:
    return (
        None
        if axes is None or axes.const_value is None
        else [axis % rank for axis in axes.const_value.reshape(-1).tolist()]
    )


@infers_shape(
    *"""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh CumSum Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Hardmax Identity IsInf IsNaN LRN LeakyRelu Log LogSoftmax Mish Neg Not PRelu Reciprocal Relu
    Roll Round ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh
    ThresholdedRelu Trilu""".split()  # noqa: SIM905
)
def _same(require: Require, x: Value, *_: Any, **__: Any) -> Shape:
    return x.dims


@infers_shape("BatchNormalization", "InstanceNormalization", "GroupNorm")
def _per_channel(require: Require, x: Value, scale: Value, *_: Any, **__: Any) -> Shape:
    return x.dims[0], _agreed(require, x.dims[1], scale.dims[0]), *x.dims[2:]


@infers_shape("LayerNormalization", "RMSNorm")
def _per_feature(require: Require, x: Value, scale: Value, *_: Any, **__: Any) -> Shape:
    kept = x.rank - scale.rank
    return *x.dims[:kept], *(_agreed(require, *pair) for pair in zip(x.dims[kept:], scale.dims))


@infers_shape(
    *"""Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or Pow Sub Sum Where Xor""".split()  # noqa: SIM905
)
def _elementwise(require: Require, *inputs: Value, **_: Any) -> Shape:
    return broadcast(require, *(x.dims for x in inputs))


@infers_shape("MatMul")
def _matmul(require: Require, a: Value, b: Value) -> Shape:
    require(sym.eq(a.dims[-1], b.dims[-min(2, b.rank)]))
    return *broadcast(require, a.dims[:-2], b.dims[:-2]), *a.dims[-2:-1], *(b.dims[-1:] if b.rank > 1 else ())


@infers_shape("Gemm")
def _gemm(
    require: Require, a: Value, b: Value, c: Value | None = None, *, transA: int = 0, transB: int = 0, **_: Any
) -> Shape:
    require(sym.eq(a.dims[1 - transA], b.dims[transB]))
    return a.dims[transA], b.dims[1 - transB]


@infers_shape("Attention")
def _attention(require: Require, q: Value, k: Value, v: Value, mask: Value | None = None, **_: Any) -> Shape:
    require(sym.all_of(sym.eq(q.dims[-1], k.dims[-1]), sym.eq(k.dims[-2], v.dims[-2])))
    batch = broadcast(require, q.dims[:-2], k.dims[:-2], v.dims[:-2])
    if mask is not None:
        _fits(require, mask.dims, (*batch, q.dims[-2], k.dims[-2]))
    return *batch, q.dims[-2], v.dims[-1]


def _fits(require: Require, dims: Dims, into: Sequence[Sym]) -> None:
    for size, target in zip(dims[::-1], into[::-1]):
        require(sym.any_of(sym.eq(size, target), sym.eq(size, 1)))


@infers_shape("Einsum")
def _einsum(require: Require, *inputs: Value, equation: str) -> Shape:
    if "." in equation or "->" not in equation:
        return None
    left, right = equation.replace(" ", "").split("->")
    found: dict[str, Sym] = {}
    for letters, x in zip(left.split(","), inputs):
        for letter, size in zip(letters, x.dims):
            found[letter] = _broadcast_pair(require, found.get(letter, 1), size)
    return [found[letter] for letter in right]


def _windows(require: Require, dims: Dims, kernel: Sequence[Sym], attrs: dict[str, Any]) -> list[Sym] | None:
    if attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    ones, result = [1] * len(dims), []
    pads = attrs.get("pads", [0] * 2 * len(dims))
    for i, (size, stride, dilation) in enumerate(zip(dims, attrs.get("strides", ones), attrs.get("dilations", ones))):
        room = sym.total(size, pads[i], pads[i + len(dims)], sym.mul(sym.sub(1, kernel[i]), dilation), -1)
        if attrs.get("ceil_mode"):
            count = sym.add(sym.ceildiv(room, stride), 1)
            if pads[i] + stride > kernel[i]:  # the last window could start in the padding, and is then dropped
                count = sym.minimum(count, sym.ceildiv(sym.add(size, pads[i]), stride))
        else:
            count = sym.add(sym.floordiv(room, stride), 1)
        require(sym.all_of(sym.gt(count, 0), sym.gt(size, 0)))
        result.append(count)
    return result


@infers_shape("Conv")
def _conv(
    require: Require, x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any
) -> Shape:
    require(sym.eq(x.dims[1], sym.mul(weight.dims[1], group)))
    return x.dims[0], weight.dims[0], *(_windows(require, x.dims[2:], weight.dims[2:], attrs) or [None] * (x.rank - 2))


@infers_shape("ConvTranspose")
def _conv_transpose(
    require: Require, x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any
) -> Shape:
    if not {"strides", "pads", "dilations", "output_padding"} <= attrs.keys():
        return None
    require(sym.eq(x.dims[1], weight.dims[0]))
    result = [x.dims[0], sym.mul(weight.dims[1], group)]
    for i, (size, kernel) in enumerate(zip(x.dims[2:], weight.dims[2:])):
        extra = attrs["output_padding"][i] + 1 - attrs["pads"][i] - attrs["pads"][i + x.rank - 2]
        steps = sym.mul(sym.sub(size, 1), attrs["strides"][i]), sym.mul(sym.sub(kernel, 1), attrs["dilations"][i])
        result.append(sym.total(*steps, extra))
        require(sym.gt(result[-1], 0))
    return result


@infers_shape("DeformConv")
def _deform_conv(require: Require, x: Value, weight: Value, offset: Value, *_: Any, **attrs: Any) -> Shape:
    counts = _windows(require, x.dims[2:], weight.dims[2:], attrs) or []
    return (
        _agreed(require, x.dims[0], offset.dims[0]),
        weight.dims[0],
        *(_agreed(require, *p) for p in zip(counts, offset.dims[2:])),
    )


@infers_shape("MaxPool", "AveragePool", "LpPool")
def _pool(require: Require, x: Value, *, kernel_shape: Sequence[int], **attrs: Any) -> Shape:
    return *x.dims[:2], *(_windows(require, x.dims[2:], kernel_shape, attrs) or [None] * (x.rank - 2))


@infers_shape("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(require: Require, x: Value) -> Shape:
    return *x.dims[:2], *[1] * (x.rank - 2)


@infers_shape("Resize")
def _resize(
    require: Require, x: Value, roi: Any = None, scales: Value | None = None, to: Value | None = None, **attrs: Any
) -> Shape:
    if "axes" in attrs:
        return None
    if to is not None:
        return to.as_list()
    factors = scales.as_list() if scales else None
    return factors and [sym.floor(sym.mul(size, factor)) for size, factor in zip(x.dims, factors)]


@infers_shape("GridSample")
def _grid_sample(require: Require, x: Value, grid: Value, **_: Any) -> Shape:
    return _agreed(require, x.dims[0], grid.dims[0]), x.dims[1], *grid.dims[1:-1]


@infers_shape("DepthToSpace")
def _depth_to_space(require: Require, x: Value, *, blocksize: int, **_: Any) -> Shape:
    return x.dims[0], sym.floordiv(x.dims[1], blocksize**2), *(sym.mul(size, blocksize) for size in x.dims[2:])


@infers_shape("Col2Im")
def _col2im(require: Require, x: Value, image: Value, block: Value, **attrs: Any) -> Shape:
    size, kernel = image.as_list(), block.as_list()
    if size is None or kernel is None:
        return None
    require(sym.eq(x.dims[2], sym.product(_windows(require, tuple(size), kernel, attrs) or [])))
    return x.dims[0], sym.floordiv(x.dims[1], sym.product(kernel)), *size


def resolve_reshape(require: Require, dims: Dims, shape: Sequence[Sym]) -> list[Sym]:
    """The shape with its -1 worked out."""
    count, rest = sym.product(dims), sym.product(size for size in shape if size != -1)
    if -1 not in shape:
        require(sym.eq(count, rest))
        return list(shape)
    require(sym.gt(rest, 0))
    left = list(dims)
    others = [size for size in shape if size != -1 and (size not in left or left.remove(size))]  # type: ignore[func-returns-value]
    count, rest = sym.product(left), sym.product(others)
    if rest == 0:
        return [0 if size == -1 else size for size in shape]
    require(sym.eq(sym.mod(count, rest), 0))
    return [sym.floordiv(count, rest) if size == -1 else size for size in shape]


@infers_shape("Reshape")
def _reshape(require: Require, x: Value, shape: Value, *, allowzero: int = 0) -> Shape:
    if (target := shape.as_list()) is None:
        return [None] * shape.dims[0]
    return resolve_reshape(
        require, x.dims, [x.dims[i] if size == 0 and not allowzero else size for i, size in enumerate(target)]
    )


@infers_shape("Flatten")
def _flatten(require: Require, x: Value, *, axis: int = 1) -> Shape:
    return sym.product(x.dims[:axis]), sym.product(x.dims[axis:])


@infers_shape("Squeeze")
def _squeeze(require: Require, x: Value, axes: Value | None = None) -> Shape:
    if (gone := _axes(axes, x.rank)) is None:
        return None
    require(sym.all_of(*(sym.eq(x.dims[axis], 1) for axis in gone)))
    return [size for axis, size in enumerate(x.dims) if axis not in gone]


@infers_shape("Unsqueeze")
def _unsqueeze(require: Require, x: Value, axes: Value) -> Shape:
    rank, rest = x.rank + sym.product(axes.dims), iter(x.dims)
    new = _axes(axes, rank)
    return new and [1 if axis in new else next(rest) for axis in range(rank)]


@infers_shape("Transpose")
def _transpose(require: Require, x: Value, *, perm: Sequence[int] | None = None) -> Shape:
    return x.dims[::-1] if perm is None else [x.dims[axis] for axis in perm]


@infers_shape("Concat")
def _concat(require: Require, *parts: Value, axis: int) -> Shape:
    columns = enumerate(zip(*(part.dims for part in parts)))
    return [sym.total(*column) if i == axis % parts[0].rank else _agreed(require, *column) for i, column in columns]


def clamped(index: Sym, size: Sym) -> Sym:
    """A slice's bound as a position from 0 to `size`."""
    if index == 0 or (not isinstance(index, Expr) and abs(index) >= 2**62):
        return size if index > 0 else 0
    return sym.where(sym.lt(index, 0), sym.maximum(sym.add(index, size), 0), sym.minimum(index, size))


def slice_length(size: Sym, start: Sym, end: Sym, step: Sym) -> Sym:
    first = start if sym.bounds(start)[0] >= 0 else clamped(start, size)
    span = sym.sub(clamped(end, size), first)
    return sym.ceildiv(span, step) if first == 0 else sym.maximum(sym.ceildiv(span, step), 0)


@infers_shape("Slice")
def _slice(
    require: Require, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Shape:
    count, result = starts.dims[0], list(x.dims)
    columns = [starts.as_list(), ends.as_list(), steps.as_list() if steps else [1] * count]
    for axis, start, end, step in zip(
        _axes(axes, x.rank) or range(count), *(each or [None] * count for each in columns)
    ):
        if None not in (start, end, step) and sym.bounds(step)[0] >= 0:
            result[axis] = slice_length(result[axis], start, end, step)
        elif (start, end, step) != (-1, -END, -1):
            result[axis] = None
    return result


@infers_shape("Pad")
def _pad(
    require: Require, x: Value, pads: Value, value: Any = None, axes: Value | None = None, *, mode: str = "constant"
) -> Shape:
    if (amounts := pads.as_list()) is None or axes is not None:
        return None
    for size, amount in zip(x.dims * 2, amounts):
        if mode == "reflect" and amount != 0:
            require(sym.lt(amount, size))
    return [sym.total(size, amounts[i], amounts[i + x.rank]) for i, size in enumerate(x.dims)]


@infers_shape("Expand")
def _expand(require: Require, x: Value, shape: Value) -> Shape:
    return None if (target := shape.as_list()) is None else broadcast(require, x.dims, target)


@infers_shape("Tile")
def _tile(require: Require, x: Value, repeats: Value) -> Shape:
    return None if (counts := repeats.as_list()) is None else list(map(sym.mul, x.dims, counts))


@infers_shape("ConstantOfShape")
def _filled(require: Require, shape: Value, **_: Any) -> Shape:
    return shape.as_list()


@infers_shape("Range")
def _range(require: Require, start: Value, limit: Value, delta: Value) -> Shape:
    if start.content is None or limit.content is None or delta.content is None:
        return [None]
    span, step = sym.sub(limit.content.item(), start.content.item()), delta.content.item()
    return [span if step == 1 and start.content.item() == 0 and start.dtype.is_integer() else range_length(span, step)]


def range_length(span: Sym, step: Sym) -> Sym:
    return sym.maximum(
        sym.ceil(sym.div(span, step)) if type(step) is not int or step > 0 else sym.ceil(sym.div(sym.neg(span), -step)),
        0,
    )


def _highest(indices: Value) -> Sym | None:
    """The largest index, where the indices are sizes or count upwards."""
    while indices.node.op in ("Reshape", "Unsqueeze", "Expand", "Cast", "Tile"):
        indices = indices.first_input
    if indices.node.op == "Range" and all(each and each.content is not None for each in indices.node.inputs):
        _, limit, delta = (each.content.item() for each in indices.node.inputs)  # type: ignore[union-attr]
        return sym.sub(limit, 1) if delta == 1 else None
    if indices.const_value is not None and indices.const_value.size:
        return int(max(indices.const_value.max(), -1 - indices.const_value.min()))
    return indices.content.item() if indices.content is not None and indices.content.size == 1 else None


@infers_shape("Gather")
def _gather(require: Require, x: Value, indices: Value, *, axis: int = 0) -> Shape:
    axis %= x.rank
    if (highest := _highest(indices)) is not None:
        require(sym.lt(highest, x.dims[axis]))
    return *x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]


@infers_shape("GatherElements")
def _gather_elements(require: Require, x: Value, indices: Value, *, axis: int = 0) -> Shape:
    require(sym.all_of(*(sym.le(indices.dims[i], x.dims[i]) for i in range(x.rank) if i != axis % x.rank)))
    return indices.dims


@infers_shape("GatherND")
def _gather_nd(require: Require, x: Value, indices: Value, *, batch_dims: int = 0) -> Shape:
    return *indices.dims[:-1], *x.dims[batch_dims + indices.dims[-1] :]


@infers_shape(
    *(f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"))
)
def _reduce(
    require: Require, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Shape:
    if axes is not None and axes.const_value is None:
        return None
    gone = _axes(axes, max(x.rank, 1)) or ([] if noop_with_empty_axes else range(x.rank))
    return [1 if axis in gone else size for axis, size in enumerate(x.dims) if keepdims or axis not in gone]


@infers_shape("ArgMax", "ArgMin")
def _arg(require: Require, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Shape:
    require(sym.gt(x.dims[axis], 0))
    return [1 if i == axis % x.rank else size for i, size in enumerate(x.dims) if keepdims or i != axis % x.rank]


@infers_shape("TopK")
def _top_k(require: Require, x: Value, k: Value, *, axis: int = -1, **_: Any) -> Shape:
    count = None if k.content is None else k.content.item()
    if count is not None:
        require(sym.le(count, x.dims[axis]))
    return [count if i == axis % x.rank else size for i, size in enumerate(x.dims)]
