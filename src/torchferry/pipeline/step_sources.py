"""The encoder and the decoder of a generating model, each as the source of a graph."""

from __future__ import annotations

import abc
import contextlib
import sys

from torchferry.capture import model_capture
from torchferry.capture.trace_session import TraceOptions
from torchferry.core.errors import InputRejected, list_briefly
from torchferry.core.patching import patched
from torchferry.generation import folder, ports
from torchferry.generation.verification import GenerationCheck
from torchferry.pipeline.source import Attempt, GraphSource
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import auto_axes, model_state
from torchferry.verification.captured_graph import CapturedGraph


class StepSource(GraphSource):
    """Traces one of `generation/steps.py`, and has its file take part in the check of generation."""

    _keeps_first_branch_whole = False

    def __init__(self, bound_model: BoundModel, check: GenerationCheck, accept_limits: bool) -> None:
        auto_axes.choose(bound_model)
        self.traced_axes = bound_model.axes
        self._bound_model = bound_model
        self._check = check
        self._accept_limits = accept_limits

    def capture(self, attempt: Attempt) -> CapturedGraph:
        options = TraceOptions(
            attempt.exporting, attempt.size_one_axes, keeps_first_branch_whole=self._keeps_first_branch_whole
        )
        with _experts_as_in_eager_mode():
            graph = model_capture.capture(self._bound_model, options, self._accept_limits)
        _warn_of_other_state(self._bound_model)
        graph.plan.is_brief = True
        # The past has a range only so that it may be empty, which is no limit.
        graph.plan.limits = [
            limit for limit in graph.plan.limits if limit["condition"] != ["le", 0, folder.PAST_LENGTH]
        ]
        self._finish(graph)
        return graph

    @abc.abstractmethod
    def _finish(self, graph: CapturedGraph) -> None:
        """Gives the graph its final inputs, and its part in the check."""


class DecoderOnlySource(StepSource):
    """The one graph of a model that has no encoder, such as GPT-2."""

    def _finish(self, graph: CapturedGraph) -> None:
        ports.take_whole_mask(graph.model)
        graph.further_check = self._check.decode


class EncoderSource(StepSource):
    """The encoder of a model such as T5 or Whisper, which runs once before decoding."""

    def _finish(self, graph: CapturedGraph) -> None:
        graph.image = self._bound_model.image
        graph.further_check = self._check.encode


class MergedDecoderSource(StepSource):
    """The decoder that follows an encoder. One graph holds both its first step and the later ones, with a cache."""

    _keeps_first_branch_whole = True

    def _finish(self, graph: CapturedGraph) -> None:
        ports.take_cache_switch(graph.model)
        graph.further_check = self._check.decode
        # The last branch to be merged is the first, which is ours and nothing to report.
        graph.diagnostics.repairs.pop()


def _warn_of_other_state(bound_model: BoundModel) -> None:
    """A model may keep something beside its cache, such as the longest text so far. --stateful is no remedy here."""
    if not bound_model.mutates_state and not any(traced.writes for traced in bound_model.traced_calls):
        return
    state = model_state.StateSearch(bound_model).run()
    if state:
        names = list_briefly(f"`{name.replace('self.model.', 'self.', 1)}`" for name in state)
        bound_model.diagnostics.warn(
            f"Beside its cache, the model keeps state in {names}. The file keeps none: each step is that of a model "
            "that was just loaded."
        )


def _experts_as_in_eager_mode() -> contextlib.AbstractContextManager[None]:
    """Keeps transformers on `grouped_mm` for its experts, which is captured with no branch.

    Told of an export, it would run a Python loop in its place, with a test for each expert.
    """
    experts = sys.modules.get("transformers.integrations.moe")
    if not hasattr(experts, "is_torchdynamo_compiling"):
        return contextlib.nullcontext()
    return patched(experts, "is_torchdynamo_compiling", lambda: False)


def add_far_positions(bound_model: BoundModel, max_length: int | None) -> None:
    """Adds a sample at positions that no prompt reaches, where a rotary embedding may be scaled in another way.

    Those are just past the model's last position if it takes them, and else just before it.
    """
    if max_length is None:
        return
    positions = bound_model.example["position_ids"]
    for last in (max_length + positions.max(), max_length - 1):
        sample = bound_model.example | {"position_ids": positions - positions.max() + last}
        with contextlib.suppress(InputRejected):
            bound_model.run(sample)
            bound_model.samples.append(sample)
            return
