"""Copies of weights that take no memory until one side is written to, by torch's copy on write."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchferry.compat import torch_private

#: Up to this many bytes, a real copy costs no more than a lazy one.
_SMALL_BYTES = 2**14


class TensorCopy:
    """The contents of a tensor at one moment. A `Snapshot` owns it, and nothing ever writes to it.

    The copy is lazy where that is safe and pays, and a real one otherwise.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        #: Where a lazy copy's memory is. It is 0 for a real copy.
        self._address = 0
        if _can_copy_lazily(tensor) and tensor.nbytes > _SMALL_BYTES:
            # Asking for the address counts as a write, so it is done before the memory is shared.
            self._address = tensor.data_ptr()
            self.tensor = torch_private.lazy_clone(tensor)
        else:
            self.tensor = tensor.clone()

    def matches(self, original: torch.Tensor) -> bool:
        """Whether the tensor that was copied still has these contents."""
        if self._address and torch_private.is_copy_on_write(original):
            return True
        return torch.equal(self.tensor, original)

    def as_bytes(self) -> np.ndarray | None:
        """A read-only view of a lazy copy's memory. None for a real copy."""
        return np.asarray(self) if self._address else None

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Lets NumPy read the memory without torch counting that as a write, as it would for `tensor.numpy()`."""
        is_read_only = True
        return {"version": 3, "shape": (self.tensor.nbytes,), "typestr": "|u1", "data": (self._address, is_read_only)}


def _can_copy_lazily(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "cpu" or type(tensor) is not torch.Tensor:
        return False
    # Memory that cannot be resized is shared with NumPy or a file, whose writes torch would not see.
    if not tensor.untyped_storage().resizable():
        return False
    if tensor.is_quantized or tensor.is_shared() or tensor.is_conj():
        return False
    return tensor.is_contiguous()
