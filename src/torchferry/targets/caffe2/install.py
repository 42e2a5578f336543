"""Builds the environment that Caffe2 runs in. It comes with torch 1.10, which needs a Python far older than ours."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from torchferry.core import staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.targets.caffe2 import runtime

#: What Caffe2 imports beside torch, in versions that it still works with.
_DEPENDENCIES = ["protobuf<3.21", "numpy<1.24", "future", "six"]
#: Of a failed command's output, this many characters from the end are shown.
_MAX_OUTPUT = 400

#: Builds the environment in a folder. Returns why it failed, or None.
_Installer = Callable[[Path], str | None]


def install_caffe2(diagnostics: Diagnostics) -> None:
    """Builds the environment, unless a working one is there.

    An environment cannot be moved, so it is not staged. It is built in its place, and marked as ready last of all.
    """
    home = runtime.caffe2_home()
    if _is_ready(home):
        return
    installers = _available_installers()
    if not installers:
        raise ConversionError(
            "Caffe2 needs Python 3.8 or 3.9, and there is neither that nor a conda tool on the PATH.",
            hint="Install micromamba, mamba or conda, or else Python 3.9, and run this again.",
        )

    diagnostics.stage(f"Building {home}")
    failures = []
    for install in installers:
        with staging.writing(home):
            shutil.rmtree(home, ignore_errors=True)
            home.parent.mkdir(parents=True, exist_ok=True)
        failure = install(home) or _try_importing_caffe2(home)
        if failure is None:
            (home / runtime.READY_MARK).touch()
            return
        failures.append(failure)
    shutil.rmtree(home, ignore_errors=True)
    raise ConversionError(f"The environment for Caffe2 could not be built. {' '.join(failures)}")


def _is_ready(home: Path) -> bool:
    if not (home / runtime.READY_MARK).exists() or runtime.python_in(home) is None:
        return False
    return _try_importing_caffe2(home) is None


def _available_installers() -> list[_Installer]:
    """Returns the ways to build the environment that this machine has, in the order in which to try them."""
    installers: list[_Installer] = []
    conda = _find_conda()
    if conda is not None:
        installers.append(functools.partial(_install_with_conda, conda))
    python = _find_old_python()
    if python is not None:
        installers.append(functools.partial(_install_with_pip, python))
    return installers


def _find_conda() -> str | None:
    for name in ("micromamba", "mamba", "conda", os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE")):
        if not name:
            continue
        program = shutil.which(name)
        if program is not None:
            return program
    return None


def _find_old_python() -> str | None:
    for name in ("python3.9", "python3.8"):
        program = shutil.which(name)
        # A version manager's shim can be on the PATH and yet not run.
        if program is not None and _try_command(program, "-V") is None:
            return program
    return None


def _install_with_conda(conda: str, home: Path) -> str | None:
    channel = ["--override-channels", "-c", "conda-forge"]
    packages = ["python=3.8", "pytorch-cpu=1.10.0", *_DEPENDENCIES]
    return _try_command(conda, "create", "-y", "-p", home, *channel, *packages)


def _install_with_pip(python: str, home: Path) -> str | None:
    failure = _try_command(python, "-m", "venv", home)
    if failure is not None:
        return failure
    return _try_command(runtime.python_in(home), "-m", "pip", "install", "torch==1.10.2", *_DEPENDENCIES)


def _try_importing_caffe2(home: Path) -> str | None:
    return _try_command(runtime.python_in(home), "-c", "import caffe2.python.core")


def _try_command(*command: object) -> str | None:
    """Runs a command. Returns the end of its output if it fails, and else None."""
    environment = os.environ | {"PYTHONPATH": ""}  # our packages are for another Python
    words = [str(word) for word in command]
    process = subprocess.run(words, capture_output=True, text=True, errors="replace", env=environment)
    if process.returncode == 0:
        return None
    output = " ".join((process.stderr or process.stdout).split())
    return f"{command[0]} says: {output[-_MAX_OUTPUT:]}"
