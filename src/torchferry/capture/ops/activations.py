"""Activation functions and dropout. Those that are one ONNX operator with no attributes are in `elementwise.py`."""

from __future__ import annotations

import torch
from torch import Tensor

from torchferry.capture.ir.builder import GraphBuilder, RandomOperator
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.elementwise import clamp, maximum
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes.expr import Expr, Sym

_SOFTPLUS_IS_LINEAR = 20  # From here on, softplus(x) is within 3e-9 of x.


@translates("relu")
def relu(op: GraphBuilder, x: Value) -> Value:
    return op.Relu(x) if x.dtype.is_floating_point() else maximum(op, x, 0)


@translates("relu6")
def relu6(op: GraphBuilder, x: Value) -> Value:
    return clamp(op, x, 0, 6)


@translates("leaky_relu")
def leaky_relu(op: GraphBuilder, x: Value, slope: Sym) -> Value:
    if isinstance(slope, Expr):  # An attribute cannot be computed.
        return op.Where(op.Greater(x, 0), x, op.Mul(x, slope))
    return op.LeakyRelu(x, alpha=float(slope))


@translates("prelu")
def prelu(op: GraphBuilder, x: Value, slope: Value) -> Value:
    """PyTorch has a slope for each channel, where ONNX broadcasts the slopes from the last axis."""
    per_channel = [-1, *[1] * (x.rank - 2)] if x.rank else []
    return op.PRelu(x, op.reshape(slope, per_channel))


@decomposition("rrelu")
def rrelu(x: Tensor, lower: float, upper: float, training: bool, generator: torch.Generator | None) -> Tensor:
    if training:
        return torch.where(x >= 0, x, x * torch.empty_like(x).uniform_(lower, upper, generator=generator))
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


@translates("elu")
def elu(op: GraphBuilder, x: Value, alpha: Sym, scale: Sym, input_scale: Sym) -> Value | None:
    if input_scale != 1:
        return None
    if isinstance(alpha, Expr):
        return op.Mul(op.Where(op.Greater(x, 0), x, op.Mul(op.Elu(x), alpha)), scale)
    return op.Mul(op.Elu(x, alpha=float(alpha)), scale)


@translates("silu")
def silu(op: GraphBuilder, x: Value) -> Value:
    return op.Mul(x, op.Sigmoid(x))


@translates("hardsigmoid")
def hardsigmoid(op: GraphBuilder, x: Value) -> Value:
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@translates("gelu")
def gelu(op: GraphBuilder, x: Value, *, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@translates("softplus")
def softplus(op: GraphBuilder, x: Value, beta: Sym, threshold: Sym) -> Value:
    """Above `threshold` PyTorch returns x itself, which needs a Where only if the difference would show."""
    scaled = op.Mul(x, beta)
    smooth = op.Div(op.Softplus(scaled), beta)
    if not isinstance(threshold, Expr) and threshold >= _SOFTPLUS_IS_LINEAR:
        return smooth
    return op.Where(op.Greater(scaled, threshold), x, smooth)


@translates("log_sigmoid")
def log_sigmoid(op: GraphBuilder, x: Value) -> Value:
    return op.Neg(op.Softplus(op.Neg(x)))


@decomposition("logit", "special_logit")
def logit(x: Tensor, eps: float | None) -> Tensor:
    if eps is not None:
        x = torch.where(x < eps, eps, x.clamp_max(1 - eps))
    return (x / (1 - x)).log()


@decomposition("glu")
def glu(x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@translates("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(op: GraphBuilder, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise RandomOperator
    return x
