"""Lets a decomposition state what its operator requires of the sizes, as a rule does with `op.require`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.capture.symbolic.sym_node import expression, is_symbolic
from torchferry.shapes import algebra as sym


def require_equal(sizes: Sequence[Any], others: Sequence[Any]) -> None:
    """Notes the shape constraint that two shapes are equal, for a decomposition that would itself broadcast them."""
    for pair in zip(sizes, others, strict=True):
        for size in filter(is_symbolic, pair):
            size.node.guards.require(sym.eq(*map(expression, pair)))
