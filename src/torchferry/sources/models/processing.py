"""A model between the user's pre- and post-processing, as one module."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

import torch

from torchferry.core.errors import UsageError
from torchferry.sources import binding

_NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def _parameters(function: Any, option: str) -> dict[str, Parameter]:
    if not callable(function):
        raise UsageError(f"{option} must be a function, not {type(function).__name__}.")
    declared = (
        binding.parameters(function)
        if isinstance(function, torch.nn.Module)
        else inspect.signature(function).parameters.values()
    )
    return {p.name: p for p in declared if p.kind in _NAMED} or {"x": Parameter("x", Parameter.POSITIONAL_ONLY)}


class Processed(torch.nn.Module):
    """It takes what `pre` takes, then the model's further arguments, then what only `post` names.

    `pre` returns the model's first argument, a tuple of its first ones, or a dict of them by name. `post` gets the
    result, and by name any input; failing that, any argument that the model was given.
    """

    def __init__(self, model: torch.nn.Module, pre: Callable[..., Any] | None, post: Callable[..., Any] | None) -> None:
        super().__init__()
        self.model, self.pre, self.post = model, pre, post
        self.of_model, self.of_pre = _parameters(model, "The model"), _parameters(pre or model, "--pre")
        self.of_post = dict(list(_parameters(post, "--post").items())[1:]) if post else {}
        # Which of the model's arguments `pre` supplies shows only when it has run, so none of the rest is required.
        rest = [name for name in [*list(self.of_model)[1:], *self.of_post] if name not in self.of_pre]
        self.torchferry_signature = inspect.Signature(
            [p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in self.of_pre.values() if p.kind != p.KEYWORD_ONLY]
            + [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in dict.fromkeys(rest)]
            + [p for p in self.of_pre.values() if p.kind == p.KEYWORD_ONLY]
        )

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """The model's modules keep their paths."""
        for path, module in super().named_modules(*args, **kwargs):
            yield "" if path == "model" else path.removeprefix("model."), module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.torchferry_signature.bind(*args, **kwargs).arguments
        given = {name: value for name, value in inputs.items() if name in self.of_pre}
        if self.pre is not None:
            made = _call(self.pre, self.of_pre, given)
            given = (
                dict(made)
                if isinstance(made, Mapping)
                else dict(zip(self.of_model, made if type(made) is tuple else [made]))
            )
        given = {name: inputs[name] for name in list(self.of_model)[1:] if name in inputs} | given
        result = _call(self.model, self.of_model, given)
        if self.post is None:
            return result
        return self.post(result, **{name: value for name, value in (given | inputs).items() if name in self.of_post})


def _call(function: Callable[..., Any], parameters: Mapping[str, Parameter], values: Mapping[str, Any]) -> Any:
    """The first argument goes by position, as hooks and wrappers of old code often see no keywords."""
    first = next(iter(parameters))
    is_positional = first in values and parameters[first].kind != Parameter.KEYWORD_ONLY
    rest = {name: value for name, value in values.items() if name != first or not is_positional}
    return function(*[values[first]] if is_positional else [], **rest)
