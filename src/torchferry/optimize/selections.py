"""Computes only the rows that are used, where a model ends by selecting a few of them.

A classifier reads the class token alone, and a language model often the last token. The layers in front of that treat
each token by itself, so the selection can move up through them, as far as the queries of the last attention:

    (x + mlp(norm(x)))[:, :1]    is    x[:, :1] + mlp(norm(x[:, :1]))

A walk from the outputs finds each value of which all readers need the same few rows. A walk back then rewrites the
products among those, and all that follows them. A selection that would reach no product stays where it is.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant, may_be_empty, shape_of
from torchferry.graph.operators import OWN_DOMAIN, given_inputs
from torchferry.optimize.convolutions import is_fixed
from torchferry.optimize.dataflow import is_float
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import ELEMENTWISE, are_same_sizes, copy_with

#: A Slice that ends here takes all that is left.
_END = np.iinfo(np.int64).max


class _Rows(NamedTuple):
    """So many positions of an axis, from `start` on. A negative start counts from the end."""

    axis: int
    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length or _END


#: For some inputs of a node, by their index, the axis that becomes the selected one. The others are needed whole.
_InputAxes = dict[int, int]


def select_rows_early(model: ir.Model) -> None:
    for graph in (model.graph, *model.graph.subgraphs()):
        _select_in(graph)


def _select_in(graph: ir.Graph) -> None:
    selections = {}
    for node in graph:
        rows = _selected_by(node)
        if rows is not None:
            selections[node] = rows
    if not selections:
        return
    needs = {(node, 0): rows for node, rows in selections.items()}
    plan = []
    for node in reversed(graph):
        rows = _needed_of(node, needs)
        if rows is None:
            continue
        input_axes = _input_axes(node, rows.axis)
        if input_axes:
            plan.append((node, rows, input_axes))
            needs.update({(node, index): rows._replace(axis=axis) for index, axis in input_axes.items()})

    narrowed: dict[Any, Value] = {}
    slices: dict[Any, Value] = {}
    for node, rows, input_axes in reversed(plan):
        if node.op_type in ("MatMul", "Attention") or any(x in narrowed for x in node.inputs):
            narrowed[node.outputs[0]] = _narrow(node, rows, input_axes, narrowed, slices)
    for node, rows in selections.items():
        result = narrowed.get(node.inputs[0])
        if result is None:
            continue
        if _drops_axis(node):
            result = Builder(node).Squeeze(result, [rows.axis])
        editing.replace(node, [result])
    graph.remove([value.producer() for value in narrowed], safe=True)


def _selected_by(node: Any) -> _Rows | None:
    """The rows that a Gather or a Slice takes, if their number is fixed, and at most half of a fixed size."""
    if not is_standard(node, "Gather", "Slice"):
        return None
    x, *arguments = node.inputs
    if not is_float(x) or not x.shape or not all(is_fixed(each) and each.const_value.size == 1 for each in arguments):
        return None
    numbers = [each.const_value.numpy().item() for each in arguments]
    if node.op_type == "Gather" and len(arguments[0].const_value.shape) <= 1:
        rows = _Rows(node.attributes.get_int("axis", 0), numbers[0], 1)
    elif node.op_type == "Slice" and len(numbers) >= 3 and numbers[3:] in ([], [1]):
        start, stop, axis = numbers[:3]
        if start < 0 and stop == _END:
            stop = 0
        elif (start < 0) != (stop < 0):
            return None
        rows = _Rows(axis, start, stop - start)
    else:
        return None
    size = x.shape[rows.axis]
    if isinstance(size, int):
        is_few = 0 < 2 * rows.length <= size and -size <= rows.start <= size - rows.length
    else:
        # Of an axis that may be shorter than the selection, the number of rows is not fixed.
        is_few = rows.length == 1 and rows.start in (0, -1) and not may_be_empty(size)
    return rows._replace(axis=rows.axis % len(x.shape)) if is_few else None


def _drops_axis(selection: Any) -> bool:
    return selection.op_type == "Gather" and len(selection.inputs[1].const_value.shape) == 0


def _needed_of(node: ir.Node, needs: dict[Any, _Rows]) -> _Rows | None:
    """The rows of a node's result that its readers need, if they all need the same."""
    if len(node.outputs) != 1 or node.outputs[0].is_graph_output():
        return None
    wanted = {needs.get((reader, index)) for reader, index in node.outputs[0].uses()}
    return wanted.pop() if len(wanted) == 1 else None


def _input_axes(node: Any, axis: int) -> _InputAxes | None:
    """None if the node mixes the rows of this axis, or if that cannot be told."""
    values: list[Any] = [node.outputs[0], *given_inputs(node)]
    if node.domain not in ("", OWN_DOMAIN) or len(values) < 2:
        return None
    if any(value is None or value.shape is None for value in values):
        return None
    y, x, *others = values
    rank = len(y.shape)
    if node.op_type in ELEMENTWISE:
        return _broadcast_axes(node, range(len(node.inputs)), axis)
    if node.op_type == "MatMul" and len(x.shape) == rank and len(others[0].shape) == 2 and axis < rank - 1:
        return {0: axis}
    if node.op_type == "Attention" and len(x.shape) == rank and axis == rank - 2:
        mask_axes = _broadcast_axes(node, range(3, len(given_inputs(node))), axis)
        return None if mask_axes is None else {0: axis, **mask_axes}
    if node.op_type in ("LayerNormalization", "RMSNorm"):
        first_mixed = node.attributes.get_int("axis", -1) % rank
        has_plain_weights = all(len(value.shape) <= rank - first_mixed for value in values[2:])
        return {0: axis} if axis < first_mixed and has_plain_weights else None
    if node.op_type == "Transpose" and "perm" in node.attributes:
        return {0: node.attributes.get_ints("perm")[axis]}
    if node.op_type == "Reshape" and is_fixed(others[0]) and not node.attributes.get_int("allowzero"):
        keeps_rows = are_same_sizes(x.shape[: axis + 1], y.shape[: axis + 1])
        # With no row at all, a -1 could not be resolved.
        return {0: axis} if keeps_rows and -1 not in others[0].const_value.numpy()[axis + 1 :] else None
    return None


def _broadcast_axes(node: Any, indices: range, axis: int) -> _InputAxes | None:
    """Each of these inputs must be known to have the axis in full, or to be broadcast along it."""
    result_shape = node.outputs[0].shape
    axes = {}
    for index in indices:
        shape = node.inputs[index].shape
        own_axis = axis - len(result_shape) + len(shape)
        if own_axis < 0 or shape[own_axis] == 1:
            continue
        if not are_same_sizes([shape[own_axis]], [result_shape[axis]]):
            return None
        axes[index] = own_axis
    return axes


def _narrow(
    node: Any, rows: _Rows, input_axes: _InputAxes, narrowed: dict[Any, Value], slices: dict[Any, Value]
) -> Value:
    """Writes the node again, for these rows alone."""
    inputs = list(node.inputs)
    for index, axis in input_axes.items():
        x = inputs[index]
        own_rows = rows._replace(axis=axis)
        if x not in narrowed and (x, own_rows) not in slices:
            slices[x, own_rows] = Builder(node).Slice(x, [rows.start], [rows.stop], [axis])
            slices[x, own_rows].shape = _narrowed_shape(x, own_rows)
        inputs[index] = narrowed.get(x) or slices[x, own_rows]
    if node.op_type == "Reshape":
        sizes = inputs[1].const_value.numpy().copy()
        sizes[rows.axis] = 0
        inputs[1] = constant(sizes)
    [result] = copy_with(node, inputs, [_narrowed_shape(node.outputs[0], rows)])
    return result


def _narrowed_shape(x: Value, rows: _Rows) -> ir.Shape:
    """A dynamic axis may be empty, and then so is the selection. Its size gets a name after the axis."""
    sizes = list(shape_of(x) or ())
    size = sizes[rows.axis]
    if isinstance(size, int):
        sizes[rows.axis] = rows.length
    elif size is not None:
        sizes[rows.axis] = f"min({size}, 1)"
    return ir.Shape(sizes)
