"""What the earlier stages hand to verification: a graph, and what its file is to be compared with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import GuardOutcome, QuantizationError
from torchferry.sources.inputs.preprocessors import Preprocessors
from torchferry.verification.call_sequences import CallSequence, CarriedState
from torchferry.verification.probes import ProbePlan
from torchferry.verification.reference import Reference


@dataclass
class Baseline:
    """What a file is verified against, and on which inputs. It is all that verifying an existing file needs."""

    plan: ProbePlan
    #: None if there is nothing to compare with, as when the original file cannot be run here.
    reference: Reference | None
    #: Warnings and notes for the user. They are shown only if this graph is the one that is published.
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    #: Maps the file's name for an input or output to the reference's, where the two may differ.
    aliases: dict[str, str] = field(default_factory=dict)
    #: What the file carries from one call to the next. None unless it was asked to.
    state: CarriedState | None = None
    #: For a model with state: the calls in a row on which the file is verified.
    sequences: Sequence[CallSequence] = ()
    #: What turns a text or a sound into inputs, for calibration.
    preprocessors: Preprocessors = field(default_factory=Preprocessors)


@dataclass(kw_only=True)
class CapturedGraph(Baseline):
    """A graph with its baseline. The pipeline optimizes, lowers, writes and verifies it."""

    model: ir.Model
    #: The graph that is verified in place of `model`, if that cannot be compared with the reference directly.
    #: With custom nodes, their results are inputs and their arguments are outputs (see `kept_ops`).
    #: With random ops, it uses the reference's noise.
    stand_in: ir.Model | None = None
    #: Whether the stand-in graph leaves nothing unchecked but the runtime's random number generator.
    stand_in_is_complete: bool = False
    #: Whether the graph comes from an ONNX file or from torch's exporter, and so is not in canonical form.
    imported: bool = False
    #: For a graph from an ONNX file: how many nodes that has.
    nodes_in_file: int | None = None
    #: Whether `stages.tune` has rewritten any of it.
    is_tuned: bool = False
    #: Called with the `Verifier` once its probes have passed, while the runtime has the file open. It may raise a
    #: MismatchError, as a probe does.
    further_check: Callable[[Any], None] | None = None
    #: The model's guards, each with how the graph accounts for it.
    guards: list[GuardOutcome] = field(default_factory=list)
    #: For the file's metadata: how an image is preprocessed, and the names of the classes.
    image: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[str] = ()
    #: Also for the metadata: which call of which model the graph stands for.
    call: Mapping[str, Any] | None = None
    #: For a graph from a quantized file: the error that this states against its model.
    precision: QuantizationError | None = None
