"""Sends a function's calls and subscripts through hooks, for as long as a recording lasts.

Rebinding `int` or `len` in the function's globals would break `dtype=int` and `type(k) == int`. So the function is
compiled again from its source, with `f(x)` as `hooks.call(f)(x)`. The hooks are a constant of the new code, and
nothing else about the function changes: not its globals, its closure or its line numbers.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import gc
import inspect
import linecache
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

from torchferry.capture.loops import syntax
from torchferry.capture.loops.plans import Site
from torchferry.capture.rewrite.interceptors import Interceptors

_PLACEHOLDER = "<torchferry's hooks>"
_FUTURES = __future__.annotations.compiler_flag

_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Constant, ast.Name, ast.Attribute, ast.operator, ast.USub, ast.Load)

Place = tuple[str, str, int]


class _Transformer(ast.NodeTransformer):
    def __init__(self, rolls: bool) -> None:
        self.rolls = rolls

    def _through(self, hook: str, value: ast.expr, *others: ast.expr) -> ast.expr:
        method = ast.Attribute(ast.Constant(_PLACEHOLDER), hook, ast.Load())
        for node in (method.value, method):
            ast.copy_location(node, value)
        return ast.copy_location(ast.Call(method, [value, *others], []), value)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Attribute) and getattr(node.func.value, "value", None) == _PLACEHOLDER):
            node.func = self._through("call_lazily" if self.rolls else "call", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.slice, ast.Constant):
            node.value = self._through("at", node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List):
            return self._through("times", node.left, node.right)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        loop, parts = node.generators[0], list(ast.walk(node.elt))
        uses_index = any(isinstance(part, ast.Name) and part.id == ast.unparse(loop.target) for part in parts)
        is_arithmetic = uses_index and all(isinstance(part, _ARITHMETIC) for part in parts)
        self.generic_visit(node)
        if self.rolls or len(node.generators) > 1 or loop.ifs or loop.is_async or not is_arithmetic:
            return node
        loop.iter = self._through("each", loop.iter)
        return self._through("collected", node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ops[-1], ast.In | ast.NotIn):
            node.comparators[-1] = self._through("at", node.comparators[-1])
        return node


class Rewriter:
    def __init__(self) -> None:
        self.interceptors = Interceptors()
        self._tried: set[Place] = set()
        self._trees: dict[str, ast.Module] = {}
        #: The lines in functions whose loops may be rolled.
        self._rolling: set[tuple[str, int]] = set()
        self._swaps: dict[types.FunctionType, tuple[CodeType, CodeType]] = {}

    def add(self, codes: Iterable[CodeType]) -> bool:
        """Whether any of these functions was not rewritten before, and is now."""
        found: dict[Place, tuple[CodeType, CodeType]] = {}
        for code in codes:
            if _place(code) not in self._tried:
                found |= {_place(plain): (plain, hooked) for plain, hooked in self._rewrite(code)}
                self._tried.update(found, [_place(code)])
        before = dict(self._swaps)
        for function in _functions({name for _, name, _ in found}) if found else ():
            pair = found.get(_place(function.__code__))
            if pair and _outline(pair[0]) == _outline(function.__code__):  # or the file has changed since its import
                self._swaps[function] = (function.__code__, pair[1])
        return self._swaps != before

    def roll(self, callers: Sequence[tuple[CodeType, int]], is_test: bool) -> bool:
        """Lets the next loop around a line become a Loop. False if none is left to try.

        A size that became a plain number needs only its function rewritten, as a loop over it then rolls by itself.
        """
        for code, line in callers:
            loops = [x for holder in self._holders(code) for x in ast.walk(holder) if isinstance(x, syntax.LOOPS)]
            around = [x for x in reversed(loops) if x.lineno <= line <= (x.end_lineno or 0)] if is_test else []
            sites = [
                Site(code.co_filename, x.lineno, x.col_offset) for x in sorted(around, key=syntax.exits, reverse=True)
            ]
            new = next((site for site in sites if site not in self.interceptors.plans.chosen), None)
            is_rewritten = all((code.co_filename, x.lineno) in self._rolling for x in loops)
            if new or not (is_rewritten or is_test):
                self.interceptors.plans.chosen.update([new] if new else [])
                if not is_rewritten:
                    self._rolling |= {(code.co_filename, x.lineno) for x in loops}
                    self._tried.discard(_place(code))
                    self.add([code])
                return True
        return False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            for function, (_, hooked) in self._swaps.items():
                function.__code__ = hooked
            yield
        finally:
            for function, (original, _) in self._swaps.items():
                function.__code__ = original
            self.interceptors.forget()

    def _holders(self, code: CodeType) -> list[ast.stmt]:
        """The whole function or method around the code, as a comprehension is made anew at each call of that."""

        def around(statements: list[ast.stmt]) -> list[ast.stmt]:
            return [each for each in statements if _first_line(each) <= code.co_firstlineno <= (each.end_lineno or 0)]

        tree = self._tree(code.co_filename)
        holders = [copy.copy(each) for each in around(tree.body)]
        for holder in holders:
            if isinstance(holder, ast.ClassDef):
                holder.body = around(holder.body) or holder.body
        return holders

    def _rewrite(self, code: CodeType) -> list[tuple[CodeType, CodeType]]:
        holders, file = self._holders(code), code.co_filename

        def hooked(holder: ast.stmt) -> ast.stmt:
            rolls = any((file, x.lineno) in self._rolling for x in ast.walk(holder) if isinstance(x, syntax.LOOPS))
            holder = copy.deepcopy(holder)
            holder = syntax.Roller(file, _PLACEHOLDER, self.interceptors.sites).visit(holder) if rolls else holder
            return _Transformer(rolls).visit(holder)

        def compiled(statements: list[ast.stmt]) -> CodeType:
            with warnings.catch_warnings(action="ignore"):
                return compile(ast.Module(statements, []), code.co_filename, "exec", code.co_flags & _FUTURES, True)

        versions = compiled(holders), self._with_hooks(compiled(list(map(hooked, holders))))
        pairs = zip(*(sorted(_nested(version), key=_place) for version in versions))
        return [pair for pair in pairs if pair[0].co_flags & inspect.CO_OPTIMIZED]

    def _tree(self, file: str) -> ast.Module:
        if file not in self._trees:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._trees[file] = ast.parse("".join(linecache.getlines(file)))
            except SyntaxError:
                self._trees[file] = ast.Module([], [])
        return self._trees[file]

    def _with_hooks(self, code: CodeType) -> CodeType:
        def constant(value: object) -> object:
            if isinstance(value, CodeType):
                return self._with_hooks(value)
            return self.interceptors if isinstance(value, str) and value == _PLACEHOLDER else value

        return code.replace(co_consts=tuple(map(constant, code.co_consts)))


def _functions(names: set[str]) -> list[types.FunctionType]:
    kind = types.FunctionType
    return [each for each in gc.get_objects() if type(each) is kind and each.__code__.co_name in names]


def _place(code: CodeType) -> Place:
    return code.co_filename, code.co_name, code.co_firstlineno


def _first_line(statement: ast.stmt) -> int:
    return min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _outline(code: CodeType) -> tuple[object, ...]:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    return code.co_names, code.co_varnames, code.co_freevars, constants
