"""What the statement that a frame is running does, read from its source."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterable
from types import FrameType

from torchferry.core import origin

#: Starts the text of a size inside the key of a cache.
MARK = "\ue000"
_SPEAKS = re.compile(r"print|log|warn|assert|check|debug|info|error|write|message|msg", re.IGNORECASE)


@functools.lru_cache(64)
def _nodes(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []


def _source(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


def _lines(nodes: Iterable[ast.stmt | ast.expr]) -> set[int]:
    return {line for node in nodes for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}


def only_feeds_a_message(frames: list[FrameType], as_text: bool) -> bool:
    """Whether a number goes into a message, and so cannot change what the model computes."""
    if not frames or (as_text and not origin.is_user_code(frames[0].f_code.co_filename)):
        return as_text
    users = [frame for frame in frames if origin.is_user_code(frame.f_code.co_filename)]
    return any(frame.f_lineno in _message_lines(_source(frame), as_text) for frame in (users if as_text else users[:1]))


@functools.lru_cache(64)
def _message_lines(source: str, as_text: bool) -> set[int]:
    def speaks(node: ast.stmt) -> bool:
        match node:
            case ast.Expr(value=ast.Call(func=name)) | ast.Assign(targets=[ast.Name() as name]):
                return ast.unparse(name) == "print" or (as_text and bool(_SPEAKS.search(ast.unparse(name))))
        return isinstance(node, ast.Raise) or (as_text and isinstance(node, ast.Assert))

    return _lines(node for node in _nodes(source) if isinstance(node, ast.stmt) and speaks(node))


def catches(frame: FrameType) -> bool:
    """Whether the user's code is inside a `try` that goes on after an error."""
    code = frame.f_code
    return (
        bool(code.co_exceptiontable)
        and origin.is_user_code(code.co_filename)
        and frame.f_lineno in _tried_lines(_source(frame))
    )


@functools.lru_cache(64)
def _tried_lines(source: str) -> set[int]:
    tries = [node for node in _nodes(source) if isinstance(node, ast.Try)]
    return _lines(
        line
        for node in tries
        if any(not isinstance(each.body[-1], ast.Raise) for each in node.handlers)
        for line in node.body
    )


def makes_cache_key(frame: FrameType) -> bool:
    """Whether the text that it makes is only ever looked up, in a table that the same function fills.

    Only a rewritten function counts, as its hooks take the entry out of the table again.
    """
    is_rewritten = any(type(constant).__name__ == "Interceptors" for constant in frame.f_code.co_consts)
    return is_rewritten and frame.f_lineno in _key_lines(_source(frame))


@functools.lru_cache(64)
def _key_lines(source: str) -> set[int]:
    lines = set()
    for function in (node for node in _nodes(source) if isinstance(node, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        subscripts = [node for node in nodes if isinstance(node, ast.Subscript)]
        stored = {
            (ast.dump(node.slice), ast.unparse(node.value)) for node in subscripts if isinstance(node.ctx, ast.Store)
        }
        uses: list[tuple[ast.expr, ast.expr]] = [(node.slice, node.value) for node in subscripts]
        for node in nodes:
            match node:
                case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[table]):
                    uses.append((key, table))
                case ast.Call(func=ast.Attribute(value=table, attr="get"), args=[key, *_]):
                    uses.append((key, table))
        keys = [key for key, table in uses if (ast.dump(key), ast.unparse(table).removesuffix(".keys()")) in stored]
        lines |= _lines(key for key in keys if not isinstance(key, ast.Name | ast.Constant | ast.Slice | ast.Tuple))
        other_reads = {
            node.id
            for node in nodes
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in keys
        }
        names = {key.id for key in keys if isinstance(key, ast.Name)} - other_reads
        lines |= _lines(
            node for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names
        )
    return lines
