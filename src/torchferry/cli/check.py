"""`torchferry check`."""

from __future__ import annotations

from typing import Any

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, File, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Review


def check(file: File, as_json: Json = False, debug: Debug = False, **flags: Any) -> None:
    """Check that a file is valid and loads, and whether a target can take it."""

    def job(diagnostics: Diagnostics) -> Review:
        from torchferry.jobs.check import run

        return run(file, read_request(flags), diagnostics)

    execution.run(job, as_json, debug)
