"""Runs the user's own script, with no windows and no keyboard, until it has shown its model.

The script runs in this process, so that its model can be converted afterwards. It ends by itself, or is stopped when
the watcher has seen enough calls, or when it calls `torch.onnx.export`.
"""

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
from typing import Any, TextIO
from unittest import mock

import torch
from PIL import Image

from torchferry.compat import torch_private
from torchferry.compat.scope import Compat
from torchferry.core import origin
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.patching import patched
from torchferry.options.inputs import Arguments
from torchferry.sources.models import pickles
from torchferry.sources.script import endings
from torchferry.sources.script.entry_watcher import EntryWatcher
from torchferry.sources.script.watcher import StopScript, Watcher

_OPENCV_WINDOW_FUNCTIONS = (
    "imshow",
    "namedWindow",
    "moveWindow",
    "resizeWindow",
    "destroyWindow",
    "destroyAllWindows",
    "setMouseCallback",
)
_OPENCV_KEY_FUNCTIONS = ("waitKey", "waitKeyEx", "pollKey")
#: What those return when no key was pressed.
_OPENCV_NO_KEY = -1
_PYPLOT_WINDOW_FUNCTIONS = ("show", "pause", "waitforbuttonpress")


@dataclass
class Script:
    """The user's command: a script with its arguments."""

    #: A file, or the name of a module as after `python -m`.
    name: str
    arguments: list[str]
    is_module: bool

    @classmethod
    def parse(cls, words: Sequence[str], command: str = "record -o m.onnx") -> Script:
        """Reads `[python] FILE ARGS...` or `[python] -m MODULE ARGS...`. `command` is for the example in an error."""
        words = list(words)
        if words and _is_interpreter(words[0]):
            del words[0]
        is_module = words[:1] == ["-m"]
        if is_module:
            del words[0]
        if not words:
            hint = f"For example: torchferry {command} -- detect.py --weights w.pth"
            raise UsageError("Name the script to run.", hint=hint)
        name, *arguments = words
        if not is_module and not os.path.isfile(name):
            raise UsageError(f"There is no file {name}.")
        return cls(name, arguments, is_module)

    @property
    def folder(self) -> Path:
        """The folder that Python would put first on `sys.path` for it."""
        if self.is_module:
            return Path.cwd()
        return Path(self.name).resolve().parent


def _is_interpreter(word: str) -> bool:
    return Path(word).name.lower().startswith("python") and not word.endswith(".py")


@contextlib.contextmanager
def environment(script: Script, compat: Compat, trust_pickle: bool) -> Iterator[None]:
    """What a script runs in: its own arguments, no windows, and a `torch.load` that reads old checkpoints."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_windows(compat))
        stack.enter_context(patched(sys, "argv", [script.name, *script.arguments]))
        stack.enter_context(patched(torch, "load", _with_fallback(torch.load, compat, trust_pickle)))
        stack.enter_context(endings.unwinding_exit())
        stack.callback(os.chdir, os.getcwd())
        yield


def run(script: Script, watcher: Watcher | EntryWatcher, compat: Compat, trust_pickle: bool) -> Arguments | None:
    """Runs the script under the watcher. Returns the arguments of its call of `torch.onnx.export`, if it makes one."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(script, compat, trust_pickle))
        stack.enter_context(patched(sys, "stdin", io.StringIO()))
        export_calls = stack.enter_context(_intercepting_export(stops=isinstance(watcher, Watcher)))
        stderr = stack.enter_context(contextlib.redirect_stderr(_Tee(sys.stderr)))
        try:
            with compat.loading(), watcher.active():
                run_as_main(script)
        except StopScript:
            if not export_calls:
                compat.diagnostics.note(f"Stopped the script after {watcher.calls_wanted} calls of its model.")
        except (Exception, SystemExit) as error:
            is_normal_exit = isinstance(error, SystemExit) and not error.code
            if not is_normal_exit:
                _report_failure(script, error, stderr.getvalue(), watcher, compat)
    compat.kernels.install()  # `compat.loading` does so only if the script ends without an exception
    return export_calls[0] if export_calls else None


def run_as_main(script: Script) -> None:
    if script.is_module:
        runpy.run_module(script.name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(script.name), run_name="__main__")


@contextlib.contextmanager
def _intercepting_export(stops: bool) -> Iterator[list[Arguments]]:
    """Makes `torch.onnx.export` stop the script, or do nothing. Yields a list that receives its arguments."""
    calls: list[Arguments] = []

    def export(*args: Any, **kwargs: Any) -> None:
        calls.append(Arguments(args=args, kwargs=kwargs))
        if stops:
            raise StopScript

    with contextlib.ExitStack() as stack:
        for module in (torch.onnx, torch.onnx.utils):
            for name in torch_private.ONNX_EXPORT_FUNCTIONS:
                stack.enter_context(patched(module, name, export))
        yield calls


def _report_failure(
    script: Script, error: BaseException, stderr: str, watcher: Watcher | EntryWatcher, compat: Compat
) -> None:
    """A failure is only a warning if the script has already called a model with weights. Otherwise this raises."""
    cause = _describe_failure(error, stderr)
    if watcher.has_seen_model_with_weights():
        compat.diagnostics.warn(f"The script failed after it had called its model. {cause}")
        return
    if isinstance(error, ConversionError):
        raise error
    message = f"{script.name} fails before it has called a model. {cause}"
    raise UsageError(message, origin.of_exception(error)) from error


def _describe_failure(error: BaseException, stderr: str) -> str:
    if isinstance(error, SystemExit):
        # A script that exits, as argparse does, has usually printed the reason last.
        last_lines = stderr.strip().splitlines()[-1:]
        return " ".join([f"It exits with {error.code}.", *last_lines])
    if isinstance(error, ConversionError):
        return error.message
    return describe_exception(error)


class _Tee(io.StringIO):
    """Passes text on to a stream, and keeps a copy."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text)
        return super().write(text)

    def fileno(self) -> int:
        return self._stream.fileno()


@contextlib.contextmanager
def _without_windows(compat: Compat) -> Iterator[None]:
    """Keeps the script from opening windows, and from waiting for a key in one."""

    def open_no_window(*_: Any, **__: Any) -> None:
        compat.diagnostics.repair("Kept the script's windows from opening.")

    def read_no_key(*_: Any, **__: Any) -> int:
        return _OPENCV_NO_KEY

    def patch_opencv(cv2: ModuleType, patches: contextlib.ExitStack) -> None:
        for name in _OPENCV_WINDOW_FUNCTIONS:
            patches.enter_context(patched(cv2, name, open_no_window))
        for name in _OPENCV_KEY_FUNCTIONS:
            patches.enter_context(patched(cv2, name, read_no_key))

    def patch_pyplot(pyplot: ModuleType, patches: contextlib.ExitStack) -> None:
        for name in _PYPLOT_WINDOW_FUNCTIONS:
            patches.enter_context(patched(pyplot, name, open_no_window))

    compat.when_loaded("cv2", patch_opencv)
    compat.when_loaded("matplotlib.pyplot", patch_pyplot)
    with (
        mock.patch.dict(os.environ, MPLBACKEND="Agg"),
        patched(Image.Image, "show", open_no_window),
    ):
        yield


def _with_fallback(torch_load: Callable[..., Any], compat: Compat, trust_pickle: bool) -> Callable[..., Any]:
    """Wraps `torch.load`, so that a file which it refuses is read by `pickles.load`.

    Old scripts expect `torch.load` to take whatever was saved beside the weights, and by default it does not.
    """

    def load(file: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return torch_load(file, *args, **kwargs)
        except pickle.UnpicklingError:
            if not isinstance(file, str | os.PathLike):
                raise
        content, refused = pickles.load(Path(file), trust_pickle)
        if refused:
            compat.diagnostics.repair(
                f"Read only the plain data in {os.path.basename(file)}. If the script needs its objects, add "
                "--trust-pickle."
            )
        return content

    return load
