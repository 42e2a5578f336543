"""Recompiles a function so that its calls and subscripts go through the `Interceptors`, while a trace runs.

Rebinding `int` or `len` in the function's globals would break `dtype=int` and `type(k) == int`. So only the places
where something is called or subscripted are changed:

    int(h * scale)           interceptors.callee(int)(h * scale)
    cache[h]                 interceptors.container(cache)[h]
    h in cache               h in interceptors.container(cache)
    cache.get(h)             interceptors.lookup_method(cache.get)(h)
    key == "32"              interceptors.comparand(key) == "32"
    "%d" % h                 interceptors.percent_format("%d", h)
    [0] * h                  interceptors.repeat_list([0], h)
    [i / 2 for i in items]   interceptors.arithmetic_result([i / 2 for i in interceptors.arithmetic_items(items)])

The interceptors are a constant of the new code object, and nothing else about the function changes: not its identity,
its globals, its closure or its line numbers. Its `__code__` is swapped for the length of a trace, and then restored.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import gc
import inspect
import types
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torchferry.capture.loops import syntax
from torchferry.capture.loops.join_plans import JoinPlan
from torchferry.capture.loops.plans import LoopSite
from torchferry.capture.rewrite.interceptors import Interceptors
from torchferry.capture.symbolic.guards import Guard
from torchferry.capture.symbolic.source_analysis import COMPREHENSIONS, source_of
from torchferry.capture.symbolic.value_flow import LOOKUP_METHODS

#: A syntax tree can only hold literals, so this string stands for the interceptors until the code is compiled.
_PLACEHOLDER = "<torchferry's interceptors>"
#: The `from __future__` import that new code takes over from the original.
_FUTURE_FLAGS = __future__.annotations.compiler_flag
#: An expression of only these nodes makes no call, and works on a tensor as it does on a number.
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Constant, ast.Name, ast.Attribute, ast.operator, ast.USub, ast.Load)


class _CodeLocation(NamedTuple):
    """Identifies a function across compilations of its source."""

    file: str
    name: str
    first_line: int
    #: The line and column at which a lambda ends, since several may start on one line.
    end: tuple[int, int]

    @classmethod
    def of(cls, code: CodeType) -> _CodeLocation:
        end = (0, 0)
        if code.co_name == "<lambda>":
            end = max((line or 0, column or 0) for _, line, _, column in code.co_positions())
        return cls(code.co_filename, code.co_name, code.co_firstlineno, end)


class _CodeVersions(NamedTuple):
    """A function's own code, and the code that takes its place while a trace runs."""

    original: CodeType
    rewritten: CodeType


class Rewriter:
    """Keeps the rewritten code of a model's functions. The `TraceSession` owns it, and applies it to each trace."""

    def __init__(self) -> None:
        self.interceptors = Interceptors()
        self._attempted: set[_CodeLocation] = set()
        #: The file and line of each loop that is to be run by a `LoopDriver`.
        self._driven_loops: set[tuple[str, int]] = set()
        self._versions: dict[types.FunctionType, _CodeVersions] = {}
        #: The rewritten code whose functions have not been looked for in the whole heap yet.
        self._unsearched: dict[_CodeLocation, _CodeVersions] = {}

    def add(self, codes: Iterable[CodeType]) -> bool:
        """Rewrites the functions that have these code objects. Returns whether that changed any function."""
        codes = list(codes)
        if not self._compile_new(codes) and not any(_CodeLocation.of(code) in self._unsearched for code in codes):
            return False
        return self._search_heap()

    def add_called(
        self, codes: Collection[CodeType], called: Sequence[CodeType], reachable: Sequence[types.FunctionType]
    ) -> None:
        """Does what `add` does, for some of the code that a plain run has `called`.

        Searching the heap can take longer than a trace. If the functions that ran this code are among the `reachable`
        ones, it is put off until a trace asks for the code again.
        """
        self._compile_new(codes)
        found = {id(function.__code__) for function in reachable}
        missing = [code for code in called if id(code) not in found and code.co_name not in COMPREHENSIONS]
        needed = [code for code in missing if any(nested in codes for nested in _nested_code(code))]
        if any(_CodeLocation.of(code) in self._unsearched for code in needed):
            self._search_heap()
        else:
            self._assign_versions(reachable)

    def _compile_new(self, codes: Iterable[CodeType]) -> bool:
        """Returns whether any code is new."""
        is_new = False
        for code in codes:
            location = _CodeLocation.of(code)
            if location in self._attempted:
                continue
            for versions in self._compile_versions(code):
                self._unsearched[_CodeLocation.of(versions.original)] = versions
                is_new = True
            self._attempted.update(self._unsearched, [location])
        return is_new

    def _search_heap(self) -> bool:
        has_changed = self._assign_versions(_functions_named({location.name for location in self._unsearched}))
        self._unsearched.clear()
        return has_changed

    def _assign_versions(self, functions: Iterable[types.FunctionType]) -> bool:
        before = dict(self._versions)
        for function in functions:
            match = self._unsearched.get(_CodeLocation.of(function.__code__))
            # The outlines differ if the file has changed since it was imported.
            if match is not None and _outline(match.original) == _outline(function.__code__):
                self._versions[function] = _CodeVersions(function.__code__, match.rewritten)
        return self._versions != before

    def capture_enclosing_loop(self, callers: Sequence[tuple[CodeType, int]], is_test: bool) -> bool:
        """Lets one more loop be captured, in order to get rid of a guard. Returns False if none is left to try.

        `callers` are the functions that were running at the guard, from the innermost, each with its line.
        If the guard is a branch (`is_test`), the next loop around it is requested. If it specialized a size, it is
        enough to give the function's loops a driver, since a driver captures a loop of dynamic length unasked.
        """
        requested = self.interceptors.plans.requested
        for code, line in callers:
            loops = [loop for definition in self._definitions_around(code) for loop in _loops_in(definition)]
            if is_test:
                untried = [site for site in _sites_around(loops, code.co_filename, line) if site not in requested]
                if untried:
                    requested.add(untried[0])
                    self._drive_loops(code, loops)
                    return True
            elif self._drive_loops(code, loops):
                return True
        return False

    def join_functions(self, guards: Iterable[Guard]) -> bool:
        """Lets the paths join at the return of each function that has a guard on data. Returns whether any is new."""
        is_new = False
        for guard in guards:
            if guard.expression.data_dependent and len(guard.callers) > 1:
                (function, _), (caller, _), *_ = guard.callers
                is_new |= self.interceptors.joined_calls.add(function)
                self.add([caller])
        return is_new

    def join_enclosing_loop(self, callers: Sequence[tuple[CodeType, int]], prefers_loop: bool) -> bool:
        """Lets the paths join after each iteration of the innermost loop around a guard. Returns whether that is new.

        With `prefers_loop`, it waits until that loop has had its chance to become a Loop.
        """
        plans = self.interceptors.plans
        for code, line in callers:
            loops = [loop for definition in self._definitions_around(code) for loop in _loops_in(definition)]
            around = [loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)]
            if not around:
                continue
            site = LoopSite(code.co_filename, around[-1].lineno, around[-1].col_offset)
            if not plans.may_join or site in plans.joined or syntax.can_exit_early(around[-1]):
                return False
            if prefers_loop and site not in plans.requested:
                return False
            plans.joined[site] = JoinPlan(plans)
            self._drive_loops(code, loops)
            return True
        return False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the functions run their rewritten code."""
        try:
            for function, versions in self._versions.items():
                function.__code__ = versions.rewritten
            yield
        finally:
            for function, versions in self._versions.items():
                function.__code__ = versions.original
            self.interceptors.clean_up()

    def _drive_loops(self, code: CodeType, loops: Sequence[Any]) -> bool:
        """Rewrites the function again, with a driver for its loops. Returns False if they all had one already."""
        lines = {(code.co_filename, loop.lineno) for loop in loops}
        if not lines and "tolist" in code.co_names:  # such a function has no loop, but needs a lazy list all the same
            lines = {(code.co_filename, code.co_firstlineno)}
        if lines <= self._driven_loops:
            return False
        self._driven_loops |= lines
        self._attempted.discard(_CodeLocation.of(code))
        self.add([code])
        return True

    def _definitions_around(self, code: CodeType) -> list[ast.stmt]:
        """The top-level statement that holds the code. Of a class, only the method that holds it is kept.

        A comprehension or a nested function cannot be rewritten alone, as each call of its parent makes it anew.
        """
        tree = source_of(code).tree
        definitions = [copy.copy(statement) for statement in _statements_around(tree.body, code.co_firstlineno)]
        for definition in definitions:
            if isinstance(definition, ast.ClassDef):
                definition.body = _statements_around(definition.body, code.co_firstlineno) or definition.body
        return definitions

    def _compile_versions(self, code: CodeType) -> list[_CodeVersions]:
        """Compiles the definitions around the code, as they are and rewritten, and pairs up the functions in them."""
        definitions = self._definitions_around(code)
        original = _compile(definitions, like=code)
        rewritten_definitions = [self._rewritten(definition, code.co_filename) for definition in definitions]
        rewritten = self._insert_interceptors(_compile(rewritten_definitions, like=code))
        pairs = zip(sorted(_nested_code(original), key=_start), sorted(_nested_code(rewritten), key=_start))
        versions = [_CodeVersions(*pair) for pair in pairs]
        # The flag tells a function from the body of a module or a class.
        return [version for version in versions if version.original.co_flags & inspect.CO_OPTIMIZED]

    def _rewritten(self, definition: ast.stmt, file: str) -> ast.stmt:
        lines = [loop.lineno for loop in _loops_in(definition)]
        lines += [_first_line(node) for node in ast.walk(definition) if isinstance(node, ast.FunctionDef)]
        lines += [node.lineno for node in ast.walk(definition) if isinstance(node, ast.Lambda)]
        drives_loops = any((file, line) in self._driven_loops for line in lines)
        definition = copy.deepcopy(definition)
        if drives_loops:
            definition = syntax.LoopTransformer(file, _PLACEHOLDER, self.interceptors.sites).visit(definition)
        return _InterceptorTransformer(drives_loops).visit(definition)

    def _insert_interceptors(self, code: CodeType) -> CodeType:
        """Replaces the placeholder among the constants of the code, and of all the code nested in it."""
        constants = []
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                constant = self._insert_interceptors(constant)
            elif isinstance(constant, str) and constant == _PLACEHOLDER:
                constant = self.interceptors
            constants.append(constant)
        return code.replace(co_consts=tuple(constants))


class _InterceptorTransformer(ast.NodeTransformer):
    """Makes the changes that the module's docstring lists. `drives_loops` says that the loops have drivers."""

    def __init__(self, drives_loops: bool) -> None:
        self.drives_loops = drives_loops

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _is_interceptor(node.func):
            return node
        if isinstance(node.func, ast.Attribute) and node.func.attr in LOOKUP_METHODS:
            node.func = _intercepted("lookup_method", node.func)
        else:
            node.func = _intercepted("lazy_callee" if self.drives_loops else "callee", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.slice, ast.Constant):
            node.value = _intercepted("container", node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ops[-1], ast.In | ast.NotIn):
            node.comparators[-1] = _intercepted("container", node.comparators[-1])
        elif len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            node.left = _comparand(node.left)
            node.comparators = [_comparand(node.comparators[0])]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List):
            return _intercepted("repeat_list", node.left, node.right)
        if isinstance(node.op, ast.Mod) and isinstance(node.left, ast.Constant) and isinstance(node.left.value, str):
            return ast.copy_location(_intercepted("percent_format", node.left, node.right), node)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        is_arithmetic = _is_arithmetic_comprehension(node)
        self.generic_visit(node)
        if self.drives_loops or not is_arithmetic:
            return node
        clause = node.generators[0]
        clause.iter = _intercepted("arithmetic_items", clause.iter)
        return _intercepted("arithmetic_result", node)


def _intercepted(method_name: str, first: ast.expr, *others: ast.expr) -> ast.expr:
    """A call of a method of the interceptors, at the source position of its first argument."""
    interceptors = ast.copy_location(ast.Constant(_PLACEHOLDER), first)
    method = ast.copy_location(ast.Attribute(interceptors, method_name, ast.Load()), first)
    return ast.copy_location(ast.Call(method, [first, *others], []), first)


def _comparand(operand: ast.expr) -> ast.expr:
    return operand if isinstance(operand, ast.Constant) else _intercepted("comparand", operand)


def _is_interceptor(callee: ast.expr) -> bool:
    if not isinstance(callee, ast.Attribute):
        return False
    return isinstance(callee.value, ast.Constant) and callee.value.value == _PLACEHOLDER


def _is_arithmetic_comprehension(node: ast.ListComp) -> bool:
    """Whether it has one plain `for`, and its element is arithmetic on the variable of that."""
    clause = node.generators[0]
    if len(node.generators) > 1 or clause.ifs or clause.is_async:
        return False
    parts = list(ast.walk(node.elt))
    uses_variable = any(isinstance(part, ast.Name) and part.id == ast.unparse(clause.target) for part in parts)
    return uses_variable and all(isinstance(part, _ARITHMETIC) for part in parts)


def _loops_in(definition: ast.stmt) -> list[Any]:
    """The loops and comprehensions under a node, with the outer ones first."""
    return [node for node in ast.walk(definition) if isinstance(node, syntax.LOOPS)]


def _sites_around(loops: Sequence[Any], file: str, line: int) -> list[LoopSite]:
    """The loops that hold the line, in the order to try them: those that can exit early first, and inner ones first."""
    around = [loop for loop in reversed(loops) if loop.lineno <= line <= (loop.end_lineno or 0)]
    around.sort(key=syntax.can_exit_early, reverse=True)
    return [LoopSite(file, loop.lineno, loop.col_offset) for loop in around]


def _statements_around(statements: Sequence[ast.stmt], line: int) -> list[ast.stmt]:
    return [statement for statement in statements if _first_line(statement) <= line <= (statement.end_lineno or 0)]


def _first_line(statement: ast.stmt) -> int:
    """The line on which a statement begins, counting its decorators, as `co_firstlineno` does."""
    decorators = getattr(statement, "decorator_list", [])
    return min(node.lineno for node in [statement, *decorators])


def _compile(statements: list[ast.stmt], like: CodeType) -> CodeType:
    """Compiles the statements as a module, with the file name and the `__future__` flags of the code `like`."""
    module = ast.Module(statements, [])
    with warnings.catch_warnings(action="ignore"):
        return compile(module, like.co_filename, "exec", like.co_flags & _FUTURE_FLAGS, dont_inherit=True)


def _functions_named(names: set[str]) -> list[types.FunctionType]:
    """All the functions whose code has one of these names. A code object does not know its functions."""
    function_type = types.FunctionType  # looked up once, as the heap may have millions of objects
    return [item for item in gc.get_objects() if type(item) is function_type and item.__code__.co_name in names]


def _start(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _outline(code: CodeType) -> tuple[object, ...]:
    """The names and constants of the code, by which two compilations are taken to be of the same source."""
    constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    return code.co_names, code.co_varnames, code.co_freevars, constants
