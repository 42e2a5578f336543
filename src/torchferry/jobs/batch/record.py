"""What a batch keeps of each finished job, and whether that job is unchanged since.

The record of `jobs.toml` is the folder `.jobs.toml.record`. Each job has a JSON file there, which is written as soon as
its output is. So a batch that is killed resumes. A file that is damaged, or of another version, counts as missing.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import site
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from torchferry.core import staging
from torchferry.jobs.batch.file_states import FileStates, Observation, digest_of
from torchferry.jobs.batch.job import Job
from torchferry.jobs.doctor import packages
from torchferry.targets import registry

#: The version of the format.
_VERSION = 1
_PACKAGE_FOLDER = Path(__file__).parents[2]


@dataclass
class Record:
    """One finished job. The process that built it writes this, and later runs read it."""

    #: A digest of the job's options, and of the software that ran it.
    conditions: str
    #: The run of the batch that converted it.
    run: str
    inputs: Sequence[Observation]
    outputs: Sequence[Observation]
    #: The fields of the conversion's `--json`.
    result: dict[str, Any]


def conditions_of(job: Job) -> str:
    """The libraries that build a model are not listed here, as their files are among its inputs."""
    names = ["torchferry", *packages.REQUIRED]
    profile = job.keywords.get("for_", "").partition(":")[0]
    for entry in (job.target, *(each for each in registry.PROFILES if each.name == profile)):
        if entry.package is not None:
            names.append(entry.package.name)
    interpreter = [platform.python_version(), sys.prefix, *python_path(), _path_files()]
    return digest_of([job.settings, _own_source(), *interpreter, *map(_version, names)])


def write(job: Job, record: Record) -> None:
    fields = vars(record) | {"checksum": _checksum(vars(record)), "version": _VERSION}
    path = job.in_record(".json")
    with staging.staged_file(path) as staged_path, staging.writing(path):
        staged_path.write_text(json.dumps(fields), encoding="utf-8")


def read(job: Job) -> Record | None:
    try:
        fields = json.loads(job.in_record(".json").read_bytes())
        if fields.pop("version") != _VERSION or fields.pop("checksum") != _checksum(fields):
            return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    for name in ("inputs", "outputs"):
        fields[name] = [Observation(*each) for each in fields[name]]
    return Record(**fields)


def if_unchanged(job: Job, states: FileStates) -> Record | None:
    """Returns the job's record, if converting again would give the same files as it names."""
    record = read(job)
    if record is None or record.conditions != conditions_of(job):
        return None
    if all(map(states.still_holds, (*record.inputs, *record.outputs))):
        return record
    return None


def observe_outputs(job: Job, files: Sequence[str], states: FileStates) -> list[Observation]:
    """`files` are those of the job's result. Any of the paths may be a folder."""
    paths = dict.fromkeys([*map(Path, files), *job.written_paths(), job.page])
    found = dict.fromkeys(file for path in paths for file in _files_in(path))
    return [states.observe("content", str(file)) for file in found]


def remove_orphaned_weights(job: Job, states: FileStates) -> None:
    """A conversion does not write over a lone `m.bin`, which may be anybody's. The record shows that it is ours."""
    record = read(job)
    if record is None or job.target.weights_suffix is None:
        return
    outputs = {Path(output.path): output for output in record.outputs}
    for path in outputs:
        weights = path.with_suffix(job.target.weights_suffix)
        if not path.exists() and weights in outputs and states.still_holds(outputs[weights]):
            weights.unlink()


def python_path() -> list[str]:
    """The folders of `PYTHONPATH`, made absolute, since a job runs in another folder."""
    return [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _files_in(path: Path) -> Iterator[Path]:
    return (file for file in (path, *sorted(path.rglob("*"))) if file.is_file())


def _checksum(fields: dict[str, Any]) -> str:
    return digest_of([json.dumps(fields)])


@functools.cache
def _version(name: str) -> str:
    versions = []
    for build in packages.build_names(name):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{build} {metadata.version(build)}")
    return " ".join(versions)


@functools.cache
def _path_files() -> str:
    """The files by which `pip install -e` says in which checkout a package lies. Python reads them as it starts."""
    texts = []
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        for file in sorted([*Path(folder).glob("*.pth"), *Path(folder).glob("__editable__*.py")]):
            with contextlib.suppress(OSError):
                texts.append(file.read_text(encoding="utf-8", errors="replace"))
    return digest_of(texts)


@functools.cache
def _own_source() -> str:
    """Two commits of torchferry may have one version number."""
    files = sorted(file for file in _PACKAGE_FOLDER.rglob("*.*") if file.suffix in (".py", ".js"))
    return digest_of(file.read_text(encoding="utf-8") for file in files)
