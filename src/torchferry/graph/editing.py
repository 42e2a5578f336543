"""Changes to a graph that leave it whole."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from torchferry.graph.builder import Value, constant_value


def replace(node: ir.Node, results: Sequence[Value | None], keep_types: bool = True) -> None:
    """Removes the node; the results take over the uses of its outputs, and their names where they are new."""
    graph = node.graph
    assert graph is not None
    for old, new in zip(node.outputs, results):
        if new is None:
            continue
        fresh = new.producer() is not None and not new.uses() and not new.is_graph_output()
        if old.is_graph_output() and (not fresh or new.graph is not graph):
            graph.insert_before(node, copy := ir.Node("", "Identity", [new], name=node.name))
            copy.outputs[0].type, copy.outputs[0].shape = new.type, new.shape
            new, fresh = copy.outputs[0], True
        if fresh:
            new.name = old.name
        if fresh and keep_types:
            new.type = old.type or new.type
            new.shape = _better(old.shape, new.shape)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)


def _better(old: ir.Shape | None, new: ir.Shape | None) -> ir.Shape | None:
    if old is None or new is None or len(old) != len(new):
        return new if old is None else old
    return ir.Shape([b if isinstance(b, int) and not isinstance(a, int) else a for a, b in zip(old, new)])


def clean_up(model: ir.Model) -> None:
    """Drops what is unused, stores each constant once, and gives every node and value a name of its own."""
    common.RemoveUnusedNodesPass()(model)
    _gather_constants(model.graph)
    _name(model.graph)
    used = {node.domain for node in model.graph.all_nodes()} | {""}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]


def _gather_constants(graph: ir.Graph) -> None:
    small: dict[object, Value] = {}
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is None or value.const_value is None or value.is_graph_input():
                continue
            if (
                value.const_value.size <= 64
                and value.graph in (None, graph)
                and (array := constant_value(value)) is not None
            ):
                value = small.setdefault((value.dtype, array.shape, array.tobytes()), value)
                node.replace_input_with(index, value)
            if value.producer() is None and not value.is_initializer():
                value.name = _free_name(graph, value.name or "constant")
                graph.register_initializer(value)
    for name in [
        name for name, value in graph.initializers.items() if not value.uses() and not value.is_graph_output()
    ]:
        del graph.initializers[name]


def _free_name(graph: ir.Graph, wanted: str) -> str:
    number = len(graph.initializers)
    name = wanted
    while name in graph.initializers:
        name, number = f"{wanted}_{number}", number + 1
    return name


class _Names:
    def __init__(self) -> None:
        self.taken: set[str] = set()
        self.counts: collections.Counter[str] = collections.Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self.counts[wanted] += 1
            name = f"{wanted}_{self.counts[wanted]}"
        self.taken.add(name)
        return name


def _name(graph: ir.Graph) -> None:
    nodes, values = _Names(), _Names()
    named = {*graph.inputs, *graph.outputs}
    values.taken.update(value.name or "" for value in named)
    graphs = [graph, *graph.subgraphs()]
    stored = [value for each in graphs for value in (*each.inputs, *each.initializers.values()) if value not in named]
    reserved = {value.name for value in stored}
    for value in stored:
        if value in named:
            continue
        named.add(value)
        name = values.claim(value.name or "value")
        while name != value.name and name in reserved:
            name = values.claim(value.name or "value")
        value.name = name
    for node in graph.all_nodes():
        node.name = nodes.claim(node.name or node.op_type)
        for output in node.outputs:
            if output not in named and (output.name != "" or output.uses()):
                invented = not output.name or output.name.startswith("val_")
                output.name = values.claim(f"{node.name}_out" if invented else str(output.name))
