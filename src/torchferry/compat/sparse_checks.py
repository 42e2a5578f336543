"""Makes the constructors of sparse tensors raise for an index that is out of range.

torch does not check that by default, and its kernels then write outside their memory. We run the model on inputs of our
own making, so such an input must be a rejection and not a crash. torch's own `check_invariants` asks for too much: it
also rejects the unsorted rows that models pass and its kernels accept.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchferry.compat import torch_private
from torchferry.core.patching import patched

LAYOUTS = frozenset({torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc})

#: torch's own functions, by their names.
CONSTRUCTORS = {
    name: getattr(torch, name)
    for name in ("sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor", "sparse_compressed_tensor")
}


@contextlib.contextmanager
def indices_checked() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, constructor in CONSTRUCTORS.items():
            stack.enter_context(patched(torch, name, functools.partial(_construct, constructor)))
        yield


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """Returns the one or two tensors of indices that a sparse tensor stores, and then its values."""
    if tensor.layout == torch.sparse_coo:
        return torch_private.uncoalesced_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _construct(constructor: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    tensor = constructor(*args, **kwargs)
    with torch_private.no_function_modes(), torch_private.no_dispatch_modes():
        if not _is_valid(tensor):
            raise IndexError(f"The indices of a sparse tensor do not fit its size, {list(tensor.shape)}.")
    return tensor


def _is_valid(tensor: Tensor) -> bool:
    """Blocks and batches are not traced, and are left unchecked."""
    *indices, values = stored_parts(tensor)
    if tensor.layout == torch.sparse_coo:
        return all(map(_is_within, indices[0], tensor.shape))
    offsets, others = indices
    if tensor.layout not in (torch.sparse_csr, torch.sparse_csc) or offsets.dim() != 1:
        return True
    axis = 0 if tensor.layout == torch.sparse_csr else 1
    if len(offsets) != tensor.shape[axis] + 1 or len(others) != len(values):
        return False
    covers_entries = offsets[0] == 0 and offsets[-1] == len(others) and (offsets.diff() >= 0).all()
    return bool(covers_entries) and _is_within(others, tensor.shape[1 - axis])


def _is_within(indices: Tensor, size: int) -> bool:
    return bool(((indices >= 0) & (indices < size)).all())
