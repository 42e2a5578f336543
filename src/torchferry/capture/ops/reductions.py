"""Sums, extremes, statistics and distances."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import elementwise
from torchferry.capture.ops.elementwise import INT32
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import is_data_dependent


def _axes(rank: int, dim: Any) -> list[int]:
    """No axis means all of them."""
    listed = [dim] if isinstance(dim, int) else dim or range(rank)
    return [axis % rank for axis in listed] if rank else []


def reduce(op: GraphBuilder, op_type: str, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    for size in (x.dims[axis] for axis in _axes(x.rank, dim) if op_type in ("ReduceMax", "ReduceMin")):
        op.require(not is_data_dependent(size) or sym.gt(size, 0))
    return op.call(op_type, x, _axes(x.rank, dim), keepdims=keepdim) if x.rank else x


def orderable(op: GraphBuilder, x: Value) -> Value:
    """Runtimes compare no bools and few narrow integers."""
    return x if x.dtype.is_floating_point() or x.dtype == INT64 else op.cast(x, INT32)


def _in_result_type(op_type: str) -> Callable[..., Value]:
    return lambda op, x, *axes, **_: reduce(op, op_type, op.cast(x), *axes)


translates("sum")(_in_result_type("ReduceSum"))
translates("prod")(_in_result_type("ReduceProd"))
translates("logsumexp")(_in_result_type("ReduceLogSumExp"))
translates("amax")(lambda op, x, *axes: reduce(op, "ReduceMax", orderable(op, x), *axes))
translates("amin")(lambda op, x, *axes: reduce(op, "ReduceMin", orderable(op, x), *axes))


@translates("mean")
def mean(op: GraphBuilder, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    count = sym.product(x.dims[axis] for axis in _axes(x.rank, dim))
    if is_data_dependent(count) or count == 0:  # the mean of nothing is NaN, where runtimes give zero
        return op.Div(reduce(op, "ReduceSum", op.cast(x), dim, keepdim), count)
    return reduce(op, "ReduceMean", op.cast(x), dim, keepdim)


@decomposition("logaddexp")
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + torch.where(a == b, 0, -(a - b).abs()).exp().log1p()


decomposition("logaddexp2")(lambda a, b: logaddexp(a * math.log(2), b * math.log(2)) / math.log(2))


def _count(op: GraphBuilder, truths: Value, dim: Any, keepdim: bool) -> Value:
    return op.cast(truths, INT64) if dim == [] else reduce(op, "ReduceSum", op.cast(truths, INT64), dim, keepdim)


@translates("any")
def any_(op: GraphBuilder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return op.Greater(_count(op, op.cast(x, BOOL), dim, keepdim), 0)


@translates("all")
def all_(op: GraphBuilder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return op.Equal(_count(op, op.Not(op.cast(x, BOOL)), dim, keepdim), 0)


def _place_of(op_type: str) -> Callable[..., Value]:
    def rule(op: GraphBuilder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is not None and x.rank:
            op.require(not is_data_dependent(x.dims[dim]) or sym.gt(x.dims[dim], 0))
            return op.call(op_type, orderable(op, x), axis=dim % x.rank, keepdims=keepdim)
        return op.reshape(rule(op, op.reshape(x, [-1]), 0), [1] * x.rank * keepdim)

    return rule


def _extreme(kind: str, pairwise: Callable[..., Value]) -> Callable[..., Any]:
    def rule(op: GraphBuilder, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Value):
            return pairwise(op, x, dim)
        values = reduce(op, f"Reduce{kind}", orderable(op, x), dim, keepdim)
        return values if dim is None else [values, _place_of(f"Arg{kind}")(op, x, dim, keepdim)]

    return rule


translates("argmax")(_place_of("ArgMax"))
translates("argmin")(_place_of("ArgMin"))
translates("max")(_extreme("Max", elementwise.maximum))
translates("min")(_extreme("Min", elementwise.minimum))


def _softmax(op_type: str) -> Callable[..., Value]:
    def rule(op: GraphBuilder, x: Value, dim: int, *_: Any) -> Value:
        return op.reshape(op.call(op_type, op.reshape(op.cast(x), x.dims or [1]), axis=dim), x.dims)

    return rule


translates("softmax", "_softmax")(_softmax("Softmax"))
translates("log_softmax", "_log_softmax")(_softmax("LogSoftmax"))


@decomposition("var_mean")
def var_mean(x: Tensor, *given: Any, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    dim = given[0] if given and not isinstance(given[0], bool) else None
    if given and isinstance(given[-1], bool):  # the older overloads: (unbiased) and (dim, unbiased, keepdim)
        correction, keepdim = (given[0], False) if len(given) == 1 else given[1:]
    axes = _axes(x.dim(), dim)
    count = math.prod(x.shape[axis] for axis in axes)
    distances = x - x.mean(axes, True)
    squares = (distances.abs() if x.is_complex() else distances).square().sum(axes, keepdim)
    return squares / torch.sym_max(count - (1 if correction is None else correction), 0), x.mean(axes, keepdim)


@decomposition("std_mean")
def std_mean(x: Tensor, *given: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(x, *given, **options)
    return variance.sqrt(), mean


decomposition("var")(lambda *given, **options: var_mean(*given, **options)[0])
decomposition("std")(lambda *given, **options: std_mean(*given, **options)[0])


@translates("linalg_vector_norm", "norm")
def vector_norm(
    op: GraphBuilder, x: Value, order: Any = None, dim: Any = None, keepdim: bool = False, **_: Any
) -> Value:
    x, order = op.cast(x), 2 if order is None else order
    if order in (1, 2) and x.rank:
        return reduce(op, f"ReduceL{int(order)}", x, dim, keepdim)
    if math.isinf(order):
        return reduce(op, "ReduceMax" if order > 0 else "ReduceMin", op.Abs(x), dim, keepdim)
    if order == 0:
        return reduce(op, "ReduceSum", op.cast(op.cast(x, BOOL)), dim, keepdim)
    return op.Pow(reduce(op, "ReduceSum", op.Pow(op.Abs(x), op.cast(order)), dim, keepdim), op.cast(1 / order))


@decomposition("cosine_similarity")
def cosine_similarity(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    a, b = (x / torch.linalg.vector_norm(x, 2, dim, True).clamp_min(eps) for x in torch.broadcast_tensors(a, b))
    return (a * b).sum(dim)


@decomposition("cdist", "_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@decomposition("pdist", "_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    rows = torch.arange(x.shape[0], device=x.device)
    return cdist(x, x, p)[rows[:, None] < rows]


def _loss(errors: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, target: Tensor, reduction: int, *options: Any) -> Tensor:
        each = errors(x - target, *options)
        return each.mean() if reduction == 1 else each.sum() if reduction == 2 else each

    return reduced


decomposition("mse_loss")(_loss(torch.square))
decomposition("l1_loss")(_loss(torch.abs))
