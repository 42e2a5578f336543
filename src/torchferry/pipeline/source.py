"""What the pipeline asks of the thing that it converts: a PyTorch model, an ONNX file, or a script."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from torchferry.core.errors import MismatchError
from torchferry.options.groups import Request
from torchferry.pipeline.context import ConversionContext
from torchferry.shapes.axes import Axes
from torchferry.verification.captured_graph import CapturedGraph


@dataclass(frozen=True)
class Attempt:
    """How to get a graph from a source. The defaults suit nearly all; `conversion.py` says when others are tried."""

    #: For a retry: what the user is told, if it is this attempt that succeeds.
    repair: str | None = None
    #: Whether torch tells the model that it is being exported.
    exporting: bool = True
    #: The axes for which size 1 is traced as a case of its own.
    size_one_axes: tuple[str, ...] = ()
    #: Whether a Sigmoid or a Tanh that leads straight to an output is written exactly, at some cost in speed.
    exact_outputs: bool = False
    #: Whether the graph may be rewritten for the runtime's kernels, which changes how it rounds.
    allows_tuning: bool = True
    #: For an edited file: a mismatch with the original, which is taken to be what the user wants.
    accepted_mismatch: MismatchError | None = None


class GraphSource(abc.ABC):
    """An opened source. It is usable only inside the `with` block of the function that opened it."""

    #: The dynamic axes, if the graph comes from tracing a model.
    traced_axes: Axes | None = None
    #: Whether the user's edits may have changed what the graph computes.
    edits_may_change_values = False

    @abc.abstractmethod
    def capture(self, attempt: Attempt) -> CapturedGraph:
        """Returns the graph, with what it is to be verified against."""


SourceOpener = Callable[[Request, ConversionContext], contextlib.AbstractContextManager[GraphSource]]
