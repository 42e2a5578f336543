"""Symbolic shape inference: the sizes of each operator's result, and the shape constraints that it needs.

ONNX's own inference can pass a named size through, but cannot compute with it. The model, however, reads sizes and
branches on them, so each has to be an expression in the sizes of the inputs. For a Conv with a 3-wide kernel, stride 2
and no padding, on `x` of shape [n, c, w] and a weight of shape [8, 4, 3], the rule gives:

    sizes         [n, 8, (w - 3) // 2 + 1]
    constraints   c == 4, and at least one window fits

A rule has its operator's signature, after `require`, which reports a constraint. The sizes that it returns are right
for every input that meets those constraints. Where it cannot tell one size, it gives None for it, which becomes an
unbacked size. Where it cannot tell at all, it returns None, and the builder asks ONNX's inference.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchferry.capture.ir.shape_arithmetic import (
    END,
    Require,
    broadcast,
    broadcast_size,
    is_nonnegative,
    range_length,
    require_broadcasts_to,
    resolve_reshape,
    slice_length,
    unify,
    window_counts,
)
from torchferry.capture.ir.values import Value
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym

Shape = Sequence[Sym] | None
Rule = Callable[..., Shape]

#: The rule for each ONNX operator that has one.
RULES: dict[str, Rule] = {}


def infers_shape(*op_types: str) -> Callable[[Rule], Rule]:
    """Registers the decorated function as the rule for these operators."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _axes(axes: Value | None, rank: int) -> list[int] | None:
    """An `axes` input as nonnegative ints. It is None if the input is absent or not constant."""
    if axes is None or axes.const_value is None:
        return None
    return [axis % rank for axis in axes.const_value.reshape(-1).tolist()]


def _reduced(x: Value, axes: Sequence[int], keepdims: int) -> Shape:
    if keepdims:
        return [1 if axis in axes else size for axis, size in enumerate(x.dims)]
    return [size for axis, size in enumerate(x.dims) if axis not in axes]


@infers_shape(
    *"""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh CumSum Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Hardmax Identity IsInf IsNaN LRN LeakyRelu Log LogSoftmax Mish Neg Not PRelu Reciprocal Relu
    Roll Round ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh
    ThresholdedRelu Trilu""".split()  # noqa: SIM905
)
def _same_as_input(require: Require, x: Value, *_: Any, **__: Any) -> Shape:
    return x.dims


@infers_shape("BatchNormalization", "InstanceNormalization", "GroupNorm")
def _per_channel(require: Require, x: Value, scale: Value, *_: Any, **__: Any) -> Shape:
    return x.dims[0], unify(require, x.dims[1], scale.dims[0]), *x.dims[2:]


@infers_shape("LayerNormalization", "RMSNorm")
def _per_feature(require: Require, x: Value, scale: Value, *_: Any, **__: Any) -> Shape:
    first_axis = x.rank - scale.rank
    normalized = [unify(require, size, scale_size) for size, scale_size in zip(x.dims[first_axis:], scale.dims)]
    return *x.dims[:first_axis], *normalized


@infers_shape(
    *"""Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or Pow Sub Sum Where Xor""".split()  # noqa: SIM905
)
def _elementwise(require: Require, *inputs: Value, **_: Any) -> Shape:
    return broadcast(require, *(x.dims for x in inputs))


@infers_shape("MatMul")
def _matmul(require: Require, a: Value, b: Value) -> Shape:
    """An operand that is a vector gives the result no axis of rows, or of columns."""
    require(sym.eq(a.dims[-1], b.dims[-min(2, b.rank)]))
    batch = broadcast(require, a.dims[:-2], b.dims[:-2])
    rows = a.dims[-2:-1]
    columns = b.dims[-1:] if b.rank > 1 else ()
    return *batch, *rows, *columns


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
        require_broadcasts_to(require, mask.dims, (*batch, q.dims[-2], k.dims[-2]))
    return *batch, q.dims[-2], v.dims[-1]


@infers_shape("Einsum")
def _einsum(require: Require, *inputs: Value, equation: str) -> Shape:
    if "." in equation or "->" not in equation:
        return None
    input_labels, output_labels = equation.replace(" ", "").split("->")
    sizes: dict[str, Sym] = {}
    for labels, x in zip(input_labels.split(","), inputs):
        for label, size in zip(labels, x.dims):
            sizes[label] = broadcast_size(require, sizes.get(label, 1), size)
    return [sizes[label] for label in output_labels]


def _spatial_sizes(require: Require, x: Value, kernel: Sequence[Sym], attrs: dict[str, Any]) -> list[Sym]:
    counts = window_counts(require, x.dims[2:], kernel, attrs)
    return [None] * (x.rank - 2) if counts is None else counts


@infers_shape("Conv")
def _conv(
    require: Require, x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any
) -> Shape:
    require(sym.eq(x.dims[1], sym.mul(weight.dims[1], group)))
    return x.dims[0], weight.dims[0], *_spatial_sizes(require, x, weight.dims[2:], attrs)


@infers_shape("ConvTranspose")
def _conv_transpose(
    require: Require, x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any
) -> Shape:
    if not {"strides", "pads", "dilations", "output_padding"} <= attrs.keys():
        return None
    require(sym.eq(x.dims[1], weight.dims[0]))
    result = [x.dims[0], sym.mul(weight.dims[1], group)]
    for axis, (size, kernel) in enumerate(zip(x.dims[2:], weight.dims[2:])):
        padding = attrs["pads"][axis] + attrs["pads"][axis + x.rank - 2]
        last_start = sym.mul(sym.sub(size, 1), attrs["strides"][axis])
        kernel_reach = sym.mul(sym.sub(kernel, 1), attrs["dilations"][axis])
        result.append(sym.total(last_start, kernel_reach, attrs["output_padding"][axis] + 1 - padding))
        require(sym.gt(result[-1], 0))
    return result


@infers_shape("DeformConv")
def _deform_conv(require: Require, x: Value, weight: Value, offset: Value, *_: Any, **attrs: Any) -> Shape:
    counts = window_counts(require, x.dims[2:], weight.dims[2:], attrs) or []
    batch = unify(require, x.dims[0], offset.dims[0])
    spatial = [unify(require, count, offset_size) for count, offset_size in zip(counts, offset.dims[2:])]
    return batch, weight.dims[0], *spatial


@infers_shape("MaxPool", "AveragePool", "LpPool")
def _pool(require: Require, x: Value, *, kernel_shape: Sequence[int], **attrs: Any) -> Shape:
    return *x.dims[:2], *_spatial_sizes(require, x, kernel_shape, attrs)


@infers_shape("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(require: Require, x: Value) -> Shape:
    return *x.dims[:2], *[1] * (x.rank - 2)


@infers_shape("Resize")
def _resize(
    require: Require, x: Value, roi: Any = None, scales: Value | None = None, sizes: Value | None = None, **attrs: Any
) -> Shape:
    if "axes" in attrs:
        return None
    if sizes is not None:
        return sizes.as_list()
    factors = None if scales is None else scales.as_list()
    if factors is None:
        return None
    return [sym.floor(sym.mul(size, factor)) for size, factor in zip(x.dims, factors)]


@infers_shape("GridSample")
def _grid_sample(require: Require, x: Value, grid: Value, **_: Any) -> Shape:
    return unify(require, x.dims[0], grid.dims[0]), x.dims[1], *grid.dims[1:-1]


@infers_shape("DepthToSpace")
def _depth_to_space(require: Require, x: Value, *, blocksize: int, **_: Any) -> Shape:
    return x.dims[0], sym.floordiv(x.dims[1], blocksize**2), *(sym.mul(size, blocksize) for size in x.dims[2:])


@infers_shape("Col2Im")
def _col2im(require: Require, x: Value, image_shape: Value, block_shape: Value, **attrs: Any) -> Shape:
    image = image_shape.as_list()
    kernel = block_shape.as_list()
    if image is None or kernel is None:
        return None
    counts = window_counts(require, tuple(image), kernel, attrs) or []
    require(sym.eq(x.dims[2], sym.product(counts)))
    return x.dims[0], sym.floordiv(x.dims[1], sym.product(kernel)), *image


@infers_shape("Reshape")
def _reshape(require: Require, x: Value, shape: Value, *, allowzero: int = 0) -> Shape:
    target = shape.as_list()
    if target is None:
        return [None] * shape.dims[0]
    if not allowzero:
        target = [x.dims[axis] if size == 0 else size for axis, size in enumerate(target)]
    return resolve_reshape(require, x.dims, target)


@infers_shape("Flatten")
def _flatten(require: Require, x: Value, *, axis: int = 1) -> Shape:
    return sym.product(x.dims[:axis]), sym.product(x.dims[axis:])


@infers_shape("Squeeze")
def _squeeze(require: Require, x: Value, axes: Value | None = None) -> Shape:
    removed = _axes(axes, x.rank)
    if removed is None:
        return None
    require(sym.all_of(*(sym.eq(x.dims[axis], 1) for axis in removed)))
    return _reduced(x, removed, keepdims=0)


@infers_shape("Unsqueeze")
def _unsqueeze(require: Require, x: Value, axes: Value) -> Shape:
    rank = x.rank + sym.product(axes.dims)
    inserted = _axes(axes, rank)
    if inserted is None:
        return None
    old_sizes = iter(x.dims)
    return [1 if axis in inserted else next(old_sizes) for axis in range(rank)]


@infers_shape("Transpose")
def _transpose(require: Require, x: Value, *, perm: Sequence[int] | None = None) -> Shape:
    return x.dims[::-1] if perm is None else [x.dims[axis] for axis in perm]


@infers_shape("Concat")
def _concat(require: Require, *parts: Value, axis: int) -> Shape:
    result = []
    for index, sizes in enumerate(zip(*(part.dims for part in parts))):
        if index == axis % parts[0].rank:
            result.append(sym.total(*sizes))
        else:
            result.append(unify(require, *sizes))
    return result


@infers_shape("Slice")
def _slice(
    require: Require, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Shape:
    if axes is not None and axes.const_value is None:
        return [None] * x.rank
    count = starts.dims[0]
    unknown = [None] * count
    known_starts = starts.as_list() or unknown
    known_ends = ends.as_list() or unknown
    known_steps = [1] * count if steps is None else steps.as_list() or unknown
    sliced_axes = _axes(axes, x.rank) or range(count)
    result = list(x.dims)
    for axis, start, end, step in zip(sliced_axes, known_starts, known_ends, known_steps):
        is_reversal = (start, end, step) == (-1, -END, -1)
        if None not in (start, end, step) and is_nonnegative(step):
            result[axis] = slice_length(result[axis], start, end, step)
        elif not is_reversal:
            result[axis] = None
    return result


@infers_shape("Pad")
def _pad(
    require: Require, x: Value, pads: Value, value: Any = None, axes: Value | None = None, *, mode: str = "constant"
) -> Shape:
    amounts = pads.as_list()
    if amounts is None or axes is not None:
        return None
    for size, amount in zip(x.dims * 2, amounts):  # the amounts before each axis, and then those after
        if mode == "reflect" and amount != 0:
            require(sym.lt(amount, size))
    return [sym.total(size, amounts[axis], amounts[axis + x.rank]) for axis, size in enumerate(x.dims)]


@infers_shape("Expand")
def _expand(require: Require, x: Value, shape: Value) -> Shape:
    target = shape.as_list()
    if target is None:
        return None
    return broadcast(require, x.dims, target)


@infers_shape("Tile")
def _tile(require: Require, x: Value, repeats: Value) -> Shape:
    counts = repeats.as_list()
    if counts is None:
        return None
    return [sym.mul(size, count) for size, count in zip(x.dims, counts)]


@infers_shape("ConstantOfShape")
def _constant_of_shape(require: Require, shape: Value, **_: Any) -> Shape:
    return shape.as_list()


@infers_shape("Range")
def _range(require: Require, start: Value, limit: Value, delta: Value) -> Shape:
    if start.content is None or limit.content is None or delta.content is None:
        return [None]
    span = sym.sub(limit.content.item(), start.content.item())
    step = delta.content.item()
    if step == 1 and start.content.item() == 0 and start.dtype.is_integer():
        # The limit is the size of some result, or the end of a `torch.arange`. PyTorch rejects a negative one.
        return [span]
    return [range_length(span, step)]


def _highest_index(indices: Value) -> Sym | None:
    """The highest index, if the indices are a Range with step 1, constants, or a single size.

    A negative constant counts as the index that needs an equally long axis: -3 as 2.
    """
    while indices.node.op in ("Reshape", "Unsqueeze", "Expand", "Cast", "Tile"):
        indices = indices.first_input
    if indices.node.op == "Range":
        bounds = [x.content.item() for x in indices.node.inputs if x is not None and x.content is not None]
        if len(bounds) < 3:
            return None
        _, limit, delta = bounds
        return sym.sub(limit, 1) if delta == 1 else None
    if indices.const_value is not None and indices.const_value.size:
        return int(max(indices.const_value.max(), -1 - indices.const_value.min()))
    if indices.content is not None and indices.content.size == 1:
        return indices.content.item()
    return None


@infers_shape("Gather")
def _gather(require: Require, x: Value, indices: Value, *, axis: int = 0) -> Shape:
    axis %= x.rank
    highest = _highest_index(indices)
    if highest is not None:
        require(sym.lt(highest, x.dims[axis]))
    return *x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]


@infers_shape("GatherElements")
def _gather_elements(require: Require, x: Value, indices: Value, *, axis: int = 0) -> Shape:
    other_axes = [other for other in range(x.rank) if other != axis % x.rank]
    require(sym.all_of(*(sym.le(indices.dims[other], x.dims[other]) for other in other_axes)))
    return indices.dims


@infers_shape("GatherND")
def _gather_nd(require: Require, x: Value, indices: Value, *, batch_dims: int = 0) -> Shape:
    return *indices.dims[:-1], *x.dims[batch_dims + indices.dims[-1] :]


@infers_shape(
    *"""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""".split()  # noqa: SIM905
)
def _reduce(
    require: Require, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Shape:
    if axes is not None and axes.const_value is None:
        return None
    reduced_axes = _axes(axes, max(x.rank, 1))  # a scalar may be reduced over axis 0 or -1
    if reduced_axes:
        return _reduced(x, reduced_axes, keepdims)
    if noop_with_empty_axes:
        return x.dims
    return _reduced(x, range(x.rank), keepdims)


@infers_shape("ArgMax", "ArgMin")
def _arg_extreme(require: Require, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Shape:
    require(sym.gt(x.dims[axis], 0))
    return _reduced(x, [axis % x.rank], keepdims)


@infers_shape("TopK")
def _top_k(require: Require, x: Value, k: Value, *, axis: int = -1, **_: Any) -> Shape:
    count = None
    if k.content is not None:
        count = k.content.item()
        require(sym.le(count, x.dims[axis]))
    return [count if index == axis % x.rank else size for index, size in enumerate(x.dims)]
