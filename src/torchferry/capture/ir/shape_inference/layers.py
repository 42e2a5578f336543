"""Shape rules for element-wise operators, matrix products, and the layers that work on images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.capture.ir.shape_arithmetic import (
    Require,
    broadcast,
    broadcast_size,
    require_broadcasts_to,
    unify,
    window_counts,
)
from torchferry.capture.ir.shape_inference.registry import Shape, infers_shape
from torchferry.capture.ir.values import Value
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym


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


@infers_shape("MatMulInteger")
def _matmul_integer(require: Require, a: Value, b: Value, *_: Any) -> Shape:
    return _matmul(require, a, b)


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
