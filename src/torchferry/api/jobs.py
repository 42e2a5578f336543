"""Sets up what the pipeline needs, for the Python functions and the commands alike, and takes it down again."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchferry import pipeline
from torchferry.compat.scope import Compat
from torchferry.core import staging
from torchferry.core.errors import UsageError
from torchferry.core.patching import LOCK
from torchferry.core.result import Journal, Result
from torchferry.graph import files
from torchferry.runners.runner import Runner
from torchferry.sources import models
from torchferry.sources.models import Source
from torchferry.sources.snapshot import private_randomness
from torchferry.sources.subject import Subject


@dataclass
class Example:
    """The user's inputs, and what they say about them."""

    inputs: Any = None
    dynamic: Mapping[str, Any] | None = None
    ranges: Mapping[str, tuple[int, int]] | None = None
    samples: Sequence[Any] | None = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None


def convert(
    source: Source, example: Example, order: pipeline.Order, journal: Journal, keep_ops: Sequence[str] = ()
) -> Result:
    start = time.perf_counter()
    with (
        staging.staged(order.path) as stage,
        Runner() as runner,
        scope(journal, keep_ops) as compat,
        subject_of(source, example, compat) as subject,
    ):
        result = pipeline.convert(subject, order, stage, runner)
    result.seconds = time.perf_counter() - start
    return result


def verify(path: Path, source: Source, example: Example, journal: Journal) -> Result:
    start, model = time.perf_counter(), files.read(path)
    with (
        Runner() as runner,
        scope(journal) as compat,
        subject_of(source, replace(example, samples=None), compat) as subject,
    ):
        result = pipeline.verify(subject, example.samples or [], path, model, runner)
    result.seconds = time.perf_counter() - start
    return result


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
def subject_of(source: Source, example: Example, compat: Compat) -> Iterator[Subject]:
    compat.journal.stage("Loading")
    with models.opened(source, compat) as (model, own_example):
        inputs = own_example if example.inputs is None else example.inputs
        if inputs is None:
            raise UsageError("This model brings no example input.", hint="Give one, such as --input x=1x3x224x224.")
        options = {name: value for name, value in vars(example).items() if name != "inputs"}
        with contextlib.closing(Subject(model, inputs, compat, **options)) as subject:
            yield subject
