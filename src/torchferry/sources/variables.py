"""Makes inputs of the Python numbers that `--variable` names among the arguments.

    forward(x, ratio=0.25)      with `--variable ratio`, the file takes `x` and a 0-d tensor `ratio`

In a `Call`, such a number is held as a 0-d array, so that it is named, varied and fed like any other input. The model
never sees that array. It gets its `item()`, which is a plain number in a plain run, and a symbolic one in a trace.

A Python float has 64 bits, but several targets can be fed no float64. So the input is float32, unless the example
itself shows that this matters, as 0.1 does for `if t == 0.1:`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import InputRejected, UsageError, suggest
from torchferry.options.inputs import Arguments
from torchferry.sources import binding, pytree

_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}
#: How far rounding a variable may move an output, as a share of that output's largest magnitude.
_HARMLESS_CHANGE = 1e-5


def bind(model: torch.nn.Module, inputs: Any, names: Sequence[str] | None) -> binding.Call:
    """Like `binding.bind`, but the named numbers become variables. One that `inputs` lacks gets its default."""
    call = binding.bind(model, inputs)
    if not names:
        return call
    declared = {parameter.name: parameter for parameter in binding.parameters(model)}
    call = _with_defaults(model, call, [declared[name] for name in names if name in declared])

    numbers = {path: leaf for path, leaf in pytree.leaves(call.values, pytree.attributes) if _is_scalar(leaf)}
    arrays = {}
    types = {}
    for name in names:
        for path in _paths_named(name, list(numbers), call.values, declared):
            arrays[path] = _as_array(name, numbers[path], declared.get(path[0]) if len(path) == 1 else None)
            types[path] = type(numbers[path])
    values = pytree.with_leaves(call.values, arrays)
    return replace(call, values=values, variables=types)


def narrow(
    given_types: Mapping[str, type],
    example: Feed,
    expected: Outputs,
    run: Callable[[Feed], Outputs],
    diagnostics: Diagnostics,
) -> tuple[Feed, Outputs]:
    """Returns the example with its Python floats as float32, and its outputs then, unless that changes them.

    A variable that was given as a NumPy scalar or array keeps its dtype.
    """
    names = [name for name, given in given_types.items() if given in (int, float) and example[name].dtype.kind == "f"]
    if not names:
        return example, expected
    listed = ", ".join(names)
    narrowed = example | {name: example[name].astype(np.float32) for name in names}
    with contextlib.suppress(InputRejected):
        outputs = run(narrowed)
        if _are_alike(outputs, expected):
            diagnostics.note(f"The file takes {listed} as float32, and computes the model at the rounded value.")
            return narrowed, outputs
    diagnostics.note(f"The file takes {listed} as float64, since rounding to float32 changes the example's outputs.")
    return example, expected


def _are_alike(outputs: Outputs, expected: Outputs) -> bool:
    for name, array in expected.items():
        scale = np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0)
        if outputs[name].shape != array.shape:
            return False
        if not np.allclose(outputs[name], array, rtol=0, atol=_HARMLESS_CHANGE * scale, equal_nan=True):
            return False
    return True


def _with_defaults(model: torch.nn.Module, call: binding.Call, parameters: Sequence[Parameter]) -> binding.Call:
    defaults = {each.name: each.default for each in parameters if each.name not in call.values}
    items = list(call.values.items())
    args = tuple(value for _, value in items[: call.positional])
    return binding.bind(model, Arguments(args, dict(items[call.positional :]) | defaults))


def _is_scalar(value: Any) -> bool:
    """A 0-d array counts as well. It is how a saved input comes back, and how the user chooses another dtype."""
    return pytree.is_number(value) or (pytree.is_array(value) and value.ndim == 0)


def _paths_named(
    name: str, paths: Sequence[pytree.Path], arguments: Mapping[str, Any], declared: Mapping[str, Parameter]
) -> list[pytree.Path]:
    """A parameter, or a dotted path into one, stands for all the numbers in it. One number also has its own name."""
    inside = [path for path in paths if name in pytree.dotted_prefixes(path)]
    if inside:
        return inside
    if name in arguments:
        if pytree.is_array(arguments[name]):
            raise UsageError(f"--variable names '{name}', which is a tensor.", hint="That is an input anyway.")
        raise UsageError(
            f"--variable names '{name}', which is no number but {type(arguments[name]).__name__}.",
            hint="Only a number can become an input. For anything else, convert a file for each value that you need.",
        )
    by_name = dict(zip(pytree.unique_names(paths, "input"), paths))
    if name not in by_name:
        hint = suggest(name, dict.fromkeys([*by_name, *declared]))
        raise UsageError(f"--variable names '{name}', which is not among the arguments.", hint=hint)
    return [by_name[name]]


def _as_array(name: str, number: Any, parameter: Parameter | None) -> Any:
    if pytree.is_array(number):
        return number
    if isinstance(number, np.generic):
        return np.asarray(number)
    kind = next(kind for kind in _DTYPES if isinstance(number, kind))
    if kind is int and parameter is not None and _is_declared_float(parameter):
        kind = float
    try:
        return np.asarray(number, _DTYPES[kind])
    except OverflowError:
        raise UsageError(f"The variable '{name}' is too large for int64.") from None


def _is_declared_float(parameter: Parameter) -> bool:
    """As in `ratio: float = 1`, where an integer input would be of no use."""
    return parameter.annotation in (float, "float", float | None, "float | None") or type(parameter.default) is float
