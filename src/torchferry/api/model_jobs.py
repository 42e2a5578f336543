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
from torchferry.capture import canonical
from torchferry.capture.recording import Manner
from torchferry.compat.scope import Compat
from torchferry.core.errors import MismatchError, UsageError
from torchferry.core.interface import Interface, permuted
from torchferry.core.patching import LOCK
from torchferry.core.reference import Feed
from torchferry.core.request import Example, Source
from torchferry.core.result import Journal, Result
from torchferry.delivery.order import Delivery, Order, prepared
from torchferry.sources import binding, images, models
from torchferry.sources.images import Preparation
from torchferry.sources.snapshot import private_randomness
from torchferry.sources.subject import Subject, unwrapped
from torchferry.verification import guessing, pairing, state
from torchferry.verification.candidate import Baseline, Candidate
from torchferry.verification.model_reference import ModelReference


def convert(source: Source, example: Example, order: Order, journal: Journal, keep_ops: Sequence[str] = ()) -> Result:
    with (
        prepared(order, journal) as delivery,
        scope(journal, keep_ops) as compat,
        subject_of(source, example, compat) as subject,
    ):
        return convert_subject(subject, delivery)


def convert_subject(subject: Subject, delivery: Delivery) -> Result:
    def capture(manner: Manner) -> Candidate:
        candidate = canonical.capture(subject, manner, delivery.order.accept_limits)
        candidate.image, candidate.labels = subject.image, subject.labels
        return candidate

    def attempt(manner: Manner) -> pipeline.Attempt:
        return functools.partial(capture, manner)

    def retries(error: MismatchError) -> list[pipeline.Attempt]:
        return [attempt(manner) for manner in Manner.after(error, subject.axes)]

    state.settle(subject)
    return pipeline.deliver(delivery, attempt(Manner()), retries)


@contextlib.contextmanager
def held_against(interface: Interface, source: Source, example: Example, journal: Journal) -> Iterator[Baseline]:
    """A PyTorch model as the reference for an existing file."""
    ports = permuted(interface.inputs, interface.to_model)
    made_up = guessing.guesses(ports, interface.valid_for, example, {})
    with (
        scope(journal) as compat,
        subject_of(source, replace(example, samples=None), compat, made_up, interface.image) as subject,
    ):
        inputs = pairing.pair(ports, list(subject.example), "input")
        outputs = pairing.pair(interface.outputs, subject.output_names, "output")
        subject.axes = pairing.declared_axes(ports, inputs, subject.example, subject.axes)
        subject.add_samples(example.samples)
        state.settle(subject)
        plan = canonical.study(subject)
        plan.adopt(interface.valid_for)
        yield Baseline(plan, ModelReference(subject), aliases=inputs | outputs)


@contextlib.contextmanager
def scope(journal: Journal, keep_ops: Sequence[str] = ()) -> Iterator[Compat]:
    """The model runs dozens of times on inputs that the user never gave, so its warnings would only be noise."""
    with (
        LOCK,
        private_randomness(),
        warnings.catch_warnings(action="ignore"),
        Compat(journal, keep_ops).active() as compat,
    ):
        yield compat


@contextlib.contextmanager
def subject_of(
    source: Source,
    example: Example,
    compat: Compat,
    made_up: Iterable[Feed] = (),
    stored: Mapping[str, Any] | None = None,
) -> Iterator[Subject]:
    """Without an example from the user or the model, it takes the first of `made_up` that the model accepts."""
    compat.journal.stage("Loading")
    with models.opened(source, compat) as opened:
        model, preparation = opened.model, Preparation.of(stored or opened.image, example.image)
        inputs, failures = opened.example if example.inputs is None else example.inputs, []
        guessed = (binding.from_feed(unwrapped(model), feed) for feed in made_up)
        for each in guessed if inputs is None else _with_images(inputs, preparation, compat.journal):
            try:
                subject = Subject(model, replace(example, inputs=each), compat)
                break
            except UsageError as error:
                failures.append(error)
        else:
            hint = "Give one, such as --input x=1x3x224x224."
            raise failures[0] if failures else UsageError("This model brings no example input.", hint=hint)
        subject.image, subject.labels = preparation.settings(), opened.labels
        with contextlib.closing(subject):
            yield subject


def _with_images(inputs: Any, preparation: Preparation, journal: Journal) -> Iterator[Any]:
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
            journal.notes[:] = [note for note in journal.notes if not note.startswith("The image was padded")]
            if tried:
                journal.note(f"The image was padded to a multiple of {multiple}, as the model rejects its own size.")
            tried.append(shapes)
            yield given
