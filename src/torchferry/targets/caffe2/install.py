"""Builds the environment of Caffe2, which needs a Python far older than ours."""

from __future__ import annotations

import os
import shutil
import subprocess

from torchferry.core import staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.targets.caffe2 import runtime

_BESIDE = ["protobuf<3.21", "numpy<1.24", "future", "six"]


def _first(*programs: str | None) -> str | None:
    return next(filter(None, map(shutil.which, filter(None, programs))), None)


def install_caffe2(diagnostics: Diagnostics) -> None:
    """An environment cannot be moved, so it is built in its place, and marked as ready last of all."""
    home = runtime.caffe2_home()
    if (
        (home / runtime.READY_MARK).exists()
        and (python := runtime.python_in(home))
        and not _fails(python, "-c", "import caffe2.python.core")
    ):
        return
    conda = _first("micromamba", "mamba", "conda", os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE"))
    old = [found for name in ("python3.9", "python3.8") if (found := _first(name)) and not _fails(found, "-V")]
    if conda is None and not old:
        raise ConversionError(
            "Caffe2 needs Python 3.8 or 3.9, and there is neither that nor a conda tool on the PATH.",
            hint="Install micromamba, mamba or conda, or else Python 3.9, and run this again.",
        )
    diagnostics.stage(f"Building {home}")
    complaints = []
    for build in [_with_conda] * bool(conda) + [_with_pip] * bool(old):
        with staging.writing(home):
            shutil.rmtree(home, ignore_errors=True)
            home.parent.mkdir(parents=True, exist_ok=True)
        complaint = build(str(conda if build is _with_conda else old[0]))
        if not (complaint := complaint or _fails(runtime.python_in(home), "-c", "import caffe2.python.core")):
            return (home / runtime.READY_MARK).touch()
        complaints.append(complaint)
    shutil.rmtree(home, ignore_errors=True)
    raise ConversionError(f"The environment for Caffe2 could not be built. {' '.join(complaints)}")


def _with_conda(conda: str) -> str | None:
    channel, wanted = ["--override-channels", "-c", "conda-forge"], ["python=3.8", "pytorch-cpu=1.10.0", *_BESIDE]
    return _fails(conda, "create", "-y", "-p", runtime.caffe2_home(), *channel, *wanted)


def _with_pip(python: str) -> str | None:
    home = runtime.caffe2_home()
    return _fails(python, "-m", "venv", home) or _fails(
        runtime.python_in(home), "-m", "pip", "install", "torch==1.10.2", *_BESIDE
    )


def _fails(*command: object) -> str | None:
    """The end of what it said, if it fails."""
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", env=environment)
    return f"{command[0]} says: {' '.join((done.stderr or done.stdout).split())[-400:]}" if done.returncode else None
