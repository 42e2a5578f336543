"""A list of slices of one tensor, whose number and sizes may both depend on the inputs.

`x.split(lengths.tolist())` is such a list. With `x = [a, b, c, d]` and `lengths = [1, 3]`:

    starts  [0, 1]          padded    [[a, 0, 0],
    sizes   [1, 3]                     [b, c, d]]

Padding and concatenating are each one Gather, so they need no Loop.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.symbolic import python_data


class Pieces(python_data.LazyList):
    """The views `source.narrow(axis, start, size)`, for each element of the int64 vectors `starts` and `sizes`."""

    def __init__(self, source: Tensor, axis: int, starts: Tensor, sizes: Tensor) -> None:
        self.source = source
        self.axis = axis % source.dim()
        self.starts = starts
        self.sizes = sizes

    @classmethod
    def in_a_row(cls, source: Tensor, axis: int, sizes: Tensor) -> Pieces:
        """The pieces of which each begins where the one before ends."""
        return cls(source, axis, sizes.cumsum(0) - sizes, sizes)

    def length(self) -> Any:
        return self.sizes.shape[0] if self.is_lazy else len(self.data)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def as_list(self) -> list[Any]:
        return [self._piece(index) for index in range(self.length())]

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return python_data.tensor(self.data, dtype, device)

    def __getitem__(self, index: Any) -> Any:
        if not self.is_lazy:
            return self.data[index]
        if not isinstance(index, slice):
            return self._piece(index)
        if index.step is not None and index.step < 0:  # torch has no slices with a negative step
            return self.data[index]
        return Pieces(self.source, self.axis, self.starts[index], self.sizes[index])

    def _piece(self, index: Any) -> Tensor:
        start = self.starts[index].item()
        size = self.sizes[index].item()
        return torch.ops.aten.slice(self.source, self.axis, start, start + size)

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        if join is torch.stack:
            return self.stacked().movedim(0, dim)
        axis = dim % self.source.dim()
        if axis != self.axis:
            return self.stacked().movedim(0, axis).flatten(axis, axis + 1)
        positions, is_inside = self.positions()
        return self.source.index_select(self.axis, positions[is_inside])

    def stacked(self) -> Tensor:
        """`torch.stack` of the pieces. PyTorch accepts that only if they have one size."""
        positions, _ = self.positions()
        return self._gathered(self.source, positions)

    def padded(self, value: Any, pads_left: bool = False, length: Any = None) -> Tensor:
        """The pieces on a new first axis, each filled up with the value to `length`, or else to the longest."""
        positions, is_inside = self.positions(pads_left, length)
        shape = list(self.source.shape)
        shape[self.axis] = 1
        with_filler = torch.cat([self.source.new_full(shape, value), self.source], self.axis)
        return self._gathered(with_filler, torch.where(is_inside, positions + 1, 0))

    def positions(self, pads_left: bool = False, length: Any = None) -> tuple[Tensor, Tensor]:
        """For each place of the padded batch: its position in the source, and whether it is part of a piece."""
        if length is None:
            length = self.sizes.max().item()
        sizes = self.sizes[:, None]
        offsets = torch.arange(length, device=sizes.device)[None]
        if not pads_left:
            return self.starts[:, None] + offsets, offsets < sizes
        offsets = offsets - (length - sizes)
        return self.starts[:, None] + offsets, offsets >= 0

    def _gathered(self, source: Tensor, positions: Tensor) -> Tensor:
        return torch.ops.aten.index(source, [*[None] * self.axis, positions]).movedim(self.axis, 0)
