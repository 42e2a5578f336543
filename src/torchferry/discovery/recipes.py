"""A recipe is one way to build a model: a constructor, and a value for each argument with where that came from.

An argument that is a config object is kept as its fields, so that each can be changed alone. `Net(cfg, width=8)` with
`cfg.model.depth == 3` has values under the paths `("width",)` and `("cfg", "model", "depth")`.

A recipe is only ever built from its `--arg` texts. So the command that the user is shown builds the very same model.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchferry.options import parsers

#: A parameter's name, and then the names of fields within it.
ArgumentPath = tuple[str, ...]
#: Who chose a value. A `guess` is the search's own, and `default` is the one in the constructor's signature.
Source = Literal["user", "checkpoint", "repo", "default", "guess"]

CONFIG_CLASS = "torchferry.Config"


@dataclass(frozen=True, repr=False)
class Code:
    """A value that has no literal, as an expression on importable names: `torch.nn.BatchNorm2d`."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Value:
    """A literal, which may hold `Code`, and its origin."""

    data: Any
    source: Source
    #: A file and a line, or a place in the checkpoint.
    where: str | None = None
    #: Whether it is a stored setting of which only the name says that it is this argument.
    is_by_name: bool = False

    @functools.cached_property
    def text(self) -> str:
        """Values are the same if their texts are. With `==`, True would equal 1, and 2.0 would equal 2."""
        return repr(self.data)


@dataclass(frozen=True)
class Recipe:
    """It is never changed; `with_value` gives another."""

    #: A MODEL string, such as `models/net.py:Net` or `timm:resnet18`.
    model: str
    values: Mapping[ArgumentPath, Value]
    #: The dotted name of the class that is made of the fields under a path.
    makers: Mapping[ArgumentPath, str] = field(default_factory=dict)

    def with_value(self, path: ArgumentPath, value: Value) -> Recipe:
        return replace(self, values={**self.values, path: value})

    def with_guess(self, path: ArgumentPath, data: Any) -> Recipe:
        return self.with_value(path, Value(data, "guess"))

    def is_in_config(self, path: ArgumentPath) -> bool:
        """Whether it is a field of a `Config`, of which the model may read only a few."""
        return any(self.makers.get(path[:end]) == CONFIG_CLASS for end in range(1, len(path)))

    def argument_texts(self) -> list[str]:
        """The values of `--arg`. Defaults are left out."""
        return [argument_text(name, data) for name, data in self._fields(()).items()]

    def _fields(self, parent: ArgumentPath) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        depth = len(parent)
        for path in (*self.makers, *self.values):
            if len(path) <= depth or path[:depth] != parent or path[depth] in fields:
                continue
            child = path[: depth + 1]
            if child not in self.values:
                fields[path[depth]] = self._object_at(child)
            elif self.values[child].source != "default":
                fields[path[depth]] = self.values[child].data
        return fields

    def _object_at(self, path: ArgumentPath) -> Any:
        fields = self._fields(path)
        maker = self.makers.get(path)
        if maker is None:
            return fields
        if maker == CONFIG_CLASS:
            return Code(f"{maker}({fields!r})")
        keywords = ", ".join(f"{name}={data!r}" for name, data in fields.items())
        return Code(f"{maker}({keywords})")


def argument_text(name: str, data: Any) -> str:
    if not is_literal(data):
        return f"{name}:={data!r}"
    if isinstance(data, str) and parsers.arguments([f"name={data}"])["name"] == data:
        return f"{name}={data}"
    return f"{name}={data!r}"


def is_literal(data: Any) -> bool:
    """Whether `ast.literal_eval` reads its `repr` back."""
    if type(data) in (list, tuple):
        return all(map(is_literal, data))
    if type(data) is dict:
        return all(map(is_literal, [*data, *data.values()]))
    if type(data) is float:
        return math.isfinite(data)
    return data is None or type(data) in (bool, int, str)


def as_data(value: Any) -> Any:
    """A Python object as a recipe holds it. Raises ValueError unless it is a literal, or has an importable name."""
    if is_literal(value):
        return value
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", "<unnamed>")
    if module in (None, "__main__") or "<" in name:
        raise ValueError(f"{type(value).__name__} is no literal, and has no importable name.")
    if module.startswith("torch.nn.modules."):
        module = "torch.nn"
    return Code(f"{module}.{name}")


def distinct(values: list[Value]) -> list[Value]:
    """The first of each set of equal values."""
    by_text: dict[str, Value] = {}
    for value in values:
        by_text.setdefault(value.text, value)
    return list(by_text.values())
