"""Answers questions about an `import` statement by reading the source of the file that runs it."""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
from collections.abc import Sequence
from types import FrameType

#: The exception classes with which code catches a failed import.
_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def handles_import_error(frame: FrameType) -> bool:
    """Whether the frame's current line is in a `try`, or a `with suppress(...)`, that swallows an ImportError."""
    for node in ast.walk(_syntax_tree(frame)):
        if isinstance(node, ast.Try | ast.With) and _spans(node.body, frame.f_lineno) and _swallows_import_error(node):
            return True
    return False


def unbound_names(frame: FrameType) -> list[str]:
    """What a file may expect of its `import *`: the names that it reads, and that are neither globals nor builtins."""
    nodes = ast.walk(_syntax_tree(frame))
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return sorted(read - frame.f_globals.keys() - vars(builtins).keys())


def names_used_from(frame: FrameType, module: str) -> set[str]:
    """The dotted names that a file takes from `module`, which its current line is importing.

    For `import my_ext as ext`, in a file that later calls `ext.forward(x)`, they are `my_ext` and `my_ext.forward`.
    """
    imported = _imported_names(frame, module)
    used = set(imported.values())
    for node in ast.walk(_syntax_tree(frame)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in imported:
                used.add(f"{imported[owner]}.{node.attr}")
    return used


def _imported_names(frame: FrameType, module: str) -> dict[str, str]:
    """Maps each name that the current line binds to the dotted name that it stands for."""
    imported = {}
    for node in ast.walk(_syntax_tree(frame)):
        if not isinstance(node, ast.Import | ast.ImportFrom) or not _spans([node], frame.f_lineno):
            continue
        for alias in node.names:
            local_name = alias.asname or alias.name
            if isinstance(node, ast.Import) or module.rpartition(".")[2] == alias.name:
                imported[local_name] = module
            else:
                imported[local_name] = f"{module}.{alias.name}"
    return imported


def _swallows_import_error(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        return any(_mentions_import_error(item.context_expr) for item in node.items)
    for handler in node.handlers:
        if handler.type is None or _mentions_import_error(handler.type):
            return not isinstance(handler.body[-1], ast.Raise)
    return False


def _mentions_import_error(expression: ast.AST) -> bool:
    return any(isinstance(node, ast.Name) and node.id in _CATCH_IMPORT_ERRORS for node in ast.walk(expression))


def _spans(statements: Sequence[ast.stmt], line: int) -> bool:
    return any(statement.lineno <= line <= (statement.end_lineno or 0) for statement in statements)


def _syntax_tree(frame: FrameType) -> ast.Module:
    """The tree of the frame's whole file. It is empty if the source cannot be found or parsed."""
    return _parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(64)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])
