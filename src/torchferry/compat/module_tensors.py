"""What only torch's private attributes tell about a module's tensors."""

from __future__ import annotations

import torch


def persistent_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    """The module's own buffers that a checkpoint holds. The others are usually caches."""
    unsaved = getattr(module, "_non_persistent_buffers_set", ())
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name not in unsaved]


def write_count(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor is written in place. A tensor from inference mode keeps none."""
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    return 0 if tensor.is_inference() else tensor._version
