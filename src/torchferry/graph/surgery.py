"""Edits of a graph by name. None leaves a dangling input; `editing.tidy` and fresh shapes finish the job."""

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
    """By name, else by type, else by the name of a result, else by a pattern of names."""
    if not isinstance(selector, str):
        raise UsageError(f"Nodes are chosen by one name, type or pattern, not by {selector!r}.")
    every = list(graph.all_nodes())
    for matches in (
        lambda node: node.name == selector,
        lambda node: selector in (node.op_type, f"{node.domain}::{node.op_type}"),
        lambda node: any(output.name == selector for output in node.outputs),
        lambda node: fnmatch.fnmatchcase(node.name or "", selector),
    ):
        if found := list(filter(matches, every)):
            return found
    known_names = dict.fromkeys(name for node in every for name in (node.op_type, node.name) if name)
    raise UsageError(f"No node has the name or the type '{selector}'.", hint=suggest(selector, known_names))


def tensor(graph: ir.Graph, name: str) -> Value:
    """A tensor of the main graph by its name, or the first result of the node of that name."""
    values = {node.name: node.outputs[0] for node in graph if node.name and node.outputs}
    values |= {
        value.name: value for value in (*graph.inputs, *(each for node in graph for each in node.outputs)) if value.name
    }
    if name not in values:
        raise UsageError(f"The graph has no tensor or node '{name}'.", hint=suggest(name, values))
    return values[name]


def bypass(node: ir.Node) -> None:
    """What read the node's first result reads its first input that is no constant."""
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
        if not (value := _typed(tensor(graph, name))).is_graph_output():
            graph.outputs.append(value)


def cut(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Keeps what the outputs need, from the new inputs and whichever of the old ones are still read."""
    graph = model.graph
    starts, ends = ([_typed(tensor(graph, name)) for name in dict.fromkeys(names)] for names in (inputs, outputs))
    if ends:
        graph.outputs.clear()
        graph.outputs.extend(ends)
    fed = []
    for value in starts:
        if value.is_graph_output():
            raise UsageError(f"'{value.name}' cannot be both an input and an output.")
        fed.append(value if value.is_graph_input() else Value(name=value.name, type=value.type, shape=value.shape))
        if not value.is_graph_input():
            value.replace_all_uses_with(fed[-1])
            value.name = None
    kept = [value for value in graph.inputs if value not in fed]
    graph.inputs.clear()
    graph.inputs.extend([*fed, *kept])
    common.RemoveUnusedNodesPass()(model)
    if idle := [value.name or "" for value in fed if not value.uses()]:
        raise UsageError(f"No output depends on {list_briefly(idle)}.")
    for value in kept:
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)


def rename(graph: ir.Graph, names: Mapping[str, str]) -> None:
    ports = {value.name or "": value for value in (*graph.inputs, *graph.outputs)}
    if unknown := [old for old in names if old not in ports]:
        raise UsageError(f"The file has no input or output '{unknown[0]}'.", hint=suggest(unknown[0], ports))
    after = [names.get(old, old) for old in ports]
    if clash := [name for name in after if not name or after.count(name) > 1]:
        raise UsageError(f"Each input and output needs a name of its own; '{clash[0]}' cannot be one.")
    for old, new in names.items():
        ports[old].name = new


def set_axes(graph: ir.Graph, name: str, sizes: Mapping[int, int | str]) -> None:
    """A number fixes an axis, and every other of the same name. A name frees it."""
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
        if isinstance(label := dims[axis], str) and label != "?":
            for other in graph.inputs:
                if (shape := builder.shape_of(other)) is not None:
                    other.shape = ir.Shape([size if each == label else each for each in shape])
        dims = list(builder.shape_of(inputs[name]) or [])
        dims[axis] = size
        inputs[name].shape = ir.Shape(dims)


def free_reshapes(graph: ir.Graph, sources: Sequence[Value]) -> None:
    """Exporters write a fixed batch into their reshapes. Those that follow these inputs get a free first axis."""
    reached = set(sources)
    for node in graph:
        if node.op_type in ("Shape", "Size") or reached.isdisjoint(node.inputs):
            continue
        reached.update(node.outputs)
        shape = node.outputs[0].shape
        if (
            node.op_type != "Reshape"
            or (wanted := constant_value(node.inputs[1])) is None
            or not shape
            or not shape.is_static()
        ):
            continue
        source = node.inputs[0] and node.inputs[0].shape
        keeps_rows = isinstance(source, ir.Shape) and len(source) > 0 and source[0] == shape[0]
        sizes = [0, *wanted[1:]] if keeps_rows else [-1, *shape.numpy()[1:]]
        node.attributes.pop("allowzero", None)
        node.replace_input_with(1, builder.constant(np.array(sizes, np.int64)))
