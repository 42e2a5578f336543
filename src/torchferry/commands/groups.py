"""Lets several commands share a group of options."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter whose type is a dataclass becomes that class's fields, as far as Typer can see."""
    hints = typing.get_type_hints(command, include_extras=True)
    groups = {name: kind for name, kind in hints.items() if isinstance(kind, type) and dataclasses.is_dataclass(kind)}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        own = inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        kinds = typing.get_type_hints(groups[name], include_extras=True) if name in groups else hints
        parameters += [each.replace(kind=each.KEYWORD_ONLY, annotation=kinds[each.name]) for each in own]

    @functools.wraps(command)
    def flat(**options: Any) -> None:
        made = {
            name: kind(*(options.pop(field.name) for field in dataclasses.fields(kind)))
            for name, kind in groups.items()
        }
        command(**made, **options)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat
