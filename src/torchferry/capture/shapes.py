"""The sizes of each operator's result as arithmetic on the input's axes, and what the operator demands of them.

A rule has its operator's signature, after `need`, which notes a condition. It returns None, for the whole
result or for one size, where it cannot tell.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torchferry.capture.terms import Dims, Term
from torchferry.core import algebra as sym
from torchferry.core.expr import Expr, Sym, is_opaque

Need = Callable[[Sym], None]
Shape = Sequence[Sym] | None
END = 2**63 - 1

RULES: dict[str, Callable[..., Shape]] = {}


def sizes(*op_types: str) -> Callable[[Callable[..., Shape]], Callable[..., Shape]]:
    def register(rule: Callable[..., Shape]) -> Callable[..., Shape]:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def broadcast(need: Need, *shapes: Sequence[Sym]) -> Dims:
    result: list[Sym] = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        size = 1
        for other in column:
            size = _broadcast_pair(need, size, other)
        result.append(size)
    return tuple(result[::-1])


def _broadcast_pair(need: Need, a: Sym, b: Sym) -> Sym:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    need(sym.any_of(sym.eq(a, b), sym.eq(a, 1), sym.eq(b, 1)))
    if not isinstance(a, Expr) or not isinstance(b, Expr):
        return b if isinstance(a, Expr) else a
    # A size that depends on data may be zero, which wins against one.
    return sym.where(sym.eq(a, 1), b, a) if is_opaque(a) or is_opaque(b) else sym.maximum(a, b)


def _agreed(need: Need, *candidates: Sym) -> Sym:
    best = min(candidates, key=lambda size: (isinstance(size, Expr), is_opaque(size)))
    for size in candidates:
        need(sym.eq(size, best))
    return best


def _axes(axes: Term | None, rank: int) -> list[int] | None:
    return None if axes is None or axes.fixed is None else [axis % rank for axis in axes.fixed.reshape(-1).tolist()]


@sizes(
    *"""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh CumSum Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Hardmax Identity IsInf IsNaN LRN LeakyRelu Log LogSoftmax Mish Neg Not PRelu Reciprocal Relu
    Roll Round ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh
    ThresholdedRelu Trilu""".split()  # noqa: SIM905
)
def _same(need: Need, x: Term, *_: Any, **__: Any) -> Shape:
    return x.dims


@sizes("BatchNormalization", "InstanceNormalization", "GroupNorm")
def _per_channel(need: Need, x: Term, scale: Term, *_: Any, **__: Any) -> Shape:
    return x.dims[0], _agreed(need, x.dims[1], scale.dims[0]), *x.dims[2:]


@sizes("LayerNormalization", "RMSNorm")
def _per_feature(need: Need, x: Term, scale: Term, *_: Any, **__: Any) -> Shape:
    kept = x.rank - scale.rank
    return *x.dims[:kept], *(_agreed(need, *pair) for pair in zip(x.dims[kept:], scale.dims))


@sizes(
    *"""Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or Pow Sub Sum Where Xor""".split()  # noqa: SIM905
)
def _elementwise(need: Need, *inputs: Term, **_: Any) -> Shape:
    return broadcast(need, *(x.dims for x in inputs))


@sizes("MatMul")
def _matmul(need: Need, a: Term, b: Term) -> Shape:
    need(sym.eq(a.dims[-1], b.dims[-min(2, b.rank)]))
    return *broadcast(need, a.dims[:-2], b.dims[:-2]), *a.dims[-2:-1], *(b.dims[-1:] if b.rank > 1 else ())


@sizes("Gemm")
def _gemm(need: Need, a: Term, b: Term, c: Term | None = None, *, transA: int = 0, transB: int = 0, **_: Any) -> Shape:
    need(sym.eq(a.dims[1 - transA], b.dims[transB]))
    return a.dims[transA], b.dims[1 - transB]


@sizes("Attention")
def _attention(need: Need, q: Term, k: Term, v: Term, mask: Term | None = None, **_: Any) -> Shape:
    need(sym.all_of(sym.eq(q.dims[-1], k.dims[-1]), sym.eq(k.dims[-2], v.dims[-2])))
    batch = broadcast(need, q.dims[:-2], k.dims[:-2], v.dims[:-2])
    if mask is not None:
        _fits(need, mask.dims, (*batch, q.dims[-2], k.dims[-2]))
    return *batch, q.dims[-2], v.dims[-1]


def _fits(need: Need, dims: Dims, into: Sequence[Sym]) -> None:
    for size, target in zip(dims[::-1], into[::-1]):
        need(sym.any_of(sym.eq(size, target), sym.eq(size, 1)))


@sizes("Einsum")
def _einsum(need: Need, *inputs: Term, equation: str) -> Shape:
    if "." in equation or "->" not in equation:
        return None
    left, right = equation.replace(" ", "").split("->")
    found: dict[str, Sym] = {}
    for letters, x in zip(left.split(","), inputs):
        for letter, size in zip(letters, x.dims):
            found[letter] = _broadcast_pair(need, found.get(letter, 1), size)
    return [found[letter] for letter in right]


def _windows(need: Need, dims: Dims, kernel: Sequence[Sym], attrs: dict[str, Any]) -> list[Sym] | None:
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
        need(sym.all_of(sym.gt(count, 0), sym.gt(size, 0)))
        result.append(count)
    return result


@sizes("Conv")
def _conv(need: Need, x: Term, weight: Term, bias: Term | None = None, *, group: int = 1, **attrs: Any) -> Shape:
    need(sym.eq(x.dims[1], sym.mul(weight.dims[1], group)))
    return x.dims[0], weight.dims[0], *(_windows(need, x.dims[2:], weight.dims[2:], attrs) or [None] * (x.rank - 2))


@sizes("ConvTranspose")
def _conv_transpose(
    need: Need, x: Term, weight: Term, bias: Term | None = None, *, group: int = 1, **attrs: Any
) -> Shape:
    if not {"strides", "pads", "dilations", "output_padding"} <= attrs.keys():
        return None
    need(sym.eq(x.dims[1], weight.dims[0]))
    result = [x.dims[0], sym.mul(weight.dims[1], group)]
    for i, (size, kernel) in enumerate(zip(x.dims[2:], weight.dims[2:])):
        extra = attrs["output_padding"][i] + 1 - attrs["pads"][i] - attrs["pads"][i + x.rank - 2]
        steps = sym.mul(sym.sub(size, 1), attrs["strides"][i]), sym.mul(sym.sub(kernel, 1), attrs["dilations"][i])
        result.append(sym.total(*steps, extra))
        need(sym.gt(result[-1], 0))
    return result


@sizes("DeformConv")
def _deform_conv(need: Need, x: Term, weight: Term, offset: Term, *_: Any, **attrs: Any) -> Shape:
    counts = _windows(need, x.dims[2:], weight.dims[2:], attrs) or []
    return (
        _agreed(need, x.dims[0], offset.dims[0]),
        weight.dims[0],
        *(_agreed(need, *p) for p in zip(counts, offset.dims[2:])),
    )


@sizes("MaxPool", "AveragePool", "LpPool")
def _pool(need: Need, x: Term, *, kernel_shape: Sequence[int], **attrs: Any) -> Shape:
    return *x.dims[:2], *(_windows(need, x.dims[2:], kernel_shape, attrs) or [None] * (x.rank - 2))


@sizes("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(need: Need, x: Term) -> Shape:
    return *x.dims[:2], *[1] * (x.rank - 2)


@sizes("Resize")
def _resize(
    need: Need, x: Term, roi: Any = None, scales: Term | None = None, to: Term | None = None, **attrs: Any
) -> Shape:
    if "axes" in attrs:
        return None
    if to is not None:
        return to.listed()
    factors = scales.listed() if scales else None
    return factors and [sym.floor(sym.mul(size, factor)) for size, factor in zip(x.dims, factors)]


@sizes("GridSample")
def _grid_sample(need: Need, x: Term, grid: Term, **_: Any) -> Shape:
    return _agreed(need, x.dims[0], grid.dims[0]), x.dims[1], *grid.dims[1:-1]


@sizes("DepthToSpace")
def _depth_to_space(need: Need, x: Term, *, blocksize: int, **_: Any) -> Shape:
    return x.dims[0], sym.floordiv(x.dims[1], blocksize**2), *(sym.mul(size, blocksize) for size in x.dims[2:])


@sizes("Col2Im")
def _col2im(need: Need, x: Term, image: Term, block: Term, **attrs: Any) -> Shape:
    size, kernel = image.listed(), block.listed()
    if size is None or kernel is None:
        return None
    need(sym.eq(x.dims[2], sym.product(_windows(need, tuple(size), kernel, attrs) or [])))
    return x.dims[0], sym.floordiv(x.dims[1], sym.product(kernel)), *size


def solved(need: Need, dims: Dims, shape: Sequence[Sym]) -> list[Sym]:
    """The shape with its -1 worked out."""
    count, rest = sym.product(dims), sym.product(size for size in shape if size != -1)
    if -1 not in shape:
        need(sym.eq(count, rest))
        return list(shape)
    need(sym.gt(rest, 0))
    left = list(dims)
    others = [size for size in shape if size != -1 and (size not in left or left.remove(size))]  # type: ignore[func-returns-value]
    count, rest = sym.product(left), sym.product(others)
    if rest == 0:
        return [0 if size == -1 else size for size in shape]
    need(sym.eq(sym.mod(count, rest), 0))
    return [sym.floordiv(count, rest) if size == -1 else size for size in shape]


@sizes("Reshape")
def _reshape(need: Need, x: Term, shape: Term, *, allowzero: int = 0) -> Shape:
    if (target := shape.listed()) is None:
        return [None] * shape.dims[0]
    return solved(need, x.dims, [x.dims[i] if size == 0 and not allowzero else size for i, size in enumerate(target)])


@sizes("Flatten")
def _flatten(need: Need, x: Term, *, axis: int = 1) -> Shape:
    return sym.product(x.dims[:axis]), sym.product(x.dims[axis:])


@sizes("Squeeze")
def _squeeze(need: Need, x: Term, axes: Term | None = None) -> Shape:
    if (gone := _axes(axes, x.rank)) is None:
        return None
    need(sym.all_of(*(sym.eq(x.dims[axis], 1) for axis in gone)))
    return [size for axis, size in enumerate(x.dims) if axis not in gone]


@sizes("Unsqueeze")
def _unsqueeze(need: Need, x: Term, axes: Term) -> Shape:
    rank, rest = x.rank + sym.product(axes.dims), iter(x.dims)
    new = _axes(axes, rank)
    return new and [1 if axis in new else next(rest) for axis in range(rank)]


@sizes("Transpose")
def _transpose(need: Need, x: Term, *, perm: Sequence[int] | None = None) -> Shape:
    return x.dims[::-1] if perm is None else [x.dims[axis] for axis in perm]


@sizes("Concat")
def _concat(need: Need, *parts: Term, axis: int) -> Shape:
    columns = enumerate(zip(*(part.dims for part in parts)))
    return [sym.total(*column) if i == axis % parts[0].rank else _agreed(need, *column) for i, column in columns]


def clamped(index: Sym, size: Sym) -> Sym:
    """A slice's bound as a position from 0 to `size`."""
    if index == 0 or (not isinstance(index, Expr) and abs(index) >= 2**62):
        return size if index > 0 else 0
    return sym.where(sym.lt(index, 0), sym.maximum(sym.add(index, size), 0), sym.minimum(index, size))


def slice_length(size: Sym, start: Sym, end: Sym, step: Sym) -> Sym:
    first = start if sym.bounds(start)[0] >= 0 else clamped(start, size)
    span = sym.sub(clamped(end, size), first)
    return sym.ceildiv(span, step) if first == 0 else sym.maximum(sym.ceildiv(span, step), 0)


@sizes("Slice")
def _slice(need: Need, x: Term, starts: Term, ends: Term, axes: Term | None = None, steps: Term | None = None) -> Shape:
    count, result = starts.dims[0], list(x.dims)
    columns = [starts.listed(), ends.listed(), steps.listed() if steps else [1] * count]
    for axis, start, end, step in zip(
        _axes(axes, x.rank) or range(count), *(each or [None] * count for each in columns)
    ):
        if None not in (start, end, step) and sym.bounds(step)[0] >= 0:
            result[axis] = slice_length(result[axis], start, end, step)
        elif (start, end, step) != (-1, -END, -1):
            result[axis] = None
    return result


@sizes("Pad")
def _pad(
    need: Need, x: Term, pads: Term, value: Any = None, axes: Term | None = None, *, mode: str = "constant"
) -> Shape:
    if (amounts := pads.listed()) is None or axes is not None:
        return None
    for size, amount in zip(x.dims * 2, amounts):
        if mode == "reflect" and amount != 0:
            need(sym.lt(amount, size))
    return [sym.total(size, amounts[i], amounts[i + x.rank]) for i, size in enumerate(x.dims)]


@sizes("Expand")
def _expand(need: Need, x: Term, shape: Term) -> Shape:
    return None if (target := shape.listed()) is None else broadcast(need, x.dims, target)


@sizes("Tile")
def _tile(need: Need, x: Term, repeats: Term) -> Shape:
    return None if (counts := repeats.listed()) is None else list(map(sym.mul, x.dims, counts))


@sizes("ConstantOfShape")
def _filled(need: Need, shape: Term, **_: Any) -> Shape:
    return shape.listed()


@sizes("Range")
def _range(need: Need, start: Term, limit: Term, delta: Term) -> Shape:
    if start.content is None or limit.content is None or delta.content is None:
        return [None]
    span, step = sym.sub(limit.content.item(), start.content.item()), delta.content.item()
    return [span if step == 1 and start.content.item() == 0 and start.dtype.is_integer() else range_length(span, step)]


def range_length(span: Sym, step: Sym) -> Sym:
    return sym.maximum(
        sym.ceil(sym.div(span, step)) if type(step) is not int or step > 0 else sym.ceil(sym.div(sym.neg(span), -step)),
        0,
    )


def _highest(indices: Term) -> Sym | None:
    """The largest index, where the indices are sizes or count upwards."""
    while indices.node.op in ("Reshape", "Unsqueeze", "Expand", "Cast", "Tile"):
        indices = indices.source
    if indices.node.op == "Range" and all(each and each.content is not None for each in indices.node.inputs):
        _, limit, delta = (each.content.item() for each in indices.node.inputs)  # type: ignore[union-attr]
        return sym.sub(limit, 1) if delta == 1 else None
    if indices.fixed is not None and indices.fixed.size:
        return int(max(indices.fixed.max(), -1 - indices.fixed.min()))
    return indices.content.item() if indices.content is not None and indices.content.size == 1 else None


@sizes("Gather")
def _gather(need: Need, x: Term, indices: Term, *, axis: int = 0) -> Shape:
    axis %= x.rank
    if (highest := _highest(indices)) is not None:
        need(sym.lt(highest, x.dims[axis]))
    return *x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]


@sizes("GatherElements")
def _gather_elements(need: Need, x: Term, indices: Term, *, axis: int = 0) -> Shape:
    need(sym.all_of(*(sym.le(indices.dims[i], x.dims[i]) for i in range(x.rank) if i != axis % x.rank)))
    return indices.dims


@sizes("GatherND")
def _gather_nd(need: Need, x: Term, indices: Term, *, batch_dims: int = 0) -> Shape:
    return *indices.dims[:-1], *x.dims[batch_dims + indices.dims[-1] :]


@sizes(
    *(f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"))
)
def _reduce(
    need: Need, x: Term, axes: Term | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Shape:
    if axes is not None and axes.fixed is None:
        return None
    gone = _axes(axes, max(x.rank, 1)) or ([] if noop_with_empty_axes else range(x.rank))
    return [1 if axis in gone else size for axis, size in enumerate(x.dims) if keepdims or axis not in gone]


@sizes("ArgMax", "ArgMin")
def _arg(need: Need, x: Term, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Shape:
    need(sym.gt(x.dims[axis], 0))
    return [1 if i == axis % x.rank else size for i, size in enumerate(x.dims) if keepdims or i != axis % x.rank]


@sizes("TopK")
def _top_k(need: Need, x: Term, k: Term, *, axis: int = -1, **_: Any) -> Shape:
    count = None if k.content is None else k.content.item()
    if count is not None:
        need(sym.le(count, x.dims[axis]))
    return [count if i == axis % x.rank else size for i, size in enumerate(x.dims)]
