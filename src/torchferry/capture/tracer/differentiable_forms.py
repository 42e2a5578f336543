"""Other ways to call the torch functions that would lose a symbolic size under autograd or `vmap`.

Their C++ code reads plain sizes, or picks a fused kernel whose backward operator no target has. Each form here takes
the function's arguments, and computes the same with the same gradient. It returns NotImplemented to let the function
run. A form is traced like the model's own code, so autograd differentiates it.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchferry.capture import ops
from torchferry.capture.ops import recurrent
from torchferry.capture.ops.registry import as_list
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.capture.tracer import scale_factors
from torchferry.compat import autograd_private, torch_private

_FORMS: dict[Any, Callable[..., Any]] = {}
#: These split a layer into elementary steps, for `vmap`, forward mode and second derivatives. For a plain backward
#: pass, the layer stays a single operator.
_ELEMENTARY_FORMS: dict[Any, Callable[..., Any]] = {}


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], is_elementary: bool) -> Any:
    """Calls the function's form, or the function itself if it has none that takes these arguments."""
    form = _FORMS.get(function)
    if is_elementary:
        form = _ELEMENTARY_FORMS.get(function, form)
    result = NotImplemented
    if form is not None and _accepts(form, args, kwargs):
        result = form(*args, **kwargs)
    return function(*args, **kwargs) if result is NotImplemented else result


def _accepts(form: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(form).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def _upsample(name: str, x: Tensor, size: Sequence[int] | None, *options: Any) -> Any:
    """Calls the overload that takes the new sizes. The last option is the list of scale factors, or None."""
    if not options or not isinstance(options[-1], list | tuple | None):
        return NotImplemented
    factors = options[-1] or [None] * (x.dim() - 2)
    if size is None:
        size = [torch.sym_int(old * factor) for old, factor in zip(x.shape[2:], factors)]
    return getattr(torch.ops.aten, name).default(x, size, *options[:-1], *factors)


def _max_pool1d(
    x: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    window = [[1, *as_list(kernel_size)], [1, *as_list(stride or kernel_size)], [0, *as_list(padding)]]
    return torch.max_pool2d(x.unsqueeze(-2), *window, [1, *as_list(dilation)], ceil_mode).squeeze(-2)


def _recurrent_layer(name: str, *args: Any) -> Any:
    """Unrolls the layer by torch's own definition in Python. A packed sequence has its batch sizes second."""
    is_packed = not isinstance(args[3], bool)
    definition = torch_private.decomposition_of(getattr(torch.ops.aten, name).input)
    if is_packed or definition is None:
        return NotImplemented
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        return definition(*args)


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return _scale_and_shift(products @ weight.flatten(1).T, None, bias, [-1])


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = x.new_ones(x.shape[0], x.shape[0]).triu(1).nonzero().unbind(1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _determinant(x: Tensor) -> Any:
    """Writes out a small one, as of a deformation. The gradient of any other needs an LU factorization."""
    size = x.shape[-1]
    if is_symbolic(size) or size not in (2, 3):
        return NotImplemented
    if size == 2:
        return x[..., 0, 0] * x[..., 1, 1] - x[..., 0, 1] * x[..., 1, 0]
    return (x[..., 0, :] * torch.linalg.cross(x[..., 1, :], x[..., 2, :])).sum(-1)


def _variance(
    x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Any:
    """Applies the correction as a tensor. torch's gradient divides by `count - 1` as a number, which may be 0."""
    if isinstance(dim, bool):
        return _variance(x, None, dim)
    if correction is None:
        correction = int(unbiased)
    axes = range(x.dim()) if dim is None else as_list(dim)
    count = math.prod(x.shape[axis] for axis in axes) if x.dim() else 1
    if not correction or not is_symbolic(count):
        return NotImplemented
    biased = x.var(dim, correction=0, keepdim=keepdim)
    total = torch.full((), count, dtype=torch.promote_types(biased.dtype, torch.float32), device=x.device)
    return biased * (total / (total - correction).clamp_min(0)).to(biased.dtype)


def _deviation(
    x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Any:
    """Where it is 0, so is its gradient."""
    variance = _variance(x, dim, unbiased, keepdim, correction=correction)
    if variance is NotImplemented:
        return NotImplemented
    is_zero = variance == 0
    return variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not autograd_private.is_batched(x) or not any(map(is_symbolic, x.shape)):
        return NotImplemented
    return _scale_and_shift(x @ weight.t(), None, bias, [*weight.shape[:-1]])


def _pad(x: Tensor, amounts: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """torch pads circularly by writing to slices of an empty tensor, which `vmap` does one sample at a time."""
    if mode != "circular" or any(amount < 0 for amount in amounts):
        return NotImplemented
    for axis, before, after in zip(range(-1, -x.dim(), -1), amounts[::2], amounts[1::2]):
        x = torch.cat([x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)], axis)
    return x


def _absolute(x: Tensor) -> Any:
    """The second derivative is zeros, which torch would make from plain sizes."""
    if not x.requires_grad or x.is_complex():
        return NotImplemented
    return x * x.detach().sign()


def _standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centered = x - x.mean(axes, keepdim=True)
    return centered * (centered.square().mean(axes, keepdim=True) + eps).rsqrt()


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    if weight is not None:
        x = x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _per_channel(x: Tensor) -> list[int]:
    return [x.shape[1], *[1] * (x.dim() - 2)]


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    return _scale_and_shift(_standardize(x, list(range(-len(shape), 0)), eps), weight, bias, shape)


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    standardized = _standardize(x.reshape(x.shape[0], groups, -1), [2], eps)
    return _scale_and_shift(standardized.reshape(x.shape), weight, bias, _per_channel(x))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _momentum: float, eps: float, *_: Any
) -> Any:
    if training:
        return NotImplemented
    shape = _per_channel(x)
    return _scale_and_shift((x - mean.reshape(shape)) * (variance.reshape(shape) + eps).rsqrt(), weight, bias, shape)


def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, eps: float, *_: Any
) -> Any:
    if not training:
        return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    if mean is not None:  # The call updates it.
        return NotImplemented
    return _scale_and_shift(_standardize(x, list(range(2, x.dim())), eps), weight, bias, _per_channel(x))


def _subscript(x: Tensor, index: Any) -> Any:
    """Takes rows where `vmap` maps over both the tensor and its index."""
    if not isinstance(index, Tensor) or index.dtype != torch.int64:
        return NotImplemented
    if not autograd_private.is_batched(x) or not autograd_private.is_batched(index):
        return NotImplemented
    rows = torch.where(index < 0, index + x.shape[0], index).reshape(-1, *[1] * (x.dim() - 1))
    return x.gather(0, rows.expand(-1, *x.shape[1:])).reshape([*index.shape, *x.shape[1:]])


_ELEMENTARY_FORMS[torch.abs] = _ELEMENTARY_FORMS[Tensor.abs] = _absolute
_ELEMENTARY_FORMS[torch.layer_norm] = _layer_norm
_ELEMENTARY_FORMS[torch.group_norm] = _group_norm
_ELEMENTARY_FORMS[torch.batch_norm] = _batch_norm
_ELEMENTARY_FORMS[torch.instance_norm] = _instance_norm
_FORMS[Tensor.__getitem__] = _subscript
_FORMS[F.linear] = _linear
_FORMS[F.bilinear] = _bilinear
_FORMS[F.pdist] = _pdist
_FORMS[torch_private.functional.pad] = _pad
_FORMS[torch.det] = _FORMS[Tensor.det] = _FORMS[torch.linalg.det] = _determinant
_FORMS[torch.var] = _FORMS[Tensor.var] = _variance
_FORMS[torch.std] = _FORMS[Tensor.std] = _deviation
_FORMS[torch.max_pool1d] = _max_pool1d
_FORMS[torch.lstm_cell] = recurrent.lstm_cell
_FORMS[torch.gru_cell] = recurrent.gru_cell
for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _FORMS[getattr(torch, _name)] = functools.partial(_recurrent_layer, _name)
_FORMS[F.scaled_dot_product_attention] = _attention
for _name in ops.RULES:
    if "upsample" in _name:
        _function = scale_factors.with_float_factors(getattr(torch_private.functional, _name))
        _FORMS[_function] = functools.partial(_upsample, _name)
