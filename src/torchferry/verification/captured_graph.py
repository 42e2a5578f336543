"""A graph on its way to a file, with what it is to be verified against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.verification.probes import ProbePlan
from torchferry.verification.reference import Reference


@dataclass
class Baseline:
    """What a file is held to."""

    plan: ProbePlan
    #: None where there is nothing that it could be held against.
    reference: Reference | None
    #: What to tell the user if this graph is the one that is published.
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    #: The reference's name for each input and output that it calls something else.
    aliases: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class CapturedGraph(Baseline):
    model: ir.Model
    #: For a graph with custom nodes: the same graph, in which their results are inputs and their arguments outputs.
    #: For one that draws random numbers: the same graph, with the reference's draws.
    stand_in: ir.Model | None = None
    #: Whether the twin leaves nothing unchecked but the runtime's generator.
    stand_in_is_complete: bool = False
    #: Whether it comes from a file, and so is not in canonical form.
    imported: bool = False
    #: For the metadata: how an image is prepared, and the names of the classes.
    image: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[str] = ()
