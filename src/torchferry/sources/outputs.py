"""Decides which parts of a model's result are the file's outputs, and names them.

    return {"boxes": boxes, "features": [a, b], "steps": 3}

By default the outputs are the tensors: `boxes`, `features_0` and `features_1`. `--keep-outputs` chooses among those,
and may name the number `steps` too, which becomes a 0-d tensor. A kept part is found by its path in every later
result, so the rest of the result may have any form, and may change its form from one input to the next.

A number may also stand in for a 0-d tensor of the example, as in `return errors.mean() if len(errors) else 0`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, list_briefly, suggest
from torchferry.options.inputs import InputOptions
from torchferry.sources import binding, pytree, result_form

#: The dtype of an output that is a Python number.
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


@dataclass(frozen=True)
class Part:
    """A part of the result that can be an output."""

    path: pytree.Path
    #: `bool`, `int` or `float` if it is a number for the example. None if it is a tensor or an array.
    number_type: type | None
    #: Its dtype, if it is a 0-d tensor for the example.
    scalar_dtype: torch.dtype | None = None

    def tensor_in(self, result: Any) -> torch.Tensor:
        """Finds this part in a result. Under the tracer, a number that is symbolic stays so."""
        value = self._find(result)
        if not pytree.is_number(value):
            if value is None or isinstance(value, str | Mapping | list | tuple):
                raise self._changed_form(type(value).__name__)
            return value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
        kind = _number_type(value)
        dtype = self.scalar_dtype if self.number_type is None else _NUMBER_DTYPES[self.number_type]
        if dtype is None or not torch.can_cast(_NUMBER_DTYPES[kind], dtype):
            raise self._changed_form(kind.__name__)
        if isinstance(value, np.generic):
            value = value.item()
        return torch.scalar_tensor(value, dtype=dtype)

    def _find(self, result: Any) -> Any:
        value = result
        for key in self.path:
            items = dict(pytree.attributes(value) or ())
            if key in items:
                value = items[key]
            elif isinstance(value, torch.Tensor) and isinstance(key, int):
                value = value[key]  # Some models return a list of rows for most inputs, and one tensor for the others.
            else:
                raise self._changed_form("missing")
        return value

    def _changed_form(self, found: str) -> ConversionError:
        expected = "a tensor" if self.number_type is None else self.number_type.__name__
        return ConversionError(
            f"{result_form.describe_path(self.path)} is {expected} for the example, and {found} for another input.",
            hint="A file's outputs have fixed types. Leave this one out of --keep-outputs, or convert it in --post.",
        )


@dataclass(frozen=True)
class OutputSelection:
    """The file's outputs. The `BoundModel` makes this from the example's result, and owns it."""

    names: list[str]
    parts: list[Part]
    #: Whether `--keep-outputs` chose the parts. Otherwise they are all the tensors of the example's result.
    is_chosen: bool
    #: The containers around the outputs in the example's result.
    form: result_form.Form = field(default_factory=dict)

    def apply(self, result: Any) -> Any:
        """The result without what was not kept."""
        if self.is_chosen or self._has_numbers_for_tensors(result):
            return [part.tensor_in(result) for part in self.parts]
        return result

    def _has_numbers_for_tensors(self, result: Any) -> bool:
        """Whether the result lacks some tensors, and has a number in the place of each."""
        missing = len(self.parts) - len(list(pytree.output_tensors(result)))
        if missing <= 0:
            return False
        leaves = dict(pytree.leaves(result))
        scalars = [leaves.get(part.path) for part in self.parts if part.scalar_dtype is not None]
        return sum(map(pytree.is_number, scalars)) == missing


def select(result: Any, given: InputOptions, input_names: Sequence[str], diagnostics: Diagnostics) -> OutputSelection:
    """Applies the user's options to the example's result, and warns of what is dropped without their asking."""
    tensor_paths = [path for path, _ in pytree.output_tensors(result)]
    tensor_names = pytree.unique_names(tensor_paths, "output", input_names)
    tensor_names = binding.choose_names(tensor_names, given.model_output_names, "output", input_names)
    parts = _named_parts(result, dict(zip(tensor_paths, tensor_names)), input_names)

    if given.keep_outputs is None:
        if not tensor_paths:
            hint = f"To make an output of a number, pass --keep-outputs {','.join(parts)}." if parts else None
            raise UsageError(f"The model returns no tensor, but {type(result).__name__}.", hint=hint)
        _warn_of_dropped(result, tensor_paths, parts, diagnostics)
        names = binding.choose_names(tensor_names, given.output_names, "output", input_names)
        tensors = [_part(path, tensor) for path, tensor in pytree.output_tensors(result)]
        return OutputSelection(names, tensors, is_chosen=False, form=result_form.describe(result, tensor_paths))

    new_names = given.output_names or []
    if any(key in new_names and key not in parts for key in given.keep_outputs):
        # The user chooses by the names that they gave, so those are for all the model's outputs.
        renamed = binding.choose_names(tensor_names, new_names, "output", input_names)
        parts = _named_parts(result, dict(zip(tensor_paths, renamed)), input_names)
        new_names = []
    kept = list(dict.fromkeys(name for key in given.keep_outputs for name in _names_for(key, parts)))
    if not kept:
        raise UsageError("--keep-outputs names no output.", hint=_list_parts(parts))
    names = binding.choose_names(kept, new_names, "output", input_names)
    form = result_form.describe(result, [parts[name].path for name in kept])
    return OutputSelection(names, [parts[name] for name in kept], is_chosen=True, form=form)


def _named_parts(result: Any, tensor_names: Mapping[pytree.Path, str], input_names: Sequence[str]) -> dict[str, Part]:
    """The tensors, arrays and numbers of a result, in its order. The tensors keep the names that they have anyway."""
    found = dict(pytree.leaves(result))
    if not tensor_names.keys() <= found.keys():  # The tensors are inside plain objects.
        found = dict(pytree.leaves(result, pytree.attributes))
    found = {path: leaf for path, leaf in found.items() if pytree.is_array(leaf) or pytree.is_number(leaf)}

    taken = [*input_names, *tensor_names.values()]
    parts = {}
    for (path, leaf), name in zip(found.items(), pytree.unique_names(list(found), "output", input_names)):
        if path in tensor_names:
            name = tensor_names[path]
        else:
            while name in taken or name in parts:
                name += "_out"
        parts[name] = _part(path, leaf)
    return parts


def _part(path: pytree.Path, leaf: Any) -> Part:
    if pytree.is_number(leaf):
        return Part(path, _number_type(leaf))
    if isinstance(leaf, torch.Tensor) and leaf.dim() == 0:
        return Part(path, None, leaf.dtype)
    return Part(path, None)


def _names_for(key: str | int, parts: Mapping[str, Part]) -> list[str]:
    """Reads one item of `--keep-outputs`: a name, a position, a dotted path, or a container, for all its tensors."""
    if isinstance(key, str) and key in parts:
        return [key]
    if isinstance(key, int) or key.removeprefix("-").isdecimal():
        if not -len(parts) <= int(key) < len(parts):
            raise UsageError(f"--keep-outputs names position {key}, and there is none.", hint=_list_parts(parts))
        return [list(parts)[int(key)]]
    by_path = [name for name, part in parts.items() if pytree.dotted_prefixes(part.path)[-1:] == [key]]
    if by_path:
        return by_path
    tensors = {name: part.path for name, part in parts.items() if part.number_type is None}
    inside = [name for name, path in tensors.items() if key in path or key in pytree.dotted_prefixes(path)]
    if not inside:
        hint = suggest(key, parts) if parts else None
        raise UsageError(f"--keep-outputs names '{key}', which the model does not return.", hint=hint)
    return inside


def _list_parts(parts: Mapping[str, Part]) -> str:
    return f"The model returns: {list_briefly(parts) or 'no tensor and no number'}."


def _warn_of_dropped(
    result: Any, tensor_paths: Sequence[pytree.Path], parts: Mapping[str, Part], diagnostics: Diagnostics
) -> None:
    names = {part.path: name for name, part in parts.items()}
    for path, leaf in pytree.leaves(result):
        holds_output = any(tensor_path[: len(path)] == path for tensor_path in tensor_paths)
        if leaf is None or holds_output:
            continue
        warning = f"{result_form.describe_path(path)} is no tensor but {type(leaf).__name__}, so it is not an output."
        if path in names:
            warning += f" To make it one, list {names[path]} in --keep-outputs."
        diagnostics.warn(warning)


def _number_type(number: Any) -> type:
    if isinstance(number, bool | np.bool_):
        return bool
    return int if isinstance(number, int | np.integer) else float
