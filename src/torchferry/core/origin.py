"""Finds the line of the user's code that a node, a guard or an error comes from.

Code is of three kinds here. *Own* code is torchferry's. *User* code is the model's: all but Python's standard library,
torch, NumPy and torchferry. User code may still be *installed*, as timm is; a line in the user's own checkout is then
the more helpful one to name.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen")


@dataclass(frozen=True)
class Origin:
    """A source line, and the path of the module that was running there."""

    file: str
    line: int
    function: str
    module: str = ""

    @property
    def place(self) -> str:
        """As in `net.py:12 in Net.forward`. It names no folder, as it is stored in files that travel."""
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}"

    @property
    def source(self) -> str:
        """The text of the line."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        if not self.source:
            return self.place
        return f"{self.place}:  {self.source}"


def is_own_code(file: str) -> bool:
    return file.startswith(_OWN_FOLDER)


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to Python or to an installed package, and not to a checkout."""
    if file.startswith(_STANDARD_LIBRARY):
        return True
    folders = Path(file).parts
    return "site-packages" in folders or "dist-packages" in folders


@functools.cache
def is_user_code(file: str) -> bool:
    """Whether the file is model code, and not part of Python, torch, NumPy or torchferry."""
    if is_own_code(file) or file.startswith(_framework_folders()):
        return False
    # site-packages may lie inside the folder of the standard library.
    return not file.startswith(_STANDARD_LIBRARY) or "site-packages" in file


@functools.cache
def _framework_folders() -> tuple[str, ...]:
    """The folders of torch and NumPy, found without importing either."""
    folders = []
    for name in ("torch", "numpy"):
        spec = getattr(sys.modules.get(name), "__spec__", None) or importlib.util.find_spec(name)
        if spec and spec.origin:
            folders.append(os.path.dirname(spec.origin) + os.sep)
    return tuple(folders)


def file_of_module(module_name: str) -> str:
    """The file of a module, or else of its package, as a compiled submodule has none. Failing both, its name."""
    if module_name == "__main__":  # Once a recorded script has ended, that module is our own command again.
        return module_name
    for name in (module_name, module_name.partition(".")[0]):
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if file:
            return str(file)
    return module_name


def of_caller(stop: FrameType | None = None, module: str = "") -> Origin | None:
    """Returns the innermost line of user code on the stack, looking no further out than `stop`.

    If that line is in an installed package, a line of the checkout that called it goes first, provided that both
    are within one call of a `torch.nn.Module`.
    """
    module_call_file = getattr(sys.modules.get("torch.nn.modules.module"), "__file__", None)
    found: FrameType | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not stop:
        file = frame.f_code.co_filename
        if found is not None and file == module_call_file:
            break
        if is_user_code(file):
            if not is_installed(file):
                found = frame
                break
            found = found or frame
        frame = frame.f_back
    if found is None:
        return None
    return Origin(found.f_code.co_filename, found.f_lineno, found.f_code.co_qualname, module)


def of_exception(error: BaseException) -> Origin | None:
    """Returns the innermost line of user code that the exception passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_user_code(frame.f_code.co_filename):
            return Origin(frame.f_code.co_filename, line, frame.f_code.co_qualname)
    return None


def running_span(frame: FrameType) -> tuple[int | None, int | None, int | None, int | None]:
    """The first and last line, and the first and last column, of the expression that a frame is running."""
    positions = frame.f_code.co_positions()  # There is one for every two bytes of code.
    return next(itertools.islice(positions, frame.f_lasti // 2, None))


def called_by_user() -> bool:
    """Whether the function that asks was itself called directly by user code."""
    return is_user_code(sys._getframe(2).f_code.co_filename)
