"""What is installed, what is at odds with what, and the command that mends it."""

from __future__ import annotations

import functools
import operator
import shlex
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchferry.core.job_results import Item
from torchferry.targets import registry

#: Each package with its module.
NEEDED = {
    "numpy": "numpy", "protobuf": "google.protobuf.descriptor", "torch": "torch", "onnx": "onnx", "onnx-ir": "onnx_ir",
    "onnxscript": "onnxscript", "onnxruntime": "onnxruntime", "pillow": "PIL.Image",
}  # fmt: skip
_EXTRAS = {
    "torchvision": "torchvision", "timm": "timm", "transformers": "transformers", "netron": "netron",
}  # fmt: skip
#: The names on conda-forge, of those that it has.
_CONDA = {"torch": "pytorch"} | {
    name: name for name in (*NEEDED, "torchvision", "timm", "transformers", "tensorflow") if name != "torch"
}


def optional() -> dict[str, str]:
    """The packages that only some targets or commands need, each with its module."""
    of_targets = {target.package.name: target.package.module for target in registry.TARGETS if target.package}
    return {name: module for name, module in (_EXTRAS | of_targets).items() if name not in NEEDED}


def installed() -> dict[str, metadata.Distribution]:
    """The first of each name on the path."""
    found = [each for each in metadata.distributions() if each.metadata and each.metadata["Name"]]
    return {str(canonicalize_name(each.metadata["Name"])): each for each in reversed(found)}


def builds_of(name: str, present: dict[str, metadata.Distribution]) -> list[str]:
    """Packages such as onnxruntime-gpu and tensorflow-cpu bring the module of the plain one."""
    kinds = ("gpu", "cpu", "openvino", "directml", "migraphx", "rocm", "cann", "webgpu", "training", "macos")
    return [each for each in (name, *(f"{name}-{kind}" for kind in kinds)) if each in present]


def install(name: str, versions: str = "", again: bool = False) -> str:
    if Path(sys.prefix, "conda-meta").is_dir() and name in _CONDA:
        return shlex.join(
            ["conda", "install", "-c", "conda-forge", *["--force-reinstall"] * again, _CONDA[name] + versions]
        )
    return shlex.join(["pip", "install", *["--force-reinstall", "--no-deps"] * again, name + versions])


def swap_runtime(old: list[str], new: str) -> str:
    """They share their files, so removing one breaks the other."""
    return f"pip uninstall -y {' '.join(old)} && pip install {new}" if old else f"pip install {new}"


def conflicts(present: dict[str, metadata.Distribution]) -> Iterator[Item]:
    if len(runtimes := builds_of("onnxruntime", present)) > 1:
        detail = f"{' and '.join(runtimes)} are both installed, and overwrite each other's files"
        yield Item(name="onnxruntime", works=False, detail=detail, fix=swap_runtime(runtimes, runtimes[-1]))
    owners = [build for name in ("torchferry", *NEEDED, *optional()) for build in builds_of(name, present)]
    wants = [
        (owner, wanted)
        for owner in owners
        for wanted in map(Requirement, present[owner].requires or ())
        if wanted.marker is None or wanted.marker.evaluate({"extra": ""})
    ]
    for name in (*NEEDED, *optional()):
        asked = {owner: wanted.specifier for owner, wanted in wants if canonicalize_name(wanted.name) == name}
        version = present[name].version if name in present else None
        unmet = {
            owner: each for owner, each in asked.items() if version and not each.contains(version, prereleases=True)
        }
        if not unmet:
            continue
        detail = f"{version} is installed, but " + " and ".join(
            f"{owner} needs {each}" for owner, each in unmet.items()
        )
        if name == "torch" and list(unmet) == ["torchvision"]:  # the user's model was written for this torch
            fix = install("torch", f"=={Version(str(version)).public}") + " torchvision"
        else:
            fix = install(name, str(functools.reduce(operator.and_, asked.values())))
        yield Item(name=name, works=False, detail=detail, fix=fix)
