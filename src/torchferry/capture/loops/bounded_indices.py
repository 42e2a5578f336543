"""Turns a loop whose length follows the data, but has a constant bound, into a loop of fixed length.

    for index in hit.nonzero():             for index in range(8):
        out += self.experts[index](x)           if hit[index]:
                                                    out += self.experts[index](x)

As a Loop, the left side needs a trace for each expert that `index` may choose. On the right, `index` is a constant, and
one trace can take all eight branches. The two are the same if the items are distinct, ascending, and below a constant
bound, as those of `nonzero` and `unique` can be. Any other sequence of bounded length, such as the `bincount` of the
chosen experts, is taken by position, under the test `position < length`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.value_ranges import element_bounds
from torchferry.capture.ir.values import RESHAPES, Value
from torchferry.capture.loops import iterables
from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.lazy_lists import LazyTensorList
from torchferry.capture.symbolic.sym_node import expression
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.shapes import intervals
from torchferry.shapes.expr import is_data_dependent

_MAX_BOUND = 1024  # each candidate is a copy of the body in the graph


def candidates(recorder: Recorder, iterable: Any) -> list[Iterator[Any]] | None:
    """For each item that the iterable may have, an iterator that tests if it does, and then yields it.

    The result is None if the items have no constant bound.
    """
    is_list = isinstance(iterable, LazyTensorList) and iterable.is_lazy
    indices = iterable.elements if is_list else python_data.unwrap(iterable)
    bound = _bound_of_ascending(recorder, indices)
    if bound is None or python_data.is_traced_array(iterable):
        return _candidates_by_position(iterable)
    is_present = torch.zeros(bound).index_fill(0, indices.flatten(), 1) > 0

    def candidate(index: int) -> Iterator[Any]:
        if is_present[index]:
            item = torch.full(indices.shape[1:], index, dtype=indices.dtype)
            yield item.tolist() if is_list else item

    return [candidate(index) for index in range(bound)]


def _candidates_by_position(iterable: Any) -> list[Iterator[Any]] | None:
    sequence = iterables.as_indexed(iterable) if iterables.has_dynamic_length(iterable) else None
    if sequence is None or not is_data_dependent(expression(sequence.size)):
        return None
    _, longest = intervals.bounds(expression(sequence.size))
    if longest > _MAX_BOUND:
        return None

    def candidate(position: int) -> Iterator[Any]:
        if position < sequence.size:
            yield sequence.item(position)

    return [candidate(position) for position in range(int(longest))]


def _bound_of_ascending(recorder: Recorder, indices: Any) -> int | None:
    """If the tensor is a vector or a column of strictly ascending indices, a constant that they are all below."""
    if not isinstance(indices, Tensor) or indices.dim() == 0:
        return None
    with recorder.untraced():
        value = recorder.aliases.value_of(indices)
    if any(size != 1 for size in value.dims[1:]):
        return None
    while _keeps_vector(value):
        value = value.first_input
    if value.node.op == "NonZero" and value.first_input.rank == 1:
        _, bound = intervals.bounds(value.first_input.dims[0])
    elif value in recorder.ascending_values and element_bounds(value)[0] >= 0:
        bound = element_bounds(value)[1] + 1
    else:
        return None
    return int(bound) if bound <= _MAX_BOUND else None


def _keeps_vector(value: Value) -> bool:
    """Whether the value has the elements of its first operand in order, given that this has only one long axis."""
    node = value.node
    if node.op == "Gather":
        index = node.inputs[1]
        return index is not None and index.rank == 0 and value.first_input.dims[node.attrs.get("axis", 0)] == 1
    if node.op == "Transpose":
        return sum(size != 1 for size in value.dims) <= 1
    return node.op in RESHAPES or node.op == "Identity"
