"""Reads a repo's argparse flags, and the commands in its READMEs and shell scripts that set them."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchferry.discovery.source_tree import MAX_FILE_BYTES, SourceTree, last_name

_TYPES = {"int": int, "float": float, "str": str}
_SWITCHES = {"store_true": True, "store_false": False}


@dataclass
class Flag:
    """One call of `add_argument`."""

    spellings: list[str]
    #: The attribute that it sets.
    name: str
    where: str
    has_default: bool
    default: Any
    choices: list[Any]
    #: The name of its type, and what it is set to if it is a switch.
    type_name: str
    switched: bool | None
    takes_list: bool


def declared_flags(tree: SourceTree) -> list[Flag]:
    flags = []
    for file in tree.files.values():
        for node, scope in file.nodes:
            if isinstance(node, ast.Call) and last_name(node.func) == "add_argument":
                spellings = [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
                if spellings:
                    flags.append(_read_flag(node, spellings, scope.where(node)))
    return flags


def _read_flag(call: ast.Call, spellings: list[str], where: str) -> Flag:
    nodes = {keyword.arg: keyword.value for keyword in call.keywords}
    keywords = {}
    for name, node in nodes.items():
        with contextlib.suppress(ValueError, TypeError):
            keywords[name] = ast.literal_eval(node)
    switched = _SWITCHES.get(str(keywords.get("action")))
    if switched is not None:
        keywords.setdefault("default", not switched)
    type_name = last_name(nodes["type"]) if "type" in nodes else "str"
    default = keywords.get("default")
    if isinstance(default, str):  # argparse converts a default that is text
        with contextlib.suppress(ValueError):
            default = _converted(default, type_name)
    long_spellings = [spelling for spelling in spellings if spelling.startswith("--")]
    choices = keywords.get("choices")
    return Flag(
        spellings=spellings,
        name=str(keywords.get("dest") or (long_spellings or spellings)[0].lstrip("-").replace("-", "_")),
        where=where,
        has_default="default" in keywords,
        default=default,
        choices=list(choices) if isinstance(choices, list | tuple) else [],
        type_name=type_name,
        switched=switched,
        takes_list="nargs" in nodes and keywords.get("nargs") != "?",
    )


def _converted(word: str, type_name: str) -> Any:
    """Raises ValueError. A type of the repo's own, such as `str2bool`, is taken to read a literal."""
    if type_name in _TYPES:
        return _TYPES[type_name](word)
    try:
        return ast.literal_eval(word.capitalize())
    except (ValueError, SyntaxError):
        return word


def documented_commands(tree: SourceTree, flags: Sequence[Flag]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place of each command that runs Python, and the values that it gives to the flags."""
    by_spelling = {spelling: flag for flag in flags for spelling in flag.spellings}
    for path in tree.paths:
        if path.suffix not in (".md", ".sh"):
            continue
        with contextlib.suppress(OSError):
            if path.stat().st_size > MAX_FILE_BYTES:
                continue
            text = path.read_text(encoding="utf-8", errors="replace")
            for command in re.finditer(r"\b(?:python|torchrun)(?:.*\\\n)*.*", text):
                line = text.count("\n", 0, command.start()) + 1
                yield f"{tree.label(path)}:{line}", _flag_values(command[0], by_spelling)


def _flag_values(command: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for part in re.split(r"\s+(?=--?[A-Za-z])", command):
        spelling, *words = re.findall(r"[^\s=\\'\"`]+", part)
        flag = flags.get(spelling)
        if flag is None:
            continue
        if flag.switched is not None:
            values[flag.name] = flag.switched
        elif words and not re.search(r"[$<{\[]", words[0]):  # a placeholder is no value
            with contextlib.suppress(ValueError):
                taken = [_converted(word, flag.type_name) for word in (words if flag.takes_list else words[:1])]
                values[flag.name] = taken if flag.takes_list else taken[0]
    return values
