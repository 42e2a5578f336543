"""Splits a value that a model keeps into its *form*, and the tensors and numbers in it, and puts it together again.

A file can carry only tensors. All else that Python code can see of a value is in its form:

    value                             form                                    leaves
    None                              None
    deque([a, b], maxlen=3)           deque of maxlen 3: [slot 0, slot 1]     a, b
    Memory(keys=k, seen=7, on=True)   Memory: keys=slot, seen=slot, on=True   k, 7

Invariant: two values with equal forms differ only in their leaves. Whatever cannot be described so is refused.
"""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.capture.symbolic import numpy_arrays, python_data
from torchferry.capture.symbolic.sym_node import hint, is_symbolic, numpy_type
from torchferry.core.errors import ConversionError
from torchferry.sources import access_paths, object_graph, pytree
from torchferry.sources.access_paths import ABSENT, AccessPath, Attribute
from torchferry.sources.snapshot import Snapshot
from torchferry.state import growing_lists
from torchferry.state.growing_lists import GrowingList, GrowingNumbers

#: Equal values of these types behave alike, and never change.
_IMMUTABLE_TYPES = (
    type(None), bool, str, bytes, range, enum.Enum, torch.dtype, torch.device, types.MethodType,
    types.BuiltinFunctionType,
)  # fmt: skip
_PACKABLE_TYPES = (list, collections.deque, GrowingList, GrowingNumbers)
_HINT = "A file can carry tensors, and Python's numbers and flags, in lists, deques, dicts and plain objects."


class Slot(NamedTuple):
    """Where a tensor or a number is within the state. A tensor of another type or rank there has another slot."""

    #: Which of the places it is in, as two of them may have the same name.
    place: int
    path: AccessPath
    #: `int`, `float` or a dtype of torch.
    kind: Any
    rank: int

    @property
    def is_number(self) -> bool:
        return self.kind in (int, float)

    def __str__(self) -> str:
        return access_paths.as_source(self.path)


@dataclass(frozen=True)
class Constant:
    """A part of a form that is one particular value or object."""

    key: Any
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Container:
    """A part of a form that is a list, tuple, deque, dict or plain object."""

    kind: type
    items: tuple[tuple[Any, Form], ...]
    #: The `maxlen` of a deque, or the `default_factory` of a defaultdict.
    setting: Any


@dataclass(frozen=True)
class Array:
    """A part of a form that is a NumPy array, whose values are in a tensor. With no axis, it is a NumPy scalar."""

    slot: Slot


@dataclass(frozen=True)
class PackedList:
    """A part of a form that is a list or deque of any number of items but none. See `growing_lists`."""

    kind: type
    maxlen: int | None
    items: Slot
    #: The axis along which the items are concatenated, and the slot for their number. None if they are stacked.
    axis: int | None
    count: Slot | None
    #: `int` or `float` for a list of numbers. None for one of tensors.
    number_type: type | None


@dataclass
class Remedies:
    """Other ways to describe parts of the state, for where the usual one has failed. The `Lifter` owns this."""

    #: The integers that the model needs as plain numbers, so that each of their values is a form.
    pinned: set[AccessPath] = field(default_factory=set)
    #: The lists that are kept in one tensor, each with the axis along which its items are concatenated, if any.
    packed: dict[AccessPath, int | None] = field(default_factory=dict)


Form = Slot | Constant | Container | Array | PackedList
Leaves = dict[Slot, Any]


class Flattener:
    """Describes the values of one state, and collects their leaves.

    An object that was there before the first call, and that the model reaches in several ways, keeps its identity.
    So do the tensors in `kept_tensors`.
    """

    def __init__(self, snapshot: Snapshot, kept_tensors: Collection[int], remedies: Remedies) -> None:
        self._snapshot = snapshot
        self._kept_tensors = kept_tensors
        self._remedies = remedies
        self.leaves: Leaves = {}
        #: The containers, objects and tensors that were looked into, by `id`.
        self.opened: dict[int, AccessPath] = {}

    def describe(self, place: int, path: AccessPath, value: Any) -> Form:
        if value is ABSENT or id(value) in self._kept_tensors:
            return Constant(id(value), value)
        if isinstance(value, torch.Tensor):
            return self.describe_tensor(place, path, value)
        if numpy_type(value) is not None:
            return self._describe_array(place, path, value)
        if type(value) in (int, float) or is_symbolic(value):
            return self._describe_number(place, path, value)
        is_plain_function = type(value) is types.FunctionType and value.__closure__ is None
        if isinstance(value, _IMMUTABLE_TYPES) or is_plain_function:
            return Constant((type(value), value), value)
        if path in self._remedies.packed and type(value) in _PACKABLE_TYPES:
            return self._describe_growing_list(place, path, value)
        if isinstance(value, np.ndarray) or python_data.is_traced_array(value):
            return self._describe_array(place, path, value)
        if isinstance(value, tuple):
            return self.describe_container(place, path, value)
        can_be_copied = self._snapshot.is_holder(value) and not isinstance(value, torch.nn.Module)
        known_paths = self._snapshot.count_paths_to(value)
        if can_be_copied and known_paths <= 1:
            return self.describe_container(place, path, value)
        if known_paths or isinstance(value, type | types.ModuleType):
            return Constant(id(value), value)
        raise cannot_carry(path, value)

    def describe_tensor(self, place: int, path: AccessPath, tensor: torch.Tensor) -> Slot:
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
            raise ConversionError(
                f"`{access_paths.as_source(path)}` keeps a sparse, complex or quantized tensor from one call to the "
                "next, which a runtime cannot be fed.",
                hint="Keep its parts as dense, real tensors.",
            )
        self.opened[id(tensor)] = path
        slot = Slot(place, path, tensor.dtype, tensor.dim())
        self.leaves[slot] = tensor
        return slot

    def describe_container(self, place: int, path: AccessPath, value: Any) -> Container:
        if id(value) in self.opened and not isinstance(value, tuple):
            names = " and ".join(f"`{access_paths.as_source(each)}`" for each in (self.opened[id(value)], path))
            hint_text = "Keep a copy in one of the two."
            raise ConversionError(f"{names} are one object, and a file would carry them apart.", hint=hint_text)
        self.opened[id(value)] = path
        self.opened[id(access_paths.attributes_of(value))] = path
        items = []
        for step, item in object_graph.contents(value):
            if not isinstance(step, Attribute) and not access_paths.is_literal(step):
                raise ConversionError(
                    f"`{access_paths.as_source(path)}` keeps state under keys that depend on the input or on the "
                    "calls before, and a file has a fixed set of inputs.",
                    hint="Keep those items in one tensor, or leave the axes that the keys hold out of --dynamic.",
                )
            if step != Attribute("__class__") and item is not ABSENT:
                items.append((step, self.describe(place, (*path, step), item)))
        return Container(type(value), tuple(items), _setting_of(value))

    def _describe_growing_list(self, place: int, path: AccessPath, items: Any) -> Form:
        maxlen = getattr(items, "maxlen", None)
        kind = items.kind if isinstance(items, GrowingList) else type(items)
        self.opened[id(items)] = path
        if not items:
            return Container(kind, (), maxlen)
        if not growing_lists.can_be_packed(items):
            return Container(kind, self.describe_container(place, path, list(items)).items, maxlen)
        axis = self._remedies.packed[path]
        packed, count = growing_lists.pack(items, axis)
        count_slot = None
        if axis is not None:
            count_slot = Slot(place, (*path, Attribute("count")), int, rank=0)
            self.leaves[count_slot] = count
        slot = self.describe_tensor(place, path, packed)
        return PackedList(kind, maxlen, slot, axis, count_slot, growing_lists.number_type(items))

    def _describe_array(self, place: int, path: AccessPath, array: Any) -> Array:
        self.opened[id(array)] = path
        if is_symbolic(array):
            array = python_data.tensor(array, None, None)
        elif isinstance(array, np.ndarray | np.generic):
            if not pytree.is_array(np.asarray(array)):
                raise cannot_carry(path, array)
            array = torch.from_numpy(np.array(array))
        return Array(self.describe_tensor(place, path, python_data.unwrap(array)))

    def _describe_number(self, place: int, path: AccessPath, number: Any) -> Form:
        if path in self._remedies.pinned and type(number) is int:
            return Constant((int, number), number)
        slot = Slot(place, path, type(hint(number)), rank=0)
        self.leaves[slot] = number
        return slot


def cannot_carry(path: AccessPath, value: Any) -> ConversionError:
    name = access_paths.as_source(path)
    return ConversionError(f"`{name}` keeps state in a {type(value).__name__}, which a file cannot carry.", hint=_HINT)


def _setting_of(container: Any) -> Any:
    if isinstance(container, collections.deque):
        return container.maxlen
    if isinstance(container, collections.defaultdict):
        return container.default_factory
    return None


def build(form: Form, leaves: Mapping[Slot, Any]) -> Any:
    """Makes a value of this form, in new containers. It runs no constructor of the model's."""
    if isinstance(form, Slot):
        return leaves[form]
    if isinstance(form, Constant):
        return form.value
    if isinstance(form, Array):
        array = leaves[form.slot].cpu().numpy()
        if python_data.is_traced_array(array):
            return numpy_arrays.as_scalar(array)
        return array if array.ndim else array[()]
    if isinstance(form, PackedList):
        return _build_list(form, leaves)
    kind: Any = form.kind
    if issubclass(kind, tuple):
        items = [build(item, leaves) for step, item in form.items if not isinstance(step, Attribute)]
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    base: Any = next(base for base in kind.__mro__ if not object_graph.is_user_class(base))
    container = base.__new__(kind)
    if isinstance(container, collections.deque):
        collections.deque.__init__(container, (), form.setting)
    elif isinstance(container, collections.defaultdict):
        container.default_factory = form.setting
    fill(container, form, leaves)
    return container


def _build_list(form: PackedList, leaves: Mapping[Slot, Any]) -> Any:
    packed = leaves[form.items]
    count = packed.shape[0] if form.count is None else leaves[form.count]
    if is_symbolic(count):
        lazy_type = GrowingNumbers if form.number_type else GrowingList
        return lazy_type(form.kind, packed, form.axis, count, form.maxlen)
    items: list[Any] = growing_lists.unpack(packed, form.axis, count)
    if form.number_type:
        items = [item.item() for item in items]
    return items if form.kind is list else collections.deque(items, form.maxlen)


def fill(container: Any, form: Container, leaves: Mapping[Slot, Any]) -> None:
    """Gives an existing container the contents that the form describes."""
    is_sequence = isinstance(container, list | collections.deque)
    if is_sequence or isinstance(container, dict):
        access_paths.plain_type(container).clear(container)
    for step, item in form.items:
        value = build(item, leaves)
        if is_sequence and not isinstance(step, Attribute):
            access_paths.plain_type(container).append(container, value)
        else:
            access_paths.assign(container, step, value)
