"""What the operators of statically quantized modules compute, before their result is rounded.

Each *float form* here takes its operator's arguments, with floats in place of quantized tensors. It ignores the
result's scale and zero point, which `tracer/quantized_tensors.py` reads from the real result. An aten operator that
also takes floats, such as `max_pool2d`, is its own float form and needs no entry.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchferry.compat import packed_weights

FloatForm = Callable[..., Tensor]


def _linear(x: Tensor, packed: Any, *_: Any) -> Tensor:
    weight, bias = packed_weights.unpack_linear(packed)
    return functional.linear(x, weight.dequantize(), bias)


def _convolution(rank: int, x: Tensor, packed: Any, *_: Any) -> Tensor:
    """A 1-D layer is packed as a 2-D one of height 1."""
    weight, bias = packed_weights.unpack_convolution(packed, rank)
    stride, padding, dilation, output_padding = (
        sizes[-rank:] for sizes in (packed.stride(), packed.padding(), packed.dilation(), packed.output_padding())
    )
    return torch.convolution(
        x, weight.dequantize(), bias, stride, padding, dilation, packed.transpose(), output_padding, packed.groups()
    )


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float, *_: Any) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
    return functional.instance_norm(x, weight=weight, bias=bias, eps=eps)


def _elu(x: Tensor, _scale: float, _zero_point: int, alpha: float, scale: float, input_scale: float) -> Tensor:
    return torch.ops.aten.elu(x, alpha, scale, input_scale)


def _then_relu(form: FloatForm) -> FloatForm:
    return lambda *args: form(*args).relu()


def _cat(tensors: Sequence[Tensor], dim: int, *_: Any) -> Tensor:
    return torch.cat(list(tensors), dim)


_WITH_RELU_VARIANT: dict[str, FloatForm] = {
    "add": lambda a, b, *_: a + b,
    "mul": lambda a, b, *_: a * b,
    "add_scalar": lambda a, b: a + b,
    "mul_scalar": lambda a, b: a * b,
    "cat": _cat,
    "linear": _linear,
    "conv2d_add": lambda x, other, packed, *_: _convolution(2, x, packed) + other,
    **{f"conv{rank}d": functools.partial(_convolution, rank) for rank in (1, 2, 3)},
    **dict.fromkeys(["batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"], _batch_norm),
}

_FORMS: dict[str, FloatForm] = {
    **_WITH_RELU_VARIANT,
    **{f"{name}_relu": _then_relu(form) for name, form in _WITH_RELU_VARIANT.items()},
    **{f"conv_transpose{rank}d": functools.partial(_convolution, rank) for rank in (1, 2, 3)},
    "linear_tanh": lambda x, packed, *_: _linear(x, packed).tanh(),
    "linear_leaky_relu": lambda x, packed, _scale, _zero_point, slope: functional.leaky_relu(_linear(x, packed), slope),
    "matmul": lambda a, b, *_: a @ b,
    "softmax": lambda x, dim, *_: x.softmax(dim),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "hardswish": lambda x, *_: functional.hardswish(x),
    "relu6": lambda x, _: functional.relu6(x),
    "leaky_relu": lambda x, slope, *_: functional.leaky_relu(x, slope),
    "elu": _elu,
    "celu": lambda x, _scale, _zero_point, alpha: functional.celu(x, alpha),
    "prelu": lambda x, weight, *_: functional.prelu(x, weight),
    "clamp": torch.clamp,
    "threshold": torch.threshold,
    "max_pool1d": torch.max_pool1d,
    "max_pool2d": torch.max_pool2d,
    "layer_norm": lambda x, shape, weight, bias, eps, *_: functional.layer_norm(x, shape, weight, bias, eps),
    "group_norm": lambda x, groups, weight, bias, eps, *_: functional.group_norm(x, groups, weight, bias, eps),
    "instance_norm": _instance_norm,
}

#: By the name of the operator.
FLOAT_FORMS: dict[str, FloatForm] = {
    **{f"quantized::{name}": form for name, form in _FORMS.items()},
    **{f"quantized_max_pool{rank}d": getattr(torch, f"max_pool{rank}d") for rank in (1, 2, 3)},
    "quantized_batch_norm": _batch_norm,
}
