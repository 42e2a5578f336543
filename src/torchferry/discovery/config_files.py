"""Reads a YAML, JSON, TOML or INI file of settings as config libraries do: with the files that it inherits from.

    base.yaml   act: tanh                   big.yaml    _base_: base.yaml
                model: {width: 8}                       model: {width: 16, act: "${act}"}

`big.yaml` then has `model.width == 16` and `model.act == "tanh"`. No tag or expression in a file is run.
"""

from __future__ import annotations

import ast
import configparser
import contextlib
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from torchferry.core.errors import describe_exception
from torchferry.discovery.source_tree import MAX_FILE_BYTES

SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini")
#: The keys under which a file names its parents.
_PARENT_KEY = re.compile(r"_*(base|parent|extends?|includes?|inherits?|defaults?)(_(config|cfg|from))?_*", re.I)
#: How deep sections, parents and references are followed. Each of them can form a cycle.
_MAX_DEPTH = 6
#: How many folders, from the file's own upwards, a parent's path may start at. It often starts at the repo's root.
_MAX_ROOTS = 4
_REFERENCE = re.compile(r"\$\{(.*)\}")


def read(path: Path, unreadable: dict[Path, str], children: tuple[Path, ...] = ()) -> dict[Any, Any]:
    """A file that cannot be read, even a parent, counts as empty, and is added to `unreadable` with the reason.

    `children` are the files that inherit from this one.
    """
    try:
        own = _parse(path)
    except (OSError, ValueError, RecursionError, yaml.YAMLError, configparser.Error) as error:
        unreadable[path.resolve()] = describe_exception(error)
        return {}
    if not isinstance(own, dict) or len(children) > _MAX_DEPTH:
        return {}
    settings: dict[Any, Any] = {}
    for section, parent in _parents(own, path):
        if parent not in (path, *children):
            inherited = read(parent, unreadable, (*children, path))
            settings = _merged(settings, {section: inherited} if section else inherited, _MAX_DEPTH)
    return _merged(settings, own, _MAX_DEPTH)


def followed(data: Any, root: dict[Any, Any]) -> Any:
    """What a setting such as `${model.width}` refers to. It is no literal if the file does not say."""
    for _ in range(_MAX_DEPTH):
        reference = _REFERENCE.fullmatch(data) if isinstance(data, str) else None
        if reference is None:
            return data
        data = root
        for name in reference[1].split("."):
            if not isinstance(data, dict) or name not in data:
                return object()
            data = data[name]
    return object()


def _parents(settings: dict[Any, Any], path: Path) -> Iterator[tuple[str, Path]]:
    """Each parent with the section that it fills. Hydra's `defaults: [{model: small}]` is `model/small.yaml`."""
    for key, value in settings.items():
        if not _PARENT_KEY.fullmatch(str(key)):
            continue
        for section, name in _named_parents(value):
            if isinstance(section, str) and isinstance(name, str):
                section = section.removeprefix("override ").strip("/")
                yield from ((section, parent) for parent in _find(Path(section, name), path)[:1])


def _named_parents(value: Any) -> Iterator[tuple[Any, Any]]:
    """The sections and names in a value that is one name, or a list of names and of `{section: name}`."""
    if isinstance(value, str):
        yield "", value
    elif isinstance(value, list):
        for entry in value:
            if isinstance(entry, dict):
                yield from entry.items()
            else:
                yield "", entry


def _find(name: Path, child: Path) -> list[Path]:
    if name.suffix not in SUFFIXES:
        name = Path(f"{name}{child.suffix}")
    with contextlib.suppress(OSError, ValueError):  # it may be any text, and no path at all
        paths = [folder / name for folder in child.resolve().parents[:_MAX_ROOTS]]
        return [path.resolve() for path in paths if path.is_file()]
    return []


def _merged(base: Any, own: Any, depth: int) -> Any:
    if not depth or not isinstance(base, dict) or not isinstance(own, dict):
        return own
    return base | {name: _merged(base.get(name), data, depth - 1) for name, data in own.items()}


class _YamlLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Passes over the tags that would run code, and reads `1e-5` as a number, as config libraries do."""


def _fields_of_object(loader: Any, _: str, node: yaml.Node) -> Any:
    """`yaml.dump(args)` writes a namespace as its fields under a tag."""
    return loader.construct_mapping(node) if isinstance(node, yaml.MappingNode) else object()


_YamlLoader.add_multi_constructor("tag:yaml.org,2002:python/object:", _fields_of_object)
_YamlLoader.add_multi_constructor("", lambda *_: object())
_YamlLoader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+[eE][-+]?\d+$"), "-+0123456789")


def _parse(path: Path) -> Any:
    """None for a file that is empty, or too large to hold settings."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        return None
    text = read_text(path)
    if not text.strip():
        return None
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _parse_json(text)
    if suffix == ".toml":
        return tomllib.loads(text)
    if suffix == ".ini":
        return _parse_ini(text)
    return yaml.load(text, _YamlLoader)


def _parse_json(text: str) -> Any:
    """Some repos allow themselves comments and trailing commas. To strip those could damage a valid file's strings."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    without_comments = re.sub(r"(?m)(^|\s)//.*$", "", text)
    return json.loads(re.sub(r",(?=\s*[}\]])", "", without_comments))


def read_text(path: Path) -> str:
    """Settings are ASCII, so a comment in a local encoding does no harm. Windows PowerShell writes UTF-16."""
    return path.read_text(encoding=json.detect_encoding(path.read_bytes()), errors="replace")


def _parse_ini(text: str) -> dict[str, dict[str, Any]]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    parser.read_string(text)
    sections = [section for section in parser.values() if section]
    return {section.name: {name: as_literal(word) for name, word in section.items()} for section in sections}


def as_literal(word: str) -> Any:
    """`true` is True, `3` is 3, and `relu` stays text."""
    for spelling in (word, word.capitalize()):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(spelling)
    return word
