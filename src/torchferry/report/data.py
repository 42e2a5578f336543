"""Results and errors for programs: one JSON object."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from torchferry.core.errors import ConversionError, MismatchError


def of_result(outcome: Any) -> str:
    return json.dumps(dataclasses.asdict(outcome))


def of_error(error: ConversionError) -> str:
    fields = {"message": error.message, "where": error.where, "hint": error.hint}
    parting = {"first_wrong": error.first_wrong} if isinstance(error, MismatchError) and error.first_wrong else {}
    return json.dumps({"files": [], "verified": False, "error": fields | parting})
