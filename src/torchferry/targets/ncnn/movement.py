"""Rules that move elements: reshapes, transposes, repeats and concatenation."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.lower.builder import NoEquivalent
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn import batch, tensors
from torchferry.targets.ncnn.known_values import sizes_array
from torchferry.targets.ncnn.layer_types import NEAREST
from torchferry.targets.ncnn.network import MAX_RANK, Blob, Network, Shape, is_fixed, rules
from torchferry.targets.ncnn.refusals import MixesBatch, NeedsFixedSizes
from torchferry.targets.ncnn.tensors import BatchPosition, Operand, Tensor


def known(operand: Operand, name: str) -> Any:
    """Returns an input that must be a constant or sizes, as a number or a list. The message calls it `name`."""
    if isinstance(operand, Tensor):
        raise NoEquivalent(f"its '{name}' must not depend on the values of a tensor")
    return operand.tolist()


def as_tensor(net: Network, x: Operand) -> Tensor:
    return batch.for_one_element(net, x, None)


# Shapes


@rules("Shape")
def shape(net: Network, x: Operand, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return sizes_array(batch.full_shape(net, x)[start:end])


@rules("Identity")
def identity(net: Network, x: Operand) -> Operand:
    return x


@rules("Reshape")
def reshape(net: Network, x: Operand, shape: Operand, *, allowzero: int = 0) -> Tensor:
    x = as_tensor(net, x)
    old_sizes = batch.full_shape(net, x)
    sizes = known(shape, "shape")
    if not allowzero:
        sizes = [old_sizes[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = _inferred_size(net, x, sym.product(size for size in sizes if size != -1))
    return batch.reshaped(net, x, sizes)


def _inferred_size(net: Network, x: Tensor, others: Sym) -> Sym:
    """A dynamic batch size is kept out of the division, whose result may be a formula that hides it."""
    if x.batch is None or not isinstance(net.batch_size, Expr):
        return sym.floordiv(sym.product(batch.full_shape(net, x)), others)
    count = sym.product(x.shape)
    others_for_one = batch.exact_quotient(others, net.batch_size)
    if others_for_one is None:
        return sym.mul(net.batch_size, sym.floordiv(count, others))
    return sym.floordiv(count, others_for_one)


@rules("Squeeze")
def squeeze(net: Network, x: Tensor, axes: np.ndarray | None = None) -> Tensor:
    sizes = batch.full_shape(net, x)
    if axes is None:
        return batch.reshaped(net, x, [size for size in sizes if size != 1])
    removed = (axes % x.ndim).reshape(-1).tolist()
    batch.require_apart(x, removed)
    return batch.reshaped(net, x, [size for axis, size in enumerate(sizes) if axis not in removed])


@rules("Unsqueeze")
def unsqueeze(net: Network, x: Tensor, axes: np.ndarray) -> Tensor:
    sizes = list(batch.full_shape(net, x))
    for axis in sorted(axes.reshape(-1) % (x.ndim + axes.size)):
        sizes.insert(axis, 1)
    return batch.reshaped(net, x, sizes)


# Transposes


@rules("Transpose")
def transpose(net: Network, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    perm = list(perm or reversed(range(x.ndim)))
    moved = [axis for axis in perm if x.shape[axis] != 1]
    # Axes that are neighbors before and after have moved equally far.
    shifts = {axis: moved.index(axis) - index for index, axis in enumerate(sorted(moved))}
    labels = [shifts.get(axis) for axis in range(x.ndim)]
    runs = tensors.group_axes(x.shape, labels)
    if len(runs) > MAX_RANK:
        return _transpose_in_steps(net, x, perm)
    blob = x.blob
    if len(runs) > 1:
        groups = tensors.group_axes(x.shape, labels, x.blob.shape)
        blob = _shuffled_channels(net, x, runs, perm) or _permuted(net, x, groups, perm)
    position = x.batch and x.batch._replace(axis=perm.index(x.batch.axis))
    return Tensor(blob, tuple(x.shape[axis] for axis in perm), position)


def _permuted(net: Network, x: Tensor, groups: tensors.Groups, perm: list[int]) -> Blob:
    """An empty group stays where it is. ncnn numbers the permutations in lexicographic order."""
    filled = [index for index, group in enumerate(groups) if group]
    arriving = iter(sorted(filled, key=lambda index: perm.index(groups[index][0])))
    order = tuple(next(arriving) if group else index for index, group in enumerate(groups))
    blob = tensors.grouped(net, x, groups)
    order_type = list(itertools.permutations(range(len(groups)))).index(order)
    return net.add("Permute", [blob], [blob.shape[index] for index in order], order_type=order_type)


def _shuffled_channels(net: Network, x: Tensor, runs: tensors.Groups, perm: list[int]) -> Blob | None:
    """Swapping two factors of an image's channels has a layer of its own, which keeps them packed for SIMD."""
    if len(runs) != 3 or len(x.blob.shape) != 3:
        return None
    first, second, rest = (perm.index(run[0]) for run in runs)
    groups, group_size, _ = tensors.grouped_shape(x.shape, runs)
    if not second < first < rest or not is_fixed([groups, group_size]) or groups * group_size != x.blob.shape[0]:
        return None
    return net.add("ShuffleChannel", [x.blob], x.blob.shape, group=groups)


def _transpose_in_steps(net: Network, x: Tensor, perm: list[int]) -> Tensor:
    """Brings the first axis that is out of place forward, which takes four merged axes, and then does the rest."""
    place = next(index for index, axis in enumerate(perm) if axis != index)
    step = [axis for axis in range(x.ndim) if axis != perm[place]]
    step.insert(place, perm[place])
    return transpose(net, transpose(net, x, perm=step), perm=[step.index(axis) for axis in perm])


# Repeats


@rules("Expand")
def expand(net: Network, x: Operand, shape: Operand) -> Tensor:
    x = as_tensor(net, x)
    old_sizes = batch.full_shape(net, x)
    sizes = list(tensors.broadcast_shapes(old_sizes, tuple(known(shape, "shape"))))
    ranked = x.with_rank(len(sizes))
    position = ranked.batch
    for axis, size in enumerate(sizes):
        if ranked.batch is not None and axis == ranked.batch.axis:
            if size != batch.full_shape(net, ranked)[axis]:
                raise MixesBatch
            sizes[axis] = ranked.shape[axis]
        elif position is None and batch.depends_on_batch(net, size) and ranked.shape[axis] == 1:
            position = BatchPosition(axis)
            sizes[axis] = batch.exact_quotient(size, net.batch_size) or size
    batch.require_independent(net, sizes)
    return dataclasses.replace(broadcast_to(net, ranked, tuple(sizes)), batch=position, unexpanded=x)


@rules("ConstantOfShape")
def constant_of_shape(net: Network, shape: Operand, *, value: np.ndarray | None = None) -> Operand:
    scalar = np.zeros((), np.float32) if value is None else value.reshape(())
    sizes = known(shape, "shape")
    if is_fixed(sizes):
        return np.broadcast_to(scalar, sizes)
    return expand(net, scalar, shape)


@rules("Tile")
def tile(net: Network, x: Operand, repeats: Operand) -> Tensor:
    """Expands a new axis in front of each one."""
    x = as_tensor(net, x)
    pairs = list(zip(known(repeats, "repeats"), batch.full_shape(net, x)))
    separated = batch.reshaped(net, x, [each for _, size in pairs for each in (1, size)])
    repeated = expand(net, separated, sizes_array([each for pair in pairs for each in pair]))
    return batch.reshaped(net, repeated, [sym.mul(count, size) for count, size in pairs])


def broadcast_to(net: Network, x: Tensor, shape: Shape) -> Tensor:
    """Takes the shape for one element of the batch, of the same rank."""
    for axis in reversed(range(x.ndim)):
        if x.shape[axis] != shape[axis]:
            x = _repeat_axis(net, x, axis, shape[axis])
    return x


def _repeat_axis(net: Network, x: Tensor, axis: int, size: Sym) -> Tensor:
    """The axis has the size 1. If it is dynamic, it may have the new size already."""
    new_shape = x.with_size(axis, size)
    if x.shape[axis] == 1 and is_fixed([size]):
        groups, index = tensors.isolate_axis(x, axis)
        blob = tensors.grouped(net, x, groups)
        return x.holding(
            net.add("Tile", [blob], tensors.grouped_shape(new_shape, groups), axis=index, tiles=size), new_shape
        )
    # Tile takes no expression, but a resize to the nearest pixel does.
    rows = tensors.view(net, x.blob, tensors.around_axis(x.shape, axis))
    return x.holding(resized(net, rows, size, rows.shape[2], resize_type=NEAREST), new_shape)


def resized(net: Network, image: Blob, height: Sym, width: Sym, **parameters: int) -> Blob:
    shape = (image.shape[0], height, width)
    if shape == image.shape:
        return image
    if is_fixed([height, width]):
        return net.add("Interp", [image], shape, output_height=height, output_width=width, **parameters)
    expressions = net.expressions_for(image)
    text = expressions.of([width, height])
    return net.add("Interp", expressions.blobs, shape, size_expr=text, **parameters)


# Concatenation


@rules("Concat")
def concat(net: Network, *operands: Operand, axis: int) -> Tensor:
    position = batch.common_position(operands)
    axis %= operands[0].ndim
    if position is not None and position.axis == axis:
        raise MixesBatch("it joins tensors along the batch")
    parts = [batch.for_one_element(net, x, position) for x in operands if 0 not in x.shape]
    return dataclasses.replace(join(net, parts, axis), batch=position)


def join(net: Network, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenates tensors for one element of the batch. On the other axes, their sizes may be spelled differently."""
    if len(parts) == 1:
        return parts[0]
    leader = next((x for x in parts if x.blob.content is None), parts[0])
    groups, index = tensors.isolate_axis(leader, axis)
    shape = leader.with_size(axis, sym.total(*(x.shape[axis] for x in parts)))
    blobs = [tensors.grouped(net, x, groups) for x in parts]
    return leader.holding(net.add("Concat", blobs, tensors.grouped_shape(shape, groups), axis=index), shape)


def require_fixed(sizes: Sequence[Sym], what: str) -> None:
    if not is_fixed(sizes):
        raise NeedsFixedSizes(f"{what} must not be dynamic")
