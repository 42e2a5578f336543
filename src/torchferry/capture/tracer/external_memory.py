"""Finds what else uses the memory of a tensor that was made from, or handed to, NumPy or DLPack.

Tensors that torch derives from one another share a storage, by which the alias tracker knows them. These do not:

    a = torch.from_numpy(array)
    b = torch.from_numpy(array)     # another storage, on the same memory
    a += x                          # now `b` and `array` depend on the inputs too

So such memory is recognized by its address.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from types import FrameType

import numpy as np
import torch

from torchferry.capture.symbolic import source_analysis
from torchferry.core import origin
from torchferry.sources import object_graph
from torchferry.sources.bound_model import running_frames
from torchferry.sources.object_graph import ObjectWalk
from torchferry.sources.snapshot import Snapshot


def is_external(tensor: torch.Tensor) -> bool:
    """Whether others may know the tensor's memory. torch forbids resizing a storage for just that reason."""
    return _has_plain_memory(tensor) and not tensor.untyped_storage().resizable()


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the storages of two tensors have memory in common."""
    if not _has_plain_memory(a) or not _has_plain_memory(b):
        return False
    a_start, a_end = _address_range(a)
    b_start, b_end = _address_range(b)
    return a_start < b_end and b_start < a_end


def are_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.data_ptr(), a.dtype, a.shape) != (b.data_ptr(), b.dtype, b.shape):
        return False
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride()))


def is_read_later_as_array(tensor: torch.Tensor, snapshot: Snapshot) -> bool:
    """Whether the model keeps a NumPy array on this memory, or has yet to read a variable that leads to one."""
    if not is_external(tensor):
        return False
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()
    arrays = itertools.chain(snapshot.arrays(), _arrays_in_live_variables())
    return any(np.may_share_memory(array, memory) for array in arrays)


def _arrays_in_live_variables() -> Iterator[np.ndarray]:
    """Yields the arrays in, or reachable from, the variables that the model's running functions have yet to read."""
    walk = ObjectWalk(_is_open)
    for frame in running_frames():
        for name, value in list(frame.f_locals.items()):
            if _is_read_later(frame, name):
                walk.add((name,), value)
    for _, value, _ in walk:
        if issubclass(type(value), np.ndarray):
            yield value


def _is_open(kind: type) -> bool:
    return not object_graph.is_own_class(kind) and not issubclass(kind, torch.Tensor)


def _is_read_later(frame: FrameType, name: str) -> bool:
    """Whether the variable is read after the running expression, or anywhere in a loop around that."""
    definition = source_analysis.source_of(frame.f_code).definition_of(frame.f_code)
    if definition is None:
        return True
    nodes = list(ast.walk(definition))
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
    starts = [(loop.lineno, 0) for loop in loops if loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0)]
    _, end_line, _, end_column = origin.running_span(frame)
    earliest = min(starts, default=(end_line or frame.f_lineno, end_column or 0))
    reads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return any(read.id == name and (read.lineno, read.col_offset) >= earliest for read in reads)


def _has_plain_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cpu


def _address_range(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
