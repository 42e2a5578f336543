"""Slices that cut a tensor into consecutive pieces become one Split."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, constant_value
from torchferry.optimize.patterns import nodes_of


def merge_slices(model: ir.Model) -> None:
    groups: dict[Any, list[tuple[range, ir.Node]]] = collections.defaultdict(list)
    for node in nodes_of(model, "Slice"):
        x, *bounds = node.inputs
        arrays = [array for array in map(constant_value, bounds) if array is not None and array.size == 1]
        if len(bounds) == len(arrays) == 3 and x.shape is not None:
            start, end, axis = (array.item() for array in arrays)
            if isinstance(size := x.shape[axis], int):
                groups[x, axis % len(x.shape), size, node.graph].append((range(size)[start:end], node))
    for (_, axis, size, _), found in groups.items():
        pieces = sorted(found, key=lambda piece: piece[0].start)
        edges = [0, *itertools.accumulate(len(span) for span, _ in pieces)]
        if len(pieces) > 1 and edges == [*(span.start for span, _ in pieces), size] and all(dict(pieces)):
            x = found[0][1].inputs[0]  # it may have been a slice itself, and be a part by now
            parts = Builder(found[0][1]).Split(x, [len(span) for span, _ in pieces], axis=axis, outputs=len(pieces))
            for (_, node), part in zip(pieces, parts):
                editing.replace(node, [part])
