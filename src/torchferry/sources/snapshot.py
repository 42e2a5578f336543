"""Puts a model back as it was, after a run that may have changed it.

The model runs dozens of times, and each run must start from the same state. But `forward` may do any of these:

    self.cache = grid          # assign an attribute
    self.history.append(x)     # change a container
    self.steps += 1            # write into a tensor

`deepcopy` cannot serve, as it fails on real models (old weight norm). So a snapshot keeps a shallow copy of every
container that the model reaches, and the contents of every tensor and array in those. It restores them in place, so
each object keeps its identity, and references from outside the model stay valid.
"""

from __future__ import annotations

import collections
import contextlib
import operator
import random
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from torchferry.sources import pytree
from torchferry.sources.copy_on_write import TensorCopy

#: How many levels of containers and plain objects are followed below each module.
_MAX_DEPTH = 6
_ABSENT = object()

#: An assignment since the snapshot: the container's `id`, the key or index, and the new item (None if it was deleted).
Change = tuple[int, Any, Any]


class Snapshot:
    """The state of a model at one moment. Whoever runs the model takes one before, and restores it after."""

    def __init__(self, model: torch.nn.Module) -> None:
        # Each of these is keyed by the `id` of the model's own object.
        self._containers: dict[int, _SavedContainer] = {}
        self._tensors: dict[int, _SavedTensor] = {}
        self._arrays: dict[int, _SavedArray] = {}
        # A scripted module keeps its mode and its tensors outside `__dict__`, so those are asked for by name.
        self._modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
        for value in (*model.modules(), *model.parameters(), *model.buffers()):
            self._save(value, _MAX_DEPTH)
        module_dicts = {id(vars(module)) for module in model.modules()}
        self._change_detector = _ChangeDetector(self._containers, module_dicts)

    def _save(self, value: Any, depth: int) -> None:
        """Saves the value, and what it holds down to `depth` levels. Each module starts with the full depth again."""
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors and value.layout == torch.strided and not value.is_meta:
                self._tensors[id(value)] = _SavedTensor(value)
        elif isinstance(value, np.ndarray):
            if id(value) not in self._arrays and value.flags.writeable:
                self._arrays[id(value)] = _SavedArray(value, value.copy())
        elif isinstance(value, torch.nn.Module):
            self._save(vars(value), _MAX_DEPTH)
        elif depth and id(value) not in self._containers:
            if isinstance(value, dict | list | set | collections.deque):
                self._containers[id(value)] = _SavedContainer(value)
            for item in _held_values(value):
                self._save(item, depth - 1)

    def changes(self) -> list[Change]:
        """What has been assigned in containers and attributes since, apart from the modules' modes."""
        found = []
        for identity in self._change_detector.suspects():
            found += self._containers[identity].changes()
        return found

    def weights(self) -> list[torch.Tensor]:
        """The model's own floating-point tensors: parameters, buffers and plain attributes."""
        return [saved.tensor for saved in self._tensors.values() if saved.tensor.is_floating_point()]

    def copy_if_unchanged(self, tensor: torch.Tensor) -> TensorCopy | None:
        """The snapshot's copy of a tensor, if the tensor still equals it. Nothing ever writes to that copy."""
        saved = self._tensors.get(id(tensor))
        if saved is None or not saved.is_unchanged():
            return None
        return saved.contents

    def restore(self) -> bool:
        """Puts everything back. Returns whether anything but the modes had changed."""
        changed = bool(self.changes())
        for container in self._containers.values():
            container.restore()
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for tensor in self._tensors.values():
            changed |= tensor.restore()
        for array in self._arrays.values():
            changed |= array.restore()
        return changed


def _held_values(value: Any) -> list[Any]:
    """What a snapshot follows from a value. A plain object leads to its `__dict__`, and a set leads nowhere."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | collections.deque):
        return list(value)
    if pytree.is_plain_object(value):
        return [vars(value)]
    return []


class _SavedContainer:
    """One of the model's dicts, lists, sets or deques, with a shallow copy. Items are compared by identity."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.contents: Any = dict(container) if isinstance(container, dict) else list(container)

    def changes(self) -> list[Change]:
        if isinstance(self.contents, dict):
            before = self.contents
            after = self.container
        else:
            before = dict(enumerate(self.contents))
            after = dict(enumerate(self.container))
        found = []
        for key in {**before, **after}:
            if after.get(key, _ABSENT) is not before.get(key, _ABSENT) and key != "training":
                found.append((id(self.container), key, after.get(key)))
        return found

    def restore(self) -> None:
        if not _differs(self.container, self.contents):
            return
        self.container.clear()
        if isinstance(self.container, dict | set):
            self.container.update(self.contents)
        else:
            self.container.extend(self.contents)


class _SavedTensor:
    """One of the model's tensors, with the memory that it pointed to and the values that were there."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        #: An alias that keeps the storage, shape and dtype, even if the model assigns to `tensor.data`.
        self.memory = tensor.detach()
        self.contents = TensorCopy(tensor.detach())
        self.requires_grad = tensor.requires_grad

    def is_unchanged(self) -> bool:
        has_same_memory = self.tensor.dtype == self.memory.dtype and self.tensor.is_set_to(self.memory)
        return has_same_memory and self.contents.matches(self.memory)

    def restore(self) -> bool:
        """Returns whether the memory or the values had changed."""
        tensor = self.tensor
        memory = self.memory
        changed = False
        with torch.inference_mode(memory.is_inference()), torch.no_grad():
            if tensor.dtype != memory.dtype or tensor.device != memory.device or not tensor.is_set_to(memory):
                tensor.data = memory
                changed = True
            if not self.contents.matches(memory):
                # An expanded axis (stride 0) cannot be written to as a whole, so only its first row is.
                rows = tuple(slice(None) if stride else slice(1) for stride in memory.stride())
                memory.data[rows] = self.contents.tensor[rows]  # through `.data`, so that autograd sees no write
                changed = True
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
        return changed


@dataclass
class _SavedArray:
    """One of the model's NumPy arrays, with a copy of its values."""

    array: np.ndarray
    contents: np.ndarray

    def restore(self) -> bool:
        """Returns whether the values had changed."""
        changed = self.array.tobytes() != self.contents.tobytes()
        self.array[...] = self.contents
        return changed


class _ChangeDetector:
    """Tells quickly which containers may have changed.

    During a trace, every layer that branches asks for the changes, and the usual answer is none. To give that answer
    without a loop in Python, this class holds views that follow the containers, such as `dict.values()`, and one flat
    list of the objects that those views are expected to show.
    """

    def __init__(self, containers: dict[int, _SavedContainer], module_dicts: Collection[int]) -> None:
        # These three run in parallel: a container's `id`, a view of it, and what that view should show.
        self._identities: list[int] = []
        self._views: list[Any] = []
        self._expected: list[list[Any]] = []
        for identity, saved in containers.items():
            if identity in module_dicts:
                # The model runs in eval mode, whichever mode it was saved in.
                values = [False if key == "training" else value for key, value in saved.contents.items()]
                self._watch(identity, saved.container.values(), values)
                continue
            self._watch(identity, saved.container, list(saved.contents))
            if saved.contents and isinstance(saved.contents, dict):
                self._watch(identity, dict.values(saved.container), list(saved.contents.values()))
        self._expected_lengths = list(map(len, self._expected))
        self._expected_items = list(chain.from_iterable(self._expected))

    def _watch(self, identity: int, view: Any, expected: list[Any]) -> None:
        self._identities.append(identity)
        self._views.append(view)
        self._expected.append(expected)

    def suspects(self) -> Iterable[int]:
        """The `id` of each container that does not show what is expected."""
        if list(map(len, self._views)) == self._expected_lengths:
            nonempty_views = compress(self._views, self._expected_lengths)
            if all(map(operator.is_, chain.from_iterable(nonempty_views), self._expected_items)):
                return ()
        differences = map(_differs, self._views, self._expected)
        return dict.fromkeys(compress(self._identities, differences))


def _differs(current: Any, saved: Any) -> bool:
    """Whether two collections hold other objects, or hold them in another order."""
    if len(current) != len(saved):
        return True
    if isinstance(saved, dict):
        return bool(saved) and any(map(operator.is_not, (*current, *current.values()), (*saved, *saved.values())))
    return any(map(operator.is_not, current, saved))


@contextlib.contextmanager
def private_randomness() -> Iterator[None]:
    """Restores the random generators of Python, NumPy and torch after the block, as if it had not used them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus_in_use = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    try:
        with torch.random.fork_rng(range(gpus_in_use)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
