"""`grouped_mm`, the product in which each group of rows has a matrix of its own, as the experts of a mixture do.

With `offsets = [2, 2, 5]`, rows 0 and 1 are multiplied by the first matrix, and rows 2 to 4 by the third. The number of
groups is static, so each becomes a Slice and a MatMul. No row is multiplied by a matrix that it does not use.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ops.registry import decomposition


@decomposition("_grouped_mm", checked=True)
def grouped_mm(a: Tensor, b: Tensor, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None) -> Any:
    if bias is not None or dtype not in (None, a.dtype):  # PyTorch's CPU kernel takes neither
        return NotImplemented
    if offsets is None:
        return a @ b
    ends = [end.item() for end in offsets.unbind()]
    groups = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    if a.dim() == 2 and b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    if a.dim() == 2:
        return _joined([a[group] @ matrix for group, matrix in zip(groups, b.unbind())], 0, a.shape[0])
    return _joined([matrix @ b[:, group] for group, matrix in zip(groups, a.unbind())], 1, b.shape[1])


def _joined(products: list[Tensor], dim: int, size: int) -> Tensor:
    """Concatenates the products. PyTorch leaves what lies beyond the last group uninitialized, and here it is zero."""
    shape = list(products[0].shape)
    shape[dim] = size
    padded = torch.cat([*products, products[0].new_zeros(shape)], dim)
    # Unlike a slice, this gives the result a size that does not depend on the data.
    return padded.index_select(dim, torch.arange(size, device=padded.device))
