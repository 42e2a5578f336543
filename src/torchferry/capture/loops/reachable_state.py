"""A snapshot of everything that a function's variables lead to.

A loop's state need not be in its own variables: it may be in `self.cache["keys"]`, or in a tuple inside a list. To
find what an iteration changes, the objects are walked before and after it, and the two snapshots are compared. Each
leaf is named by its access path. With `state = (h, {"steps": 3})`, the leaves are:

    ("state", 0)           h
    ("state", 1, "steps")  3

Object identities differ from trace to trace, but access paths do not, so a loop's plan can refer to them.
"""

from __future__ import annotations

import collections
import contextlib
import io
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.capture.loops.lists import LoopList, segments_of
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.core import origin

#: The name of a variable, followed by indices, dict keys and `Attribute`s.
AccessPath = tuple[Any, ...]

#: These have a `__dict__`, but the walk does not enter it.
_LEAF_TYPES = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)
#: These have no keys by which their items could be put back.
_UNINDEXED_TYPES = (Iterator, set, collections.deque)
#: The objects of these packages change while a loop runs, but hold no state of the model.
_BOOKKEEPING_PACKAGES = ("torchferry", "logging")


class Attribute(NamedTuple):
    """A step of an access path that reads an attribute, and not an item."""

    name: str


class ReachableState:
    """The leaves and lists that some variables lead to, at the time that it is made.

    The walk is breadth first. A mutable object that two access paths lead to is entered only by the first.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables = dict(variables)
        self.leaves: dict[AccessPath, Any] = {}
        #: A shallow copy of each list.
        self.lists: dict[AccessPath, list[Any]] = {}
        #: For each leaf, a value that changes if the leaf is changed in place. It is None for most.
        self.fingerprints: dict[AccessPath, Any] = {}
        self._walk()

    def _walk(self) -> None:
        entered: set[int] = set()
        queue: list[tuple[AccessPath, Any]] = [((name,), value) for name, value in sorted(self.variables.items())]
        for path, value in queue:  # the queue grows as it is read
            children = _children(value)
            if children is None:
                self.leaves[path] = value
                self.fingerprints[path] = _fingerprint(value)
                if isinstance(value, LoopList):
                    self.lists[path] = segments_of(value)
            elif isinstance(value, tuple) or id(value) not in entered:
                entered.add(id(value))
                queue += [((*path, key), child) for key, child in children]
                if type(value) is list:
                    self.lists[path] = list(value)

    def get(self, path: AccessPath) -> Any:
        """The object that the path leads to now, which may differ from the one in the snapshot."""
        value: Any = self.variables
        for key in path:
            value = vars(value)[key.name] if isinstance(key, Attribute) else value[key]
        return value

    def put(self, path: AccessPath, value: Any) -> dict[str, Any]:
        """Makes the path lead to `value`. A mutable container is changed in place, and a tuple is rebuilt.

        Only the function itself can assign its variables. If one has to be assigned, it is returned with its value.
        """
        container = self.get(path[:-1])
        key = path[-1]
        if isinstance(container, tuple):
            rebuild = getattr(container, "_make", type(container))  # a named tuple has `_make`
            return self.put(path[:-1], rebuild((*container[:key], value, *container[key + 1 :])))
        if isinstance(key, Attribute):
            vars(container)[key.name] = value
        else:
            container[key] = value
        is_variable = len(path) == 1
        return {key: value} if is_variable else {}


def is_within(path: AccessPath, containers: Iterable[AccessPath]) -> bool:
    """Whether the path is one of `containers`, or leads through one."""
    return any(path[: len(container)] == container for container in containers)


def as_source(path: AccessPath) -> str:
    """The path as the user would write it, such as `self.cache['keys']`."""
    text = path[0]
    for key in path[1:]:
        if isinstance(key, Attribute):
            text += f".{key.name}"
        else:
            text += f"[{key!r}]"
    return text


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The objects directly inside `value`, each with its key. None if `value` is a leaf."""
    if is_symbolic(value) or isinstance(value, _LEAF_TYPES) or _is_bookkeeping(value):
        return None
    if isinstance(value, _UNINDEXED_TYPES):
        return None
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if hasattr(value, "__dict__"):
        return [(Attribute(name), child) for name, child in vars(value).items()]
    return None


def _is_bookkeeping(value: Any) -> bool:
    return type(value).__module__.startswith(_BOOKKEEPING_PACKAGES)


def _fingerprint(leaf: Any) -> Any:
    """A value that changes when the leaf is changed in place. The alias tracker does that job for tensors."""
    if isinstance(leaf, np.ndarray):
        return leaf.tobytes()
    if isinstance(leaf, set | collections.deque | bytearray):
        return [id(item) for item in leaf]
    if isinstance(leaf, types.FunctionType) and origin.is_user_code(leaf.__code__.co_filename):
        return _closure_fingerprint(leaf)
    if isinstance(leaf, Iterator) and not isinstance(leaf, io.IOBase):
        return object()  # how far an iterator has got cannot be seen, so it always counts as changed
    return None


def _closure_fingerprint(function: types.FunctionType) -> list[int | float]:
    """The numbers that a function closes over, and the lengths of the lists."""
    fingerprint = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            value = cell.cell_contents
            if type(value) in (int, float):
                fingerprint.append(value)
            elif type(value) is list:
                fingerprint.append(len(value))
    return fingerprint
