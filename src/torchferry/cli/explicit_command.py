"""Completes the commands that a search gives with the user's own options, such as `-o` and `--dynamic`."""

from __future__ import annotations

import shlex
from collections.abc import Callable

from torchferry.cli import execution
from torchferry.core.errors import ChoiceError
from torchferry.core.result import Result

#: The options that a discovered model has its own words for. Each takes one value.
_REPLACED = ("--repo", "--arg", "--path", "--weights", "--weights-key", "--ignore-key")


def completing(job: Callable[[], Result], model: str) -> Result:
    """Runs a job whose MODEL is `model`, and completes the commands in its result or in its refusal."""
    try:
        result = job()
    except ChoiceError as error:
        error.list_choices(lambda words: ["torchferry", "convert", *words, *_other_options(model)])
        raise
    discovered = result.discovered
    if discovered is not None and discovered["command"] is not None:
        discovered["command"] += f" {shlex.join(_other_options(model))}"
    elif discovered is not None:
        inputs = [word for spec in discovered["inputs"] for word in ("--input", spec)]
        discovered["command"] = shlex.join(["torchferry", *execution.own_arguments(), *inputs])
    return result


def _other_options(model: str) -> list[str]:
    kept = []
    words = iter(execution.own_arguments()[1:])
    for word in words:
        if word in _REPLACED:
            next(words, None)
        elif word.partition("=")[0] not in _REPLACED:
            kept.append(word)
    if model in kept:
        kept.remove(model)
    return kept
