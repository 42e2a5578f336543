"""Sees which modules a running script calls, with what arguments, and what it gets back.

Torch's hooks miss a direct call of `model.forward(x)`, so the watcher is a profile function (`sys.setprofile`). It
watches one call at a time: the outermost one, or that of the module which the user named. The calls nested in it only
add to its measure of work, by which the main model is later told from helpers such as transforms.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torchferry.compat import torch_private
from torchferry.compat.torch_private import MODULE_CALL_CODE
from torchferry.core.patching import profiled
from torchferry.options.inputs import Arguments
from torchferry.sources import pytree
from torchferry.sources.snapshot import Snapshot
from torchferry.sources.wrappers import unwrapped

#: While a larger model has yet to be called, the script goes on for up to this many times the wanted calls.
PATIENCE = 10
#: How many calls of a model are kept, unless the user says.
DEFAULT_CALLS = 8


class StopScript(BaseException):
    """Ends the script. It is no `Exception`, so that the script's handlers let it through."""


class ObservedCall(NamedTuple):
    """Copies of what the script passed to a model, and of what it got back."""

    arguments: Arguments
    result: Any


@dataclass
class WatchedModel:
    """A module that the script has called, and what the watcher has seen of it."""

    model: Module
    #: Its state before the first call, which may have changed its running statistics. None if it had lazy parameters.
    snapshot: Snapshot | None
    #: The layers that keep running statistics and were in train mode.
    training_norms: list[Module]
    #: The first calls, up to the wanted number.
    calls: list[ObservedCall] = field(default_factory=list)
    #: The number of all its calls that returned tensors.
    call_count: int = 0
    #: A rough measure of its computation: the elements of each layer's weights and result, over all calls.
    work: int = 0

    @classmethod
    def before_first_call(cls, model: Module, arguments: Arguments | None = None) -> WatchedModel:
        """An object among the `arguments`, such as a cache that the calls fill, is saved with the model."""
        snapshot = None
        if not any(map(torch.nn.parameter.is_lazy, model.parameters())):
            snapshot = Snapshot(model, vars(arguments) if arguments else None)
        return cls(model, snapshot, [layer for layer in model.modules() if layer.training and _keeps_statistics(layer)])


@dataclass
class _RunningCall:
    """The watched call that has begun and not yet returned."""

    frame: FrameType
    watched: WatchedModel
    arguments: Arguments
    #: The modules to put back in train mode when it returns.
    training_modules: list[Module]


class Watcher:
    """Collects a script's calls of its models, and raises `StopScript` in the script once it has seen enough."""

    def __init__(self, wanted: str | None, calls_wanted: int) -> None:
        #: A class name, or a path such as `backbone.body`. Without it, the outermost calls are watched.
        self.wanted = wanted
        self.calls_wanted = calls_wanted
        #: The watched models, by their `id`.
        self.models: dict[int, WatchedModel] = {}
        #: An ordered set of the class names and paths that were seen, to suggest if `wanted` is not among them.
        self.names: dict[str, None] = {}
        #: The path of each module within the outermost one that was called, by its `id`.
        self._paths: dict[int, str] = {}
        self._running: _RunningCall | None = None

    def active(self) -> contextlib.AbstractContextManager[None]:
        return profiled(self._profile)

    def has_seen_model_with_weights(self) -> bool:
        called = [watched.model for watched in self.models.values() if watched.calls]
        return any(next(model.parameters(), None) is not None for model in called)

    def _profile(self, frame: FrameType, event: str, result: Any) -> None:
        """Python calls this for every function of the script, so the cheapest tests come first."""
        code = frame.f_code
        if code is not MODULE_CALL_CODE and code.co_name != "forward":
            return
        if event not in ("call", "return") or not code.co_argcount:
            return
        module = frame.f_locals.get(code.co_varnames[0])
        if not isinstance(module, Module):
            return
        if event == "call":
            if self._running is None and self._is_wanted(module):
                self._begin_call(frame, module)
        elif self._running is not None:
            self._running.watched.work += _work_of(module, frame, result)
            if frame is self._running.frame:
                self._end_call(self._running, result)

    def _is_wanted(self, module: Module) -> bool:
        """Also notes the names by which the user could have asked for the module."""
        model = unwrapped(module)
        if id(module) not in self._paths:
            self._paths |= {id(submodule): path for path, submodule in model.named_modules()}
        names = [type(model).__name__, self._paths.get(id(module), "")]
        for name in names:
            if name:
                self.names[name] = None
        return self.wanted is None or self.wanted in names

    def _begin_call(self, frame: FrameType, module: Module) -> None:
        model = unwrapped(module)
        arguments = copy_arguments(arguments_in(frame))
        if id(model) not in self.models:
            self.models[id(model)] = WatchedModel.before_first_call(model, arguments)
        self._running = _RunningCall(frame, self.models[id(model)], arguments, turn_dropout_off(model))

    def _end_call(self, call: _RunningCall, result: Any) -> None:
        self._running = None
        for module in call.training_modules:
            module.training = True
        if not pytree.output_tensors(result):  # as when the call raised
            return
        watched = call.watched
        watched.call_count += 1
        if len(watched.calls) < self.calls_wanted:
            watched.calls.append(ObservedCall(call.arguments, copy_result(result)))
        if watched.call_count % self.calls_wanted == 0 and self._can_stop_after(watched):
            raise StopScript

    def _can_stop_after(self, watched: WatchedModel) -> bool:
        """Transforms are modules too, and a small model may run many times before the main one does."""
        if self.wanted is not None:
            return True
        size = _count_weights(watched.model)
        if size == 0:
            return False
        if watched.call_count >= PATIENCE * self.calls_wanted:
            return True
        return not any(_count_weights(module) > size for module in self._uncalled_modules())

    def _uncalled_modules(self) -> Iterator[Module]:
        """Yields each module in the process that has no part in common with a watched model."""
        called = {id(module) for watched in self.models.values() for module in watched.model.modules()}
        for module in living_modules():
            if called.isdisjoint(map(id, module.modules())):
                yield module


def living_modules() -> Iterator[Module]:
    for value in gc.get_objects():
        # `isinstance` would ask for `__class__`, which runs code in a proxy. A module may also be half built.
        if issubclass(type(value), Module) and torch_private.are_module_attributes(vars(value)):
            yield value


def turn_dropout_off(model: Module) -> list[Module]:
    """Sets eval mode, but for the normalization layers. Returns the modules to put back in train mode afterwards."""
    training_modules = [layer for layer in model.modules() if layer.training and not _keeps_statistics(layer)]
    for layer in training_modules:
        layer.training = False
    return training_modules


def _keeps_statistics(layer: Module) -> bool:
    return getattr(layer, "running_mean", None) is not None


def _work_of(module: Module, frame: FrameType, result: Any) -> int:
    """What a frame that returns adds to `WatchedModel.work`.

    A Python module counts at its `forward`, and its children count for themselves. A scripted module has no such
    frames, so it counts as a whole when its call returns.
    """
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if frame.f_code is MODULE_CALL_CODE and not is_scripted:
        return 0
    work = sum(weight.numel() for weight in module.parameters(recurse=is_scripted))
    if torch.is_tensor(result):
        work += result.numel()
    return work


def _count_weights(model: Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if not torch.nn.parameter.is_lazy(parameter))


def arguments_in(frame: FrameType) -> Arguments:
    """The arguments, without `self`, in a frame that has just entered a module's call or one of its methods."""
    if frame.f_code is MODULE_CALL_CODE:
        args, kwargs = torch_private.module_call_arguments(frame)
        return Arguments(args=args, kwargs=kwargs)
    declared = inspect.getargvalues(frame)
    values = declared.locals
    positional_count = frame.f_code.co_argcount
    args = tuple(values[name] for name in declared.args[:positional_count])
    kwargs = {name: values[name] for name in declared.args[positional_count:]}
    if declared.varargs:
        args += tuple(values.get(declared.varargs, ()))
    if declared.keywords:
        kwargs |= values.get(declared.keywords, {})
    return Arguments(args=args[1:], kwargs=kwargs)


def copy_arguments(arguments: Arguments) -> Arguments:
    """Copies each tensor on its own, so that two arguments which are one tensor become two inputs."""
    args, kwargs = pytree.map_arrays([arguments.args, arguments.kwargs], _copy_array)
    return Arguments(args=args, kwargs=kwargs)


def copy_result(result: Any) -> Any:
    """Copies the outputs and the numbers. Each container becomes a dict, as the user's own may not be copyable."""
    parts = [(path, _copy_array(array)) for path, array in pytree.output_tensors(result)]
    parts += [(path, leaf) for path, leaf in pytree.leaves(result) if pytree.is_number(leaf)]
    positions = {path: position for position, (path, _) in enumerate(pytree.leaves(result))}
    if all(path in positions for path, _ in parts):
        parts.sort(key=lambda part: positions[part[0]])
    root: dict[Any, Any] = {}
    for path, leaf in parts:
        *outer_keys, key = ("result", *path)
        container = root
        for outer_key in outer_keys:
            container = container.setdefault(outer_key, {})
        container[key] = leaf
    return root["result"]


def _copy_array(array: Any) -> Any:
    return array.detach().clone() if torch.is_tensor(array) else array.copy()
