"""The settings that a repo and a checkpoint state, which are what `args.width` or `cfg.MODEL.DEPTH` may be.

They come in three layers, of which the first that has a setting wins:

1. what the checkpoint stores beside its weights
2. one document: a config file, a dict, a config class, a `config.py`, or a command in a README
3. the repo's defaults: those of argparse, and assignments such as `_C.MODEL.DEPTH = 50`

The code seldom holds the root of a document, so a setting is found by the end of its path.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchferry.discovery import command_lines, config_files
from torchferry.discovery.recipes import ArgumentPath, Source, Value, distinct, is_literal
from torchferry.discovery.source_tree import Scope, SourceFile, SourceTree, assignments, last_name

#: What people call a variable or a class that holds settings.
CONFIG_NAME = re.compile(r"_*(C|h|hps?|opts?|flags)|.*(cfg|conf|config|args|options?|params|settings)s?", re.IGNORECASE)
#: A repo with more config files than this has results or annotations among them.
_MAX_CONFIG_FILES = 1500
#: The same for the settings in one file. YAML's aliases can make a small file endless.
_MAX_SETTINGS = 5000
_MAX_DEPTH = 12

Fields = dict[ArgumentPath, list[Value]]


@dataclass(eq=False)
class Document:
    """Settings that belong together. Each has one value, or several if the source assigns it in several places."""

    where: str = ""
    #: Whether it is one way to run the repo among others, as a command is. A config file replaces the defaults.
    is_optional: bool = False
    fields: Fields = field(default_factory=dict)
    #: The paths, by their last name.
    by_name: dict[str, list[ArgumentPath]] = field(default_factory=dict)

    def add(self, path: ArgumentPath, data: Any, source: Source, where: str) -> None:
        """A dict is added as its items. What is no literal is passed over."""
        if len(self.fields) > _MAX_SETTINGS or len(path) > _MAX_DEPTH:
            return
        if is_section(data):
            for name, item in data.items():
                self.add((*path, name), item, source, where)
        elif path and _is_small_literal(data):
            if path not in self.fields:
                self.by_name.setdefault(path[-1], []).append(path)
            self.fields[path] = distinct([*self.fields.get(path, []), Value(data, source, where)])

    def lookup(self, path: ArgumentPath) -> list[Value]:
        """The values under this very path, or else under those that end as it does."""
        if path in self.fields:
            return self.fields[path]
        related = [own for own in self.by_name.get(path[-1], []) if own[-len(path) :] == path[-len(own) :]]
        return distinct([value for own in related for value in self.fields[own]])

    def sections(self) -> dict[ArgumentPath, set[str]]:
        """The names directly under each section."""
        sections: dict[ArgumentPath, set[str]] = {}
        for path in self.fields:
            for depth, name in enumerate(path):
                sections.setdefault(path[:depth], set()).add(name)
        return sections

    def under(self, section: ArgumentPath) -> Fields:
        depth = len(section)
        inside = [path for path in self.fields if path[:depth] == section and len(path) > depth]
        return {path[depth:]: self.fields[path] for path in inside}

    def best_section(self, names: Collection[str]) -> Fields:
        """The section that has the most of these names, or nothing if none has any."""
        counts = {section: len(own.intersection(names)) for section, own in self.sections().items()}
        if not any(counts.values()):
            return {}
        return self.under(max(counts, key=lambda section: counts[section]))


def is_section(data: Any) -> bool:
    return isinstance(data, dict) and bool(data) and all(isinstance(name, str) for name in data)


def is_filled_with(section: set[str], names: Collection[str]) -> bool:
    """Whether so much of a section has these names that it must be written for them."""
    return len(section.intersection(names)) >= max(2, 0.6 * len(section))


def _is_small_literal(data: Any) -> bool:
    pending = [data]
    for _ in range(_MAX_SETTINGS):
        if not pending:
            return is_literal(data)
        item = pending.pop()
        if isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
    return False


class Settings:
    """All three layers, for one search."""

    def __init__(self, tree: SourceTree, checkpoint: Path, stored: Mapping[str, Any]) -> None:
        self.stored = Document(checkpoint.name)
        self.stored.add((), {str(name): data for name, data in stored.items()}, "checkpoint", checkpoint.name)
        self.defaults = Document()
        self.documents: list[Document] = []
        #: The config files that could not be read, each with the reason.
        self.unreadable: dict[Path, str] = {}
        flags = command_lines.declared_flags(tree)
        for flag in flags:
            if flag.has_default:
                self.defaults.add((flag.name,), flag.default, "repo", flag.where)
        #: The values that argparse allows, by the setting's name.
        self.choices = {flag.name: flag.choices for flag in flags if flag.choices}
        for file in tree.files.values():
            self._read_source(file)
        paths = [path for path in tree.paths if path.suffix.lower() in config_files.SUFFIXES]
        for path in paths[:_MAX_CONFIG_FILES]:
            self._add_config_file(path, tree.label(path))
        for path in _configs_beside(checkpoint):
            if path.resolve() not in paths:
                self._add_config_file(path, str(path))
        for where, values in command_lines.documented_commands(tree, flags):
            self._add_document(values, where, is_optional=True)

    def lookup(self, path: ArgumentPath, document: Document) -> list[Value]:
        return self.stored.lookup(path) or document.lookup(path) or self.defaults.lookup(path)

    def config_object(self, names: Collection[str], document: Document) -> Fields:
        """The fields of a config object from which the code reads these names."""
        fields: Fields = {}
        for layer in (self.defaults, document, self.stored):
            fields |= layer.best_section(names)
        # A layer may have a section where a lower one has a plain value, such as None.
        sections = {path[:end] for path in fields for end in range(len(path))}
        return {path: values for path, values in fields.items() if path not in sections}

    def all_values(self, name: str) -> list[Value]:
        layers = (self.stored, self.defaults, *self.documents)
        return distinct([value for layer in layers for value in layer.lookup((name,))])

    def _add_document(self, data: Any, where: str, is_optional: bool = False) -> None:
        document = Document(where, is_optional)
        document.add((), data, "repo", where)
        if document.fields:
            self.documents.append(document)

    def _add_config_file(self, path: Path, where: str) -> None:
        root = config_files.read(path, self.unreadable)
        document = Document(where)
        document.add((), root, "repo", where)
        resolved = Document(where)
        for setting, (value, *_) in document.fields.items():
            resolved.add(setting, config_files.followed(value.data, root), "repo", where)
        if resolved.fields:
            self.documents.append(resolved)

    def _read_source(self, file: SourceFile) -> None:
        if any(CONFIG_NAME.fullmatch(part) for part in Path(file.label).with_suffix("").parts):
            variables = [pair for node in file.tree.body for pair in assignments(node) if isinstance(pair[0], ast.Name)]
            self._add_document({last_name(name): _literal(value) for name, value in variables}, file.label, True)
        for node, scope in file.nodes:
            if isinstance(node, ast.ClassDef) and CONFIG_NAME.fullmatch(node.name):
                self._add_document(dict(_class_fields(node)), scope.where(node), is_optional=True)
            for target, value in assignments(node):
                self._read_assignment(target, value, scope)

    def _read_assignment(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        names = _dotted_names(target)
        if names[:1] == ["self"]:
            del names[0]
        if len(names) > 1 and CONFIG_NAME.fullmatch(names[0]):
            self.defaults.add(tuple(names[1:]), _literal(value), "repo", scope.where(target))
        elif len(names) == 1 and scope == Scope(scope.file) and isinstance(value, ast.Dict | ast.Call):
            self._add_document(_literal(value), scope.where(target), is_optional=True)


def _dotted_names(node: ast.expr) -> list[str]:
    """`["a", "b", "c"]` for `a.b["c"]`. It is empty unless the whole expression is such a chain."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute | ast.Subscript) and last_name(node):
        start = _dotted_names(node.value)
        return [*start, last_name(node)] if start else []
    return []


def _class_fields(cls: ast.ClassDef) -> Iterator[tuple[str, Any]]:
    for node in ast.walk(cls):
        for target, value in assignments(node):
            if node in cls.body or _dotted_names(target)[:1] == ["self"]:
                yield last_name(target), _literal(value)


def _literal(node: ast.expr) -> Any:
    """Reads `dict(a=1)` and `EasyDict({...})` too. A part that is no literal stays a node."""
    if isinstance(node, ast.Call) and re.fullmatch(r"\w*dict|\w*Namespace|CN|CfgNode", last_name(node.func), re.I):
        if node.args:
            return _literal(node.args[0])
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords if keyword.arg} or node
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return {_literal(key): _literal(value) for key, value in zip(node.keys, node.values) if key}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return node


def _configs_beside(checkpoint: Path) -> list[Path]:
    """Training scripts leave a `config.json` or an `hparams.yaml` with the weights."""
    neighbors = [path for path in sorted(checkpoint.parent.iterdir()) if path.suffix.lower() in config_files.SUFFIXES]
    return [path for path in neighbors if path.stem == checkpoint.stem or CONFIG_NAME.fullmatch(path.stem)]
