"""Rewrites a function's loops, in place, so that `Turns` can drive them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from torchferry.capture.loops.loop_driver import PREFIX
from torchferry.capture.loops.plans import Site

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)

# The inner `for` takes one item, so the body's own `break` and `continue` mean what they did.
_LOOP = """
{way} = 0
with {interceptors!r}.loop({site}, ITEMS) as {turns}:
    for {turns}_items in {turns}:
{inner}
        for TARGET in {turns}_items:
            BODY
        else:
            {turns}.go_on(TEST)
{outer}
"""
_ASSIGNMENT = """
if {name!r} in {turns}.given: {name} = {turns}.given[{name!r}]
elif {name!r} in {turns}.gone: del {name}"""


def _own(node: ast.AST, stops: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """What lies inside, in the order in which it runs, without going into `stops`."""
    children = list(ast.iter_child_nodes(node))
    is_assignment = isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.comprehension)
    if isinstance(node, ast.For):
        children[:2] = children[1::-1]
    for child in reversed(children) if is_assignment or isinstance(node, _COMPREHENSIONS) else children:
        if isinstance(child, ast.AugAssign) and isinstance(child.target, ast.Name):
            yield ast.copy_location(ast.Name(child.target.id, ast.Load()), child)
        yield child
        if not isinstance(child, stops):
            yield from _own(child, stops)


def _read_first(nodes: Sequence[ast.AST]) -> set[str]:
    first = {node.id: node.ctx for node in reversed(nodes) if isinstance(node, ast.Name)}
    return {name for name, context in first.items() if isinstance(context, ast.Load)}


def exits(loop: ast.AST) -> bool:
    leaves = any(isinstance(node, ast.Break) for node in _own(loop, _SCOPES + LOOPS))
    return leaves or isinstance(loop, ast.While) or any(isinstance(node, ast.Return) for node in _own(loop))


class _Exits(ast.NodeTransformer):
    """`break` and `return` say in a variable which they were, and a `return` is carried out after the loop."""

    def __init__(self, way: str, has_else: bool) -> None:
        self.way, self.has_else = way, has_else
        self.returns: list[ast.Return] = []

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, ast.Return):
            self.returns.append(node)
            return _parsed(f"{self.way} = {len(self.returns)}; break", node)
        if isinstance(node, ast.Break) and self.has_else:
            return _parsed(f"{self.way} = -1; break", node)
        return node if isinstance(node, (*_SCOPES, *LOOPS)) else self.generic_visit(node)


def _parsed(source: str, place: ast.AST) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
        if isinstance(node, ast.stmt | ast.expr):
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return tree.body


class _Filler(ast.NodeTransformer):
    def __init__(self, **parts: object) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> object:
        return self.parts.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> object:
        return self.parts["BODY"] if ast.unparse(node) == "BODY" else self.generic_visit(node)


class Roller(ast.NodeTransformer):
    """`interceptors` is the constant that stands for the hooks. Each loop is added to `sites`, and passes
    its index there."""

    def __init__(self, file: str, interceptors: str, sites: list[Site]) -> None:
        self.file, self.interceptors, self.sites = file, interceptors, sites
        self._function: list[ast.AST] = []

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._function = self._function, [node.args, *_own(node)]
        if not any(isinstance(each, ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal) for each in self._function):
            self.generic_visit(node)
        self._function = outer
        return node

    def visit_For(self, node: ast.For | ast.While) -> ast.AST | list[ast.stmt]:
        if not self._function:
            return node
        inside = [part for statement in node.body for part in _own(ast.Module([statement], []))]
        head = [node.target, *_own(node.target)] if isinstance(node, ast.For) else []
        tail = [node.test, *_own(node.test)] if isinstance(node, ast.While) else []
        later = [x for x in self._function if isinstance(x, ast.Name) and x.lineno > (node.body[-1].end_lineno or 0)]
        lasting, can_exit = _read_first([*head, *inside, *tail]) | _read_first(later), exits(node)
        parts = [*head, *tail, *_own(ast.Module(node.body, []), _SCOPES + _COMPREHENSIONS)]
        assigned = {x.id for x in parts if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        self.generic_visit(node)
        turns = f"{PREFIX}{node.lineno}_{node.col_offset}"
        leaving = _Exits(way := f"{turns}_way", bool(node.orelse))
        body = leaving.generic_visit(ast.Module(node.body, [])).body  # type: ignore[attr-defined]
        ways = [x for x in _own(ast.Module(body, [])) if isinstance(x, ast.Name) and x.id.startswith(PREFIX)]
        assigned |= {x.id for x in ways if x.id.endswith("_way")}
        lasting |= {way} | {x.id for each in leaving.returns for x in _own(each) if isinstance(x, ast.Name)}
        # A list or a tuple that the loop changes gets a stand-in too.
        own = {x.id for x in self._function if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        own |= {x.arg for x in self._function if isinstance(x, ast.arg)}
        own &= {x.id for x in [*inside, *tail] if isinstance(x, ast.Name)}
        lines = "".join(_ASSIGNMENT.format(name=name, turns=turns) for name in sorted(assigned | own))
        self.sites.append(
            Site(self.file, node.lineno, node.col_offset, frozenset(assigned), frozenset(lasting & assigned), can_exit)
        )
        source = _LOOP.format(
            interceptors=self.interceptors, site=len(self.sites) - 1, turns=turns, way=way, outer=lines,
            inner=lines.replace("\n", "\n" + " " * 8),
        )  # fmt: skip
        nothing = _parsed(f"{turns}_item = None, True", node)[0]
        target, (none, true) = nothing.targets[0], nothing.value.elts  # type: ignore[attr-defined]
        filler = (
            _Filler(ITEMS=node.iter, TARGET=node.target, BODY=body, TEST=true)
            if isinstance(node, ast.For)
            else _Filler(ITEMS=none, TARGET=target, BODY=body, TEST=node.test)
        )
        statements = [filler.visit(each) for each in _parsed(source, node)]
        for number, then in enumerate([node.orelse, *([each] for each in leaving.returns)]):
            [test] = _parsed(f"if {way} == {number}: pass", node)
            test.body = then  # type: ignore[attr-defined]
            statements += [test] if then else []
        return statements

    visit_While = visit_For

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A generator is rolled only where it is gone through at once."""
        self.generic_visit(node)
        is_eager = getattr(node.func, "id", "") in ("sum", "list", "tuple")
        if is_eager and node.args and isinstance(node.args[0], ast.GeneratorExp):
            node.args[0] = self._comprehension(node.args[0])
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        return self._comprehension(node)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        loop, turns = node.generators[0], f"{PREFIX}{node.lineno}_{node.col_offset}"
        if loop.is_async or any(isinstance(each, ast.NamedExpr) for each in ast.walk(node)):
            return node
        self.sites.append(Site(self.file, node.lineno, node.col_offset))
        source = (
            f"({turns}, TARGET) = {self.interceptors!r}.comprehension({len(self.sites) - 1}, ITEMS), {turns}.keep(ITEM)"
        )
        made, whole = _parsed(f"{source}; {self.interceptors!r}.made(ALL)", node)
        made = _Filler(TARGET=loop.target, ITEMS=loop.iter, ITEM=node.elt).visit(made)
        loop.target, (loop.iter, node.elt) = made.targets[0], made.value.elts
        return _Filler(ALL=node).visit(whole.value)  # type: ignore[attr-defined]
