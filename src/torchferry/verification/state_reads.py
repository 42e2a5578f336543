"""Shows that a call does not read what an earlier call left in some places.

Many models keep a result for whoever wants to look at it, or use an attribute as a variable:

    self.attention = scores.softmax(-1)
    return self.attention @ values

That is no state, as each call assigns it before it reads it. To see this, the model is called once, what it left is
replaced by *tripwires*, which fail on any use, and it is called again. A place is unread if the second call succeeds
with the same outputs, and its tripwire is gone without having been touched or moved elsewhere. A tensor that is written
in place is filled with extreme values instead, of which none may remain.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, InputRejected
from torchferry.sources import access_paths
from torchferry.sources.access_paths import ABSENT
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.code_names import CodeNames, names_in
from torchferry.sources.snapshot import Place, private_randomness
from torchferry.verification.tolerance import differing_outputs

#: A comparison ignores NaN, and a maximum or a minimum ignores one of the others.
_FILL_VALUES = (float("nan"), 1e4, -1e4)
#: Where a `queue.Queue` and a `UserList` keep their items. Their methods are not among the model's code.
_READ_BY_CONTAINERS = {"queue", "data"}
_CALLED_UNNAMED = ("forward", "__call__", "__getitem__", "__len__", "__bool__", "<lambda>")
#: Python looks these up on the class, and so not through `__getattribute__`.
_OPERATORS = "bool eq ne lt le gt ge hash len iter getitem index float add radd sub rsub mul rmul iadd repr"


class _Tripwire:
    """Calls `on_use` whenever it is used in any way, and then fails."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self.on_use = on_use

    def __getattribute__(self, *_: Any) -> NoReturn:
        object.__getattribute__(self, "on_use")()
        raise TypeError("This stands for a value from an earlier call.")


for _name in _OPERATORS.split():
    setattr(_Tripwire, f"__{_name}__", _Tripwire.__getattribute__)


def call(bound_model: BoundModel, feed: Feed) -> Outputs | None:
    """Calls the model in the state that it is in, with the same random numbers each time. None if it fails."""
    with private_randomness():
        try:
            return bound_model.evaluate(feed)
        except (InputRejected, ConversionError):
            return None


def names_read_by_code(bound_model: BoundModel) -> set[str]:
    """The attributes and variables that the code of a call may read, on any path."""
    return _READ_BY_CONTAINERS.union(*(names.read for names in _names_in_reach(bound_model)))


def names_only_added_to(bound_model: BoundModel) -> set[str]:
    """The attributes that the code reads only in an augmented assignment to themselves."""
    used = {name for names in _names_in_reach(bound_model) for name in names.used}
    if not used.isdisjoint({"__dict__", "vars", "getattr"}):  # these can read an attribute without naming it
        return set()
    return names_read_by_code(bound_model) - used - _READ_BY_CONTAINERS


def _names_in_reach(bound_model: BoundModel) -> Iterator[CodeNames]:
    """The names in each function that a call may run."""
    uncalled = collections.defaultdict(list)
    for function in bound_model.snapshot.functions:
        uncalled[function.__name__].append(function.__code__)
    pending = [code for code, _ in bound_model.snapshot.included_code]
    # A path that has not run yet may call these without naming them.
    pending += [code for name in _CALLED_UNNAMED for code in uncalled.pop(name, [])]
    for code in pending:  # the list grows as it is read
        names = names_in(code)
        yield names
        for name in names.mentioned:
            pending += uncalled.pop(name, [])


def read_places(bound_model: BoundModel, feed: Feed, places: Mapping[str, Place]) -> set[str]:
    """The names of those places that a second call on `feed` is not shown to leave unread."""
    read: set[str] = set()
    has_arrays = any(_is_array(place) for place in places.values())
    fill_values = _FILL_VALUES if has_arrays else _FILL_VALUES[:1]
    for fill_value in fill_values:
        while len(read) < len(places):
            remaining = {name: place for name, place in places.items() if name not in read}
            found = _SecondCall(bound_model, remaining, fill_value).run(feed)
            if not found:
                break
            read |= found
    return read


class _SecondCall:
    """One trial: a call, then tripwires in the places, and the same call again."""

    def __init__(self, bound_model: BoundModel, places: Mapping[str, Place], fill_value: float) -> None:
        self.bound_model = bound_model
        self.places = places
        self.fill_value = fill_value
        self._touched: set[str] = set()
        self._tripwires: dict[str, list[weakref.ref[_Tripwire]]] = collections.defaultdict(list)

    def run(self, feed: Feed) -> set[str]:
        """Returns some of the places that are read, if any is."""
        snapshot = self.bound_model.snapshot
        with self.bound_model.isolated_run():
            first = call(self.bound_model, feed)
            if first is None:
                return set()
            written = snapshot.writes()
            arrays = {name: snapshot.digest(place) for name, place in self.places.items() if _is_array(place)}
            unseen = {name for name, place in self.places.items() if not self._poison(name, place, written)}
            if unseen:
                return unseen
            second = call(self.bound_model, feed)
            if self._touched:
                return self._touched
            if second is None:
                return set(arrays or self.places)
            kept = {name for name in self._tripwires if self._is_kept(name, written)}
            kept |= {name for name, digest in arrays.items() if snapshot.digest(self.places[name]) != digest}
            if differing_outputs(second, first):
                return kept or set(arrays or self.places)
            return kept

    def _poison(self, name: str, place: Place, written: Collection[str]) -> bool:
        """Returns False for a place in which a read cannot be seen, such as a set or an iterator."""
        holder = place.holder
        if _is_array(place):
            _fill(holder, self.fill_value)
        elif place.step is not ABSENT:
            if access_paths.read(holder, place.step) is not ABSENT:
                access_paths.assign(holder, place.step, self._tripwire(name))
        elif isinstance(holder, list | collections.deque):
            changed = self.bound_model.snapshot.changed_indices(holder)
            for index in changed:
                holder[index] = self._tripwire(name)
            return bool(changed) or name not in written
        else:
            return False
        return True

    def _tripwire(self, name: str) -> _Tripwire:
        tripwire = _Tripwire(lambda: self._touched.add(name))
        self._tripwires[name].append(weakref.ref(tripwire))
        return tripwire

    def _is_kept(self, name: str, written: Collection[str]) -> bool:
        """Whether a tripwire has outlived the call, so that a still later one may read it."""
        place = self.places[name]
        if place.step is ABSENT:
            if self.bound_model.snapshot.variables_of(place).isdisjoint(names_read_by_code(self.bound_model)):
                return False  # the code only appends to the list
        elif name not in written:  # this call need not assign it, but must not have moved it
            access_paths.assign(place.holder, place.step, None)
        return any(reference() is not None for reference in self._tripwires[name])


def _is_array(place: Place) -> bool:
    return place.step is ABSENT and isinstance(place.holder, torch.Tensor | np.ndarray)


def _fill(array: torch.Tensor | np.ndarray, value: float) -> None:
    """Integers and bools get the nearest that they have to the value."""
    if isinstance(array, np.ndarray):
        array[...] = value if array.dtype.kind in "fc" else value > 0
        return
    with torch.inference_mode(array.is_inference()):
        array.data.fill_(value if array.is_floating_point() else value > 0)
