"""The errors that users see: what went wrong, where in their code, and the way out."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class ConversionError(Exception):
    """A refusal: no file can be written that is shown to match the model."""

    def __init__(self, message: str, where: object = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.where = str(where) if where else None
        self.hint = hint

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.message, self.where and f"  {self.where}", self.hint]))


class UsageError(ConversionError):
    """A wrong call or an unreadable input."""


class MissingOperatorError(ConversionError):
    """The recorder has no translation for an operator that an output depends on."""


class MismatchError(ConversionError):
    """A file failed in its runtime, or gave other values than its reference."""

    #: The sizes of the dynamic axes in the probe that failed.
    sizes: dict[str, int] | None = None
    #: Those in which it differs from the example.
    changed_axes: Sequence[str] = ()
    #: The output that differs, and the `Parting` that shows where that begins.
    output: str | None = None
    first_wrong: Mapping[str, Any] | None = None


class InputRejected(Exception):
    """The reference itself fails on an input. Its exception is the cause."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for a name that is not among the known ones."""
    names = list(known)
    if near := difflib.get_close_matches(name, names, n=1, cutoff=0.5):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {list_briefly(names, 12)}." if names else "There are none to choose from."


def list_briefly(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def describe_exception(error: BaseException) -> str:
    """Another library's exception, cut to a few lines."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__
