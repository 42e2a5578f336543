"""Jobs on a PyTorch model: sets up what the pipeline needs, and takes it down again."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from torchferry import pipeline
from torchferry.capture import canonical
from torchferry.capture.recording import Manner
from torchferry.compat.scope import Compat
from torchferry.core import contract, staging
from torchferry.core.errors import MismatchError, UsageError
from torchferry.core.patching import LOCK
from torchferry.core.reference import Feed
from torchferry.core.request import Example, Source
from torchferry.core.result import Journal, Result
from torchferry.graph import files
from torchferry.runners.runner import Runner
from torchferry.sources import binding, models
from torchferry.sources.snapshot import private_randomness
from torchferry.sources.subject import Subject, unwrapped
from torchferry.verification import guessing, pairing, state
from torchferry.verification.candidate import Candidate
from torchferry.verification.model_reference import ModelReference


def convert(
    source: Source, example: Example, order: pipeline.Order, journal: Journal, keep_ops: Sequence[str] = ()
) -> Result:
    with (
        staging.staged(order.path) as stage,
        Runner() as runner,
        scope(journal, keep_ops) as compat,
        subject_of(source, example, compat) as subject,
    ):
        return convert_subject(subject, order, stage, runner)


def convert_subject(subject: Subject, order: pipeline.Order, stage: Path, runner: Runner) -> Result:
    def attempt(manner: Manner) -> pipeline.Attempt:
        return functools.partial(canonical.capture, subject, manner, order.accept_limits)

    def retries(error: MismatchError) -> list[pipeline.Attempt]:
        return [attempt(manner) for manner in Manner.after(error, subject.axes)]

    state.settle(subject)
    return pipeline.deliver(attempt(Manner()), order, stage, runner, subject.journal, retries)


def verify(path: Path, source: Source, example: Example, journal: Journal) -> Result:
    model = files.read(path)
    with Runner() as runner, held_against(model, path, source, example, journal) as candidate:
        return pipeline.verify(candidate, path, runner, journal)


@contextlib.contextmanager
def held_against(
    model: ir.Model, path: Path, source: Source, example: Example, journal: Journal
) -> Iterator[Candidate]:
    """A graph from a file, with a PyTorch model as its reference."""
    stored = contract.read_valid_for(model.metadata_props, path)
    made_up = guessing.guesses(files.inputs(model), stored, example, {})
    with scope(journal) as compat, subject_of(source, replace(example, samples=None), compat, made_up) as subject:
        inputs = pairing.pair(files.inputs(model), list(subject.example), "input")
        outputs = pairing.pair(files.outputs(model), subject.output_names, "output")
        subject.axes = pairing.declared_axes(files.inputs(model), inputs, subject)
        subject.add_samples(example.samples)
        state.settle(subject)
        plan = canonical.study(subject)
        plan.adopt(stored)
        yield Candidate(model, plan, ModelReference(subject), aliases=inputs | outputs, imported=True)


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
