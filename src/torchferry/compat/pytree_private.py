"""torch's `tree_map` and `tree_leaves`, with a short cut for the plain trees that operators take.

The tracer goes through each operator's arguments several times, and torch builds a description of the whole tree for
each. Here plain tuples, lists and dicts are walked directly. Any type that is not listed is still left to torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_LEAF_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, torch.dtype, type(None), bool, int, float, str})


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind in _LEAF_TYPES:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([tree_map(function, item) for item in tree])
    if kind is dict:
        return {key: tree_map(function, item) for key, item in tree.items()}
    return _pytree.tree_map(function, tree)


def tree_leaves(tree: Any) -> list[Any]:
    kind = type(tree)
    if kind in _LEAF_TYPES:
        return [tree]
    if kind is tuple or kind is list:
        return [leaf for item in tree for leaf in tree_leaves(item)]
    if kind is dict:
        return [leaf for item in tree.values() for leaf in tree_leaves(item)]
    return _pytree.tree_leaves(tree)
