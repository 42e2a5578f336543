"""The edits that a user asks for, with nodes and tensors chosen by name.

No edit leaves a node with a dangling input. Afterwards the graph needs `editing.clean_up`, and fresh shapes.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from torchferry.core.errors import UsageError, list_briefly, suggest
from torchferry.graph import builder, editing
from torchferry.graph.builder import Value, constant_value


def nodes(graph: ir.Graph, selector: str) -> list[ir.Node]:
    """Finds nodes by their name, or else by their type, by the name of a result, or by a pattern of names."""
    if not isinstance(selector, str):
        raise UsageError(f"Nodes are chosen by one name, type or pattern, not by {selector!r}.")
    every = list(graph.all_nodes())
    for matches in (
        lambda node: node.name == selector,
        lambda node: selector in (node.op_type, f"{node.domain}::{node.op_type}"),
        lambda node: any(output.name == selector for output in node.outputs),
        lambda node: fnmatch.fnmatchcase(node.name or "", selector),
    ):
        found = list(filter(matches, every))
        if found:
            return found
    known_names = dict.fromkeys(name for node in every for name in (node.op_type, node.name) if name)
    raise UsageError(f"No node has the name or the type '{selector}'.", hint=suggest(selector, known_names))


def tensor(graph: ir.Graph, name: str) -> Value:
    """A tensor of the main graph by its name, or the first result of the node of that name."""
    values = {node.name: node.outputs[0] for node in graph if node.name and node.outputs}
    results = [output for node in graph for output in node.outputs]
    values |= {value.name: value for value in (*graph.inputs, *results) if value.name}
    if name not in values:
        raise UsageError(f"The graph has no tensor or node '{name}'.", hint=suggest(name, values))
    return values[name]


def bypass(node: ir.Node) -> None:
    """Removes a node. Its readers get its first input that is not a constant."""
    source = next((value for value in node.inputs if value and constant_value(value) is None), None)
    if source is None or any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        raise UsageError(
            f"The node '{node.name}' cannot be removed: no single input can stand for its results.",
            hint="Replace it instead.",
        )
    editing.replace(node, [source])


def _typed(value: Value) -> Value:
    if value.type is None:
        raise UsageError(f"The type of '{value.name}' is not known, so it cannot be an input or an output.")
    return value


def add_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    for name in names:
        value = _typed(tensor(graph, name))
        if not value.is_graph_output():
            graph.outputs.append(value)


def cut(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Keeps what the outputs need, from the new inputs and whichever of the old ones are still read."""
    graph = model.graph
    starts = [_typed(tensor(graph, name)) for name in dict.fromkeys(inputs)]
    ends = [_typed(tensor(graph, name)) for name in dict.fromkeys(outputs)]
    if ends:
        graph.outputs.clear()
        graph.outputs.extend(ends)
    new_inputs = [_as_input(value) for value in starts]
    kept = [value for value in graph.inputs if value not in new_inputs]
    graph.inputs.clear()
    graph.inputs.extend([*new_inputs, *kept])
    common.RemoveUnusedNodesPass()(model)
    unused = [value.name or "" for value in new_inputs if not value.uses()]
    if unused:
        raise UsageError(f"No output depends on {list_briefly(unused)}.")
    for value in kept:
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)


def _as_input(value: Value) -> Value:
    """Returns a value that has this one's name and readers, but no node that produces it."""
    if value.is_graph_output():
        raise UsageError(f"'{value.name}' cannot be both an input and an output.")
    if value.is_graph_input():
        return value
    new_input = Value(name=value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(new_input)
    value.name = None
    return new_input


def rename(graph: ir.Graph, names: Mapping[str, str]) -> None:
    ports = {value.name or "": value for value in (*graph.inputs, *graph.outputs)}
    for old in names:
        if old not in ports:
            raise UsageError(f"The file has no input or output '{old}'.", hint=suggest(old, ports))
    renamed = [names.get(old, old) for old in ports]
    for name in renamed:
        if not name or renamed.count(name) > 1:
            raise UsageError(f"Each input and output needs a name of its own; '{name}' cannot be one.")
    for old, new in names.items():
        ports[old].name = new


def set_axes(graph: ir.Graph, name: str, sizes: Mapping[int, int | str]) -> None:
    """Sets axes of an input. A number fixes an axis, and a name frees it. Axes that shared its name change with it."""
    inputs = {value.name or "": value for value in graph.inputs}
    if name not in inputs:
        raise UsageError(f"The file has no input '{name}'.", hint=suggest(name, inputs))
    if not isinstance(sizes, Mapping):
        raise UsageError(f"The axes of '{name}' must be a dict.", hint='For example: {0: "batch", 2: 416}.')
    dims = list(builder.shape_of(inputs[name]) or [])
    for axis, size in sizes.items():
        if not -len(dims) <= axis < len(dims):
            raise UsageError(f"'{name}' has {len(dims)} axes, so there is no axis {axis}.")
        if not size or (isinstance(size, int) and size < 0):
            raise UsageError(f"An axis has a positive size or a name, not {size!r}.")
        label = dims[axis]
        if isinstance(label, str) and label != "?":
            _replace_named_axis(graph, label, size)
        dims = list(builder.shape_of(inputs[name]) or [])
        dims[axis] = size
        inputs[name].shape = ir.Shape(dims)


def _replace_named_axis(graph: ir.Graph, label: str, size: int | str) -> None:
    for value in graph.inputs:
        shape = builder.shape_of(value)
        if shape is not None:
            value.shape = ir.Shape([size if dim == label else dim for dim in shape])


def free_reshapes(graph: ir.Graph, sources: Sequence[Value]) -> None:
    """Exporters write a fixed batch into their reshapes. Those that follow these inputs get a free first axis."""
    reached = set(sources)
    for node in graph:
        if node.op_type in ("Shape", "Size") or reached.isdisjoint(node.inputs):
            continue
        reached.update(node.outputs)
        if node.op_type == "Reshape":
            _free_first_axis(node)


def _free_first_axis(reshape: ir.Node) -> None:
    """In a Reshape's shape, 0 copies the input's size, and -1 takes whatever is left."""
    x, shape_input = reshape.inputs
    requested = constant_value(shape_input)
    result_shape = reshape.outputs[0].shape
    if requested is None or not result_shape or not result_shape.is_static():
        return
    keeps_rows = x is not None and x.shape is not None and len(x.shape) > 0 and x.shape[0] == result_shape[0]
    sizes = [0, *requested[1:]] if keeps_rows else [-1, *result_shape.numpy()[1:]]
    reshape.attributes.pop("allowzero", None)
    reshape.replace_input_with(1, builder.constant(np.array(sizes, np.int64)))
