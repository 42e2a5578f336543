"""What is to be written, and the place and the runtime that one job has for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from torchferry.core import staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.quantize.settings import QuantizationSettings
from torchferry.runtimes.runner import Runner
from torchferry.targets.backend import Backend
from torchferry.verification import cases
from torchferry.verification.verifier import Verifier


@dataclass
class Order:
    """What to write, and what the user is willing to take."""

    path: Path
    backend: Backend
    accept_limits: bool = False
    keep_unverified: bool = False
    cases: Path | None = None
    precision: QuantizationSettings | None = None

    def __post_init__(self) -> None:
        if self.precision and (self.cases or self.keep_unverified):
            raise UsageError("--save-cases and --keep-unverified are for float files, and not for --precision.")


@dataclass
class Delivery:
    order: Order
    stage: Path
    runner: Runner
    diagnostics: Diagnostics
    keep_cases: Callable[[Verifier | None], None]


@contextlib.contextmanager
def prepared(order: Order, diagnostics: Diagnostics) -> Iterator[Delivery]:
    """The runtime starts now, and loads while the caller records."""
    with (
        cases.keeping(order.cases, diagnostics) as keep_cases,
        staging.staged(order.path, order.backend.is_folder) as stage,
        Runner(order.backend.runtime) as runner,
    ):
        yield Delivery(order, stage, runner, diagnostics, keep_cases)
