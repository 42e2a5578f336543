"""Chooses the file that answers a call.

Calls are matched by class and method. Where several modules of one class are alive, a file is for those that are most
like the one that it was made from, so a student's file does not answer for its teacher. Where several files are for one
module, the first that takes the call's arguments answers it, provided that any other which does gives the same result.
"""

from __future__ import annotations

import gc
import inspect
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.jobs.replay.served_file import OtherCallError, ServedFile
from torchferry.options.inputs import Arguments
from torchferry.sources import binding, fingerprint, methods, object_graph, pytree
from torchferry.sources.fingerprint import Likeness
from torchferry.sources.script.interception import Interceptor
from torchferry.sources.script.watcher import StopScript


@dataclass
class _Match:
    """The files for one method of one module. It holds until the module dies, or the script changes it."""

    module: weakref.ref[Module]
    stamp: fingerprint.Stamp
    files: list[ServedFile]


class Dispatcher:
    """Answers the calls that its `interceptor` catches. The job owns it."""

    def __init__(self, files: Sequence[ServedFile], compares: bool, diagnostics: Diagnostics) -> None:
        self._files = files
        self._compares = compares
        self._diagnostics = diagnostics
        self._matches: dict[tuple[int, str], _Match] = {}
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._failure: ConversionError | None = None
        #: One byte that forked processes share with this one. It is set if a call of a file's was made in one.
        self._called_in_fork = mmap.mmap(-1, 1)
        wanted: dict[str, set[str]] = {}
        for file in files:
            wanted.setdefault(file.form.class_name, set()).add(file.form.method)
        self.interceptor = Interceptor(wanted, self._handle)

    @property
    def failure(self) -> ConversionError | None:
        """The first call that could not be served. It is kept here, since the script may catch any exception."""
        if self._failure is None and self._called_in_fork[0]:
            return _error_of_other_process()
        return self._failure

    def _handle(self, module: Module, method: str, arguments: Arguments, in_pytorch: Callable[[], Any]) -> Any:
        if not any(torch.is_tensor(array) for _, array in pytree.arrays([arguments.args, arguments.kwargs])):
            return NotImplemented
        if os.getpid() != self._process:
            if not self._files_for(module, method):
                return NotImplemented
            self._called_in_fork[0] = 1
            raise _error_of_other_process()
        with self._lock:
            try:
                return self._answer(module, method, arguments, in_pytorch)
            except ConversionError as error:
                error.where = error.where or str(origin.of_caller() or "") or None
                self._failure = self._failure or error
                raise StopScript from error

    def _answer(self, module: Module, method: str, arguments: Arguments, in_pytorch: Callable[[], Any]) -> Any:
        files = self._files_for(module, method)
        if not files:
            return NotImplemented
        entry = module if method == "forward" else methods.Method(module, method)
        try:
            call = binding.bind(entry, arguments)
        except UsageError:  # Python is about to reject the call too.
            return NotImplemented
        refusals = []
        for position, file in enumerate(files):
            try:
                feed = file.feed_for(entry, call)
            except ConversionError as refusal:
                refusals.append(refusal)
                continue
            for other in files[position + 1 :]:
                _check_agreement(file, feed, other, entry, call)
            result = file.answer(module, call, feed, in_pytorch, self._compares)
            self._accept_changes(module, before=self._matches[id(module), method].stamp)
            return result
        # A file that took the arguments, and objected only to their sizes, has the most to say.
        raise min(refusals, key=lambda refusal: isinstance(refusal, OtherCallError))

    def _files_for(self, module: Module, method: str) -> list[ServedFile]:
        stamp = fingerprint.stamp(module)
        match = self._matches.get((id(module), method))
        if match is None or match.module() is not module or match.stamp != stamp:
            match = _Match(weakref.ref(module), stamp, self._match(module, method))
            self._matches[id(module), method] = match
        return match.files

    def _accept_changes(self, module: Module, before: fingerprint.Stamp) -> None:
        """What a module does to itself in a call, such as filling a cache, does not make it another one."""
        stamp = fingerprint.stamp(module)
        for (owner, _), match in self._matches.items():
            if owner == id(module) and match.stamp == before:
                match.stamp = stamp

    def _match(self, module: Module, method: str) -> list[ServedFile]:
        name = methods.class_name(module)
        own = fingerprint.of(module)
        candidates = [file for file in self._files if (file.form.class_name, file.form.method) == (name, method)]
        likeness = max(file.form.fingerprint.likeness(own) for file in candidates)
        # One of torch's own classes, such as Sequential, does not say which model it is. Its layers do.
        is_generic = not object_graph.is_user_class(type(module)) and not isinstance(module, torch.jit.ScriptModule)
        if is_generic and not likeness.layers:
            return []
        files = [file for file in candidates if file.form.fingerprint.likeness(own) == likeness]
        has_weights = next(module.parameters(), None) is not None
        if not (likeness.weights and likeness.layers and (likeness.settings or has_weights)):
            files = self._without_better_owner(files, module, likeness)
        if files:
            self._warn_of_differences(module, files[0], likeness)
        else:
            self._diagnostics.warn(
                f"The script also calls a {name} whose weights or settings differ from the file's. Another {name} is "
                "the file's model, so this one ran in PyTorch."
            )
        return files

    def _without_better_owner(self, files: list[ServedFile], module: Module, likeness: Likeness) -> list[ServedFile]:
        """Leaves out the files that another living module is more like."""
        gc.collect()
        instances = self.interceptor.instances_of(methods.class_name(module))
        rivals = [fingerprint.of(other) for other in instances if other is not module]
        return [file for file in files if all(file.form.fingerprint.likeness(each) <= likeness for each in rivals)]

    def _warn_of_differences(self, module: Module, file: ServedFile, likeness: Likeness) -> None:
        name = file.form.class_name
        if not likeness.weights:
            self._diagnostics.warn(
                f"The weights of the script's {name} differ from those in {file.path}. The file answers with its own."
            )
        elif not likeness.settings and not self._compares:
            self._diagnostics.warn(
                f"Some attributes of the script's {name} differ from those that {file.path} was converted with. "
                "Replay without --no-compare to see whether that matters."
            )
        if any(layer.training and _depends_on_mode(layer) for layer in module.modules()):
            self._diagnostics.warn(
                f"The script runs {name} in train mode. A file computes eval mode: it has no dropout, and the "
                "statistics that it was converted with."
            )


def _check_agreement(file: ServedFile, feed: Feed, other: ServedFile, entry: Module, call: binding.Call) -> None:
    """Two files may fit a module equally, as when it has the weights of neither. Then the choice must not matter."""
    if file.has_state and file.form.fingerprint == other.form.fingerprint:
        return
    try:
        other_feed = other.feed_for(entry, call)
    except ConversionError:
        return
    if not (file.has_state or other.has_state):
        outputs = file.try_out(feed)
        others = other.try_out(other_feed)
        if len(outputs) == len(others) and all(map(_are_equal, outputs, others)):
            return
    raise ConversionError(
        f"{file.path} and {other.path} fit this call of {file.form.name} equally, and give different results.",
        hint="Run the script with the weights that the files were made from, or replay one file.",
    )


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=True)


def _error_of_other_process() -> ConversionError:
    return ConversionError(
        "The script calls its model in a process of its own, where no file can answer.",
        hint="Run it with one process, as with num_workers=0.",
    )


def _depends_on_mode(layer: Module) -> bool:
    if "Dropout" in type(layer).__name__ or getattr(layer, "running_mean", None) is not None:
        return True
    if not object_graph.is_user_class(type(layer)):
        return False
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return code is not None and "training" in code.co_names
