"""Reads the user's further inputs (`--sample`), and checks that a file made from the example can be fed them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.errors import MissingArgumentsError, UsageError
from torchferry.core.interface import describe_shape
from torchferry.sources import binding, pytree, variables
from torchferry.sources.file_tensors import describe_array

if TYPE_CHECKING:
    from torchferry.sources.bound_model import BoundModel


def read_sample(bound_model: BoundModel, number: int, sample: Any) -> Feed:
    """Turns a sample into a feed, and checks that the file will take it. `number` is for messages."""
    if _is_feed(bound_model, sample):
        feed = bound_model.as_feed([sample[name] for name in bound_model.example])
    else:
        call = _bind_sample(bound_model, number, sample)
        _check_constants(bound_model, number, call)
        feed = bound_model.as_feed([tensor for _, tensor in call.tensors()])
    for name, array in feed.items():
        _check_shape_and_dtype(bound_model, number, name, array)
    for label, size in bound_model.axes.sizes(feed).items():
        low, high = bound_model.axes.bounds(label)
        if not low <= size <= high:
            raise UsageError(f"Sample {number} has {label}={size}, outside the range of that axis.")
    return feed


def _is_feed(bound_model: BoundModel, sample: Any) -> bool:
    """Whether it holds arrays under the file's input names, as a .npz does."""
    if not isinstance(sample, Mapping) or set(sample) != set(bound_model.example):
        return False
    return all(map(pytree.is_array, sample.values()))


def _bind_sample(bound_model: BoundModel, number: int, sample: Any) -> binding.Call:
    try:
        call = variables.bind(bound_model.model, sample, bound_model.given.variables)
    except MissingArgumentsError as error:  # its own hint is about the example
        raise UsageError(f"Sample {number}: {error.message}", hint="A sample has the example's form.") from error
    except UsageError as error:
        raise UsageError(f"Sample {number}: {error.message}", hint=error.hint) from error
    if [path for path, _ in call.tensors()] != bound_model.paths:
        names = ", ".join(bound_model.example)
        raise UsageError(f"Sample {number} must hold the same tensors as the example: {names}.")
    return call


def _check_constants(bound_model: BoundModel, number: int, call: binding.Call) -> None:
    """A sample cannot change a number or a string among the arguments, as the file holds the example's."""
    in_example = dict(bound_model.call.constants())
    for path, value in call.constants():
        if isinstance(value, int | float | str | None) and value != in_example.get(path, value):
            raise UsageError(
                f"Sample {number} has {path[0]}={value!r}, but the file holds the example's {in_example[path]!r}.",
                hint="Only tensors become inputs of a file, and the numbers that --variable names.",
            )


def _check_shape_and_dtype(bound_model: BoundModel, number: int, name: str, array: np.ndarray) -> None:
    example = bound_model.example[name]
    # A dynamic axis is given as its label, and takes any size.
    declared = bound_model.axes.shape(name, example.shape, {label: label for label in bound_model.axes.example})
    sizes_fit = all(isinstance(wanted, str) or wanted == size for wanted, size in zip(declared, array.shape))
    if array.ndim != len(declared) or not sizes_fit or array.dtype != example.dtype:
        raise UsageError(
            f"In sample {number}, '{name}' is {describe_array(array)}, but the "
            f"file takes {describe_shape(declared)} {example.dtype}.",
            hint="Samples have the example's dtypes, and differ from it only on dynamic axes.",
        )
