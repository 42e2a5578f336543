"""Copies weights out of a memory-mapped checkpoint, without holding both the copy and the pages that were read.

safetensors, transformers and `torch.load(mmap=True)` all give tensors that are mapped from their file. Such weights
are copied in two cases:

- `load_state_dict` copies them into a model that has weights of its own.
- A model may consist of them. torch cannot share such memory with a snapshot (see `copy_on_write.py`), which would
  then copy it, and compare it after each run. So the model gets copies that can be shared, while it is converted.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torchferry.core import mapped_files
from torchferry.sources import snapshot

#: Weights of fewer bytes are left as they are, and pages are dropped whenever this many more have been read.
LARGE_BYTES = 2**27
_COPYING = (torch.Tensor.copy_, torch.Tensor.clone, torch.allclose, torch.equal)


class DropReadPages(TorchFunctionMode):
    """Drops the pages of mapped files soon after the block has copied or compared the tensors in them."""

    def __init__(self) -> None:
        super().__init__()
        self._addresses: list[int] = []
        self._bytes_read = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _COPYING:
            for tensor in filter(has_foreign_memory, args):
                self._addresses.append(tensor.data_ptr())
                self._bytes_read += tensor.nbytes
        if self._bytes_read >= LARGE_BYTES:
            ranges = mapped_files.unwritten_ranges()
            mapped_files.drop_pages(each for each in ranges if any(at in each.addresses for at in self._addresses))
            self._addresses.clear()
            self._bytes_read = 0
        return result


def has_foreign_memory(tensor: Any) -> bool:
    """Whether it is a plain tensor whose memory torch did not allocate for it, such as a file's or NumPy's."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    return is_dense and not tensor.untyped_storage().resizable()


@contextlib.contextmanager
def copied_to_memory(model: torch.nn.Module) -> Iterator[None]:
    """Inside the block, a large model's mapped parameters hold copies. Afterwards they are mapped as before."""
    replaced = []
    try:
        parameters = _mapped_parameters(model)
        with DropReadPages():
            for parameter in parameters:
                original = parameter.data
                parameter.data = original.clone()
                replaced.append((parameter, original))
        yield
    finally:
        for parameter, original in replaced:
            if parameter.dtype == original.dtype:  # or else a model that we loaded has been cast since
                parameter.data = original


def _mapped_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Those that share their memory with nothing else that the model reaches, since a copy would not."""
    foreign = list(filter(has_foreign_memory, model.parameters()))
    if sum(parameter.nbytes for parameter in foreign) < LARGE_BYTES:
        return []
    reached = {id(value): value for _, value, _ in snapshot.walk_from(model)}
    users = [value for value in reached.values() if issubclass(type(value), np.ndarray) or has_foreign_memory(value)]
    addresses = [_addresses_of(user) for user in users]
    starts = np.array([each.start for each in addresses])
    stops = np.array([each.stop for each in addresses])
    ranges = mapped_files.unwritten_ranges()

    def can_be_copied(parameter: torch.nn.Parameter) -> bool:
        own = _addresses_of(parameter)
        user_count = np.count_nonzero((starts < own.stop) & (own.start < stops))
        if user_count > 1 or parameter.is_inference():
            return False
        return parameter.is_contiguous() and any(parameter.data_ptr() in each.addresses for each in ranges)

    return list(filter(can_be_copied, foreign))


def _addresses_of(user: torch.Tensor | np.ndarray) -> range:
    """The memory of a tensor's storage, or from an array's lowest element to its highest."""
    if isinstance(user, torch.Tensor):
        storage = user.untyped_storage()
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    extents = [(size - 1) * stride for size, stride in zip(user.shape, user.strides)]
    start = user.ctypes.data + sum(extent for extent in extents if extent < 0)
    return range(start, start + sum(map(abs, extents)) + user.itemsize)
