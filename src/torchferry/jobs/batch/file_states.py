"""Describes what a job saw of its surroundings, in a way that a later run can compare.

A job depends on more than the files that it opened. It may have found that `finetuned.pth` is not there, listed a
folder of images, or searched three folders for `utils`. Each of those is an `Observation`: a question, and its answer.

A file's answer is the digest of its content. Reading gigabytes for every run would be slow, so a file whose *stamp* is
the same is taken to have the same content. The stamp holds the time of the inode's last change, which every write
moves, and which no program can set back as it can the time of modification.
"""

from __future__ import annotations

import fnmatch
import hashlib
import os
import stat
import sys
import time
from collections.abc import Collection, Iterable
from importlib import machinery
from pathlib import Path
from typing import Literal, NamedTuple

#: The questions:
#: - `content`: what a file holds.
#: - `presence`: the same for a file that was only asked about, and that compiled code may then have read.
#: - `link`: where a symbolic link leads.
#: - `listing`: the names in a folder that match a pattern.
#: - `module`: the files from which a path without a suffix could be imported.
#: - `tree`: all the files under a folder that match one of some patterns, which are joined with `/`.
#: - `variable`: the value of an environment variable, whose name stands for the path.
Kind = Literal["content", "presence", "link", "listing", "module", "tree", "variable"]

ABSENT = "absent"
#: Past this size, the stamp stands for a file that may never have been read.
_LARGEST_UNREAD = 2**24
#: The ticks of a file system's clock, in seconds: on one that keeps fractions, and on any other.
_FINE_TICK = 0.02
_COARSE_TICK = 2.0


class Observation(NamedTuple):
    """A question about one path, and the answer that a job got. Its record keeps these."""

    kind: Kind
    path: str
    pattern: str
    answer: str
    #: For a file: its stamp when the answer was found.
    stamp: str | None = None


class FileStates:
    """Answers the questions for one process, and reads no file twice."""

    def __init__(self, own_paths: Collection[str]) -> None:
        """`own_paths` are the real paths of what the batch writes. A listing leaves them out, and their folders."""
        self._own_paths = own_paths
        self._own_folders = {str(folder) for path in own_paths for folder in Path(path).parents}
        #: The model's own code may set variables later.
        self._variables = dict(os.environ)
        self._digests: dict[tuple[str, str], str] = {}

    def is_own(self, real_path: str) -> bool:
        """Whether the batch may make this path: it is an output, lies within one, or is a folder around one."""
        return real_path in self._own_folders or self.is_output(real_path)

    def is_output(self, real_path: str) -> bool:
        return any(str(path) in self._own_paths for path in (real_path, *Path(real_path).parents))

    def observe(self, kind: Kind, path: str, pattern: str = "") -> Observation:
        if kind in ("content", "presence"):
            stamp = settled_stamp(path)
            return Observation(kind, path, pattern, self._file_answer(kind, path, stamp), stamp)
        try:
            if kind == "link":
                answer = os.readlink(path)
            elif kind == "variable":
                answer = digest_of([repr(self._variables.get(path))])
            elif kind == "module":
                answer = " ".join(_module_suffixes(path))
            elif kind == "listing":
                answer = digest_of(fnmatch.filter(self._names_in(path), pattern))
            else:
                answer = digest_of(self._tree(path, pattern.split("/")))
        except OSError:
            answer = ABSENT
        return Observation(kind, path, pattern, answer)

    def still_holds(self, old: Observation) -> bool:
        # Windows gives the time of creation in place of that of the last change.
        if old.stamp is not None and sys.platform != "win32" and stamp_of(old.path) == old.stamp:
            return True
        return self.observe(old.kind, old.path, old.pattern).answer == old.answer

    def _file_answer(self, kind: Kind, path: str, stamp: str) -> str:
        if not os.path.isfile(path):
            return stamp
        try:
            if kind == "presence" and os.path.getsize(path) > _LARGEST_UNREAD:
                return stamp
            if (path, stamp) not in self._digests:
                with open(path, "rb") as file:
                    self._digests[path, stamp] = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return stamp
        return self._digests[path, stamp]

    def _names_in(self, folder: str) -> list[str]:
        real_folder = os.path.realpath(folder)
        names = sorted(filter(_is_listed, os.listdir(folder)))
        return [name for name in names if not self.is_own(os.path.join(real_folder, name))]

    def _tree(self, top: str, patterns: Collection[str]) -> list[str]:
        """Where every file counts, linked folders do too. A repo's link to a data set is not worth a walk."""
        entries = []
        visited = set()
        for folder, subfolders, names in os.walk(os.path.realpath(top), followlinks="*" in patterns):
            real_folder = os.path.realpath(folder)
            if real_folder in visited:
                entries += [folder, real_folder]
                subfolders.clear()
                continue
            visited.add(real_folder)
            subfolders[:] = self._entries(real_folder, subfolders)
            for name in self._entries(real_folder, names):
                if any(fnmatch.fnmatch(name.lower(), pattern) for pattern in patterns):
                    path = os.path.join(folder, name)
                    entries += [path, self.observe("presence", path).answer]
        return entries

    def _entries(self, real_folder: str, names: Iterable[str]) -> list[str]:
        listed = sorted(filter(_is_listed, names))
        return [name for name in listed if os.path.join(real_folder, name) not in self._own_paths]


def stamp_of(path: str) -> str:
    return _stamp(_status(path))


def settled_stamp(path: str) -> str:
    """A write within the same tick as the last one would leave the stamp as it is. So this waits for the next tick."""
    status = _status(path)
    if status is None or not stat.S_ISREG(status.st_mode):
        return _stamp(status)
    tick = _FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
    if abs(time.time() - status.st_ctime) < tick:
        time.sleep(tick)
        status = _status(path)
    return _stamp(status)


def digest_of(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _stamp(status: os.stat_result | None) -> str:
    if status is None:
        return ABSENT
    if not stat.S_ISREG(status.st_mode):
        return "no regular file"
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_listed(name: str) -> bool:
    """Hidden files, such as staging folders and those of version control, change by themselves, as bytecode does."""
    return not name.startswith(".") and name not in ("__pycache__", "site-packages")


def _module_suffixes(path: str) -> list[str]:
    """A folder without an `__init__` is a package too, but one of data is no module that anybody imports."""
    suffixes = machinery.all_suffixes()
    found = [suffix for suffix in suffixes if os.path.isfile(path + suffix)]
    if os.path.isfile(os.path.join(path, "__init__.py")):
        found.append("package")
    elif os.path.isdir(path) and any(name.endswith(tuple(suffixes)) for name in os.listdir(path)):
        found.append("namespace")
    return found
