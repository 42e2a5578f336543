"""Computes each tensor of sizes once, and in few nodes.

TorchScript's exporter reads every size anew wherever the model asks for it:

    Concat(Unsqueeze(Gather(Shape(h), 0)), Unsqueeze(Gather(Shape(h), 1)), [4], [16])

If the first two axes of `h` are those of the input x, as in every layer of a transformer, that becomes

    Concat(Shape(x, end=2), [4, 16])

and all layers share it. Sizes are read only from tensors that the graph reads them from already. One more reader could
keep a runtime from fusing the tensor's node with the next.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant
from torchferry.optimize.cleanup.rewriter import Rewriter, producer
from torchferry.shapes.expr import Expr, Sym

_Run = tuple[Sym, ...]
#: The operators that only read and arrange sizes, and that are therefore written anew.
_ARRANGING = frozenset({"Cast", "Concat", "Gather", "Reshape", "Shape", "Slice", "Squeeze", "Unsqueeze"})
_REORDERING = ("Reshape", "Slice", "Transpose")


class _Axes(NamedTuple):
    """Consecutive axes of a tensor, whose sizes one Shape node can read. None leaves out that attribute."""

    tensor: Value
    start: int | None
    end: int | None


class SizeVectors:
    """The sizes that a graph has at hand at one point. A subgraph has its own, which include those around it."""

    def __init__(self, outer: SizeVectors | None = None) -> None:
        self._values: collections.ChainMap[Hashable, Value] = collections.ChainMap()
        self._axes: collections.ChainMap[_Run, _Axes] = collections.ChainMap()
        if outer is not None:
            self._values = outer._values.new_child()
            self._axes = outer._axes.new_child()

    def replacement(self, op: Rewriter) -> Value | None:
        """Returns a value for the anchor's result, if that holds sizes which can be had more cheaply."""
        node = op.anchor
        result = node.outputs[0]
        elements = op.shapes.elements(result)
        dims = op.result_dims
        if elements is None or dims is None or result.dtype is None or len(node.outputs) > 1:
            return None
        if _are_numbers(elements):
            return _constant(elements, dims, result.dtype)
        key = (result.dtype, dims, tuple(elements))
        if key in self._values:
            return self._values[key]
        if node.op_type == "Shape":
            self._note_axes(op, node.inputs[0])
        if node.op_type not in _ARRANGING or result.dtype != ir.DataType.INT64 or len(dims) > 1:
            return None
        return self._rebuild(op, tuple(elements), is_scalar=not dims)

    def remember(self, op: Rewriter, value: Value) -> None:
        """Notes a value that stays in the graph."""
        elements = op.shapes.elements(value)
        if elements is not None:
            self._values.setdefault((value.dtype, op.shapes.dims(value), tuple(elements)), value)

    def _note_axes(self, op: Rewriter, tensor: Value | None) -> None:
        dims = op.shapes.dims(tensor)
        assert tensor is not None and dims is not None
        for start, end in itertools.combinations(range(len(dims) + 1), 2):
            stop = end if end < len(dims) else None
            self._axes.setdefault(dims[start:end], _Axes(tensor, start or None, stop))

    def _rebuild(self, op: Rewriter, elements: _Run, is_scalar: bool) -> Value | None:
        runs = self._split_into_runs(elements)
        if runs is None:
            return None if is_scalar else _gathered(op, elements)
        parts = [self._vector(op, run) for run in runs]
        vector = op.shape(*parts)
        self.remember(op, vector)
        return op.Squeeze(vector, [0]) if is_scalar else vector

    def _split_into_runs(self, elements: _Run) -> list[_Run] | None:
        """Cuts the elements into long runs that each take one node at most. None if some element cannot be had so."""
        runs = []
        while elements:
            prefixes = (elements[:length] for length in range(len(elements), 0, -1))
            run = next(filter(self._is_at_hand, prefixes), None)
            if run is None:
                return None
            runs.append(run)
            elements = elements[len(run) :]
        return runs

    def _is_at_hand(self, run: _Run) -> bool:
        return _are_numbers(run) or _vector_key(run) in self._values or run in self._axes

    def _vector(self, op: Rewriter, run: _Run) -> Value:
        if _are_numbers(run):
            return constant(np.array(run, np.int64))
        key = _vector_key(run)
        if key not in self._values:
            tensor, start, end = self._axes[run]
            self._values[key] = op.Shape(tensor, start=start, end=end)
        return self._values[key]


def _gathered(op: Rewriter, elements: _Run) -> Value | None:
    """One Gather, in place of several nodes that reorder a vector. That is how exporters arrange a Pad's amounts."""
    if op.anchor.op_type not in _REORDERING:
        return None
    source = op.anchor.inputs[0]
    earlier = producer(source, *_REORDERING)
    while earlier is not None:
        source = earlier.inputs[0]
        earlier = producer(source, *_REORDERING)
    available = op.shapes.elements(source)
    if source is op.anchor.inputs[0] or available is None or op.shapes.dims(source) != (len(available),):
        return None
    if not set(available).issuperset(elements):
        return None
    return op.Gather(source, [available.index(element) for element in elements])


def _are_numbers(run: Sequence[Sym]) -> bool:
    return not any(isinstance(element, Expr) for element in run)


def _vector_key(run: _Run) -> Hashable:
    return ir.DataType.INT64, (len(run),), run


def _constant(elements: Sequence[Sym], dims: Sequence[int], dtype: ir.DataType) -> Value:
    return constant(np.array(elements, dtype.numpy()).reshape(dims))
