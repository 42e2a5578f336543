"""Sees every call that a running script makes of a module or of its methods, from outside any other such call.

    z = vae.encode(x)          an entry point; the layers that it calls are not
    vae.evaluate(loader)       takes no tensor, so it is looked through, and the calls in it are entry points
    vae.show(x)                returns no tensor, so it is looked through too

What a method returns is known only afterwards. So during its first call, the calls inside it are noted as well, and are
forgotten if it does return tensors. Calls that a module makes while it is being built never count.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from torchferry.core.errors import UsageError
from torchferry.core.patching import profiled
from torchferry.options.inputs import Arguments
from torchferry.sources import binding, fingerprint, methods, pytree, state_places
from torchferry.sources.script import frames, watcher
from torchferry.sources.script.call_groups import CallGroup, Outline
from torchferry.sources.script.watcher import ObservedCall, StopScript, WatchedModel
from torchferry.sources.wrappers import unwrapped

#: A module's `id`, and the name of one of its methods.
_Entry = tuple[int, str]
_Groups = dict[tuple[_Entry, Hashable], CallGroup]


@dataclass
class _RunningCall:
    """A call with tensors that has begun, and not yet returned."""

    frame: FrameType
    entry: _Entry
    watched: WatchedModel
    outline: Outline
    #: Copies of the arguments, if the call is to be kept.
    arguments: Arguments | None
    training_modules: list[Module]
    #: Set if the calls inside this one are being noted: the groups as they were before it.
    groups_before: _Groups | None
    #: The script's own arguments, and for a first call that may fill a cache, a digest of each that could be one.
    given: binding.Call
    digests: dict[str, str]


@dataclass
class _Setter:
    """A running call that was given arrays, and may leave what it makes of them on its module."""

    frame: FrameType
    module: Module
    method: str
    attributes_before: dict[str, Any]


class EntryWatcher:
    """Collects a script's calls in groups. With `calls_wanted`, it raises `StopScript` once it has seen enough."""

    def __init__(self, wanted: Sequence[str], calls_wanted: int | None, is_stateful: bool) -> None:
        #: Classes, methods or paths, at any depth. Without any, all the outermost calls are watched.
        self.wanted = wanted
        self.calls_wanted = calls_wanted
        #: Ordered sets: the names that the user could have asked for, and the calls that no file can stand for.
        self.names: dict[str, None] = {}
        self.looked_through: dict[str, None] = {}
        #: By a module's `id` and the name of an attribute: the method that assigned tensors to it, and returned none.
        self.assigned: dict[tuple[int, str], str] = {}
        #: The `id` of each module whose weights or attributes the script has changed between two calls.
        self.changed_modules: set[int] = set()
        #: For each entry point: its module's stamp after the last call, and how often the weights or the rest changed.
        self._stamps: dict[_Entry, fingerprint.Stamp] = {}
        self._changes: collections.Counter[tuple[_Entry, bool]] = collections.Counter()
        self._is_stateful = is_stateful
        #: For each entry point: the arguments that its first call filled, as it was given them. They are state.
        self._caches: dict[_Entry, dict[str, Any]] = {}
        self._groups: _Groups = {}
        self._watched: dict[_Entry, WatchedModel] = {}
        self._returns_tensors: dict[_Entry, bool] = {}
        self._paths: dict[int, str] = {}
        self._entered_modules: set[int] = set()
        self._stack: list[_RunningCall] = []
        self._setters: list[_Setter] = []

    @property
    def groups(self) -> list[CallGroup]:
        """In the order of their first calls."""
        return list(self._groups.values())

    def has_seen_model_with_weights(self) -> bool:
        return any(next(group.watched.model.parameters(), None) is not None for group in self.groups)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return profiled(self._profile)

    def _profile(self, frame: FrameType, event: str, result: Any) -> None:
        """Python calls this for every function of the script, so the cheapest tests come first."""
        if event == "return":
            if self._stack and frame is self._stack[-1].frame:
                self._end_call(self._stack.pop(), result)
            if self._setters and frame is self._setters[-1].frame:
                self._end_setter(self._setters.pop())
        elif event == "call" and frames.may_be_method(frame.f_code):
            module = frames.module_of(frame)
            if module is not None:
                self._entered_modules.add(id(module))
                if not self._stack or self._stack[-1].groups_before is not None:
                    self._consider(frame, module)

    def _consider(self, frame: FrameType, module: Module) -> None:
        name = frames.method_of(frame, module)
        if name is None or frames.is_under_construction(frame):
            return
        # A private method that another method calls is a detail of that one, even where that is looked through.
        if name.startswith("_") and name not in self.wanted and frames.is_called_by_module(frame):
            return
        if name == "forward":
            module = unwrapped(module)
        if not self._is_wanted(module, name):
            return
        arguments = watcher.arguments_in(frame)
        arrays = [array for _, array in pytree.arrays([arguments.args, arguments.kwargs])]
        if arrays and name != "forward":
            self._setters.append(_Setter(frame, module, name, _attributes(module)))
        if any(map(torch.is_tensor, arrays)) and self._returns_tensors.get((id(module), name), True):
            self._begin_call(frame, module, name, arguments)
        elif name == "forward":
            self.looked_through[f"{methods.class_name(module)}.forward"] = None

    def _is_wanted(self, module: Module, method: str) -> bool:
        """Also notes the names by which the user could have asked for the call."""
        if id(module) not in self._paths:
            self._paths |= {id(submodule): path for path, submodule in module.named_modules()}
        owners = [name for name in (methods.class_name(module), self._paths.get(id(module))) if name]
        names = [f"{owner}.{method}" for owner in owners]
        if method == "forward":
            names += owners
        if method != "forward" or not self._paths.get(id(module)):
            names.append(method)
        self.names |= dict.fromkeys(names)
        return not self.wanted or any(name in self.wanted for name in names)

    def _begin_call(self, frame: FrameType, module: Module, name: str, arguments: Arguments) -> None:
        entry = (id(module), name)
        if entry not in self._watched:
            callee = module if name == "forward" else methods.Method(module, name)
            self._watched[entry] = WatchedModel.before_first_call(callee, watcher.copy_arguments(arguments))
        watched = self._watched[entry]
        try:
            call = binding.bind(watched.model, arguments)
        except UsageError:  # Python is about to reject the call too.
            return
        caches = self._caches.get(entry, {})
        outline = Outline.of(watched.model, call, without=caches)
        group = self._groups.get((entry, outline.form))
        kept = None
        follows_change = self._follows_change(entry, module)
        if group is None or group.wants(outline, self.calls_wanted) or follows_change:
            with_first_caches = replace(call, values=call.values | caches)
            kept = watcher.copy_arguments(with_first_caches.with_tensors(with_first_caches.arrays_as_given()))
        digests = {}
        if self._is_stateful and kept is not None and entry not in self._caches:
            digests = _digests_of_containers(module, call)
        groups_before = None
        if name != "forward" and entry not in self._returns_tensors:
            groups_before = {key: each.copy() for key, each in self._groups.items()}
        training_modules = watcher.turn_dropout_off(module)
        running = _RunningCall(frame, entry, watched, outline, kept, training_modules, groups_before, call, digests)
        self._stack.append(running)

    def _follows_change(self, entry: _Entry, module: Module) -> bool:
        """Whether to keep a call because the script has changed the module. The file is verified on it then."""
        before = self._stamps.get(entry)
        if before is None:
            return False
        now = fingerprint.stamp(module)
        has_new_weights = now.weights != before.weights
        if not has_new_weights and now.settings == before.settings:
            return False
        self.changed_modules.add(id(module))
        self._changes[entry, has_new_weights] += 1
        return self.calls_wanted is None and self._changes[entry, has_new_weights] <= watcher.DEFAULT_CALLS

    def _end_call(self, call: _RunningCall, result: Any) -> None:
        for module in call.training_modules:
            module.training = True
        if frames.has_raised(call.frame):
            return
        has_tensors = _has_tensors(result, call.entry[1])
        self._returns_tensors.setdefault(call.entry, has_tensors)
        if not has_tensors:
            owner = methods.owner_of(call.watched.model)
            self.looked_through[f"{methods.class_name(owner)}.{call.entry[1]}"] = None
            return
        if call.groups_before is not None:
            self._groups = call.groups_before
        if not self._is_stateful:  # There, the calls that are kept must be a sequence.
            self._stamps[call.entry] = fingerprint.stamp(methods.owner_of(call.watched.model))
        if call.digests:
            self._find_caches(call)
        group = self._groups.setdefault((call.entry, call.outline.form), CallGroup(call.watched))
        observed = None if call.arguments is None else ObservedCall(call.arguments, watcher.copy_result(result))
        group.add(call.outline, observed)
        if call.groups_before is not None:
            in_use = {entry for entry, _ in self._groups} | {running.entry for running in self._stack}
            self._watched = {entry: watched for entry, watched in self._watched.items() if entry in in_use}
        if self._can_stop_after(call.entry):
            raise StopScript

    def _find_caches(self, call: _RunningCall) -> None:
        """A cache has another form in every call, so it is left out of what tells the groups apart."""
        assert call.arguments is not None
        entry = call.watched.model
        first = binding.bind(entry, call.arguments)
        digests = _digests_of_containers(entry, call.given)
        filled = [name for name, before in call.digests.items() if digests.get(name) != before]
        self._caches[call.entry] = {name: first.values[name] for name in filled}
        call.outline = Outline.of(entry, first, without=filled)

    def _end_setter(self, setter: _Setter) -> None:
        name = setter.method
        if self._returns_tensors.get((id(setter.module), name)):
            return
        for attribute, value in _attributes(setter.module).items():
            if value is not setter.attributes_before.get(attribute) and pytree.arrays(value):
                self.assigned[id(setter.module), attribute] = f"{methods.class_name(setter.module)}.{name}"

    def _can_stop_after(self, entry: _Entry) -> bool:
        """A model may be called only once, or only after many calls of another. So one that lags is waited for."""
        if self.calls_wanted is None:
            return False
        counts: dict[_Entry, int] = {}
        for (each, _), group in self._groups.items():
            counts[each] = counts.get(each, 0) + group.count
        if counts[entry] >= watcher.PATIENCE * self.calls_wanted:
            return self.has_seen_model_with_weights() or bool(self.wanted)
        if self._stack or counts[entry] % self.calls_wanted or min(counts.values()) < self.calls_wanted:
            return False
        if self.wanted:
            return all(name in self.names for name in self.wanted)
        return self.has_seen_model_with_weights() and not self._has_unused_layers()

    def _has_unused_layers(self) -> bool:
        unused = (module for module in watcher.living_modules() if id(module) not in self._entered_modules)
        return any(next(module.parameters(recurse=False), None) is not None for module in unused)


def _has_tensors(result: Any, method: str) -> bool:
    """A method that returns NumPy arrays has left PyTorch, and the calls inside it are what computes."""
    outputs = [output for _, output in pytree.output_tensors(result)]
    if method == "forward":
        return bool(outputs)
    return any(map(torch.is_tensor, outputs))


def _digests_of_containers(module: Module, call: binding.Call) -> dict[str, str]:
    """The argument that holds the first tensor is an input, whatever the model does to it."""
    first_path, _ = call.tensors()[0]
    names = [name for name, value in call.values.items() if name != first_path[0] and not pytree.is_array(value)]
    return {name: state_places.digest([[name]], module, call.values) for name in names}


def _attributes(module: Module) -> dict[str, Any]:
    return vars(module) | dict(module.named_buffers(recurse=False))
