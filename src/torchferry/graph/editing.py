"""The two steps that every pass over a graph needs: replacing a node, and cleaning up afterwards."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from torchferry.graph.builder import Value

#: Equal constants of up to this many elements are stored once. Comparing weights would cost more than it saves.
_LARGEST_SHARED_CONSTANT = 64


def replace(node: ir.Node, results: Sequence[Value | None], keep_types: bool = True) -> None:
    """Removes a node, and gives the uses of its outputs to `results`.

    A result that nothing used before also takes the old output's name and, with `keep_types`, its type and shape.
    """
    graph = node.graph
    assert graph is not None
    for old, new in zip(node.outputs, results):
        if new is None:
            continue
        is_unused = new.producer() is not None and not new.uses() and not new.is_graph_output()
        # An output of a graph must keep its name, and must be made inside that graph.
        if old.is_graph_output() and (not is_unused or new.graph is not graph):
            new = _copy_before(node, new)
            is_unused = True
        if is_unused:
            new.name = old.name
        if is_unused and keep_types:
            new.type = old.type or new.type
            new.shape = _merge_shapes(old.shape, new.shape)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)


def clean_up(model: ir.Model) -> None:
    """Drops what is unused, stores each constant once, and gives every node and value a name of its own."""
    common.RemoveUnusedNodesPass()(model)
    _store_constants(model.graph)
    _assign_unique_names(model.graph)
    used_domains = {node.domain for node in model.graph.all_nodes()} | {""}
    for domain in set(model.opset_imports) - used_domains:
        del model.opset_imports[domain]


def count_nodes(graph: ir.Graph) -> int:
    """Counts those of its subgraphs too."""
    return sum(1 for _ in graph.all_nodes())


def _copy_before(node: ir.Node, value: Value) -> Value:
    identity = ir.Node("", "Identity", [value], name=node.name)
    node.prepend(identity)
    [copy] = identity.outputs
    copy.type = value.type
    copy.shape = value.shape
    return copy


def _merge_shapes(old: ir.Shape | None, new: ir.Shape | None) -> ir.Shape | None:
    """The old shape, with the fixed sizes that only the new one knows."""
    if old is None:
        return new
    if new is None or len(old) != len(new):
        return old
    sizes = []
    for old_size, new_size in zip(old, new):
        is_newly_fixed = isinstance(new_size, int) and not isinstance(old_size, int)
        sizes.append(new_size if is_newly_fixed else old_size)
    return ir.Shape(sizes)


def _store_constants(graph: ir.Graph) -> None:
    """Makes the initializers of the main graph exactly the constants that are in use."""
    shared: dict[Hashable, Value] = {}
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is None or value.const_value is None or value.is_graph_input():
                continue
            # In TFLite, equal levels with other scales are other numbers.
            is_shareable = value.const_value.size <= _LARGEST_SHARED_CONSTANT and "scale" not in value.meta
            if is_shareable and value.graph in (None, graph):
                array = value.const_value.numpy()
                value = shared.setdefault((value.dtype, array.shape, array.tobytes()), value)
                node.replace_input_with(index, value)
            if value.producer() is None and not value.is_initializer():
                value.name = _free_initializer_name(graph, value.name or "constant")
                graph.register_initializer(value)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]


def _free_initializer_name(graph: ir.Graph, wanted: str) -> str:
    number = len(graph.initializers)
    name = wanted
    while name in graph.initializers:
        name = f"{wanted}_{number}"
        number += 1
    return name


class _Namespace:
    """Hands out each name once: `Add`, then `Add_1`, `Add_2`."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._suffixes: collections.Counter[str] = collections.Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self.taken.add(name)
        return name


def _assign_unique_names(graph: ir.Graph) -> None:
    """The graph's inputs and outputs keep their names. Weights choose next, and the results of nodes last."""
    value_names = _Namespace()
    named = {*graph.inputs, *graph.outputs}
    value_names.taken.update(value.name or "" for value in named)

    declared: list[Value] = []
    for each in (graph, *graph.subgraphs()):
        declared += [value for value in (*each.inputs, *each.initializers.values()) if value not in named]
    # A graph finds its initializers by name, so none may be renamed to a name that another still has.
    reserved = {value.name for value in declared}
    for value in dict.fromkeys(declared):
        name = value_names.claim(value.name or "value")
        while name != value.name and name in reserved:
            name = value_names.claim(value.name or "value")
        value.name = name
    named.update(declared)

    node_names = _Namespace()
    for node in graph.all_nodes():
        node.name = node_names.claim(node.name or node.op_type)
        for output in node.outputs:
            is_omitted = output.name == "" and not output.uses()
            if output in named or is_omitted:
                continue
            # onnx_ir calls an unnamed value `val_7`, which tells a reader less than its node's name does.
            if not output.name or output.name.startswith("val_"):
                output.name = value_names.claim(f"{node.name}_out")
            else:
                output.name = value_names.claim(output.name)
