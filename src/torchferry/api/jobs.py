"""Jobs on a PyTorch model: sets up what the pipeline needs, and takes it down again."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchferry import pipeline
from torchferry.capture import canonical
from torchferry.capture.recording import Manner
from torchferry.compat.scope import Compat
from torchferry.core import contract
from torchferry.core.contract import Interface
from torchferry.core.errors import MismatchError, UsageError
from torchferry.core.patching import LOCK
from torchferry.core.reference import Feed
from torchferry.core.request import Example, Source
from torchferry.core.result import Journal, Result
from torchferry.runners import opening
from torchferry.runners.runner import Runner
from torchferry.sources import binding, models
from torchferry.sources.snapshot import private_randomness
from torchferry.sources.subject import Subject, unwrapped
from torchferry.verification import guessing, pairing, state
from torchferry.verification.candidate import Standard
from torchferry.verification.model_reference import ModelReference


def convert(
    source: Source, example: Example, order: pipeline.Order, journal: Journal, keep_ops: Sequence[str] = ()
) -> Result:
    with (
        pipeline.delivery(order, journal) as delivery,
        scope(journal, keep_ops) as compat,
        subject_of(source, example, compat) as subject,
    ):
        return convert_subject(subject, delivery)


def convert_subject(subject: Subject, delivery: pipeline.Delivery) -> Result:
    def attempt(manner: Manner) -> pipeline.Attempt:
        return functools.partial(canonical.capture, subject, manner, delivery.order.accept_limits)

    def retries(error: MismatchError) -> list[pipeline.Attempt]:
        return [attempt(manner) for manner in Manner.after(error, subject.axes)]

    state.settle(subject)
    return delivery.deliver(attempt(Manner()), retries)


def verify(path: Path, source: Source, example: Example, journal: Journal, channels_last: bool) -> Result:
    with Runner(opening.runtime_of(path)) as runner:
        interface = opening.describe(path, runner)
        interface.channels_last |= channels_last
        with held_against(interface, source, example, journal) as standard:
            return pipeline.verify(standard, interface, path, runner, journal)


@contextlib.contextmanager
def held_against(interface: Interface, source: Source, example: Example, journal: Journal) -> Iterator[Standard]:
    """A PyTorch model as the reference for an existing file."""
    ports = contract.permuted(interface.inputs, contract.TO_NCHW if interface.channels_last else range(4))
    made_up = guessing.guesses(ports, interface.valid_for, example, {})
    with scope(journal) as compat, subject_of(source, replace(example, samples=None), compat, made_up) as subject:
        inputs = pairing.pair(ports, list(subject.example), "input")
        outputs = pairing.pair(interface.outputs, subject.output_names, "output")
        subject.axes = pairing.declared_axes(ports, inputs, subject)
        subject.add_samples(example.samples)
        state.settle(subject)
        plan = canonical.study(subject)
        plan.adopt(interface.valid_for)
        yield Standard(plan, ModelReference(subject), aliases=inputs | outputs)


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
def subject_of(source: Source, example: Example, compat: Compat, made_up: Iterable[Feed] = ()) -> Iterator[Subject]:
    """Without an example from the user or the model, it takes the first of `made_up` that the model accepts."""
    compat.journal.stage("Loading")
    with models.opened(source, compat) as (model, own_example):
        inputs = own_example if example.inputs is None else example.inputs
        failure = UsageError("This model brings no example input.", hint="Give one, such as --input x=1x3x224x224.")
        for each in [inputs] if inputs is not None else (binding.from_feed(unwrapped(model), feed) for feed in made_up):
            try:
                subject = Subject(model, replace(example, inputs=each), compat)
                break
            except UsageError as error:
                failure = error
        else:
            raise failure
        with contextlib.closing(subject):
            yield subject
