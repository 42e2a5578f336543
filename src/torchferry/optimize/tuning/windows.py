"""Moves pixels into shifted windows, and back, with one Gather.

Swin rolls its feature map along two axes, and transposes it into windows. After attention it undoes those steps, and
crops what it had padded. Each step copies all the data. But none of them touches the channels, so together they only
pick rows of a matrix. The same steps are taken on the numbers of the rows, which all layers of a stage share:

    steps(x)    becomes    Gather(Reshape(x, [-1, channels]), steps(0, 1, 2, ...))

Where the steps crop the result of a linear layer, the Gather goes in front of that layer, which then has fewer rows.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, NodeCache, Value, constant_value, entries, operand_key, shape_of
from torchferry.graph.operators import OWN_DOMAIN, attribute_values, hashable_attributes
from torchferry.optimize.convolutions import only_reader
from torchferry.optimize.linear_layers import Linear, as_linear, is_standard
from torchferry.optimize.patterns import nodes_of

#: A Transpose into windows has two axes for the windows, two for the pixels of each, and one for the channels.
_LOWEST_RANK = 5
#: With fewer channels, the steps on the numbers would cost about as much as those on the data.
_FEWEST_CHANNELS = 16


def gather_windows(model: ir.Model) -> None:
    chains = {}
    for transpose in nodes_of(model, "Transpose"):
        if _keeps_channels(transpose) and len(transpose.inputs[0].shape) >= _LOWEST_RANK:
            steps = _steps_around(transpose)
            if sum(step.op_type != "Reshape" for step in steps) > 1:
                chains[steps[-1]] = steps
    if not chains:
        return
    numbering = _Numbering()
    # All is written in front of a chain's last step. So in this order, what is shared comes before its readers.
    for last in [node for node in model.graph.all_nodes() if node in chains]:
        _gather(chains[last], numbering)


def _keeps_channels(node: Any) -> bool:
    """Whether the node only moves whole rows, of a fixed length."""
    if node is None or node.op_type not in ("Reshape", "Roll", "Slice", "Transpose"):
        return False
    before = shape_of(node.inputs[0])
    after = shape_of(node.outputs[0])
    if not before or not after or before[-1] != after[-1] or None in before or node.domain not in ("", OWN_DOMAIN):
        return False
    if not isinstance(before[-1], int) or before[-1] < _FEWEST_CHANNELS:
        return False
    last_axis = (-1, len(before) - 1)
    if node.op_type == "Reshape":
        return None not in (entries(node.inputs[1]) or [None])
    if node.op_type == "Roll":
        return node.attributes.get_int("axis") not in last_axis
    if node.op_type == "Transpose":
        return attribute_values(node).get("perm", [0])[-1] in last_axis
    axes = constant_value(node.inputs[3]) if len(node.inputs) > 3 else None
    return axes is not None and not any(axis in last_axis for axis in axes.tolist())


def _steps_around(transpose: Any) -> list[Any]:
    steps = [transpose]
    while only_reader(steps[0].inputs[0]) and _keeps_channels(steps[0].inputs[0].producer()):
        steps.insert(0, steps[0].inputs[0].producer())
    while True:
        result = steps[-1].outputs[0]
        reader = only_reader(result)
        if not _keeps_channels(reader) or reader.inputs[0] is not result:
            return steps
        steps.append(reader)


def _gather(steps: list[Any], numbering: _Numbering) -> None:
    last = steps[-1]
    op = Builder(last)
    linear = _cropped_layer(steps)
    source = linear.product.inputs[0] if linear else steps[0].inputs[0]
    row_sizes = last.outputs[0].shape[:-1]
    numbers = op.Squeeze(numbering.after(steps, source), [-1])
    result = op.Gather(op.Reshape(source, [-1, source.shape[-1]]), numbers, axis=0)
    result.shape = ir.Shape([*row_sizes, source.shape[-1]])
    replaced = list(steps)
    if linear:
        result = op.MatMul(result, linear.weight)
        replaced = [linear.product, *replaced]
    if linear and linear.addition:
        result = op.Add(result, linear.bias)
        replaced.append(linear.addition)
    graph = last.graph
    editing.replace(last, [result])
    graph.remove([node for node in replaced if node is not last], safe=True)


def _cropped_layer(steps: list[Any]) -> Linear | None:
    x = steps[0].inputs[0]
    if not any(step.op_type == "Slice" for step in steps) or not only_reader(x):
        return None
    node = x.producer()
    if is_standard(node, "Add"):
        node = node.inputs[0].producer()
    linear = as_linear(node)
    if linear is None or linear.result is not x or not isinstance(linear.x.shape[-1], int):
        return None
    return linear


class _Numbering:
    """Takes steps on the numbers of a tensor's rows. One pass owns it, and what it has written once is shared."""

    def __init__(self) -> None:
        self._cache: NodeCache = {}
        self._results: dict[Hashable, Value] = {}

    def after(self, steps: list[Any], source: Value) -> Value:
        """For each row of the last step's result, the number of the row of the source that it is."""
        op = Builder(steps[-1], self._cache)
        numbers = self._of_rows(op, source, steps[0].inputs[0].shape[:-1])
        for step in steps:
            arguments = list(step.inputs[1:])
            if step.op_type == "Reshape":
                arguments = [op.shape(*(entries(step.inputs[1]) or [])[:-1], 1)]
            attrs = attribute_values(step)
            key = (numbers, step.op_type, *map(operand_key, arguments), hashable_attributes(attrs))
            if key not in self._results:
                node = op.like_anchor(step.op_type, [numbers, *arguments], attrs)
                node.domain = step.domain
                op.anchor.prepend(node)
                self._results[key] = node.outputs[0]
                self._results[key].type = numbers.type
                self._results[key].shape = ir.Shape([*step.outputs[0].shape[:-1], 1])
            numbers = self._results[key]
        return numbers

    def _of_rows(self, op: Builder, source: Value, row_sizes: Any) -> Value:
        key = (op.anchor.graph, *row_sizes)
        if key not in self._results:
            sizes = op.Shape(source, end=len(row_sizes))
            count = op.ReduceProd(sizes, keepdims=0)
            self._results[key] = op.Reshape(op.Range(0, count, 1), op.shape(sizes, 1), allowzero=1)
            self._results[key].shape = ir.Shape([*row_sizes, 1])
        return self._results[key]
