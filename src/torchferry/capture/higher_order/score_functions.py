"""Runs a `score_mod` or a `mask_mod` of flex attention on all the scores at once.

Such a function is written for one score, and gets its batch, head, query and key as 0-d tensors:

    def near(b, h, q, k):
        return (position[b][q] - position[b][k]).abs().sum() < 3       # `position` is [batch, tokens, 2]

Here each index is an `arange` along one of four leading axes, and whatever is computed from one keeps those four axes
ahead of its own. So `position[b][q]` is [batch, 1, queries, 1, 2], and the `sum` is over its last axis only. A value is
as large as the indices that it depends on, and its sizes stay symbolic.

This module keeps this true: a torch function never sees such a *per-score* tensor, unless a rule here accounts for the
leading axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchferry.compat.torch_private import tree_leaves, tree_map
from torchferry.core import origin
from torchferry.core.errors import ConversionError

#: The number of leading axes: batch, head, query and key.
_LEADING = 4

#: The elementwise functions that have no aten operator of their name which is tagged so.
_ELEMENTWISE = {
    "and", "or", "xor", "invert", "truediv", "floordiv", "floor_divide", "mod", "lshift", "rshift", "absolute", "clip",
    "to", "type_as", "bool", "int", "long", "half", "bfloat16", "float", "double", "detach", "contiguous",
    "zeros_like", "ones_like", "full_like",
}  # fmt: skip
#: These read no more of a tensor than its dtype and device.
_TYPE_READERS = {"dtype", "device", "is_floating_point", "new_zeros", "new_ones", "new_full", "new_tensor"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "any", "all"}
_IN_PLACE_OPERATORS = {
    **{f"__i{name}__": f"__{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor")},
    **{f"{name}_": name for name in ("add", "sub", "mul", "div")},
}


def evaluate(function: Callable[..., Any], sizes: Sequence[Any], scores: Sequence[Tensor], buffers: Any = ()) -> Tensor:
    """Calls `function(*scores, b, h, q, k, *buffers)`. The result has four axes, and broadcasts to `sizes`."""
    mode = _PerScoreMode()
    arguments = [mode.mark(x) for x in (*scores, *_indices(sizes))]
    with mode:
        result = function(*arguments, *buffers)
    if mode.is_marked(result):
        return result
    return result.reshape([1] * _LEADING)


def _indices(sizes: Sequence[Any]) -> list[Tensor]:
    indices = []
    for axis, size in enumerate(sizes):
        shape = [1] * _LEADING
        shape[axis] = size
        indices.append(torch.arange(size).reshape(shape))
    return indices


class _PerScoreMode(TorchFunctionMode):
    """Knows which tensors are per-score, and adapts each call that gets one."""

    def __init__(self) -> None:
        super().__init__()
        self._marked: dict[int, Tensor] = {}

    def mark(self, tensor: Tensor) -> Tensor:
        self._marked[id(tensor)] = tensor
        return tensor

    def is_marked(self, value: Any) -> bool:
        return id(value) in self._marked

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(self.is_marked, tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        if function.__name__ in _IN_PLACE_OPERATORS:  # the result may have more elements than the target
            function = getattr(Tensor, _IN_PLACE_OPERATORS[function.__name__])
        name = _name_of(function)
        if name in _TYPE_READERS and not any(map(self.is_marked, tree_leaves((args[1:], kwargs)))):
            return function(*args, **kwargs)
        if name == "getitem":
            return self.mark(self._subscript(*args))
        if name in _REDUCTIONS:
            return self.mark(_reduce(function, *args, **kwargs))
        if name in ("max", "min") and len(args) == 1 and not kwargs:
            return self.mark(_reduce(getattr(torch, f"a{name}"), *args))
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in ("max", "min", "where") and len(operands) == 1 and len(args) < 3:
            raise _unsupported(name)
        if not _is_elementwise(name):
            raise _unsupported(name)
        rank = max(x.dim() - _LEADING if self.is_marked(x) else x.dim() for x in operands)
        args, kwargs = tree_map(functools.partial(self._with_own_rank, rank), (args, kwargs))
        result = function(*args, **kwargs)
        is_cast_like_another = name in ("to", "type_as") and not self.is_marked(operands[0])
        return result if is_cast_like_another else self.mark(result)

    def _with_own_rank(self, rank: int, value: Any) -> Any:
        """Broadcasting aligns the last axes, so the missing ones go between the leading axes and a tensor's own."""
        if not self.is_marked(value):
            return value
        for _ in range(rank + _LEADING - value.dim()):
            value = value.unsqueeze(_LEADING)
        return value

    def _subscript(self, x: Tensor, index: Any) -> Tensor:
        """Applies the integers and slices, and then moves the axes that per-score indices pick from to the front."""
        entries = list(index) if isinstance(index, tuple) else [index]
        if not all(map(self._is_single_index, entries)):
            raise _unsupported("an index of this kind")
        if self.is_marked(x):
            entries = [*map(self.mark, _indices(x.shape[:_LEADING])), *entries]
        if any(entry is ... for entry in entries):
            position = [entry is ... for entry in entries].index(True)
            entries[position : position + 1] = [slice(None)] * (x.dim() - len(entries) + 1)

        sliced = x[tuple(slice(None) if self.is_marked(entry) else entry for entry in entries)]
        remaining = [entry for entry in entries if self.is_marked(entry) or isinstance(entry, slice)]
        axes = [axis for axis, entry in enumerate(remaining) if self.is_marked(entry)]
        return sliced.movedim(axes, list(range(len(axes))))[tuple(remaining[axis] for axis in axes)]

    def _is_single_index(self, entry: Any) -> bool:
        if isinstance(entry, Tensor):
            return entry.dim() == (_LEADING if self.is_marked(entry) else 0) and entry.dtype != torch.bool
        if isinstance(entry, slice):
            return not any(map(self.is_marked, (entry.start, entry.stop, entry.step)))
        return entry is ... or (isinstance(entry, int) and not isinstance(entry, bool))


def _name_of(function: Any) -> str:
    """`add` for `torch.add`, `Tensor.__add__`, `Tensor.__radd__` and `aten.add.Tensor`, and `dtype` for that getter."""
    name: str = function.__name__
    if name == "__get__":
        return str(function.__self__.__name__)
    is_reflected = name.startswith("__r") and hasattr(int, f"__{name[3:]}")
    if is_reflected:
        return name[3:-2]
    return name.partition(".")[0].strip("_") if name.startswith("__") else name.partition(".")[0]


def _is_elementwise(name: str) -> bool:
    if name in _ELEMENTWISE:
        return True
    overloads: Any = getattr(torch.ops.aten, name, None)
    if name.endswith("_") or not hasattr(overloads, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(overloads, overload).tags for overload in overloads.overloads())


def _reduce(reduce: Callable[..., Tensor], x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if x.dim() == _LEADING:
        return reduce(x[..., None], -1, **options)
    own_axes = range(_LEADING, x.dim())
    axes = own_axes if dim is None else [own_axes[axis] for axis in tree_leaves(dim)]
    return reduce(x, tuple(axes), keepdim, **options)


def _unsupported(name: str) -> ConversionError:
    return ConversionError(
        f"A score_mod or mask_mod may index tensors, and use elementwise functions and sums, but not {name}.",
        origin.of_caller(),
        "Compute that step for all positions ahead of the call, and index its result here.",
    )
