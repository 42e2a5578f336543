"""Gives a Python function the options of its command as keyword-only parameters."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torchferry.options.groups import GROUPS, options_for
from torchferry.options.images import ImageOptions

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def takes_options_of(command: str) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Decorates a function that ends in `**options`.

    `help()` and `inspect.signature` then show each option by name, and an unknown keyword is a TypeError.
    """

    def decorate(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        signature = inspect.signature(function)
        named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [each for each in _keyword_parameters(command) if each.name not in signature.parameters]
        full_signature = signature.replace(parameters=named + added)

        @functools.wraps(function)
        def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
            for keyword in kwargs:
                if keyword not in full_signature.parameters:
                    raise TypeError(f"{function.__name__}() got an unexpected keyword argument '{keyword}'")
            return function(*args, **kwargs)

        checked.__signature__ = full_signature  # type: ignore[attr-defined]
        return checked

    return decorate


def _keyword_parameters(command: str) -> list[inspect.Parameter]:
    parameters = []
    for group in GROUPS:
        taken = options_for(command, group)
        if group is ImageOptions and taken:
            parameters.append(_keyword("image", None, "Mapping[str, Any] | None"))
            continue
        for field in dataclasses.fields(group):
            if field.name in taken:
                parameters.append(_keyword(field.name, field.default, field.type))
    return parameters


def _keyword(name: str, default: Any, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
