"""Max and average pooling, with fixed, adaptive and size-dependent windows.

ONNX's MaxPool and AveragePool take the window as attributes, so they serve only where it is fixed. Adaptive pooling
fixes the size of the output instead, and its windows depend on the input's size, and may overlap and differ in length.
From 5 elements to 3, they are [0, 2), [1, 4) and [3, 5). Unless the windows tile the input evenly, each axis is then
pooled by itself:

    the average is a product with        the maximum is taken over
    a matrix of weights                  gathered indices

    [[1/2, 1/2,   0,   0,   0],          [[0, 1, 1],
     [  0, 1/3, 1/3, 1/3,   0],           [1, 2, 3],
     [  0,   0,   0, 1/2, 1/2]]           [3, 4, 4]]

Both are computed in the graph from the size, so the file works for any size. In this module, `rank` is the number of
spatial axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.ir.builder import GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.convolution import Sizes, both_sides
from torchferry.capture.ops.registry import as_list, decomposition, translates
from torchferry.capture.ops.views import swapped_axes
from torchferry.capture.symbolic.sym_node import expression
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym


def _with_batch(op: GraphBuilder, x: Value, rank: int) -> Value:
    """Adds a batch axis if `x` has none, since ONNX's pooling needs one."""
    return op.reshape(x, [1, *x.dims][-rank - 2 :])


def _restore_rank(op: GraphBuilder, y: Value, x: Value) -> Value:
    """Removes the batch axis from the result `y` if the input `x` had none."""
    return op.reshape(y, y.dims[y.rank - x.rank :])


class _Window(NamedTuple):
    """A fixed pooling window. The fields are the attributes of ONNX's pooling operators."""

    kernel_shape: list[Sym]
    strides: list[Sym]
    pads: list[Sym]
    ceil_mode: bool

    def attributes(self) -> dict[str, Any]:
        return self._asdict()


def _images_and_window(
    op: GraphBuilder,
    x: Value,
    rank: int,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    dilation: Sizes = 1,
) -> tuple[Value, _Window]:
    """Returns the input and the attributes for one of ONNX's pooling operators.

    With `ceil_mode`, PyTorch and the runtimes drop a last window that would start beyond the input. ONNX's shape
    inference counts that window, and would reject the graph. So a fixed axis ends where its last window does: it gets
    less padding, or loses the elements that no window reads.
    """
    images = _with_batch(op, x, rank)
    strides = as_list(stride or kernel, rank)
    rounds_up = ceil_mode and set(strides) != {1}  # With a stride of 1 there is nothing to round.
    kernels = as_list(kernel, rank)
    dilations = as_list(dilation, rank)
    starts = as_list(padding, rank)
    ends = list(starts)
    for axis, size in enumerate(x.dims[-rank:]):
        if not rounds_up or not isinstance(size, int):
            continue
        last_start = (size + starts[axis] - 1) // strides[axis] * strides[axis] - starts[axis]
        last_end = last_start + (kernels[axis] - 1) * dilations[axis] + 1
        ends[axis] = max(0, min(starts[axis], last_end - size))
        if last_end < size:
            images = op.slice(images, 2 + axis, 0, last_end)
    return images, _Window(kernels, strides, [*starts, *ends], rounds_up)


def _reindexed(op: GraphBuilder, indices: Value, cropped: Sequence[Sym], whole: Sequence[Sym]) -> Value:
    """Turns flat indices into a plane of the sizes `cropped` into those of the same elements in the whole plane."""
    for axis in range(len(whole) - 1, 0, -1):
        if cropped[axis] == whole[axis]:
            continue
        inner_size = sym.product(whole[axis + 1 :])
        row = op.Div(indices, sym.mul(cropped[axis], inner_size))
        indices = op.Add(indices, op.Mul(row, sym.mul(whole[axis] - cropped[axis], inner_size)))
    return indices


def max_pool(
    rank: int,
    op: GraphBuilder,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Value:
    images, window = _images_and_window(op, x, rank, kernel, stride, padding, ceil_mode, dilation)
    pooled = op.MaxPool(images, dilations=as_list(dilation, rank), **window.attributes())
    return _restore_rank(op, pooled, x)


def max_pool_with_indices(
    rank: int,
    op: GraphBuilder,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Value]:
    images, window = _images_and_window(op, x, rank, kernel, stride, padding, ceil_mode, dilation)
    values, indices = op.MaxPool(images, dilations=as_list(dilation, rank), outputs=2, **window.attributes())
    values = _restore_rank(op, values, x)
    # ONNX's indices count through the whole tensor, and PyTorch's within each plane.
    indices = op.Mod(indices, sym.product(images.dims[2:]))
    indices = _reindexed(op, indices, images.dims[2:], x.dims[-rank:])
    return [values, _restore_rank(op, indices, x)]


def avg_pool(
    rank: int,
    op: GraphBuilder,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Value:
    """ONNX has no `divisor`. So every window is averaged over the whole kernel, and the result is rescaled."""
    images, window = _images_and_window(op, x, rank, kernel, stride, padding, ceil_mode)
    if divisor and window.ceil_mode:
        padded = _pad_to_whole_windows(op, images, window)
        pooled = avg_pool(rank, op, padded, kernel, stride, 0, ceil_mode=False, count_include_pad=True, divisor=divisor)
        return _restore_rank(op, pooled, x)
    counts_padding = bool(divisor or count_include_pad) and any(window.pads)
    pooled = op.AveragePool(images, count_include_pad=counts_padding, **window.attributes())
    if counts_padding and window.ceil_mode:
        # PyTorch counts the padding, but not the part of a last window that hangs over it.
        input_share = _input_share(op, images, window, pooled.dims)
        pooled = op.Mul(op.AveragePool(images, **window.attributes()), input_share)
    if divisor:
        pooled = op.Mul(pooled, math.prod(window.kernel_shape) / divisor)
    return _restore_rank(op, pooled, x)


def _pad_to_whole_windows(op: GraphBuilder, images: Value, window: _Window) -> Value:
    """Adds the window's padding as zeros, with as many at the end as `ceil_mode`'s last windows reach over."""
    output_size = op.AveragePool(images, **window.attributes()).dims[2:]
    starts = window.pads[: len(output_size)]
    ends = []
    for axis, count in enumerate(output_size):
        last_start = sym.mul(sym.sub(count, 1), window.strides[axis])
        ends.append(sym.total(last_start, window.kernel_shape[axis] - starts[axis], sym.neg(images.dims[2 + axis])))
    return op.Pad(images, [0, 0, *starts, 0, 0, *ends])


def _input_share(op: GraphBuilder, images: Value, window: _Window, output_dims: Sequence[Sym]) -> Value:
    """Computes which fraction of each window is input and not padding, by averaging a zero-padded image of ones."""
    rank = images.rank - 2
    ones = op.full([1, 1, *images.dims[2:]], 1)
    padded = op.Pad(ones, [0, 0, *window.pads[:rank]] * 2)
    padded = op.Abs(padded)  # This keeps runtimes from fusing the Pad into the pooling.
    share = op.AveragePool(padded, **window.attributes() | {"pads": None})
    for axis in range(2, images.rank):
        share = op.slice(share, axis, 0, output_dims[axis])
    return share


def _tiling_kernel(x: Value, output_size: Sequence[Sym]) -> list[int] | None:
    """Returns the one kernel of an adaptive pooling whose sizes are static and divide evenly, or else None."""
    kernel = []
    for length, count in zip(x.dims[-len(output_size) :], output_size):
        if isinstance(length, Expr) or isinstance(count, Expr) or count == 0 or length % count != 0:
            return None
        kernel.append(length // count)
    return kernel


def _adaptive_windows(op: GraphBuilder, length: Sym, count: Sym) -> tuple[Value, Value]:
    """Returns the starts `floor(i * length / count)` and the ends `ceil((i + 1) * length / count)`, as columns."""
    i = op.Unsqueeze(op.arange(count), [1])
    count = sym.maximum(count, 1)
    starts = op.Div(op.Mul(i, length), count)
    ends = op.Div(op.Add(op.Mul(i, length), sym.total(length, count, -1)), count)
    return starts, ends


def _adaptive_average_along(op: GraphBuilder, x: Value, axis: int, count: Sym) -> Value:
    length = x.dims[axis]
    if count == 1:
        return op.ReduceMean(x, [axis])
    if count == length:
        return x
    starts, ends = _adaptive_windows(op, length, count)
    positions = op.arange(length)
    in_window = op.And(op.Not(op.Less(positions, starts)), op.Less(positions, ends))
    weights = op.Transpose(op.Div(op.cast(in_window), op.cast(op.Sub(ends, starts))), perm=[1, 0])
    swap = swapped_axes(x.rank, axis, -1)
    return op.Transpose(op.MatMul(op.Transpose(x, perm=swap), weights), perm=swap)


def adaptive_avg_pool(rank: int, op: GraphBuilder, x: Value, size: Sizes) -> Value:
    output_size = as_list(size, rank)
    if set(output_size) == {1}:
        return _restore_rank(op, op.GlobalAveragePool(_with_batch(op, x, rank)), x)
    kernel = _tiling_kernel(x, output_size)
    if kernel and set(kernel) != {1}:
        return _restore_rank(op, op.AveragePool(_with_batch(op, x, rank), kernel_shape=kernel, strides=kernel), x)
    for axis, count in enumerate(output_size, start=x.rank - rank):
        x = _adaptive_average_along(op, x, axis, count)
    return x


def _adaptive_max_along(op: GraphBuilder, x: Value, indices: Value, axis: int, count: Sym) -> tuple[Value, Value]:
    """Returns the maximum of each window along one axis, and the element of `indices` that goes with it."""
    length = x.dims[axis]
    starts, ends = _adaptive_windows(op, length, count)
    # The windows differ in length, so the shorter ones repeat their last element.
    longest = sym.add(sym.ceildiv(length, count), 1)
    positions = op.Min(op.Add(starts, op.arange(longest)), op.Sub(ends, 1))
    within_window = axis + 1
    windows = op.Gather(x, positions, axis=axis)
    window_indices = op.Gather(indices, positions, axis=axis)
    best_indices = op.GatherElements(window_indices, op.ArgMax(windows, axis=within_window), axis=within_window)
    return op.ReduceMax(windows, [within_window], keepdims=0), op.Squeeze(best_indices, [within_window])


def adaptive_max_pool(rank: int, op: GraphBuilder, x: Value, size: Sizes) -> list[Value]:
    """Returns the maxima, and their indices within each flattened plane."""
    output_size = as_list(size, rank)
    plane = x.dims[-rank:]
    first_axis = x.rank - rank
    if set(output_size) == {1}:
        indices = op.ArgMax(op.reshape(x, [*x.dims[:first_axis], sym.product(plane)]), axis=first_axis)
        values = _restore_rank(op, op.GlobalMaxPool(_with_batch(op, x, rank)), x)
        return [values, op.reshape(indices, values.dims)]
    kernel = _tiling_kernel(x, output_size)
    if kernel:
        return max_pool_with_indices(rank, op, x, kernel, stride=kernel, padding=0, dilation=1, ceil_mode=False)
    indices = op.expand(op.reshape(op.arange(sym.product(plane)), plane), x.dims)
    # The last axis goes first, so that of equal maxima the one that comes first in memory wins, as in PyTorch.
    for axis in reversed(range(first_axis, x.rank)):
        x, indices = _adaptive_max_along(op, x, indices, axis, output_size[axis - first_axis])
    return [x, indices]


for _rank in (1, 2, 3):
    translates(f"max_pool{_rank}d")(functools.partial(max_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool_with_indices, _rank))
    translates(f"avg_pool{_rank}d")(functools.partial(avg_pool, _rank))
    translates(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(functools.partial(adaptive_avg_pool, _rank))
    translates(f"adaptive_max_pool{_rank}d")(functools.partial(adaptive_max_pool, _rank))


@decomposition("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    rank = len(size)
    planes = x.new_zeros(*x.shape[:-rank], math.prod(size))
    return planes.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).unflatten(-1, size)


def pool_with_symbolic_window(
    rank: int, reduce: Callable[..., Tensor], x: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes
) -> Tensor:
    """Pools with a symbolic window, as in `avg_pool2d(x, x.shape[2:])`, which ONNX's attributes cannot express.

    The function mode calls this in place of torch's function. `reduce` is `torch.amax` or `torch.mean`.
    """
    kernels = as_list(kernel_size, rank)
    strides = as_list(stride or kernel_size, rank)
    paddings = as_list(padding, rank)
    if any(2 * amount > kernel for amount, kernel in zip(paddings, kernels)):
        raise RuntimeError("The padding must be at most half of the window.")
    if any(expression(amount) != 0 for amount in paddings):
        fill_value = -math.inf if reduce is torch.amax else 0
        x = torch.nn.functional.pad(x, both_sides(paddings), value=fill_value)
    for axis, kernel, step in zip(range(x.dim() - rank, x.dim()), kernels, strides):
        length = x.shape[axis]
        always_covers_axis = sym.eq(expression(kernel), expression(length)) is True
        if always_covers_axis:
            x = reduce(x, axis, keepdim=True)
            continue
        if kernel > length or kernel < 1:
            raise RuntimeError(f"A window of {kernel} does not fit a size of {length}.")
        starts = torch.arange((length - kernel) // step + 1, device=x.device) * step
        positions = starts[:, None] + torch.arange(kernel, device=x.device)
        leading_axes = [slice(None)] * axis
        x = reduce(x[(*leading_axes, positions)], axis + 1)
    return x


def _fractional_starts(x: Tensor, shift: Tensor, length: int, count: int, kernel: int) -> Tensor:
    """Returns PyTorch's starts of `count` windows, for each plane's random `shift`. The last one ends at the edge."""
    i = torch.arange(count, device=x.device)
    stride = x.new_full((), length - kernel) / torch.sym_max(count - 1, 1)
    return torch.where(i == count - 1, length - kernel, ((i + shift) * stride).long() - (shift * stride).long())


@decomposition("fractional_max_pool2d", "fractional_max_pool3d", checked=True)
def fractional_max_pool(x: Tensor, kernel: Sequence[int], size: Sequence[int], samples: Tensor) -> tuple[Tensor, ...]:
    """Each plane has windows of its own, whose starts follow from one random number in `samples` for each axis."""
    rank = len(kernel)
    planes = x.reshape(-1, math.prod(x.shape[-rank:]))
    samples = samples.reshape(-1, rank)
    # The flat indices have the shape [planes, windows, elements of a window]. Each axis multiplies the last two.
    indices = torch.zeros_like(planes[:, :1, None], dtype=torch.int64)
    for axis, (length, count, width) in enumerate(zip(x.shape[-rank:], size, kernel)):
        sample_column = 1 - axis if rank == 2 else axis  # In two dimensions, PyTorch has the width's sample first.
        starts = _fractional_starts(x, samples[:, sample_column, None], length, count, width)
        positions = starts[:, None, :, None, None] + torch.arange(width, device=x.device)
        indices = (indices[:, :, None, :, None] * length + positions).flatten(3).flatten(1, 2)
    values, best = planes.gather(1, indices.flatten(1)).view(indices.shape).max(2, keepdim=True)
    best_indices = indices.gather(2, best)
    output_shape = [*x.shape[:-rank], *size]
    return values.view(output_shape), best_indices.view(output_shape)
