"""Reads and prints the parameters of a constructor or of `forward`."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Iterable
from inspect import Parameter


def named(parameters: Iterable[Parameter]) -> list[Parameter]:
    """All but `*args` and `**kwargs`."""
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [parameter for parameter in parameters if parameter.kind not in variadic]


def positional(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Those that can be passed by position, without `*args`."""
    kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter for parameter in parameters if parameter.kind in kinds]


def required_names(parameters: Iterable[Parameter]) -> list[str]:
    return [parameter.name for parameter in named(parameters) if parameter.default is Parameter.empty]


def takes_any_keyword(parameters: Iterable[Parameter]) -> bool:
    return any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)


def inherited_names(constructor: object) -> set[str]:
    """For a class that takes only `*args` and `**kwargs`, as a decorator's subclass does, the names in its bases."""
    if not isinstance(constructor, type):
        return set()
    for cls in constructor.__mro__:
        if inspect.isfunction(vars(cls).get("__init__")):
            parameters = list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]
            if named(parameters) or not takes_any_keyword(parameters):
                return set() if cls is constructor else {parameter.name for parameter in named(parameters)}
    return set()


def describe(name: str, parameters: Iterable[Parameter]) -> str:
    """A signature for a message, without annotations: `FFDNet(num_input_channels, test_mode=False)`."""
    return f"{name}({', '.join(map(_describe_parameter, parameters))})"


def _describe_parameter(parameter: Parameter) -> str:
    if parameter.kind == Parameter.VAR_POSITIONAL:
        return f"*{parameter.name}"
    if parameter.kind == Parameter.VAR_KEYWORD:
        return f"**{parameter.name}"
    if parameter.default is Parameter.empty:
        return parameter.name
    if parameter.default is Ellipsis:
        return f"{parameter.name}=..."
    if isinstance(parameter.default, type):
        return f"{parameter.name}={parameter.default.__name__}"
    return f"{parameter.name}={reprlib.repr(parameter.default)}"


def quote_names(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def flags_for(option: str, names: Iterable[str], placeholder: str) -> list[str]:
    """The command-line words that give each name a value, such as `["--arg", "depth=VALUE"]`."""
    flags = []
    for name in names:
        flags += [option, f"{name}={placeholder}"]
    return flags
