"""Finds Node.js and the package onnxruntime-web, and installs that package with npm."""

from __future__ import annotations

import dataclasses
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import platformdirs

from torchferry.core import staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.runtimes.runtime import Runtime

_PACKAGE = "onnxruntime-web"
_INSTALL_HINT = "Install it: torchferry doctor --install web"
_NODE_HINT = (
    "Install Node.js 18 or later with npm, such as by `conda install -c conda-forge nodejs`. "
    "Then run: torchferry doctor --install web"
)
#: Of a failed command's output, this many characters from the end are shown.
_MAX_OUTPUT = 400


def web_home() -> Path:
    """Returns the folder in which `doctor --install web` installs the package."""
    return platformdirs.user_cache_path("torchferry", appauthor=False) / "web"


def find_package() -> Path | None:
    """Returns the folder of the package. One on the NODE_PATH goes first, so that users can verify in their release."""
    folders = [Path(entry).absolute() for entry in os.environ.get("NODE_PATH", "").split(os.pathsep) if entry]
    for folder in (*folders, web_home()):
        for package in (folder / _PACKAGE, folder / "node_modules" / _PACKAGE):
            if (package / "package.json").is_file():
                return package
    return None


def require_package() -> Path:
    package = find_package()
    if package is None:
        raise UsageError(f"This needs the npm package {_PACKAGE}.", hint=_INSTALL_HINT)
    return package


def _require() -> None:
    if shutil.which("node") is None:
        raise UsageError(f"{_PACKAGE} runs under Node.js, and there is no `node` on the PATH.", hint=_NODE_HINT)
    require_package()


def web_runtime() -> Runtime:
    from torchferry.targets.onnx.runtime import ONNX_RUNTIME

    command = [shutil.which("node") or "node", str(Path(__file__).with_name("worker.js")), str(find_package())]
    # The tensors inside a file are seen in the same way as in ONNX Runtime.
    return dataclasses.replace(ONNX_RUNTIME, name=_PACKAGE, command=command, require=_require)


def install_web(diagnostics: Diagnostics) -> None:
    """Installs the package, unless it is there. It gets its place by one rename, so it is never half there."""
    home = web_home()
    if (home / "node_modules" / _PACKAGE / "package.json").is_file():
        return
    npm = shutil.which("npm")
    if npm is None:
        raise ConversionError(f"{_PACKAGE} is installed with npm, which is not on the PATH.", hint=_NODE_HINT)
    diagnostics.stage(f"Installing {_PACKAGE} in {home}")
    with staging.writing(home):
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            staged = Path(scratch, home.name)
            staged.mkdir()
            _run_npm(npm, staged)
            shutil.rmtree(home, ignore_errors=True)
            staged.rename(home)


def _run_npm(npm: str, folder: Path) -> None:
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    command = [npm, "install", "--prefix", str(folder), *flags, _PACKAGE]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if process.returncode != 0:
        output = " ".join((process.stderr or process.stdout).split())
        raise ConversionError(f"{_PACKAGE} could not be installed. npm says: {output[-_MAX_OUTPUT:]}")
