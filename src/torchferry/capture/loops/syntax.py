"""Rewrites the loops in a function's syntax tree, so that a `LoopDriver` runs them.

The driver has to choose each item, replace variables between iterations, and get control back when the loop ends, even
by `break` or `return`. So this loop

    for row in x:
        h = h + row
        if h.sum() > 1:
            return h

becomes the following, with the generated names shortened:

    exit_code = 0
    with interceptors.loop(0, x) as driver:
        for items in driver:
            <assign or delete `h`, `row` and `exit_code`, as the driver asks>
            for row in items:
                h = h + row
                if h.sum() > 1:
                    exit_code = 1
                    break
            else:
                driver.continue_if(True)
    <assign or delete them again>
    if exit_code == 1:
        return h

The inner `for` has one item, so the body's own `break` and `continue` mean what they did. A `while` loop has the same
form, with its condition as the argument of `continue_if`. A comprehension `[f(row) for row in x]` becomes

    interceptors.comprehension_result([driver.add_result(f(row)) for driver, row in interceptors.comprehension(0, x)])

The user's statements keep their positions, and generated ones get that of the loop, so tracebacks stay right.
"""

from __future__ import annotations

import ast
import copy
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torchferry.capture.loops.loop_driver import EXIT_CODE_SUFFIX, GENERATED_PREFIX
from torchferry.capture.loops.plans import LoopSite

#: The kinds of node that can be captured as a Loop.
LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
#: These list their target or their element before what it is computed from.
_EVALUATED_BACKWARDS = (ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.comprehension, *_COMPREHENSIONS)
#: A function with one of these keeps its loops: it may pause inside one, or assign variables that are not its own.
_UNSUPPORTED = (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)
#: A generator expression is rewritten only as the argument of one of these, which consume it at once.
#: The model may have given such a name another meaning, so the interceptors get the function, and check.
_EAGER_CONSUMERS = ("sum", "min", "max", "list", "tuple")

# In the templates, the names in capitals are replaced by the user's own nodes.
_LOOP_TEMPLATE = """
{exit_code} = 0
with {interceptors!r}.loop({site_index}, ITERABLE) as {driver}:
    for {driver}_items in {driver}:
{updates_before_iteration}
        for TARGET in {driver}_items:
            BODY
        else:
            {driver}.continue_if(CONDITION)
{updates_after_loop}
"""
_UPDATE_TEMPLATE = """
if {name!r} in {driver}.to_assign: {name} = {driver}.to_assign[{name!r}]
elif {name!r} in {driver}.to_delete: del {name}"""

_Node = TypeVar("_Node", bound=ast.AST)


@dataclass
class _LoopVariables:
    """What the source says about the variables of a `for` or `while` loop."""

    assigned: set[str]
    #: The variables that are read before they are assigned, in an iteration or after the loop.
    live: set[str]
    #: The function's local variables that the loop mentions. A list or a tuple that the loop changes is replaced
    #: too, so the driver may have to assign a variable that the loop itself does not.
    used_locals: set[str]


class LoopTransformer(ast.NodeTransformer):
    """Rewrites the loops under a node in place, the inner ones first.

    `interceptors` is the string constant that stands for the `Interceptors` in the new code. Each loop is appended to
    `sites`, and the new code refers to it by its index there.
    """

    def __init__(self, file: str, interceptors: str, sites: list[LoopSite]) -> None:
        self.file = file
        self.interceptors = interceptors
        self.sites = sites
        #: The nodes of the function that is being rewritten, as they were before. It is empty outside a function.
        self._function_nodes: list[ast.AST] = []

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        enclosing_nodes = self._function_nodes
        self._function_nodes = [node.args, *_descendants(node)]
        if not any(isinstance(part, _UNSUPPORTED) for part in self._function_nodes):
            self.generic_visit(node)
        self._function_nodes = enclosing_nodes
        return node

    def visit_For(self, node: ast.For | ast.While) -> ast.AST | list[ast.stmt]:
        if not self._function_nodes:
            return node
        variables = _analyze_variables(node, self._function_nodes)
        exits_early = can_exit_early(node)
        self.generic_visit(node)

        exits = _ExitTransformer(_exit_code_name(node), has_else=bool(node.orelse))
        body = exits.rewrite(node.body)
        # The exit codes that the body now assigns, its own and those of inner loops, are variables like any other.
        assigned = variables.assigned | {name for name in _names(_block_descendants(body)) if _is_exit_code(name)}
        live = variables.live | {exits.exit_code}
        for statement in exits.returns:  # these now run after the loop
            live |= _names(_descendants(statement))

        live_out = frozenset(live & assigned)
        self.sites.append(LoopSite(self.file, node.lineno, node.col_offset, frozenset(assigned), live_out, exits_early))
        return [*self._driven_loop(node, body, assigned | variables.used_locals), *exits.dispatch(node)]

    visit_While = visit_For

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_eager = isinstance(node.func, ast.Name) and node.func.id in _EAGER_CONSUMERS
        if is_eager and node.args and isinstance(node.args[0], ast.GeneratorExp):
            node.args[0] = self._driven_comprehension(node.args[0], consumer=node.func)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        return self._driven_comprehension(node, consumer=_located(ast.Constant(None), node))

    def _driven_loop(self, loop: ast.For | ast.While, body: list[ast.stmt], replaceable: set[str]) -> list[ast.stmt]:
        """The statements for the loop that was last added to `sites`. Its driver may replace the given variables."""
        driver = _driver_name(loop)
        updates = "".join(_UPDATE_TEMPLATE.format(name=name, driver=driver) for name in sorted(replaceable))
        source = _LOOP_TEMPLATE.format(
            interceptors=self.interceptors,
            site_index=len(self.sites) - 1,
            driver=driver,
            exit_code=_exit_code_name(loop),
            updates_before_iteration=textwrap.indent(updates, " " * 8),
            updates_after_loop=updates,
        )
        if isinstance(loop, ast.For):
            always = _located(ast.Constant(True), loop)
            return _parse(source, loop, ITERABLE=loop.iter, TARGET=loop.target, BODY=body, CONDITION=always)
        no_iterable = _located(ast.Constant(None), loop)
        unused_target = _located(ast.Name(f"{driver}_item", ast.Store()), loop)
        return _parse(source, loop, ITERABLE=no_iterable, TARGET=unused_target, BODY=body, CONDITION=loop.test)

    def _driven_comprehension(self, node: ast.ListComp | ast.GeneratorExp, consumer: ast.expr) -> ast.expr:
        """Rewrites the outermost `for` of a comprehension. `consumer` is the function that gets a generator."""
        clause = node.generators[0]
        if clause.is_async or any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
            return node
        self.sites.append(LoopSite(self.file, node.lineno, node.col_offset))
        driver = _driver_name(node)
        driver_target = _located(ast.Name(driver, ast.Store()), node)
        clause.target = _located(ast.Tuple([driver_target, clause.target], ast.Store()), node)
        iterable_source = f"{self.interceptors!r}.comprehension({len(self.sites) - 1}, ITERABLE, CONSUMER)"
        clause.iter = _parse_expression(iterable_source, node, ITERABLE=clause.iter, CONSUMER=copy.copy(consumer))
        node.elt = _parse_expression(f"{driver}.add_result(ELEMENT)", node, ELEMENT=node.elt)
        result_source = f"{self.interceptors!r}.comprehension_result(ORIGINAL, CONSUMER)"
        return _parse_expression(result_source, node, ORIGINAL=node, CONSUMER=copy.copy(consumer))


class _ExitTransformer(ast.NodeTransformer):
    """Makes every way out of one loop's body a `break`, after setting an exit code that says which it was.

    The code is n for the n-th `return`, and -1 for a `break` that skips an `else` clause. Otherwise it stays 0.
    """

    def __init__(self, exit_code: str, has_else: bool) -> None:
        self.exit_code = exit_code
        self.has_else = has_else
        self.returns: list[ast.Return] = []

    def rewrite(self, body: list[ast.stmt]) -> list[ast.stmt]:
        block = ast.Module(body, [])
        self.generic_visit(block)
        return block.body

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, ast.Return):
            self.returns.append(node)
            return _parse(f"{self.exit_code} = {len(self.returns)}; break", node)
        if isinstance(node, ast.Break) and self.has_else:
            return _parse(f"{self.exit_code} = -1; break", node)
        if isinstance(node, _SCOPES + LOOPS):
            return node
        return self.generic_visit(node)

    def dispatch(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        """The statements after the loop, which run its `else` clause or the `return` that the exit code names."""
        statements = []
        if loop.orelse:
            statements += _parse(f"if {self.exit_code} == 0: BODY", loop, BODY=loop.orelse)
        for code, statement in enumerate(self.returns, 1):
            statements += _parse(f"if {self.exit_code} == {code}: BODY", loop, BODY=[statement])
        return statements


class _TemplateFiller(ast.NodeTransformer):
    """Replaces names in a template by nodes. The statement `BODY` is replaced by a list of statements."""

    def __init__(self, replacements: dict[str, Any]) -> None:
        self.replacements = replacements

    def visit_Name(self, node: ast.Name) -> Any:
        return self.replacements.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.Name) and node.value.id == "BODY":
            return self.replacements["BODY"]
        return self.generic_visit(node)


def can_exit_early(loop: ast.AST) -> bool:
    """Whether something other than running out of items can end the loop."""
    if isinstance(loop, ast.While):
        return True
    has_break = any(isinstance(node, ast.Break) for node in _descendants(loop, _SCOPES + LOOPS))
    return has_break or any(isinstance(node, ast.Return) for node in _descendants(loop))


def _analyze_variables(loop: ast.For | ast.While, function_nodes: Sequence[ast.AST]) -> _LoopVariables:
    """Finds the live variables from the order of the source alone, without regard to branches.

    So it misses a variable that an iteration assigns only on some paths. `LoopPlans.learn_from` adds those.
    """
    target: list[ast.AST] = []
    condition: list[ast.AST] = []
    if isinstance(loop, ast.For):
        target = [loop.target, *_descendants(loop.target)]
    else:
        condition = [loop.test, *_descendants(loop.test)]
    body = _block_descendants(loop.body)
    last_line = loop.body[-1].end_lineno or 0
    after_loop = [node for node in function_nodes if isinstance(node, ast.Name) and node.lineno > last_line]

    body_without_comprehensions = _block_descendants(loop.body, _SCOPES + _COMPREHENSIONS)
    parameters = {node.arg for node in function_nodes if isinstance(node, ast.arg)}
    local_variables = _stored_names(function_nodes) | parameters
    return _LoopVariables(
        assigned=_stored_names([*target, *condition, *body_without_comprehensions]),
        live=_read_before_assigned([*target, *body, *condition]) | _read_before_assigned(after_loop),
        used_locals=local_variables & _names([*body, *condition]),
    )


def _descendants(node: ast.AST, not_entered: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """The nodes under `node`, with the reads of an assignment before its writes, as when the code runs."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.For):
        target, iterable, *statements = children
        children = [iterable, target, *statements]
    elif isinstance(node, _EVALUATED_BACKWARDS):
        children.reverse()
    for child in children:
        if isinstance(child, ast.AugAssign) and isinstance(child.target, ast.Name):
            yield ast.copy_location(ast.Name(child.target.id, ast.Load()), child)  # `x += 1` reads `x` first
        yield child
        if not isinstance(child, not_entered):
            yield from _descendants(child, not_entered)


def _block_descendants(statements: list[ast.stmt], not_entered: tuple[type, ...] = _SCOPES) -> list[ast.AST]:
    return list(_descendants(ast.Module(statements, []), not_entered))


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _stored_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _read_before_assigned(nodes: Iterable[ast.AST]) -> set[str]:
    first_uses: dict[str, ast.expr_context] = {}
    for node in nodes:
        if isinstance(node, ast.Name):
            first_uses.setdefault(node.id, node.ctx)
    return {name for name, use in first_uses.items() if isinstance(use, ast.Load)}


def _driver_name(loop: ast.stmt | ast.expr) -> str:
    return f"{GENERATED_PREFIX}{loop.lineno}_{loop.col_offset}"


def _exit_code_name(loop: ast.stmt) -> str:
    return _driver_name(loop) + EXIT_CODE_SUFFIX


def _is_exit_code(name: str) -> bool:
    return name.startswith(GENERATED_PREFIX) and name.endswith(EXIT_CODE_SUFFIX)


def _located(node: _Node, place: ast.AST) -> _Node:
    """Puts a generated node at the start of `place`, with no extent."""
    ast.copy_location(node, place)
    if isinstance(node, ast.stmt | ast.expr):
        node.end_lineno = node.lineno
        node.end_col_offset = node.col_offset
    return node


def _parse(template: str, place: ast.AST, **replacements: Any) -> list[ast.stmt]:
    """The statements of a template, located at `place`, with the replacements filled in."""
    tree = ast.parse(template)
    for node in ast.walk(tree):
        _located(node, place)
    _TemplateFiller(replacements).visit(tree)
    return tree.body


def _parse_expression(template: str, place: ast.AST, **replacements: Any) -> ast.expr:
    [statement] = _parse(template, place, **replacements)
    assert isinstance(statement, ast.Expr)
    return statement.value
