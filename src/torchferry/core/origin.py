"""Places in the user's source."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


@dataclass(frozen=True)
class Origin:
    """A source line, and the path of the module that was running there."""

    file: str
    line: int
    function: str
    module: str = ""

    @property
    def place(self) -> str:
        """Holds no folder, as it is stored in files that travel."""
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.place}:  {self.source}" if self.source else self.place


def is_own_code(file: str) -> bool:
    return file.startswith(_PACKAGE)


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to Python or to an installed package, and not to a checkout."""
    return file.startswith((_STANDARD, "<frozen")) or not {"site-packages", "dist-packages"}.isdisjoint(
        Path(file).parts
    )


@functools.cache
def is_user_code(file: str) -> bool:
    """Whether the file is model code, and not part of Python, torch, NumPy or torchferry."""
    if is_own_code(file) or file.startswith(_frameworks()):
        return False
    return not file.startswith((_STANDARD, "<frozen")) or "site-packages" in file


@functools.cache
def _frameworks() -> tuple[str, ...]:
    specs = [
        getattr(sys.modules.get(name), "__spec__", None) or importlib.util.find_spec(name)
        for name in ("torch", "numpy")
    ]
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


def of_caller(stop: FrameType | None = None, module: str = "") -> Origin | None:
    """The innermost line of model code on the stack, looking no further out than `stop`.

    Within one module call, the user's own line goes before that of a library function which it calls.
    """
    frame: FrameType | None = sys._getframe(1)
    found: FrameType | None = None
    while frame is not None and frame is not stop and not (found and frame.f_code.co_name == "_call_impl"):
        if is_user_code(file := frame.f_code.co_filename):
            found = found if found and is_installed(file) else frame
            if not is_installed(file):
                break
        frame = frame.f_back
    return Origin(found.f_code.co_filename, found.f_lineno, found.f_code.co_qualname, module) if found else None


def of_exception(error: BaseException) -> Origin | None:
    """The innermost line of the user's code that the exception passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_user_code(frame.f_code.co_filename):
            return Origin(frame.f_code.co_filename, line, frame.f_code.co_qualname)
    return None


def called_by_user() -> bool:
    """Whether the function that asks was itself called directly by the user's code."""
    return is_user_code(sys._getframe(2).f_code.co_filename)
