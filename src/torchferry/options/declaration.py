"""How an option is declared: as a field of a dataclass, with all that the command line needs in its metadata."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchferry.core.errors import UsageError

#: The commands that write a converted file. They take every option that does not say otherwise.
CONVERTING = ("convert", "record")
WITH_VERIFY = (*CONVERTING, "verify")

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Option:
    """One option. Its keyword in Python is the name of the field that declares it."""

    #: As in `--weights`. A space separates synonyms, and `--bgr/--rgb` is a pair of switches.
    flag: str
    #: How the help shows the value. A switch has none.
    metavar: str | None
    help: str
    #: What the command line reads: `str`, `int`, `float`, `Path`, or `bool` for a switch.
    type: type
    #: Whether the flag may be given several times, and so gives a list.
    repeated: bool
    #: Turns what the command line read into the value that a Python caller would give.
    parse: Callable[[Any], Any] | None
    #: Gets the flag and the value, unless that is None, and raises UsageError if the value is wrong.
    check: Callable[[str, Any], None] | None
    commands: Sequence[str]
    default: Any
    #: Whether a command that takes the option cannot do without it.
    required: bool


def option(
    flag: str,
    metavar: str | None,
    help: str,
    *,
    type: type = str,
    repeated: bool = False,
    parse: Callable[[Any], Any] | None = None,
    check: Callable[[str, Any], None] | None = None,
    commands: Sequence[str] = CONVERTING,
    default: Any = None,
    required: bool = False,
) -> Any:
    """Declares an option that takes a value. The parameters are the attributes of `Option`."""
    declared = Option(flag, metavar, help, type, repeated, parse, check, commands, default, required)
    return dataclasses.field(default=default, metadata={"option": declared})


def switch(flag: str, help: str, *, commands: Sequence[str] = CONVERTING, default: bool | None = False) -> Any:
    """Declares an option that is on or off."""
    return option(flag, None, help, type=bool, commands=commands, default=default)


def options_of(group: Any) -> dict[str, Option]:
    """Returns the options of a group or of its class, by keyword."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(group) if "option" in field.metadata}


def check_options(group: Any) -> None:
    """Runs the check of each option that has a value."""
    for keyword, declared in options_of(group).items():
        value = getattr(group, keyword)
        if declared.check is not None and value is not None:
            declared.check(declared.flag, value)


def one_of(*choices: str) -> Callable[[str, Any], None]:
    """Makes a check that takes only these values."""

    def check(flag: str, value: Any) -> None:
        if value not in choices:
            raise UsageError(f"{flag} is {', '.join(choices[:-1])} or {choices[-1]}, not '{value}'.")

    return check


def is_path(flag: str, value: Any) -> None:
    """A check that takes only a path."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{flag} must be a path, not {type(value).__name__}.")


def list_of(*types: type) -> Callable[[str, Any], None]:
    """Makes a check that takes a list or a tuple of these types."""

    def check(flag: str, value: Any) -> None:
        if not isinstance(value, list | tuple) or not all(type(item) in types for item in value):
            kinds = " or ".join(each.__name__ for each in types)
            raise UsageError(f"{flag} takes a list of {kinds}, not {value!r}.")

    return check


def above_zero(flag: str, value: float) -> None:
    if not 0 < value < float("inf"):
        raise UsageError(f"{flag} must be a number above 0, not {value}.")
