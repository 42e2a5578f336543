"""The legaliser: rewrites a graph until its target accepts every node."""

from torchferry.lower import (  # noqa: F401  Importing them registers their rules.
    arithmetic,
    attention,
    convolution,
    custom,
    einsum,
    elementary,
    imported,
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
)
from torchferry.lower.legaliser import legalise
from torchferry.lower.target import Engine, Target

__all__ = ["Engine", "Target", "legalise"]
