"""Sees which modules a running script calls, with what, and what it gets back."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from torchferry.core.request import Arguments
from torchferry.sources import pytree
from torchferry.sources.bound_model import to_numpy, unwrapped
from torchferry.sources.snapshot import Snapshot

_CALL = Module._call_impl.__code__
_PATIENCE = 10  # times the wanted calls, while a larger model has yet to be called


class StopScript(BaseException):
    """Ends the script. It is no `Exception`, so that the script's handlers let it through."""


@dataclass
class WatchedModel:
    model: Module
    #: From before its first call, which may have changed its running statistics.
    snapshot: Snapshot | None
    #: The layers that keep running statistics and were in train mode.
    training_norms: list[Module]
    calls: list[tuple[Arguments, list[np.ndarray]]] = field(default_factory=list)
    count: int = 0
    work: int = 0


@dataclass
class _Open:
    frame: FrameType
    watched: WatchedModel
    arguments: Arguments
    training: list[Module]


class Watcher:
    """A profile function, as hooks miss a direct call of `forward`."""

    def __init__(self, wanted: str | None, enough: int) -> None:
        """`wanted` is a class name or a path such as `backbone.body`. Without it, the outermost calls are watched."""
        self.wanted, self.enough = wanted, enough
        self.models: dict[int, WatchedModel] = {}
        self.names: dict[str, None] = {}
        self._paths: dict[int, str] = {}
        self._open: _Open | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        previous = sys.getprofile()
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(previous)

    def _profile(self, frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if (code is not _CALL and code.co_name != "forward") or event not in ("call", "return") or not code.co_argcount:
            return
        module = frame.f_locals.get(code.co_varnames[0])
        if not isinstance(module, Module):
            return
        if event == "call" and self._open is None and self._is_wanted(module):
            self._begin(frame, module)
        elif event == "return" and self._open is not None:
            if code is not _CALL or isinstance(module, torch.jit.ScriptModule):
                weights = module.parameters(recurse=isinstance(module, torch.jit.ScriptModule))
                self._open.watched.work += sum(x.numel() for x in (*weights, *[result] * torch.is_tensor(result)))
            if frame is self._open.frame:
                self._end(self._open, result)

    def _is_wanted(self, module: Module) -> bool:
        if id(module) not in self._paths:
            self._paths |= {id(each): path for path, each in unwrapped(module).named_modules()}
        names = [type(unwrapped(module)).__name__, self._paths.get(id(module), "")]
        self.names |= dict.fromkeys(filter(None, names))
        return self.wanted is None or self.wanted in names

    def _begin(self, frame: FrameType, module: Module) -> None:
        model = unwrapped(module)
        training = [each for each in model.modules() if each.training]
        norms = [each for each in training if getattr(each, "running_mean", None) is not None]
        if id(model) not in self.models:
            is_ready = not any(map(torch.nn.parameter.is_lazy, model.parameters()))
            self.models[id(model)] = WatchedModel(model, Snapshot(model) if is_ready else None, norms)
        # Each tensor is copied on its own, which tells apart two arguments that are one tensor.
        given = _arguments(frame)
        copies = pytree.rebuilt(
            [given.args, given.kwargs], lambda x: x.detach().clone() if torch.is_tensor(x) else x.copy()
        )
        for each in training:
            each.training = any(each is norm for norm in norms)  # dropout is off
        self._open = _Open(frame, self.models[id(model)], Arguments(*copies), training)

    def _end(self, call: _Open, result: Any) -> None:
        self._open, watched = None, call.watched
        for module in call.training:
            module.training = True
        if outputs := [leaf for _, leaf in pytree.results(result)]:  # there are none if it raised
            watched.count += 1
            if len(watched.calls) < self.enough:
                watched.calls.append((call.arguments, [to_numpy(output) for output in outputs]))
            if watched.count % self.enough == 0 and self._is_enough(watched):
                raise StopScript

    def _is_enough(self, watched: WatchedModel) -> bool:
        """Transforms are modules too, and a small model may run many times before the main one does."""
        if self.wanted is not None:
            return True
        size = _size(watched.model)
        called = {id(each) for other in self.models.values() for each in other.model.modules()}
        idle = [each for each in gc.get_objects() if issubclass(type(each), Module) and "_modules" in vars(each)]
        larger = any(_size(each) > size for each in idle if called.isdisjoint(map(id, each.modules())))
        return size > 0 and (not larger or watched.count >= _PATIENCE * self.enough)


def _size(model: Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if not torch.nn.parameter.is_lazy(parameter))


def _arguments(frame: FrameType) -> Arguments:
    if frame.f_code is _CALL:
        return Arguments(frame.f_locals["args"], frame.f_locals["kwargs"])
    names, rest, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    positional = (*(values[name] for name in names[1:count]), *values.get(rest or "", ()))
    return Arguments(positional, {name: values[name] for name in names[count:]} | values.get(keywords or "", {}))
