"""Which packages are installed, which of them conflict, and the commands that fix that. It reads only metadata."""

from __future__ import annotations

import functools
import operator
import shlex
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchferry.core.job_results import Item
from torchferry.targets import registry

#: The installed distributions, by their canonical names.
Installed = Mapping[str, metadata.Distribution]

#: The packages that a conversion to ONNX needs, each with a module whose import shows that it works. A package comes
#: after those that it builds on.
REQUIRED = {
    "numpy": "numpy",
    "protobuf": "google.protobuf.descriptor",
    "torch": "torch",
    "onnx": "onnx",
    "onnx-ir": "onnx_ir",
    "onnxscript": "onnxscript",
    "onnxruntime": "onnxruntime",
    "pillow": "PIL.Image",
    "z3-solver": "z3",
}
#: Optional packages that belong to no target. The module of each has the package's name.
_EXTRAS = ("torchvision", "timm", "transformers", "netron", "distributed")
#: The packages that conda-forge has, and those of them that have another name there.
_ON_CONDA_FORGE = {*REQUIRED, "torchvision", "timm", "transformers", "tensorflow", "distributed"}
_CONDA_NAMES = {"torch": "pytorch"}
#: The endings of other builds of a package, as in onnxruntime-gpu and tensorflow-cpu.
_BUILD_SUFFIXES = ("gpu", "cpu", "openvino", "directml", "migraphx", "rocm", "cann", "webgpu", "training", "macos")
#: Builds whose names differ in other ways.
_OTHER_BUILDS = {"opencv-python-headless": ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless")}


def optional_modules() -> dict[str, str]:
    """Returns the packages that only some targets or commands need, each with its module."""
    modules = {name: name for name in _EXTRAS}
    for target in registry.with_runtimes():
        if target.package is not None and target.package.name not in REQUIRED:
            modules[target.package.name] = target.package.module
    return modules


def find_installed() -> Installed:
    """Where a name is on the path twice, the first counts, as that is the one that is imported."""
    installed: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        if distribution.metadata and distribution.metadata["Name"]:
            installed.setdefault(canonicalize_name(distribution.metadata["Name"]), distribution)
    return installed


def builds_of(name: str, installed: Installed) -> list[str]:
    """Returns the installed distributions that provide a package's module, with the plain one first."""
    return [candidate for candidate in build_names(name) if candidate in installed]


def build_names(name: str) -> list[str]:
    return [name, *(f"{name}-{suffix}" for suffix in _BUILD_SUFFIXES), *_OTHER_BUILDS.get(name, ())]


def install_command(name: str, versions: str = "", reinstall: bool = False) -> str:
    """Returns the command that installs a package: conda's in a conda environment if it can, and else pip's."""
    is_conda = Path(sys.prefix, "conda-meta").is_dir()
    if is_conda and name in _ON_CONDA_FORGE:
        command = ["conda", "install", "-c", "conda-forge"]
        reinstall_flags = ["--force-reinstall"]
        name = _CONDA_NAMES.get(name, name)
    else:
        command = ["pip", "install"]
        reinstall_flags = ["--force-reinstall", "--no-deps"]
    if reinstall:
        command += reinstall_flags
    return shlex.join([*command, name + versions])


def swap_runtime_command(old_builds: Sequence[str], new_build: str) -> str:
    """Builds of ONNX Runtime share their files, so removing one breaks the others. All go before the new one comes."""
    if not old_builds:
        return f"pip install {new_build}"
    return f"pip uninstall -y {' '.join(old_builds)} && pip install {new_build}"


def conflicts(installed: Installed) -> list[Item]:
    """Finds several builds of ONNX Runtime, and versions that another of our packages does not accept."""
    problems = []
    runtimes = builds_of("onnxruntime", installed)
    if len(runtimes) > 1:
        detail = f"{' and '.join(runtimes)} are both installed, and overwrite each other's files"
        fix = swap_runtime_command(runtimes, runtimes[-1])
        problems.append(Item(name="onnxruntime", works=False, detail=detail, fix=fix))

    names = [*REQUIRED, *optional_modules()]
    requirements = _requirements(["torchferry", *names], installed)
    for name in names:
        if name in installed and name in requirements:
            problem = _version_conflict(name, installed[name].version, requirements[name])
            if problem is not None:
                problems.append(problem)
    return problems


def _requirements(names: Sequence[str], installed: Installed) -> dict[str, dict[str, SpecifierSet]]:
    """Returns what these packages need, leaving out their extras: `{"torch": {"torchvision": "==2.9.0"}}`."""
    requirements: dict[str, dict[str, SpecifierSet]] = {}
    for name in names:
        for dependent in builds_of(name, installed):
            for text in installed[dependent].requires or ():
                requirement = Requirement(text)
                if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                    dependency = canonicalize_name(requirement.name)
                    requirements.setdefault(dependency, {})[dependent] = requirement.specifier
    return requirements


def _version_conflict(name: str, version: str, accepted: Mapping[str, SpecifierSet]) -> Item | None:
    """`accepted` has the versions of this package that each of its dependents takes."""
    if not version:  # its metadata is damaged
        return None
    unmet = [dependent for dependent, versions in accepted.items() if not versions.contains(version, prereleases=True)]
    if not unmet:
        return None
    needs = " and ".join(f"{dependent} needs {accepted[dependent]}" for dependent in unmet)
    if name == "torch" and unmet == ["torchvision"]:
        # The user's model was written for this torch, so it is torchvision that must change.
        fix = install_command("torch", f"=={Version(version).public}") + " torchvision"
    else:
        accepted_by_all = functools.reduce(operator.and_, accepted.values())
        fix = install_command(name, str(accepted_by_all))
    return Item(name=name, works=False, detail=f"{version} is installed, but {needs}", fix=fix)
