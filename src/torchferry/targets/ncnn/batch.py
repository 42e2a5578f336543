"""Follows the batch through a graph, to show that each element's outputs depend on that element alone.

A file has no batch axis, and is run once for each element. That is right only if the model never mixes them, which no
number of probes can show. So each `Tensor` carries the position of the batch, and each rule must say where it goes:

    x                     [B, 196, 96]     axis 0
    x.view(-1, 49, 96)    [4 * B, 49, 96]  axis 0
    x.transpose(0, 1)     [196, B, 96]     axis 1
    x.mean(0)             refused

A constant that meets the batch's axis must be the same for every element. Where the batch is fixed at 1 there is
nothing to mix, and no tensor has a position.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, subexpressions
from torchferry.targets.ncnn.network import Blob, Network, Shape, is_fixed
from torchferry.targets.ncnn.refusals import MixesBatch
from torchferry.targets.ncnn.tensors import BatchPosition, Operand, Tensor, from_constant


def full_shape(net: Network, x: Operand) -> Shape:
    """Returns the shape in the model, for the whole batch."""
    if isinstance(x, np.ndarray) or x.batch is None:
        return x.shape
    return x.with_size(x.batch.axis, sym.mul(x.shape[x.batch.axis], net.batch_size))


def require_apart(x: Tensor, axes: Iterable[int]) -> None:
    """For an operator that works along these axes."""
    if x.batch is not None and x.batch.axis in axes:
        raise MixesBatch


def require_leading(x: Tensor) -> None:
    """For an operator that works along all axes but the first."""
    require_apart(x, range(1, x.ndim))


def require_independent(net: Network, sizes: Iterable[Sym]) -> None:
    if depends_on_batch(net, *sizes):
        raise MixesBatch("it depends on the size of the batch")


def depends_on_batch(net: Network, *sizes: Sym) -> bool:
    """Whether a dynamic batch size is a part of any of these."""
    return isinstance(net.batch_size, Expr) and net.batch_size in subexpressions(*sizes)


def exact_quotient(dividend: Sym, divisor: Sym) -> Sym | None:
    """Returns None unless the division is known to leave no remainder."""
    quotient = sym.floordiv(dividend, divisor)
    if sym.mul(quotient, divisor) != dividend:
        return None
    return quotient


def reshaped(net: Network, x: Tensor, sizes: Sequence[Sym]) -> Tensor:
    """Gives the tensor this full shape. A reshape keeps the number of elements that come before the batch."""
    if x.batch is None:
        require_independent(net, sizes)
        return Tensor(x.blob, tuple(sizes))
    before_batch = sym.product([*x.shape[: x.batch.axis], x.batch.outer])
    for axis, size in enumerate(sizes):
        outer = exact_quotient(before_batch, sym.product(sizes[:axis]))
        if outer is not None and exact_quotient(size, sym.mul(outer, net.batch_size)) is not None:
            return _with_batch_at(net, x.blob, sizes, BatchPosition(axis, outer))
    raise MixesBatch


def _with_batch_at(net: Network, blob: Blob, sizes: Sequence[Sym], position: BatchPosition) -> Tensor:
    shape = list(sizes)
    shape[position.axis] = sym.floordiv(shape[position.axis], net.batch_size)
    require_independent(net, shape)
    return Tensor(blob, tuple(shape), position)


def common_position(operands: Iterable[Operand]) -> BatchPosition | None:
    """Returns the position that operands of one rank share, as far as they have any."""
    positions = {x.batch for x in operands if isinstance(x, Tensor) and x.batch is not None}
    if len(positions) > 1:
        raise MixesBatch
    return next(iter(positions), None)


def for_one_element(net: Network, x: Operand, position: BatchPosition | None) -> Tensor:
    """Returns the part of an operand that meets one element, where the others have their batch at this position."""
    if isinstance(x, np.ndarray):
        return from_constant(net, constant_for_one_element(net, x, position))
    if position is not None and x.batch is None and x.shape[position.axis] != 1:
        raise MixesBatch
    return x


def constant_for_one_element(net: Network, array: np.ndarray, position: BatchPosition | None) -> np.ndarray:
    if position is None or array.shape[position.axis] == 1:
        return array
    if not is_fixed([net.batch_size, position.outer]) or array.shape[position.axis] % (position.outer * net.batch_size):
        raise MixesBatch
    first, *others = split_by_element(array, position, net.batch_size)
    if not all(np.array_equal(first, other, equal_nan=array.dtype.kind == "f") for other in others):
        raise MixesBatch
    return first


def split_by_element(array: np.ndarray, position: BatchPosition, batch_size: int) -> list[np.ndarray]:
    """Returns the part of a full array that belongs to each element."""
    before = array.shape[: position.axis]
    after = array.shape[position.axis + 1 :]
    separated = array.reshape(*before, position.outer, batch_size, -1, *after)
    return [part.reshape(*before, -1, *after) for part in np.moveaxis(separated, position.axis + 1, 0)]
