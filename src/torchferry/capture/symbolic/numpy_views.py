"""Reports where `torch._numpy` makes a copy and NumPy a view, as in `np.flip(a)` and `a[::-1]`.

The tracer needs to know, since a write to one of the two would not reach the other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.python_data import is_traced_array
from torchferry.compat import torch_private
from torchferry.core.patching import patched

#: Is given a tensor, and a copy that stands for a view of it.
ReportCopy = Callable[[torch.Tensor, torch.Tensor], None]

#: The functions for which NumPy documents a view that `torch._numpy` does not give. Each has a test of whether the
#: result is one, which takes the traced arrays among the arguments.
_RETURNS_VIEW: dict[str, Callable[[list[Any]], bool]] = {
    **dict.fromkeys(["flip", "fliplr", "flipud", "rot90"], lambda arrays: True),
    "diag": lambda arrays: arrays[0].ndim == 2,
}


@contextlib.contextmanager
def copies_reported(report: ReportCopy) -> Iterator[None]:
    """Inside the block, each copy that stands for a view is passed to `report`."""
    numpy_on_torch = torch_private.numpy_on_torch()
    original_getitem = numpy_on_torch.ndarray.__getitem__

    def call(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        arrays = [arg for arg in (*args, *kwargs.values()) if is_traced_array(arg)]
        if arrays and _RETURNS_VIEW[name](arrays):
            report(arrays[0].tensor, result.tensor)
        return result

    def getitem(array: Any, index: Any) -> Any:
        """Turns a backward slice into a forward one of the flipped array. Position i of an axis is -1 - i there."""
        items = list(index) if isinstance(index, tuple) else [index]
        backward = [position for position, item in enumerate(items) if _is_backward(item)]
        if not backward:
            return original_getitem(array, index)
        flipped = numpy_on_torch.flip(array, tuple(_axis_at(items, position) for position in backward))
        for position in backward:
            item = items[position]
            start, stop = (None if bound is None else -1 - bound for bound in (item.start, item.stop))
            items[position] = slice(start, stop, -item.step)
        return original_getitem(flipped, tuple(items))

    with contextlib.ExitStack() as stack:
        for name in _RETURNS_VIEW:
            reporting = functools.partial(call, name, getattr(numpy_on_torch, name))
            stack.enter_context(patched(numpy_on_torch, name, reporting))
        stack.enter_context(patched(numpy_on_torch.ndarray, "__getitem__", getitem))
        yield


def _is_backward(item: Any) -> bool:
    return isinstance(item, slice) and item.step is not None and bool(item.step < 0)


def _axis_at(items: list[Any], position: int) -> int:
    """The axis that an item of an index applies to. After an ellipsis, it is counted from the end."""
    if any(item is Ellipsis for item in items[:position]):
        return -sum(map(_axes_taken, items[position:]))
    return sum(map(_axes_taken, items[:position]))


def _axes_taken(item: Any) -> int:
    """A mask takes as many axes as it has, and None takes none."""
    if item is None:
        return 0
    if not is_traced_array(item) and not isinstance(item, np.ndarray | list | bool):
        return 1
    selector = torch.as_tensor(python_data.unwrap(item))
    return selector.dim() if selector.dtype == torch.bool else 1
