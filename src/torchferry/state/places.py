"""Reads and writes the state of a model, in all the places that hold some."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.compat import torch_private
from torchferry.sources import access_paths
from torchferry.sources.access_paths import ABSENT, Attribute
from torchferry.sources.snapshot import Place, Snapshot
from torchferry.state import forms
from torchferry.state.forms import Container, Flattener, Form, Leaves, Remedies, Slot

#: The form of what each place holds.
StateForm = tuple[Form, ...]


class State(NamedTuple):
    """What all the places hold at one moment."""

    form: StateForm
    leaves: Leaves


class StatePlaces:
    """The places that are lifted. Each is one of these:

    - an attribute or a variable, which is assigned a new value before each call;
    - a list, deque or dict, which is filled anew;
    - a tensor that the model writes in place. The state is copied into it, so that its aliases see that too.

    The model must be as its snapshot has it when this is made.
    """

    def __init__(self, snapshot: Snapshot, found: Iterable[Place], remedies: Remedies) -> None:
        self._snapshot = snapshot
        self._remedies = remedies
        places = list({_identity(place): place for place in map(self._as_lifted, found)}.values())
        tensors = [place.holder for place in places if isinstance(place.holder, torch.Tensor)]
        self._kept_tensors = {id(tensor) for tensor in tensors if snapshot.count_paths_to(tensor) > 1}

        #: What the first values of the places hold. The calls get copies of these, so they need no places of their own.
        self._copied: set[int] = set()
        for place in places:
            flattener = self._new_flattener()
            _describe(flattener, 0, place)
            own = {id(place.holder)} if place.step is ABSENT else set()
            self._copied |= flattener.opened.keys() - own
        self.places = [place for place in places if id(place.holder) not in self._copied]
        self._identities = set(map(_identity, self.places))

    def includes(self, place: Place) -> bool:
        return _identity(_with_whole_dict(place)) in self._identities or id(place.holder) in self._copied

    def is_written_in_place(self, slot: Slot) -> bool:
        """Whether the slot is a tensor of the model's own, into which the state is copied."""
        return isinstance(self.places[slot.place].holder, torch.Tensor)

    def read(self) -> State:
        flattener = self._new_flattener()
        form = tuple(_describe(flattener, index, place) for index, place in enumerate(self.places))
        return State(form, flattener.leaves)

    def write(self, state: State) -> None:
        for place, form in zip(self.places, state.form):
            if place.step is not ABSENT:
                _assign(place, forms.build(form, state.leaves))
            elif isinstance(form, Container):
                forms.fill(place.holder, form, state.leaves)
            else:
                _overwrite(place.holder, forms.build(form, state.leaves))

    def _as_lifted(self, place: Place) -> Place:
        """A packed list or a NumPy array cannot be filled in a trace, so it is replaced where it is held."""
        place = _with_whole_dict(place)
        needs_replacing = place.path in self._remedies.packed or isinstance(place.holder, np.ndarray)
        if place.step is not ABSENT or not needs_replacing:
            return place
        return self._snapshot.only_place_of(place.holder, place.path) or place

    def _new_flattener(self) -> Flattener:
        return Flattener(self._snapshot, self._kept_tensors, self._remedies)


def _identity(place: Place) -> tuple[int, Any]:
    return id(place.holder), place.step


def _with_whole_dict(place: Place) -> Place:
    """An entry of a dict is lifted with all the others, so that their order is kept."""
    is_entry = place.step is not ABSENT and isinstance(place.holder, dict) and len(place.path) > 1
    if not is_entry or isinstance(place.path[-1], Attribute):
        return place
    if place.path[-2] in map(Attribute, torch_private.MODULE_REGISTRIES):
        return place
    return Place(place.path[:-1], place.holder)


def _describe(flattener: Flattener, index: int, place: Place) -> Form:
    if place.step is not ABSENT:
        return flattener.describe(index, place.path, access_paths.read(place.holder, place.step))
    if isinstance(place.holder, torch.Tensor):
        return flattener.describe_tensor(index, place.path, place.holder)
    if isinstance(place.holder, list | dict | collections.deque):
        return flattener.describe_container(index, place.path, place.holder)
    raise forms.cannot_carry(place.path, place.holder)


def _assign(place: Place, value: Any) -> None:
    if value is not ABSENT or access_paths.read(place.holder, place.step) is not ABSENT:
        access_paths.assign(place.holder, place.step, value)


def _overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if value is tensor:
        return
    has_fixed_shape = not any(map(is_symbolic, value.shape))
    if has_fixed_shape and value.shape == tensor.shape and value.dtype == tensor.dtype:
        with torch.no_grad():
            tensor.copy_(value)
    else:
        tensor.data = value
