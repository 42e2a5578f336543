"""A snapshot of everything that a function's variables lead to.

A loop's state need not be in its own variables: it may be in `self.cache["keys"]`, or in a tuple inside a list. To
find what an iteration changes, the objects are walked before and after it, and the two snapshots are compared. Each
leaf is named by its access path. With `state = (h, {"steps": 3})`, the leaves are:

    ("state", 0)           h
    ("state", 1, "steps")  3

The walk is that of `sources.object_graph`, so it also reaches slots, classes, closures and globals. Object identities
differ from trace to trace, but access paths do not, so a loop's plan can refer to them.
"""

from __future__ import annotations

import array
import itertools
import random
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from torchferry.capture.loops.lists import LoopList, segments_of
from torchferry.core import origin
from torchferry.sources import access_paths, object_graph, random_state
from torchferry.sources.access_paths import ABSENT, AccessPath, Attribute, Cell, Global, Referent
from torchferry.sources.object_graph import ObjectWalk
from torchferry.sources.snapshot import Snapshot

#: The generators behind functions such as `random.random`, which any code may draw from.
_GLOBAL_GENERATORS = {
    "random.random": vars(random)["random"].__self__,
    "np.random": vars(np.random)["rand"].__self__,
}
_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


class ReachableState:
    """The leaves and lists that the variables and the code of a running function lead to, at the time that it is made.

    `variables` are those of `frame`, as they will be once it has carried out the assignments that it was asked for.
    """

    def __init__(self, variables: Mapping[str, Any], frame: types.FrameType, snapshot: Snapshot) -> None:
        self.variables = dict(variables)
        self.frame = frame
        #: The model's snapshot. It knows which functions of installed libraries a call goes through.
        self.snapshot = snapshot
        self.leaves: dict[AccessPath, Any] = {}
        #: A shallow copy of each list.
        self.lists: dict[AccessPath, list[Any]] = {}
        #: For each leaf, a value that changes if the leaf is changed in place. It is None for most.
        self.fingerprints: dict[AccessPath, Any] = {}
        #: The function's own variables that a closure shares. Each has one access path, which is its name.
        self._own_cells: dict[str, list[types.CellType]] = {}
        self._walk = ObjectWalk(self._is_open, self._claim_own_cell)
        self._collect()

    def _collect(self) -> None:
        for name, value in sorted({**_GLOBAL_GENERATORS, **self.variables}.items()):
            self._walk.add((name,), value)
        self._add_code()
        for path, value, is_holder in self._walk:
            if type(value) is list:
                self.lists[path] = list(value)
            elif not is_holder and value is not ABSENT:
                self.leaves[path] = value
                self.fingerprints[path] = _fingerprint(value)
                if isinstance(value, LoopList):
                    self.lists[path] = segments_of(value)

    def _add_code(self) -> None:
        self._walk.add_code(self.frame.f_code, self.frame.f_globals)
        for code, namespace in self.snapshot.included_code:
            if origin.is_installed(code.co_filename):
                self._walk.add_code(code, namespace)

    def _is_open(self, kind: type) -> bool:
        """The tracer's own objects, such as symbolic numbers, change as a loop runs, but hold no state of the model."""
        return not object_graph.is_own_class(kind) and not issubclass(kind, _SYMBOLIC_TYPES)

    def _claim_own_cell(self, name: str, cell: types.CellType) -> bool:
        """Whether the cell holds a variable of the function.

        Another cell with the same name and contents passes too. It shows as a new leaf once the two differ.
        """
        code = self.frame.f_code
        if name not in (*code.co_cellvars, *code.co_freevars):
            return False
        if access_paths.contents_of(cell) is not self.frame.f_locals.get(name, ABSENT):
            return False
        self._own_cells.setdefault(name, []).append(cell)
        return True

    def get(self, path: AccessPath) -> Any:
        """The object that the path leads to now, which may differ from the one in the snapshot."""
        value = self._root_of(path)
        for step in path:
            value = access_paths.read(value, step)
        return value

    def can_put(self, path: AccessPath) -> bool:
        """Whether the path leads to a place that can be assigned, unlike a variable of a generator."""
        while len(path) > 1 and isinstance(self.get(path[:-1]), tuple):
            path = path[:-1]
        return not isinstance(path[-1], Referent)

    def put(self, path: AccessPath, value: Any) -> dict[str, Any]:
        """Makes the path lead to `value`. A mutable container is changed in place, and a tuple is rebuilt.

        Only the function itself can assign its variables. If one has to be assigned, it is returned with its value.
        """
        holder = self.get(path[:-1]) if len(path) > 1 else self._root_of(path)
        step = path[-1]
        if isinstance(holder, tuple) and not isinstance(step, Attribute):
            rebuild = getattr(holder, "_make", type(holder))  # a named tuple has `_make`
            return self.put(path[:-1], rebuild((*holder[:step], value, *holder[step + 1 :])))
        access_paths.assign(holder, step, value)
        if holder is not self.variables:
            return {}
        for cell in self._own_cells.get(step, ()):
            cell.cell_contents = value
        return {step: value}

    def _root_of(self, path: AccessPath) -> Any:
        if isinstance(path[0], Global):
            return self._walk.namespaces[path[0].namespace]
        return self.variables


def is_within(path: AccessPath, containers: Iterable[AccessPath]) -> bool:
    """Whether the path is one of `containers`, or leads through one."""
    return any(path[: len(container)] == container for container in containers)


def leads_through_code(path: AccessPath) -> bool:
    """Whether the path leaves the data of its variable, for a class, a closure or the like."""
    if any(isinstance(step, Cell | Referent) for step in path):
        return True
    return any(isinstance(step, Attribute) and access_paths.is_special(step.name) for step in path)


def _fingerprint(leaf: Any) -> Any:
    """A value that changes when the leaf is changed in place. The alias tracker does that job for tensors."""
    kind = type(leaf)
    if kind in access_paths.ATOM_TYPES:
        return None
    if issubclass(kind, np.ndarray | array.array | memoryview):
        return leaf.tobytes()
    if issubclass(kind, bytearray):
        return bytes(leaf)
    if issubclass(kind, random_state.UNTRACED_GENERATORS):
        return random_state.get_state(leaf)
    if kind is itertools.count:
        return object()  # it may be what a captured loop iterates over, which does not advance it
    if object_graph.is_builtin_iterator(leaf):
        return object_graph.position_of(leaf) or object()  # a position that cannot be seen counts as changed
    return None
