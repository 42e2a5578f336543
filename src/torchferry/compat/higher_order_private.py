"""Torch's private API for higher-order operators and flex attention. See `torch_private` for the rest."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

tree_flatten = torch.utils._pytree.tree_flatten
tree_unflatten = torch.utils._pytree.tree_unflatten
#: A softmax that gives zeros for a row of minus infinity.
safe_softmax = torch._safe_softmax


def higher_order_function(name: str) -> Any:
    """A function such as `scan`, which models call. None if this release of torch does not have it."""
    return getattr(sys.modules.get(f"torch._higher_order_ops.{name}"), name, None)


@functools.cache
def scan_restores_axis() -> bool:
    """Whether `scan` stacks its outputs along `dim`, as in torch 2.14, or along the first axis, as in 2.11.

    The real function would take seconds to compile, so torch's plain Python version of it is asked.
    """
    plain_scan = importlib.import_module("torch._higher_order_ops.scan")._fake_scan
    _, stacked = plain_scan(lambda carry, column: (carry, column), torch.zeros(()), torch.zeros(2, 3), dim=1)
    return bool(stacked.shape == (2, 3))


def higher_order_class(name: str) -> type:
    """The class of an operator such as `torch.ops.higher_order.scan`, which exported programs call."""
    return type(getattr(torch.ops.higher_order, name))


#: The function of flex attention that lists a mask's blocks by column, for the backward pass.
FLEX_TRANSPOSE_BLOCKS = "_transpose_ordered"


def flex_modifies_scores(function: Callable[..., Any]) -> bool:
    """Whether flex attention takes the function for a `score_mod`, and not for a `mask_mod`."""
    module = importlib.import_module("torch.nn.attention.flex_attention")
    return bool(module._get_mod_type(function) == module._ModificationType.SCORE_MOD)


def forked_graph(node: Any) -> Any:
    """The graph that a `prim::fork` runs, with its calls inlined. A function's `inlined_graph` leaves those."""
    graph = node.g("Subgraph").copy()
    torch._C._jit_pass_inline(graph)
    return graph
