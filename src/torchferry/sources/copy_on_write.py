"""Copies of weights that cost nothing until one side is written to, by torch's copy on write."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

_SMALL = 2**14  # bytes, below which a real copy is no dearer


class Copy:
    """NumPy can read it without that counting as a write."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # Memory that cannot be resized is shared with NumPy or a file, whose writes torch would not see.
        is_own = tensor.device.type == "cpu" and type(tensor) is torch.Tensor and tensor.untyped_storage().resizable()
        is_own = is_own and not (tensor.is_quantized or tensor.is_shared() or tensor.is_conj())
        self._address = 0
        if is_own and tensor.is_contiguous() and tensor.nbytes > _SMALL:
            self._address, self.tensor = tensor.data_ptr(), torch._lazy_clone(tensor)
        else:
            self.tensor = tensor.clone()

    def matches(self, tensor: torch.Tensor) -> bool:
        """For the tensor that it was made of."""
        return bool(self._address and torch._C._is_cow_tensor(tensor)) or torch.equal(self.tensor, tensor)

    def as_bytes(self) -> np.ndarray | None:
        return np.asarray(self) if self._address else None

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.tensor.nbytes,), "typestr": "|u1", "data": (self._address, True)}
