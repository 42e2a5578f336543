"""Puts a model back as it was. `deepcopy` cannot serve, as it fails on real models (old weight norm)."""

from __future__ import annotations

import collections
import contextlib
import operator
import random
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from torchferry.sources import pytree
from torchferry.sources.copy_on_write import Copy

_DEPTH = 6  # of plain objects and containers below a module
_ABSENT = object()


class Snapshot:
    """The contents of every container that the model reaches, and of every tensor in those."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, Copy, bool]] = {}
        self._arrays: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
        # A scripted module keeps its tensors and its mode outside `__dict__`.
        for value in (*model.modules(), *model.parameters(), *model.buffers()):
            self._keep(value, _DEPTH)
        #: Each container's identity, a live view of its keys or its items, and what that shows in eval mode.
        views: list[tuple[int, Any, list[Any]]] = []
        attributes = {id(vars(module)) for module in model.modules()}
        for identity, (live, kept) in self._containers.items():
            if identity in attributes:
                views.append((identity, live.values(), [key != "training" and kept[key] for key in kept]))
            else:
                views.append((identity, live, list(kept)))
                views += [(identity, dict.values(live), list(kept.values()))] if kept and isinstance(kept, dict) else []
        self._owners, self._views, self._shown = zip(*views)
        self._lengths, self._items = list(map(len, self._shown)), list(chain.from_iterable(self._shown))

    def _keep(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors and value.layout == torch.strided and not value.is_meta:
                self._tensors[id(value)] = (value, value.detach(), Copy(value.detach()), value.requires_grad)
        elif isinstance(value, np.ndarray):
            if id(value) not in self._arrays and value.flags.writeable:
                self._arrays[id(value)] = (value, value.copy())
        elif isinstance(value, torch.nn.Module):
            self._keep(vars(value), _DEPTH)
        elif depth and id(value) not in self._containers:
            if isinstance(value, dict | list | set | collections.deque):
                self._containers[id(value)] = (value, dict(value) if isinstance(value, dict) else list(value))
            if isinstance(value, dict | list | tuple | collections.deque):
                for item in list(value.values() if isinstance(value, dict) else value):
                    self._keep(item, depth - 1)
            elif pytree.is_plain_object(value):
                self._keep(vars(value), depth - 1)

    def changes(self) -> list[tuple[Any, ...]]:
        """What has been assigned since, but for modes: the container's identity, the key, and the new item."""
        found: list[tuple[Any, ...]] = []
        for identity in self._suspects():
            live, kept = self._containers[identity]
            now, then = (each if isinstance(kept, dict) else dict(enumerate(each)) for each in (live, kept))
            keys = [key for key in {**then, **now} if now.get(key, _ABSENT) is not then.get(key, _ABSENT)]
            found += [(identity, key, now.get(key)) for key in keys if key != "training"]
        return found

    def _suspects(self) -> Iterable[int]:
        """Every layer that branches asks, so the usual answer, none, comes without a loop in Python."""
        now = chain.from_iterable(compress(self._views, self._lengths))
        if list(map(len, self._views)) == self._lengths and all(map(operator.is_, now, self._items)):
            return ()
        return dict.fromkeys(compress(self._owners, map(_differs, self._views, self._shown)))

    def weights(self) -> list[torch.Tensor]:
        return [tensor for tensor, *_ in self._tensors.values() if tensor.is_floating_point()]

    def unchanged(self, tensor: torch.Tensor) -> Copy | None:
        """The snapshot's copy, which nothing ever writes to, if the tensor still equals it."""
        if id(tensor) not in self._tensors:
            return None
        _, memory, content, _ = self._tensors[id(tensor)]
        return (
            content if tensor.dtype == memory.dtype and tensor.is_set_to(memory) and content.matches(memory) else None
        )

    def restore(self) -> bool:
        """Returns whether anything but the mode had changed."""
        changed = bool(self.changes())
        for live, kept in self._containers.values():
            if _differs(live, kept):
                live.clear()
                (live.update if isinstance(live, dict | set) else live.extend)(kept)
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for tensor, memory, content, requires_grad in self._tensors.values():
            with torch.inference_mode(memory.is_inference()), torch.no_grad():
                if tensor.dtype != memory.dtype or tensor.device != memory.device or not tensor.is_set_to(memory):
                    tensor.data, changed = memory, True
                if not content.matches(memory):
                    # Through `.data`, so that autograd sees no write; an expanded tensor takes one copy of its row.
                    rows = tuple(slice(None) if stride else slice(1) for stride in memory.stride())
                    memory.data[rows], changed = content.tensor[rows], True
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)
        for array, values in self._arrays.values():
            changed |= array.tobytes() != values.tobytes()
            array[...] = values
        return changed


def _differs(live: Any, kept: Any) -> bool:
    if len(live) != len(kept):
        return True
    if isinstance(kept, dict):
        return bool(kept) and any(map(operator.is_not, (*live, *live.values()), (*kept, *kept.values())))
    return any(map(operator.is_not, live, kept))


@contextlib.contextmanager
def private_randomness() -> Iterator[None]:
    """Whatever is drawn inside the block, the user's generators go on afterwards as if nothing was."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
