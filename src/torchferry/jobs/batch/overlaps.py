"""Finds the jobs that would write over each other's files, or over an input.

Two paths overlap if they are one file, however they are spelt, or if one is a folder that holds the other. A job claims
its side files too: `m.xml` for OpenVINO and `m.param` for ncnn both keep their weights in `m.bin`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torchferry.core.errors import UsageError
from torchferry.jobs.batch.job import Job
from torchferry.jobs.batch.jobs_file import Problems


class Claim(NamedTuple):
    """A path that the batch writes or reads, and for whom."""

    #: The job, or the flag of the batch.
    owner: Job | str
    path: Path

    @property
    def place(self) -> str:
        if isinstance(self.owner, str):
            return self.owner
        return f"job {self.owner.table}"


def claims(jobs: Sequence[Job], own_files: Mapping[str, Path]) -> list[Claim]:
    """All that the batch may write. `own_files` are those of the batch as a whole, by what they are for."""
    found = [Claim(owner, path) for owner, path in own_files.items()]
    for job in jobs:
        found += [Claim(job, path) for path in dict.fromkeys([*job.written_paths(), *_side_files(job)])]
    return found


def check(written: Sequence[Claim], jobs: Sequence[Job], problems: Problems) -> None:
    writers: dict[Path, list[Claim]] = {}
    for claim in written:
        writers.setdefault(_identity(claim.path), []).append(claim)

    def around(path: Path) -> Iterator[Claim]:
        """The claims to a path, and to the folders that hold it."""
        identity = _identity(path)
        for each in (identity, *identity.parents):
            yield from writers.get(each, ())

    # Two jobs with one output have their side files in common too, and one error is enough.
    reported = set()
    for claim in reversed(written):
        for other in around(claim.path):
            pair = frozenset((id(claim.owner), id(other.owner)))
            if len(pair) == 2 and pair not in reported and not _is_implied(claim, other):
                reported.add(pair)
                problems.add(claim.place, _overlap_error(claim, other))

    read = [Claim(job, path) for job in jobs for path in job.named_inputs()]
    read += [Claim("the batch", job.file) for job in jobs[:1]]
    for claim in read:
        for writer in around(claim.path):
            verb = "is" if _identity(writer.path) == _identity(claim.path) else f"holds {claim.path}, which is"
            problems.add(writer.place, UsageError(f"It writes {writer.path}, which {verb} an input of {claim.place}."))


def _is_implied(claim: Claim, other: Claim) -> bool:
    """Whether these are side files of two jobs whose outputs themselves are one."""
    if isinstance(claim.owner, str) or isinstance(other.owner, str):
        return False
    return claim.path != claim.owner.output and _identity(claim.owner.output) == _identity(other.owner.output)


def _overlap_error(claim: Claim, other: Claim) -> UsageError:
    if _identity(claim.path) != _identity(other.path):
        return UsageError(f"Its output {claim.path} lies within {other.path}, an output of {other.place}.")
    if claim.place == other.place:
        hint = "Tell them apart in `output`, with {to}, {opset} or {precision}."
        return UsageError(f"Two of its combinations have the same output, {claim.path}.", hint=hint)
    return UsageError(f"It has the same output as {other.place}, {claim.path}.")


def _side_files(job: Job) -> list[Path]:
    """Whether a model has state, or weights too large for its file, is not known yet. So those names are kept free."""
    output = job.output
    if job.keywords.get("generate") or len(job.keywords.get("method", ())) > 1 or not output.name:
        return []
    files = [*job.target.graph_files(output), Path(f"{output}.data"), Path(f"{output}.state.npz")]
    if job.target.weights_suffix is not None:
        files.append(output.with_suffix(job.target.weights_suffix))
    return files


def _identity(path: Path) -> Path:
    """The file systems of Windows and macOS mostly ignore case."""
    real = os.path.realpath(path)
    if sys.platform in ("win32", "darwin"):
        real = real.casefold()
    return Path(real)
