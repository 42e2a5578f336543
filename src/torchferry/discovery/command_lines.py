"""Reads a repo's argparse flags, and the commands in its READMEs and shell scripts that set them."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchferry.discovery import config_files
from torchferry.discovery.source_tree import MAX_FILE_BYTES, SourceFile, SourceTree, last_name

_TYPES = {"int": int, "float": float, "str": str}
_SWITCHES = {"store_true": True, "store_false": False}
#: The files that hold commands. A README or a Makefile may have no suffix.
_SUFFIXES = (".md", ".rst", ".sh", ".bash", ".bat", ".ps1", ".slurm", ".sbatch", ".pbs")
_NAMES = ("readme", "readme.txt", "makefile")
#: A command starts at Python or at a script, and goes on over the line ends that sh, cmd or PowerShell would join.
_COMMAND = re.compile(r"(?:\b(?:python|torchrun)|\.py\b)(?:.*(?:\\|\^| `)[ \t]*\n)*.*")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
#: How many commands one line in nested loops may stand for.
_MAX_EXPANSIONS = 16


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
    return [flag for file in tree.files.values() for flag in _flags_in(file)]


def _flags_in(file: SourceFile) -> Iterator[Flag]:
    calls = [(node, scope.where(node)) for node, scope in file.nodes if isinstance(node, ast.Call)]
    new_defaults = [(call, where) for call, where in calls if last_name(call.func) == "set_defaults"]
    for call, where in calls:
        spellings = [str(argument.value) for argument in call.args if isinstance(argument, ast.Constant)]
        if last_name(call.func) != "add_argument" or not spellings:
            continue
        flag = _read_flag(call, spellings, where)
        flags = list(_with_new_defaults(flag, new_defaults)) or [flag]
        if any(last_name(keyword.value) == "BooleanOptionalAction" for keyword in call.keywords):
            negations = [spelling.replace("--", "--no-", 1) for spelling in spellings]
            flags = [replace(each, switched=True) for each in flags]
            flags.append(replace(flags[0], spellings=negations, switched=False))
        yield from flags


def _with_new_defaults(flag: Flag, calls: Sequence[tuple[ast.Call, str]]) -> Iterator[Flag]:
    """The flag as each call of `set_defaults` that names it leaves it."""
    for call, where in calls:
        for keyword in call.keywords:
            if keyword.arg == flag.name:
                with contextlib.suppress(ValueError, TypeError):
                    yield replace(flag, has_default=True, default=ast.literal_eval(keyword.value), where=where)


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
    return config_files.as_literal(word)


def documented_commands(tree: SourceTree, flags: Sequence[Flag]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place of each command that runs Python, and the values that it gives to the flags."""
    by_spelling = {spelling: flag for flag in flags for spelling in flag.spellings}
    for path in tree.paths:
        if path.suffix.lower() not in _SUFFIXES and path.name.lower() not in _NAMES:
            continue
        with contextlib.suppress(OSError):
            if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
                continue
            text = config_files.read_text(path)
            for command in _COMMAND.finditer(text):
                line = text.count("\n", 0, command.start()) + 1
                for expanded in _expansions(command[0], text[: command.start()]):
                    yield f"{tree.label(path)}:{line}", _flag_values(expanded, by_spelling)


def _expansions(command: str, before: str) -> Iterator[str]:
    """The command with its shell variables filled in, from the last `NAME=value` or `for NAME in ...` before it."""
    known = {}
    for name in dict.fromkeys(_VARIABLE.findall(command)):
        assignment = rf"""(?<![\w-]){name}=(?:\"?\$\{{\w+:-)?("[^"\n]*"|'[^'\n]*'|[^\s;}}]*)"""
        for assigned, looped in re.findall(rf"{assignment}|\bfor {name} in ([^;\n]*)", before)[-1:]:
            known[name] = looped.split() or [assigned.strip("\"'")]
    for words in itertools.islice(itertools.product(*known.values()), _MAX_EXPANSIONS):
        yield _filled_in(command, dict(zip(known, words)))


def _filled_in(command: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda use: variables.get(use[1], use[0]), command)


def _flag_values(command: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for part in re.split(r"\s+(?=--?[A-Za-z])", command):
        spelling, *words = re.findall(r"[^\s=\\'\"`^;]+", part)
        flag = flags.get(spelling)
        if flag is None:
            continue
        if flag.switched is not None:
            values[flag.name] = flag.switched
        elif words and not re.search(r"[$%<{\[]", words[0]):  # a placeholder is no value
            with contextlib.suppress(ValueError):
                taken = [_converted(word, flag.type_name) for word in (words if flag.takes_list else words[:1])]
                values[flag.name] = taken if flag.takes_list else taken[0]
    return values
