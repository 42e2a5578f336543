"""Turns the declared options into Typer's parameters, and what Typer read back into a `Request`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from torchferry.options.declaration import Option, options_of
from torchferry.options.groups import GROUPS, Request, options_for
from torchferry.options.images import ImageOptions
from torchferry.targets import registry

File = Annotated[Path, typer.Argument(metavar="FILE", help="A converted file, made by any tool.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks, and what the model prints.")]


def with_declared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Makes Typer see a command's `**flags` as the options that `options/groups.py` declares for that command."""
    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own if each.kind != each.VAR_KEYWORD]
    for group in GROUPS:
        for keyword, declared in options_for(command.__name__, group).items():
            parameters.append(_parameter(_parameter_name(group, keyword), declared, group.TITLE, command.__name__))

    def typer_command(**values: Any) -> None:
        command(**values)

    typer_command.__name__ = command.__name__
    typer_command.__doc__ = command.__doc__
    typer_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    typer_command.__annotations__ = {each.name: each.annotation for each in parameters}
    return typer_command


def _parameter_name(group: Any, keyword: str) -> str:
    """The image settings have a dict of their own in Python, so their keywords, such as `dtype`, are not unique."""
    return f"image_{keyword}" if group is ImageOptions else keyword


def _parameter(keyword: str, declared: Option, section: str, command: str) -> inspect.Parameter:
    value_type: Any = declared.type
    default = declared.default
    if declared.repeated:
        value_type = list[value_type]
        default = None
    if declared.required:
        default = inspect.Parameter.empty
    elif default is None:
        value_type = value_type | None
    help_text = declared.help.replace("{targets}", ", ".join(registry.names()))
    profiles = [profile.usage for profile in registry.PROFILES if command == "check" or not profile.is_check_only]
    help_text = help_text.replace("{profiles}", ", ".join(profiles))
    option = typer.Option(
        *declared.flag.split(),
        metavar=declared.metavar,
        help=help_text,
        show_default=declared.type is not bool,
        rich_help_panel=section,
    )
    annotation = Annotated[value_type, option]
    return inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def read_request(flags: Mapping[str, Any], model: str | None = None) -> Request:
    """Returns the request that a Python call with the same meaning would make. Raises UsageError."""
    keywords: dict[str, Any] = {"model": model}
    for group in GROUPS:
        values = _parsed(flags, group)
        if group is ImageOptions:
            keywords["image"] = values
        else:
            keywords |= values
    return Request.from_keywords(**keywords)


def _parsed(flags: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """Returns the values of those options of a group that were given."""
    values = {}
    for keyword, declared in options_of(group).items():
        value = flags.get(_parameter_name(group, keyword))
        if value is None:
            continue
        values[keyword] = value if declared.parse is None else declared.parse(value)
    return values
