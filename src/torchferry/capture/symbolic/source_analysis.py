"""Tells from the model's source what the statement that a frame is running is for.

A symbolic number cannot see where its plain value will go, but the right guard depends on that:

    print(f"height {h}")            # a message: no guard is needed
    key = f"{h}x{w}"                # a cache key, if `key` is only looked up: no guard is needed
    try: y = x.view(-1, 8)          # a failure is caught: the shape constraint is really a branch

Each answer is worked out by line, once for a whole file. Where there is no source, no line is of any of these kinds.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from torchferry.core import origin

#: Starts the text of a symbolic size inside a cache key. It is a private-use character, which no ordinary key has.
CACHE_KEY_MARK = "\ue000"

#: Text is taken to be a message if it is passed to a function, or assigned to a variable, with such a name.
_MESSAGE_NAME = re.compile(r"print|log|warn|assert|check|debug|info|error|write|message|msg", re.IGNORECASE)

_CACHED_FILES = 64


class RewriteMarker:
    """The base class of the interceptors. A function has been rewritten if one of these is among its constants."""


def only_feeds_a_message(frames: list[FrameType], as_text: bool) -> bool:
    """Whether a number goes into a message, and so cannot change what the model computes.

    `frames` are the callers, innermost first. `as_text` says that the number is being formatted.
    """
    if not frames:
        return as_text
    if as_text and not origin.is_user_code(frames[0].f_code.co_filename):
        return True  # Python, torch or NumPy is formatting it, as `logging` does.

    user_frames = [frame for frame in frames if origin.is_user_code(frame.f_code.co_filename)]
    if not as_text:
        user_frames = user_frames[:1]
    return any(frame.f_lineno in _message_lines(_source_of(frame), as_text) for frame in user_frames)


def catches_errors(frame: FrameType) -> bool:
    """Whether the frame is model code inside a `try` that goes on after an error."""
    code = frame.f_code
    if not code.co_exceptiontable or not origin.is_user_code(code.co_filename):
        return False
    return frame.f_lineno in _lines_that_catch_errors(_source_of(frame))


def makes_cache_key(frame: FrameType) -> bool:
    """Whether the text that the frame is making is only ever looked up, in a table that the same function fills.

    Only a rewritten function counts, because its interceptors remove the entry from the table again after the trace.
    """
    is_rewritten = any(isinstance(constant, RewriteMarker) for constant in frame.f_code.co_consts)
    return is_rewritten and frame.f_lineno in _cache_key_lines(_source_of(frame))


def _source_of(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


@functools.lru_cache(_CACHED_FILES)
def _syntax_nodes(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []


def _lines_of(nodes: Iterable[ast.stmt | ast.expr]) -> set[int]:
    lines: set[int] = set()
    for node in nodes:
        last_line = node.end_lineno or node.lineno
        lines.update(range(node.lineno, last_line + 1))
    return lines


@functools.lru_cache(_CACHED_FILES)
def _message_lines(source: str, as_text: bool) -> set[int]:
    statements = [node for node in _syntax_nodes(source) if isinstance(node, ast.stmt)]
    return _lines_of(statement for statement in statements if _is_message(statement, as_text))


def _is_message(statement: ast.stmt, as_text: bool) -> bool:
    """For a plain number, only `print` and `raise` count. For text, so do `assert` and names like `logger.info`."""
    match statement:
        case ast.Expr(value=ast.Call(func=named)) | ast.Assign(targets=[ast.Name() as named]):
            name = ast.unparse(named)
            return name == "print" or (as_text and _MESSAGE_NAME.search(name) is not None)
        case ast.Raise():
            return True
        case ast.Assert():
            return as_text
    return False


@functools.lru_cache(_CACHED_FILES)
def _lines_that_catch_errors(source: str) -> set[int]:
    """Returns the lines in the body of each `try` that has a handler which does not end with `raise`."""
    lines: set[int] = set()
    for node in _syntax_nodes(source):
        if isinstance(node, ast.Try) and any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
            lines |= _lines_of(node.body)
    return lines


class _Lookup(NamedTuple):
    """One use of a key in a table: `table[key]`, `key in table` or `table.get(key)`."""

    table: ast.expr
    key: ast.expr


@functools.lru_cache(_CACHED_FILES)
def _cache_key_lines(source: str) -> set[int]:
    """Returns the lines that compute a cache key, either where it is used or in an assignment to a variable."""
    lines: set[int] = set()
    for function in _syntax_nodes(source):
        if not isinstance(function, ast.FunctionDef):
            continue
        nodes = list(ast.walk(function))
        keys = _cache_keys(nodes)
        lines |= _lines_of(key for key in keys if not isinstance(key, ast.Name | ast.Constant | ast.Slice | ast.Tuple))
        lines |= _lines_of(_assignments_to_keys(nodes, keys))
    return lines


def _cache_keys(nodes: list[ast.AST]) -> list[ast.expr]:
    """Returns the keys of those lookups in a function for which it also has the assignment `table[key] = ...`."""
    stored = {
        (ast.unparse(node.value), ast.dump(node.slice))
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    }
    keys = []
    for lookup in _lookups(nodes):
        table = ast.unparse(lookup.table).removesuffix(".keys()")
        if (table, ast.dump(lookup.key)) in stored:
            keys.append(lookup.key)
    return keys


def _lookups(nodes: list[ast.AST]) -> list[_Lookup]:
    lookups = []
    for node in nodes:
        match node:
            case (
                ast.Subscript(value=table, slice=key)
                | ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[table])
                | ast.Call(func=ast.Attribute(value=table, attr="get"), args=[key, *_])
            ):
                lookups.append(_Lookup(table, key))
    return lookups


def _assignments_to_keys(nodes: list[ast.AST], keys: list[ast.expr]) -> list[ast.Assign]:
    """Returns a function's assignments to the variables that it reads only as cache keys."""
    key_variables = {key.id for key in keys if isinstance(key, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in keys:
            key_variables.discard(node.id)
    return [node for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in key_variables]
