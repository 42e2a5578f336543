"""Picks the classes and functions of a repo that may have made a checkpoint, from their syntax alone.

A checkpoint with the keys `head.weight` and `body.0.weight` needs a class that sets `self.head` and `self.body`, or
one that names its children at run time. A function is a candidate if it returns what such a class makes.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchferry.discovery import scripts
from torchferry.discovery.layouts import Layout, pattern_of
from torchferry.discovery.source_tree import Definition, Function, SourceTree, assignments, last_name

#: The calls that add a child under a name that they are given.
_REGISTERING = {"add_module", "register_module", "register_buffer", "register_parameter", "setattr", "__setattr__"}
_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
#: Bases outside the repo that add no child of their own.
_EMPTY_BASES = re.compile(r"object|Module|ABC|Generic|LightningModule|ScriptModule|Function|Dataset|.*Mixin")
_ZOOS = ("torchvision.models.", "timm.create_model", "timm.models.")
#: How many classes that lack some of the checkpoint's children are built, to show the user the nearest.
_MAX_PARTIAL = 3


@dataclass
class _Children:
    """What the source of a class and of its bases says about the names of its children."""

    names: set[str] = field(default_factory=set)
    #: Whether it also makes up names at run time, and the text that it has to make them of.
    makes_up_names: bool = False
    strings: str = ""
    has_foreign_base: bool = False
    has_forward: bool = False

    def may_have(self, name: str) -> bool:
        if name in self.names or self.has_foreign_base:
            return True
        if name.rpartition("_")[0] in self.names:  # weight_norm and spectral_norm rename a parameter
            return True
        return self.makes_up_names and all(word in self.strings for word in re.findall("[A-Za-z]+", name))


@dataclass
class Candidates:
    """Each list has the likeliest first."""

    #: Those that may have all of the checkpoint's children, and the functions that build them.
    complete: list[Definition]
    partial: list[Definition]


def find(tree: SourceTree, saved: Layout) -> Candidates:
    wanted = {key.partition(".")[0] for key in saved.shapes}
    ranks = {}
    complete = set()
    for definition in tree.definitions():
        if not isinstance(definition.node, ast.ClassDef) or not definition.node.bases:
            continue
        children = _children_of(definition, tree)
        if not (children.has_forward or children.makes_up_names or children.has_foreign_base):
            continue
        if all(map(children.may_have, wanted)):
            complete.add(definition)
        elif not wanted & children.names:
            continue
        ranks[definition] = (-len(wanted & children.names), -_shared_names(definition, saved), len(children.names))
    ranked = sorted(ranks, key=lambda definition: ranks[definition])
    classes = [definition for definition in ranked if definition in complete]
    partial = [definition for definition in ranked if definition not in complete]
    is_sequence = all(name.isdigit() for name in wanted)
    return Candidates([*classes, *_factories(tree, classes, is_sequence)], partial[:_MAX_PARTIAL])


def _shared_names(definition: Definition, saved: Layout) -> int:
    attributes = {pattern_of(node.attr) for node, _ in definition.file.nodes if isinstance(node, ast.Attribute)}
    return len(saved.names & attributes)


def _children_of(definition: Definition, tree: SourceTree) -> _Children:
    children = _Children()
    lineage = [definition]
    for cls in lineage:
        assert isinstance(cls.node, ast.ClassDef)
        _add_own_children(cls.node, children)
        for base in cls.node.bases:
            target = tree.resolve(base, cls.file)
            if isinstance(target, Definition):
                if isinstance(target.node, ast.ClassDef) and target not in lineage:
                    lineage.append(target)
            elif last_name(base) in _CONTAINERS:
                children.makes_up_names = True
            elif isinstance(target, str) and not _EMPTY_BASES.fullmatch(last_name(base)):
                children.has_foreign_base |= _may_be_a_model(target, cls.node)
    return children


def _may_be_a_model(base: str, cls: ast.ClassDef) -> bool:
    """A layer of `torch.nn` has the keys of one layer. A base from elsewhere could be anything, such as a data set."""
    if base.startswith(_ZOOS):
        return True
    return not base.startswith("torch.") and any(getattr(node, "name", "") == "forward" for node in cls.body)


def _add_own_children(cls: ast.ClassDef, children: _Children) -> None:
    for node in ast.walk(cls):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and last_name(node.value) == "self":
            children.names.add(node.attr)
        elif isinstance(node, Function) and node.name == "forward":
            children.has_forward = True
        elif isinstance(node, ast.Call) and last_name(node.func) in _REGISTERING:
            names = [argument.value for argument in node.args[:2] if isinstance(argument, ast.Constant)]
            children.names.update(map(str, names))
            children.makes_up_names |= not any(isinstance(name, str) for name in names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            children.strings += f" {node.value}"
        elif isinstance(node, ast.keyword):  # as in `OrderedDict(conv=...)`
            children.strings += f" {node.arg}"


def _factories(tree: SourceTree, classes: list[Definition], is_sequence: bool) -> list[Definition]:
    """The functions that return one of the classes, a model of a zoo, or the result of another such function."""
    returned = {}
    for definition in tree.definitions():
        if isinstance(definition.node, Function):
            returned[definition] = [tree.resolve(name, definition.file) for name in _returned_names(definition.node)]
    outside = (*_ZOOS, "torch.nn.Sequential") if is_sequence else _ZOOS

    def returns_a_model(function: Definition) -> bool:
        return any(
            target.startswith(outside) if isinstance(target, str) else target in makers for target in returned[function]
        )

    makers = list(classes)
    while found := [function for function in returned if function not in makers and returns_a_model(function)]:
        makers += found
    functions = [function for function in makers[len(classes) :] if not _always_loads_weights(function)]
    return [function for function in functions if not scripts.does_work(function.node.body, function.file, tree)]


def _always_loads_weights(function: Definition) -> bool:
    """Such a function needs a checkpoint of its own, and the constructor that it calls is a candidate anyway."""
    statements = [node for node in function.node.body if isinstance(node, ast.Assign | ast.Expr)]
    calls = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return any(ast.unparse(call.func) == "torch.load" for call in calls)


def _returned_names(function: Function) -> Iterator[ast.expr]:
    """The callees whose result the function may return, directly, through a variable, or through a wrapper."""
    assigned: dict[str, list[ast.expr]] = {}
    pending = []
    for node in ast.walk(function):
        for target, value in assignments(node):
            assigned.setdefault(ast.unparse(target), []).append(value)
        if isinstance(node, ast.Return) and node.value is not None:
            pending.append(node.value)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name | ast.Attribute):
            yield node
            pending += assigned.pop(ast.unparse(node), [])
        if isinstance(node, ast.Call):
            pending += [node.func, *node.args[:1]]
        elif isinstance(node, ast.Attribute | ast.Subscript):
            pending.append(node.value)
        elif isinstance(node, ast.IfExp):
            pending += [node.body, node.orelse]
        elif isinstance(node, ast.Dict):
            pending += node.values
