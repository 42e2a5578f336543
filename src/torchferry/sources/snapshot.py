"""Puts a model back as it was, after a run that may have changed it.

The model runs dozens of times, and each run must start from the same state. But `forward` may do any of these:

    self.cache = grid          # assign an attribute
    self.history.append(x)     # change a container
    self.steps += 1            # write into a tensor

`deepcopy` cannot serve, as it fails on real models (old weight norm). So a snapshot keeps a shallow copy of every
container that the model reaches (`object_graph`), and the contents of every tensor and array in those. It restores
them in place, so each object keeps its identity, and references from outside the model stay valid.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import hashlib
import numbers
import queue
import random
import threading
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.compat import torch_private, wrapper_tensors
from torchferry.core import origin
from torchferry.sources import access_paths, object_graph
from torchferry.sources.access_paths import ABSENT, AccessPath, Attribute, Global
from torchferry.sources.change_detector import ChangeDetector
from torchferry.sources.copy_on_write import TensorCopy
from torchferry.sources.object_graph import ObjectWalk
from torchferry.sources.saved_state import (
    SavedClass,
    SavedContainer,
    SavedFields,
    SavedOpaque,
    SavedScriptedAttribute,
    SavedTensor,
    ScriptedAttribute,
    opaque_state,
)

#: The classes of Python and torch in whose attributes a model may keep data. The others' are left to their owners.
_OPEN_LIBRARY_TYPES = (
    torch.nn.Module,
    torch.distributions.Distribution,
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
    collections.ChainMap,
    queue.Queue,
    threading.local,
)

#: An assignment since the snapshot: the holder's `id`, the key or index, and the new item (None if it was deleted).
Change = tuple[int, Any, Any]


class Place(NamedTuple):
    """Where the model keeps something: one step from `holder`, or in all of `holder` if the step is `ABSENT`."""

    path: AccessPath
    holder: Any
    step: Any = ABSENT

    @property
    def variable(self) -> str:
        """The attribute or variable through which code gets at it."""
        return access_paths.as_source(self.path).rpartition(".")[2].partition("[")[0]


class Snapshot:
    """The state of a model at one moment. Whoever runs the model takes one before, and restores it after.

    `arguments` are those that each call gets, by name. An object among them may be shared by all the calls.
    """

    def __init__(self, model: torch.nn.Module, arguments: Mapping[str, Any] | None = None) -> None:
        # Each of these is keyed by the `id` of the model's own object.
        self._containers: dict[int, SavedContainer] = {}
        self._tensors: dict[int, SavedTensor] = {}
        self._opaque: dict[int, SavedOpaque] = {}
        self._fields: dict[int, SavedFields] = {}
        self._argument_names = set(arguments or ())
        # A scripted module keeps its mode and its tensors outside `__dict__`, so those are asked for by name.
        self._modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
        self._has_plain_modes = all(map(_has_plain_mode, model.modules()))
        walk = walk_from(model)
        self._walk = walk
        self._scripted = list(_scripted_attributes(model))
        for name, value in (arguments or {}).items():
            walk.add((name,), value)
        #: The functions of the model's code that a call can reach.
        self.functions = walk.functions
        #: The code that was given to `include`, each with its globals.
        self.included_code: list[tuple[types.CodeType, dict[str, Any]]] = []
        self._globals: list[SavedFields] = []
        self._seen_globals = 0
        self._detector: ChangeDetector | None = None
        self._save_reached()

    def include(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Also saves what a function names, just before it first runs. `namespace` holds its globals."""
        self.included_code.append((code, namespace))
        self._walk.add_code(code, namespace)
        self._save_reached()

    @property
    def containers(self) -> Mapping[int, SavedContainer]:
        """Every dict, list, set and deque that the model reaches, by its `id`."""
        return self._containers

    @property
    def module_count(self) -> int:
        return len(self._modes)

    def needs_eval(self) -> bool:
        """Whether `eval()` could change anything in the model. It is slow for one with many layers."""
        return not self._has_plain_modes or any(module.training for module, _ in self._modes)

    def arrays(self) -> list[np.ndarray]:
        """The NumPy arrays that the model reaches."""
        return [saved.value for saved in self._opaque.values() if isinstance(saved.value, np.ndarray)]

    def count_paths_to(self, value: Any) -> int:
        """In how many ways the model reached an object when the snapshot was taken."""
        return self._walk.path_counts[id(value)]

    def only_place_of(self, value: Any, path: AccessPath) -> Place | None:
        """The attribute or item that held an object, if nothing else did, and if that can be assigned."""
        holder, step = self._walk.holders.get(id(value), ((), ABSENT))
        if self.count_paths_to(value) != 1 or isinstance(holder, tuple):
            return None
        return Place(path, holder, step)

    def variables_of(self, place: Place) -> set[str]:
        """The attributes and variables through which code gets at a place. A shared list has one in each holder."""
        variables = {place.variable}
        if place.step is ABSENT and self.count_paths_to(place.holder) > 1:
            for saved in self._containers.values():
                if isinstance(saved.contents, dict):
                    variables |= {key for key, item in saved.contents.items() if item is place.holder}
        return variables

    def is_holder(self, value: Any) -> bool:
        return self._walk.is_holder(type(value))

    def has_changed_globals(self) -> bool:
        return any(isinstance(place.path[0], Global) for place in self.writes(written_storages=()).values())

    def accept_globals(self) -> None:
        """Takes the globals as they are now, for a change that cannot be made twice, such as an import's."""
        holders: list[SavedContainer | SavedFields] = [*self._containers.values(), *self._all_fields()]
        for saved in holders:
            if not saved.path or isinstance(saved.path[0], Global):
                saved.save()
        self._detector = None

    def _save_reached(self) -> None:
        for path, value, is_holder in self._walk:
            if type(value) not in access_paths.ATOM_TYPES:
                self._save(path, value, is_holder)
        for step in islice(self._walk.globals, self._seen_globals, None):
            namespace = self._walk.namespaces[step.namespace]
            if not issubclass(type(namespace.get(step.name)), access_paths.CODE_TYPES):
                self._globals.append(SavedFields((), namespace, [step].copy))
        self._seen_globals = len(self._walk.globals)
        self._detector = None

    def _all_fields(self) -> list[SavedFields]:
        return [*self._fields.values(), *self._globals]

    def _all_opaque(self) -> list[SavedOpaque | SavedScriptedAttribute]:
        return [*self._opaque.values(), *self._scripted]

    def _suspects(self) -> Iterable[int]:
        if self._detector is None:
            self._detector = ChangeDetector(self._containers)
        return self._detector.suspects()

    def _save(self, path: AccessPath, value: Any, is_holder: bool) -> None:
        kind = type(value)
        identity = id(value)
        if kind is collections.OrderedDict or kind is dict:
            self._containers.setdefault(identity, SavedContainer(path, value))
            return
        if wrapper_tensors.is_wrapper(value):  # It has no memory of its own.
            for name, inner in vars(value).items():
                if isinstance(inner, torch.Tensor):
                    self._save((*path, Attribute(name)), inner, is_holder=False)
            return
        if issubclass(kind, torch.Tensor):
            has_memory = value.layout == torch.strided and not value.is_meta and not torch.nn.parameter.is_lazy(value)
            if identity not in self._tensors and has_memory:
                self._tensors[identity] = SavedTensor(path, value)
                self._containers.setdefault(id(vars(value)), SavedContainer(path, vars(value), owner=value))
            return
        if issubclass(kind, dict | list | set | collections.deque):
            self._containers.setdefault(identity, SavedContainer(path, value))
        elif not is_holder and identity not in self._opaque and opaque_state(value) is not None:
            self._opaque[identity] = SavedOpaque(path, value)
        is_function = kind is types.FunctionType and origin.is_user_code(value.__code__.co_filename)
        if is_holder or is_function:
            attributes = access_paths.attributes_of(value)
            if attributes is not access_paths.NO_ATTRIBUTES:
                self._containers.setdefault(id(attributes), SavedContainer(path, attributes, owner=value))
            steps = access_paths.cells_of(value) if is_function else dict.fromkeys(access_paths.slots_of(kind))
            if steps and identity not in self._fields:
                self._fields[identity] = SavedFields(path, value, steps.keys)
        elif issubclass(kind, type) and identity not in self._fields and object_graph.is_user_class(value):
            self._fields[identity] = SavedClass(path, value)

    def changes(self, suspects: Iterable[int] | None = None) -> list[Change]:
        """What has been assigned in containers, attributes and variables since, apart from the modules' modes.

        `suspects` are the keys of the only `containers` that may have changed, if the caller knows them.
        """
        if suspects is None:
            suspects = self._suspects()
        found = []
        for identity in suspects:
            found += _as_changes(identity, self._containers[identity].changes())
        for fields in self._all_fields():
            found += _as_changes(id(fields.holder), {step.name: item for step, item in fields.changes().items()})
        return found

    def writes(self, written_storages: Collection[int | None] | None = None) -> dict[str, Place]:
        """The places that have been written since, each by the name that the user's code has for it.

        A trace knows the storages that were written, even with equal values. Otherwise the values are compared.
        """
        places = []
        for identity in self._suspects():
            places += _changed_places(self._containers[identity])
        for fields in self._all_fields():
            places += [Place((*fields.path, step), fields.holder, step) for step in fields.changes()]
        for saved in self._tensors.values():
            if written_storages is None:
                is_written = not saved.is_unchanged()
            else:
                storage = torch_private.storage_identity(saved.memory)
                is_written = storage in written_storages or not saved.has_same_memory()
            if is_written:
                places.append(Place(saved.path, saved.tensor))
        places += [Place(saved.path, saved.value) for saved in self._all_opaque() if not saved.is_unchanged()]
        by_name: dict[str, Place] = {}
        for place in places:  # An attribute that was assigned goes before the tensor that it held.
            by_name.setdefault(access_paths.as_source(place.path), place)
        return by_name

    def changed_indices(self, sequence: Any) -> list[int]:
        """Where one of the model's lists or deques now holds another item."""
        return [index for index in self._containers[id(sequence)].changes() if index < len(sequence)]

    def leaves_at(self, place: Place) -> Iterator[Any]:
        """What a place holds now. Older objects in it are places of their own, so they are not entered."""
        pending = [place.holder if place.step is ABSENT else access_paths.read(place.holder, place.step)]
        entered = set()
        for value in pending:  # the list grows as it is read
            kind = type(value)
            is_older = id(value) in self._containers or id(access_paths.attributes_of(value)) in self._containers
            if kind is ScriptedAttribute:
                pending.append(getattr(*value))
            elif issubclass(kind, torch.Tensor):
                yield value
            elif id(value) in entered or (is_older and value is not place.holder):
                yield id(value) if is_older else None
            elif issubclass(kind, set | frozenset):
                pending += value
            elif self.is_holder(value) or torch_private.is_numpy_on_torch_array(value):
                entered.add(id(value))
                pending += [part for pair in object_graph.contents(value) for part in pair]
            else:
                yield value

    def digest(self, place: Place) -> list[Any]:
        """A value that is equal for equal contents of a place."""
        return [_digest(leaf) for leaf in self.leaves_at(place)]

    def weights(self) -> list[torch.Tensor]:
        """The model's own floating-point tensors: parameters, buffers and plain attributes."""
        own = [saved.tensor for saved in self._tensors.values() if saved.path[0] not in self._argument_names]
        return [tensor for tensor in own if tensor.is_floating_point()]

    def copy_if_unchanged(self, tensor: torch.Tensor) -> TensorCopy | None:
        """The snapshot's copy of a tensor, if the tensor still equals it. Nothing ever writes to that copy."""
        saved = self._tensors.get(id(tensor))
        if saved is None or not saved.is_unchanged():
            return None
        return saved.contents

    def restore(self) -> bool:
        """Puts everything back. Returns whether anything but the modes had changed."""
        suspects = [self._containers[identity] for identity in self._suspects()]
        all_fields = [fields for fields in self._all_fields() if fields.changes()]
        changed = bool(all_fields) or any(container.changes() for container in suspects)
        for container in suspects:
            container.restore()
        assert self._detector is not None
        for container in self._detector.saved_in_training:
            container.restore()
        for fields in all_fields:
            fields.restore()
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for tensor in self._tensors.values():
            changed |= tensor.restore()
        for opaque in self._all_opaque():
            changed |= opaque.restore()
        return changed


def walk_from(model: torch.nn.Module) -> ObjectWalk:
    """A walk over all that the model reaches, which has yet to be taken."""
    walk = ObjectWalk(_is_open)
    for name, value in (("", model), *model.named_modules(), *model.named_parameters(), *model.named_buffers()):
        walk.add(("self", Attribute(name)) if name else ("self",), value)
    return walk


def _is_open(kind: type) -> bool:
    return issubclass(kind, _OPEN_LIBRARY_TYPES) or object_graph.is_user_class(kind)


def _has_plain_mode(module: torch.nn.Module) -> bool:
    """Whether the module keeps its mode in an attribute, and switches it with torch's own methods."""
    methods = ("train", "eval")
    return "training" in vars(module) and all(
        name not in vars(module) and getattr(type(module), name) is getattr(torch.nn.Module, name) for name in methods
    )


def _scripted_attributes(model: torch.nn.Module) -> Iterator[SavedScriptedAttribute]:
    for module_name, module in model.named_modules():
        for name in torch_private.scripted_attributes(module):
            if name != "training":
                path = ("self", Attribute(f"{module_name}.{name}".lstrip(".")))
                yield SavedScriptedAttribute(path, module, name)


def _as_changes(identity: int, changes: dict[Any, Any]) -> list[Change]:
    return [(identity, key, None if item is ABSENT else item) for key, item in changes.items()]


def _changed_places(saved: SavedContainer) -> list[Place]:
    """Each entry of a dict is a place. A list, a deque or a set is one place, as its items move."""
    if not isinstance(saved.container, dict):
        return [Place(saved.path, saved.container)]
    places = []
    for key in saved.changes():
        step = key if saved.owner is None else Attribute(key)
        places.append(Place((*saved.path, step), saved.container, key))
    return places


def _digest(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        dense = leaf.dequantize() if leaf.is_quantized else leaf.detach().to_dense()
        raw = dense.resolve_conj().resolve_neg().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return leaf.shape, leaf.dtype, hashlib.sha1(raw.view(torch.uint8).numpy().tobytes()).digest()
    if type(leaf) in access_paths.ATOM_TYPES or isinstance(leaf, np.generic | numbers.Number | enum.Enum):
        return repr(leaf)
    return type(leaf), opaque_state(leaf)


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
