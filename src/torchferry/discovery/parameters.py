"""Lists the arguments that a constructor takes, also those that its signature hides behind `**kwargs`."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from typing import Any

from torchferry.discovery.recipes import Code
from torchferry.discovery.source_tree import CallSite, Definition, Function, last_name
from torchferry.sources import signatures

#: Stands for a default that the signature does not show.
_NOT_PASSED = Code("<not passed>")


def parameters_of(
    constructor: Callable[..., Any], definition: Definition | None = None, sites: Sequence[CallSite] = ()
) -> list[Parameter]:
    """The named parameters, and for `**kwargs` those of the bases, those read from it, and those that calls pass."""
    parameters = list(inspect.signature(constructor).parameters.values())
    found = {parameter.name: parameter for parameter in signatures.named(parameters)}
    if not signatures.takes_any_keyword(parameters):
        return list(found.values())
    for base in getattr(constructor, "__mro__", ())[1:]:
        if signatures.takes_any_keyword(parameters) and inspect.isfunction(vars(base).get("__init__")):
            parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
            for parameter in signatures.named(parameters):
                found.setdefault(parameter.name, parameter)
    hidden = list(_read_from_keywords(definition.node)) if definition else []
    hidden += [(keyword.arg, _NOT_PASSED) for site in sites for keyword in site.call.keywords if keyword.arg]
    for name, default in hidden:
        found.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=default))
    return list(found.values())


def _read_from_keywords(node: ast.ClassDef | Function) -> Iterator[tuple[str, Any]]:
    """The name and the default of each `kwargs.get("name", default)`, `kwargs.pop(...)` and `kwargs["name"]`."""
    function: ast.AST | None = node
    if isinstance(node, ast.ClassDef):
        function = next((member for member in node.body if getattr(member, "name", "") == "__init__"), None)
    if not isinstance(function, Function) or function.args.kwarg is None:
        return
    keywords = function.args.kwarg.arg
    for read in ast.walk(function):
        if isinstance(read, ast.Subscript) and isinstance(read.ctx, ast.Load) and last_name(read.value) == keywords:
            arguments = [read.slice]
        elif isinstance(read, ast.Call) and ast.unparse(read.func) in (f"{keywords}.get", f"{keywords}.pop"):
            arguments = read.args
        else:
            continue
        if arguments and isinstance(arguments[0], ast.Constant) and str(arguments[0].value).isidentifier():
            yield str(arguments[0].value), _default(arguments[1:])


def _default(nodes: Sequence[ast.expr]) -> Any:
    try:
        return ast.literal_eval(nodes[0])
    except (IndexError, ValueError, TypeError):
        return _NOT_PASSED
