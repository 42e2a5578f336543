"""Writes the report of a job, however that ends."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from torchferry.core import staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.request import FilePath
from torchferry.core.result import Result


def reported(job: Callable[[], Result], diagnostics: Diagnostics, path: FilePath | None, command: str) -> Result:
    if path is None:
        return job()
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report is a web page, so its name must end in .html, unlike {path}.")
    from torchferry.report import page

    diagnostics.evidence.is_wanted = True
    with staging.staged(Path(path)) as stage:
        outcome: Result | ConversionError
        try:
            outcome = job()
        except ConversionError as error:
            outcome = error
        with staging.writing(Path(path)):
            stage.write_text(page.render(outcome, diagnostics, command), encoding="utf-8", errors="backslashreplace")
        staging.publish(stage, Path(path))
    if isinstance(outcome, ConversionError):
        raise outcome
    return outcome
