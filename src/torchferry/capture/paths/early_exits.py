"""Recognizes a test that leaves a stack of layers early. However often it is made, its loop is best left unrolled.

    for i in range(12):
        x = self.layers[i](x)
        if self.is_confident(x):
            break

Unrolled, each test adds one path, since its other side leaves the loop. As a Loop, the body would have to choose its
layer by a chain of tests on `i`, and those multiply with each other and with the model's own.

This reads only the source. A wrong answer costs traces or causes a refusal, and cannot make a file wrong.
"""

from __future__ import annotations

import ast
import functools
import linecache

from torchferry.core.origin import Origin


def leaves_stack_of_layers(where: Origin | None) -> bool:
    """Whether the line tests for a `break` or `return`, in a `for` that calls something else in each iteration."""
    if where is None:
        return False
    return where.line in _lines_of_exit_tests("".join(linecache.getlines(where.file)))


@functools.lru_cache(16)
def _lines_of_exit_tests(source: str) -> set[int]:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return set()
    lines: set[int] = set()
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For) and _calls_its_item(loop):
            for test in _exit_tests(loop.body):
                lines.update(range(test.lineno, (test.end_lineno or test.lineno) + 1))
    return lines


def _exit_tests(statements: list[ast.stmt]) -> list[ast.expr]:
    """The tests of the `if` statements that end by leaving the loop. Those of inner loops do not count."""
    tests = []
    for statement in statements:
        if isinstance(statement, ast.If):
            if isinstance(statement.body[-1], ast.Break | ast.Return):
                tests.append(statement.test)
            tests += _exit_tests(statement.body + statement.orelse)
    return tests


def _calls_its_item(loop: ast.For) -> bool:
    """As `layer(x)` does, where `layer` is a variable of the loop, or `self.layers[i](x)` where `i` is."""
    variables = _names_in(loop.target)
    for node in ast.walk(loop):
        match node:
            case ast.Call(func=(ast.Name() as chosen) | ast.Subscript(slice=chosen)) if variables & _names_in(chosen):
                return True
    return False


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
