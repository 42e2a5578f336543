"""The parts of a `Snapshot`. Each keeps what one object held, tells whether that has changed, and puts it back."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.compat import torch_private
from torchferry.sources import access_paths, object_graph, random_state
from torchferry.sources.access_paths import ABSENT, AccessPath, Attribute
from torchferry.sources.copy_on_write import TensorCopy

_METHOD_TYPES = frozenset({types.FunctionType, property, classmethod, staticmethod})


class SavedContainer:
    """One of the model's dicts, lists, sets or deques, with a shallow copy. Items are compared by identity.

    `owner` is the object whose `__dict__` it is, if there is one.
    """

    def __init__(self, path: AccessPath, container: Any, owner: Any = None) -> None:
        self.path = path
        self.container = container
        self.owner = owner
        self.contents: Any = None
        self.save()

    def save(self) -> None:
        plain = access_paths.plain_type(self.container)
        self.contents = list(plain.__iter__(self.container))
        if isinstance(self.container, dict):
            self.contents = {key: dict.__getitem__(self.container, key) for key in self.contents}

    def changes(self) -> dict[Any, Any]:
        """The new item, or `ABSENT`, at each key or index that differs. The mode of a module does not count."""
        if not isinstance(self.contents, dict):
            return _differences(dict(enumerate(self.contents)), dict(enumerate(self.container)))
        changes = _differences(self.contents, dict(dict.items(self.container)))
        if isinstance(self.owner, torch.nn.Module):
            changes.pop("training", None)
        return changes

    def restore(self) -> None:
        if not differs(self.container, self.contents):
            return
        plain = access_paths.plain_type(self.container)
        plain.clear(self.container)
        if isinstance(self.container, dict):
            for key, value in self.contents.items():
                plain.__setitem__(self.container, key, value)
        elif isinstance(self.container, set):
            plain.update(self.container, self.contents)
        else:
            plain.extend(self.container, self.contents)


class SavedFields:
    """The slots of an object, the attributes of a class, the closure of a function, or some globals of a module.

    `steps` lists them. Functions, classes and modules are left alone: imports and patches bind those at any time.
    """

    def __init__(self, path: AccessPath, holder: Any, steps: Callable[[], Any]) -> None:
        self.path = path
        self.holder = holder
        self._steps = steps
        self._contents = self._read()

    def save(self) -> None:
        self._contents = self._read()

    def _read(self) -> dict[Any, Any]:
        return {step: access_paths.read(self.holder, step) for step in self._steps()}

    def changes(self) -> dict[Any, Any]:
        current = self._read()
        if list(current) == list(self._contents) and not differs(current.values(), self._contents.values()):
            return {}
        changes = _differences(self._contents, current)
        return {step: new for step, new in changes.items() if not _binds_code(self._contents.get(step, ABSENT), new)}

    def restore(self) -> None:
        for step in self.changes():
            access_paths.assign(self.holder, step, self._contents.get(step, ABSENT))


class SavedClass(SavedFields):
    """The attributes of a class, but for its methods. A library's class has hundreds, and seldom changes any."""

    def __init__(self, path: AccessPath, kind: type) -> None:
        super().__init__(path, kind, functools.partial(_class_attributes, kind))
        self._namespace = dict(vars(kind))

    def save(self) -> None:
        super().save()
        self._namespace = dict(vars(self.holder))

    def changes(self) -> dict[Any, Any]:
        namespace = vars(self.holder)
        if differs(namespace.keys(), self._namespace.keys()) or differs(namespace.values(), self._namespace.values()):
            return super().changes()
        return {}


def _class_attributes(kind: type) -> list[Attribute]:
    return [
        Attribute(name)
        for name, value in vars(kind).items()
        if type(value) not in _METHOD_TYPES and not access_paths.is_special(name)
    ]


def _binds_code(old: Any, new: Any) -> bool:
    if old is ABSENT:
        return issubclass(type(new), access_paths.CODE_TYPES)
    return issubclass(type(old), access_paths.CODE_TYPES)


class SavedTensor:
    """One of the model's tensors, with the memory that it pointed to and the values that were there."""

    def __init__(self, path: AccessPath, tensor: torch.Tensor) -> None:
        self.path = path
        self.tensor = tensor
        #: An alias that keeps the storage, shape and dtype, even if the model assigns to `tensor.data`.
        self.memory = tensor.detach()
        self.contents = TensorCopy(tensor.detach())
        self.requires_grad = tensor.requires_grad
        #: A model that calls `backward()` adds to this in place, or replaces it.
        self.grad = tensor.grad if tensor.is_leaf else None
        self._saved_grad = None
        if self.grad is not None and self.grad.layout == torch.strided:
            self._saved_grad = SavedTensor(path, self.grad)

    def has_same_memory(self) -> bool:
        tensor = self.tensor
        if tensor.is_quantized:  # It has no `is_set_to`.
            return torch_private.shares_memory(tensor, self.memory) and tensor.shape == self.memory.shape
        return (
            tensor.dtype == self.memory.dtype and tensor.device == self.memory.device and tensor.is_set_to(self.memory)
        )

    def is_unchanged(self) -> bool:
        return self.has_same_memory() and self.contents.matches(self.memory)

    def restore(self) -> bool:
        """Returns whether the memory or the values had changed."""
        tensor = self.tensor
        memory = self.memory
        has_same_gradient = tensor.is_leaf and tensor.grad is None and self.grad is None
        if has_same_gradient and tensor.requires_grad == self.requires_grad and self.is_unchanged():
            return False  # This is the usual case, and entering the modes below would take longer than the test.
        changed = False
        with torch.inference_mode(memory.is_inference()), torch.no_grad():
            if not self.has_same_memory():
                tensor.data = memory
                changed = True
            if not self.contents.matches(memory):
                # An expanded axis (stride 0) cannot be written to as a whole, so only its first row is.
                rows = tuple(slice(None) if stride else slice(1) for stride in memory.stride())
                memory.data[rows] = self.contents.tensor[rows]  # through `.data`, so that autograd sees no write
                changed = True
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if self._saved_grad is not None:
                changed |= self._saved_grad.restore()
            if tensor.is_leaf and tensor.grad is not self.grad:
                tensor.grad = self.grad
                changed = True
        return changed


class SavedOpaque:
    """A NumPy array, a random generator or an iterator: an object whose state is not in items or attributes."""

    def __init__(self, path: AccessPath, value: Any) -> None:
        self.path = path
        self.value = value
        self._state = opaque_state(value)
        self._rewind = _rewinder(value, self._state)

    def is_unchanged(self) -> bool:
        return bool(opaque_state(self.value) == self._state)

    def restore(self) -> bool:
        """Returns whether it had changed. Python has no way to rewind a generator, nor some other iterators."""
        if self.is_unchanged():
            return False
        if self._rewind is not None:
            self._rewind()
        return True


class SavedScriptedAttribute:
    """An attribute of a scripted module. It lives in C++, so each read gives a new copy of a number or a list."""

    def __init__(self, path: AccessPath, module: torch.nn.Module, name: str) -> None:
        self.path = path
        self.value = ScriptedAttribute(module, name)
        self._contents = getattr(module, name)

    def is_unchanged(self) -> bool:
        before = torch_private.tree_leaves(self._contents)
        after = torch_private.tree_leaves(getattr(*self.value))
        return len(before) == len(after) and all(map(_is_same_scripted_leaf, before, after))

    def restore(self) -> bool:
        if self.is_unchanged():
            return False
        setattr(self.value.module, self.value.name, self._contents)
        return True


class ScriptedAttribute(NamedTuple):
    """Names an attribute of a scripted module. It stands for the value, which has no lasting identity in Python."""

    module: torch.nn.Module
    name: str


def _is_same_scripted_leaf(old: Any, new: Any) -> bool:
    """The objects of scripted classes, such as packed weights, cannot be compared, and so count as unchanged."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return torch_private.tensor_identity(old) == torch_private.tensor_identity(new)
    return type(old) is type(new) and (type(old) not in access_paths.ATOM_TYPES or repr(old) == repr(new))


def opaque_state(value: Any) -> Any:
    """A value that changes whenever such an object does. It is None for any other object."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return value.tobytes()
    if issubclass(kind, bytearray):
        return bytes(value)
    if issubclass(kind, random_state.GENERATORS):
        return random_state.get_state(value)
    if not object_graph.is_builtin_iterator(value):
        return None
    held = [item if type(item) in (int, float) else id(item) for item in access_paths.referents_of(value)]
    return object_graph.position_of(value), held


def _rewinder(value: Any, state: Any) -> Callable[[], object] | None:
    """A function that brings the object back to its present `state`, if there can be one."""
    if isinstance(value, np.ndarray):
        return functools.partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if isinstance(value, bytearray):
        return functools.partial(value.__setitem__, slice(None), state)
    if isinstance(value, random_state.GENERATORS):
        return functools.partial(random_state.set_state, value, state)
    if type(value) in (type(iter([])), type(iter(()))):
        _, _, *position = value.__reduce__()  # there is none once it is exhausted
        return functools.partial(value.__setstate__, *position) if position else None
    return None


def _differences(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    keys = [key for key in {**before, **after} if after.get(key, ABSENT) is not before.get(key, ABSENT)]
    return {key: after.get(key, ABSENT) for key in keys}


def differs(current: Any, saved: Any) -> bool:
    """Whether two collections hold other objects, or hold them in another order."""
    if len(current) != len(saved):
        return True
    if isinstance(saved, dict):
        return any(map(operator.is_not, current, saved)) or any(
            dict.get(current, key) is not saved[key] for key in saved
        )
    return any(map(operator.is_not, current, saved))
