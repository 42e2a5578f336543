"""Describes a runtime: how its worker is started, and how the tensors inside a file are seen in it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core.evidence import Activation

if TYPE_CHECKING:
    import numpy as np

#: Runs a worker's file with `torchferry` importable, but without the package's `__init__`, which the old Python of an
#: old runtime cannot read. The current folder is taken off the path, as it may hold anything.
_BOOTSTRAP = """import runpy, sys, types
sys.path[:] = filter(None, sys.path)
package = sys.modules["torchferry"] = types.ModuleType("torchferry")
package.__path__ = [sys.argv[1]]
runpy.run_path(sys.argv[2], run_name="__main__")"""


def _activations_by_name(path: Path, arrays: Mapping[str, np.ndarray]) -> list[Activation]:
    return [Activation(array, name) for name, array in arrays.items()]


@dataclass(frozen=True)
class Runtime:
    """A runtime that files are run in. Each target provides its own."""

    name: str
    #: The command that starts its worker.
    command: Sequence[str]
    #: Variables that the worker gets on top of ours.
    environment: Mapping[str, str] = field(default_factory=dict)
    #: Raises ConversionError, with the way to get the runtime, if it is not installed.
    require: Callable[[], None] = lambda: None
    #: Gives the file to trace in place of a file, for a runtime that shows only a graph's outputs.
    instrumented: Callable[[Path], contextlib.AbstractContextManager[Path]] = contextlib.nullcontext
    #: The same where only the 8-bit tensors are wanted. Showing no others lets the runtime fuse nodes as usual.
    instrumented_for_levels: Callable[[Path], contextlib.AbstractContextManager[Path]] = contextlib.nullcontext
    #: Turns the tensors of a traced file into activations, with whatever the format tells of their nodes.
    describe_activations: Callable[[Path, Mapping[str, np.ndarray]], list[Activation]] = _activations_by_name

    def with_huge_pages(self) -> Runtime:
        """Has glibc ask for huge pages, unless the user tunes it. Any other C library ignores the variable.

        A decoder reads all its weights for each token, and with small pages, 3% of that time goes into finding them.
        """
        tunables = os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        return replace(self, environment={**self.environment, "GLIBC_TUNABLES": tunables})


def worker_command(file: Path, *arguments: str, python: str = sys.executable) -> list[str]:
    """Returns the command that runs a worker's file. The worker finds `arguments` in `sys.argv[3:]`."""
    package_folder = Path(__file__).parents[1]
    return [python, "-c", _BOOTSTRAP, str(package_folder), str(file), *arguments]
