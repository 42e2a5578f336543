"""Finds the syntax that a frame is running, and the objects that its names stand for.

A symbolic number cannot see what surrounds its use, but the right guard depends on that:

    print(f"height {h}")            # if this is the real `print`, no guard is needed: see `value_flow`
    try: y = x.view(-1, 8)          # a failure is caught: the shape constraint is really a branch

Nothing here goes by how a name is spelt, and nothing here runs any of the model's code. A name is looked up in the
frame, and is `UNKNOWN` if it may stand for something else by the time that it is used.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import itertools
import linecache
import logging
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torchferry.core import origin

#: The value of an expression that cannot be told without running it.
UNKNOWN: Any = object()

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

#: The names of their code. The function around one makes it anew each time.
COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")

_CACHED_FILES = 64
#: Looking these up on an instance binds them, and runs no Python code.
_PLAIN_DESCRIPTORS = (
    types.FunctionType, types.MethodDescriptorType, types.MemberDescriptorType, staticmethod, classmethod,
    type(functools.cache(len)),
)  # fmt: skip


class SourceFile:
    """The syntax tree of one file, with the ways into it. It is empty if the source is missing or invalid."""

    def __init__(self, source: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                #: All who read the file share it, so none may change it.
                self.tree = ast.parse(source)
        except SyntaxError:
            self.tree = ast.Module([], [])

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def _expressions_by_end(self) -> dict[tuple[int | None, int | None], list[ast.expr]]:
        by_end: dict[tuple[int | None, int | None], list[ast.expr]] = {}
        for node in self.nodes:
            if isinstance(node, ast.expr):
                by_end.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return by_end

    @functools.cached_property
    def handlers_by_line(self) -> dict[int, list[ast.Try | ast.TryStar | ast.With]]:
        """For each line, the `try` and `with` statements that have it in their body."""
        handlers: dict[int, list[ast.Try | ast.TryStar | ast.With]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Try | ast.TryStar | ast.With):
                for line in range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1):
                    handlers.setdefault(line, []).append(node)
        return handlers

    def running_expressions(self, frame: FrameType) -> list[ast.expr]:
        """The expressions at the position of the frame's instruction. The parts of an f-string can share one."""
        positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
        line, end_line, column, end_column = next(positions)
        candidates = self._expressions_by_end.get((end_line, end_column), [])
        exact = [node for node in candidates if (node.lineno, node.col_offset) == (line, column)]
        # The call of a method is placed at the method's name, if that is on a later line than the object.
        return exact or [node for node in candidates if isinstance(node, ast.Call) and node.func.end_lineno == line]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes around this one, from the innermost."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_around(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, Function)), None)

    def definition_of(self, code: CodeType) -> ast.FunctionDef | None:
        for node in self.nodes:
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                if first_line == code.co_firstlineno:
                    return node
        return None


_parsed = functools.lru_cache(_CACHED_FILES)(SourceFile)


def source_of(code: CodeType) -> SourceFile:
    return source_in(code.co_filename)


def source_in(file: str) -> SourceFile:
    return _parsed("".join(linecache.getlines(file)))


@dataclass
class Scope:
    """One call of a function, running or yet to be made, with what is known of its variables."""

    code: CodeType
    source: SourceFile
    function: Function
    variables: Mapping[str, Any]
    global_variables: Mapping[str, Any]
    #: None for a call that has not begun.
    frame: FrameType | None = None

    @classmethod
    def of_frame(cls, frame: FrameType, node: ast.AST) -> Scope | None:
        """The scope of the function that holds the node. A comprehension counts as part of that function."""
        source = source_of(frame.f_code)
        function = source.function_around(node)
        while frame.f_code.co_name in COMPREHENSIONS:
            if frame.f_back is None or frame.f_code not in frame.f_back.f_code.co_consts:
                return None
            frame = frame.f_back
        if function is None or getattr(function, "name", "<lambda>") != frame.f_code.co_name:
            return None
        return cls(frame.f_code, source, function, dict(frame.f_locals), frame.f_globals, frame)

    def value_of(self, node: ast.expr) -> Any:
        """The object that a constant, a name or a chain of attributes stands for, or `UNKNOWN`."""
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._value_of_name(node.id)
            case ast.Attribute():
                return _attribute(self.value_of(node.value), node.attr)
            case ast.Call() if self.value_of(node.func) is logging.getLogger:
                return logging.root  # any logger has the same methods
        return UNKNOWN

    def _value_of_name(self, name: str) -> Any:
        bindings = [node for node in ast.walk(self.function) if _binds(node, name)]
        if not bindings:
            if name in self.code.co_freevars:
                return self.variables.get(name, UNKNOWN)
            return self.global_variables.get(name, vars(builtins).get(name, UNKNOWN))
        if len(bindings) > 1:
            return UNKNOWN
        [binding] = bindings
        if isinstance(binding, ast.alias) and isinstance(self.source.parents[binding], ast.Import):
            return sys.modules.get(binding.name if binding.asname else name, UNKNOWN)
        for outer in self.source.ancestors(binding):
            if outer is self.function:
                break
            if isinstance(outer, ast.For | ast.While | Comprehension | Function):
                return UNKNOWN
        return self.variables.get(name, UNKNOWN)


def _binds(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Name():
            return node.id == name and not isinstance(node.ctx, ast.Load)
        case ast.arg():
            return node.arg == name
        case ast.alias():
            return (node.asname or node.name.partition(".")[0]) == name
    return getattr(node, "name", None) == name  # a `def`, a `class`, an `except ... as`, or a pattern


def _attribute(owner: Any, name: str) -> Any:
    """Does what `getattr` does, unless that would run Python code."""
    if owner is UNKNOWN:
        return UNKNOWN
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if isinstance(found, _PLAIN_DESCRIPTORS):
        return getattr(owner, name, UNKNOWN)
    if hasattr(type(found), "__get__"):
        return UNKNOWN
    return found


def compares_addresses(frame: FrameType) -> bool:
    """Whether the frame is running one side of `a.data_ptr() == b.data_ptr()`, or of the same with `!=`."""
    source = source_of(frame.f_code)
    match [source.parents[node] for node in source.running_expressions(frame)]:
        case [
            ast.Compare(
                left=ast.Call(func=ast.Attribute(attr="data_ptr")),
                ops=[ast.Eq() | ast.NotEq()],
                comparators=[ast.Call(func=ast.Attribute(attr="data_ptr"))],
            )
        ]:
            return True
    return False


def catches_errors(frame: FrameType) -> bool:
    """Whether the frame is model code inside a `try` or a `with` that may go on after an error."""
    code = frame.f_code
    if not code.co_exceptiontable or not origin.is_user_code(code.co_filename):
        return False
    for statement in source_of(code).handlers_by_line.get(frame.f_lineno, []):
        if not isinstance(statement, ast.With):
            if _goes_on_after_errors(statement):
                return True
            continue
        scope = Scope.of_frame(frame, statement)
        if scope is not None and any(_suppresses_errors(scope, item.context_expr) for item in statement.items):
            return True
    return False


def _goes_on_after_errors(statement: ast.Try | ast.TryStar) -> bool:
    if any(not isinstance(handler.body[-1], ast.Raise) for handler in statement.handlers):
        return True
    parts = [part for clause in [*statement.handlers, *statement.finalbody] for part in ast.walk(clause)]
    return any(isinstance(part, ast.Return | ast.Break | ast.Continue) for part in parts)


def _suppresses_errors(scope: Scope, context: ast.expr) -> bool:
    """Whether a context manager is `contextlib.suppress`, or one of the model's own that can do the same."""
    manager = scope.value_of(context.func if isinstance(context, ast.Call) else context)
    manager_class = manager if isinstance(manager, type) else type(manager)
    if issubclass(manager_class, contextlib.suppress):
        return True
    if isinstance(manager, types.FunctionType | types.MethodType):  # made by `contextlib.contextmanager`
        tries = [node for node in _user_syntax(inspect.unwrap(manager)) if isinstance(node, ast.Try | ast.TryStar)]
        around_yield = [node for node in tries if any(isinstance(part, ast.Yield) for part in ast.walk(node))]
        return any(map(_goes_on_after_errors, around_yield))
    exit_nodes = _user_syntax(getattr(manager_class, "__exit__", None))
    results = [node.value for node in exit_nodes if isinstance(node, ast.Return) and node.value is not None]
    return any(not isinstance(result, ast.Constant) or result.value for result in results)


def _user_syntax(function: Any) -> list[ast.AST]:
    """All the nodes of a function of the model. Anything else has none."""
    code = getattr(function, "__code__", None)
    if code is None or not origin.is_user_code(code.co_filename):
        return []
    definition = source_of(code).definition_of(code)
    return [] if definition is None else list(ast.walk(definition))
