"""Matches what the user passed to the parameters of `forward`, and their `dynamic` option to its tensors.

The user may give a tensor, a tuple, a list, a dict by name, or `Arguments`. For `forward(self, x, sigma, mode="a")`,
both `(image, 0.1)` and `{"sigma": 0.1, "x": image}` become `Call({"x": image, "sigma": 0.1}, positional=2)`.
The tensors in a `Call` become the file's inputs, and everything else in it is a constant of the file.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from torchferry.core.errors import MissingArgumentsError, UsageError, suggest
from torchferry.options.inputs import Arguments
from torchferry.shapes.axes import Axes
from torchferry.sources import dotted_inputs, pytree, signatures
from torchferry.sources.wrappers import unwrapped

_SHAPE_HELP = "A SHAPE is written as 1x3x224x224 or 2x16:int64. An image, a .npy file or a literal can take its place."


@dataclass
class Call:
    """The arguments of one call of a model."""

    #: The arguments by name, in the order of `forward`'s parameters.
    values: dict[str, Any]
    #: How many of them, from the first on, are passed by position.
    positional: int
    #: The paths of the 0-d arrays that stand for Python numbers, with the types that were given. See `variables`.
    variables: Mapping[pytree.Path, type] = field(default_factory=dict)

    def tensors(self) -> list[tuple[pytree.Path, torch.Tensor]]:
        """Each tensor or NumPy array in the arguments, as a tensor. A path starts with the parameter's name."""
        return [(path, _as_tensor(array)) for path, array in pytree.arrays(self.values)]

    def arrays_as_given(self) -> list[torch.Tensor | np.ndarray]:
        """The user's own objects, in the order of `tensors()`, which detaches them."""
        return [array for _, array in pytree.arrays(self.values)]

    def constants(self) -> list[tuple[pytree.Path, Any]]:
        """The leaves of the arguments that are no arrays."""
        leaves = pytree.leaves(self.values, pytree.attributes)
        return [(path, leaf) for path, leaf in leaves if not pytree.is_array(leaf)]

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        """The same arguments with other tensors in them, which are given in the order of `tensors()`."""
        remaining = iter(tensors)
        items = list(pytree.map_arrays(self.values, lambda _: next(remaining)).items())
        args = tuple(value for _, value in items[: self.positional])
        return Arguments(args=args, kwargs=dict(items[self.positional :]))


def _as_tensor(array: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array.copy())
    return array.detach()


def parameters(model: torch.nn.Module) -> list[Parameter]:
    """The parameters of the model's `forward`, without `self`. For a scripted model, every default is given as None."""
    if isinstance(model, torch.jit.ScriptModule):
        return _scripted_parameters(model, default=None)
    signature = _declared_signature(model) or inspect.signature(model.forward)
    return list(signature.parameters.values())


def _scripted_parameters(model: torch.jit.ScriptModule, default: Any) -> list[Parameter]:
    found = []
    for argument in model.forward.schema.arguments[1:]:
        parameter = Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD)
        if argument.has_default_value():
            parameter = parameter.replace(default=default)
        found.append(parameter)
    return found


def _declared_signature(model: torch.nn.Module) -> inspect.Signature | None:
    """The signature that a wrapper of ours declares, as its own `forward` takes anything."""
    return vars(model).get("torchferry_signature")


def bind(model: torch.nn.Module, inputs: Any) -> Call:
    """Gives each input its parameter's name. Raises `MissingArgumentsError` if a required parameter gets none."""
    declared = parameters(model)
    positional = signatures.positional(declared)
    given = _as_arguments(inputs, required=len(signatures.required_names(positional)))

    values = _name_positional_inputs(given.args, declared)
    names = [parameter.name for parameter in signatures.named(declared)]
    keywords = dotted_inputs.nest(given.kwargs, names)
    _check_keywords(keywords, values, declared)
    values |= {name: keywords[name] for name in names if name in keywords}
    values |= keywords  # those that only **kwargs takes come last

    missing = [name for name in signatures.required_names(declared) if name not in values]
    if missing:
        raise _missing_inputs_error(model, missing)

    # Required arguments go by position where they can, as hooks and wrappers of old code often see no keywords.
    required_in_place = sum(
        parameter.name == name and parameter.default is Parameter.empty for parameter, name in zip(positional, values)
    )
    return Call(values, max(len(given.args), required_in_place))


def _as_arguments(inputs: Any, required: int) -> Arguments:
    """Decides whether `inputs` is one argument or several. `required` counts the required positional parameters.

    A plain tuple always holds several. A list or a named tuple does only if `forward` needs more than one.
    """
    if isinstance(inputs, Arguments):
        return inputs
    if isinstance(inputs, Mapping):
        return Arguments(args=(), kwargs=dict(inputs))
    is_plain_tuple = isinstance(inputs, tuple) and not pytree.is_named_tuple(inputs)
    if is_plain_tuple or (isinstance(inputs, list | tuple) and required > 1):
        return Arguments(args=tuple(inputs), kwargs={})
    return Arguments(args=(inputs,), kwargs={})


def _name_positional_inputs(args: Sequence[Any], declared: Sequence[Parameter]) -> dict[str, Any]:
    """The inputs that go to `*args` are named `args_0`, `args_1` and so on."""
    names = [parameter.name for parameter in signatures.positional(declared)]
    for parameter in declared:
        if parameter.kind == Parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{index}" for index in range(len(args))]
    if len(args) > len(names):
        message = f"{len(args)} positional inputs were given, but forward takes {len(names)}."
        raise UsageError(message, hint=_list_parameters(declared))
    return dict(zip(names, args))


def _check_keywords(kwargs: Mapping[str, Any], by_position: Mapping[str, Any], declared: Sequence[Parameter]) -> None:
    known = [parameter.name for parameter in signatures.named(declared)]
    for name in kwargs:
        if name in by_position:
            raise UsageError(f"The input '{name}' was given twice.", hint=_list_parameters(declared))
        if name not in known and not signatures.takes_any_keyword(declared):
            parameter = str(name).partition(".")[0]
            hint = (
                f"{suggest(parameter, known)} To pass a dict as one argument, put it in a tuple, "
                "or name each item as PARAMETER.KEY."
            )
            raise UsageError(f"forward has no parameter '{parameter}'.", hint=hint)


def _list_parameters(declared: Sequence[Parameter]) -> str:
    names = ", ".join(parameter.name for parameter in declared)
    return f"forward takes: {names or 'no arguments'}."


def no_example_error(model: torch.nn.Module) -> MissingArgumentsError:
    """The error for a model that brings no example input, when the user has given none either.

    It asks for the required parameters of `forward`. If there are none, it asks for one positional input.
    """
    model = unwrapped(model)
    required = signatures.required_names(parameters(model))
    if required:
        flags = signatures.flags_for("--input", required, "SHAPE")
        needed = signatures.quote_names(required)
    else:
        flags = ["--input", "SHAPE"]
        needed = "at least one tensor"
    message = f"This model brings no example input. {_describe_forward(model)} needs {needed}."
    return MissingArgumentsError(message, _hint_to_add(flags), flags)


def _missing_inputs_error(model: torch.nn.Module, missing: Sequence[str]) -> MissingArgumentsError:
    flags = signatures.flags_for("--input", missing, "SHAPE")
    message = f"An input is missing: {_describe_forward(model)} needs {signatures.quote_names(missing)}."
    return MissingArgumentsError(message, _hint_to_add(flags), flags)


def _hint_to_add(flags: Sequence[str]) -> str:
    return f"Add {' '.join(flags)}. {_SHAPE_HELP}"


def _describe_forward(model: torch.nn.Module) -> str:
    """The signature that the inputs must fit, such as `FFDNet.forward(x, noise_sigma)`."""
    if isinstance(model, torch.jit.ScriptModule):
        return signatures.describe(f"{model.original_name}.forward", _scripted_parameters(model, default=...))
    if _declared_signature(model):  # the user's own class has another signature
        return signatures.describe(vars(model).get("torchferry_name", "forward"), parameters(model))
    return signatures.describe(f"{type(model).__name__}.forward", parameters(model))


def inputs_from_feed(model: torch.nn.Module, feed: Mapping[str, Any]) -> dict[str, Any] | tuple[Any, ...]:
    """Turns a file's inputs into the model's: by name if `forward` has all the names, and else by position."""
    if feed.keys() <= {parameter.name for parameter in parameters(model)}:
        return dict(feed)
    return tuple(feed.values())


def choose_names(defaults: list[str], given: Sequence[str] | None, kind: str, taken: Sequence[str] = ()) -> list[str]:
    """The names of a file's inputs or outputs: the user's, and then the defaults for the tensors that are left.

    `kind` is "input" or "output", for messages. No name may be among `taken`.
    """
    if isinstance(given, str):
        given = [given]
    given = list(given or [])
    if len(given) > len(defaults):
        raise UsageError(f"{len(given)} {kind} names were given, but there are {len(defaults)}: {', '.join(defaults)}.")
    names = given + defaults[len(given) :]
    for index, name in enumerate(names):
        if not isinstance(name, str) or not name or name in taken or name in names[:index]:
            raise UsageError(f"Each input and output needs a name of its own; {name!r} cannot be one.")
    return names


def bind_axes(
    tensors: Mapping[str, torch.Tensor],
    paths: Sequence[pytree.Path],
    dynamic: Mapping[str, Any] | str | None,
    ranges: Mapping[str, tuple[int, int]] | None,
) -> Axes:
    """Reads the user's `dynamic` and `ranges` options. `paths` says where each of `tensors` is in the arguments.

    A key of `dynamic` is the name of one input, or that of a parameter, which stands for all the tensors in it. So does
    a dotted path into a parameter, such as `data.left`.
    """
    if not isinstance(dynamic, Mapping | None):
        raise UsageError('`dynamic` must be a dict, or "auto".', hint='For example: {"x": {0: "batch"}}.')
    inputs_by_key = _inputs_by_key(list(tensors), paths)
    labels: dict[str, dict[int, str]] = {}
    # What is said of a container comes first, so that what is said of one tensor in it wins.
    for key, declaration in sorted((dynamic or {}).items(), key=lambda item: _depth(item[0], tensors)):
        if key not in inputs_by_key:
            hint = suggest(str(key), inputs_by_key)
            raise UsageError(f"`dynamic` names '{key}', which is no tensor input.", hint=hint)
        ranks = {name: tensors[name].dim() for name in inputs_by_key[key]}
        for axis, label in axis_labels(key, declaration).items():
            names_with_axis = [name for name, rank in ranks.items() if -rank <= axis < rank]
            if not names_with_axis:
                raise UsageError(f"`dynamic` names axis {axis} of '{key}', which has only {max(ranks.values())} axes.")
            for name in names_with_axis:
                labels.setdefault(name, {})[axis % ranks[name]] = label

    axes = Axes()
    axes.labels = {name: dict(sorted(labels[name].items())) for name in tensors if name in labels}
    axes.example = axes.sizes(tensors)
    axes.restrict(ranges)
    return axes


def _depth(key: str, input_names: Collection[str]) -> tuple[bool, int]:
    return key in input_names, str(key).count(".")


def _inputs_by_key(names: Sequence[str], paths: Sequence[pytree.Path]) -> dict[str, list[str]]:
    """Maps each possible key of `dynamic` to the inputs that it means. An input's name wins over a parameter's."""
    inputs: dict[str, list[str]] = {}
    for name, path in zip(names, paths):
        for key in pytree.dotted_prefixes(path):
            inputs.setdefault(key, []).append(name)
    for name in names:
        inputs[name] = [name]
    return inputs


def axis_labels(key: str, declaration: Any) -> dict[int, str]:
    """Reads one value of `dynamic`: `{0: "batch"}`, or a list of axes, which get default labels."""
    if isinstance(declaration, list | tuple) and all(isinstance(axis, int) for axis in declaration):
        return {axis: f"{key}_axis_{axis}" for axis in declaration}
    if isinstance(declaration, Mapping) and all(
        isinstance(axis, int) and isinstance(label, str) and label for axis, label in declaration.items()
    ):
        return dict(declaration)
    raise UsageError(
        f"`dynamic` for '{key}' must map axes to names, not {declaration!r}.", hint='For example: {0: "batch"}.'
    )
