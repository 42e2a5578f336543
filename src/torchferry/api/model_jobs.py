"""Jobs on a PyTorch model: sets up what the pipeline needs, and takes it down again."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchferry import pipeline
from torchferry.capture import model_capture
from torchferry.capture.trace_session import TraceOptions
from torchferry.compat.scope import Compat
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError, UsageError
from torchferry.core.interface import Interface, permute_ports
from torchferry.core.patching import LOCK
from torchferry.core.request import InputOptions, ModelOptions
from torchferry.core.result import Result
from torchferry.delivery.order import Delivery, Order, prepared
from torchferry.sources import binding
from torchferry.sources.bound_model import BoundModel, unwrapped
from torchferry.sources.inputs import images
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.sources.models import loading
from torchferry.sources.snapshot import private_randomness
from torchferry.verification import model_state, port_matching, synthetic_inputs
from torchferry.verification.captured_graph import Baseline, CapturedGraph
from torchferry.verification.model_reference import ModelReference


def convert(
    source: ModelOptions, example: InputOptions, order: Order, diagnostics: Diagnostics, keep_ops: Sequence[str] = ()
) -> Result:
    with (
        prepared(order, diagnostics) as delivery,
        scope(diagnostics, keep_ops) as compat,
        subject_of(source, example, compat) as bound_model,
    ):
        return convert_subject(bound_model, delivery)


def convert_subject(bound_model: BoundModel, delivery: Delivery) -> Result:
    def capture(manner: TraceOptions) -> CapturedGraph:
        candidate = model_capture.capture(bound_model, manner, delivery.order.accept_limits)
        candidate.image, candidate.labels = bound_model.image, bound_model.labels
        return candidate

    def attempt(manner: TraceOptions) -> pipeline.Attempt:
        return functools.partial(capture, manner)

    def retries(error: MismatchError) -> list[pipeline.Attempt]:
        return [attempt(manner) for manner in TraceOptions.after(error, bound_model.axes)]

    model_state.check_for_state(bound_model)
    return pipeline.deliver(delivery, attempt(TraceOptions()), retries)


@contextlib.contextmanager
def held_against(
    interface: Interface, source: ModelOptions, example: InputOptions, diagnostics: Diagnostics
) -> Iterator[Baseline]:
    """A PyTorch model as the reference for an existing file."""
    ports = permute_ports(interface.inputs, interface.to_model)
    made_up = synthetic_inputs.candidate_feeds(ports, interface.valid_for, example, {})
    with (
        scope(diagnostics) as compat,
        subject_of(source, replace(example, samples=None), compat, made_up, interface.image) as bound_model,
    ):
        inputs = port_matching.match_ports(ports, list(bound_model.example), "input")
        outputs = port_matching.match_ports(interface.outputs, bound_model.output_names, "output")
        bound_model.axes = port_matching.declared_axes(ports, inputs, bound_model.example, bound_model.axes)
        bound_model.add_samples(example.samples)
        model_state.check_for_state(bound_model)
        plan = model_capture.plan_probes(bound_model)
        plan.adopt(interface.valid_for)
        yield Baseline(plan, ModelReference(bound_model), aliases=inputs | outputs)


@contextlib.contextmanager
def scope(diagnostics: Diagnostics, keep_ops: Sequence[str] = ()) -> Iterator[Compat]:
    """The model runs dozens of times on inputs that the user never gave, so its warnings would only be noise."""
    with (
        LOCK,
        private_randomness(),
        warnings.catch_warnings(action="ignore"),
        Compat(diagnostics, keep_ops).active() as compat,
    ):
        yield compat


@contextlib.contextmanager
def subject_of(
    source: ModelOptions,
    example: InputOptions,
    compat: Compat,
    made_up: Iterable[Feed] = (),
    stored: Mapping[str, Any] | None = None,
) -> Iterator[BoundModel]:
    """Without an example from the user or the model, it takes the first of `made_up` that the model accepts."""
    compat.diagnostics.stage("Loading")
    with loading.open_model(source, compat) as opened:
        model, preparation = opened.model, ImagePreprocessing.of(stored or opened.image, example.image)
        inputs, failures = opened.example if example.inputs is None else example.inputs, []
        guessed = (binding.from_feed(unwrapped(model), feed) for feed in made_up)
        for each in guessed if inputs is None else _with_images(inputs, preparation, compat.diagnostics):
            try:
                bound_model = BoundModel(model, replace(example, inputs=each), compat)
                break
            except UsageError as error:
                failures.append(error)
        else:
            hint = "Give one, such as --input x=1x3x224x224."
            raise failures[0] if failures else UsageError("This model brings no example input.", hint=hint)
        bound_model.image, bound_model.labels = preparation.settings(), opened.labels
        with contextlib.closing(bound_model):
            yield bound_model


def _with_images(inputs: Any, preparation: ImagePreprocessing, diagnostics: Diagnostics) -> Iterator[Any]:
    """As they are, and then with their images padded to ever larger multiples, for a model that rejects their size."""
    tried: list[list[tuple[int, ...]]] = []
    for multiple in [preparation.pad_to] if preparation.pad_to > 1 else (1, 2, 4, 8, 16, 32, 64):
        shapes: list[tuple[int, ...]] = []

        def read(_: Any, path: Path, multiple: int = multiple, shapes: list[tuple[int, ...]] = shapes) -> np.ndarray:
            array = preparation.read(path)
            array = preparation.padded(array, *(side + -side % multiple for side in preparation.sides(array)))
            shapes.append(array.shape)
            return array

        given = images.read_files(inputs, read)
        if shapes not in tried:
            diagnostics.notes[:] = [note for note in diagnostics.notes if not note.startswith("The image was padded")]
            if tried:
                diagnostics.note(
                    f"The image was padded to a multiple of {multiple}, as the model rejects its own size."
                )
            tried.append(shapes)
            yield given
