"""Shape rules for the operators that reduce an axis, or pick its extremes."""

from __future__ import annotations

from typing import Any

from torchferry.capture.ir.shape_arithmetic import (
    Require,
    constant_axes,
    reduced_dims,
)
from torchferry.capture.ir.shape_inference.registry import Shape, infers_shape
from torchferry.capture.ir.values import Value
from torchferry.shapes import algebra as sym


@infers_shape(
    *"""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""".split()  # noqa: SIM905
)
def _reduce(
    require: Require, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Shape:
    if axes is not None and axes.const_value is None:
        return None
    reduced_axes = constant_axes(axes, max(x.rank, 1))  # a scalar may be reduced over axis 0 or -1
    if reduced_axes:
        return reduced_dims(x.dims, reduced_axes, keepdims)
    if noop_with_empty_axes:
        return x.dims
    return reduced_dims(x.dims, range(x.rank), keepdims)


@infers_shape("ArgMax", "ArgMin")
def _arg_extreme(require: Require, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Shape:
    require(sym.gt(x.dims[axis], 0))
    return reduced_dims(x.dims, [axis % x.rank], keepdims)


@infers_shape("TopK")
def _top_k(require: Require, x: Value, k: Value, *, axis: int = -1, **_: Any) -> Shape:
    count = None
    if k.content is not None:
        count = k.content.item()
        require(sym.le(count, x.dims[axis]))
    return [count if index == axis % x.rank else size for index, size in enumerate(x.dims)]
