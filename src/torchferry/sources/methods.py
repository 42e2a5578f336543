"""Makes a module of something else that computes: a method, or a plain function of tensors.

Every later stage converts a module. So `vae.encode` becomes `Method(vae, "encode")`, whose `forward` calls that method
and has its parameters, and a function becomes a `Function`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

import torch
from torch.nn import Module

from torchferry.core.errors import UsageError, suggest
from torchferry.sources import access_paths, object_graph
from torchferry.sources.object_graph import ObjectWalk
from torchferry.sources.wrappers import unwrapped


class Method(Module):
    """A method of a module. The layers and the weights keep the paths that they have in that module."""

    def __init__(self, model: Module, name: str, function: Callable[..., Any] | None = None) -> None:
        """`function` is the bound method, where the user gave that and not its name."""
        super().__init__()
        self.model = model
        self.name = name
        self.function = function or getattr(model, name)
        #: `binding` reads these two in place of the signature and the name of `forward`.
        self.torchferry_signature = signature_of(self.function)
        self.torchferry_name = f"{class_name(model)}.{name}"

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Module]]:
        return self.model.named_modules(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Function(Module):
    """A function of tensors. The modules that it can reach are its layers, so that they too run in eval mode."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__()
        self.function = function
        self.torchferry_signature = signature_of(function)
        self.torchferry_name = name
        for variable, module in _reached_modules(function):
            while hasattr(self, variable):
                variable += "_"
            self.add_module(variable, module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self.function(*args, **kwargs)
        if isinstance(result, Module):
            raise UsageError(f"{self.torchferry_name} returns a module, and no tensors.")
        return result


def select(model: Module, dotted_name: str) -> Module:
    """Returns what `--method` names: a submodule, or a method of the model or of a submodule."""
    found: Any = model
    for name in dotted_name.split("."):
        owner = found
        if isinstance(owner, Module) and (name == "forward" or not hasattr(owner, name)):
            owner = unwrapped(owner)
        if not hasattr(owner, name):
            message = f"--method names '{dotted_name}', but {class_name(owner)} has no '{name}'."
            raise UsageError(message, hint=suggest(name, _entry_points(owner)))
        found = getattr(owner, name)
    if isinstance(found, Module):
        return found
    if not callable(found):
        raise UsageError(f"--method names '{dotted_name}', which is no method or submodule but {type(found).__name__}.")
    if not isinstance(owner, Module):
        return Function(found, dotted_name)
    if name == "forward":
        return owner
    return Method(owner, name)


def shares_first_input(entry: Module, model: Module) -> bool:
    """Whether `entry` is a method of the model whose first parameter has the name of `forward`'s."""
    if not isinstance(entry, Method) or entry.model is not unwrapped(model):
        return False
    return list(entry.torchferry_signature.parameters)[:1] == list(signature_of(entry.model.forward).parameters)[:1]


def owner_of(entry: Module) -> Module:
    """The module that holds the weights."""
    return entry.model if isinstance(entry, Method) else entry


def name_of(entry: Module) -> str:
    """The method of `owner_of(entry)` that a call of `entry` stands for."""
    return entry.name if isinstance(entry, Method) else "forward"


def class_name(value: Any) -> str:
    """The name of the class as the user wrote it. Scripting a module, or parametrizing it, gives it another class."""
    if isinstance(value, torch.jit.ScriptModule):
        return str(getattr(value, "original_name", type(value).__name__))
    if isinstance(value, Module):
        return str(torch.nn.utils.parametrize.type_before_parametrizations(value).__name__)
    return type(value).__name__


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A scripted function has a schema in place of a signature, and a compiled one may have neither."""
    schema = getattr(function, "schema", None)
    if isinstance(schema, torch.FunctionSchema):
        parameters = []
        for argument in schema.arguments:
            default = argument.default_value if argument.has_default_value() else Parameter.empty
            parameters.append(Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD, default=default))
        return inspect.Signature([parameter for parameter in parameters if parameter.name != "self"])
    try:
        return inspect.signature(function)
    except (ValueError, TypeError):
        anything = [Parameter("input", Parameter.VAR_POSITIONAL), Parameter("keywords", Parameter.VAR_KEYWORD)]
        return inspect.Signature(anything)


def _entry_points(owner: Any) -> list[str]:
    """The names worth suggesting: the public methods that not every module has, and the submodules."""
    names = [name for name in dir(type(owner)) if not name.startswith("_") and not hasattr(Module, name)]
    names = [name for name in names if callable(getattr(type(owner), name))]
    if isinstance(owner, Module):
        names += ["forward", *dict(owner.named_children())]
    return names


def _reached_modules(function: Callable[..., Any]) -> Iterator[tuple[str, Module]]:
    """Yields the outermost modules in a function's closure, globals and `self`, each with its variable's name."""

    def is_open(kind: type) -> bool:
        return object_graph.is_user_class(kind) and not issubclass(kind, Module)

    walk = ObjectWalk(is_open)
    walk.add(("function",), function)
    seen = set()
    for path, value, _ in walk:
        if issubclass(type(value), Module) and id(value) not in seen:
            seen.add(id(value))
            yield access_paths.as_source(path).rpartition(".")[2].partition("[")[0] or "model", value
