"""What the stages tell the user while they work: progress, repairs, warnings and notes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torchferry.core.evidence import Check, Evidence
from torchferry.core.interface import Interface
from torchferry.core.result import Discovered, Result

#: After this long without news, a job says what it is working on.
_QUIET_SECONDS = 10
MESSAGE_KINDS = ("repairs", "warnings", "notes")


@dataclass
class Diagnostics:
    """The messages of one job, each kept once.

    A captured graph collects messages in an instance of its own. Those are merged into the job's only if that graph
    is the one that is published, so an attempt that failed leaves none behind.
    """

    #: Called with the name of the stage that begins, and optionally with how many of how many steps are done.
    stage: Callable[..., None] = lambda *_: None
    repairs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    discovered: Discovered | None = None
    _start: float = field(default_factory=time.perf_counter)
    _last_news: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        """The time since the job began."""
        return time.perf_counter() - self._start

    def set_clock(self, seconds: float) -> None:
        """For a job that has waited for others, which is not to count."""
        self._last_news = time.perf_counter()
        self._start = self._last_news - seconds

    def working_on(self, describe: Callable[[], str]) -> None:
        """Shows the current step of a slow job, now and then. A quick job shows none, and `describe` is not called."""
        now = time.perf_counter()
        if now - self._last_news >= _QUIET_SECONDS:
            self._last_news = now
            self.stage(describe())

    def repair(self, text: str) -> None:
        """Reports something that was in the way, and was dealt with."""
        _add_once(self.repairs, text)

    def warn(self, text: str) -> None:
        """Reports something that the user should look at."""
        _add_once(self.warnings, text)

    def note(self, text: str) -> None:
        """Reports a fact that needs no action, such as which weights were loaded."""
        _add_once(self.notes, text)

    def merge(self, other: Diagnostics) -> None:
        for text in other.repairs:
            self.repair(text)
        for text in other.warnings:
            self.warn(text)
        for text in other.notes:
            self.note(text)

    @contextlib.contextmanager
    def set_apart(self, name: str) -> Iterator[Diagnostics]:
        """For a job with several files: yields what is said within the block, whose stages show the file's name."""
        own = Diagnostics()
        earlier = {kind: getattr(self, kind) for kind in MESSAGE_KINDS}
        show_stage = self.stage
        for kind in MESSAGE_KINDS:
            setattr(self, kind, getattr(own, kind))
        self.stage = lambda stage, *counts: show_stage(f"{name}: {stage}", *counts)
        try:
            yield own
        finally:
            self.stage = show_stage
            for kind, texts in earlier.items():
                setattr(self, kind, texts)


def make_result(diagnostics: Diagnostics, interface: Interface, files: list[str], checks: list[Check]) -> Result:
    """Ends a job. A file with a caveat counts as unverified, whatever the checks say."""
    if interface.caveat:
        diagnostics.warn(interface.caveat)
    diagnostics.evidence.interface = interface
    return Result(
        files=files,
        verified=bool(interface.verified) and not interface.caveat,
        inputs=interface.inputs,
        outputs=interface.outputs,
        valid_for=interface.valid_for,
        repairs=diagnostics.repairs,
        warnings=diagnostics.warnings,
        checks=checks,
        notes=diagnostics.notes,
        seconds=diagnostics.seconds,
        precision=interface.precision,
        state=interface.state,
        discovered=diagnostics.discovered,
    )


def _add_once(texts: list[str], text: str) -> None:
    if text not in texts:
        texts.append(text)
