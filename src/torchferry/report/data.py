"""Results and errors for programs: one JSON object."""

from __future__ import annotations

import dataclasses
import json

from torchferry.core.errors import ConversionError
from torchferry.core.result import Result, Review


def of_result(result: Result | Review) -> str:
    return json.dumps(dataclasses.asdict(result))


def of_error(error: ConversionError) -> str:
    return json.dumps(
        {"files": [], "verified": False, "error": {"message": error.message, "where": error.where, "hint": error.hint}}
    )
