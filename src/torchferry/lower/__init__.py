"""The legaliser: rewrites the canonical graph until its target accepts every node."""

from torchferry.lower import attention, later, layers, sampling  # noqa: F401  Importing them registers their rules.
from torchferry.lower.legaliser import Target, legalise

__all__ = ["Target", "legalise"]
