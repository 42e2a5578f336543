"""The errors that users see: what went wrong, where in their code, and the way out."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

#: Other libraries put whole graphs and stack traces into their messages.
_LONGEST_FOREIGN_MESSAGE = 400


class ConversionError(Exception):
    """A refusal: no file can be written that is shown to match the model.

    `message` says what is in the way, `where` is the line of the user's code, and `hint` is the way out.
    """

    #: Dynamic axes that are in the way: with these fixed, this refusal would not arise.
    blamed_axes: Sequence[str] = ()
    #: The same for inputs that the model gets as Python numbers.
    blamed_variables: Sequence[str] = ()

    def __init__(self, message: str, where: object = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.where = str(where) if where else None
        self.hint = hint

    def __str__(self) -> str:
        lines = [self.message]
        if self.where:
            lines.append(f"  {self.where}")
        if self.hint:
            lines.append(self.hint)
        return "\n".join(lines)


class UsageError(ConversionError):
    """A wrong call or an unreadable input. The command line exits with status 2."""


class MissingArgumentsError(UsageError):
    """The model's constructor or its `forward` needs arguments that the user did not give.

    `flags` are the words that the command lacks, such as `["--arg", "depth=VALUE"]`. The command line shows them
    after the user's own command.
    """

    def __init__(self, message: str, hint: str | None = None, flags: Sequence[str] = ()) -> None:
        super().__init__(message, hint=hint)
        self.flags = list(flags)


class NoModelError(UsageError):
    """A MODEL is a file that holds weights, and no model."""


class MisfitError(UsageError):
    """A checkpoint has other keys or shapes than the model."""


class ChoiceError(ConversionError):
    """A checkpoint fits several models, and the user has to say which it is.

    Each of `choices` is a MODEL with its options, and the place in the repo that it comes from, if any.
    """

    def __init__(self, message: str, choices: Sequence[tuple[list[str], str | None]]) -> None:
        super().__init__(message)
        self.choices = choices
        self.list_choices(lambda words: ["torchferry", "convert", *words])

    def list_choices(self, complete: Callable[[list[str]], list[str]]) -> None:
        """Writes the hint. `complete` makes a whole command of one choice's words."""
        lines = ["Run the command for the model that was trained:"]
        for words, where in self.choices:
            lines.append(f"  {shlex.join(complete(words))}" + (f"  # {where}" if where else ""))
        self.hint = "\n".join(lines)


class MissingOperatorError(ConversionError):
    """Capture has no translation for an operator that an output depends on."""


class MismatchError(ConversionError):
    """A file failed in its runtime, or gave other values than its reference."""

    #: The sizes of the dynamic axes in the probe that failed.
    sizes: dict[str, int] | None = None
    #: The axes on which that probe differs from the example.
    changed_axes: Sequence[str] = ()
    #: The name of the output that differs.
    output: str | None = None
    #: The `Divergence` that says at which layer the difference begins.
    first_wrong: Mapping[str, Any] | None = None


class RejectedByConsumer(MismatchError):
    """A file is right, but the engine builder that it is for does not take it. Tracing again would not help."""


class InputRejected(Exception):
    """The reference itself fails on an input. The reference's own exception is the `__cause__`."""


class ResourcesExhausted(InputRejected):
    """The reference ran out of memory or stack. That is a fact about this machine, and says nothing of the input."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a hint for a name that is not among the known ones."""
    names = list(known)
    if not names:
        return "There are none to choose from."
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {list_briefly(names, 12)}."


def list_briefly(names: Iterable[str], most: int = 5) -> str:
    """Joins the first few names with commas, and counts the rest: `a, b and 3 more`."""
    listed = list(names)
    text = ", ".join(listed[:most])
    if len(listed) > most:
        text += f" and {len(listed) - most} more"
    return text


def describe_exception(error: BaseException) -> str:
    """Puts another library's exception on one line, to be quoted in a message of ours."""
    kind = type(error).__name__
    text = " ".join(str(error).split())
    if not text:
        return kind
    return f"{kind}: {text[:_LONGEST_FOREIGN_MESSAGE]}"
