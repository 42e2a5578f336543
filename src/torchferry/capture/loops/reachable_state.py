"""All that a function's variables lead to, by paths that are the same in every recording."""

from __future__ import annotations

import collections
import io
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.capture.loops.sequences import Collected, parts_of
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.core import origin

Path = tuple[Any, ...]
_OPAQUE = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)


class Attribute(NamedTuple):
    name: str


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if is_symbolic(value) or isinstance(value, _OPAQUE) or type(value).__module__.startswith(("torchferry", "logging")):
        return None
    if isinstance(value, Iterator | set | collections.deque):
        return None
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    return [(Attribute(name), each) for name, each in vars(value).items()] if hasattr(value, "__dict__") else None


def _content(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, set | collections.deque | bytearray):
        return list(map(id, value))
    if isinstance(value, types.FunctionType) and origin.is_user_code(value.__code__.co_filename):
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        return [each if type(each) in (int, float) else len(each) for each in cells if type(each) in (int, float, list)]
    # How far an iterator has got cannot be seen, so it counts as changed.
    return object() if isinstance(value, Iterator) and not isinstance(value, io.IOBase) else None


class ReachableState:
    """A snapshot. An object that two paths lead to is entered by the first."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.leaves: dict[Path, Any] = {}
        self.lists: dict[Path, list[Any]] = {}
        #: For leaves that can change in place, something that changes with them.
        self.contents: dict[Path, Any] = {}
        self._variables, entered = dict(variables), set()
        pending: list[tuple[Path, Any]] = [((name,), value) for name, value in sorted(variables.items())]
        for path, value in pending:
            if (children := _children(value)) is None:
                self.leaves[path] = value
                self.contents[path] = _content(value)
                if isinstance(value, Collected):
                    self.lists[path] = parts_of(value)
            elif isinstance(value, tuple) or id(value) not in entered:
                entered.add(id(value))
                pending += [((*path, key), child) for key, child in children]
                if type(value) is list:
                    self.lists[path] = list(value)

    def get(self, path: Path) -> Any:
        value: Any = self._variables
        for key in path:
            value = vars(value)[key.name] if isinstance(key, Attribute) else value[key]
        return value

    def put(self, path: Path, value: Any) -> dict[str, Any]:
        """Containers are changed in place, and tuples made anew. Returns the variable that must be assigned, if any."""
        holder, key = self.get(path[:-1]), path[-1]
        if isinstance(holder, tuple):
            items = (*holder[:key], value, *holder[key + 1 :])
            return self.put(path[:-1], getattr(holder, "_make", type(holder))(items))
        if isinstance(key, Attribute):
            holder, key = vars(holder), key.name
        holder[key] = value
        return {key: value} if len(path) == 1 else {}


def spelled(path: Path) -> str:
    return path[0] + "".join(f".{key.name}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path[1:])
