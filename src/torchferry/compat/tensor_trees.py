"""Finds the tensors in the nested lists, tuples and dicts that operators take and return."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchferry.compat.torch_private import tree_leaves


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
