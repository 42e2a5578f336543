"""Optimizes a graph from an existing file, once `lower/canonical.py` has upgraded its nodes.

The original file is the reference, so only the passes that make a graph smaller apply. Those were written for captured
graphs, and this module gives them what they count on:

- Shapes that hold at every size. The clean-up infers them all anew, whatever the file declared.
- Operators that are what their names say. Other domains have a Conv, a Gelu and an Attention of their own.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from torchferry import optimize
from torchferry.graph import editing, operators
from torchferry.graph.builder import Value, shape_of
from torchferry.optimize import tuning, written_out
from torchferry.optimize.cleanup import simplify
from torchferry.optimize.tuning.long_axes import reduce_along_fast_axes

#: They run before the other fusions, which look for these operators.
_WRITTEN_OUT = [written_out.fuse_layer_norms, written_out.fuse_gelus, written_out.fuse_gemms]
#: After one of these, a difference in the last bit can become a whole level.
_ROUNDING_TO_LEVELS = ("QuantizeLinear", "DynamicQuantizeLinear")


def optimize_imported(model: ir.Model, is_to_be_tuned: bool) -> None:
    """A graph that quantizes its activations gets only the clean-up, since the fusions round otherwise."""
    simplify(model)
    if any(node.op_type in _ROUNDING_TO_LEVELS for node in model.graph.all_nodes()):
        return
    with _foreign_nodes_hidden(model):
        for apply in _WRITTEN_OUT:
            apply(model)
        editing.clean_up(model)
        optimize.fuse(model)
        if is_to_be_tuned:
            tuning.tune_convolutions(model, imported=True)
            # Most of the tuning for transformers adds nodes. This keeps attention across channels from slowing down.
            reduce_along_fast_axes(model)
    simplify(model)


@contextlib.contextmanager
def _foreign_nodes_hidden(model: ir.Model) -> Iterator[None]:
    """Inside the block, a node that is not canonical has a type that no pass looks for."""
    op_types = {node: node.op_type for node in model.graph.all_nodes() if not operators.is_canonical(node)}
    for node, op_type in op_types.items():
        node.op_type = f"foreign::{op_type}"
    yield
    for node, op_type in op_types.items():
        node.op_type = op_type


@contextlib.contextmanager
def declared_sizes_hidden(model: ir.Model) -> Iterator[None]:
    """Inside the block, only the graph's inputs have sizes to start with. Afterwards, its ports have their own again.

    An output keeps what the file declared, unless inference has shown otherwise. Where no rank could be inferred, as
    for the result of a custom node or a Loop, the declared rank comes back, since lowering needs one.
    """
    graph = model.graph
    results = [value for node in graph.all_nodes() for value in node.outputs]
    declared = {value: value.shape for value in results}
    inputs = {value: value.shape for each in (graph, *graph.subgraphs()) for value in each.inputs}
    outputs = [shape_of(value) for value in graph.outputs]
    carried = [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for value in (*results, *carried):
        value.shape = _rank_only(value.shape)
    yield

    for value, shape in declared.items():
        if value.shape is None:
            value.shape = _rank_only(shape)
    input_axes = _names_of_input_axes(graph, inputs)
    _name_inner_sizes(graph, input_axes)
    for value, sizes in zip(graph.outputs, outputs):
        if value not in inputs:
            value.shape = _output_shape(value, sizes, input_axes)
    for value, shape in inputs.items():
        value.shape = shape


def _rank_only(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([None] * len(shape))


def _names_of_input_axes(graph: ir.Graph, declared: dict[Value, ir.Shape | None]) -> dict[Any, str | None]:
    """Maps the inferred name of each dynamic axis of the inputs to the file's. Some exporters give none, or -1."""
    names = {}
    for value in graph.inputs:
        for size, stated in zip(shape_of(value) or (), declared[value] or ()):
            if isinstance(size, str):
                names[size] = None if isinstance(stated, int) else stated.value
    return names


def _name_inner_sizes(graph: ir.Graph, input_axes: dict[Any, str | None]) -> None:
    """A size gets the file's name only if no other axis has that, so equal names still mean equal sizes."""
    counts = collections.Counter(input_axes.values())
    names = {size: name for size, name in input_axes.items() if name and counts[name] == 1}
    outputs = set(graph.outputs)
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and value not in outputs:
                value.shape = ir.Shape([names.get(size, size) for size in shape_of(value) or ()])


def _output_shape(output: Value, declared: operators.Shape | None, input_axes: dict[Any, Any]) -> ir.Shape | None:
    """Has the sizes that inference proved, and for the other axes what the file declared, if that can do no harm."""
    inferred = shape_of(output)
    if inferred is None:
        if declared is None:
            return None
        inferred = [None] * len(declared)
    if declared is None or len(declared) != len(inferred):
        declared = [None] * len(inferred)
    sizes: list[int | str | None] = []
    for stated, found in zip(declared, inferred):
        # A runtime computes with a fixed size that is declared, so one that is not proven stays only on a last result.
        is_in_doubt = isinstance(stated, int) and (found in input_axes or bool(output.uses()))
        if isinstance(found, int):
            sizes.append(found)
        elif stated is None or is_in_doubt:
            sizes.append(input_axes.get(found))
        else:
            sizes.append(stated)
    return ir.Shape(sizes)
