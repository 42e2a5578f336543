"""Chooses the file that answers a call.

Calls are matched by class and method. Where several modules of one class are alive, a file is for those that are most
like the one that it was made from, so a student's file does not answer for its teacher. Where several files are for one
module, the first that takes the call's arguments answers it.
"""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from torchferry.compat import module_tensors
from torchferry.core import origin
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
    """The files for one method of one module. It holds for as long as the module lives, and keeps its weights."""

    module: weakref.ref[Module]
    weights_stamp: list[tuple[int, int]]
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
        #: The first call that could not be served. It is kept here, since the script may catch any exception.
        self.failure: ConversionError | None = None
        wanted: dict[str, set[str]] = {}
        for file in files:
            wanted.setdefault(file.form.class_name, set()).add(file.form.method)
        self.interceptor = Interceptor(wanted, self._handle)

    def _handle(self, module: Module, method: str, arguments: Arguments, in_pytorch: Callable[[], Any]) -> Any:
        if os.getpid() != self._process:
            raise ConversionError(
                f"The script calls {methods.class_name(module)} in a process of its own, where no file can answer.",
                hint="Run it with one process, as with num_workers=0.",
            )
        if not any(torch.is_tensor(array) for _, array in pytree.arrays([arguments.args, arguments.kwargs])):
            return NotImplemented
        with self._lock:
            try:
                return self._answer(module, method, arguments, in_pytorch)
            except ConversionError as error:
                error.where = error.where or str(origin.of_caller() or "") or None
                self.failure = self.failure or error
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
        for file in files:
            try:
                feed = file.feed_for(entry, call)
            except ConversionError as refusal:
                refusals.append(refusal)
                continue
            return file.answer(module, call, feed, in_pytorch, self._compares)
        # A file that took the arguments, and objected only to their sizes, has the most to say.
        raise min(refusals, key=lambda refusal: isinstance(refusal, OtherCallError))

    def _files_for(self, module: Module, method: str) -> list[ServedFile]:
        stamp = [(id(weight), module_tensors.write_count(weight)) for weight in module.parameters()]
        match = self._matches.get((id(module), method))
        if match is None or match.module() is not module or match.weights_stamp != stamp:
            match = _Match(weakref.ref(module), stamp, self._match(module, method))
            self._matches[id(module), method] = match
        return match.files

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
                f"The weights of the script's {name} differ from those in {file.path}. The file answered with its own."
            )
        elif not likeness.settings and not self._compares:
            self._diagnostics.warn(
                f"Some attributes of the script's {name} differ from those that {file.path} was converted with. "
                "Replay without --no-compare to see whether that matters."
            )
        if any(layer.training and _depends_on_mode(layer) for layer in module.modules()):
            self._diagnostics.warn(
                f"The script runs {name} in train mode. A file has no dropout, and the statistics that it was "
                "converted with."
            )


def _depends_on_mode(layer: Module) -> bool:
    return "Dropout" in type(layer).__name__ or getattr(layer, "running_mean", None) is not None
