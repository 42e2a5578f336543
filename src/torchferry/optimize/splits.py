"""Slices or Gathers that cut a tensor into consecutive pieces become one Split."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, known
from torchferry.optimize.patterns import nodes_of


def merge_slices(model: ir.Model) -> None:
    groups: dict[Any, list[tuple[range, ir.Node]]] = collections.defaultdict(list)
    for node in nodes_of(model, "Slice"):
        x, *bounds = node.inputs
        arrays = [array for array in map(known, bounds) if array is not None and array.size == 1]
        if len(bounds) == len(arrays) == 3 and x.shape is not None:
            start, end, axis = (array.item() for array in arrays)
            if isinstance(size := x.shape[axis], int):
                groups[x, axis % len(x.shape), size, node.graph].append((range(size)[start:end], node))
    for (x, axis, size, _), found in groups.items():
        pieces = sorted(found, key=lambda piece: piece[0].start)
        edges = [0, *itertools.accumulate(len(span) for span, _ in pieces)]
        if len(pieces) > 1 and edges == [*(span.start for span, _ in pieces), size] and all(dict(pieces)):
            parts = Builder(found[0][1]).Split(x, [len(span) for span, _ in pieces], axis=axis, outputs=len(pieces))
            for (_, node), part in zip(pieces, parts):
                editing.replace(node, [part])


def merge_gathers(model: ir.Model) -> None:
    """Where a transposed tensor is unbound. ONNX Runtime would push the Transpose through Gathers, and copy twice."""
    for moved in nodes_of(model, "Transpose"):
        x, nodes = moved.outputs[0], moved.outputs[0].consumers()
        nodes = [node for node in nodes if node.op_type == "Gather" and node.graph is moved.graph]
        indices = [known(node.inputs[1]) for node in nodes if not node.attributes.get_int("axis")]
        places = [index.item() for index in indices if index is not None and not index.ndim]
        if (
            len(places) == len(nodes) > 1
            and x.shape
            and sorted(places) == [*range(len(places))]
            and x.shape[0] == len(places)
        ):
            moved.append(anchor := Builder(moved).like_anchor("Identity", [x]))
            parts = Builder(anchor).Split(x, [1] * len(places), axis=0, outputs=len(places))
            for node, place in zip(nodes, places):
                editing.replace(node, [Builder(node).Squeeze(parts[place], [0])])
