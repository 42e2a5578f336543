"""Refuses a read that would miss a write, where the model has a view and the trace has a copy.

NumPy can walk memory backwards, and torch cannot. So a traced array stands in for such a view with a copy:

    b = np.flip(a)      # a view in NumPy, and a copy in the trace
    b[0] = 0            # in NumPy, this changes `a` too
    return a            # refused

That is harmless until one of the two is written to, and the other is read afterwards.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchferry.capture import refusals
from torchferry.compat.torch_private import storage_identity
from torchferry.core.origin import Origin

_Storage = int | None


class CopiedViews:
    """Groups the storages of one trace that are a single block of memory in a plain run. The alias tracker owns it."""

    def __init__(self) -> None:
        #: The group of each storage. It holds a tensor of each member, so that no other storage takes its identity.
        self._groups: dict[_Storage, dict[_Storage, torch.Tensor]] = {}
        #: The storages that have missed a write, with the line of that write.
        self._missed_writes: dict[_Storage, Origin | None] = {}

    def add(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Notes that `copy` stands for a view of `source`."""
        group = self._groups.setdefault(storage_identity(source), {storage_identity(source): source})
        group[storage_identity(copy)] = copy
        self._groups[storage_identity(copy)] = group

    def note_write(self, tensor: torch.Tensor, current_line: Callable[[], Origin | None]) -> None:
        written = storage_identity(tensor)
        for storage in self._groups.get(written, ()):
            if storage != written:
                self._missed_writes.setdefault(storage, current_line())

    def check_read(self, tensor: torch.Tensor) -> None:
        if self._missed_writes and storage_identity(tensor) in self._missed_writes:
            raise refusals.written_numpy_view(self._missed_writes[storage_identity(tensor)])
