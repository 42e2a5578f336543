"""Finds the Python that has Caffe2. It is far older than ours, so it lives in an environment of its own."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import platformdirs

from torchferry.core.errors import ConversionError
from torchferry.runtimes.runtime import Runtime, worker_command

#: The environment variable by which the user names a Python of their own.
CAFFE2_VARIABLE = "TORCHFERRY_CAFFE2_PYTHON"
#: An environment that we build counts only once its last step has left this file in it.
READY_MARK = "ready"


def caffe2_home() -> Path:
    """Returns the folder in which `doctor --install caffe2` builds the environment."""
    return platformdirs.user_cache_path("torchferry", appauthor=False) / "caffe2"


def python_in(environment: Path) -> Path | None:
    """Returns the interpreter of a conda or virtual environment, on any system."""
    for name in ("bin/python", "python.exe", "Scripts/python.exe"):
        if (environment / name).exists():
            return environment / name
    return None


def caffe2_runtime() -> Runtime:
    named = os.environ.get(CAFFE2_VARIABLE)
    python: str | Path | None = None
    if named:
        python = shutil.which(named)
    elif (caffe2_home() / READY_MARK).exists():
        python = python_in(caffe2_home())

    def require() -> None:
        if python:
            return
        hint = f"Run `torchferry doctor --install caffe2`, or set {CAFFE2_VARIABLE} to a Python that has Caffe2."
        if named:
            raise ConversionError(f"{CAFFE2_VARIABLE} names {named}, which is no program.", hint=hint)
        raise ConversionError("There is no Caffe2 runtime here, so nothing can be run or verified in it.", hint=hint)

    command = worker_command(Path(__file__).with_name("worker.py"), python=str(python))
    # Our own Python's packages would shadow those of the old one.
    return Runtime("Caffe2", command, {"PYTHONPATH": ""}, require)
