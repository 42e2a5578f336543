"""Reads the keys of a jobs file. They are the keywords of `convert`, so they come from the options' declarations.

A value may be written as in Python, or as the text that the command line takes:

    dynamic = {x = {0 = "batch"}}        dynamic = {x = "batch"}        dynamic = "x=batch"

`read` checks a value and gives it one form. That opens no file. `make_request` does, once the job is to be run.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchferry.core.errors import UsageError, suggest
from torchferry.options import parsers
from torchferry.options.declaration import Option, above_zero, options_of
from torchferry.options.groups import GROUPS, Request, options_for
from torchferry.options.images import ImageOptions

#: The options of `convert` by their keywords. The image settings are one table, as in Python.
OPTIONS: dict[str, Option] = {
    keyword: declared
    for group in GROUPS
    if group is not ImageOptions
    for keyword, declared in options_for("convert", group).items()
}
#: Keys that are spelt otherwise than their keywords.
_KEYWORDS = {"output": "path", "for": "for_"}
_KINDS = {str: "text", Path: "a path", int: "a whole number", float: "a number", bool: "true or false"}
_AXIS = re.compile(r"-?\d{1,9}")


def keyword_of(key: str) -> str:
    return _KEYWORDS.get(key, key)


def read(key: str, value: Any) -> Any:
    """Raises UsageError for an unknown key too."""
    known = [each for each in dict.fromkeys([*_READERS, *OPTIONS, *_KEYWORDS]) if each != "path"]
    if key not in known:
        raise UsageError(f"There is no key '{key}'.", hint=_suggest_key(key, known))
    if key in _READERS:
        return _READERS[key](key, value)
    return _read_declared(key, value, OPTIONS[keyword_of(key)])


def as_list(value: Any) -> list[Any]:
    """A list of one item may be written as that item."""
    return value if isinstance(value, list) else [value]


def make_request(keywords: Mapping[str, Any]) -> Request:
    """Reads the files that the values name, from the current folder."""
    values = dict(keywords)
    for keyword, value in keywords.items():
        declared = OPTIONS.get(keyword)
        if declared is None or declared.parse is None or not _is_parsed_late(declared):
            continue
        if value:
            values[keyword] = declared.parse(value)
        else:
            del values[keyword]  # An empty list is a flag that is not given. So a job can take back a default.
    return Request.from_keywords(**values)


def _suggest_key(key: str, known: list[str]) -> str:
    """A flag may have quite another name than its keyword."""
    flag = f"--{key.replace('_', '-')}"
    if key == "path":
        return "Did you mean 'output', or 'paths' for folders to import from?"
    for keyword, declared in OPTIONS.items():
        if declared.flag == flag:
            return f"Did you mean '{keyword}'?"
    if key in options_of(ImageOptions):
        return f"Did you mean image = {{{key} = ...}}?"
    return suggest(key, known)


def _is_parsed_late(declared: Option) -> bool:
    """These are the options whose parsing reads files."""
    return declared.type is Path or declared is OPTIONS["inputs"]


def _read_declared(key: str, value: Any, declared: Option) -> Any:
    if declared.repeated:
        items = as_list(value)
        # A check may take more than the command line can say, as that of `keep_outputs` takes positions.
        if declared.check is not None and not all(isinstance(item, str) for item in items):
            declared.check(key, items)
            return items
        value = [_typed(key, item, declared.type) for item in items]
    else:
        value = _typed(key, value, declared.type)
    if declared.parse is not None and _is_parsed_late(declared):
        return value
    if declared.parse is not None:
        value = declared.parse(value)
    if declared.check is not None and value is not None:
        declared.check(key, value)
    return value


def _typed(key: str, value: Any, kind: type) -> Any:
    if kind is float and type(value) is int:
        return float(value)
    if type(value) is not (str if kind is Path else kind):
        raise UsageError(f"`{key}` takes {_KINDS[kind]}, not {value!r}.")
    if isinstance(value, str) and (not value or "\0" in value):
        raise UsageError(f"`{key}` cannot be {value!r}.")
    if kind is Path:
        return Path(_expanded(str(value)))
    return value


def _expanded(path: str) -> str:
    """Expands `~`, and checks that the system can take the name."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        message = f"The locale's encoding, {sys.getfilesystemencoding()}, cannot spell the name '{path}'."
        raise UsageError(message, hint="Set PYTHONUTF8=1, or use a UTF-8 locale.") from None
    return os.path.expanduser(path)


def _flattened(table: Mapping[str, Any], keeps_axes: bool = False) -> Iterator[tuple[str, Any]]:
    """TOML reads the name `encode.x` as a table within a table. This joins such names again."""
    for name, value in table.items():
        if isinstance(value, dict) and not (keeps_axes and all(_is_axis(*item) for item in value.items())):
            yield from ((f"{name}.{inner}", item) for inner, item in _flattened(value, keeps_axes))
        else:
            yield name, value


def _is_axis(name: str, label: Any) -> bool:
    return bool(_AXIS.fullmatch(name)) and isinstance(label, str) and "," not in label


def _read_model(key: str, value: Any) -> str:
    return _expanded(_typed(key, value, str))


def _read_inputs(key: str, value: Any) -> list[str]:
    """Returns the texts of `--input`."""
    if not isinstance(value, dict):
        return [_read_spec(key, text) for text in as_list(value)]
    texts = []
    for name, spec in _flattened(value):
        if not isinstance(spec, str | int | float):
            hint = 'Write a shape as "1x3x224x224", and a tensor\'s values as "[0.5, 1]".'
            raise UsageError(f"The input '{name}' takes a SPEC, not {spec!r}.", hint=hint)
        texts.append(f"{name}={_read_spec(name, str(spec))}")
    return texts


def _read_spec(key: str, value: Any) -> str:
    """Any SPEC but a text may be a path."""
    spec = _typed(key, value, str)
    if "str:" in spec:
        return spec
    return _expanded(spec)


def _read_dynamic(key: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return _read_declared(key, value, OPTIONS["dynamic"])
    dynamic: dict[str, Any] = {}
    for name, axes in _flattened(value, keeps_axes=True):
        if isinstance(axes, str):
            dynamic |= parsers.dynamic([f"{name}={axes}"])
        elif isinstance(axes, dict):
            dynamic[name] = {int(axis): label for axis, label in axes.items()}
        elif isinstance(axes, list) and all(type(axis) is int for axis in axes):
            dynamic[name] = axes
        else:
            hint = 'Write "batch,_,height,width", or {0 = "batch"}.'
            raise UsageError(f"The dynamic axes of '{name}' cannot be {axes!r}.", hint=hint)
    return dynamic


def _read_ranges(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        texts = []
        for axis, bounds in _flattened(value):
            text = ":".join(map(str, bounds)) if isinstance(bounds, list) else bounds
            texts.append(f"{axis}={text}")
        value = texts
    return _read_declared(key, value, OPTIONS["ranges"])


def _read_args(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return value
    texts = _read_declared(key, value, OPTIONS["args"])
    parsers.assignments(texts.texts, key, "a table, or a list of KEY=VALUE and KEY:=EXPR")
    return texts


def _read_image(key: str, value: Any) -> dict[str, Any]:
    """`ImagePreprocessing` checks the settings."""
    if not isinstance(value, dict):
        raise UsageError(f"`{key}` takes a table, not {value!r}.", hint="Write image = {resize = [224, 224]}.")
    settings = dict(value)
    for name, declared in options_of(ImageOptions).items():
        if declared.parse is not None and isinstance(settings.get(name), str):
            settings[name] = declared.parse(settings[name])
    return settings


def _read_timeout(key: str, value: Any) -> float:
    seconds = _typed(key, value, float)
    above_zero(f"`{key}`", seconds)
    return seconds


def _read_paths(key: str, value: Any) -> list[Path]:
    return [_typed(key, item, Path) for item in as_list(value)]


#: For the keys that take a table or a MODEL, and those that no option declares.
_READERS: dict[str, Callable[[str, Any], Any]] = {
    "model": _read_model,
    "reference": _read_model,
    "pre": _read_model,
    "post": _read_model,
    "inputs": _read_inputs,
    "dynamic": _read_dynamic,
    "ranges": _read_ranges,
    "args": _read_args,
    "image": _read_image,
    "timeout": _read_timeout,
    "depends_on": _read_paths,
}
