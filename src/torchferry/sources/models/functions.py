"""Tells a function that builds the model from a function that is the model.

    def make(width): return Net(width)       a factory, which takes --arg
    def blend(a, b): return (a + b) / 2      a function of tensors, which takes --input

A function whose parameters --arg covers is called, as a factory. One that still lacks arguments is tried on the
example, and if that fails, the error speaks of both readings.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

import torch

from torchferry.core.errors import MissingArgumentsError, UsageError
from torchferry.options.inputs import Arguments
from torchferry.sources import binding, methods, signatures
from torchferry.sources.models.built_model import BuiltModel


def may_take_tensors(found: Callable[..., Any], args: Mapping[str, Any]) -> bool:
    """Whether it is worth trying on the example, given that it did not build a model from these --arg values."""
    signature = methods.signature_of(found)
    returned = signature.return_annotation
    if isinstance(found, type) or (isinstance(returned, type) and issubclass(returned, torch.nn.Module)):
        return False
    if (
        not signatures.takes_any_keyword(signature.parameters.values())
        and not args.keys() <= signature.parameters.keys()
    ):
        return False
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in args]
    if not parameters:
        return False
    first = parameters[0]
    is_method = isinstance(getattr(found, "__self__", None), torch.nn.Module)
    is_open_ended = first.kind == Parameter.VAR_POSITIONAL or (is_method and first.default is None)
    return bool(signatures.required_names(parameters)) or is_open_ended or _is_tensor(first)


def as_model(
    found: Callable[..., Any], name: str, args: Mapping[str, Any], factory_error: UsageError, has_weights: bool
) -> BuiltModel:
    """Takes the function as the model. The --arg values become constants among its arguments."""
    if args:
        found = functools.partial(found, **args)
    owner = getattr(found, "__self__", None)
    if isinstance(owner, torch.nn.Module):
        return BuiltModel(methods.Method(owner, found.__name__, found))
    if has_weights:  # Only a module can load a checkpoint, so the function was meant to build one.
        raise factory_error
    function = methods.Function(found, name)
    if any(map(_is_tensor, function.torchferry_signature.parameters.values())):
        return BuiltModel(function)
    return BuiltModel(function, factory_error=factory_error)


def _is_tensor(parameter: Parameter) -> bool:
    return "Tensor" in str(parameter.annotation)


@contextlib.contextmanager
def both_readings(factory_error: UsageError | None, entry: torch.nn.Module, example: Any) -> Iterator[None]:
    """Wraps the first run of a function. `factory_error` says why it could not be called as a factory."""
    try:
        yield
    except UsageError as error:
        if factory_error is None:
            raise
        if not _is_meant_for(entry, example):
            if isinstance(factory_error, MissingArgumentsError):
                factory_error.message += " If it is a function of tensors, give those with --input instead."
            raise factory_error from factory_error.__cause__
        as_factory = f"If this function builds the model: {factory_error.message} {factory_error.hint or ''}"
        error.hint = f"{error.hint or ''} {as_factory}".strip()
        raise


def _is_meant_for(entry: torch.nn.Module, example: Any) -> bool:
    """Whether there is an example, and each name in it is one of the function's parameters."""
    if isinstance(example, Arguments):
        example = example.kwargs
    if not isinstance(example, Mapping):
        return example is not None
    parameters = [parameter.name for parameter in binding.parameters(entry)]
    return all(str(name).partition(".")[0] in parameters for name in example)
