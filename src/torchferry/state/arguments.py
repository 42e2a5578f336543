"""Takes the arguments that a model changes off its inputs, as they are state that the caller merely holds.

    cache = DynamicCache()
    for ids in chunks:
        model(ids, past_key_values=cache)       # the input is `ids`, and all that `cache` holds is state

A model may also just use an input as scratch space, by `x.relu_()` or `right -= mean`. So two kinds of argument stay
inputs: the one that holds the first tensor, and an array of floats whose new values owe nothing to the other inputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchferry.core.arrays import Feed
from torchferry.core.errors import InputRejected
from torchferry.options.inputs import Arguments
from torchferry.shapes.axes import Axes
from torchferry.sources import binding, pytree
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.snapshot import Place
from torchferry.verification import probe_values


@dataclass
class _CallWithState(binding.Call):
    """A call that passes the `carried` arguments as they are, where a `Call` would pass copies with other tensors."""

    carried: Collection[str] = ()

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        remaining = iter(tensors)
        items = []
        for name, value in self.values.items():
            if name not in self.carried:
                value = pytree.map_arrays(value, lambda _: next(remaining))
            items.append((name, value))
        return Arguments(tuple(value for _, value in items[: self.positional]), dict(items[self.positional :]))


class ModelWithState(BoundModel):
    """The user's model with only its own inputs. Within one `isolated_run`, its calls follow on from each other."""

    def __init__(self, bound_model: BoundModel, carried: Collection[str]) -> None:
        vars(self).update(vars(bound_model))
        self._first_arguments = bound_model.call.values
        self.call = _CallWithState(**vars(replace(bound_model.call, values=dict(self._first_arguments))))
        self.call.carried = carried
        #: Where the carried arguments are kept between calls.
        self.argument_places = [Place((name,), self.call.values, name) for name in carried]

        is_own = [path[0] not in carried for path in bound_model.paths]
        own = [name for name, kept in zip(bound_model.example, is_own) if kept]
        #: The names that the tensors in the carried arguments had as inputs, by their `id`.
        self.carried_names = {
            id(tensor): name
            for name, tensor in zip(bound_model.example, bound_model.call.arrays_as_given())
            if name not in own
        }
        self.paths = [path for path, kept in zip(bound_model.paths, is_own) if kept]
        self._devices = [device for device, kept in zip(self._devices, is_own) if kept]
        self.example = _only(own, bound_model.example)
        self.samples = [_only(own, feed) for feed in bound_model.samples]
        self.observed_calls = [(_only(own, feed), outputs) for feed, outputs in bound_model.observed_calls]
        self.variables = [name for name in bound_model.variables if name in own]

        axes = bound_model.axes
        self.axes = Axes({name: labels for name, labels in axes.labels.items() if name in own})
        self.axes.example = self.axes.sizes(self.example)
        self.axes.ranges = {label: bounds for label, bounds in axes.ranges.items() if label in self.axes.example}

    @contextlib.contextmanager
    def isolated_run(self) -> Iterator[None]:
        try:
            with super().isolated_run():
                yield
        finally:
            self.call.values.update(self._first_arguments)

    @property
    def device(self) -> torch.device:
        return self._devices[0]


def _only(names: Sequence[str], feed: Feed) -> Feed:
    return {name: feed[name] for name in names}


def carried_arguments(bound_model: BoundModel, changed: Collection[str]) -> list[str]:
    """The parameters that hold state. `changed` names the parameters and the inputs that some call has changed."""
    parameters = {name: path[0] for name, path in zip(bound_model.example, bound_model.paths)}
    changed_parameters = {parameters.get(name, name) for name in changed}
    carried = []
    for parameter, value in bound_model.call.values.items():
        if parameter not in changed_parameters or parameter == bound_model.paths[0][0]:
            continue
        if not pytree.is_array(value) or not _is_scratch_space(bound_model, bound_model.paths.index((parameter,))):
            carried.append(parameter)
    return carried


def _is_scratch_space(bound_model: BoundModel, position: int) -> bool:
    """Whether the input at this position is an array of floats that ends up the same, whatever the others hold."""
    example = bound_model.example
    name = list(example)[position]
    if example[name].dtype.kind != "f" or example[name].size <= 1:
        return False
    extremes = [feed for _, feed in probe_values.extremes(example, np.random.default_rng(5))]
    results = []
    for feed in (example, *extremes):
        tensors = bound_model.tensors(feed | {name: example[name]})
        with contextlib.suppress(InputRejected), bound_model.isolated_run():
            bound_model.invoke(tensors)
            results.append(tensors[position])
    return len(results) > 1 and all(torch.equal(result, results[0]) for result in results)
