"""Results and errors for programs: the one JSON object that `--json` prints."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from torchferry.core.errors import ConversionError, MismatchError


def result_json(outcome: Any) -> str:
    """`outcome` is a `Result`, or one of the dataclasses in `core/job_results.py`."""
    return json.dumps(dataclasses.asdict(outcome))


def error_json(error: ConversionError) -> str:
    return json.dumps(error_fields(error))


def error_fields(error: ConversionError) -> dict[str, Any]:
    """They have `files` and `verified` as a result does, so that a program can read those in either case."""
    fields: dict[str, Any] = {"message": error.message, "where": error.where, "hint": error.hint}
    if isinstance(error, MismatchError) and error.first_wrong:
        fields["first_wrong"] = error.first_wrong
    return {"files": [], "verified": False, "error": fields}
