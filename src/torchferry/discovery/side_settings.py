"""Warns of settings that reach a model without being its arguments, so that no search for arguments finds them.

from options import args            model = Net()
... x * args.gain ...               model.residual = True
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchferry.core.errors import list_briefly
from torchferry.discovery.settings import CONFIG_NAME
from torchferry.discovery.source_tree import Definition, Scope, SourceTree, assignments, last_name


def warnings(definition: Definition, tree: SourceTree) -> Iterator[str]:
    parts = _parts(definition, tree)
    reads = {text: where for part in parts for text, where in _global_reads(part, tree)}
    if reads:
        yield (
            f"The model's code reads global settings: {_describe(reads)}. They have the values that they get on "
            "import. If training had others, set them in a function of yours that builds the model, and name that."
        )
    changes = dict(_later_changes(definition, parts, tree))
    if changes:
        yield (
            f"The repo changes the model after building it: {_describe(changes)}. This was not done here. If it was "
            "in training, do it in a function of yours that builds the model, and name that."
        )


def _describe(places: dict[str, str]) -> str:
    return list_briefly([f"{text} ({where})" for text, where in places.items()])


def _parts(definition: Definition, tree: SourceTree) -> list[Definition]:
    """The definition, and all in the repo that it calls or derives from."""
    parts = [definition]
    for part in parts:
        callees = [node.func for node in ast.walk(part.node) if isinstance(node, ast.Call)]
        for name in (*getattr(part.node, "bases", ()), *callees):
            target = tree.resolve(name, part.file)
            if isinstance(target, Definition) and target not in parts:
                parts.append(target)
    return parts


def _global_reads(part: Definition, tree: SourceTree) -> Iterator[tuple[str, str]]:
    nodes = list(ast.walk(part.node))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            is_setting = node.value.id not in local and CONFIG_NAME.fullmatch(node.value.id)
            if is_setting and not isinstance(tree.resolve(node, part.file), Definition | str):
                yield ast.unparse(node), Scope(part.file).where(node)


def _later_changes(definition: Definition, parts: list[Definition], tree: SourceTree) -> Iterator[tuple[str, str]]:
    """The assignments of a new layer, or to an attribute that the model's code uses."""
    used = {node.attr for part in parts for node in ast.walk(part.node) if isinstance(node, ast.Attribute)}
    used -= {"data", "requires_grad"}  # these are in the weights, or only for training
    for site in tree.calls_of(definition):
        nodes = [node for node, scope in site.scope.file.nodes if scope == site.scope]
        assigned = [pair for node in nodes for pair in assignments(node)]
        place = (site.call.lineno, site.call.col_offset)
        # By place, as in `Net().cuda()` the outer call starts where the inner one does.
        models = [ast.unparse(target) for target, value in assigned if (value.lineno, value.col_offset) == place]
        starts = tuple(f"{model}." for model in models)
        for target, value in assigned:
            is_of_model = target.lineno > site.call.lineno and ast.unparse(target).startswith(starts)
            is_layer = isinstance(value, ast.Call) and last_name(value.func)[:1].isupper()
            if is_of_model and (is_layer or last_name(target) in used):
                yield ast.unparse(target), site.scope.where(target)
