"""Says what else an argument might be, for the values that no arithmetic on shapes can find.

A repo names them where it tests for them: `if norm == "batch"`, `DEPTHS[name]`, `choices=[...]`. A class can be
another of its kind, and a config file can be another beside it.
"""

from __future__ import annotations

import ast
import collections
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchferry.discovery.recipes import Code, Value, distinct
from torchferry.discovery.settings import Settings
from torchferry.discovery.source_tree import SourceFile, SourceTree, assignments, last_name

#: The most values that are tried for one argument. A folder of config files may be longer.
_MAX_VALUES = 16
_MAX_FILES = 100
_FILE_NAME = re.compile(r"(.*_)?(cfg|config|conf|yaml|def)_?(path|file|filename)|cfg|model_def")
_FILE_SUFFIXES = (".cfg", ".yaml", ".yml", ".json", ".toml", ".ini")
#: Layers that can take each other's place, by a word in the name of the argument.
_LAYERS = {
    "norm": ("BatchNorm2d", "InstanceNorm2d", "LayerNorm", "BatchNorm1d", "BatchNorm3d", "Identity"),
    "act": ("ReLU", "GELU", "LeakyReLU", "PReLU", "SiLU"),
}
#: Where the solver starts for a required argument that nothing gives a value. The weights must then confirm it.
_FIRST_GUESSES = {
    r"(is|use|with|has|no)_.*|.*(train|pretrained|bias|norm|bn)(ing)?": False,
    r".*(drop|dropout|rate|prob)": 0.0,
    r"device": "cpu",
    r"(.*_)?(layers|blocks|depths|dims|widths|sizes|strides)": 2,
    r".*(head|group|stride|scale|factor|layer|block|depth)s?": 2,
    r"(n|num)?_?(in|out|input|output)_?(nc|ch|chans?|channels?)|(n|num)_?(channels|colors)|kernel.*": 3,
}
#: It is divisible by the usual numbers of heads and groups, and survives several halvings.
_ANY_SIZE = 64
#: What to try where a constructor rejects a guess.
OTHER_GUESSES = (1, 3, 2, 4, 64, 256, [2, 2, 2, 2], [64, 64], None)


def first_guess(name: str) -> Any:
    for pattern, data in _FIRST_GUESSES.items():
        if re.fullmatch(pattern, name.lower()):
            return data
    return _ANY_SIZE


class OtherValues:
    """Reads the repo on first use, as a checkpoint that fits at once may never need it."""

    def __init__(self, tree: SourceTree, settings: Settings) -> None:
        self._tree = tree
        self._settings = settings

    def choices(self, name: str, value: Value, stated: list[Value], file: SourceFile | None) -> list[Value]:
        """The other values of an argument of a constructor in `file`. `stated` are those that its seeds have."""
        data = value.data
        if isinstance(data, bool):
            return [Value(not data, "guess")]
        found = [*self._tested.get((file, name), []), *self._settings.choices.get(name, [])]
        if isinstance(data, str):
            # The value may have another name by the time that it is tested.
            groups = [group for group in self._tested.values() if data in group]
            found += [choice for group in sorted(groups, key=len) for choice in group]
            # It may be tested for one value, and otherwise be looked up, as by `getattr(nn, act)`.
            if hasattr(torch.nn.modules.activation, data):
                found += ["ReLU", "GELU"]
            elif hasattr(torch.nn.functional, data) and "act" in name.lower():
                found += ["relu", "gelu"]
        if isinstance(data, Code) or data is None or value.source == "guess":
            found += self._layers(name, data, file)
        if not isinstance(data, int | float | list | tuple):
            found += [other.data for other in self._settings.all_values(name)]
        if data is None:
            found.append(True)
        if type(data) in (int, float):  # the solver finds these by itself
            stated = []
        values = distinct([value, *stated, *(Value(choice, "guess") for choice in found)])
        return values[1 : 1 + _MAX_VALUES]

    def files_for(self, name: str, values: list[Value]) -> list[Value]:
        """For an argument that names a config file, all the repo's files of that kind. Otherwise nothing."""
        named = [Path(value.data) for value in values if isinstance(value.data, str)]
        suffixes = {path.suffix for path in named}.intersection(_FILE_SUFFIXES)
        if not values and _FILE_NAME.fullmatch(name):
            suffixes = set(_FILE_SUFFIXES)
        paths = [path for path in self._tree.paths if path.suffix in suffixes] if suffixes else []
        paths.sort(key=lambda path: all(path.name != other.name for other in named))
        return [Value(self._tree.as_typed(path), "repo", self._tree.label(path)) for path in paths[:_MAX_FILES]]

    def _layers(self, name: str, data: Any, file: SourceFile | None) -> Iterator[Code]:
        for word, layers in _LAYERS.items():
            if word in name.lower():
                yield from (Code(f"torch.nn.{layer}") for layer in layers)
        if file is not None and isinstance(data, Code):
            module, _, current = data.text.rpartition(".")
            if current in file.definitions:
                classes = [node.name for node in file.definitions.values() if isinstance(node, ast.ClassDef)]
                yield from (Code(f"{module}.{other}") for other in classes)

    @functools.cached_property
    def _tested(self) -> dict[tuple[SourceFile | None, str], list[Any]]:
        """The constants with which each file compares a name, and the keys of the tables that it looks it up in."""
        tested: dict[tuple[SourceFile | None, str], list[Any]] = collections.defaultdict(list)
        for file in self._tree.files.values():
            tables = {last_name(target): value for node, _ in file.nodes for target, value in assignments(node)}
            for node, _ in file.nodes:
                if isinstance(node, ast.Compare):
                    tested[file, _tested_name(node.left)] += _constants(node.comparators[0])
                elif isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
                    table = tables.get(last_name(node.value), node.value)
                    if isinstance(table, ast.Dict):
                        tested[file, _tested_name(node.slice)] += _constants(table)
        return {key: constants for key, constants in tested.items() if key[1] and constants}


def _tested_name(node: ast.expr) -> str:
    """`norm` for `self.norm`, and for `norm.lower()`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("lower", "upper"):
        return last_name(node.func.value)
    return last_name(node)


def _constants(node: ast.expr) -> list[Any]:
    items: list[Any] = [node]
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        items = node.elts
    elif isinstance(node, ast.Dict):
        items = node.keys
    return [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str | int)]
