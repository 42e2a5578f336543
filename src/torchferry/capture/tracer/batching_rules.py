"""Rules for `vmap` that keep the size of the mapped axis symbolic, where torch's own would specialize it.

Most layers treat each sample by itself. So the mapped axis is merged with the layer's own batch axis, and is split off
again afterwards:

    vmap(pool)(x)       is       pool(x.flatten(0, 1)).unflatten(0, x.shape[:2])

A few backward operators are instead replaced by their decompositions, which `vmap` then maps step by step. torch has
one table of rules for the whole process, so these are right for any tensor, and know nothing of the tracer.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import ops
from torchferry.compat import autograd_private, torch_private

aten = torch.ops.aten

_LAYERS = ("avg_pool", "_adaptive_avg_pool", "adaptive_max_pool", "reflection_pad", "replication_pad")
_SCATTERS = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two)
_DECOMPOSED = (
    "convolution_backward", "gelu_backward", "glu_backward", "pixel_shuffle", "pixel_unshuffle",
    "binary_cross_entropy", "binary_cross_entropy_backward", "smooth_l1_loss_backward", "huber_loss_backward",
    "native_layer_norm_backward", "native_batch_norm_backward", "native_group_norm_backward",
)  # fmt: skip


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Puts these rules in place of torch's inside the block."""
    rules: dict[Any, Callable[..., Any]] = {aten.convolution.default: _convolution, aten.cat.default: _cat}
    rules[aten.linalg_cross.default] = _cross
    rules[aten.index_select.default] = _index_select
    rules[aten.index_add.default] = _index_add
    rules[aten.diagonal_backward.default] = _diagonal_backward
    for operator in (aten.gather.default, *_SCATTERS):
        rules[operator] = functools.partial(_along_next_axis, operator)
    for name in _per_sample_operators():
        operator = getattr(aten, name).default
        rules[operator] = functools.partial(_merge_with_batch, operator)
    for operator in (aten.slice_backward.default, aten.select_backward.default, aten.unfold_backward.default):
        rules[operator] = functools.partial(_view_backward, operator)
    decompositions: dict[Any, Any] = {}
    for name in _DECOMPOSED:
        operator = getattr(aten, name).default
        decompositions[operator] = ops.DECOMPOSITIONS.get(name) or torch_private.decomposition_of(operator)
    with autograd_private.vmap_rules(rules, decompositions):
        yield


@functools.cache
def _per_sample_operators() -> list[str]:
    """The operators all of whose tensors, be they arguments or results, have one entry for each sample or plane."""
    names = [name for name in ops.RULES if "upsample" in name]
    for rank in (2, 3):
        names += [f"max_pool{rank}d_with_indices", *(f"{layer}{rank}d" for layer in _LAYERS)]
    return [*names, *(f"{name}_backward" for name in names), "im2col", "col2im"]


def _mapped_axis_first(x: Tensor, axis: int | None, count: int) -> Tensor:
    return x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)


def _merge_with_batch(operator: Any, info: Any, axes: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """Returns the results, and the mapped axis of each. `axes` has that of each argument, or None."""
    first = _mapped_axis_first(args[0], axes[0], info.batch_size)
    merged = list(args)
    for position, (arg, axis) in enumerate(zip(args, axes)):
        if isinstance(arg, Tensor):
            merged[position] = _mapped_axis_first(arg, axis, info.batch_size).flatten(0, 1)
    name = torch_private.name_of(operator)
    if "upsample" in name and name.endswith("_backward"):  # This one is told the shape of its result.
        merged[2] = [merged[0].shape[0], *args[2][1:]]
    results = operator(*merged)
    results = torch_private.tree_map(lambda y: y.reshape(*first.shape[:2], *y.shape[1:]), results)
    return results, torch_private.tree_map(lambda _: 0, results)


def _along_next_axis(operator: Any, info: Any, axes: Sequence[Any], *args: Any, **options: Any) -> tuple[Tensor, int]:
    """For `gather` and `scatter`, which take the axis second, and keep the other axes as they are."""
    whole = list(args)
    for position, (arg, axis) in enumerate(zip(args, axes)):
        if isinstance(arg, Tensor):
            whole[position] = _mapped_axis_first(arg, axis, info.batch_size)
    shape = whole[2 if operator is aten.gather.default else 0].shape
    whole = [_as_vectors(arg) if isinstance(arg, Tensor) else arg for arg in whole]
    whole[1] = args[1] + 1 if args[1] >= 0 else args[1]
    return operator(*whole, **options).reshape(shape), 0


def _view_backward(
    operator: Any, info: Any, axes: Sequence[Any], grad: Tensor, shape: Sequence[int], dim: int, *options: Any
) -> tuple[Tensor, int]:
    return operator(grad.movedim(axes[0], 0), [info.batch_size, *shape], dim % max(len(shape), 1) + 1, *options), 0


def _diagonal_backward(
    info: Any, axes: Sequence[Any], grad: Tensor, shape: Sequence[int], offset: int, *dims: int
) -> tuple[Tensor, int]:
    shifted = [dim % len(shape) + 1 for dim in dims]
    return aten.diagonal_backward(grad.movedim(axes[0], 0), [info.batch_size, *shape], offset, *shifted), 0


def _spread(indices: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    """Expands [samples, count] indices to `shape`, with `count` on this axis, as `gather` and `scatter` take them."""
    sizes = [1] * len(shape)
    sizes[0] = indices.shape[0]
    sizes[axis] = -1
    return indices.long().reshape(sizes).expand(*shape[:axis], -1, *shape[axis + 1 :])


def _as_vectors(x: Tensor) -> Tensor:
    """The indexing operators take a 0-d sample as one of length 1."""
    return x.unsqueeze(1) if x.dim() == 1 else x


def _index_select(info: Any, axes: Sequence[Any], x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int]:
    x = _mapped_axis_first(x, axes[0], info.batch_size)
    whole = _as_vectors(x)
    axis = dim % (whole.dim() - 1) + 1
    if axes[2] is None:
        y = whole.index_select(axis, index)
    else:
        y = whole.gather(axis, _spread(index.movedim(axes[2], 0), axis, whole.shape))
    return (y.squeeze(1) if x.dim() == 1 else y), 0


def _index_add(
    info: Any, axes: Sequence[Any], x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
) -> tuple[Tensor, int]:
    x = _mapped_axis_first(x, axes[0], info.batch_size)
    source = _as_vectors(_mapped_axis_first(source, axes[3], info.batch_size))
    axis = dim % (source.dim() - 1) + 1
    if axes[2] is None:
        y = _as_vectors(x).index_add(axis, index, source, alpha=alpha)
    else:
        y = _as_vectors(x).scatter_add(axis, _spread(index.movedim(axes[2], 0), axis, source.shape), source * alpha)
    return y.reshape(x.shape), 0


def _cross(info: Any, axes: Sequence[Any], a: Tensor, b: Tensor, *, dim: int = -1) -> tuple[Tensor, int]:
    a = _mapped_axis_first(a, axes[0], info.batch_size)
    b = _mapped_axis_first(b, axes[1], info.batch_size)
    return torch.linalg.cross(a, b, dim=dim + 1 if dim >= 0 else dim), 0


def _cat(info: Any, axes: Sequence[Any], tensors: Sequence[Tensor], dim: int = 0) -> tuple[Tensor, int]:
    whole = [_mapped_axis_first(x, axis, info.batch_size) for x, axis in zip(tensors, axes[0])]
    # `cat` skips a sample of the shape [0], whatever the rank of the others.
    rank = max(x.dim() for x in whole)
    kept = [x for x in whole if x.dim() == rank or x.dim() != 2 or x.shape[1] != 0]
    return torch.cat(kept, dim + 1 if dim >= 0 else dim), 0


def _convolution(
    info: Any, axes: Sequence[Any], x: Tensor, weight: Tensor, bias: Any, *options: Any
) -> tuple[Any, Any]:
    """Where the kernels are mapped over, each has a group of channels to itself. The last option is `groups`."""
    count = info.batch_size
    x = _mapped_axis_first(x, axes[0], count)
    if axes[1] is None:
        y = aten.convolution(x.flatten(0, 1), weight, None, *options)
        y = y.reshape(*x.shape[:2], *y.shape[1:])
    else:
        kernels = weight.movedim(axes[1], 0).flatten(0, 1)
        y = aten.convolution(x.transpose(0, 1).flatten(1, 2), kernels, None, *options[:-1], options[-1] * count)
        y = y.reshape(y.shape[0], count, -1, *y.shape[2:]).transpose(0, 1)
    if bias is not None:
        y = y + _mapped_axis_first(bias, axes[2], count).reshape(count, 1, -1, *[1] * (y.dim() - 3))
    return y, 0
