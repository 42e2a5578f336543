"""Runs the user's own script, with no window and no keyboard, until it has shown us its model."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from PIL import Image

from torchferry.compat.scope import Compat
from torchferry.core import origin
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.patching import patched
from torchferry.core.request import Arguments
from torchferry.sources.models import pickles
from torchferry.sources.script.watcher import StopScript, Watcher

_WINDOW_FUNCTIONS = (
    "imshow",
    "namedWindow",
    "moveWindow",
    "resizeWindow",
    "destroyWindow",
    "destroyAllWindows",
    "setMouseCallback",
)


@dataclass
class Script:
    """A file, or the name of a module as after `python -m`."""

    name: str
    arguments: list[str]
    is_module: bool

    @classmethod
    def parse(cls, words: Sequence[str]) -> Script:
        words = list(
            words[1:]
            if words and Path(words[0]).name.lower().startswith("python") and not words[0].endswith(".py")
            else words
        )
        is_module = words[:1] == ["-m"]
        if len(words) <= is_module:
            raise UsageError(
                "Name the script to run.", hint="For example: torchferry record -o m.onnx -- detect.py --weights w.pth"
            )
        if not is_module and not os.path.isfile(words[0]):
            raise UsageError(f"There is no file {words[0]}.")
        return cls(words[is_module], words[is_module + 1 :], is_module)

    @property
    def folder(self) -> Path:
        return Path.cwd() if self.is_module else Path(self.name).resolve().parent


def run(script: Script, watcher: Watcher, compat: Compat, trust_pickle: bool) -> Arguments | None:
    """Returns the arguments of its call of `torch.onnx.export`, if it makes one."""
    exports: list[Arguments] = []

    def export(*args: Any, **kwargs: Any) -> None:
        exports.append(Arguments(args, kwargs))
        raise StopScript

    with contextlib.ExitStack() as stack:
        stack.enter_context(_unattended(compat))
        stack.enter_context(patched(sys, "argv", [script.name, *script.arguments]))
        stack.enter_context(patched(torch, "load", _tolerant(torch.load, compat, trust_pickle)))
        for owner, name in (
            (torch.onnx, "export"),
            (torch.onnx, "_export"),
            (torch.onnx.utils, "export"),
            (torch.onnx.utils, "_export"),
        ):
            stack.enter_context(patched(owner, name, export))
        stack.callback(os.chdir, os.getcwd())
        complaints = stack.enter_context(contextlib.redirect_stderr(_Tee(sys.stderr)))
        try:
            with compat.loading(), watcher.active():
                runpy.run_module(script.name, None, "__main__", True) if script.is_module else runpy.run_path(
                    os.path.abspath(script.name), None, "__main__"
                )
        except StopScript:
            if not exports:
                compat.diagnostics.note(f"Stopped the script after {watcher.enough} calls of its model.")
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code:
                _failed(script, error, complaints.getvalue(), watcher, compat)
    compat.kernels.install()
    return exports[0] if exports else None


def _failed(script: Script, error: BaseException, complaints: str, watcher: Watcher, compat: Compat) -> None:
    cause = error.message if isinstance(error, ConversionError) else describe_exception(error)
    if isinstance(error, SystemExit):
        cause = " ".join([f"It exits with {error.code}.", *complaints.strip().splitlines()[-1:]])
    if any(watched.calls and next(watched.model.parameters(), None) is not None for watched in watcher.models.values()):
        compat.diagnostics.warn(f"The script failed after it had called its model. {cause}")
    elif isinstance(error, ConversionError):
        raise error
    else:
        raise UsageError(
            f"{script.name} fails before it has called a model. {cause}", origin.of_exception(error)
        ) from error


class _Tee(io.StringIO):
    def __init__(self, stream: Any) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text)
        return super().write(text)

    def fileno(self) -> int:
        return int(self._stream.fileno())


@contextlib.contextmanager
def _unattended(compat: Compat) -> Iterator[None]:
    def stay_closed(*_: Any, **__: Any) -> None:
        compat.diagnostics.repair("Kept the script's windows from opening.")

    def blind(cv2: ModuleType, stack: contextlib.ExitStack) -> None:
        for name in _WINDOW_FUNCTIONS:
            stack.enter_context(patched(cv2, name, stay_closed))
        for name in ("waitKey", "waitKeyEx", "pollKey"):
            stack.enter_context(patched(cv2, name, lambda *_, **__: -1))

    def no_plots(pyplot: ModuleType, stack: contextlib.ExitStack) -> None:
        for name in ("show", "pause", "waitforbuttonpress"):
            stack.enter_context(patched(pyplot, name, stay_closed))

    compat.when_loaded("cv2", blind)
    compat.when_loaded("matplotlib.pyplot", no_plots)
    with (
        mock.patch.dict(os.environ, MPLBACKEND="Agg"),
        patched(Image.Image, "show", stay_closed),
        patched(sys, "stdin", io.StringIO()),
    ):
        yield


def _tolerant(load: Callable[..., Any], compat: Compat, trust: bool) -> Callable[..., Any]:
    """Old scripts expect `torch.load` to take whatever was saved beside the weights."""

    def tolerant(file: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(file, *args, **kwargs)
        except pickle.UnpicklingError:
            if not isinstance(file, str | os.PathLike):
                raise
        content, refused = pickles.load(Path(file), trust)
        if refused:
            compat.diagnostics.repair(
                f"Read only the plain data in {os.path.basename(file)}. If the script needs its objects, add "
                "--trust-pickle."
            )
        return content

    return tolerant
