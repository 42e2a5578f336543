"""Carries out `x[index]` and `x[index] = value` with aten operators.

torch's own indexing takes shortcuts that depend on the example's sizes. For example, it skips a slice that happens to
cover the whole axis, so the tracer would never see it. This version runs the same operators at every size.

As in torch, integers, slices and None are applied first, and give a view. The tensor indices are then applied together:

    x[0, 2:n, rows]     ->     index(slice(select(x, 0, 0), 0, 2, n), [None, rows])
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry.capture.symbolic import python_data

aten = torch.ops.aten

#: torch follows an old rule of NumPy, by which only a list shorter than this can stand for a tuple of indices.
_LIST_AS_TUPLE_LIMIT = 32


def read(x: Tensor, index: Any) -> Tensor:
    """Returns `x[index]`."""
    view, tensor_indices = _apply_basic_indices(x, index)
    if tensor_indices:
        return aten.index(view, tensor_indices)
    if view is x:
        return aten.alias(x)
    return view


def write(x: Tensor, index: Any, value: Any) -> None:
    """Carries out `x[index] = value`."""
    view, tensor_indices = _apply_basic_indices(x, index)
    if not isinstance(value, Tensor):
        value = python_data.tensor(value, dtype=x.dtype, device=x.device)
    if tensor_indices:
        aten.index_put_(view, tensor_indices, value.to(x.dtype))
    else:
        # The value may have more axes than the view, if the leading ones have size 1.
        extra_axes = max(value.dim() - view.dim(), 0)
        view.copy_(value.reshape(value.shape[extra_axes:]))


def _apply_basic_indices(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """Applies the integers, slices and new axes. Returns the view, and the indices that `aten.index` is to apply."""
    entries = [_normalize_entry(entry, x.device) for entry in _split_index(index)]
    ellipsis_axes = x.dim() - sum(map(_axes_consumed, entries))
    if ellipsis_axes < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")

    axis = 0
    tensor_indices: list[Tensor | None] = []
    for entry in entries:
        if entry is ...:
            tensor_indices += [None] * ellipsis_axes
            axis += ellipsis_axes
            ellipsis_axes = 0
        elif entry is None:
            x = x.unsqueeze(axis)
            tensor_indices.append(None)
            axis += 1
        elif _axes_consumed(entry) == 0:  # A single bool adds an axis, and is a mask on it.
            x = x.unsqueeze(axis)
            tensor_indices.append(torch.as_tensor(entry).reshape(1))
            axis += 1
        elif isinstance(entry, slice):
            x = _slice(x, axis, entry)
            tensor_indices.append(None)
            axis += 1
        elif isinstance(entry, Tensor) and entry.dim():
            tensor_indices.append(entry)
            axis += _axes_consumed(entry)
        else:
            x = x.select(axis, _as_number(entry))

    while tensor_indices and tensor_indices[-1] is None:
        tensor_indices.pop()
    return x, tensor_indices


def _split_index(index: Any) -> list[Any]:
    """Returns the entries of an index. A list such as `[slice(None), 0]` is read as a tuple, and `[1, 0]` is not."""
    if isinstance(index, tuple):
        return list(index)
    if type(index) is list and len(index) < _LIST_AS_TUPLE_LIMIT:
        is_nested = any(isinstance(entry, slice | list | tuple | Tensor | None) or entry is ... for entry in index)
        if is_nested:
            return index
    return [index]


def _normalize_entry(entry: Any, device: torch.device) -> Any:
    """Turns a sequence into a tensor, and a NumPy scalar into a Python number."""
    entry = python_data.unwrap(entry)
    if isinstance(entry, list | tuple | range | np.ndarray | python_data.LazyList):
        indices = python_data.tensor(entry, device=device)
        if indices.is_floating_point():  # An empty list gives a float tensor, for example.
            return indices.long()
        return indices
    if isinstance(entry, np.generic):
        return entry.item()
    return entry


def _axes_consumed(entry: Any) -> int:
    """Returns how many of the tensor's axes an entry indexes. An ellipsis counts as none."""
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    is_mask = isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8)
    return entry.dim() if is_mask else 1


def _slice(x: Tensor, axis: int, entry: slice) -> Tensor:
    start = _as_number(entry.start)
    stop = _as_number(entry.stop)
    step = _as_number(entry.step)
    if start is None and stop is None and step is None:
        return x
    return aten.slice(x, axis, start, stop, 1 if step is None else step)


def _as_number(value: Any) -> Any:
    value = python_data.unwrap(value)
    if isinstance(value, Tensor | np.generic):
        return value.item()
    return value
