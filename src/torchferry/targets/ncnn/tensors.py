"""How a tensor of any rank lies in a blob, which has at most four axes.

A `Tensor` has its shape in the model, and a blob with the same elements in the same order, but of any shape. So a
Reshape costs nothing. Only a layer that needs its input in a certain shape asks for a `view`, and gets it with a
Reshape layer if need be. Most layers need little: neighboring axes that they treat alike can be one axis.

    softmax on the last axis of [1, 64, 3, 49, 49]        labels  None  a  a  a  b
    if the blob is [192, 49, 49], it can stay             groups  [1, 2]  [3]  [4]
    any other becomes [9408, 49]                          groups  [1, 2, 3]  [4]
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn.network import Blob, Network, Shape, is_fixed, named_sizes

#: For each axis of a blob, the axes of a tensor that it merges. Axes of size 1 need be in none.
Groups = list[list[int]]


class BatchPosition(NamedTuple):
    """Where the batch is in a tensor of the model: that axis runs through [outer, batch, the rest]."""

    axis: int
    outer: Sym = 1


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that is computed at run time, for one element of the batch. Integers and bools are held as floats."""

    blob: Blob
    #: The shape for a batch of 1.
    shape: Shape
    #: None if it is the same for all elements, or the batch is fixed at 1. See `batch.py`.
    batch: BatchPosition | None = None
    #: If it is the result of an Expand: the input of that, for an operator that can broadcast it instead.
    unexpanded: Tensor | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def holding(self, blob: Blob, shape: Sequence[Sym] | None = None) -> Tensor:
        """Returns a result with the same batch position, and by default the same shape."""
        return Tensor(blob, self.shape if shape is None else tuple(shape), self.batch)

    def with_size(self, axis: int, size: Sym) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def with_rank(self, rank: int) -> Tensor:
        """Puts axes of size 1 in front, as broadcasting does."""
        added = rank - self.ndim
        if not added:
            return self
        batch = self.batch and self.batch._replace(axis=self.batch.axis + added)
        return dataclasses.replace(self, shape=(1,) * added + self.shape, batch=batch)


#: What a rule gets. An array is known now: it is a constant, or has the dtype `object` and holds sizes.
Operand = Tensor | np.ndarray


def from_constant(net: Network, array: np.ndarray) -> Tensor:
    """Returns a constant as a MemoryData, whose shape `view` will choose."""
    return Tensor(net.add_constant(array.reshape(-1)), array.shape)


def view(net: Network, blob: Blob, shape: Sequence[Sym]) -> Blob:
    """Returns the blob in this shape."""
    shape = tuple(shape)
    if blob.shape == shape:
        return blob
    if shape not in blob.views:
        blob.views[shape] = _reshaped(net, blob, shape)
    return blob.views[shape]


def _reshaped(net: Network, blob: Blob, shape: Shape) -> Blob:
    if blob.content is not None and is_fixed(shape):
        return net.add_constant(blob.content.reshape(shape))
    sizes = list(shape)
    dynamic_axes = [axis for axis, size in enumerate(shape) if isinstance(size, Expr)]
    if dynamic_axes:
        # One size can be inferred. That saves most on one that the blob itself does not have.
        inferred_axis = min(dynamic_axes, key=lambda axis: shape[axis] in blob.shape)
        sizes[inferred_axis] = -1
    if is_fixed(sizes):
        return net.add("Reshape", [blob], shape, **named_sizes(sizes))
    expressions = net.expressions_for(blob)
    text = expressions.of(sizes[::-1])
    return net.add("Reshape", expressions.blobs, shape, shape_expr=text)


def group_axes(shape: Shape, labels: Sequence[Hashable], preferred: Shape = ()) -> Groups:
    """Merges neighbors with equal labels, in the way that gives the `preferred` shape if there is one.

    An axis of size 1 may have the label None, and is then left out. There may be more groups than a blob has axes.
    """
    axes = [axis for axis, label in enumerate(labels) if label is not None]
    runs = [list(run) for _, run in itertools.groupby(axes, labels.__getitem__)]
    return _groups_giving(preferred, shape, labels, axes) or runs or [[]]


def _groups_giving(preferred: Shape, shape: Shape, labels: Sequence[Hashable], axes: list[int]) -> Groups | None:
    remaining = list(axes)
    groups = []
    for size in preferred:
        group = []
        if remaining and (size != 1 or shape[remaining[0]] == 1):
            group.append(remaining.pop(0))
        while merged_size(shape, group) != size:
            if not remaining or labels[remaining[0]] != labels[group[0]]:
                return None
            group.append(remaining.pop(0))
        groups.append(group)
    return None if remaining else groups


def merged_size(shape: Shape, axes: Sequence[int]) -> Sym:
    return sym.product(shape[axis] for axis in axes)


def grouped_shape(shape: Shape, groups: Groups) -> Shape:
    return tuple(merged_size(shape, group) for group in groups)


def grouped(net: Network, x: Tensor, groups: Groups) -> Blob:
    return view(net, x.blob, grouped_shape(x.shape, groups))


def isolate_axis(x: Tensor, axis: int) -> tuple[Groups, int]:
    """Returns groups in which this axis is alone, and the index of its group."""
    labels = [None if size == 1 else "other" for size in x.shape]
    labels[axis] = "own"
    groups = group_axes(x.shape, labels, x.blob.shape)
    return groups, groups.index([axis])


def around_axis(shape: Shape, axis: int) -> Shape:
    """Returns three sizes: of all axes before this one, of this one, and of all after it."""
    return sym.product(shape[:axis]), shape[axis], sym.product(shape[axis + 1 :])


def apply_layer(net: Network, x: Tensor, layer_type: str, **parameters: float) -> Tensor:
    """Applies a layer that treats each element on its own, and so takes a blob of any shape."""
    return x.holding(net.add(layer_type, [x.blob], x.blob.shape, **parameters))


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """Of two different dynamic sizes, either may be 1 at run time."""
    sizes = []
    for one, other in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        fixed = [size for size in (one, other) if not isinstance(size, Expr) and size != 1]
        if fixed:
            sizes.append(fixed[0])
        elif 1 in (one, other):
            sizes.append(sym.mul(one, other))
        else:
            sizes.append(sym.maximum(one, other))
    return tuple(sizes[::-1])
