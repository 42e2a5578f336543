"""Sums, extremes, softmax, statistics, norms and distances."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import elementwise
from torchferry.capture.ops.elementwise import INT32
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym, is_data_dependent

#: The `dim` argument of a reduction.
Dim = int | Sequence[int] | None


def _reduced_axes(rank: int, dim: Dim) -> list[int]:
    """Returns the axes that `dim` names, counted from the front. None and an empty list mean all the axes."""
    if rank == 0:
        return []
    if isinstance(dim, int):
        return [dim % rank]
    if not dim:
        return list(range(rank))
    return [axis % rank for axis in dim]


def _require_nonempty(op: GraphBuilder, size: Sym) -> None:
    """Notes that a data-dependent size is not zero, since PyTorch raises on the maximum or minimum of nothing."""
    op.require(not is_data_dependent(size) or sym.gt(size, 0))


def _reduce(op: GraphBuilder, op_type: str, x: Value, dim: Dim = None, keepdim: bool = False) -> Value:
    if x.rank == 0:
        return x
    axes = _reduced_axes(x.rank, dim)
    if op_type in ("ReduceMax", "ReduceMin"):
        for axis in axes:
            _require_nonempty(op, x.dims[axis])
    return op.call(op_type, x, axes, keepdims=keepdim)


def orderable(op: GraphBuilder, x: Value) -> Value:
    """Casts `x` to a type that runtimes can compare. They compare no bools and few of the small integer types."""
    if x.dtype.is_floating_point() or x.dtype.bitwidth == 64:
        return x
    return op.cast(x, INT64 if x.dtype == ir.DataType.UINT32 else INT32)


def _accumulate(op_type: str, op: GraphBuilder, x: Value, dim: Dim = None, keepdim: bool = False, **_: Any) -> Value:
    """Reduces in the result's dtype, so that a sum of bools, for example, counts them."""
    return _reduce(op, op_type, op.cast(x), dim, keepdim)


translates("sum")(functools.partial(_accumulate, "ReduceSum"))
translates("prod")(functools.partial(_accumulate, "ReduceProd"))


@translates("logsumexp")
def logsumexp(op: GraphBuilder, x: Value, dim: Dim = None, keepdim: bool = False) -> Value:
    """Takes the maximum off here. ONNX Runtime's ReduceLogSumExp does not if a row begins with minus infinity."""
    x = op.cast(x)
    if x.rank == 0 or 0 in x.dims or not x.dtype.is_floating_point():
        return _reduce(op, "ReduceLogSumExp", x, dim, keepdim)
    axes = _reduced_axes(x.rank, dim)
    largest = float(x.dtype.max)
    shift = op.Clip(op.ReduceMax(x, axes), -largest, largest)
    result = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(x, shift)), axes)), shift)
    return result if keepdim else op.Squeeze(result, axes)


@translates("mean")
def mean(op: GraphBuilder, x: Value, dim: Dim = None, keepdim: bool = False, **_: Any) -> Value:
    count = sym.product(x.dims[axis] for axis in _reduced_axes(x.rank, dim))
    if is_data_dependent(count) or count == 0:  # The mean of nothing is NaN, where runtimes give zero.
        return op.Div(_reduce(op, "ReduceSum", op.cast(x), dim, keepdim), count)
    return _reduce(op, "ReduceMean", op.cast(x), dim, keepdim)


@decomposition("logaddexp")
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """The test for equality is there for two infinities of one sign, whose difference is NaN."""
    return torch.maximum(a, b) + torch.where(a == b, 0, -(a - b).abs()).exp().log1p()


@decomposition("logaddexp2")
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


def _count_true(op: GraphBuilder, mask: Value, dim: Dim, keepdim: bool) -> Value:
    ones = op.cast(mask, INT64)
    if dim == []:  # For `any` and `all`, unlike other reductions, an empty list means no axis.
        return ones
    return _reduce(op, "ReduceSum", ones, dim, keepdim)


@translates("any")
def any_(op: GraphBuilder, x: Value, dim: Dim = None, keepdim: bool = False) -> Value:
    return op.Greater(_count_true(op, op.cast(x, BOOL), dim, keepdim), 0)


@translates("all")
def all_(op: GraphBuilder, x: Value, dim: Dim = None, keepdim: bool = False) -> Value:
    return op.Equal(_count_true(op, op.Not(op.cast(x, BOOL)), dim, keepdim), 0)


@translates("amax")
def amax(op: GraphBuilder, x: Value, dim: Dim, keepdim: bool) -> Value:
    return _reduce(op, "ReduceMax", orderable(op, x), dim, keepdim)


@translates("amin")
def amin(op: GraphBuilder, x: Value, dim: Dim, keepdim: bool) -> Value:
    return _reduce(op, "ReduceMin", orderable(op, x), dim, keepdim)


def _index_of_extreme(op_type: str, op: GraphBuilder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or x.rank == 0:
        flat_index = _index_of_extreme(op_type, op, op.reshape(x, [-1]), 0)
        return op.reshape(flat_index, [1] * x.rank if keepdim else [])
    _require_nonempty(op, x.dims[dim])
    return op.call(op_type, orderable(op, x), axis=dim % x.rank, keepdims=keepdim)


translates("argmax")(functools.partial(_index_of_extreme, "ArgMax"))
translates("argmin")(functools.partial(_index_of_extreme, "ArgMin"))


def _extreme_rule(reduce_op_type: str, index_op_type: str, of_two: Callable[..., Value]) -> Callable[..., Any]:
    """Makes the rule for the three overloads of `max` or `min`: of two tensors, of all elements, and along an axis."""

    def rule(op: GraphBuilder, x: Value, dim: Value | int | None = None, keepdim: bool = False) -> Value | list[Value]:
        if isinstance(dim, Value):
            return of_two(op, x, dim)
        values = _reduce(op, reduce_op_type, orderable(op, x), dim, keepdim)
        if dim is None:
            return values
        return [values, _index_of_extreme(index_op_type, op, x, dim, keepdim)]

    return rule


translates("max")(_extreme_rule("ReduceMax", "ArgMax", elementwise.maximum))
translates("min")(_extreme_rule("ReduceMin", "ArgMin", elementwise.minimum))


def _softmax(op_type: str, op: GraphBuilder, x: Value, dim: int, *_: Any) -> Value:
    at_least_1d = op.reshape(op.cast(x), x.dims or [1])
    return op.reshape(op.call(op_type, at_least_1d, axis=dim), x.dims)


translates("softmax", "_softmax")(functools.partial(_softmax, "Softmax"))
translates("log_softmax", "_log_softmax")(functools.partial(_softmax, "LogSoftmax"))


@decomposition("var_mean")
def var_mean(x: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """`args` is (dim), or in the legacy overloads (unbiased) or (dim, unbiased, keepdim)."""
    dim = None
    if len(args) == 3:
        dim, correction, keepdim = args
    elif args and isinstance(args[0], bool):
        correction = args[0]  # As a number, `unbiased` is the correction.
    elif args:
        dim = args[0]
    if correction is None:
        correction = 1
    axes = _reduced_axes(x.dim(), dim)
    count = math.prod(x.shape[axis] for axis in axes)
    deviations = x - x.mean(axes, keepdim=True)
    if x.is_complex():
        deviations = deviations.abs()
    variance = deviations.square().sum(axes, keepdim) / torch.sym_max(count - correction, 0)
    return variance, x.mean(axes, keepdim)


@decomposition("std_mean")
def std_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(x, *args, **kwargs)
    return variance.sqrt(), mean


@decomposition("var")
def var(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return var_mean(x, *args, **kwargs)[0]


@decomposition("std")
def std(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return var(x, *args, **kwargs).sqrt()


@translates("linalg_vector_norm", "norm")
def vector_norm(
    op: GraphBuilder, x: Value, order: float | None = None, dim: Dim = None, keepdim: bool = False, **_: Any
) -> Value:
    x = op.cast(x)
    if order is None:
        order = 2
    order = op.specialize(order)  # Each of 0 and the infinities has a formula of its own.
    if order in (1, 2) and x.rank:
        return _reduce(op, f"ReduceL{int(order)}", x, dim, keepdim)
    if math.isinf(order):
        return _reduce(op, "ReduceMax" if order > 0 else "ReduceMin", op.Abs(x), dim, keepdim)
    if order == 0:
        return _reduce(op, "ReduceSum", op.cast(op.cast(x, BOOL)), dim, keepdim)
    powers = op.Pow(op.Abs(x), op.cast(order))
    return op.Pow(_reduce(op, "ReduceSum", powers, dim, keepdim), op.cast(1 / order))


@decomposition("cosine_similarity")
def cosine_similarity(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    def normalize(x: Tensor) -> Tensor:
        return x / torch.linalg.vector_norm(x, 2, dim, keepdim=True).clamp_min(eps)

    a, b = torch.broadcast_tensors(a, b)
    return (normalize(a) * normalize(b)).sum(dim)


@decomposition("cdist", "_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@decomposition("pdist", "_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    """Returns the distances above the diagonal, row by row."""
    rows = torch.arange(x.shape[0], device=x.device)
    return cdist(x, x, p)[rows[:, None] < rows]
