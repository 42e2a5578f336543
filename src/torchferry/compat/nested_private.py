"""The parts of a jagged nested tensor that torch does not make public."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

_MODULE = "torch.nested._internal.nested_tensor"


def is_jagged_type(kind: type) -> bool:
    """If torch's module for them was never imported, no jagged tensor exists."""
    return kind is getattr(sys.modules.get(_MODULE), "NestedTensor", None)


def values_of(nested: Any) -> Tensor:
    """The rows of all the items as one dense tensor. Unlike `values()`, this runs no operator."""
    return nested._values


def ragged_axis_of(nested: Any) -> int:
    return nested._ragged_idx


def longest_marker_of(nested: Any) -> Tensor | None:
    """An empty tensor whose first size is the longest length, if the model gave that or an operator has cached it."""
    return nested._max_seqlen_tensor


def set_parts(nested: Any, values: Tensor, offsets: Tensor) -> None:
    """Replaces the dense tensors inside by equal ones."""
    nested._values = values
    nested._offsets = offsets
