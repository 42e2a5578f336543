"""Gives each part of a packed projection a product of its own.

Queries, keys and values often come from one linear layer, as do the two halves of a gated MLP:

    q, k, v = (x @ W).split(64, -1)    becomes    q = x @ W[:, :64],  k = x @ W[:, 64:128],  v = x @ W[:, 128:]

Three products take as long as the one, and taking its result apart is a copy that goes away. On its way to the Split,
or to one Gather for each part, the result may have been reshaped into heads, and transposed. The parts then are too.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, entries, shape_of
from torchferry.graph.operators import given_inputs
from torchferry.optimize.convolutions import in_place_of, is_fixed, only_reader
from torchferry.optimize.linear_layers import Linear, as_linear, is_standard, shared_weights
from torchferry.optimize.patterns import nodes_of

#: Columns that do not lie side by side have to be copied, which is done for matrices of up to so many elements.
_LARGEST_COPIED = 2**20


class _Packed(NamedTuple):
    """The result of a linear layer, where it is taken apart."""

    value: Any
    #: What the Reshape asks for on the axes of the rows. None if there is no Reshape.
    row_sizes: list[Any] | None
    #: The number of each column, in the shape that the last axis was given.
    columns: np.ndarray
    perm: list[int]


class _Part(NamedTuple):
    """What a Split or a Gather takes out of a packed value, such as the queries."""

    value: Any
    #: The axis of the packed value from which it is taken.
    axis: int
    #: A number, if the part does not have that axis.
    positions: int | slice


def unpack_projections(model: ir.Model) -> None:
    found = []
    for product in nodes_of(model, "MatMul"):
        linear = as_linear(product)
        if linear is None:
            continue
        packed = _follow(linear)
        if packed is None:
            continue
        parts = _parts(packed.value)
        if parts:
            found.append((linear, packed, parts))
    if not found:
        return
    shared = shared_weights(model.graph)
    # The last layer goes first, since a part may be the input of the next.
    for linear, packed, parts in reversed(found):
        if linear.weight not in shared:
            _unpack(linear, packed, parts)


def _follow(linear: Linear) -> _Packed | None:
    """Follows the result through the Reshapes and the Transpose that alone read it."""
    value = linear.result
    rank = len(linear.x.shape)
    row_sizes = None
    columns = np.arange(linear.width)
    while is_standard(only_reader(value), "Reshape"):
        reshape = only_reader(value)
        sizes = entries(reshape.inputs[1])
        shape = shape_of(reshape.outputs[0])
        if sizes is None or shape is None or None in sizes or reshape.attributes.get_int("allowzero"):
            return None
        column_sizes = _last_sizes(shape, linear.width)
        if column_sizes is None:
            return None
        copied_axes = range(len(linear.x.shape) - 1) if row_sizes is None else ()
        rank = len(shape)
        row_sizes = sizes[: rank - len(column_sizes)]
        if any(size == 0 and axis not in copied_axes for axis, size in enumerate(row_sizes)):
            return None
        columns = columns.reshape(column_sizes)
        value = reshape.outputs[0]
    transpose = only_reader(value)
    if is_standard(transpose, "Transpose") and "perm" in transpose.attributes:
        return _Packed(transpose.outputs[0], row_sizes, columns, list(transpose.attributes.get_ints("perm")))
    return _Packed(value, row_sizes, columns, list(range(rank)))


def _last_sizes(shape: Any, width: int) -> list[int] | None:
    """The fewest sizes at the end of a shape that multiply to the width."""
    sizes: list[int] = []
    for size in reversed(shape):
        if not isinstance(size, int):
            break
        sizes.insert(0, size)
        if math.prod(sizes) == width:
            return sizes
    return None


def _parts(value: Any) -> list[_Part] | None:
    """The parts, if nothing else is read of the value, and no element is in two of them."""
    readers = value.consumers()
    if value.is_graph_output() or value.shape is None or any(node.graph is not value.graph for node in readers):
        return None
    axes = {node.attributes.get_int("axis", 0) for node in readers if is_standard(node, "Split", "Gather")}
    if len(axes) != 1:
        return None
    axis = axes.pop() % len(value.shape)
    if len(readers) == 1 and readers[0].op_type == "Split":
        split = readers[0]
        if len(given_inputs(split)) != 2 or not is_fixed(split.inputs[1]):
            return None
        bounds = [0, *np.cumsum(split.inputs[1].const_value.numpy()).tolist()]
        return [_Part(part, axis, slice(*bounds[index : index + 2])) for index, part in enumerate(split.outputs)]
    size = value.shape[axis]
    if not isinstance(size, int) or not all(map(_takes_one_position, readers)):
        return None
    positions = [node.inputs[1].const_value.numpy().item() for node in readers]
    if len(set(positions)) != len(positions) or not all(0 <= position < size for position in positions):
        return None
    return [_Part(node.outputs[0], axis, position) for node, position in zip(readers, positions)]


def _takes_one_position(node: Any) -> bool:
    return is_standard(node, "Gather") and is_fixed(node.inputs[1]) and len(node.inputs[1].const_value.shape) == 0


def _unpack(linear: Linear, packed: _Packed, parts: list[_Part]) -> None:
    source_axis = packed.perm[parts[0].axis]
    column_axis = source_axis - (len(packed.perm) - packed.columns.ndim)
    if column_axis < 0:
        return  # The parts are rows.
    columns = [packed.columns[(slice(None),) * column_axis + (part.positions,)] for part in parts]
    if any(each.ndim == 0 or each.size == 0 for each in columns):
        return
    if not all(map(_are_adjacent, columns)) and linear.weight.const_value.size > _LARGEST_COPIED:
        return
    perm = packed.perm
    if isinstance(parts[0].positions, int):
        perm = [axis - (axis > source_axis) for axis in perm if axis != source_axis]

    results = {}
    for part, own_columns in zip(parts, columns):
        op = Builder(part.value.producer())
        result = _project(op, linear, own_columns.reshape(-1))
        if packed.row_sizes is not None:
            result = op.Reshape(result, op.shape(*packed.row_sizes, *own_columns.shape))
            if part.value.shape is not None:
                result.shape = ir.Shape([part.value.shape[axis] for axis in np.argsort(perm).tolist()])
        if perm != sorted(perm):
            result = op.Transpose(result, perm=perm)
        results[part.value] = result
    for node in packed.value.consumers():
        editing.replace(node, [results[value] for value in node.outputs])
    unused = [packed.value.producer()]
    while unused[-1] is not linear.product:
        data = min(unused[-1].inputs, key=is_fixed)
        unused.append(data.producer())
    linear.product.graph.remove(unused, safe=True)


def _are_adjacent(columns: np.ndarray) -> bool:
    return bool(columns.max() - columns.min() + 1 == columns.size)


def _project(op: Builder, linear: Linear, columns: np.ndarray) -> Value:
    """These columns of the layer's result. Adjacent ones are a view of the weights."""
    index = slice(columns[0], columns[-1] + 1) if _are_adjacent(columns) else columns
    result: Value = op.MatMul(linear.x, in_place_of(linear.weight, linear.weight.const_value.numpy()[:, index]))
    if linear.bias is None:
        return result
    return op.Add(result, in_place_of(linear.bias, linear.bias.const_value.numpy()[index]))
