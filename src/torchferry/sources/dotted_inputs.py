"""Builds the containers that a model takes from inputs with dotted names, since a command line has no other way to.

    --input data.left=1x3x8x8 --input data.sizes.0=2 --input data.sizes.1=3

gives `forward(self, data)` the argument `{"left": tensor, "sizes": [2, 3]}`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torchferry.core.errors import UsageError


def nest(inputs: Mapping[str, Any], parameters: Collection[str]) -> dict[str, Any]:
    """Gathers the inputs whose names start with one of `parameters` and a dot. The others stay as they are."""
    arguments: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    for name, value in inputs.items():
        parameter, dot, rest = str(name).partition(".")
        if dot and parameter in parameters:
            parts.setdefault(parameter, {})[rest] = value
        else:
            arguments[name] = value
    for parameter, items in parts.items():
        if parameter in arguments:
            raise UsageError(f"The input '{parameter}' was given both as a whole and in parts.")
        arguments[parameter] = _container(items)
    return arguments


def _container(items: Mapping[str, Any]) -> dict[str, Any] | list[Any]:
    """A list if the keys are 0, 1 and so on, and else a dict."""
    keys = [name.partition(".")[0] for name in items]
    nested = nest(items, keys)
    positions = [str(position) for position in range(len(nested))]
    if nested.keys() == set(positions):
        return [nested[position] for position in positions]
    return {key: nested[key] for key in keys}
