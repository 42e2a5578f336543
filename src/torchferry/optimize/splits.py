"""Replaces the Slices that cut a tensor into consecutive pieces with one Split.

`q, k, v = qkv.chunk(3, -1)` is captured as three Slices, since each piece is a view. A Split reads the tensor once.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.optimize.patterns import nodes_of


class _SlicedAxis(NamedTuple):
    """An axis of fixed size, and the graph in which it is sliced."""

    tensor: Value
    axis: int
    size: int
    graph: ir.Graph | None


class _Piece(NamedTuple):
    """A Slice, and the positions that it takes."""

    span: range
    node: ir.Node


def merge_slices(model: ir.Model) -> None:
    groups: dict[_SlicedAxis, list[_Piece]] = collections.defaultdict(list)
    for node in nodes_of(model, "Slice"):
        x, *bounds = node.inputs
        numbers = [array.item() for array in map(constant_value, bounds) if array is not None and array.size == 1]
        if len(bounds) != 3 or len(numbers) != 3 or x.shape is None:
            continue
        start, end, axis = numbers
        size = x.shape[axis]
        if isinstance(size, int):
            sliced = _SlicedAxis(x, axis % len(x.shape), size, node.graph)
            groups[sliced].append(_Piece(range(size)[start:end], node))
    for sliced, pieces in groups.items():
        _merge(sliced, pieces)


def _merge(sliced: _SlicedAxis, pieces: list[_Piece]) -> None:
    """`pieces` are in the order of the graph."""
    along_axis = sorted(pieces, key=lambda piece: piece.span.start)
    if len(pieces) < 2 or not _are_a_partition(along_axis, sliced.size):
        return
    first = pieces[0].node
    x = first.inputs[0]  # `sliced.tensor` may have been a Slice itself, and have been replaced by now.
    lengths = [len(piece.span) for piece in along_axis]
    parts = Builder(first).Split(x, lengths, axis=sliced.axis, outputs=len(pieces))
    for piece, part in zip(along_axis, parts):
        editing.replace(piece.node, [part])


def _are_a_partition(pieces: list[_Piece], size: int) -> bool:
    """Whether the pieces cover the axis, with no gap, no overlap and no empty piece."""
    position = 0
    for piece in pieces:
        if not piece.span or piece.span.start != position:
            return False
        position = piece.span.stop
    return position == size
