"""The operators that only autograd runs: backward operators, and the forms of layers that also return statistics.

Those that are plain formulas, as for most activations and norms, are left to torch's own decompositions. Here are the
ones for which torch has none. A layer that is linear in its input has the transposed map as its gradient. So a
convolution's is a transposed convolution, and where a layer is a product with a matrix along each axis, that matrix is
found by running the layer on the identity:

    upsample(x) == x @ upsample(eye)        and so        grad_x == grad @ upsample(eye).T
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchferry.capture.ops.convolution import patches_of
from torchferry.capture.ops.registry import as_list, decomposition
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.compat import torch_private

aten = torch.ops.aten


def _crop(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Narrows the last axes."""
    for axis, start, size in zip(range(-len(sizes), 0), starts, sizes):
        x = x.narrow(axis, start, size)
    return x


def _convolve_back(
    grad: Tensor, weight: Tensor, size: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """Returns the gradient for a convolution's input, whose spatial sizes are `size`."""
    rank = len(size)
    convolve = getattr(F, f"conv_transpose{rank}d")
    # The last window can end up to `stride - 1` elements before the end of the padded input.
    spans = [spacing * (kernel - 1) + 1 for spacing, kernel in zip(dilation, weight.shape[2:])]
    unread = [(length + 2 * pad - span) % step for length, pad, span, step in zip(size, padding, spans, stride)]
    if not any(map(is_symbolic, [*unread, *padding])):
        return convolve(grad, weight, None, stride, padding, unread, groups, dilation)
    padded = convolve(grad, weight, None, stride, 0, [step - 1 for step in stride], groups, dilation)
    return _crop(padded, padding, size)


def _kernel_gradient(
    x: Tensor, grad: Tensor, shape: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """Multiplies each element of the result's gradient with the patch of `x` that it came from, and sums those."""
    rank = len(shape) - 2
    patches = _crop(patches_of(x, shape[2:], dilation, padding, stride), [0] * rank, grad.shape[2:])
    positions = math.prod(grad.shape[2:])
    columns = patches.reshape(x.shape[0], groups, math.prod(shape[1:]), positions)
    rows = grad.reshape(x.shape[0], groups, shape[0] // groups, positions)
    return (rows @ columns.mT).sum(0).reshape(shape)


@decomposition("convolution_backward")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_shape: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """`wanted` says which of the gradients for the input, the weight and the bias to return."""
    rank = x.dim() - 2
    window = (as_list(stride, rank), as_list(padding, rank), as_list(dilation, rank), groups)
    results: list[Tensor | None] = [None, None, None]
    if wanted[0] and transposed:
        results[0] = _crop(getattr(F, f"conv{rank}d")(grad, weight, None, *window), [0] * rank, x.shape[2:])
    elif wanted[0]:
        results[0] = _convolve_back(grad, weight, x.shape[2:], *window)
    if wanted[1] and transposed:
        results[1] = _kernel_gradient(grad, x, weight.shape, *window)
    elif wanted[1]:
        results[1] = _kernel_gradient(x, grad, weight.shape, *window)
    if wanted[2]:
        results[2] = grad.sum([0, *range(2, grad.dim())])
    return tuple(results)


def max_pool_backward(rank: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    """Adds each gradient where its maximum was. The last option holds those indices."""
    planes = torch.zeros_like(x).flatten(-rank)
    return planes.scatter_add(-1, options[-1].flatten(-rank), grad.flatten(-rank)).view(x.shape)


def avg_pool_backward(
    rank: int, grad: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, *divisor_options: Any
) -> Tensor:
    """Spreads each gradient over its window. Pooling an image of ones tells what each window was divided by."""
    kernel = as_list(kernel, rank)
    stride = as_list(stride or kernel, rank)
    padding = as_list(padding, rank)
    size = x.shape[-rank:]
    counts_padding, divisor = divisor_options
    if divisor or not (ceil_mode or (any(padding) and not counts_padding)):
        shares = grad / (divisor or math.prod(kernel))
    else:
        ones = x.new_ones(1, 1, *size)
        pool = functools.partial(getattr(F, f"avg_pool{rank}d"), ones, kernel, stride, padding, ceil_mode)
        shares = grad * (pool(counts_padding) / pool(True, 1))[0, 0]
    planes = shares.reshape(math.prod(x.shape[:-rank]), 1, *grad.shape[-rank:])
    convolve = getattr(F, f"conv_transpose{rank}d")
    spread = convolve(planes, x.new_ones(1, 1, *kernel), None, stride, 0, [step - 1 for step in stride])
    return _crop(spread, padding, size).reshape(x.shape)


def _identity(grad: Tensor, size: int) -> Tensor:
    return torch.eye(size, dtype=grad.dtype, device=grad.device)


def _multiply_back(grad: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiplies each of the last axes with the transpose of its [old, new] matrix."""
    for axis, matrix in enumerate(matrices, start=-len(matrices)):
        grad = (grad.transpose(axis, -1) @ matrix.T).transpose(axis, -1)
    return grad


def adaptive_avg_pool_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    sizes = zip(x.shape[-rank:], grad.shape[-rank:])
    return _multiply_back(grad, [F.adaptive_avg_pool1d(_identity(grad, old), [new]) for old, new in sizes])


def padding_backward(mode: str, grad: Tensor, x: Tensor, amounts: Sequence[int]) -> Tensor:
    """Padding the positions along an axis tells where each element was copied from."""
    for index in range(len(amounts) // 2):
        axis = x.dim() - 1 - index
        positions = torch.arange(x.shape[axis], dtype=torch.float32, device=x.device)
        sources = F.pad(positions[None], amounts[2 * index : 2 * index + 2], mode)[0].long()
        zeros = grad.new_zeros(*grad.shape[:axis], x.shape[axis], *grad.shape[axis + 1 :])
        grad = zeros.index_add(axis, sources, grad)
    return grad


def _nearest_matrix(exact: bool, identity: Tensor, new: int, factor: float | None) -> Tensor:
    if exact:
        return aten._upsample_nearest_exact1d(identity[None], [new], factor)[0]
    matrix = aten.upsample_nearest1d(identity[None], [new], factor)[0]
    if factor is None or factor.is_integer():
        return matrix
    # PyTorch's backward kernel ignores the factor if the size stays the same or doubles.
    old = identity.shape[0]
    ignores_factor = identity.new_full((), (new - old) * (new - 2 * old)) == 0
    return torch.where(ignores_factor, aten.upsample_nearest1d(identity[None], [new], None)[0], matrix)


def _linear_matrix(identity: Tensor, new: int, align_corners: bool, factor: float | None) -> Tensor:
    return aten.upsample_linear1d(identity[None], [new], align_corners, factor)[0]


def _image_matrix(resize: Any, identity: Tensor, new: int, align_corners: bool, factor: float | None) -> Tensor:
    """For a mode that only images have. Each row of the identity is a channel, with a height of 1."""
    row_factor = None if factor is None else 1.0
    return resize(identity[None, :, None], [1, new], align_corners, row_factor, factor)[0, :, 0]


def upsample_backward(
    matrix_of: Callable[..., Tensor], grad: Tensor, new_size: Sequence[int], shape: Sequence[int], *options: Any
) -> Tensor:
    """The options are `align_corners`, if the mode has that, and then a scale factor or None for each axis."""
    rank = len(new_size)
    matrices = []
    for old, new, factor in zip(shape[2:], new_size, options[-rank:]):
        matrices.append(matrix_of(_identity(grad, old), new, *options[:-rank], factor))
    return _multiply_back(grad, matrices)


def _may_keep_size(factors: Sequence[float | None]) -> bool:
    """Whether a factor such as 1.05 can leave a small size as it is. PyTorch's kernels disagree on what to do then."""
    return any(factor is not None and 1 < factor < 2 for factor in factors)


@decomposition("upsample_bicubic2d_backward")
def bicubic_backward(grad: Tensor, new_size: Sequence[int], shape: Sequence[int], *options: Any) -> Tensor:
    if _may_keep_size(options[1:]) and list(new_size) == list(shape[2:]):
        return grad.clone()
    matrix_of = functools.partial(_image_matrix, aten.upsample_bicubic2d.default)
    return upsample_backward(matrix_of, grad, new_size, shape, *options)


def antialiased_backward(
    resize: Any, grad: Tensor, new_size: Sequence[int], shape: Sequence[int], *options: Any
) -> Any:
    if _may_keep_size(options[1:]):
        return NotImplemented
    return upsample_backward(functools.partial(_image_matrix, resize), grad, new_size, shape, *options)


def _upsamples_by(name: str, matrix_of: Callable[..., Tensor], *args: Any) -> None:
    decomposition(f"{name}_backward")(functools.partial(upsample_backward, functools.partial(matrix_of, *args)))


for _rank in (2, 3):
    for _name in (f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward"):
        decomposition(_name)(functools.partial(max_pool_backward, _rank))
    decomposition(f"avg_pool{_rank}d_backward")(functools.partial(avg_pool_backward, _rank))
    decomposition(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(adaptive_avg_pool_backward, _rank))
for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), start=1):
    decomposition(f"reflection_pad{_rank}d_backward")(functools.partial(padding_backward, "reflect"))
    decomposition(f"replication_pad{_rank}d_backward")(functools.partial(padding_backward, "replicate"))
    _upsamples_by(f"upsample_nearest{_rank}d", _nearest_matrix, False)
    _upsamples_by(f"_upsample_nearest_exact{_rank}d", _nearest_matrix, True)
    _upsamples_by(f"upsample_{_name}{_rank}d", _linear_matrix)
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    decomposition(f"{_name}_backward")(functools.partial(antialiased_backward, getattr(aten, _name).default))


@decomposition("slice_backward")
def slice_backward(grad: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Tensor:
    return grad.new_zeros(shape).slice_scatter(grad, dim, start, end, step)


@decomposition("select_backward")
def select_backward(grad: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    return grad.new_zeros(shape).select_scatter(grad, dim, index)


@decomposition("native_layer_norm")
def layer_norm_with_statistics(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return torch.layer_norm(x, shape, weight, bias, eps), mean, (variance + eps).rsqrt()


@decomposition("nll_loss_forward", "nll_loss2d_forward")
def nll_loss_with_total_weight(scores: Tensor, *args: Any) -> Any:
    """torch_lib's second result is not the total weight, by which the gradient is divided. So this goes before it."""
    operator = aten.nll_loss2d_forward if scores.dim() > 2 else aten.nll_loss_forward
    definition = torch_private.decomposition_of(operator.default)
    return NotImplemented if definition is None else definition(scores, *args)


@decomposition("softshrink_backward", "hardshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return grad.masked_fill(x.abs() <= threshold, 0)


@decomposition("hardtanh_backward")
def hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """The gradient is 0 at the bounds themselves, where torch_lib's is not. ReLU6 meets that for every zero."""
    return grad.masked_fill((x <= low) | (x >= high), 0)


@decomposition("_cdist_backward")
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Any:
    """Returns the gradient for `a`. A pair of equal points adds nothing to it."""
    if p not in (1, 2):
        return NotImplemented
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if p == 1:
        return (grad[..., None] * differences.sign()).sum(-2)
    return ((grad / distances).masked_fill(distances == 0, 0)[..., None] * differences).sum(-2)


def _fft_norm(scaling: int, forward: bool) -> str:
    """aten's kernels say what to divide by: nothing, the root of the length, or the length."""
    return ("backward", "ortho", "forward")[scaling if forward else 2 - scaling]


@decomposition("_fft_c2c")
def complex_fft(x: Tensor, dims: Sequence[int], scaling: int, forward: bool) -> Tensor:
    transform = torch.fft.fftn if forward else torch.fft.ifftn
    return transform(x, None, dims, _fft_norm(scaling, forward))


@decomposition("_fft_r2c")
def real_fft(x: Tensor, dims: Sequence[int], scaling: int, onesided: bool) -> Tensor:
    transform = torch.fft.rfftn if onesided else torch.fft.fftn
    return transform(x, None, dims, _fft_norm(scaling, True))


@decomposition("_fft_c2r")
def inverse_real_fft(x: Tensor, dims: Sequence[int], scaling: int, last_size: int) -> Tensor:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last_size]
    return torch.fft.irfftn(x, sizes, dims, _fft_norm(scaling, False))


@decomposition("_new_zeros_with_same_feature_meta")
def new_tangent(tangent: Tensor, primal: Tensor, *, self_num_batch_dims: int) -> Tensor:
    return primal.new_zeros([*tangent.shape[:self_num_batch_dims], *primal.shape])
