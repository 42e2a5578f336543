"""Matches what the user passed to the parameters of `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchferry.core.errors import UsageError, suggest
from torchferry.core.request import Arguments
from torchferry.shapes.axes import Axes
from torchferry.sources import pytree

Parameter = inspect.Parameter


@dataclass
class Call:
    """Arguments by name, in forward's order. The first `positional` of them are passed without their names."""

    values: dict[str, Any]
    positional: int

    def tensors(self) -> list[tuple[pytree.Path, torch.Tensor]]:
        found = pytree.arrays(self.values)
        return [
            (path, leaf.detach() if torch.is_tensor(leaf) else torch.from_numpy(leaf.copy())) for path, leaf in found
        ]

    def constants(self) -> list[tuple[pytree.Path, Any]]:
        return [
            (path, leaf) for path, leaf in pytree.leaves(self.values, pytree.attributes) if not pytree.is_array(leaf)
        ]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        supply = iter(tensors)
        items = list(pytree.rebuilt(self.values, lambda _: next(supply)).items())
        return Arguments(tuple(value for _, value in items[: self.positional]), dict(items[self.positional :]))


def parameters(model: torch.nn.Module) -> list[Parameter]:
    if isinstance(model, torch.jit.ScriptModule):
        return [
            Parameter(
                arg.name, Parameter.POSITIONAL_OR_KEYWORD, default=None if arg.has_default_value() else Parameter.empty
            )
            for arg in model.forward.schema.arguments[1:]
        ]
    return list((vars(model).get("torchferry_signature") or inspect.signature(model.forward)).parameters.values())


def bind(model: torch.nn.Module, inputs: Any) -> Call:
    declared = parameters(model)
    ordered = [p for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    rest = next((p.name for p in declared if p.kind == p.VAR_POSITIONAL), None)
    usage = f"forward takes: {', '.join(p.name for p in declared) or 'no arguments'}."
    given = _arguments(inputs, sum(p.default is p.empty for p in ordered))

    if len(given.args) > len(ordered) and rest is None:
        raise UsageError(
            f"{len(given.args)} positional inputs were given, but forward takes {len(ordered)}.", hint=usage
        )
    labels = [p.name for p in ordered] + [f"{rest}_{index}" for index in range(len(given.args))]
    values = dict(zip(labels, given.args))
    for name in given.kwargs:
        if name in values:
            raise UsageError(f"The input '{name}' was given twice.", hint=usage)
        if name not in [p.name for p in named] and all(p.kind != p.VAR_KEYWORD for p in declared):
            hint = f"{suggest(str(name), [p.name for p in named])} To pass a dict as one argument, put it in a tuple."
            raise UsageError(f"forward has no parameter '{name}'.", hint=hint)
    values |= {p.name: given.kwargs[p.name] for p in named if p.name in given.kwargs} | given.kwargs
    if missing := [p.name for p in named if p.default is p.empty and p.name not in values]:
        raise UsageError(f"forward needs '{missing[0]}', and no input of that name was given.", hint=usage)
    # What can be positional is, as hooks and wrappers of old code often see no keyword arguments.
    leading = [p for p, name in zip(ordered, values) if p.name == name and p.default is p.empty]
    return Call(values, max(len(given.args), len(leading)))


def from_feed(model: torch.nn.Module, feed: Mapping[str, Any]) -> Any:
    """A file's inputs as arguments: by name where forward has them all, else in order."""
    return dict(feed) if feed.keys() <= {p.name for p in parameters(model)} else tuple(feed.values())


def _arguments(inputs: Any, required: int) -> Arguments:
    if isinstance(inputs, Arguments):
        return inputs
    if isinstance(inputs, Mapping):
        return Arguments((), dict(inputs))
    named = hasattr(inputs, "_fields")
    if (isinstance(inputs, tuple) and not named) or (isinstance(inputs, list | tuple) and required > 1):
        return Arguments(tuple(inputs), {})
    return Arguments((inputs,), {})


def choose_names(defaults: list[str], given: Sequence[str] | None, kind: str, taken: Sequence[str] = ()) -> list[str]:
    """The user's names, and the default ones for the tensors past the end of those."""
    given = [given] if isinstance(given, str) else list(given or [])
    if len(given) > len(defaults):
        raise UsageError(f"{len(given)} {kind} names were given, but there are {len(defaults)}: {', '.join(defaults)}.")
    names = given + defaults[len(given) :]
    for index, name in enumerate(names):
        if not isinstance(name, str) or not name or name in [*taken, *names[:index]]:
            raise UsageError(f"Each input and output needs a name of its own; {name!r} cannot be one.")
    return names


def bind_axes(
    tensors: Mapping[str, torch.Tensor],
    paths: Sequence[pytree.Path],
    dynamic: Mapping[str, Any] | None,
    ranges: Mapping[str, tuple[int, int]] | None,
) -> Axes:
    owners: dict[str, list[str]] = {}
    for name, path in zip(tensors, paths):
        owners.setdefault(path[0], []).append(name)
    owners |= {name: [name] for name in tensors}
    if not isinstance(dynamic, Mapping | None):
        raise UsageError("`dynamic` must be a dict.", hint='For example: {"x": {0: "batch"}}.')
    axes = Axes()
    # What is said of a container comes first, so that what is said of one tensor in it wins.
    for key, labels in sorted((dynamic or {}).items(), key=lambda item: item[0] in tensors):
        if key not in owners:
            raise UsageError(f"`dynamic` names '{key}', which is no tensor input.", hint=suggest(str(key), owners))
        for index, label in _labels(key, labels).items():
            fitting = [name for name in owners[key] if -tensors[name].dim() <= index < tensors[name].dim()]
            if not fitting:
                rank = max(tensors[name].dim() for name in owners[key])
                raise UsageError(f"`dynamic` names axis {index} of '{key}', which has only {rank} axes.")
            for name in fitting:
                axes.labels.setdefault(name, {})[index % tensors[name].dim()] = label
    axes.labels = {name: dict(sorted(axes.labels[name].items())) for name in tensors if name in axes.labels}
    axes.example = axes.sizes(tensors)
    axes.restrict(ranges)
    return axes


def _labels(key: str, labels: Any) -> dict[int, str]:
    if isinstance(labels, list | tuple) and all(isinstance(index, int) for index in labels):
        return {index: f"{key}_axis_{index}" for index in labels}
    if isinstance(labels, Mapping) and all(isinstance(i, int) and isinstance(n, str) and n for i, n in labels.items()):
        return dict(labels)
    raise UsageError(
        f"`dynamic` for '{key}' must map axes to names, not {labels!r}.", hint='For example: {0: "batch"}.'
    )
