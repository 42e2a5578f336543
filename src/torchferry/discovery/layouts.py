"""The keys and shapes of a state dict, and how far two of them are apart.

The search climbs down `Misfit.distance`, so that must fall with each argument that is put right. Comparing keys alone
does not do that: with a wrong depth, the last layer is `body.28` here and `body.22` there, and a right width shows in
neither. So keys are also compared as patterns, with their numbers left out (`body.#.weight`).
"""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchferry.compat import torch_private
from torchferry.core.errors import list_briefly
from torchferry.core.interface import describe_shape
from torchferry.sources.models import state_dicts
from torchferry.sources.models.checkpoints import without_wrappers

Shape = tuple[int, ...]


class Feature(NamedTuple):
    """One number in a layout that an argument may control: a size of a tensor, or how many layers there are."""

    name: str
    #: An axis of the tensor `name`, or one of the two constants below.
    axis: int


#: How many keys have the pattern `name`, and the highest number among the children of the container `name`.
_COUNT = -1
_LAST_INDEX = -2


@functools.lru_cache(maxsize=100_000)
def pattern_of(key: str) -> str:
    return re.sub(r"\d+", "#", key)


@dataclass(frozen=True)
class Layout:
    """What a model and its checkpoint have in common, if they belong together."""

    shapes: Mapping[str, Shape]
    #: The paths of all modules, also of those without weights. `torch.save(model.state_dict())` stores them, and so
    #: tells apart two classes with the same weights. Empty if the checkpoint has lost them.
    layers: frozenset[str]

    @classmethod
    def of(cls, state: Mapping[str, Any], layers: Iterable[str]) -> Layout:
        shapes = {}
        for key, value in state.items():
            if torch.is_tensor(value) and not state_dicts.is_counter(key):
                shapes[without_wrappers(key)] = tuple(value.shape)
        return cls(shapes, frozenset(without_wrappers(f"{path}.").removesuffix(".") for path in layers))

    @classmethod
    def of_model(cls, model: torch.nn.Module, saved: Layout) -> Layout:
        """Lazy layers take the saved shapes. Tied weights, which safetensors stores once, count under that name."""
        state = model.state_dict(keep_vars=True)
        stored = {id(value) for key, value in state.items() if without_wrappers(key) in saved.shapes}
        tensors = {}
        for key, value in state.items():
            saved_shape = saved.shapes.get(without_wrappers(key))
            if torch.nn.parameter.is_lazy(value):
                tensors[key] = torch.empty(saved_shape or (), device="meta")
            elif saved_shape is not None or id(value) not in stored:
                tensors[key] = value
        return cls.of(tensors, torch_private.layer_versions(state))

    @functools.cached_property
    def names(self) -> set[str]:
        """All that stands between the dots of the keys, without numbers."""
        return {name for pattern in self.patterns for name in pattern.split(".")} - {"#"}

    @functools.cached_property
    def layer_names(self) -> set[str]:
        return {name for path in self.layers for name in pattern_of(path).split(".")} - {"#"}

    @functools.cached_property
    def patterns(self) -> collections.Counter[str]:
        return collections.Counter(map(pattern_of, self.shapes))

    @functools.cached_property
    def shaped_patterns(self) -> collections.Counter[tuple[str, Shape]]:
        return collections.Counter((pattern_of(key), shape) for key, shape in self.shapes.items())

    @functools.cached_property
    def features(self) -> dict[Feature, int]:
        features = {Feature(pattern, _COUNT): count for pattern, count in self.patterns.items()}
        for key, shape in self.shapes.items():
            for axis, size in enumerate(shape):
                features[Feature(key, axis)] = size
            for number in re.finditer(r"\d+", key):
                container = Feature(key[: number.start()], _LAST_INDEX)
                features[container] = max(features.get(container, 0), int(number[0]) + 1)
        return features

    def differences(self, other: Layout) -> dict[Feature, tuple[int, int]]:
        """The features that both have with other values, each with ours and then theirs."""
        theirs = other.features
        return {name: (size, theirs[name]) for name, size in self.features.items() if theirs.get(name, size) != size}


class Misfit:
    """How a model's layout differs from the saved one."""

    def __init__(self, built: Layout, saved: Layout) -> None:
        self._built = built
        self._saved = saved
        self.only_in_model = [key for key in built.shapes if key not in saved.shapes]
        self.only_in_checkpoint = [key for key in saved.shapes if key not in built.shapes]
        self.misshapen = [key for key, shape in built.shapes.items() if _differ(shape, saved.shapes.get(key, shape))]
        self.other_layers = sorted(built.layers ^ saved.layers) if saved.layers else []
        self.key_count = len(self.only_in_model) + len(self.only_in_checkpoint) + len(self.misshapen)
        #: Less is nearer. The layers without weights only break ties.
        self.distance = (self._weights_distance(), len(self.other_layers))

    @property
    def fits(self) -> bool:
        return not self.key_count

    @property
    def has_same_keys(self) -> bool:
        return not self.only_in_model and not self.only_in_checkpoint

    def describe(self) -> str:
        shapes = [
            f"{key} is {describe_shape(self._saved.shapes[key])}, not {describe_shape(self._built.shapes[key])}"
            for key in self.misshapen
        ]
        kinds = {"only the checkpoint has ": self.only_in_checkpoint, "only the model has ": self.only_in_model}
        kinds["the checkpoint's "] = shapes
        return "; ".join(start + list_briefly(keys, 3) for start, keys in kinds.items() if keys)

    def _weights_distance(self) -> float:
        if self.fits:
            return 0
        built = self._built
        saved = self._saved
        distance = float(len(self.only_in_model) + len(self.only_in_checkpoint))
        distance += sum(_shape_distance(built.shapes[key], saved.shapes[key]) for key in self.misshapen)
        distance += _unshared(built.patterns, saved.patterns)
        distance += _unshared(built.shaped_patterns, saved.shaped_patterns) / 4
        return round(distance, 6)


def _differ(first: Shape, second: Shape) -> bool:
    """Old releases of torch saved a scalar with the shape [1]."""
    return first != second and {first, second} != {(), (1,)}


def _unshared(first: collections.Counter[Any], second: collections.Counter[Any]) -> int:
    return (first - second).total() + (second - first).total()


def _shape_distance(first: Shape, second: Shape) -> float:
    """At most 1, which is what a missing key costs. Each wrong size counts, and a little more the further off it is."""
    if len(first) != len(second):
        return 1
    ratios = [abs(math.log((one + 1) / (other + 1))) for one, other in zip(first, second) if one != other]
    return sum(0.7 + 0.3 * ratio / (1 + ratio) for ratio in ratios) / len(first)
