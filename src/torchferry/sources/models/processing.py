"""Joins a model and the user's pre- and post-processing into one module, so that all three go into the file.

With `pre(image)`, `Model.forward(x, sigma)` and `post(result, threshold)`, the joined module takes
`(image, sigma=None, threshold=None)` and computes `post(model(pre(image), sigma=sigma), threshold=threshold)`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

import torch

from torchferry.core.errors import UsageError
from torchferry.sources import binding, signatures


class Processed(torch.nn.Module):
    """A model between `pre` and `post`, either of which may be None.

    It takes what `pre` takes, then the model's further arguments, then what only `post` names. `pre` returns the
    model's first argument, a tuple of its first ones, or a dict of them by name. `post` gets the result, and by name
    any input; failing that, any argument that the model was given.
    """

    def __init__(self, model: torch.nn.Module, pre: Callable[..., Any] | None, post: Callable[..., Any] | None) -> None:
        super().__init__()
        self.model = model
        self.pre = pre
        self.post = post
        self.model_parameters = _named_parameters(model, "The model")
        #: The parameters of whichever comes first: `pre`, or else the model.
        self.first_parameters = _named_parameters(pre or model, "--pre")
        #: The names of `post`'s parameters, after the one that takes the result.
        self.post_names: list[str] = []
        if post:
            self.post_names = list(_named_parameters(post, "--post"))[1:]
        #: `binding.parameters` reads this in place of the signature of `forward`.
        self.torchferry_signature = self._joined_signature()

    def _joined_signature(self) -> inspect.Signature:
        positional = []
        keyword_only = []
        for parameter in self.first_parameters.values():
            if parameter.kind == Parameter.KEYWORD_ONLY:
                keyword_only.append(parameter)
            else:
                positional.append(parameter.replace(kind=Parameter.POSITIONAL_OR_KEYWORD))
        # Which of the model's arguments `pre` supplies shows only when it has run, so none of the rest is required.
        for name in dict.fromkeys([*self._further_model_names(), *self.post_names]):
            if name not in self.first_parameters:
                positional.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None))
        return inspect.Signature(positional + keyword_only)

    def _further_model_names(self) -> list[str]:
        return list(self.model_parameters)[1:]

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """Gives the model's modules the paths that they have without this wrapper."""
        for path, module in super().named_modules(*args, **kwargs):
            if path == "model":
                yield "", module
            else:
                yield path.removeprefix("model."), module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.torchferry_signature.bind(*args, **kwargs).arguments
        first_arguments = {name: value for name, value in inputs.items() if name in self.first_parameters}
        model_arguments = {name: inputs[name] for name in self._further_model_names() if name in inputs}
        if self.pre is None:
            model_arguments |= first_arguments
        else:
            model_arguments |= self._as_model_arguments(_call(self.pre, self.first_parameters, first_arguments))
        result = _call(self.model, self.model_parameters, model_arguments)
        if self.post is None:
            return result
        available = model_arguments | inputs
        return self.post(result, **{name: value for name, value in available.items() if name in self.post_names})

    def _as_model_arguments(self, preprocessed: Any) -> dict[str, Any]:
        if isinstance(preprocessed, Mapping):
            return dict(preprocessed)
        if type(preprocessed) is not tuple:  # a named tuple is one argument
            preprocessed = (preprocessed,)
        return dict(zip(self.model_parameters, preprocessed))


def _named_parameters(function: Any, option: str) -> dict[str, Parameter]:
    """The parameters by name, without `*args` and `**kwargs`. A function that has no others is given one, `x`."""
    if not callable(function):
        raise UsageError(f"{option} must be a function, not {type(function).__name__}.")
    if isinstance(function, torch.nn.Module):
        declared = binding.parameters(function)
    else:
        declared = list(inspect.signature(function).parameters.values())
    named = signatures.named(declared) or [Parameter("x", Parameter.POSITIONAL_ONLY)]
    return {parameter.name: parameter for parameter in named}


def _call(function: Callable[..., Any], parameters: Mapping[str, Parameter], arguments: Mapping[str, Any]) -> Any:
    """Passes the first argument by position, as hooks and wrappers of old code often see no keywords."""
    first = next(iter(parameters))
    if first not in arguments or parameters[first].kind == Parameter.KEYWORD_ONLY:
        return function(**arguments)
    keywords = {name: value for name, value in arguments.items() if name != first}
    return function(arguments[first], **keywords)
