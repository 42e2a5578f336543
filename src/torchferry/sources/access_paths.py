"""Names the places in which a model keeps things, and reads and assigns them without running any code of the model.

An access path is a first step, and the steps from there. That of `self.cache["keys"]` is

    ("self", Attribute("cache"), "keys")
"""

from __future__ import annotations

import collections
import contextlib
import gc
import threading
import types
from typing import Any, NamedTuple

import torch

from torchferry.compat import torch_private

#: The name of a variable or a `Global`, followed by indices, dict keys, `Attribute`s, `Cell`s and `Referent`s.
AccessPath = tuple[Any, ...]
#: What is read from a place that holds nothing. To assign it is to delete.
ABSENT: Any = object()
NO_ATTRIBUTES: Any = types.MappingProxyType({})

ATOM_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
CODE_TYPES = (types.FunctionType, type, types.ModuleType)
SEQUENCE_TYPES = (list, tuple, collections.deque)
#: A subclass comes before its base.
_CONTAINER_TYPES = (collections.OrderedDict, dict, set, *SEQUENCE_TYPES)


class Attribute(NamedTuple):
    """A step that reads an attribute or a slot, and not an item."""

    name: str


class Cell(NamedTuple):
    """A step from a function to a variable that it closes over."""

    name: str
    position: int


class Global(NamedTuple):
    """A first step, to a global variable. `namespace` is the `id` of its module's dict."""

    name: str
    namespace: int


class Referent(NamedTuple):
    """A step that only the garbage collector can take, as to a variable of a generator. It cannot be assigned."""

    position: int


def read(holder: Any, step: Any) -> Any:
    """What one step leads to, or `ABSENT`. It runs no property of the model. The holder of a `Global` is a dict."""
    if isinstance(step, Global):
        return holder.get(step.name, ABSENT)
    if isinstance(step, Referent):
        return referents_of(holder)[step.position]
    if isinstance(step, Cell):
        return contents_of(holder.__closure__[step.position])
    if not isinstance(step, Attribute):
        return (
            dict.get(holder, step, ABSENT) if isinstance(holder, dict) else plain_type(holder).__getitem__(holder, step)
        )
    attributes = attributes_of(holder)
    if step.name in attributes:
        return attributes[step.name]
    if step in slots_of(type(holder)) or is_special(step.name):
        with contextlib.suppress(AttributeError):  # an empty slot
            return object.__getattribute__(holder, step.name)
    return ABSENT


def assign(holder: Any, step: Any, value: Any) -> None:
    """Makes a step lead to `value`, without running the model's `__setattr__`."""
    if isinstance(step, Cell):
        holder = holder.__closure__[step.position]
        step = Attribute("cell_contents")
    if isinstance(step, Global):
        step = step.name
    elif isinstance(step, Attribute):
        if isinstance(holder, (*CODE_TYPES, types.CellType)) or step in slots_of(type(holder)):
            base: Any = type if isinstance(holder, type) else object
            if value is ABSENT:
                base.__delattr__(holder, step.name)
            else:
                base.__setattr__(holder, step.name, value)
            return
        holder = attributes_of(holder)
        step = step.name
    if value is ABSENT:
        plain_type(holder).__delitem__(holder, step)
    else:
        plain_type(holder).__setitem__(holder, step, value)


def as_source(path: AccessPath) -> str:
    """The path as the user would write it, such as `self.cache['keys']`."""
    text = ""
    is_registered = False
    for step in path:
        if isinstance(step, Global | Cell):
            text = step.name
        elif not text:
            text = step
        elif isinstance(step, Attribute):
            is_registered = step.name in torch_private.MODULE_REGISTRIES
            if not is_registered and step.name not in ("__class__", "__bases__"):
                text += f".{step.name}"
            is_registered |= step.name == "__bases__"
        elif is_registered:
            is_registered = False
            text += f".{step}" if isinstance(step, str) else ""
        elif not isinstance(step, Referent):
            text += f"[{step!r}]" if is_literal(step) else "[...]"
    return text


def is_special(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def plain_type(container: Any) -> Any:
    """The builtin class of a container. A subclass may give its methods another meaning, so this one's are used."""
    if type(container) in _CONTAINER_TYPES:
        return type(container)
    return next(kind for kind in _CONTAINER_TYPES if isinstance(container, kind))


def attributes_of(value: Any) -> Any:
    """The object's own `__dict__`, which is empty if it has none."""
    return vars(value) if has_dict(type(value)) else NO_ATTRIBUTES


def slots_of(kind: type) -> list[Attribute]:
    """The slots that a class and its bases declare."""
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [item for base in declaring for item in vars(base).items()]
    return [Attribute(name) for name, member in members if isinstance(member, types.MemberDescriptorType)]


def cells_of(function: types.FunctionType) -> dict[Cell, types.CellType]:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {Cell(name, position): cell for position, (name, cell) in enumerate(pairs)}


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def is_literal(key: Any) -> bool:
    """Whether the key can be printed without running any code of the model or the tracer."""
    if isinstance(key, tuple):
        return all(map(is_literal, key))
    return type(key) in ATOM_TYPES or type(key) in (torch.dtype, torch.device)


def has_dict(kind: type) -> bool:
    return bool(kind.__dictoffset__) or issubclass(kind, threading.local)


def referents_of(value: Any) -> list[Any]:
    return [referent for referent in gc.get_referents(value) if not isinstance(referent, types.FrameType)]
