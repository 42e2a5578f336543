"""The legaliser: rewrites a graph until its target accepts every node."""

from torchferry.lower import (  # noqa: F401  Importing them registers their rules.
    arithmetic,
    attention,
    convolution,
    custom_nodes,
    einsum,
    elementary,
    indexing,
    layers,
    movement,
    padding,
    pooling,
    recurrent,
    reductions,
    resize,
    sampling,
    signals,
    upgrades,
)
from torchferry.lower.legaliser import legalise
from torchferry.lower.target import EngineTarget, OpsetTarget

__all__ = ["EngineTarget", "OpsetTarget", "legalise"]
