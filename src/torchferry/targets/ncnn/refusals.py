"""The kinds of reason for which a node has no equivalent in ncnn. Each has its own way out."""

from __future__ import annotations

import onnx_ir as ir

from torchferry.lower.builder import NoEquivalent


class MixesBatch(NoEquivalent):
    """The result for one element of the batch is not shown to follow from that element alone."""

    def __init__(self, reason: str = "it mixes the elements of the batch, or treats them differently") -> None:
        super().__init__(f"{reason}, while a file runs on one element at a time")


class NeedsFixedSizes(NoEquivalent):
    """The node would have an equivalent if the sizes were not dynamic."""


class Refusal(Exception):
    """A reason, with what it is about: an operator, an input or an output, and the node if there is one."""

    def __init__(self, reason: NoEquivalent, node: ir.Node | None, subject: str, way_out: str) -> None:
        """`way_out` is for a reason whose kind has none of its own."""
        super().__init__(f"{subject} has no equivalent there, as {reason}")
        self.reason = reason
        self.node = node
        self.subject = subject
        self.way_out = way_out
