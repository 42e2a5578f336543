"""Works out what an expression in a repo may be, without running anything.

    def build(opt):
        width = 2 * opt.base if opt.wide else 64
        return Net(width, norm=nn.BatchNorm2d)

With `--base` defaulting to 48, `width` may be 96 or 64, and `norm` is `Code("torch.nn.BatchNorm2d")`. Control flow is
ignored, so a variable has the values of all its assignments, and a parameter has those that all callers pass. An
attribute of an unknown object is looked up in the settings. An expression that is too hard has no values.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchferry.discovery.recipes import ArgumentPath, Code, Value, distinct, is_literal
from torchferry.discovery.settings import Document, Settings, is_section
from torchferry.discovery.source_tree import (
    Definition,
    Function,
    Scope,
    SourceFile,
    SourceTree,
    assignments,
    last_name,
)

#: The most values of one expression, and the most expressions on the way to one value.
_MAX_VALUES = 12
_MAX_DEPTH = 10
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
}
_BUILTINS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (int, float, bool, len, list, tuple)}
#: A product with a larger factor could be a list that fills the memory.
_LARGEST_FACTOR = 10**6

Located = tuple[ast.expr, Scope]


class Evaluator:
    """Evaluates expressions under one document of settings."""

    def __init__(
        self, tree: SourceTree, settings: Settings, document: Document, name_of: Callable[[Definition], str | None]
    ) -> None:
        """`name_of` gives the dotted name by which a definition of the repo can be imported."""
        self._tree = tree
        self._settings = settings
        self._document = document
        self._name_of = name_of
        self._known: dict[ast.expr, list[Value]] = {}
        self._depth = 0
        #: The names of the settings that were looked up. Only a document with one of them can change the results.
        self.names_read: set[str] = set()

    def values(self, node: ast.expr, scope: Scope) -> list[Value]:
        if node not in self._known and self._depth < _MAX_DEPTH:
            self._known[node] = []  # for `x = x + 1`
            self._depth += 1
            self._known[node] = distinct(self._evaluate(node, scope))[:_MAX_VALUES]
            self._depth -= 1
        return self._known.get(node, [])

    def setting(self, path: ArgumentPath) -> list[Value]:
        self.names_read.add(path[-1])
        return self._settings.lookup(path, self._document)

    def origins(self, node: ast.expr, scope: Scope) -> list[Located]:
        """The expressions that were assigned to a variable, to `self.name`, or to a variable of another module."""
        if isinstance(node, ast.Name):
            return self._variable(node, scope)
        if not isinstance(node, ast.Attribute):
            return []
        if last_name(node.value) == "self":
            assigned = _assigned_in(scope.file).get(f"self.{node.attr}", [])
            return [(value, own) for value, own in assigned if own.cls is scope.cls]
        module = self._tree.resolve(node.value, scope.file)
        return self._global(module, node.attr) if isinstance(module, SourceFile) else []

    def extra_keywords(self, node: ast.expr, scope: Scope) -> Iterator[tuple[str, list[Value]]]:
        """If the expression is its function's `**kwargs`: each name that a caller puts there, with its values."""
        function = scope.function
        if function is None or function.args.kwarg is None or last_name(node) != function.args.kwarg.arg:
            return
        for call, caller in self._tree.calls_of(Definition(scope.file, _callable_of(function, scope))):
            for keyword in call.keywords:
                if keyword.arg is not None and keyword.arg not in _defaults_of(function):
                    yield keyword.arg, self.values(keyword.value, caller)

    def _evaluate(self, node: ast.expr, scope: Scope) -> list[Value]:
        if isinstance(node, ast.Constant):
            return [Value(node.value, "repo", scope.where(node))] if is_literal(node.value) else []
        if isinstance(node, ast.List):
            return self._combine(lambda *items: list(items), node.elts, node, scope)
        if isinstance(node, ast.Tuple):
            return self._combine(lambda *items: items, node.elts, node, scope)
        if isinstance(node, ast.Dict):
            return self._dict([(key, value) for key, value in zip(node.keys, node.values) if key], node, scope)
        if isinstance(node, ast.IfExp):
            return self.values(node.body, scope) + self.values(node.orelse, scope)
        if isinstance(node, ast.BinOp):
            return self._operation(node.op, [node.left, node.right], node, scope)
        if isinstance(node, ast.UnaryOp):
            return self._operation(node.op, [node.operand], node, scope)
        if isinstance(node, ast.Compare):
            return self._operation(node.ops[0], [node.left, *node.comparators], node, scope)
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return self._reference(node, scope)
        return []

    def _combine(
        self, function: Callable[..., Any], operands: Sequence[ast.expr], node: ast.expr, scope: Scope
    ) -> list[Value]:
        """Applies a function to each combination of the operands' values."""
        results = []
        combinations = itertools.product(*(self.values(operand, scope) for operand in operands))
        for combination in itertools.islice(combinations, _MAX_VALUES):
            stored = [value for value in combination if value.source == "checkpoint"]
            origin = stored[0] if stored else Value(None, "repo", scope.where(node))
            with contextlib.suppress(TypeError, ValueError, LookupError, ArithmeticError):
                results.append(Value(function(*(value.data for value in combination)), origin.source, origin.where))
        return results

    def _operation(self, kind: ast.AST, operands: Sequence[ast.expr], node: ast.expr, scope: Scope) -> list[Value]:
        def apply(*data: Any) -> Any:
            if not is_literal(data) or any(type(item) is int and item > _LARGEST_FACTOR for item in data):
                raise ValueError
            return _OPERATORS[type(kind)](*data)

        return self._combine(apply, operands, node, scope)

    def _dict(self, items: Sequence[tuple[ast.expr, ast.expr]], node: ast.expr, scope: Scope) -> list[Value]:
        """An item that is unknown is left out, so that the others can still be read."""
        known = [part for item in items if all(self.values(each, scope) for each in item) for part in item]
        return self._combine(lambda *data: dict(zip(data[::2], data[1::2])), known, node, scope)

    def _call(self, call: ast.Call, scope: Scope) -> list[Value]:
        name = last_name(call.func)
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        if isinstance(call.func, ast.Name) and name in _BUILTINS:
            return self._combine(_BUILTINS[name], call.args, call, scope)
        if name == "dict" and not call.args:
            return self._dict([(ast.Constant(key), value) for key, value in keywords.items()], call, scope)
        if name in ("get", "pop", "getattr"):
            return self._optional_item(call, scope)
        target = self._tree.resolve(call.func, scope.file)
        if isinstance(target, Definition) and isinstance(target.node, Function):
            inner = Scope(target.file, target.node)
            returns = [node for node, own in target.file.nodes if own == inner and isinstance(node, ast.Return)]
            return [value for node in returns if node.value for value in self.values(node.value, inner)]
        if isinstance(target, str) and target.startswith(("functools.partial", "torch.nn.")):

            def write(*data: Any) -> Code:
                positional = map(repr, data[: len(call.args)])
                named = [f"{key}={item!r}" for key, item in zip(keywords, data[len(call.args) :])]
                return Code(f"{target}({', '.join([*positional, *named])})")

            return self._combine(write, [*call.args, *keywords.values()], call, scope)
        return []

    def _optional_item(self, call: ast.Call, scope: Scope) -> list[Value]:
        """Evaluates `cfg.get("name", default)` and `getattr(cfg, "name", default)`."""
        arguments = call.args
        if isinstance(call.func, ast.Attribute):
            arguments = [call.func.value, *arguments]
        if len(arguments) < 2:
            return []
        item = ast.copy_location(ast.Subscript(arguments[0], arguments[1], ast.Load()), call)
        return self.values(item, scope) or [value for node in arguments[2:] for value in self.values(node, scope)]

    def _reference(self, node: ast.Name | ast.Attribute | ast.Subscript, scope: Scope) -> list[Value]:
        origins = self.origins(node, scope)
        if isinstance(node, ast.Name) and origins and origins == _globals_of(scope.file, node.id):
            # A script's constants are its settings, which it may replace with those of a config file.
            self.names_read.add(node.id)
            replaced = self._document.fields.get((node.id,))
            if replaced and self._document.where.endswith(".py"):
                return replaced
        values = [value for origin in origins for value in self.values(*origin)]
        if values:
            return values
        target = None if origins else self._tree.resolve(node, scope.file)
        if isinstance(target, Definition):
            target = self._name_of(target)
        elif isinstance(target, str) and not target.startswith("torch."):
            target = None
        if isinstance(target, str):
            return [Value(Code(target), "repo", scope.where(node))]
        if isinstance(node, ast.Name):
            return []
        return self._item(node, scope)

    def _item(self, node: ast.Attribute | ast.Subscript, scope: Scope) -> list[Value]:
        if isinstance(node, ast.Attribute):
            values = self._combine(operator.itemgetter(node.attr), [node.value], node, scope)
        elif self.values(node.slice, scope):
            values = self._combine(operator.getitem, [node.value, node.slice], node, scope)
        else:  # any entry of a table may be meant
            tables = [table for table in self.values(node.value, scope) if is_section(table.data)]
            values = [Value(data, table.source, table.where) for table in tables for data in table.data.values()]
        if not last_name(node):
            return values
        path = self._setting_path(node, scope, _MAX_DEPTH)
        return self._settings.stored.lookup(path) or values or self.setting(path)

    def _setting_path(self, node: ast.expr, scope: Scope, depth: int) -> ArgumentPath:
        """`("model", "width")` for `cfg.model["width"]`, and for `m.width` after `m = cfg.model`."""
        if isinstance(node, ast.Attribute | ast.Subscript) and last_name(node):
            return (*self._setting_path(node.value, scope, depth), last_name(node))
        origins = self.origins(node, scope)
        if len(origins) == 1 and depth:
            return self._setting_path(*origins[0], depth - 1)
        return ()

    def _variable(self, name: ast.Name, scope: Scope) -> list[Located]:
        if scope.function is not None:
            assigned = _assigned_in(scope.file).get(name.id, [])
            local = [(value, own) for value, own in assigned if own == scope and value.lineno < name.lineno]
            parameters = _defaults_of(scope.function)
            if name.id in parameters:
                return [*self._passed(name.id, scope), *local]
            if local:
                return local
        return self._global(scope.file, name.id)

    def _global(self, file: SourceFile, name: str) -> list[Located]:
        """A variable may have come through several imports."""
        places = [(file, name)]
        for module, own_name in places:
            if _globals_of(module, own_name):
                return _globals_of(module, own_name)
            places += [place for place in self._tree.exporters(own_name, module) if place not in places]
        return []

    def _passed(self, name: str, scope: Scope) -> Iterator[Located]:
        """What the callers of a function, or of a class for its `__init__`, pass for a parameter."""
        assert scope.function is not None
        defaults = _defaults_of(scope.function)
        names = list(defaults)
        owner = _callable_of(scope.function, scope)
        if owner is scope.cls:
            del names[0]
        sites = self._tree.calls_of(Definition(scope.file, owner))
        uses_default = not sites
        for call, caller in sites:
            passed = bound_arguments(call, names)
            uses_default |= name not in passed
            if name in passed:
                yield passed[name], caller
        default = defaults[name]
        if uses_default and default is not None:
            yield default, Scope(scope.file)


def bound_arguments(call: ast.Call, names: Sequence[str]) -> dict[str, ast.expr]:
    """The expression that a call passes for each parameter, as far as that shows without `*` and `**`."""
    positional = itertools.takewhile(lambda argument: not isinstance(argument, ast.Starred), call.args)
    return dict(zip(names, positional)) | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def _callable_of(function: Function, scope: Scope) -> ast.ClassDef | Function:
    """What others call to run the function: its class, if it is an `__init__`."""
    return scope.cls if scope.cls is not None and function.name == "__init__" else function


def _defaults_of(function: Function) -> dict[str, ast.expr | None]:
    """Every named parameter, in order, with its default."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
    return {parameter.arg: default for parameter, default in zip([*positional, *arguments.kwonlyargs], defaults)}


@functools.cache
def _assigned_in(file: SourceFile) -> dict[str, list[Located]]:
    """What is assigned to each `name` and `self.name`, anywhere in the file."""
    assigned = collections.defaultdict(list)
    for node, scope in file.nodes:
        for target, value in assignments(node):
            if isinstance(target, ast.Name):
                assigned[target.id].append((value, scope))
            elif isinstance(target, ast.Attribute) and last_name(target.value) == "self":
                assigned[f"self.{target.attr}"].append((value, scope))
    return assigned


def _globals_of(file: SourceFile, name: str) -> list[Located]:
    return [(value, scope) for value, scope in _assigned_in(file).get(name, []) if scope == Scope(file)]
