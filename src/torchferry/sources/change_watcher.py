"""Tells what a running model has assigned so far, without searching all of its modules each time.

The tracer asks this whenever a module that has a branch returns. A search of the whole model for each of its layers
would take time quadratic in the depth. But a module's attributes do not change by themselves:

    self.cache = grid           # `Module.__setattr__` reads `self.__dict__`
    block.register_buffer(...)  # and so does this

So the watcher notes each module of which any attribute is read, and a search looks only at

- the modules that were read since the last search, and those in which an earlier search found a change,
- the modules whose `__dict__` or tables (`_buffers` and so on) were handed out, as the taker may write at any time,
- all that is not a module's own bookkeeping: lists, plain objects and globals.

A write can get past that, as `object.__setattr__(block, "flag", True)` does. It is found when the module is next read,
which is before the model can use the value or undo the write, or else at the end of the run.

Invariant: unless `has_missed_a_change` after the run, each answer was that of `Snapshot.changes`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from torchferry.core.patching import patched
from torchferry.sources.change_detector import ChangeDetector
from torchferry.sources.saved_state import SavedContainer
from torchferry.sources.snapshot import Change, Snapshot

#: A search of this many modules takes less time than tracing one operator, so it is not worth the watching.
MOST_MODULES_UNWATCHED = 64
#: The attributes in which torch keeps a module's parameters, buffers, children and hooks.
_TABLES = frozenset(name for name, value in vars(Module()).items() if isinstance(value, dict | set))
_BOOKKEEPING = _TABLES | {"__dict__"}
#: This code is done with a module's bookkeeping by the time that any other code runs.
_TORCH_MODULES = "torch.nn.modules."

_Containers = dict[int, SavedContainer]


class ChangeWatcher:
    """Follows one run of the model. The trace makes a new one for each run.

    If `is_enabled` is false, or the model is small, each answer comes from a search of the whole snapshot.
    """

    def __init__(self, snapshot: Snapshot, is_enabled: bool = True) -> None:
        self.snapshot = snapshot
        self._is_enabled = is_enabled and snapshot.module_count > MOST_MODULES_UNWATCHED
        self._has_answered = False
        #: Whether a module was changed without being read. The answers may then have been wrong.
        self.has_missed_a_change = False
        # These hold the `id`s of modules.
        self._recently_read: set[int] = set()
        self._always_searched: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The model must run inside this block."""
        if not self._is_enabled:
            yield
            return

        def read_attribute(module: Module, name: str) -> Any:
            identity = id(module)
            if identity not in self._recently_read:
                self._recently_read.add(identity)
                self._check_unchanged(identity)
            if name in _BOOKKEEPING and not sys._getframe(1).f_globals.get("__name__", "").startswith(_TORCH_MODULES):
                self._always_searched.add(identity)
            return super(Module, module).__getattribute__(name)

        try:
            with patched(Module, "__getattribute__", read_attribute):
                yield
        finally:
            if self._has_answered:
                for identity in self._bookkeeping.keys() - self._recently_read:
                    self._check_unchanged(identity)

    def changes(self) -> list[Change]:
        """What has been assigned since the snapshot, as `Snapshot.changes` gives it."""
        if not self._is_enabled:
            return self.snapshot.changes()
        modules = self._recently_read | self._always_searched
        if not self._has_answered:
            modules = set(self._bookkeeping)
        suspects = list(self._others.suspects())
        for identity in modules:
            changed = self._changed_containers(identity)
            if changed:
                self._always_searched.add(identity)
                suspects += changed
        self._has_answered = True
        self._recently_read.clear()
        return self.snapshot.changes(sorted(suspects, key=self._positions.__getitem__))

    def _check_unchanged(self, module: int) -> None:
        """For a module that has not been read since the last search."""
        if self._has_answered and module not in self._always_searched and self._changed_containers(module):
            self.has_missed_a_change = True

    def _changed_containers(self, module: int) -> list[int]:
        """Most tables were empty and still are, which is the quickest to see."""
        containers = self._bookkeeping.get(module, {}).items()
        return [identity for identity, saved in containers if (saved.container or saved.contents) and saved.changes()]

    @functools.cached_property
    def _bookkeeping(self) -> dict[int, _Containers]:
        """The `__dict__` and the tables of each module, unless the model has another way to them."""
        containers = self.snapshot.containers
        count_paths_to = self.snapshot.count_paths_to
        found = {}
        for identity, saved in containers.items():
            kind = type(saved.owner)
            if not issubclass(kind, Module) or _reads_attributes_itself(kind) or count_paths_to(saved.container):
                continue
            tables = [id(saved.contents[name]) for name in _TABLES & saved.contents.keys()]
            own = [
                table for table in tables if table in containers and count_paths_to(containers[table].container) == 1
            ]
            found[id(saved.owner)] = {each: containers[each] for each in (identity, *own)}
        return found

    @functools.cached_property
    def _others(self) -> ChangeDetector:
        """Looks at the containers that are no module's bookkeeping."""
        watched = {identity for containers in self._bookkeeping.values() for identity in containers}
        containers = self.snapshot.containers
        return ChangeDetector({identity: saved for identity, saved in containers.items() if identity not in watched})

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        """The order of the containers. Two paths that make the same changes must list them alike."""
        return {identity: position for position, identity in enumerate(self.snapshot.containers)}


def _reads_attributes_itself(kind: type) -> bool:
    before_module = kind.__mro__[: kind.__mro__.index(Module)]
    return any("__getattribute__" in vars(base) for base in before_module)
