"""Rules that select elements: Gather and its relatives, Scatter with constant indices, and Where.

ncnn has no Gather. Constant indices are mostly a few runs, which are cropped and joined. All others go through
GridSample, which with nearest sampling copies one pixel for each point of its grid:

    Gather([a, b, c, d], [2, 0])        GridSample(an image of 1 x 4, at x = 0.25 and x = -0.75)

Only an input of integers can be the indices of an Embed, since every other blob holds floats.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import COUNTS_FROM_END, constant_value, is_size
from torchferry.lower.builder import NoEquivalent
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn import batch, elementwise, movement, slicing, tensors
from torchferry.targets.ncnn.elementwise import binary
from torchferry.targets.ncnn.movement import as_tensor
from torchferry.targets.ncnn.network import Blob, Network, Shape, is_fixed, rules
from torchferry.targets.ncnn.refusals import MixesBatch
from torchferry.targets.ncnn.size_values import as_data, size_value
from torchferry.targets.ncnn.tensors import BatchPosition, Operand, Tensor

#: With more runs than this, one GridSample is smaller than their Crops.
_MOST_RUNS = 32
#: Along an axis up to this long, a float32 coordinate between -1 and 1 is safely nearest to the right pixel.
_LONGEST_AXIS = 2**20
#: GridSample computes the offset of a pixel in float32 too.
_MOST_PIXELS = 2**24
_NEAREST_SAMPLES = 2
#: Stands for the owner of a value that is the same for all elements of the batch.
_SHARED = -1

_NAN_MAY_SHOW = "In ncnn, a Where of dynamic or very large sizes is a Min and a Max, which may not keep a NaN out"
#: The operators that can make NaN of finite numbers.
_NAN_SOURCES = {"Acos", "Asin", "Div", "Log", "Pow", "Reciprocal", "Sqrt"}
#: The search for those ends at these. A NaN that reaches one spoils more elements than a Where is there to replace.
_MIXING_LAYERS = {"Conv", "ConvTranspose", "MatMul"}


@rules("Gather")
def gather(net: Network, x: Operand, indices: Operand, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    is_lookup = axis == 0 and not net.node.meta.get(COUNTS_FROM_END)  # Embed reads row 0 for a negative index.
    if is_lookup and isinstance(x, np.ndarray) and isinstance(indices, Tensor) and indices.blob.integers:
        return _embed(net, x, indices, indices.blob.integers)
    x = as_tensor(net, x)
    batch.require_apart(x, [axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    position = x.batch
    if position is not None and position.axis > axis:
        position = position._replace(axis=position.axis + indices.ndim - 1)
    if isinstance(indices, Tensor) and indices.batch is not None:
        if position is not None:
            raise MixesBatch
        position = indices.batch._replace(axis=axis + indices.batch.axis)
    return Tensor(_take(net, Tensor(x.blob, x.shape), axis, indices), shape, position)


def _embed(net: Network, table: np.ndarray, indices: Tensor, integers: Blob) -> Tensor:
    net.remark(f"ncnn clamps an index into its table, so keep that input between 0 and {len(table) - 1}")
    count = sym.product(indices.shape)
    parameters = {"num_output": table[0].size, "input_dim": len(table), "weight_data_size": table.size}
    blob = net.add("Embed", [tensors.view(net, integers, [count])], (count, table[0].size), [table], **parameters)
    return indices.holding(blob, (*indices.shape, *table.shape[1:]))


def _take(net: Network, x: Tensor, axis: int, indices: Operand) -> Blob:
    """Gathers along an axis, for one element of the batch. Indices may be negative."""
    size = x.shape[axis]
    if isinstance(indices, Tensor):
        return _sample(net, x, axis, _from_front(net, indices, size))
    if not indices.size:
        raise NoEquivalent("no blob can be empty")
    flat = indices.reshape(-1)
    if flat.size == 1:
        return slicing.crop(net, x, axis, slicing.from_front(flat.item(), size), 1).blob
    if flat.dtype == object or (isinstance(size, Expr) and (flat < 0).any()):
        return _sample(net, x, axis, _from_front(net, as_tensor(net, as_data(net, flat)), size))
    if not isinstance(size, Expr):
        flat = flat % size
    steps = np.diff(flat)
    if steps[0] > 0 and (steps == steps[0]).all():
        return slicing.take_strided(net, x, axis, int(flat[0]), len(flat), int(steps[0])).blob
    starts = np.flatnonzero(steps != 1) + 1
    if len(starts) >= _MOST_RUNS:
        return _sample(net, x, axis, flat)
    parts = [slicing.crop(net, x, axis, int(run[0]), len(run)) for run in np.split(flat, starts)]
    return movement.join(net, parts, axis).blob


def _from_front(net: Network, indices: Tensor, size: Sym) -> Tensor:
    is_negative = elementwise.is_positive(net, elementwise.unary(net, "Neg", indices))
    return binary(net, "Add", indices, binary(net, "Mul", is_negative, size_value(net, size)))


def _coordinates(net: Network, indices: Operand, size: Sym) -> Any:
    """Returns where the centers of these pixels lie, on an axis that runs from -1 to 1."""
    if isinstance(size, Expr):
        net.limit_size(size, _LONGEST_AXIS)
    elif size > _LONGEST_AXIS:
        raise NoEquivalent(f"it selects among at most {_LONGEST_AXIS:,} elements")
    centers = binary(net, "Add", binary(net, "Mul", indices, 2), 1)
    return binary(net, "Sub", binary(net, "Div", centers, size_value(net, size)), 1)


def _sample(net: Network, x: Tensor, axis: int, indices: Operand) -> Blob:
    """Makes the axis the width of an image with one row, and all other axes its channels."""
    before, size, after = tensors.around_axis(x.shape, axis)
    count = sym.product(indices.shape)
    column: Operand = indices.reshape(-1, 1) if isinstance(indices, np.ndarray) else Tensor(indices.blob, (count, 1))
    points = as_tensor(net, binary(net, "Mul", _coordinates(net, column, size), np.array([1, 0], np.float32)))
    rows = movement.transpose(net, Tensor(x.blob, (before, size, after)), perm=[0, 2, 1])
    image = tensors.view(net, rows.blob, (sym.mul(before, after), 1, size))
    sampled = _nearest_pixels(net, image, tensors.view(net, points.blob, (1, count, 2)))
    return movement.transpose(net, Tensor(sampled, (before, after, count)), perm=[0, 2, 1]).blob


def _nearest_pixels(net: Network, image: Blob, grid: Blob) -> Blob:
    return net.add("GridSample", [image, grid], (image.shape[0], *grid.shape[:2]), sample_type=_NEAREST_SAMPLES)


@rules("GatherElements")
def gather_elements(net: Network, x: Operand, indices: Operand, *, axis: int = 0) -> Tensor:
    """Computes each element's index in the flattened data."""
    axis %= x.ndim
    position = batch.common_position([x, indices])
    data, chosen = (batch.for_one_element(net, each, position) for each in (x, as_data(net, indices)))
    batch.require_apart(data, [axis])
    if position is not None and position.axis != axis and data.shape[position.axis] != chosen.shape[position.axis]:
        raise MixesBatch
    if data.batch is not None and chosen.batch is None and indices.shape[data.batch.axis] == 1:
        raise MixesBatch  # It takes the first element only.
    flat: Operand = np.zeros((), np.float32)
    for other, size in enumerate(chosen.shape):
        if other == axis:
            along: Operand = _from_front(net, Tensor(chosen.blob, chosen.shape), data.shape[axis])
        else:
            along = _along_axis(elementwise.arange(net, size), other, chosen.ndim)
        stride = size_value(net, sym.product(data.shape[other + 1 :]))
        flat = binary(net, "Add", flat, binary(net, "Mul", along, stride))
    blob = _sample(net, Tensor(data.blob, (sym.product(data.shape),)), 0, flat)
    return Tensor(blob, chosen.shape, position)


def _along_axis(vector: Operand, axis: int, rank: int) -> Operand:
    shape = (*vector.shape, *[1] * (rank - axis - 1))
    return vector.reshape(shape) if isinstance(vector, np.ndarray) else Tensor(vector.blob, shape)


# Constant indices in several axes


@rules("GatherND")
def gather_nd(net: Network, x: Operand, indices: Operand, *, batch_dims: int = 0) -> Tensor:
    index = _index_tuple(indices)
    return _rearranged(net, [x], lambda data: data[index])


@rules("ScatterND")
def scatter_nd(net: Network, x: Operand, indices: Operand, updates: Operand, *, reduction: str = "none") -> Tensor:
    return _scattered(net, x, _index_tuple(indices), updates, reduction)


@rules("ScatterElements")
def scatter_elements(
    net: Network, x: Operand, indices: Operand, updates: Operand, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    positions = _constant_indices(indices)
    index: list[np.ndarray] = list(np.indices(positions.shape, sparse=True))
    index[axis] = positions
    return _scattered(net, x, tuple(index), updates, reduction)


def _constant_indices(indices: Operand) -> np.ndarray:
    if isinstance(indices, Tensor) or indices.dtype == object:
        raise NoEquivalent("its 'indices' must be a constant")
    return indices


def _index_tuple(indices: Operand) -> tuple[np.ndarray, ...]:
    return tuple(np.moveaxis(_constant_indices(indices), -1, 0))


def _scattered(net: Network, x: Operand, index: tuple[np.ndarray, ...], updates: Operand, reduction: str) -> Tensor:
    if reduction != "none":
        raise NoEquivalent("it can only replace elements")

    def scatter(data: np.ndarray, new: np.ndarray) -> np.ndarray:
        result = data.copy()
        result[index] = new
        return result

    return _rearranged(net, [x, updates], scatter)


def _rearranged(net: Network, operands: Sequence[Operand], rearrange: Callable[..., np.ndarray]) -> Tensor:
    """For an operator that only moves elements: runs it on their numbers, and gathers what those name.

    It is also run on the element of the batch that owns each, which shows whether it keeps them apart.
    """
    parts: list[Tensor] = []
    numbers = []
    owners = []
    for x in operands:
        part, own_numbers, own_owners = _numbered(net, x)
        numbers.append(own_numbers + sum(each.shape[0] for each in parts))
        owners.append(own_owners)
        parts.append(part)
    chosen = rearrange(*numbers)
    position = _position_of(net, rearrange(*owners))
    chosen = batch.constant_for_one_element(net, chosen, position)
    return Tensor(_take(net, movement.join(net, parts, 0), 0, chosen), chosen.shape, position)


def _numbered(net: Network, x: Operand) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Returns the values as a vector, and for each place in the full tensor its index in that, and its owner."""
    if isinstance(x, np.ndarray):
        values, numbers = np.unique(x, return_inverse=True)
        return tensors.from_constant(net, values), numbers.reshape(x.shape), np.full(x.shape, _SHARED)
    shape = batch.full_shape(net, x)
    movement.require_fixed(shape, "the sizes of its inputs")
    vector = Tensor(x.blob, (math.prod(x.shape),))
    numbers = np.arange(math.prod(x.shape))
    if x.batch is None:
        return vector, numbers.reshape(shape), np.full(shape, _SHARED)
    by_element = numbers.reshape(math.prod(x.shape[: x.batch.axis]) * x.batch.outer, 1, -1)
    spread = np.broadcast_arrays(by_element, np.arange(net.batch_size).reshape(-1, 1))
    return vector, spread[0].reshape(shape), spread[1].reshape(shape)


def _position_of(net: Network, owners: np.ndarray) -> BatchPosition | None:
    if (owners == _SHARED).all():
        return None
    for axis, size in enumerate(owners.shape):
        if size % net.batch_size == 0:
            parts = batch.split_by_element(owners, BatchPosition(axis), net.batch_size)
            if all(np.isin(part, [_SHARED, element]).all() for element, part in enumerate(parts)):
                return BatchPosition(axis)
    raise MixesBatch


# Where


@rules("Where")
def where(net: Network, condition: Operand, chosen: Operand, otherwise: Operand) -> Any:
    """A sum of products would make NaN of an infinity on the side that is not chosen."""
    operands = elementwise.aligned(net, [condition, chosen, otherwise])
    shape: Shape = ()
    for x in operands:
        shape = tensors.broadcast_shapes(shape, x.shape)
    dtype = net.node.outputs[0].dtype
    is_float = dtype is None or dtype.is_floating_point()
    may_hold_nan = is_float and any(isinstance(x, Tensor) or np.isnan(x).any() for x in (chosen, otherwise))
    if may_hold_nan and _can_sample(shape) and (is_fixed(shape) or _is_there_for_nan(net.node)):
        return Tensor(_sample_either(net, shape, *operands), shape, batch.common_position(operands))
    if may_hold_nan:
        net.warn(_NAN_MAY_SHOW)
    ceiling = binary(net, "Mul", binary(net, "Sub", condition, 0.5), math.inf)
    floor = binary(net, "Mul", ceiling, -1)
    return binary(net, "Max", binary(net, "Min", chosen, ceiling), binary(net, "Min", otherwise, floor))


def _is_there_for_nan(where: ir.Node) -> bool:
    """Whether a NaN can arise on the way to a Where, or is tested for. Only that is worth a limit on dynamic sizes."""
    pending = [where]
    seen = {where}
    while pending:
        node = pending.pop()
        if _makes_or_tests_nan(node):
            return True
        for producer in node.predecessors():
            if producer not in seen and producer.op_type not in _MIXING_LAYERS and not is_size(producer.outputs[0]):
                seen.add(producer)
                pending.append(producer)
    return False


def _makes_or_tests_nan(node: ir.Node) -> bool:
    constants = [constant_value(x) for x in node.inputs]
    if any(array is not None and array.dtype.kind == "f" and np.isnan(array).any() for array in constants):
        return True
    if node.op_type == "Equal":
        return node.inputs[0] is node.inputs[1]
    if node.op_type == "Div" and constants[1] is not None:
        return not constants[1].all()
    if node.op_type == "Pow" and constants[1] is not None:
        return bool(((constants[1] % 1 != 0) | (constants[1] < 0)).any())
    return node.op_type in _NAN_SOURCES


def _can_sample(shape: Shape) -> bool:
    """Dynamic sizes count as their smallest."""
    rows, columns = (sym.bounds(size)[0] for size in _as_matrix(shape))
    return 2 * rows * columns <= _MOST_PIXELS and max(2 * rows, columns) <= _LONGEST_AXIS


def _as_matrix(shape: Shape) -> tuple[Sym, Sym]:
    return sym.product(shape[:-1]), sym.product(shape[-1:])


def _sample_either(net: Network, shape: Shape, *operands: Tensor) -> Blob:
    """Lays the two sides above each other in one image. A true condition moves a point down by half of that."""
    rows, columns = _as_matrix(shape)
    condition, chosen, otherwise = (
        Tensor(movement.broadcast_to(net, x, shape).blob, (rows, columns, 1)) for x in operands
    )
    if not is_fixed(shape):
        net.limit_size(sym.product(shape), _MOST_PIXELS // 2)
    height = sym.mul(2, rows)
    image = tensors.view(net, movement.join(net, [otherwise, chosen], 0).blob, (1, height, columns))
    across, down = np.eye(2, dtype=np.float32)
    row_centers = _coordinates(net, _along_axis(elementwise.arange(net, rows), 0, 3), height)
    column_centers = _coordinates(net, _along_axis(elementwise.arange(net, columns), 1, 3), columns)
    points = binary(net, "Mul", condition, down)
    points = binary(net, "Add", points, binary(net, "Mul", row_centers, down))
    points = binary(net, "Add", points, binary(net, "Mul", column_centers, across))
    return _nearest_pixels(net, image, tensors.view(net, points.blob, (rows, columns, 2)))
