"""`x[index]` as aten operators. torch's own indexing takes shortcuts that depend on the example's sizes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry.capture.symbolic import python_builtins

aten = torch.ops.aten


def _entries(index: Any, device: torch.device) -> list[Any]:
    is_nested = type(index) is list and any(
        isinstance(entry, slice | list | tuple | Tensor | None) or entry is ... for entry in index
    )
    entries = index if isinstance(index, tuple) or (is_nested and len(index) < 32) else [index]

    def entry(value: Any) -> Any:
        value = python_builtins.unwrap(value)
        if isinstance(value, list | tuple | range | np.ndarray | python_builtins.LazyList):
            listed = python_builtins.tensor(value, device=device)
            return listed.long() if listed.is_floating_point() else listed
        return value.item() if isinstance(value, np.generic) else value

    return [entry(value) for value in entries]


def _width(entry: Any) -> int:
    """How many axes an entry uses up."""
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    return entry.dim() if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8) else 1


def _view(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """Applies the integers and slices, and returns the tensor indices that remain."""
    entries = _entries(index, x.device)
    spare, axis, rest = x.dim() - sum(map(_width, entries)), 0, list[Tensor | None]()
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    for entry in entries:
        if entry is ...:
            rest += [None] * spare
            axis, spare = axis + spare, 0
        elif entry is None or (_width(entry) == 0):
            x, axis = x.unsqueeze(axis), axis + 1
            rest.append(None if entry is None else torch.as_tensor(entry).reshape(1))
        elif isinstance(entry, slice):
            start, stop, step = (_number(bound) for bound in (entry.start, entry.stop, entry.step))
            if not (start is stop is step is None):
                x = aten.slice(x, axis, start, stop, 1 if step is None else step)
            axis += 1
            rest.append(None)
        elif isinstance(entry, Tensor) and entry.dim():
            rest.append(entry)
            axis += _width(entry)
        else:
            x = x.select(axis, _number(entry))
    while rest and rest[-1] is None:
        rest.pop()
    return x, rest


def _number(value: Any) -> Any:
    value = python_builtins.unwrap(value)
    return value.item() if isinstance(value, Tensor | np.generic) else value


def read(x: Tensor, index: Any) -> Tensor:
    view, rest = _view(x, index)
    return aten.index(view, rest) if rest else aten.alias(x) if view is x else view


def write(x: Tensor, index: Any, value: Any) -> None:
    view, rest = _view(x, index)
    value = python_builtins.tensor(value, dtype=x.dtype, device=x.device) if not isinstance(value, Tensor) else value
    if rest:
        aten.index_put_(view, rest, value.to(x.dtype))
    else:
        view.copy_(value.reshape(value.shape[max(value.dim() - view.dim(), 0) :]))
