"""Keeps the pages of memory-mapped files from piling up in this process.

A page of a mapped file counts as the process's own from when it is first read, though the system's cache holds the
same page. A process that reads all its weights through a map thus grows by their size, and a limit on resident memory,
such as Dask's or Slurm's, would end it. Dropping such a page loses nothing, as the next read maps it again.

Invariant: no page is dropped that has been written to.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

#: A core reads about 100 MB in this time.
SECONDS_BETWEEN_DROPS = 0.02
#: Windows cannot drop pages, nor replace a file while it is mapped.
CAN_DROP_PAGES = hasattr(mmap, "MADV_DONTNEED")

_SMAPS = Path("/proc/self/smaps")
#: The entry of a private map that has a path: its first line, and then a line for each count.
_ENTRY = re.compile(
    r"^(?P<start>[0-9a-f]+)-(?P<end>[0-9a-f]+) ...p \S+ \S+ \S+ +(?P<path>/.*)\n(?P<counts>(?:[A-Z].*\n)*)",
    re.MULTILINE,
)
#: A page that was written to is counted as one of these. It leaves `Anonymous` when it is swapped out.
_WRITTEN_KB = re.compile(r"^(?:Anonymous|Swap|Private_Hugetlb|Shared_Hugetlb): +(\d+)", re.MULTILINE)


def map_transiently(file: IO[bytes]) -> mmap.mmap:
    """Maps a whole file to be read. A thread keeps dropping its pages, for as long as anything refers to the map."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    threading.Thread(target=_keep_dropping, args=(weakref.ref(mapping),), daemon=True).start()
    return mapping


def _keep_dropping(reference: weakref.ref[mmap.mmap]) -> None:
    while (mapping := reference()) is not None:
        mapping.madvise(mmap.MADV_DONTNEED)
        del mapping
        time.sleep(SECONDS_BETWEEN_DROPS)


class MappedRange(NamedTuple):
    """The addresses at which a library has mapped a part of a file."""

    addresses: range
    path: str


def unwritten_ranges() -> list[MappedRange]:
    """The private maps of files that this process has only read so far. Only Linux tells them."""
    if sys.platform != "linux":
        return []
    found = []
    with contextlib.suppress(OSError):
        for entry in _ENTRY.finditer(_SMAPS.read_text(errors="surrogateescape")):
            if set(_WRITTEN_KB.findall(entry["counts"])) == {"0"}:
                found.append(MappedRange(range(int(entry["start"], 16), int(entry["end"], 16)), entry["path"]))
    return found


def drop_pages(ranges: Iterable[MappedRange]) -> None:
    """The caller must know that they have been neither written to nor unmapped since `unwritten_ranges`."""
    for addresses, _ in ranges:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses)), mmap.MADV_DONTNEED)
