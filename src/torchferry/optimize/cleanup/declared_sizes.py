"""Keeps the sizes that a file only claims away from the passes, and gives its ports their own names back afterwards.

Exporters often declare the sizes of their example, or give an output's axis the name of an input's that it does not
equal. A runtime computes with what is declared, so a false claim must not reach nodes that it did not reach before:

    x: [n, 2]    y = Concat(x, x), declared as [2, 2]    s = Shape(y)        y is now declared as [?, 2]
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph import files, operators
from torchferry.graph.builder import Value, shape_of

#: Maps the inferred name of each dynamic axis of the inputs to the file's name for it, or to None.
_InputAxes = dict[Any, str | None]


class _DeclaredOutput(NamedTuple):
    """What the file said of an output, and whether any of its nodes read that output."""

    sizes: operators.Shape | None
    had_readers: bool


@contextlib.contextmanager
def declared_sizes_hidden(model: ir.Model) -> Iterator[None]:
    """Inside the block, only the graph's inputs have sizes to start with. Afterwards, its ports have their own again.

    An output keeps what the file declared, unless inference has shown otherwise. Where no rank could be inferred, as
    for the result of a custom node or a Loop, the declared rank comes back, since lowering needs one.
    """
    graph = model.graph
    results = [value for node in graph.all_nodes() for value in node.outputs]
    carried = [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for value in (*carried, *graph.outputs):
        files.forget_negative_sizes(value)
    result_shapes = {value: value.shape for value in results}
    input_shapes = {value: value.shape for value in (*graph.inputs, *carried)}
    outputs = [_DeclaredOutput(shape_of(value), bool(value.uses())) for value in graph.outputs]
    for value in (*results, *carried):
        value.shape = _rank_only(value.shape)
    yield

    for value, shape in result_shapes.items():
        if value.shape is None:
            value.shape = _rank_only(shape)
    input_axes = _names_of_input_axes(graph, input_shapes)
    _name_inner_sizes(graph, input_axes)
    for value, declared in zip(graph.outputs, outputs):
        if value not in input_shapes:
            value.shape = _output_shape(value, declared, input_axes)
    for value, shape in input_shapes.items():
        value.shape = shape


def _rank_only(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([None] * len(shape))


def _names_of_input_axes(graph: ir.Graph, declared: dict[Value, ir.Shape | None]) -> _InputAxes:
    names = {}
    for value in graph.inputs:
        for size, stated in zip(shape_of(value) or (), declared[value] or ()):
            if isinstance(size, str):
                names[size] = None if isinstance(stated, int) else stated.value
    return names


def _name_inner_sizes(graph: ir.Graph, input_axes: _InputAxes) -> None:
    """A size gets the file's name only if no other axis has that, so equal names still mean equal sizes."""
    counts = collections.Counter(input_axes.values())
    names = {size: name for size, name in input_axes.items() if name and counts[name] == 1}
    outputs = set(graph.outputs)
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and value not in outputs:
                value.shape = ir.Shape([names.get(size, size) for size in shape_of(value) or ()])


def _output_shape(output: Value, declared: _DeclaredOutput, input_axes: _InputAxes) -> ir.Shape | None:
    """Has the sizes that inference proved, and for the other axes what the file declared, if that can do no harm."""
    inferred = shape_of(output)
    stated_sizes = declared.sizes
    if inferred is None:
        if stated_sizes is None:
            return None
        inferred = [None] * len(stated_sizes)
    if stated_sizes is None or len(stated_sizes) != len(inferred):
        stated_sizes = [None] * len(inferred)

    has_readers = bool(output.uses())
    sizes: list[int | str | None] = []
    for stated, found in zip(stated_sizes, inferred):
        if isinstance(stated, int):
            # A runtime computes with a fixed size, so one that is not proven stays only on a last result.
            is_in_doubt = has_readers or found in input_axes
        else:
            # It also reuses buffers by the names of sizes, so an input's name must not reach new readers unproven.
            is_in_doubt = has_readers and not declared.had_readers and stated in input_axes.values()
        if isinstance(found, int):
            sizes.append(found)
        elif stated is None or is_in_doubt:
            sizes.append(input_axes.get(found))
        else:
            sizes.append(stated)
    return ir.Shape(sizes)
